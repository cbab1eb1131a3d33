//! What the agent costs, whether that stays so, and how fast its directory reads. Each runs in a PID namespace of its own.

use std::time::Instant;

use memprof::store::{self, windows::Entry};
use memprof_tests::{MIB, Sandbox};

use crate::measure::{header, median, row};
use crate::stacks::SQLITE;

const WINDOWS: usize = 2;
/// In nanoseconds: `own PID` for a process and its children, and `bpf PID` for its programs.
pub const METERS: &str = r#"
own() { for pid in $1 $(pgrep -P $1); do cat /proc/$pid/task/*/schedstat; done | awk '{ sum += $1 } END { printf "%.0f", sum }'; }
bpf() { cat /proc/$1/fdinfo/* 2> /dev/null | awk '/^prog_id/ { id = $2 } /^run_time_ns/ { time[id] = $2 } END { for (id in time) sum += time[id]; printf "%.0f", sum }'; }
"#;

/// Two busy programs, 40 that each work a little in five processes, and eight of Debian's that come and go.
fn busy_host(busy: &str) -> String {
    format!(
        "gcc $CFLAGS -c $SOURCES/job.c; for i in $(seq 40); do gcc job.o -Wl,--build-id=0x$(printf %08d $i) -o p${{i}}x; done
         for i in $(seq 40); do for copy in 1 2 3 4 5; do ./p${{i}}x 0.002 0 0 serve & done; done
         {busy}
         (while :; do for command in 'ls /usr' date 'sort /etc/passwd' id 'grep x /etc/group' uname 'sed 1d /etc/group'; do $command; sleep 0.2; done; done > /dev/null) &"
    )
}

/// Busy programs that take and free pages all the time.
fn churn() -> String {
    format!("/usr/bin/python3 $SOURCES/records.py 100000 > /dev/null & (while :; do {SQLITE} > /dev/null; done) &")
}

/// One agent at a time, since a second would find the kernel's caches warmed by the first.
pub fn cost() {
    let sandboxes = [Sandbox::default(), Sandbox::default()];
    header(&[
        "load",
        "its processes",
        "its BPF programs",
        "together",
        "memory with maps",
        "disk a day",
        "pages a minute",
    ]);
    let steady = "for _ in 1 2; do xz -3 < /dev/urandom > /dev/null & done".to_owned();
    for ((name, busy), sandbox) in [("steady", steady), ("churn", churn())].into_iter().zip(&sandboxes) {
        let cost = watch(sandbox, &busy, &[""]).remove(0);
        let allocated = sandbox.json("memprof info last --json")["events"][1]["total"].as_f64().unwrap();
        let shares = [cost.own, cost.bpf, cost.own + cost.bpf].map(|share| format!("{share:.3}%"));
        row(&[&[name.to_owned()][..], &shares, &cost.sizes, &[format!("{:.0} MiB", allocated / MIB)]].concat());
    }
    history(&sandboxes[1]);
}

/// The agents watch the same minutes of churn.
pub fn variants() {
    let (sandbox, other) = (Sandbox::default(), Sandbox::default());
    let _sinks = [sandbox.sink("pyroscope"), other.sink("otlp")];
    let [pyroscope, otlp] = [("pyroscope", &sandbox), ("otlp", &other)]
        .map(|(flag, sink)| format!("--{flag} http://{}", sink.read("address")));
    let costs = watch(&sandbox, &churn(), &["", &pyroscope, &otlp, "-e cpu"]);
    header(&["agent", "its processes", "over the defaults", "its BPF programs", "memory with maps", "disk a day"]);
    for (name, cost) in ["defaults", "`--pyroscope`", "`--otlp`", "`-e cpu`"].into_iter().zip(&costs) {
        let cpu =
            [format!("{:.3}%", cost.own), format!("{:.2}x", cost.own / costs[0].own), format!("{:.3}%", cost.bpf)];
        row(&[&[name.to_owned()][..], &cpu, &cost.sizes].concat());
    }
    let window = sandbox.run("memprof push last --pyroscope http://$(cat address)").stderr;
    let series: std::collections::BTreeSet<_> =
        sandbox.received().iter().map(|profile| format!("{}{}", profile["labels"], profile["type"])).collect();
    println!("\n{} series. One window: {window}", series.len());
}

struct Cost {
    /// In percent of the machine's CPU time.
    own: f64,
    bpf: f64,
    /// Memory, and disk a day.
    sizes: [String; 2],
}

/// Runs an agent with each of these flags on a busy host. The first one's last window is left in `last`.
fn watch(sandbox: &Sandbox, busy: &str, flags: &[&str]) -> Vec<Cost> {
    let start =
        |(number, flags)| format!("memprof agent --dir d{number} {flags} 2> log{number} & A=\"$A $!\"; sleep 1\n");
    let output = sandbox.isolated(&format!(
        "{METERS}{}\n{} each() {{ n=0; for pid in $A; do echo own$1$n $(own $pid); echo bpf$1$n $(bpf $pid); n=$((n + 1)); done; }}
         was=$(sysctl -n kernel.bpf_stats_enabled); trap \"sysctl -qw kernel.bpf_stats_enabled=$was\" EXIT
         sysctl -qw kernel.bpf_stats_enabled=1; sleep 65; each 0; sleep {}; each 1
         test $(ls -d /proc/[0-9]* | wc -l) -gt 200; cp $(ls d0/*ms.memprof | tail -1) last",
        busy_host(busy),
        flags.iter().enumerate().map(start).collect::<String>(),
        60 * WINDOWS
    ));
    let cpu_seconds = (std::thread::available_parallelism().unwrap().get() * 60 * WINDOWS) as f64;
    let cost = |number: usize| {
        let [own, bpf] = ["own", "bpf"].map(|meter| {
            (output.fact(&format!("{meter}1{number}")) - output.fact(&format!("{meter}0{number}"))) / 1e7 / cpu_seconds
        });
        sandbox.run(&format!("cp log{number} log"));
        let figures = |name: &str| {
            sandbox.logged("window").iter().skip(1).map(|window| window[name].as_f64().unwrap()).collect::<Vec<_>>()
        };
        let (memory, window) = (figures("memory_bytes").into_iter().fold(0.0, f64::max), median(figures("bytes")));
        let sizes = [memory, (window / 4096.0).ceil() * 4096.0 * 1440.0].map(|bytes| format!("{:.0} MB", bytes / 1e6));
        Cost { own, bpf, sizes }
    };
    (0..flags.len()).map(cost).collect()
}

/// Seven days of the same few windows.
fn history(sandbox: &Sandbox) {
    const MINUTE_NS: u64 = 60_000_000_000;
    let files = sandbox.run("mkdir d; ls d0/*ms.memprof").stdout;
    let mut windows: Vec<_> = files.lines().map(|file| store::read(&sandbox.path(file)).unwrap()).collect();
    let (first_ns, count) = (windows[0].run.start_unix_ns - 7 * 1440 * MINUTE_NS, windows.len());
    for number in 0..7 * 1440 {
        let window = &mut windows[number as usize % count];
        // Those that come and go are others each time.
        for process in window.processes.iter_mut().filter(|process| process.pid != 0 && process.timeline.is_empty()) {
            process.start_ns = number * MINUTE_NS + 1;
        }
        let run = &mut window.run;
        (run.start_unix_ns, run.start_monotonic_ns, run.duration_ns) =
            (first_ns + number * MINUTE_NS, number * MINUTE_NS, MINUTE_NS);
        sandbox.write(&format!("d/{}", Entry::of_window(number, run).name()), store::encode(window).unwrap());
    }
    header(&["out of seven days", "`top`", "`report`"]);
    for (name, times) in [("five minutes", "--since 72h --until 71h55m"), ("a day", "--since 72h --until 48h")] {
        let time = |verb: &str| {
            let once = |_| {
                let started = Instant::now();
                sandbox.run(&format!("memprof {verb} d {times}"));
                started.elapsed().as_secs_f64()
            };
            format!("{:.2} s", median((0..3).map(once)))
        };
        row(&[name.to_owned(), time("top"), time("report")]);
    }
}

pub fn soak() {
    let sandbox = Sandbox::default();
    sandbox.write(
        "work",
        "(for second in $(seq 3500); do job 0.5; sleep 0.93; done) &
         for second in $(seq 3500); do sleep 1 & lifecycle repeat 26 job 0.002 > /dev/null; wait $!; done; wait",
    );
    let output = sandbox.isolated(
        "agent; (while sleep 60; do echo $(ls /proc/$A/fd | wc -l) >> descriptors; done) &
         lifecycle repeat 1 sh work; finish",
    );
    header(&["minute", "memory with maps", "descriptors"]);
    let (windows, descriptors) = (sandbox.logged("window"), sandbox.read("descriptors"));
    for (minute, (window, descriptors)) in
        (1..).zip(windows.iter().zip(descriptors.lines())).filter(|(minute, _)| minute % 10 == 8)
    {
        row(&[
            minute.to_string(),
            format!("{:.1} MB", window["memory_bytes"].as_f64().unwrap() / 1e6),
            descriptors.to_owned(),
        ]);
    }
    let sampled = sandbox.windows("--comm sh --comm job --comm lifecycle --comm sleep --comm seq").total() / 1e9;
    println!("\nThe windows hold {sampled:.1} s of CPU time, and the kernel charged {:.1} s.", output.fact("cpu"));
}

/// Beside its own churn and that of the busy host. The two times are five minutes apart, and move on by a second.
pub fn leak() {
    let sandbox = Sandbox::default();
    let output = sandbox.isolated(&format!(
        "{}\nmoved() {{ awk '/pgmigrate_success/ {{ print $2 }}' /proc/vmstat; }}; before=$(moved)
         agent; leaky 500 1 & sleep 20; echo $(date +%s) > start; sleep 362; finish; echo moved $(($(moved) - before))",
        busy_host(&churn())
    ));
    let start: u64 = sandbox.read("start").trim().parse().unwrap();
    header(&["among", "pairs of times", "the leak ranks first", "in the first three", "its growth, of a true 5 MiB"]);
    for (among, filter) in [("its process", "--comm leaky"), ("the host", "")] {
        let growth = |second: u64| {
            let [from, to] = [second, second + 300].map(|time| format!("$(date -u -d @{time} +%FT%TZ)"));
            let top = sandbox
                .json(&format!("memprof top d -e page-live {filter} --json -n 999 --base-until {from} --until {to}"));
            let changes = top["functions"]
                .as_array()
                .unwrap()
                .iter()
                .map(|row| (&row["name"], row["self"]["change"].as_f64().unwrap()));
            changes
                .enumerate()
                .find(|(_, (name, _))| *name == "leak")
                .map(|(rank, (_, change))| (rank, change / MIB))
                .unwrap()
        };
        let pairs: Vec<_> = (start..start + 60).map(growth).collect();
        let within = |ranks: usize| pairs.iter().filter(|pair| pair.0 < ranks).count().to_string();
        let [least, most] = [f64::min, f64::max].map(|pick| pairs.iter().map(|pair| pair.1).reduce(pick).unwrap());
        row(&[among.to_owned(), pairs.len().to_string(), within(1), within(3), format!("{least:.2} to {most:.2} MiB")]);
    }
    let allocated = sandbox.windows("-e page-alloc").total() / MIB / 1024.0;
    println!("\n{allocated:.0} GiB were allocated, and the kernel moved {} pages.", output.fact("moved"));
}
