//! Numbers and names as people read them.

use std::borrow::Cow;

use crate::model::Unit;

/// Replaces what would break a line, steer a terminal, or be invalid in XML.
pub fn printable(name: &str) -> Cow<'_, str> {
    let is_unprintable = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{fffe}' | '\u{ffff}');
    if name.contains(is_unprintable) { name.replace(is_unprintable, "\u{fffd}").into() } else { name.into() }
}

/// At most `width` characters of a name, on one line.
pub fn clipped(name: &str, width: usize) -> String {
    let name = printable(name);
    if name.chars().count() <= width {
        name.into_owned()
    } else {
        name.chars().take(width - 1).chain(['…']).collect()
    }
}

/// Three significant digits.
pub fn figure(value: f64) -> String {
    match value.abs() {
        0.0 => "0".to_owned(),
        size if size >= 99.95 => format!("{value:.0}"),
        size if size >= 9.995 => format!("{value:.1}"),
        size if size >= 0.1 => format!("{value:.2}"),
        size if size >= 0.001 => format!("{value:.4}"),
        _ => format!("{value:.1e}"),
    }
}

fn scaled(value: f64, step: f64, units: &[&str]) -> String {
    let power = (1..units.len()).take_while(|&power| value.abs() >= step.powi(power as i32)).count();
    let number =
        if power == 0 && value.fract() == 0.0 { value.to_string() } else { figure(value / step.powi(power as i32)) };
    format!("{number}{}", units[power])
}

pub fn count(value: f64) -> String {
    scaled(value, 1000.0, &["", "k", "M", "G", "T"])
}

pub fn amount(value: u64, unit: Unit) -> String {
    match unit {
        Unit::Nanoseconds if value == 0 => "0 s".to_owned(),
        Unit::Nanoseconds => scaled(value as f64, 1000.0, &[" ns", " µs", " ms", " s"]),
        Unit::Bytes => scaled(value as f64, 1024.0, &[" B", " KiB", " MiB", " GiB", " TiB"]),
        Unit::Events => count(value as f64),
    }
}

pub fn duration(nanoseconds: u64) -> String {
    amount(nanoseconds, Unit::Nanoseconds)
}

pub fn utc(unix_ns: u64) -> String {
    humantime::format_rfc3339_millis(std::time::UNIX_EPOCH + std::time::Duration::from_nanos(unix_ns)).to_string()
}

pub fn percent(part: u64, whole: u64) -> String {
    // Nothing short of all of it reads as 100%.
    let share = part as f64 * 100.0 / whole.max(1) as f64;
    format!("{:.1}%", if part < whole { share.min(99.9) } else { share })
}

/// Lines up rows of cells. The columns in `left` are flush left, and the others flush right.
pub fn table(rows: &[Vec<String>], left: &[usize]) -> String {
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max().unwrap_or(0)
    };
    let widths: Vec<_> = (0..rows.iter().map(Vec::len).max().unwrap_or(0)).map(width).collect();
    let line = |row: &Vec<String>| {
        let cell = |(column, (cell, &width)): (usize, (&String, &usize))| {
            if left.contains(&column) { format!("  {cell:<width$}") } else { format!("  {cell:>width$}") }
        };
        row.iter().zip(&widths).enumerate().map(cell).collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
