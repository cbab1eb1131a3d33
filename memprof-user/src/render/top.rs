//! The table of functions, as text and as JSON.

use serde_json::{Value, json};

use super::text::{amount, clipped, figure, percent, table};
use crate::analysis::top::{Line, Row, Table};
use crate::model::Kind;

pub const ROWS: usize = 30;
const NAME_WIDTH: usize = 100;

pub fn function_name(name: &str, kind: Kind) -> String {
    clipped(name, NAME_WIDTH) + if kind == Kind::Kernel { " [kernel]" } else { "" }
}

pub fn text(top: &Table<'_>, limit: usize) -> String {
    let (event, all) = (&top.recording.events[top.event as usize], top.all.value);
    let title = format!("function, of {} {}", amount(all, event.unit), event.name);
    let head: Vec<_> =
        ["self", "", "total", ""].iter().chain(&top.rate_names).map(|name| name.to_string()).chain([title]).collect();
    let row = |row: &Row<'_>| {
        let values = [row.share.own.value, row.share.total.value]
            .into_iter()
            .flat_map(|value| [amount(value, event.unit), percent(value, all)]);
        let rates = row.rates.iter().map(|rate| rate.map_or("-".to_owned(), figure));
        values.chain(rates).chain([function_name(row.name, row.kind)]).collect()
    };
    let name_column = head.len() - 1;
    table(&[head].into_iter().chain(top.rows.iter().take(limit).map(row)).collect::<Vec<_>>(), &[name_column])
}

pub fn json(top: &Table<'_>, limit: usize) -> Value {
    let event = &top.recording.events[top.event as usize];
    let function = |(row, lines): (&Row<'_>, Vec<Line<'_>>)| {
        let lines: Vec<_> =
            lines.iter().map(|line| json!({"file": line.file, "line": line.line, "total": line.value})).collect();
        let mut function = json!({
            "name": row.name,
            "kind": row.kind,
            "self": row.share.own.value,
            "total": row.share.total.value,
            "samples": row.share.own.count,
            "lines": lines,
        });
        for (name, rate) in top.rate_names.iter().zip(&row.rates) {
            function[name.to_lowercase().replace(' ', "_")] = json!(rate);
        }
        function
    };
    let functions: Vec<_> = top.rows.iter().zip(top.hottest_lines()).take(limit).map(function).collect();
    json!({"event": event.name, "unit": event.unit, "total": top.all.value, "samples": top.all.count, "functions": functions})
}
