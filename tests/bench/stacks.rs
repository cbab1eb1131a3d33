//! How whole the stacks are, and how right the numbers, beside perf.

use std::collections::HashMap;

use memprof_tests::{Folded, SECOND, Sandbox};

use crate::measure::{header, row};
use crate::perf::{self, Functions};

const HZ: f64 = 499.0;

pub const SQLITE: &str = r#"/usr/bin/sqlite3 :memory: ".read $SOURCES/queries.sql""#;
pub const C_FILES: &str = r##"for i in $(seq 300); do
    printf '#include <stdio.h>\nint f%s(int n) { for (int i = 0; i < n; i++) printf("%%d", i * %s); return n; }\n' $i $i > $i.c
done"##;
pub const MAKE: &str = "make -s -B -j2 CFLAGS=-O2 $(seq -f %g.o 300)";
const REDIS: &str = "redis-server --port 0 --unixsocket socket --save '' > log & sleep 0.5
    redis-benchmark -q -s socket -n 400000 -t set,get,lpush,zadd -r 100000 > log; redis-cli -s socket shutdown; wait";
const XZ: &str = "xz -T2 -c -k --block-size=2MiB $(g++ -print-prog-name=cc1plus) > packed";

/// Each workload's name, what prepares it, and its script.
const WORKLOADS: [(&str, &str, &str); 8] = [
    ("sqlite3", "", SQLITE),
    ("python3", "", "/usr/bin/python3 $SOURCES/records.py 15"),
    (
        "g++",
        r#"printf '#include <regex>\nint main() { return std::regex_match("a", std::regex("a+")); }' > r.cc"#,
        "g++ -O2 r.cc",
    ),
    ("make -j2, 300 C files", C_FILES, MAKE),
    (
        "cargo build",
        "",
        "cargo build -q --manifest-path $SOURCES/../../Cargo.toml -p memprof-common --target-dir out; rm -r out",
    ),
    ("redis-server and redis-benchmark", "", REDIS),
    ("xz -T2", "", XZ),
    ("a shell loop of 2,000 commands", "", "for i in $(seq 2000); do /bin/true; done"),
];

fn prepared(setup: &str, script: &str) -> Sandbox {
    let sandbox = Sandbox::default();
    sandbox.run(setup);
    sandbox.write("job", script);
    sandbox
}

pub fn whole() {
    header(&["workload", "memprof: whole", "memprof: total over charged", "perf: whole", "perf: total over charged"]);
    for (name, setup, script) in WORKLOADS {
        let sandbox = prepared(setup, script);
        let charged = sandbox.run("memprof record -- lifecycle repeat 1 bash -e job").fact("cpu");
        let cpu = sandbox.folded("");
        let perf_charged = sandbox
            .run(&format!(
                "perf record -q -o perf.data -e cpu-clock -F {HZ} --call-graph dwarf -- lifecycle repeat 1 bash -e job"
            ))
            .fact("cpu");
        let samples = perf::samples(&sandbox, "");
        let perf_whole = samples.iter().filter(|frames| perf::is_whole(frames)).count() as f64 / samples.len() as f64;
        let shares =
            [cpu.whole_share(), cpu.total() / SECOND / charged, perf_whole, samples.len() as f64 / HZ / perf_charged];
        row(&[name.to_owned()]
            .into_iter()
            .chain(shares.map(|share| format!("{:.2}%", 100.0 * share)))
            .collect::<Vec<_>>());
    }
}

/// Both sample the same run, so that only the profilers differ.
pub fn leaves() {
    // With a timer for each task, perf stops and starts it at every context switch, and samples itself doing so.
    let per_cpu = "unshare --pid --fork --mount-proc env LD_PRELOAD=$W/libown-samples.so perf record -a";
    header(&["workload", "perf's timer", "samples", "perf's 20 hottest leaves cover", "largest difference", "at"]);
    for (name, script) in
        [("sqlite3", &format!("for i in 1 2 3 4; do {SQLITE}; done")[..]), ("redis-server", REDIS), ("xz -T2", XZ)]
    {
        for (timer, perf) in [("per CPU", per_cpu), ("per task", "perf record")] {
            let program = name.split(' ').next().unwrap();
            row(&[vec![name.to_owned(), timer.to_owned()], compare_leaves(program, script, perf)].concat());
        }
    }
}

