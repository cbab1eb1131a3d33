//! Before and after, as a graph, a table and JSON.

use std::io;

use serde_json::{Value, json};

use super::flame::{GREY, Graph, title};
use super::ratio::{color, legend};
use super::text::{amount, table};
use super::top::function_name;
use crate::analysis::change::{Change, Comparison, Row};
use crate::model::Event;

/// A change of this many percent, or more, has the strongest colour.
const FULL_PERCENT: f64 = 50.0;

fn event<'a>(comparison: &Comparison<'a>) -> &'a Event {
    &comparison.after.0.events[comparison.after.1 as usize]
}

fn percent(change: Change) -> f64 {
    (100.0 * change.amount() / change.before).round()
}

fn relative(change: Change) -> String {
    match change {
        _ if !change.is_significant() => "~".to_owned(),
        Change { before: 0.0, .. } => "new".to_owned(),
        Change { after: 0.0, .. } => "gone".to_owned(),
        _ => format!("{:+}%", percent(change)),
    }
}

pub fn graph(comparison: &Comparison<'_>, by_thread: bool) -> io::Result<String> {
    let ((tree, changes), event) = (comparison.tree(by_thread), event(comparison));
    // Each stack is as wide as it was on its larger side, so that what vanished stays in view.
    let own = |index: usize| {
        tree.nodes[index].own[0].value.max((tree.nodes[index].own[1].value as f64 * comparison.scale) as u64)
    };
    let mut widths: Vec<u64> = (0..tree.nodes.len()).map(own).collect();
    for index in (1..widths.len()).rev() {
        widths[tree.nodes[index].parent] = widths[tree.nodes[index].parent].saturating_add(widths[index]);
    }
    let what = if comparison.is_normalised { "share".to_owned() } else { relative(comparison.overall()) };
    let graph = Graph {
        tree: &tree,
        widths,
        event,
        title: title(&format!("Change in {} ({what})", event.name), comparison.after.0),
        subtitle: "Width is the larger of before and after. Colour and [figure] are the change with callees: red is more. Grey: within noise.".to_owned(),
        legend: legend([format!("-{FULL_PERCENT}%"), "0".to_owned(), format!("+{FULL_PERCENT}%")]),
    };
    graph.draw(|node| match changes[node] {
        change if change.is_significant() => {
            (format!("[{}] ", relative(change)), color(0.5 + percent(change) / FULL_PERCENT / 2.0))
        }
        _ => (String::new(), GREY),
    })
}

pub fn text(comparison: &Comparison<'_>, with_inlined: bool, limit: usize) -> String {
    let (event, overall) = (event(comparison), comparison.overall());
    let plain = |value: f64| amount(value.abs().round() as u64, event.unit);
    let cells = |change: Change| {
        [format!("{}{}", if change.amount() < 0.0 { "-" } else { "+" }, plain(change.amount())), relative(change)]
    };
    let row = |row: &Row<'_>| {
        [
            &cells(row.own)[..],
            &cells(row.total),
            &[plain(row.total.before), plain(row.total.after), function_name(row.name, row.kind)],
        ]
        .concat()
    };
    let head = ["self", "", "total", "", "total before", "total after", "function (~ is within noise)"]
        .map(str::to_owned)
        .to_vec();
    let rows: Vec<_> =
        [head].into_iter().chain(comparison.functions(with_inlined).iter().take(limit).map(row)).collect();
    let scaled = if comparison.is_normalised { ", with the former scaled to the latter" } else { "" };
    format!(
        "  {}: {} before, {} after{scaled}\n{}",
        event.name,
        plain(overall.before),
        plain(overall.after),
        table(&rows, &[6])
    )
}

pub fn json(comparison: &Comparison<'_>, with_inlined: bool, limit: usize) -> Value {
    let change = |change: Change| {
        let [before, after, amount] = [change.before, change.after, change.amount()].map(|value| value.round() as i64);
        json!({"before": before, "after": after, "change": amount, "significant": change.is_significant()})
    };
    let function = |row: &Row<'_>| json!({"name": row.name, "kind": row.kind, "self": change(row.own), "total": change(row.total)});
    let (event, functions) =
        (event(comparison), comparison.functions(with_inlined).iter().take(limit).map(function).collect::<Vec<_>>());
    json!({"event": event.name, "unit": event.unit, "total": change(comparison.overall()), "functions": functions})
}
