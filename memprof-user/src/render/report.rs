//! The files of a report.

use std::io;

use super::{flame, html, ratio, summary};
use crate::analysis::ratio::Ratio;
use crate::analysis::totals::{Totals, cpi_events};
use crate::model::Recording;

pub const INDEX: &str = "index.html";
pub const SUMMARY: &str = "summary.txt";
pub const CPI: &str = "cpi.svg";

/// Each file's name and contents. An event without samples has no graph.
pub fn files(recording: &Recording, by_thread: bool) -> io::Result<Vec<(String, String)>> {
    let mut files = Vec::new();
    for (event, index) in recording.events.iter().zip(0..) {
        if Totals::of(recording, index).all.value > 0 {
            files.push((format!("{}.svg", event.name), flame::of_event(recording, index, by_thread)?));
        }
    }
    if let Some((cycles, instructions)) = cpi_events(recording) {
        files.push((CPI.to_owned(), ratio::draw(recording, &Ratio::new(recording, cycles, instructions, by_thread))?));
    }
    let summary = summary::summary(recording);
    let page = html::page(recording, &summary, &files.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>());
    files.extend([(INDEX.to_owned(), page), (SUMMARY.to_owned(), summary)]);
    Ok(files)
}

/// The names that a report of this recording may have given to graphs.
pub fn graph_names(recording: &Recording) -> Vec<String> {
    let cpi = cpi_events(recording).map(|_| CPI.to_owned());
    recording.events.iter().map(|event| format!("{}.svg", event.name)).chain(cpi).collect()
}
