//! `index.html`: one file with the summary, the graphs, the functions and the timelines.

use base64::Engine;
use html_escape::encode_text;
use serde_json::{Value, json};

use super::text::{clipped, printable, utc};
use super::timeline::SERIES;
use super::{flame, summary};
use crate::analysis::owners::{Owners, goes_to_owner};
use crate::analysis::top::Table;
use crate::analysis::tree::{Role, Tree};
use crate::model::{Kind, Process, Recording, Sample, TICK_NS};

const PAGE: &str = include_str!("page/index.html");
const STYLE: &str = include_str!("page/style.css");
const SCRIPT: &str = include_str!("page/script.js");
const PROCESSES_SHOWN: usize = 8;
const FUNCTIONS_WITH_LINES: usize = 500;

/// A picture that is drawn ahead, with its heading and any text to go with it.
pub struct Figure<'a> {
    pub heading: String,
    pub svg: &'a str,
    pub text: String,
}

pub fn page(recording: &Recording, figures: &[Figure<'_>], by_thread: bool) -> String {
    let run = &recording.run;
    let machine = format!("{} on {}, Linux {}, {} CPUs", utc(run.start_unix_ns), run.host, run.kernel, run.cpus);
    let figure = |figure: &Figure<'_>| {
        let (heading, data) = (encode_text(&figure.heading), base64::prelude::BASE64_STANDARD.encode(figure.svg));
        format!(
            r#"<section><h2>{heading}</h2><img alt="{heading}" src="data:image/svg+xml;base64,{data}"><pre>{}</pre></section>"#,
            encode_text(&figure.text)
        )
    };
    // One pass, so that nothing that is filled in can be taken for a place to fill.
    let fill = |name: &str| match name {
        "TITLE" => encode_text(&clipped(&run.target, 120)).into_owned(),
        "MACHINE" if run.is_imported => String::new(),
        "MACHINE" => encode_text(&format!("{}; {}", summary::length(recording), printable(&machine))).into_owned(),
        "SUMMARY" => {
            encode_text(&format!("{}{}", summary::totals(recording), summary::remarks(recording))).into_owned()
        }
        "FIGURES" => figures.iter().map(figure).collect(),
        "STYLE" => STYLE.to_owned(),
        "SCRIPT" => SCRIPT.to_owned(),
        // With no `<` in it, no name can end the script element.
        _ => data(recording, by_thread).to_string().replace('<', "\\u003c"),
    };
    PAGE.split("@@")
        .enumerate()
        .map(|(index, part)| if index % 2 == 0 { part.to_owned() } else { fill(part) })
        .collect()
}

