use std::os::unix::fs::PermissionsExt;

use memprof_tests::{Sandbox, assert_near};

#[test]
fn profile_writes_every_graph_and_ends_with_a_summary() {
    let sandbox = Sandbox::default();
    let output = sandbox.run("memprof profile -- sh -c 'split 1; pages small'");
    for name in ["cpu.svg", "page-alloc.svg", "page-free.svg", "index.html", "summary.txt", "recording.memprof"] {
        let path = format!("memprof-report/{name}");
        assert!(sandbox.path(&path).exists() && output.stderr.contains(&path), "{name}: {output:?}");
    }
    assert!(sandbox.read("memprof-report/summary.txt").ends_with(&sandbox.run("memprof top memprof-report").stdout));
    let hottest: Vec<_> = output
        .stderr
        .lines()
        .skip_while(|line| !line.contains("hottest"))
        .skip(2)
        .take_while(|line| !line.is_empty())
        .collect();
    assert!(hottest.len() == 10 && hottest.iter().any(|line| line.ends_with(" half")), "{hottest:?}");

    let graph = sandbox.svg("memprof-report/cpu.svg");
    assert!(graph.title.starts_with("cpu (") && graph.subtitle.contains("Width is time on a CPU"), "{graph:?}");
    assert_near(graph.frame("half").width / graph.frame("run").width, 0.5, 0.03);
    assert_near(sandbox.svg("memprof-report/page-alloc.svg").frame("touch_much").width, 0.8, 0.05);

    // Either there are counters and a CPI graph, or one line says why not.
    let has_counters = sandbox.json("memprof info memprof-report --json")["cpi"].is_number();
    assert_eq!(sandbox.path("memprof-report/cpi.svg").exists(), has_counters);
    assert_eq!(output.stderr.matches("and so the CPI graph").count(), usize::from(!has_counters));
    if !has_counters {
        sandbox.refuses("memprof flamegraph memprof-report --cpi", &["hardware counters"]);
    }

    // A later report leaves no graph of the earlier one.
    sandbox.run("touch memprof-report/mine.svg; memprof profile -e cpu -- split 0.2");
    assert!(
        !sandbox.path("memprof-report/page-alloc.svg").exists() && sandbox.path("memprof-report/mine.svg").exists()
    );
}

#[test]
fn a_recording_is_private_and_reads_without_privileges_or_binaries() {
    let sandbox = Sandbox::default();
    let expected = sandbox.record("-- sh -c 'cp $W/split .; ./split 0.5'");
    assert_eq!(sandbox.path("recording.memprof").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    sandbox.run(
        "rm split; cp $MEMPROF .; chown 65534 recording.memprof
         as-nobody '' sh -ec './memprof report recording.memprof; ./memprof info recording.memprof
                              ./memprof flamegraph recording.memprof > graph.svg
                              ./memprof export recording.memprof --format folded -o stacks'",
    );
    assert_eq!(memprof_tests::Folded::parse(&sandbox.read("stacks")).0, expected.0);
    assert_eq!(sandbox.read("graph.svg"), sandbox.read("memprof-report/cpu.svg"));
    expected.assert_split(4.0);
}
