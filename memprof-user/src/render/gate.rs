//! The gate's outcome for a terminal, a script, a pull request and a CI server.

use std::collections::BTreeSet;

use html_escape::{encode_double_quoted_attribute as attribute, encode_text};
use serde_json::{Value, json};

use super::text::{amount, clipped, printable, table};
use crate::model::gate::{Culprit, Estimate, Judged, Metric, Outcome, Verdict};

const NAME_WIDTH: usize = 100;
const HEAD: [&str; 7] = ["metric", "before", "after", "median change", "95% bounds", "limit", "verdict"];

pub fn word(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Pass => "pass",
        Verdict::Inconclusive => "inconclusive",
        Verdict::Regression => "regression",
    }
}

fn percent(fraction: f64) -> String {
    let decimals = if fraction.abs() < 0.01 { 2 } else { 1 };
    format!("{:+.decimals$}%", (fraction * 1e4).round() / 100.0 + 0.0)
}

fn name(judged: &Judged) -> String {
    judged.metric.name().to_owned() + if judged.is_budget { " budget" } else { "" }
}

fn cells(judged: &Judged) -> Vec<String> {
    let Estimate { change, low, high } = judged.estimate;
    let [before, after] = [judged.before, judged.after].map(|value| amount(value as u64, judged.metric.traits().unit));
    let bounds =
        if (high - low).is_finite() { format!("{} to {}", percent(low), percent(high)) } else { "unknown".to_owned() };
    let limit = if judged.is_budget { before.clone() } else { percent(judged.threshold) };
    let verdict = if judged.is_gated { word(judged.verdict) } else { "not gated" };
    vec![
        name(judged),
        if judged.is_budget { String::new() } else { before },
        after,
        percent(change),
        bounds,
        limit,
        verdict.to_owned(),
    ]
}

fn place(culprit: &Culprit) -> String {
    match culprit.line {
        0 => String::new(),
        line => format!("{}:{line}", printable(&culprit.file)),
    }
}

fn headline(outcome: &Outcome) -> String {
    format!("{} after {} runs of each in {:.1} s", word(outcome.verdict), outcome.runs, outcome.seconds)
}

/// A warning of wall time that has risen, and what would settle a verdict that is open.
pub fn advice(metrics: &[Judged], verdict: Verdict, runs: usize, seconds: f64, is_from_baseline: bool) -> Vec<String> {
    let is_slower =
        |judged: &&Judged| judged.metric == Metric::Wall && !judged.is_gated && judged.verdict == Verdict::Regression;
    let warnings = metrics.iter().filter(is_slower).map(|judged| {
        format!(
            "warning: wall time has clearly risen, by {}. --wall makes that a regression",
            percent(judged.estimate.change)
        )
    });
    let line = |judged: &Judged| {
        let (Estimate { change, low, high }, name) = (judged.estimate, name(judged));
        // Bounds narrow with the root of the runs.
        let factor = ((high - low) / 2.0 / (change - judged.threshold).abs()).powi(2).max(1.5);
        let longer = |factor: f64| format!("--max-time {:.0}s", (seconds * factor * 1.5).ceil().max(1.0));
        match judged.hopeless {
            Some(why) => format!("{why}, so its times say nothing here. Use --against, or set --budget cpu=TIME"),
            None if !factor.is_finite() || runs < 10 => {
                format!("{runs} runs are too few. Try {}", longer(12.0 / runs as f64))
            }
            None if high < judged.threshold => {
                format!(
                    "{name} is within its limit in most runs, but not in the mean. Look for runs that are slow now and then"
                )
            }
            None if is_from_baseline && judged.metric.traits().is_speed => {
                format!("the machine's speed varies too much to compare {name} with a baseline. Use --against")
            }
            None if factor < 50.0 => {
                format!("{name} may lie on either side of its limit. {} should settle it", longer(factor))
            }
            None => {
                format!("{name} lies too near its limit to tell. A limit of {} would pass", percent(high.max(change)))
            }
        }
    };
    let is_open = |judged: &&Judged| verdict == Verdict::Inconclusive && judged.is_gated && judged.verdict == verdict;
    warnings.chain(metrics.iter().filter(is_open).map(line).collect::<BTreeSet<_>>()).collect()
}

