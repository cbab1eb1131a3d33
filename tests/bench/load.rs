//! What real programs pay under the agent, and whether memprof keeps up as the job grows.

use std::time::Instant;

use memprof::store::{self, windows::Entry};
use memprof_tests::Sandbox;

use crate::measure::{header, interleaved, median, median_with_interval, row};
use crate::readers::folded;

const PAIRS: usize = 60;

/// The agent's probes run only while it does, so each pair has one of its own, which first sees the job once.
pub fn under_the_agent() {
    header(&["workload", "alone", "slowdown under the agent, with its 95% interval"]);
    let sandbox = Sandbox::default();
    sandbox.run(
        "for i in $(seq 20); do printf '#include <stdio.h>\\nint f%d(int n) { while (n--) printf(\"%%d\", n); return 0; }\\n' $i > f$i.c; done
         echo \"all: $(ls *.c | sed 's/c$/o/' | xargs)\" > Makefile",
    );
    let server = "redis-server --port 0 --unixsocket redis --save '' > /dev/null & await 'test -S redis'";
    for (name, setup, job) in [
        ("redis-server, 80,000 requests", server, "redis-benchmark -s redis -q -n 40000 -t set,get"),
        ("make -j2, 20 C files", "", "make -sBj2 CFLAGS=-O2"),
    ] {
        let output = sandbox.isolated(&format!(
            "{setup}
             job() {{ {job} > /dev/null; }}
             timed() {{ job; start=$(date +%s%N); job; echo $1 $(( $(date +%s%N) - start )); }}
             under() {{ agent; timed under; finish; sleep 0.1; }}
             for pair in $(seq {}); do timed alone; under; under; timed alone; done",
            PAIRS / 2
        ));
        let [alone, under] = ["alone ", "under "].map(|side| {
            output.stdout.lines().filter_map(|line| line.strip_prefix(side)?.parse().ok()).collect::<Vec<f64>>()
        });
        let [low, middle, high] = median_with_interval(under.iter().zip(&alone).map(|(a, b)| 100.0 * (a / b - 1.0)));
        let slowdown = format!("{middle:+.2}% ({low:+.2}% to {high:+.2}%)");
        row(&[name.to_owned(), format!("{:.2} s", median(alone) / 1e9), slowdown]);
    }
}

pub fn flood() {
    header(&["two busy programs, for 10 s at 10,000 Hz", "samples", "lost"]);
    let sandbox = Sandbox::default();
    for (name, program) in
        [("30 native frames", "stacks recursion 25 20"), ("python3", "/usr/bin/python3 $SOURCES/records.py 1000")]
    {
        sandbox.run(&format!("memprof record -F 10000 -d 10s -- sh -c '{program} & {program}'"));
        let recording = store::read(&sandbox.path("recording.memprof")).unwrap();
        let samples: u64 = recording.samples_of(recording.event_index("cpu").unwrap()).map(|sample| sample.count).sum();
        row(&[
            name.to_owned(),
            samples.to_string(),
            (sandbox.losses("ring-full") + sandbox.losses("reentered")).to_string(),
        ]);
    }
}

const READERS: [&str; 9] = [
    "info",
    "top",
    "flamegraph",
    "report -o report",
    "export --format folded",
    "export --format pprof",
    "export --format chrome",
    "bundle",
    "push --now --otlp http://$(cat address)",
];

/// Makes `input` of this size, and returns memprof's own CPU time if it was recorded.
fn make(sandbox: &Sandbox, kind: &str, size: u64) -> Option<f64> {
    let record = |arguments: String| {
        sandbox.run(&format!("memprof record -o input {arguments}"));
        Some(store::read(&sandbox.path("input")).unwrap().run.cost.unwrap().cpu_ns as f64)
    };
    match kind {
        "samples" => return record(format!("-F {size} -d 5s -- /usr/bin/python3 $SOURCES/records.py 1000")),
        "processes" => return record(format!("-- lifecycle forks {size}")),
        "stacks" => {
            sandbox.write("stacks", folded(size));
            sandbox.write("input", store::encode(&store::read(&sandbox.path("stacks")).unwrap()).unwrap());
        }
        _ => {
            sandbox.run("memprof agent --dir input -F 999 -d 1s -- /usr/bin/python3 $SOURCES/records.py 1000");
            let mut window = store::read(&sandbox.path(sandbox.run("ls input/*ms.memprof").stdout.trim())).unwrap();
            for number in 1..size {
                window.run.start_unix_ns += window.run.duration_ns;
                window.run.start_monotonic_ns += window.run.duration_ns;
                let name = Entry::of_window(number, &window.run).name();
                sandbox.write(&format!("input/{name}"), store::encode(&window).unwrap());
            }
        }
    }
    None
}

pub fn scaling() {
    header(&["ten times the", "from", "recording's CPU time", "the reader that grows most"]);
    for (kind, size, unit) in
        [("samples", 999, " Hz"), ("processes", 2000, ""), ("stacks", 20_000, ""), ("windows", 100, "")]
    {
        let sandboxes = [Sandbox::default(), Sandbox::default()];
        let _sinks = sandboxes.each_ref().map(|sandbox| sandbox.sink("otlp"));
        let costs = [make(&sandboxes[0], kind, size), make(&sandboxes[1], kind, 10 * size)];
        let growth = |reader: &'static str| {
            let times = interleaved(3, 2, |side| {
                sandboxes[side].write("timed", format!("exec memprof {reader} input > out"));
                let (started, output) = (Instant::now(), sandboxes[side].run("lifecycle repeat 1 sh timed"));
                // A push mostly waits for its server.
                if reader.starts_with("push") { output.fact("cpu") } else { started.elapsed().as_secs_f64() }
            });
            (median(times[1].clone()) / median(times[0].clone()), reader)
        };
        // Folded stacks have no times for a trace.
        let readers = READERS.into_iter().filter(|reader| kind != "stacks" || !reader.ends_with("chrome"));
        let (most, reader) = readers.map(growth).max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
        let recording = costs[0].zip(costs[1]).map_or(String::new(), |(few, many)| format!("{:.1}x", many / few));
        let verb = reader.split(" -").next().unwrap();
        row(&[kind.to_owned(), format!("{size}{unit}"), recording, format!("`{verb}`, {most:.1}x")]);
    }
}
