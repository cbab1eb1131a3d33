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

/// The busy programs take and free pages all the time.
pub fn cost() {
    let sandbox = Sandbox::default();
    watch(
        &sandbox,
        &format!(
            "/usr/bin/python3 $SOURCES/records.py 100000 > /dev/null & (while :; do {SQLITE} > /dev/null; done) &"
        ),
    );
    history(&sandbox);
}

/// The busy programs work in memory that they have.
pub fn steady() {
    watch(&Sandbox::default(), "for _ in 1 2; do xz -3 < /dev/urandom > /dev/null & done");
}

/// The agents watch the same minutes.
fn watch(sandbox: &Sandbox, busy: &str) {
    let other = Sandbox::default();
    let _sinks = [sandbox.sink("pyroscope"), other.sink("otlp")];
    let pushes = [
        "",
        &format!("--pyroscope http://{}", sandbox.read("address")),
        &format!("--otlp http://{}", other.read("address")),
        "-e cpu",
    ];
    let starts: String = (0..)
        .zip(pushes)
        .map(|(number, push)| format!("memprof agent --dir d{number} {push} 2> log{number} & A=\"$A $!\"; sleep 1\n"))
        .collect();
    // Timing the BPF programs slows them, so that gets a stretch of its own.
    let output = sandbox.isolated(&format!(
        "{METERS}{}\n{starts} each() {{ n=0; for pid in $A; do echo $1$2$n $($1 $pid); n=$((n + 1)); done; }}
         sleep 65; each own 0; sleep {}; each own 1; echo processes $(ls -d /proc/[0-9]* | wc -l)
         was=$(sysctl -n kernel.bpf_stats_enabled); trap \"sysctl -qw kernel.bpf_stats_enabled=$was\" EXIT
         sysctl -qw kernel.bpf_stats_enabled=1; each bpf 0; sleep 10; each bpf 1",
        busy_host(busy),
        60 * WINDOWS
    ));
    let cpus = std::thread::available_parallelism().unwrap().get() as f64;
    let share = |meter: &str, number: usize, seconds: usize| {
        (output.fact(&format!("{meter}1{number}")) - output.fact(&format!("{meter}0{number}")))
            / 1e7
            / seconds as f64
            / cpus
    };
    header(&[
        "agent",
        "its processes, of the machine's CPU",
        "over no push",
        "its BPF programs",
        "memory with maps",
        "disk a day",
    ]);
    for (number, name) in ["no push", "`--pyroscope`", "`--otlp`", "`-e cpu`"].into_iter().enumerate() {
        sandbox.run(&format!("cp log{number} log"));
        let figures = |name: &str| {
            sandbox.logged("window").iter().skip(1).map(|window| window[name].as_f64().unwrap()).collect::<Vec<_>>()
        };
        let own = |number| share("own", number, 60 * WINDOWS);
        row(&[
            name.to_owned(),
            format!("{:.3}%", own(number)),
            format!("{:.2}x", own(number) / own(0)),
            format!("{:.3}%", share("bpf", number, 10)),
            format!("{:.0} MB", figures("memory_bytes").into_iter().fold(0.0, f64::max) / 1e6),
            format!("{:.0} MB", (median(figures("bytes")) / 4096.0).ceil() * 4096.0 * 1440.0 / 1e6),
        ]);
    }
    let window = sandbox
        .run("cp $(ls d0/*ms.memprof | tail -1) last; memprof push last --pyroscope http://$(cat address)")
        .stderr;
    let series: std::collections::BTreeSet<_> =
        sandbox.received().iter().map(|profile| format!("{}{}", profile["labels"], profile["type"])).collect();
    println!("\n{} processes; {} series. One window: {window}", output.fact("processes"), series.len());
    let allocated = sandbox.json("memprof info last --json")["events"][1]["total"].as_f64().unwrap();
    println!("It saw {:.0} MiB of pages allocated.", allocated / MIB);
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
         lifecycle repeat 1 sh work; echo started $(cat /proc/sys/kernel/ns_last_pid); finish",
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

pub fn leak() {
    let sandbox = Sandbox::default();
    sandbox.isolated("agent; leaky 500 1 & sleep 65; now > from; sleep 360; now > to; sleep 2; finish");
    let growth =
        sandbox.json("memprof top d -e page-live --comm leaky --json --base-until $(cat from) --until $(cat to)");
    header(&["function", "growth in six minutes", "beyond noise", "allocated in all"]);
    let allocated = sandbox.windows("-e page-alloc");
    for name in ["leak", "churn"] {
        let total =
            growth["functions"].as_array().unwrap().iter().find(|row| row["name"] == name).map(|row| &row["total"]);
        let (change, is_clear) =
            total.map_or((0.0, false), |total| (total["change"].as_f64().unwrap(), total["significant"] == true));
        row(&[
            name.to_owned(),
            format!("{:+.1} MiB", change / MIB),
            is_clear.to_string(),
            format!("{:.0} MiB", allocated.value(name) / MIB),
        ]);
    }
    println!("\n{}", sandbox.run("memprof top d -e page-live -n 3 --base-until $(cat from) --until $(cat to)").stdout);
}
