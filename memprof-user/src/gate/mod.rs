//! The CI gate: runs two builds in turn until it is clear whether the later has regressed, and then finds out where.

mod blame;
mod reference;
mod runner;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use runner::{Meter, Runner};

use crate::analysis::verdict::{self, Before, Limits};
use crate::capture::Signals;
use crate::model::gate::{Baseline, Judged, Machine, Measured, Metric, Outcome, Verdict};
use crate::procfs::System;
use crate::render::gate::advice;

const DEFAULT_MAX_TIME: Duration = Duration::from_secs(60);
/// The default time stretches to allow this many pairs, and a baseline never has fewer runs.
const ENOUGH_RUNS: usize = 10;
/// A pass waits for this many pairs, or this long, so that runs which are slow only now and then can show.
const RUNS_FOR_A_PASS: usize = 20;
const TIME_FOR_A_PASS: Duration = Duration::from_secs(10);
const BASELINE_RUNS: usize = 30;
/// A command so quick that it gets further than this has said all that it can.
const MAX_RUNS: usize = 5000;

/// Its commands are for `/bin/sh`.
#[derive(Clone, Debug)]
pub struct Benchmark {
    pub name: String,
    pub command: String,
    /// Runs once, first.
    pub setup: Option<String>,
    /// Runs before every run, and is not measured.
    pub prepare: Option<String>,
    pub directory: PathBuf,
    pub heap: bool,
    pub limits: Limits,
    pub max_time: Option<Duration>,
    /// For one run.
    pub timeout: Duration,
}

