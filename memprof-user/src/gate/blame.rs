//! Samples runs at a high rate, to find where a regression lies.

use std::time::Instant;

use anyhow::Result;

use super::runner::Runner;
use super::{Against, Clock, by_lot};
use crate::analysis::change::{align_names, drop_build_marks};
use crate::analysis::culprits::{self, BYTE_SAMPLES_PER_RUN};
use crate::capture::{self, Capture, Ending, Options, Target};
use crate::model::gate::{Culprit, Judged, Measured, Metric, Outcome};
use crate::model::{self, Recording};
use crate::procfs::System;
use crate::store;

/// As far as the rates allow.
const SAMPLES_PER_RUN: f64 = 20_000.0;
/// The culprits are clear once they account for this part of the change.
const EXPLAINED: f64 = 0.6;
/// Of each side. Past this, the change is spread too thinly to be any function's.
const MAX_RUNS: usize = 128;
/// A baseline keeps about this much CPU time of sampled runs.
const SAVED_NS: u64 = 1_600_000_000;
const MAX_SAVED_RUNS: u64 = 16;

/// `typical` says how much of each metric one run has.
fn prepare(runner: &Runner<'_>, typical: &dyn Fn(Metric) -> Option<f64>, metrics: &[Metric]) -> Result<Capture> {
    let names: Vec<_> = metrics.iter().map(|metric| metric.traits().event.to_owned()).collect();
    let cpu_seconds = typical(Metric::Cpu).unwrap_or(0.0) / 1e9;
    let (mut events, frequency_hz) =
        (capture::select(&names)?, ((SAMPLES_PER_RUN / cpu_seconds) as u64).clamp(997, 9973));
    // Counters that can count may not be able to sample.
    events.iter_mut().for_each(|spec| spec.required = false);
    capture::keep_available(&mut events, &System::default(), frequency_hz)?;
    let interval =
        |metric, least| typical(metric).map(|bytes| ((bytes / BYTE_SAMPLES_PER_RUN) as u64).clamp(least, 1 << 26));
    let mut capture = Capture::prepare(Options {
        page_interval: interval(Metric::PageAlloc, 4096),
        heap_interval: interval(Metric::HeapAlloc, 64),
        attaches: true,
        ..Options::new(Target::Command(runner.benchmark.name.clone().into(), Vec::new()), events, frequency_hz)
    })?;
    capture.start()?;
    Ok(capture)
}

/// Adds `rounds` runs of each command to its side.
async fn sample(
    runner: &mut Runner<'_>,
    capture: &mut Capture,
    commands: &[&str],
    rounds: usize,
    sides: &mut [Vec<Recording>],
) -> Result<()> {
    let mut windows = Vec::new();
    for side in (0..rounds).flat_map(|_| by_lot(commands.len())) {
        windows.push((side, runner.sample(commands[side], capture).await?));
    }
    capture.ask_for_names();
    capture.wait_for_names();
    for (side, window) in windows {
        let mut recording = capture.conclude(window);
        recording.run.target.clone_from(&runner.benchmark.name);
        drop_build_marks(&mut recording);
        sides[side].push(recording);
    }
    Ok(())
}

pub async fn profiles_for_later(runner: &mut Runner<'_>, typical: &Measured) -> Result<Vec<Vec<u8>>> {
    let metrics: Vec<_> = typical.keys().copied().filter(|&metric| metric != Metric::Wall).collect();
    let mut capture = prepare(runner, &|metric| typical.get(&metric).map(|&value| value as f64), &metrics)?;
    let (rounds, mut sides) = ((SAVED_NS / typical[&Metric::Cpu].max(1)).clamp(1, MAX_SAVED_RUNS), [Vec::new()]);
    sample(runner, &mut capture, &[&runner.benchmark.command], rounds as usize, &mut sides).await?;
    capture.end(Ending::TargetEnded);
    sides[0].iter().map(store::encode).collect()
}

/// Takes at least one run of each side, even if the time is up.
pub async fn blame(
    runner: &mut Runner<'_>,
    against: Against<'_>,
    regressed: &[Judged],
    clock: &Clock,
    outcome: &mut Outcome,
) -> Result<()> {
    let new = runner.benchmark.command.as_str();
    let (commands, mut sides) = match against {
        Against::Command(old) => (vec![new, old], [Vec::new(), Vec::new()]),
        Against::Baseline(baseline) if baseline.profiles.is_empty() => {
            outcome.notes.push("no culprits: the baseline was saved without BPF. Save it as root".to_owned());
            return Ok(());
        }
        Against::Baseline(baseline) => (
            vec![new],
            [
                Vec::new(),
                baseline.profiles.iter().map(|file| store::decode(file.clone().into())).collect::<Result<_>>()?,
            ],
        ),
    };
    let typical = |metric| outcome.metrics.iter().find(|judged| judged.metric == metric).map(|judged| judged.after);
    let metrics: Vec<_> = regressed.iter().map(|judged| judged.metric).collect();
    let (mut capture, start) = (prepare(runner, &typical, &metrics)?, Instant::now());
    let is_clear = |culprits: &[Culprit], judged: &Judged| {
        let named = culprits.iter().filter(|culprit| culprit.metric == judged.metric);
        named.map(|culprit| culprit.change).sum::<f64>() >= EXPLAINED * judged.estimate.change
    };
    let mut round_seconds = outcome.seconds / outcome.runs as f64;
    loop {
        let (done, time_for) = (sides[0].len(), (clock.left().as_secs_f64() / round_seconds) as usize);
        let rounds = (done / 2).max(3).min(time_for).max(usize::from(done == 0));
        if rounds == 0 || done >= MAX_RUNS {
            break;
        }
        sample(runner, &mut capture, &commands, rounds, &mut sides).await?;
        round_seconds = start.elapsed().as_secs_f64() / sides[0].len() as f64;
        let find = |judged: &Judged| culprits::find([&sides[1], &sides[0]], judged.metric, judged.estimate);
        outcome.culprits = regressed.iter().flat_map(find).collect();
        let can_be_sampled =
            |judged: &&Judged| sides.iter().all(|runs| runs[0].sampled_event(judged.metric.traits().event).is_some());
        if regressed.iter().filter(can_be_sampled).all(|judged| is_clear(&outcome.culprits, judged)) {
            break;
        }
    }
    outcome.culprits.sort_by(|a, b| b.change.total_cmp(&a.change));
    for judged in regressed.iter().filter(|judged| !is_clear(&outcome.culprits, judged)) {
        outcome.notes.push(format!(
            "{} sampled runs trace less than {:.0}% of the rise in {} to single functions. See the graph, or raise --max-time",
            sides[0].len(),
            EXPLAINED * 100.0,
            judged.metric.name()
        ));
    }
    let runs = sides[0].len().min(sides[1].len());
    if let [Ok(mut after), Ok(mut before)] = sides.map(|side| model::merge(side.into_iter().take(runs).collect())) {
        align_names(&mut after, &mut before);
        outcome.profiles = Some([after, before]);
    }
    // It removes the files that runtimes were asked to write.
    capture.end(Ending::TargetEnded);
    Ok(())
}
