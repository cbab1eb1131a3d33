//! The files of a report.

use std::io;

use super::html::{self, Figure};
use super::{change, flame, ratio, summary, top};
use crate::analysis::change::Comparison;
use crate::analysis::ratio::Ratio;
use crate::analysis::top::Table;
use crate::analysis::totals::cpi_events;
use crate::model::Recording;

const CPI: &str = "cpi.svg";

/// Each file's name and contents. An event without samples has no graph.
pub fn files(
    recording: &Recording,
    comparisons: &[Comparison<'_>],
    by_thread: bool,
) -> io::Result<Vec<(String, String)>> {
    let mut files = Vec::new();
    for (event, index) in
        recording.events.iter().filter_map(|event| Some((event, recording.sampled_event(&event.name)?)))
    {
        files.push((format!("{}.svg", event.name), flame::of_event(recording, index, by_thread)?));
    }
    // These graphs are also on the page, each with its heading and its table.
    let (first_figure, mut captions) = (files.len(), Vec::new());
    if let Some((cycles, instructions)) = cpi_events(recording) {
        files.push((CPI.to_owned(), ratio::draw(recording, &Ratio::new(recording, cycles, instructions, by_thread))?));
        captions.push((
            "Cycles per instruction".to_owned(),
            top::text(&Table::new(recording, cycles, false), summary::HOTTEST),
        ));
    }
    for comparison in comparisons {
        let name = &recording.events[comparison.after.1 as usize].name;
        files.push((format!("{name}-change.svg"), change::graph(comparison, by_thread)?));
        captions.push((format!("Change in {name}"), change::text(comparison, true, summary::HOTTEST)));
    }
    let figures: Vec<_> = captions
        .into_iter()
        .zip(&files[first_figure..])
        .map(|((heading, text), (_, svg))| Figure { heading, svg, text })
        .collect();
    let table = summary::main_event(recording).map(|event| top::text(&Table::new(recording, event, true), top::ROWS));
    let changes = comparisons.iter().map(|comparison| change::text(comparison, true, top::ROWS));
    let summary = [summary::summary(recording)].into_iter().chain(table).chain(changes).collect::<Vec<_>>().join("\n");
    let page = html::page(recording, &figures, by_thread);
    files.extend([("index.html".to_owned(), page), ("summary.txt".to_owned(), summary)]);
    Ok(files)
}

/// The names that a report of this recording may have given to graphs.
pub fn graph_names(recording: &Recording) -> Vec<String> {
    let cpi = cpi_events(recording).map(|_| CPI.to_owned());
    recording
        .events
        .iter()
        .flat_map(|event| ["", "-change"].map(|kind| format!("{}{kind}.svg", event.name)))
        .chain(cpi)
        .collect()
}
