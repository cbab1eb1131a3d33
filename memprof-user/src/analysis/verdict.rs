//! Judges the runs of a build against those of an earlier one, and against budgets.

use std::collections::BTreeMap;

use super::sequential::{lower_bound, median, spread, upper_bound};
use crate::model::gate::{Baseline, Estimate, Judged, Machine, Measured, Metric, Reference, Verdict};

/// The chance of a regression that is none, over all metrics together. A wrong pass has the same.
const RISK: f64 = 0.05;
/// A program may feel a busy machine this many times as much as the reference work does.
const SENSITIVITY: f64 = 2.0;

#[derive(Clone, Debug, PartialEq)]
pub struct Limits {
    /// As a fraction, for the metrics that have none of their own.
    pub threshold: f64,
    pub thresholds: BTreeMap<Metric, f64>,
    pub budgets: BTreeMap<Metric, u64>,
    pub gates_wall: bool,
}

impl Default for Limits {
    fn default() -> Self {
        Self { threshold: 0.03, thresholds: BTreeMap::new(), budgets: BTreeMap::new(), gates_wall: false }
    }
}

/// What the later runs are compared with.
#[derive(Clone, Copy)]
pub enum Before<'a> {
    /// One run beside each of them.
    Paired(&'a [Measured]),
    /// With the machine of the later runs, and the reference work beside them.
    Saved(&'a Baseline, &'a Machine, &'a [Reference]),
}

fn values(runs: &[Measured], metric: Metric) -> Vec<f64> {
    runs.iter().filter_map(|run| Some(*run.get(&metric)? as f64)).collect()
}

/// With 1 added, so that a count of nothing has one too.
pub fn logarithms(runs: &[Measured], metric: Metric) -> Vec<f64> {
    values(runs, metric).into_iter().map(f64::ln_1p).collect()
}

/// The centre of some logarithms, and its bounds. Only a false alarm needs the risk shared among the metrics.
fn centre(values: &[f64], metrics: usize) -> [f64; 3] {
    [median(values), lower_bound(values, RISK / metrics as f64), upper_bound(values, RISK)]
}

/// A verdict on each metric that both sides have, and on each budget.
pub fn judge(before: Before<'_>, after: &[Measured], limits: &Limits) -> Vec<Judged> {
    let earlier = match before {
        Before::Paired(runs) => runs,
        Before::Saved(baseline, ..) => &baseline.runs,
    };
    // Counters that are mostly off the hardware would keep every verdict open.
    let has = |runs: &[Measured], metric| {
        let count = runs.iter().filter(|run| run.contains_key(&metric)).count();
        count > 0 && (4 * count >= 3 * runs.len() || limits.thresholds.contains_key(&metric))
    };
    let is_gated = |metric| metric != Metric::Wall || limits.gates_wall || limits.thresholds.contains_key(&metric);
    let mut metrics: Vec<_> =
        Metric::ALL.into_iter().filter(|&metric| has(earlier, metric) && has(after, metric)).collect();
    if metrics.contains(&Metric::PageAlloc) && !limits.thresholds.contains_key(&Metric::PageFaults) {
        metrics.retain(|&metric| metric != Metric::PageFaults);
    }
    let tests = metrics.iter().filter(|&&metric| is_gated(metric)).count() + limits.budgets.len();
    let compared = |metric: Metric| {
        let (logarithms, hopeless) = match before {
            Before::Paired(runs) => {
                let pairs = runs.iter().zip(after).filter_map(|(old, new)| old.get(&metric).zip(new.get(&metric)));
                let changes: Vec<_> = pairs.map(|(&old, &new)| (new as f64).ln_1p() - (old as f64).ln_1p()).collect();
                (centre(&changes, tests), None)
            }
            Before::Saved(baseline, machine, references) => {
                from_saved(baseline, machine, references, after, metric, tests)
            }
        };
        let old = values(earlier, metric);
        let threshold = limits.thresholds.get(&metric).copied().unwrap_or(limits.threshold);
        let threshold = threshold.max(metric.traits().floor / (median(&old) + 1.0));
        let judged = decide(metric, &old, &values(after, metric), logarithms, threshold);
        // Where time cannot be compared, a budget is the only way to judge it.
        let is_left_to_budget = hopeless.is_some() && limits.budgets.contains_key(&Metric::Cpu);
        Judged { is_gated: is_gated(metric) && !is_left_to_budget, hopeless, ..judged }
    };
    let budgeted = |(&metric, &budget): (&Metric, &u64)| {
        let logarithms = centre(&logarithms(after, metric), tests).map(|value| value - (budget as f64).ln_1p());
        // Its bounds are good to no more than this, and a count may meet its budget exactly.
        Judged { is_budget: true, ..decide(metric, &[budget as f64], &values(after, metric), logarithms, 1e-4) }
    };
    metrics.into_iter().map(compared).chain(limits.budgets.iter().map(budgeted)).collect()
}

fn decide(metric: Metric, old: &[f64], new: &[f64], logarithms: [f64; 3], threshold: f64) -> Judged {
    let [change, low, high] = logarithms.map(|value| if value.is_finite() { value.exp_m1() } else { value });
    let mean = |values: &[f64]| values.iter().sum::<f64>() / values.len() as f64 + 1.0;
    let verdict = match () {
        () if low > threshold => Verdict::Regression,
        // The bounds pay little heed to outliers, but a build that is slow now and then has not passed.
        () if high < threshold && low.is_finite() && mean(new) / mean(old) < 1.0 + threshold => Verdict::Pass,
        () => Verdict::Inconclusive,
    };
    let estimate = Estimate { change: change.max(low), low, high: high.max(change).max(low) };
    let (before, after) = (median(old), median(new));
    Judged { metric, is_budget: false, before, after, estimate, threshold, verdict, is_gated: true, hopeless: None }
}

/// Runs from two occasions are not pairs, so all that may differ between those widens the bounds.
fn from_saved(
    baseline: &Baseline,
    machine: &Machine,
    references: &[Reference],
    after: &[Measured],
    metric: Metric,
    tests: usize,
) -> ([f64; 3], Option<&'static str>) {
    let (old, new) = (logarithms(&baseline.runs, metric), logarithms(after, metric));
    let ([old_centre, old_low, old_high], [new_centre, new_low, new_high]) = (centre(&old, 1), centre(&new, tests));
    let is_same_kind = Machine { host: machine.host.clone(), ..baseline.machine.clone() } == *machine;
    let (doubt, hopeless) = match metric {
        Metric::Instructions if baseline.machine.architecture != machine.architecture => {
            (f64::INFINITY, Some("the baseline is from another architecture"))
        }
        _ if !metric.traits().is_speed => (0.0, None),
        _ if !is_same_kind => (f64::INFINITY, Some("the baseline is from another machine")),
        _ => {
            let level = |references: &[Reference], part: usize| {
                median(&references.iter().map(|times| (times[part] as f64).ln_1p()).collect::<Vec<_>>())
            };
            let shifts = [0, 1].map(|part| (level(references, part) - level(&baseline.references, part)).abs());
            let doubt = SENSITIVITY * shifts[0].max(shifts[1]) + spread(&old).max(spread(&new));
            (if doubt.is_nan() { f64::INFINITY } else { doubt }, None)
        }
    };
    ([new_centre - old_centre, new_low - old_high - doubt, new_high - old_low + doubt], hopeless)
}

/// The verdict on all of them. CPU time has to be among them.
pub fn overall(metrics: &[Judged]) -> Verdict {
    let gated = || metrics.iter().filter(|judged| judged.is_gated);
    let at_best =
        if gated().any(|judged| judged.metric == Metric::Cpu) { Verdict::Pass } else { Verdict::Inconclusive };
    gated().map(|judged| judged.verdict).fold(at_best, Verdict::max)
}

/// Whether more runs could not change the verdict.
pub fn is_settled(metrics: &[Judged]) -> bool {
    let is_open =
        |judged: &Judged| judged.is_gated && judged.verdict == Verdict::Inconclusive && judged.hopeless.is_none();
    overall(metrics) == Verdict::Regression || !metrics.iter().any(is_open)
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    const MAX_PAIRS: usize = 100;

    /// How many times as long a run takes, given how many have gone before.
    type Noise = fn(&mut Rng, usize) -> f64;

    fn jitter(rng: &mut Rng) -> f64 {
        1.0 + 0.02 * (rng.f64() + rng.f64() + rng.f64())
    }

    const NOISES: [(&str, Noise); 3] = [
        ("heavy tails", |rng, _| 1.0 + 0.01 * (1.0 - rng.f64()).powf(-1.0)),
        ("drift", |rng, run| jitter(rng) * (1.0 + 0.004 * run as f64)),
        ("two modes", |rng, _| jitter(rng) * if rng.f64() < 0.15 { 1.4 } else { 1.0 }),
    ];

    fn run(metrics: &[Metric], mut value: impl FnMut() -> f64) -> Measured {
        metrics.iter().map(|&metric| (metric, (1e9 * value()) as u64)).collect()
    }

    /// Looks after every few pairs, and stops at the first verdict.
    fn trial(seed: u64, metrics: &[Metric], noise: Noise, factor: f64) -> Verdict {
        let (mut rng, mut sides) = (Rng::with_seed(seed), [Vec::new(), Vec::new()]);
        for pair in 0..MAX_PAIRS {
            let first = rng.usize(0..2);
            for (turn, side) in [first, 1 - first].into_iter().enumerate() {
                sides[side].push(run(metrics, || noise(&mut rng, 2 * pair + turn) * [1.0, factor][side]));
            }
            let judged =
                (pair % (1 + pair / 10) == 0).then(|| judge(Before::Paired(&sides[0]), &sides[1], &Limits::default()));
            if let Some(judged) = judged.filter(|judged| is_settled(judged)) {
                return overall(&judged);
            }
        }
        Verdict::Inconclusive
    }

    fn count(verdict: Verdict, metrics: &[Metric], noise: Noise, factor: f64) -> usize {
        (0..40).filter(|&seed| trial(seed, metrics, noise, factor) == verdict).count()
    }

    #[test]
    fn under_any_noise_the_same_build_passes_and_a_slower_one_does_not() {
        for (name, noise) in NOISES {
            let [passes, alarms] =
                [Verdict::Pass, Verdict::Regression].map(|verdict| count(verdict, &[Metric::Cpu], noise, 1.0));
            assert!(passes >= 32 && alarms == 0, "{name}: {passes} passes, {alarms} alarms");
            assert!(count(Verdict::Regression, &[Metric::Cpu], noise, 1.07) >= 38, "{name}");
        }
    }

    #[test]
    fn at_the_very_threshold_false_alarms_stay_rare_over_all_metrics_and_all_looks() {
        let metrics = [Metric::Cpu, Metric::Cycles, Metric::PageAlloc, Metric::PeakMemory];
        let alarms: usize = NOISES.iter().map(|&(_, noise)| count(Verdict::Regression, &metrics, noise, 1.03)).sum();
        assert!(alarms <= 6, "{alarms} of 120");
    }

    #[test]
    fn swapping_the_sides_mirrors_the_estimate() {
        let mut rng = Rng::with_seed(1);
        let [old, new] = [1.0, 1.1].map(|factor| [(); 15].map(|()| run(&[Metric::Cpu], || factor * jitter(&mut rng))));
        let estimate = |old: &[Measured], new| judge(Before::Paired(old), new, &Limits::default())[0].estimate;
        let (forth, back) = (estimate(&old, &new), estimate(&new, &old));
        for (one, other) in [(forth.change, back.change), (forth.low, back.high), (forth.high, back.low)] {
            assert!(((1.0 + one) * (1.0 + other) - 1.0).abs() < 1e-5, "{forth:?} {back:?}");
        }
    }

    #[test]
    fn nothing_passes_on_few_runs_without_cpu_time_or_with_rare_slow_runs() {
        let verdict = |metric, runs, new: &dyn Fn(usize) -> f64| {
            let old = vec![run(&[metric], || 1.0); runs];
            let new: Vec<_> = (0..runs).map(|index| run(&[metric], || new(index))).collect();
            overall(&judge(Before::Paired(&old), &new, &Limits::default()))
        };
        assert_eq!(verdict(Metric::Cpu, 10, &|_| 1.0), Verdict::Pass);
        assert_eq!(verdict(Metric::Cpu, 4, &|_| 0.5), Verdict::Inconclusive);
        assert_eq!(verdict(Metric::PeakMemory, 30, &|_| 1.0), Verdict::Inconclusive);
        assert_ne!(verdict(Metric::Cpu, 30, &|index| if index % 10 == 0 { 2.0 } else { 1.0 }), Verdict::Pass);
    }

    #[test]
    fn a_slower_or_a_faster_day_gives_no_verdict_on_time() {
        let runs = |factor: f64| vec![run(&[Metric::Cpu], || factor); 20];
        let baseline = Baseline { runs: runs(1.0), references: vec![[1_000_000; 2]; 20], ..Baseline::default() };
        let verdict = |day: f64, code: f64| {
            let references = [[1_000_000, (1e6 * day) as u64]; 20];
            overall(&judge(
                Before::Saved(&baseline, &baseline.machine, &references),
                &runs(day * code),
                &Limits::default(),
            ))
        };
        assert_eq!(
            [verdict(1.0, 1.0), verdict(1.0, 1.1), verdict(1.1, 2.0)],
            [Verdict::Pass, Verdict::Regression, Verdict::Regression]
        );
        assert_eq!([verdict(1.2, 1.0), verdict(0.8, 1.2)], [Verdict::Inconclusive; 2]);
    }
}