fn compare_leaves(program: &str, script: &str, perf: &str) -> Vec<String> {
    let sandbox = prepared("", script);
    let cpu = sandbox
        .record(&format!("-e cpu -F 997 -- {perf} -q -o perf.data -e cpu-clock -F 1009 -g -- bash -e job"))
        .with(program);
    let mut ours = HashMap::<&str, f64>::new();
    for (frames, value) in &cpu.0 {
        *ours.entry(frames.iter().rfind(|frame| !frame.ends_with("_[i]")).unwrap()).or_default() += value / cpu.total();
    }
    let samples = perf::samples(&sandbox, &format!("--comms {program}"));
    let (mut files, mut theirs) = (HashMap::new(), HashMap::<Vec<String>, f64>::new());
    for leaf in samples.iter().filter_map(|frames| frames.first()) {
        let functions = files.entry(&leaf.file).or_insert_with(|| Functions::read(&sandbox, &leaf.file));
        *theirs.entry(functions.aliases(leaf)).or_default() += 1.0 / samples.len() as f64;
    }
    let mut hottest: Vec<_> = theirs.into_iter().filter(|(aliases, _)| !aliases.is_empty()).collect();
    hottest.sort_by(|a, b| b.1.total_cmp(&a.1));
    hottest.truncate(20);
    let difference = |(aliases, share): &(Vec<String>, f64)| {
        let ours: f64 =
            ours.iter().filter(|(name, _)| aliases.iter().any(|alias| alias == *name)).map(|(_, share)| share).sum();
        ((ours - share).abs(), format!("{}: {:.1}%, and {:.1}% in perf", aliases[0], 100.0 * ours, 100.0 * share))
    };
    let (largest, at) = hottest.iter().map(difference).max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
    let covered: f64 = hottest.iter().map(|(_, share)| share).sum();
    vec![samples.len().to_string(), format!("{:.0}%", 100.0 * covered), format!("{:.2} points", 100.0 * largest), at]
}

/// py-spy shows only Python frames, so a function's own time takes in the native code that it calls.
/// It pauses the target for each sample, since with `--nonblocking` it reads stacks while they change.
pub fn python() {
    header(&["workload", "py-spy's 10 hottest functions cover", "largest difference", "at"]);
    let sandbox = Sandbox::default();
    let workload = sandbox.start("exec /usr/bin/python3 $SOURCES/records.py 1000");
    let pid = workload.pid();
    sandbox.run(&format!(
        "sleep 1; py-spy record --nolineno -r 251 -d 20 -f raw -o spied -p {pid} &
         memprof record -e cpu -F 499 -d 20s -p {pid}; wait"
    ));
    let own_shares = |stacks: Folded, function: fn(&String) -> Option<&str>| {
        let mut shares = HashMap::<String, f64>::new();
        for (frames, value) in &stacks.0 {
            let name = frames.iter().rev().find_map(function).unwrap_or_default();
            *shares.entry(name.split(" (").next().unwrap().rsplit('.').next().unwrap().to_owned()).or_default() +=
                value / stacks.total();
        }
        shares
    };
    let ours = own_shares(sandbox.folded(""), |frame| frame.strip_suffix("_[j]"));
    let mut hottest: Vec<_> =
        own_shares(Folded::parse(&sandbox.read("spied")), |frame| Some(frame)).into_iter().collect();
    hottest.sort_by(|a, b| b.1.total_cmp(&a.1));
    hottest.truncate(10);
    let differences = hottest.iter().map(|(name, share)| ((ours.get(name).unwrap_or(&0.0) - share).abs(), name));
    let (largest, at) = differences.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
    let covered: f64 = hottest.iter().map(|(_, share)| share).sum();
    row(&[
        "json, difflib, fractions, textwrap".to_owned(),
        format!("{:.0}%", 100.0 * covered),
        format!("{:.2} points", 100.0 * largest),
        at.clone(),
    ]);
}
