//! How fast the readers are, beside the tools that people use for the same job.

use std::fmt::Write;
use std::time::Instant;

use memprof_tests::Sandbox;

use crate::measure::{header, interleaved, median, ratio, row};

/// Stacks of 8 to 23 frames, which share their first frames as those of a real program do.
pub fn folded(stacks: u64) -> String {
    let mut state = stacks;
    let mut random = |below: u64| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) % below
    };
    let mut text = String::new();
    for _ in 0..stacks {
        let mut function = 0;
        text += "main";
        for depth in 0..7 + random(16) {
            function = (function * 31 + depth + 1 + random(3).min(random(4))) % 5000;
            write!(text, ";module{}::function{function}", function % 40).unwrap();
        }
        writeln!(text, " {}", 1 + random(100)).unwrap();
    }
    text
}

pub fn readers() {
    header(&["job", "stacks", "memprof", "peer", "takes", "memprof over it"]);
    let sandbox = Sandbox::default();
    // `go tool` would add its own start to every run.
    sandbox.run("GOCACHE=$TOOLS/go-cache go build -o pprof cmd/pprof");
    for stacks in [1000, 1_000_000] {
        sandbox.write("stacks", folded(stacks));
        sandbox.run("memprof export stacks --format pprof -o stacks.pb.gz");
        for (job, peer, scripts) in [
            ("folded to SVG", "inferno-flamegraph", ["memprof flamegraph stacks", "inferno-flamegraph stacks"]),
            (
                "top of a pprof file",
                "pprof -top",
                ["memprof top stacks.pb.gz", "./pprof -top -symbolize=none -nodecount=30 stacks.pb.gz"],
            ),
        ] {
            let times = interleaved(if stacks > 1000 { 3 } else { 31 }, 2, |side| {
                let started = Instant::now();
                sandbox.run(&format!("exec {} > out", scripts[side]));
                started.elapsed().as_secs_f64()
            });
            let [own, theirs] = [0, 1].map(|side| format!("{:.1} ms", 1e3 * median(times[side].clone())));
            row(&[job.to_owned(), stacks.to_string(), own, peer.to_owned(), theirs, ratio(&times[0], &times[1])]);
        }
    }
}

pub fn page() {
    header(&["stacks", "index.html", "from navigation to the first paint"]);
    let sandbox = Sandbox::default();
    sandbox.write("stacks", folded(100_000));
    sandbox.run("memprof report stacks");
    let megabytes = sandbox.path("memprof-report/index.html").metadata().unwrap().len() as f64 / 1e6;
    let seconds = median((0..5).map(|_| sandbox.browse("open").fact("seconds")));
    row(&["100000".to_owned(), format!("{megabytes:.1} MB"), format!("{seconds:.2} s")]);
}
