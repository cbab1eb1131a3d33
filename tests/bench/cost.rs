//! What profiling costs the profiler, and the profiled.

use std::time::{Duration, Instant};

use memprof_tests::Sandbox;

use crate::measure::{Cost, header, interleaved, median, ratio, row};
use crate::stacks::SQLITE;

/// From attaching to a finished CPU flame graph: each one's name, its script and the data that it writes. samply draws no graph.
const PROFILERS: [(&str, &str, &str); 3] = [
    ("memprof", "memprof profile -e cpu -F 997 -d 10s -p $1", "memprof-report/recording.memprof"),
    (
        "perf and inferno",
        "perf record -q -o perf.data -e cpu-clock -F 997 --call-graph dwarf -p $1 -- sleep 10
         perf script -i perf.data --no-inline | inferno-collapse-perf | inferno-flamegraph > perf.svg",
        "perf.data",
    ),
    (
        "samply",
        "timeout --preserve-status -s INT 10 samply record --save-only --unstable-presymbolicate -r 997 -o samply.json.gz -p $1",
        "samply.json.gz",
    ),
];

pub fn attach() {
    header(&["target", "profiler", "CPU", "peak memory", "data", "memprof's CPU over it", "memprof's memory over it"]);
    let rustc = "awk 'BEGIN { for (i = 0; i < 4000; i++) print \"pub fn f\" i \"(v: &mut Vec<[u8; \" i + 1 \"]>) { v.sort(); v.dedup() }\" }' > big.rs
                 exec $(rustc --print sysroot)/bin/rustc -O -C codegen-units=1 --crate-type lib big.rs";
    let sqlite = SQLITE.to_owned() + &r#" "DROP TABLE items" ".read $SOURCES/queries.sql""#.repeat(20);
    for (target, script) in [
        ("python3", "exec /usr/bin/python3 $SOURCES/records.py 1000"),
        ("sqlite3", &format!("exec {sqlite} > out")),
        ("rustc", rustc),
    ] {
        let sandbox = Sandbox::default();
        let results = interleaved(3, PROFILERS.len(), |profiler| {
            let workload = sandbox.start(script);
            std::thread::sleep(Duration::from_millis(500));
            let (_, script, data) = PROFILERS[profiler];
            sandbox.write("profiler", script);
            let output = sandbox.run(&format!("lifecycle repeat 1 sh -e profiler {}", workload.pid()));
            let cost = Cost::from(&output);
            // memprof's two processes are at their peaks together.
            let own = (profiler == 0).then(|| {
                sandbox.json("memprof info memprof-report --json")["run"]["cost"]["peak_rss_bytes"].as_f64().unwrap()
                    / 1e6
            });
            [
                cost.cpu_seconds,
                cost.peak_megabytes.max(own.unwrap_or(0.0)),
                sandbox.path(data).metadata().unwrap_or_else(|_| panic!("no {data}: {output:?}")).len() as f64 / 1e6,
            ]
        });
        let column =
            |profiler: usize, index: usize| results[profiler].iter().map(|result| result[index]).collect::<Vec<_>>();
        for (profiler, (name, ..)) in PROFILERS.iter().enumerate() {
            let [cpu, memory, data] = [0, 1, 2].map(|index| median(column(profiler, index)));
            let [over_cpu, over_memory] = [0, 1].map(|index| {
                if profiler == 0 { String::new() } else { ratio(&column(0, index), &column(profiler, index)) }
            });
            row(&[
                target.to_owned(),
                name.to_string(),
                format!("{cpu:.3} s"),
                format!("{memory:.0} MB"),
                format!("{data:.2} MB"),
                over_cpu,
                over_memory,
            ]);
        }
    }
}

pub fn start() {
    header(&["profiling `true`, to the finished graph", "wall time", "memprof over it"]);
    let scripts = [
        ("memprof", "memprof profile -- true"),
        (
            "perf and inferno",
            "perf record -q -o perf.data -e cpu-clock -F 9999 --call-graph dwarf -- true; perf script -i perf.data | inferno-collapse-perf | inferno-flamegraph > perf.svg",
        ),
        ("samply", "samply record --save-only --unstable-presymbolicate -- true"),
    ];
    let sandbox = Sandbox::default();
    let times = interleaved(15, scripts.len(), |profiler| {
        let started = Instant::now();
        sandbox.try_run(scripts[profiler].1);
        started.elapsed().as_secs_f64()
    });
    for (profiler, (name, _)) in scripts.iter().enumerate() {
        let over = if profiler == 0 { String::new() } else { ratio(&times[0], &times[profiler]) };
        row(&[name.to_string(), format!("{:.0} ms", 1e3 * median(times[profiler].clone())), over]);
    }
}

const BPFTRACE: &str =
    "unshare -m sh -c 'mount -t tracefs none /sys/kernel/tracing; exec bpftrace -q -o maps -c \"$(which $0) $1\" -e \"
    tracepoint:kmem:mm_page_alloc /pid == cpid/ { @alloc[ustack, kstack] = sum(4096 << args->order); }
    tracepoint:kmem:mm_page_free /pid == cpid/ { @free[ustack, kstack] = sum(4096 << args->order); }\"'";