fn data(recording: &Recording, by_thread: bool) -> Value {
    let (tree, node_of) = Tree::of_all_samples(recording, by_thread);
    let columns = |samples: &mut dyn Iterator<Item = &Sample>| {
        let (nodes, (ticks, values)): (Vec<_>, (Vec<_>, Vec<_>)) =
            samples.map(|sample| (node_of[&(sample.task, sample.stack)], (sample.tick, sample.value))).unzip();
        json!({"nodes": nodes, "ticks": ticks, "values": values})
    };
    let event = |index: u32| {
        let event = &recording.events[index as usize];
        let live = event.level().and_then(|(live, _)| recording.event_index(live));
        // Several holders may share a node, so the page gets the changes, which it can add up.
        let mut held = std::collections::HashMap::new();
        let mut history: Vec<_> = recording.history.iter().filter(|sample| Some(sample.event) == live).collect();
        history.sort_by_key(|sample| sample.tick);
        let change = |sample: &Sample| {
            let before = held.insert((sample.task, sample.stack), sample.value).unwrap_or(0);
            (node_of[&(sample.task, sample.stack)] as i64, sample.tick, sample.value as i64 - before as i64)
        };
        json!({
            "name": event.name,
            "unit": event.unit,
            "meaning": flame::meaning(event),
            "level": event.level().map(|(_, is_peak)| if is_peak { "peak" } else { "live" }),
            "goesToOwner": goes_to_owner(event),
            "samples": columns(&mut recording.samples_of(index)),
            "changes": history.into_iter().map(change).collect::<Vec<_>>(),
            "lines": lines(recording, index),
        })
    };
    let class = |role| match role {
        Role::Task => "task",
        Role::Marker => "marker",
        Role::Inlined => "inlined",
        Role::Function(Kind::Native) => "native",
        Role::Function(Kind::Unnamed) => "unnamed",
        Role::Function(Kind::Kernel) => "kernel",
        Role::Function(Kind::Script) => "script",
    };
    let is_unbroken = |from_ns: u64, to_ns: u64| {
        from_ns < to_ns && !recording.breaks.iter().any(|gap| from_ns < gap[1] && gap[0] < to_ns)
    };
    let paging = recording.paging.windows(2).filter(|pair| is_unbroken(pair[0].time_ns, pair[1].time_ns)).map(|pair| {
        let seconds = (pair[1].time_ns - pair[0].time_ns) as f64 / 1e9;
        let rates = pair[1]
            .counts
            .iter()
            .zip(pair[0].counts)
            .map(|(now, then)| (now.saturating_sub(then) as f64 / seconds).round());
        (pair[0].time_ns, pair[1].time_ns, rates.collect::<Vec<_>>())
    });
    let shares = recording
        .system
        .windows(2)
        .filter(|pair| is_unbroken(pair[0].time_ns, pair[1].time_ns))
        .filter_map(|pair| Some((pair[0].time_ns, pair[1].time_ns, pair[1].shares_since(&pair[0])?)));
    let mut processes: Vec<_> = recording.processes.iter().filter(|process| process.timeline.len() > 1).collect();
    processes.sort_by_key(|process| std::cmp::Reverse(process.timeline.iter().map(|point| point.rss).max()));
    let process = |process: &&Process| {
        let points: Vec<_> =
            process.timeline.iter().map(|point| (point.time_ns, SERIES.map(|(_, value)| value(point)))).collect();
        json!({"name": format!("{} ({})", printable(&process.name), process.pid), "points": points})
    };
    let mut owner_depths = vec![0; if recording.events.iter().any(goes_to_owner) { tree.nodes.len() } else { 0 }];
    if !owner_depths.is_empty() {
        let owners = Owners::new(recording);
        node_of.iter().for_each(|(&(_, stack), &node)| owner_depths[node] = owners.depth(stack));
    }
    json!({
        "ownerDepths": owner_depths,
        "names": tree.labels().map(|label| printable(&label.name)).collect::<Vec<_>>(),
        "classes": tree.labels().map(|label| class(label.role)).collect::<Vec<_>>(),
        "parents": tree.nodes.iter().map(|node| node.parent).collect::<Vec<_>>(),
        "labels": tree.nodes.iter().map(|node| node.label).collect::<Vec<_>>(),
        "events": recording.events.iter().filter_map(|event| recording.sampled_event(&event.name)).map(event).collect::<Vec<_>>(),
        "tickNs": TICK_NS,
        "durationNs": recording.run.duration_ns,
        "startMs": (recording.run.series != 0).then_some(recording.run.start_unix_ns / 1_000_000),
        "paging": paging.collect::<Vec<_>>(),
        "system": shares.collect::<Vec<_>>(),
        "processes": processes.iter().take(PROCESSES_SHOWN).map(process).collect::<Vec<_>>(),
        "otherProcesses": processes.len().saturating_sub(PROCESSES_SHOWN),
    })
}

/// Pairs of a function's name and its hottest lines.
fn lines(recording: &Recording, event: u32) -> Vec<(String, String)> {
    let table = Table::new(recording, event, true);
    let described =
        table.rows.iter().zip(table.hottest_lines()).filter(|(_, lines)| !lines.is_empty()).map(|(row, lines)| {
            let line = |line: &crate::analysis::top::Line<'_>| {
                format!(
                    "{}:{} ({})",
                    line.file.rsplit('/').next().unwrap_or_default(),
                    line.line,
                    super::text::percent(line.value, row.share.total.value)
                )
            };
            (
                printable(row.name).into_owned(),
                printable(&lines.iter().take(3).map(line).collect::<Vec<_>>().join(", ")).into_owned(),
            )
        });
    described.take(FUNCTIONS_WITH_LINES).collect()
}
