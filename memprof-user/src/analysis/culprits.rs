//! Finds the functions whose own cost has grown, from sampled runs of two builds.
//!
//! What a function spends in the kernel, in the C library or in its language's runtime is its own: that is where to look.

use std::collections::{BTreeMap, BTreeSet};

use super::by_stack;
use super::owners::Owners;
use crate::model::gate::{Culprit, Estimate, Metric};
use crate::model::{Recording, Unit};

/// Growth counts from this many standard errors on. Hundreds of functions are looked at, again and again.
const SIGNIFICANT: f64 = 4.0;
/// A function is not named for less than this part of the whole change.
const LEAST_PART: f64 = 0.15;
/// Bytes are sampled at least this finely. A larger block is always taken, and so says as much as many samples.
pub const BYTE_SAMPLES_PER_RUN: f64 = 4000.0;

/// One function's own cost on one side.
#[derive(Default)]
struct Cost<'a> {
    /// In each run, as a fraction of the earlier build's total.
    runs: Vec<f64>,
    samples: f64,
    lines: BTreeMap<(&'a str, u32), f64>,
}

impl Cost<'_> {
    /// The mean over the runs, and its variance: by the samples' number, or by the runs' spread if that says more.
    fn mean(&self, runs: usize) -> (f64, f64) {
        let mean = self.runs.iter().sum::<f64>() / runs as f64;
        let squares: f64 = (0..runs).map(|run| (self.runs.get(run).unwrap_or(&0.0) - mean).powi(2)).sum();
        // A share near 1 cannot vary much, but a little is left for the cost of a whole run.
        let counting = mean * mean * (1.0 - mean).max(0.1) / self.samples.max(1.0);
        (mean, counting.max(squares / (runs * (runs.max(2) - 1)) as f64))
    }
}

struct Change<'a> {
    name: &'a str,
    amount: f64,
    variance: f64,
    /// Whether it has samples before, and after.
    is_there: [bool; 2],
    doubt: f64,
}

impl Change<'_> {
    fn is_significant(&self) -> bool {
        self.amount.abs() > SIGNIFICANT * self.variance.sqrt() + self.doubt
    }
}

/// `sides` are the runs before and after, and `whole` is what the unsampled runs have said. Largest first.
pub fn find(sides: [&[Recording]; 2], metric: Metric, whole: Estimate) -> Vec<Culprit> {
    let (mut costs, mut calls) = (BTreeMap::<&str, [Cost<'_>; 2]>::new(), BTreeSet::new());
    for (side, runs) in sides.into_iter().enumerate() {
        for (run, recording) in runs.iter().enumerate() {
            let Some(event) = recording.event_index(metric.traits().event) else { continue };
            // Shares stay the same when the machine's speed does not, and sampling slows all code alike.
            let total: u64 = recording.samples_of(event).map(|sample| sample.value).sum();
            // Blocked time is only a part of wall time.
            let total = if metric == Metric::Wall { recording.run.duration_ns } else { total };
            let scale = [1.0, 1.0 + whole.change][side] / total as f64;
            let owners = Owners::new(recording);
            for (stack, weight) in by_stack(recording, event) {
                let mut frames =
                    owners.frames(stack).map(|(_, frame)| (&recording.functions[frame.function as usize], frame.line));
                let Some((function, line)) = frames.next() else { continue };
                let (cost, value) = (&mut costs.entry(&function.name).or_default()[side], weight.value as f64 * scale);
                let least = if metric.traits().unit == Unit::Bytes { value * BYTE_SAMPLES_PER_RUN } else { 0.0 };
                let samples = least.max(weight.count as f64);
                cost.runs.resize(runs.len(), 0.0);
                (cost.runs[run], cost.samples) = (cost.runs[run] + value, cost.samples + samples);
                *cost.lines.entry((&function.file, line)).or_default() += value / runs.len() as f64;
                calls.extend(frames.next().map(|(caller, _)| (caller.name.as_str(), function.name.as_str())));
            }
        }
    }
    let change = |(&name, cost): (&_, &[Cost<'_>; 2])| {
        let [(before, old_variance), (after, new_variance)] = [0, 1].map(|side| cost[side].mean(sides[side].len()));
        // If the whole has changed by less than was estimated, so has each function.
        let doubt = before.min(after) * (whole.change - whole.low.max(0.0)) / 2.0;
        let is_there = [0, 1].map(|side| cost[side].samples > 0.0);
        Change { name, amount: after - before, variance: old_variance + new_variance, is_there, doubt }
    };
    let mut changes: Vec<_> = costs.iter().map(change).filter(Change::is_significant).collect();
    cancel_moves(&mut changes, &calls);
    changes.retain(|change| change.amount >= LEAST_PART * whole.change && change.is_significant());
    changes.sort_by(|a, b| b.amount.total_cmp(&a.amount));
    let culprit = |change: &Change<'_>| {
        let (file, line) = line_that_grew(&costs[change.name]);
        Culprit { function: change.name.to_owned(), metric, change: change.amount, file: file.to_owned(), line }
    };
    changes.iter().map(culprit).collect()
}

/// Sets what one function lost against what another gained, where the one was renamed or inlined to the other.
fn cancel_moves(changes: &mut [Change<'_>], calls: &BTreeSet<(&str, &str)>) {
    let mut moves = Vec::new();
    for (to, riser) in changes.iter().enumerate().filter(|(_, change)| change.amount > 0.0) {
        for (from, faller) in changes.iter().enumerate().filter(|(_, change)| change.amount < 0.0) {
            let is_renamed = !riser.is_there[0] && !faller.is_there[1];
            if is_renamed || calls.contains(&(riser.name, faller.name)) || calls.contains(&(faller.name, riser.name)) {
                moves.push(((riser.amount / -faller.amount).ln().abs(), to, from));
            }
        }
    }
    // The most alike in size first.
    moves.sort_by(|a, b| a.0.total_cmp(&b.0));
    for (_, to, from) in moves {
        let moved = changes[to].amount.min(-changes[from].amount);
        if changes[to].is_significant() && changes[from].is_significant() {
            let variance = changes[to].variance + changes[from].variance;
            for (index, amount) in [(to, -moved), (from, moved)] {
                (changes[index].amount, changes[index].variance) = (changes[index].amount + amount, variance);
            }
        }
    }
}

/// An edit shifts the lines below it, so each is first matched with the earlier line that is nearest to it in cost.
fn line_that_grew<'a>([before, after]: &[Cost<'a>; 2]) -> (&'a str, u32) {
    let growth = |&cost: &f64| {
        let nearest = before.lines.values().map(|earlier| cost - earlier).min_by(|a, b| a.abs().total_cmp(&b.abs()));
        if after.lines.len() > before.lines.len() {
            nearest.map_or(cost, |nearest| nearest.abs().min(cost))
        } else {
            nearest.unwrap_or(cost)
        }
    };
    after.lines.iter().max_by(|a, b| growth(a.1).total_cmp(&growth(b.1))).map_or(("", 0), |(&line, _)| line)
}