/// Each workload times itself, alone and under each profiler.
pub fn slowdown() {
    header(&["workload", "alone", "under", "takes", "slowdown"]);
    let sandbox = Sandbox::default();
    sandbox
        .write("sqlite", format!("start=$(date +%s%N); {SQLITE} > out; echo seconds $(( $(date +%s%N) - start ))e-9"));
    sandbox.write("neighbour", "memprof record -- sleep 600 & sleep 0.3; $@; kill $!");
    let (heap, heaptrack) = (("`-e heap`", "memprof record -e heap --"), ("heaptrack", "heaptrack -o tracked"));
    let defaults = ("memprof", "memprof record --");
    let pages = [
        defaults,
        ("`-e cpu`", "memprof record -e cpu --"),
        ("memprof, on another process", "sh neighbour"),
        ("bpftrace", BPFTRACE),
    ];
    for (name, workload, unit, profilers) in [
        ("a million page faults and frees", "pages loop", "seconds", &pages[..]),
        (
            "100,000 context switches",
            "taskset 1 waiting ping-pong 50000",
            "seconds",
            &[("`-e +off-cpu`", "memprof record -e +off-cpu --")],
        ),
        (
            "a malloc and a free",
            "$W/heap-calls 30000000 pairs",
            "nanoseconds",
            &[("`--heap`", "memprof record --heap --"), heaptrack],
        ),
        ("a sqlite3 job", "sh sqlite", "seconds", &[defaults, ("`--heap`", "memprof record --heap --"), heap]),
    ] {
        let under = |side: usize| side.checked_sub(1).map_or("", |index| profilers[index].1);
        let times =
            interleaved(7, profilers.len() + 1, |side| sandbox.run(&format!("{} {workload}", under(side))).fact(unit));
        let time =
            |side: usize| format!("{:.3} {}", median(times[side].clone()), if unit == "seconds" { "s" } else { "ns" });
        for (side, (profiler, _)) in (1..).zip(profilers) {
            row(&[name.to_owned(), time(0), profiler.to_string(), time(side), ratio(&times[side], &times[0])]);
        }
    }
}

/// memprof's CPU time for two seconds of a steady run, over the samples of that time.
pub fn sample() {
    header(&["stack", "frames", "in BPF", "in user space", "together, over the native stack's"]);
    const HZ: f64 = 10_000.0;
    let sandbox = Sandbox::default();
    let calls: String = (0..18).map(|depth| format!("def f{depth}(): f{}()\n", depth + 1)).collect();
    sandbox.write("deep.py", calls + "def f18():\n    while True: pass\nf0()\n");
    sandbox.write(
        "measure",
        "bpf() { bpftool prog show name sample | awk '/run_time_ns/ { for (i = 1; i < NF; i++) if ($i == \"run_time_ns\") print $(i + 1) }' | tail -1; }
         own() { cat /proc/$1/task/*/schedstat | awk '{ sum += $1 } END { printf \"%.0f\", sum }'; }
         was=$(sysctl -n kernel.bpf_stats_enabled); trap \"sysctl -qw kernel.bpf_stats_enabled=$was\" EXIT
         sysctl -qw kernel.bpf_stats_enabled=1
         sleep 0.5; b=$(bpf); o=$(own $1); t=$(own $2); sleep 2
         echo bpf $(( $(bpf) - b )); echo own $(( $(own $1) - o )); echo target $(( $(own $2) - t ))",
    );
    let workloads = [("native", "exec stacks recursion 25 600"), ("Python", "exec /usr/bin/python3 deep.py")];
    let results = interleaved(5, 2, |index| {
        let workload = sandbox.start(workloads[index].1);
        let memprof =
            sandbox.start_sampling(&format!("sleep 0.2; exec memprof record -e cpu -F {HZ} -p {}", workload.pid()));
        let output = sandbox.run(&format!("sh measure {} {}", memprof.pid(), workload.pid()));
        memprof.signal("INT");
        memprof.wait().succeeded();
        let samples = output.fact("target") / 1e9 * HZ;
        let stacks = sandbox.folded("").0;
        let heaviest = &stacks.iter().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap().0;
        let frames = heaviest.iter().skip(1).filter(|frame| !frame.ends_with("_[i]")).count();
        [output.fact("bpf") / samples / 1e3, output.fact("own") / samples / 1e3, frames as f64]
    });
    let together = |index: usize| results[index].iter().map(|[bpf, own, _]| bpf + own).collect::<Vec<_>>();
    for (index, (name, _)) in workloads.iter().enumerate() {
        let [bpf, own, frames] = [0, 1, 2].map(|column| median(results[index].iter().map(|result| result[column])));
        let total = format!("{:.2} µs, {}", median(together(index)), ratio(&together(index), &together(0)));
        row(&[name.to_string(), frames.to_string(), format!("{bpf:.2} µs"), format!("{own:.2} µs"), total]);
    }
}
