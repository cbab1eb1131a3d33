//! How often the gate is right, beside a fixed threshold on hyperfine's means.

use memprof_tests::{Background, Sandbox};
use serde_json::Value;

use crate::measure::{header, median, row};

const TRIALS: usize = 100;

/// The trials have the first CPU. On the second, a neighbour works and rests, each for up to half a second at random.
fn neighbour(sandbox: &Sandbox) -> Background {
    sandbox.start("exec taskset -c 1 bash -c 'while :; do timeout 0.$((RANDOM % 40 + 10)) job 100; sleep 0.$((RANDOM % 40 + 10)); done'")
}

fn change(outcome: &Value, name: &str) -> f64 {
    outcome["metrics"].as_array().unwrap().iter().find(|metric| metric["name"] == name).unwrap()["change"]
        .as_f64()
        .unwrap()
}

/// The argument of `job` that doubles its CPU time.
fn work_per_whole(sandbox: &Sandbox) -> f64 {
    let doubled = |_| change(&sandbox.gate("taskset -c 0", "--threshold 1000% --against 'job 1' -- job 1 1").0, "cpu");
    1.0 / median((0..3).map(doubled))
}

/// `planted` is the metric and the function in which the later build is worse, or would be.
fn series(
    sandbox: &Sandbox,
    name: &str,
    options: &str,
    new: &str,
    planted: [&str; 2],
    trials: usize,
    with_hyperfine: bool,
) {
    let (mut outcomes, mut seconds, mut over) = (Vec::new(), Vec::new(), 0);
    for _ in 0..trials {
        let started = std::time::Instant::now();
        outcomes.push(sandbox.gate("taskset -c 0", &format!("{options} --against 'job 1' -- {new}")).0);
        seconds.push(started.elapsed().as_secs_f64());
        if with_hyperfine {
            let times = sandbox.json(&format!(
                "taskset -c 0 hyperfine -N -w 1 -r 10 --export-json times 'job 1' '{new}' > log; cat times"
            ));
            let mean = |side: usize| times["results"][side]["mean"].as_f64().unwrap();
            over += usize::from(mean(1) > 1.03 * mean(0));
        }
    }
    let count = |is_it: &dyn Fn(&Value) -> bool| outcomes.iter().filter(|outcome| is_it(outcome)).count().to_string();
    let [passes, open, regressions] =
        ["pass", "inconclusive", "regression"].map(|verdict| count(&|outcome| outcome["verdict"] == verdict));
    row(&[
        name.to_owned(),
        format!("{:+.1}%", 100.0 * median(outcomes.iter().map(|outcome| change(outcome, planted[0])))),
        trials.to_string(),
        passes,
        open,
        regressions,
        count(&|outcome| outcome["culprits"][0]["function"] == planted[1]),
        format!("{:.1} s", median(seconds)),
        if with_hyperfine { over.to_string() } else { String::new() },
    ]);
}

fn head() {
    header(&[
        "planted",
        "measured",
        "trials",
        "pass",
        "inconclusive",
        "regression",
        "named first",
        "median time",
        "hyperfine: over 3%",
    ]);
}

pub fn trials() {
    let sandbox = Sandbox::default();
    let (work, _neighbour, cpu) = (work_per_whole(&sandbox), neighbour(&sandbox), ["cpu", "parse_row"]);
    head();
    series(&sandbox, "nothing", "--max-time 20s", "job 1", cpu, TRIALS, true);
    series(&sandbox, "5% more CPU time", "--max-time 20s", &format!("job 1 {}", 0.05 * work), cpu, TRIALS, true);
    series(
        &sandbox,
        "5% more memory",
        "--max-time 20s",
        "job 1 0 0.0506",
        ["page-alloc", "build_index"],
        TRIALS / 5,
        false,
    );
}

pub fn smallest() {
    let sandbox = Sandbox::default();
    let (work, _neighbour) = (work_per_whole(&sandbox), neighbour(&sandbox));
    head();
    let new = format!("job 1 {}", 0.02 * work);
    series(
        &sandbox,
        "2% more CPU time, at `--threshold cpu=0.5%`",
        "--threshold cpu=0.5%",
        &new,
        ["cpu", "parse_row"],
        TRIALS,
        false,
    );
}
