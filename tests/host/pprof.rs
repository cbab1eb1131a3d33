use std::collections::BTreeMap;

use memprof_tests::{Folded, Sandbox};

const PPROF: &str = "GOCACHE=$TOOLS/go-cache go tool pprof -symbolize=none";

/// By function, its own and its total value.
type Rows = BTreeMap<String, [u64; 2]>;

fn pprof_top(sandbox: &Sandbox, arguments: &str) -> Rows {
    let top = sandbox.run(&format!("{PPROF} -top -nodefraction=0 {arguments}")).stdout;
    let row = |line: &str| {
        let words: Vec<_> = line.split_whitespace().collect();
        let value = |index: usize| words[index].trim_end_matches(char::is_alphabetic).parse().unwrap();
        let name = words[5..].join(" ");
        (name.trim_end_matches(" (inline)").trim_end_matches(" (partial-inline)").to_owned(), [value(0), value(3)])
    };
    top.lines().skip_while(|line| !line.contains("flat%")).skip(1).map(row).collect()
}

fn own_top(sandbox: &Sandbox, arguments: &str) -> Rows {
    let top = sandbox.json(&format!("memprof top --json {arguments}"));
    let row = |row: &serde_json::Value| {
        (row["name"].as_str().unwrap().to_owned(), ["self", "total"].map(|key| row[key].as_u64().unwrap()))
    };
    top["functions"].as_array().unwrap().iter().map(row).collect()
}

#[test]
fn pprof_reads_an_export_with_the_same_totals_and_its_labels_lines_and_mappings() {
    let sandbox = Sandbox::default();
    sandbox.run("memprof record --user-only -- sh -c 'split 0.5; pages small'; memprof export recording.memprof --format pprof -o out.pb.gz");
    for (event, options) in [("cpu", "-unit=ns"), ("page-alloc", "-unit=B -sample_index=page-alloc")] {
        let (own, mut theirs) = (
            own_top(&sandbox, &format!("recording.memprof -e {event}")),
            pprof_top(&sandbox, &format!("{options} out.pb.gz")),
        );
        let total = sandbox.folded(&format!("-e {event}")).total() as u64;
        assert_eq!(theirs.values().map(|[own, _]| own).sum::<u64>(), total);
        // Markers are not functions.
        theirs.retain(|name, _| !name.starts_with('[') || own.contains_key(name));
        assert!(own.len() > 5);
        // Of memory, memprof counts the C library's as its caller's own.
        let compared = |rows: Rows| -> Rows {
            rows.into_iter().map(|(name, [own, total])| (name, [if event == "cpu" { own } else { 0 }, total])).collect()
        };
        assert_eq!(compared(own), compared(theirs));
    }
    let raw = sandbox.run(&format!("{PPROF} -raw out.pb.gz")).stdout;
    let build_id = sandbox.run("readelf -n $W/split | sed -n 's/.*Build ID: //p'").stdout;
    assert!(["split.c:8", "comm:[split]", "pid:[", build_id.trim()].iter().all(|part| raw.contains(part)), "{raw}");
    let back = Folded::parse(&sandbox.run("memprof export out.pb.gz --format folded").stdout);
    assert_eq!(back.value("split;...;run;half"), sandbox.folded("").value("run;half"));
}

#[test]
fn profiles_of_gos_own_runtime_read_with_pprofs_totals() {
    let sandbox = Sandbox::default();
    sandbox.run("GOCACHE=$TOOLS/go-cache go build -C $SOURCES/go -buildvcs=false -o $PWD/app ./profiled; ./app");
    for (ours, theirs) in [
        ("cpu.pprof", "-unit=ns cpu.pprof"),
        ("heap.pprof", "-unit=B heap.pprof"),
        ("heap.pprof -e alloc_objects", "-sample_index=alloc_objects heap.pprof"),
    ] {
        let own = own_top(&sandbox, ours);
        assert!(own["main.work"][1] > 0);
        assert_eq!(own, pprof_top(&sandbox, theirs));
    }
    sandbox.refuses("head -c 300 cpu.pprof > cut; memprof top cut", &["cut short"]);
}