#[derive(Clone, Copy)]
pub enum Against<'a> {
    Command(&'a str),
    Baseline(&'a Baseline),
}

struct Clock {
    start: Instant,
    max_time: Option<Duration>,
}

impl Clock {
    fn left(&self) -> Duration {
        self.max_time.unwrap_or(DEFAULT_MAX_TIME).saturating_sub(self.start.elapsed())
    }

    /// Whether there is time for one more round, given how many there have been after the warm-up.
    fn allows_round(&self, rounds: usize) -> bool {
        let is_stretched = self.max_time.is_none() && rounds < ENOUGH_RUNS;
        rounds == 0 || is_stretched || rounds < MAX_RUNS && self.start.elapsed() / (rounds as u32 + 1) < self.left()
    }
}

fn this_machine() -> Machine {
    let system = System::default();
    Machine {
        host: system.sysctl("kernel.hostname").unwrap_or_default(),
        architecture: std::env::consts::ARCH.to_owned(),
        processor: system.processor(),
        cpus: std::thread::available_parallelism().map_or(0, |cpus| cpus.get() as u32),
        kernel: system.sysctl("kernel.osrelease").unwrap_or_default(),
    }
}

/// Runs each command once, and checks that what has a limit of its own can be measured.
async fn warm_up(runner: &mut Runner<'_>, meter: &mut Meter, commands: &[&str], saved: &[Measured]) -> Result<()> {
    for command in commands {
        let (measured, benchmark) = (runner.measure(command, meter).await?, runner.benchmark);
        let heap = benchmark.heap.then_some(&Metric::HeapAlloc).filter(|_| meter.is_privileged());
        for metric in benchmark.limits.thresholds.keys().chain(benchmark.limits.budgets.keys()).chain(heap) {
            let remedy = match metric {
                Metric::HeapAlloc | Metric::HeapAllocObjects => {
                    "It needs --heap, root, and a dynamically linked program"
                }
                _ => "`memprof doctor` says what this machine lacks",
            };
            ensure!(measured.contains_key(metric), "{} of `{command}` cannot be measured. {remedy}", metric.name());
        }
        let is_saved = |metric: &&Metric| saved.is_empty() || saved.iter().any(|run| run.contains_key(metric));
        if let Some(metric) = benchmark.limits.thresholds.keys().chain(heap).find(|metric| !is_saved(metric)) {
            bail!("the baseline has no {}. Save it again, with the same options and privileges", metric.name());
        }
    }
    Ok(())
}

/// `progress` hears what is going on.
pub async fn judge(
    benchmark: &Benchmark,
    against: Against<'_>,
    signals: &mut Signals,
    progress: &dyn Fn(String),
) -> Result<Outcome> {
    let mut runner = Runner::set_up(benchmark, signals).await?;
    let (clock, machine) = (Clock { start: Instant::now(), max_time: benchmark.max_time }, this_machine());
    let (mut meter, mut notes) = Meter::start(benchmark.heap);
    let (commands, saved) = match against {
        Against::Command(old) => (vec![benchmark.command.as_str(), old], &[][..]),
        Against::Baseline(baseline) => (vec![benchmark.command.as_str()], &baseline.runs[..]),
    };
    warm_up(&mut runner, &mut meter, &commands, saved).await?;
    let (mut runs, mut references) = ([Vec::<Measured>::new(), Vec::new()], Vec::new());
    let metrics = loop {
        for side in by_lot(commands.len()) {
            runs[side].push(runner.measure(commands[side], &mut meter).await?);
        }
        references.extend(matches!(against, Against::Baseline(_)).then(reference::measure));
        let (rounds, is_last) = (runs[0].len(), !clock.allows_round(runs[0].len()));
        progress(format!("{rounds} runs"));
        // Judging takes longer as the runs add up.
        if is_last || rounds % (1 + rounds / 50) == 0 {
            let before = match against {
                Against::Command(_) => Before::Paired(&runs[1]),
                Against::Baseline(baseline) => Before::Saved(baseline, &machine, &references),
            };
            let metrics = verdict::judge(before, &runs[0], &benchmark.limits);
            let is_hasty = verdict::overall(&metrics) == Verdict::Pass
                && rounds < RUNS_FOR_A_PASS
                && clock.start.elapsed() < TIME_FOR_A_PASS;
            if is_last || verdict::is_settled(&metrics) && !is_hasty {
                break metrics;
            }
        }
    };
    let (verdict, runs, seconds) = (verdict::overall(&metrics), runs[0].len(), clock.start.elapsed().as_secs_f64());
    notes.extend(advice(&metrics, verdict, runs, seconds, matches!(against, Against::Baseline(_))));
    let mut outcome = Outcome {
        name: benchmark.name.clone(),
        verdict,
        runs,
        seconds,
        metrics,
        culprits: Vec::new(),
        notes,
        profiles: None,
    };
    let is_regression =
        |judged: &&Judged| judged.is_gated && !judged.is_budget && judged.verdict == Verdict::Regression;
    let regressed: Vec<_> = outcome.metrics.iter().filter(is_regression).cloned().collect();
    if meter.is_privileged() && !regressed.is_empty() {
        drop(meter);
        progress("sampling for the culprits".to_owned());
        // The verdict stands without them.
        if let Err(error) = blame::blame(&mut runner, against, &regressed, &clock, &mut outcome).await {
            outcome.notes.extend(format!("the search for culprits ended early: {error:#}").lines().map(str::to_owned));
        }
    }
    Ok(outcome)
}

/// The baseline, and what there is to say of it.
pub async fn save(
    benchmark: &Benchmark,
    signals: &mut Signals,
    progress: &dyn Fn(String),
) -> Result<(Baseline, Vec<String>)> {
    let mut runner = Runner::set_up(benchmark, signals).await?;
    let clock = Clock { start: Instant::now(), max_time: benchmark.max_time };
    let (mut meter, notes) = Meter::start(benchmark.heap);
    warm_up(&mut runner, &mut meter, &[&benchmark.command], &[]).await?;
    let mut baseline = Baseline { command: benchmark.command.clone(), machine: this_machine(), ..Baseline::default() };
    while baseline.runs.len() < ENOUGH_RUNS
        || baseline.runs.len() < BASELINE_RUNS && clock.allows_round(baseline.runs.len())
    {
        baseline.runs.push(runner.measure(&benchmark.command, &mut meter).await?);
        baseline.references.push(reference::measure());
        progress(format!("{} runs", baseline.runs.len()));
    }
    if meter.is_privileged() {
        drop(meter);
        baseline.profiles = blame::profiles_for_later(&mut runner, &baseline.runs[0]).await?;
    }
    Ok((baseline, notes))
}

/// The sides, in an order that no noise can know of.
fn by_lot(sides: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..sides).collect();
    fastrand::shuffle(&mut order);
    order
}