pub fn text(outcome: &Outcome) -> String {
    let rows: Vec<_> =
        [HEAD.map(str::to_owned).to_vec()].into_iter().chain(outcome.metrics.iter().map(cells)).collect();
    let mut text =
        format!("{}: {}\n\n{}", clipped(&outcome.name, NAME_WIDTH), headline(outcome), table(&rows, &[0, 6]));
    if !outcome.culprits.is_empty() {
        let row = |culprit: &Culprit| {
            vec![
                percent(culprit.change),
                culprit.metric.name().to_owned(),
                clipped(&culprit.function, NAME_WIDTH),
                place(culprit),
            ]
        };
        let rows: Vec<_> = outcome.culprits.iter().map(row).collect();
        text += &format!(
            "\n  Culprits, with their own growth as a part of the earlier total:\n{}",
            table(&rows, &[1, 2, 3])
        );
    }
    let notes: String = outcome.notes.iter().map(|note| format!("  * {}\n", printable(note))).collect();
    text + if notes.is_empty() { "" } else { "\n" } + &notes
}

pub fn json(verdict: Verdict, outcomes: &[Outcome]) -> Value {
    let (mut metrics, mut culprits) = (Vec::new(), Vec::new());
    for outcome in outcomes {
        metrics.extend(outcome.metrics.iter().map(|judged| {
            let Estimate { change, low, high } = judged.estimate;
            json!({
                "benchmark": outcome.name, "name": judged.metric, "budget": judged.is_budget, "gated": judged.is_gated,
                "before": judged.before, "after": judged.after, "change": change, "low": low, "high": high,
                "threshold": judged.threshold, "verdict": judged.verdict,
            })
        }));
        culprits.extend(outcome.culprits.iter().map(|culprit| (culprit, &outcome.name)));
    }
    culprits.sort_by(|a, b| b.0.change.total_cmp(&a.0.change));
    let culprit = |(culprit, benchmark): (&Culprit, &String)| {
        let mut culprit = json!(culprit);
        culprit["benchmark"] = json!(benchmark);
        culprit
    };
    let benchmark = |outcome: &Outcome| json!({"name": outcome.name, "verdict": outcome.verdict, "runs": outcome.runs, "seconds": outcome.seconds, "notes": outcome.notes});
    json!({
        "verdict": verdict,
        "metrics": metrics,
        "culprits": culprits.into_iter().map(culprit).collect::<Vec<_>>(),
        "benchmarks": outcomes.iter().map(benchmark).collect::<Vec<_>>(),
    })
}

/// As numeric references, which no flavour of Markdown reads as markup.
fn escaped(text: &str) -> String {
    let escape = |c: char| if "\\`*_[]<>|&#~@$!".contains(c) { format!("&#{};", u32::from(c)) } else { c.to_string() };
    clipped(text, 2 * NAME_WIDTH).chars().map(escape).collect()
}

pub fn markdown(verdict: Verdict, outcomes: &[Outcome]) -> String {
    let row = |cells: &[String]| format!("| {} |\n", cells.join(" | "));
    let mut text = format!("## memprof gate: {}\n", word(verdict));
    for outcome in outcomes {
        text += &format!("\n### {}\n\n{}.\n\n", escaped(&outcome.name), headline(outcome));
        text += &(row(&HEAD.map(str::to_owned)) + "|:--|--:|--:|--:|--:|--:|:--|\n");
        text.extend(outcome.metrics.iter().map(|judged| row(&cells(judged))));
        if !outcome.culprits.is_empty() {
            text += "\n| culprit | metric | own growth | where |\n|:--|:--|--:|:--|\n";
        }
        text.extend(outcome.culprits.iter().map(|culprit| {
            row(&[
                escaped(&culprit.function),
                culprit.metric.name().to_owned(),
                percent(culprit.change),
                escaped(&place(culprit)),
            ])
        }));
        text.extend(outcome.notes.iter().map(|note| format!("\n> {}\n", escaped(note))));
    }
    text
}

/// A test for each benchmark. One that is inconclusive shows as skipped.
pub fn junit(outcomes: &[Outcome]) -> String {
    let case = |outcome: &Outcome| {
        let (message, details) = (headline(outcome), text(outcome));
        let element = match outcome.verdict {
            Verdict::Pass => String::new(),
            Verdict::Inconclusive => format!(r#"<skipped message="{message}"/>"#),
            Verdict::Regression => format!(r#"<failure message="{message}">{}</failure>"#, encode_text(&details)),
        };
        format!(
            "  <testcase classname=\"memprof\" name=\"{}\" time=\"{:.3}\">{element}<system-out>{}</system-out></testcase>\n",
            attribute(&printable(&outcome.name)),
            outcome.seconds,
            encode_text(&details)
        )
    };
    let count = |verdict| outcomes.iter().filter(|outcome| outcome.verdict == verdict).count();
    format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites><testsuite name=\"memprof gate\" tests=\"{}\" failures=\"{}\" \
         errors=\"0\" skipped=\"{}\">\n{}</testsuite></testsuites>\n",
        outcomes.len(),
        count(Verdict::Regression),
        count(Verdict::Inconclusive),
        outcomes.iter().map(case).collect::<String>()
    )
}
