//! The summary that `profile` ends with, and that `summary.txt` holds.

use super::text::{amount, clipped, count, duration, figure, percent, printable, table, utc};
use super::top;
use crate::analysis::top::Table;
use crate::analysis::totals::{Totals, by_memory, by_process, cpi};
use crate::model::{self, Recording, Run};

pub const HOTTEST: usize = 10;
const BREAKS_SHOWN: usize = 10;
const NAME_WIDTH: usize = 100;

pub fn summary(recording: &Recording) -> String {
    [headline(recording), hottest(recording), totals(recording), remarks(recording)]
        .into_iter()
        .filter(|part| !part.is_empty())
        .collect::<Vec<_>>()
        .join("\n")
}

pub fn headline(recording: &Recording) -> String {
    let length = if recording.run.is_imported { String::new() } else { format!(": {}", length(recording)) };
    format!("{}{length}\n", clipped(&recording.run.target, NAME_WIDTH))
}

pub fn length(recording: &Recording) -> String {
    let run = &recording.run;
    let rates = || {
        recording
            .rates
            .iter()
            .map(|&(_, frequency_hz, halvings)| Run { frequency_hz, halvings, ..Run::default() }.rate_hz())
    };
    let (lowest, highest) = (rates().fold(run.rate_hz(), f64::min), rates().fold(run.rate_hz(), f64::max));
    let rate = if lowest < highest { format!("{lowest} to {highest}") } else { highest.to_string() };
    if run.series != 0 {
        let [from, to] = run.span_ns().map(utc);
        return format!("{}{from} to {to} at {rate} Hz", if run.is_filtered { "filtered, " } else { "" });
    }
    format!("{}{} at {rate} Hz", if run.is_filtered { "filtered from " } else { "" }, duration(run.duration_ns))
}

/// `cpu` if it has samples, or else the first event that has.
pub fn main_event(recording: &Recording) -> Option<u32> {
    [model::CPU]
        .into_iter()
        .chain(recording.events.iter().map(|event| &*event.name))
        .find_map(|name| recording.sampled_event(name))
}

/// Inlined code counts as its holder's, or in C++ and Rust the ten would all be one-line helpers.
fn hottest(recording: &Recording) -> String {
    let mut functions = main_event(recording).map(|event| Table::new(recording, event, false));
    functions.iter_mut().for_each(|functions| functions.rows.retain(|row| row.share.own.value > 0));
    let functions = functions.filter(|functions| !functions.rows.is_empty());
    functions
        .map(|functions| {
            format!("  The hottest functions, with the code inlined in them:\n{}", top::text(&functions, HOTTEST))
        })
        .unwrap_or_default()
}

pub fn totals(recording: &Recording) -> String {
    let mut rows = vec![["event", "total", "samples", "whole stacks"].map(str::to_owned).to_vec()];
    for (event, index) in recording.events.iter().zip(0..) {
        let totals = Totals::of(recording, index);
        let remark = match event.ran_share {
            _ if event.never_ran() => "never ran: no counter was free".to_owned(),
            Some(share) => format!("scaled up from {:.0}% of the time", share * 100.0),
            None if totals.lost > 0 => format!("{} lost", percent(totals.lost, totals.all.value)),
            None => {
                let part = |(name, value): (&str, u64)| {
                    format!("{} {}", amount(value, event.unit), name.trim_matches(['[', ']']))
                };
                by_memory(recording, index).into_iter().map(part).collect::<Vec<_>>().join(", ")
            }
        };
        let total = if event.never_ran() { "unknown".to_owned() } else { amount(totals.all.value, event.unit) };
        let whole = if totals.all.value > 0 { percent(totals.whole, totals.all.value) } else { "-".to_owned() };
        rows.push(vec![event.name.clone(), total, count(totals.all.count as f64), whole, remark]);
    }
    rows.extend(cpi(recording).map(|cpi| vec!["CPI".to_owned(), figure(cpi)]));
    let mut text = table(&rows, &[0, 4]);
    if let Some(times) = recording.run.scheduling {
        let throttled =
            times.throttled_ns.map_or("throttling not reported".to_owned(), |ns| format!("throttled {}", duration(ns)));
        let (ran, waited, blocked) = (duration(times.ran_ns), duration(times.waited_ns), duration(times.blocked_ns));
        text +=
            &format!("\n  Over all threads: ran {ran}, waited for a CPU {waited}, {throttled}, blocked {blocked}.\n");
    }
    text
}

/// Losses, notes and advice, a line each.
pub fn remarks(recording: &Recording) -> String {
    let losses = recording.losses.iter().map(|loss| format!("{} x {}", loss.count, loss.explanation));
    let lines = oom_kills(recording)
        .chain(breaks(recording))
        .chain(losses)
        .chain(recording.notes.iter().cloned())
        .chain(advice(recording));
    lines.map(|line| format!("  * {}\n", printable(&line))).collect()
}

fn breaks(recording: &Recording) -> impl Iterator<Item = String> {
    let line = |ends: &[u64; 2]| {
        let [from, to] = ends.map(|time_ns| utc(recording.run.start_unix_ns.saturating_add(time_ns)));
        format!(
            "a break from {from} to {to}: windows are missing. If the agent restarted, page-live starts afresh there"
        )
    };
    let more = recording.breaks.len().checked_sub(BREAKS_SHOWN + 1).map(|more| format!("and {} more breaks", more + 1));
    recording.breaks.iter().take(BREAKS_SHOWN).map(line).chain(more)
}

fn oom_kills(recording: &Recording) -> impl Iterator<Item = String> {
    let held = recording.event_index(model::PAGE_LIVE).map(|event| by_process(recording, event));
    recording.marks.iter().filter(|mark| mark.name == model::OOM_KILL).filter_map(move |mark| {
        let (index, when) = (mark.process? as usize, duration(mark.time_ns));
        let (pid, name) = (recording.processes[index].pid, &recording.processes[index].name);
        let holding =
            held.as_ref().map(|held| format!(", holding {}: see page-live", amount(held[index], model::Unit::Bytes)));
        Some(format!("the OOM killer ended {name} (pid {pid}) after {when}{}", holding.unwrap_or_default()))
    })
}

/// Says why, if the heap view shows next to nothing of a target that took many pages.
pub fn why_heap_is_empty(recording: &Recording) -> Option<String> {
    let total = |name| recording.event_index(name).map(|event| Totals::of(recording, event).all.value);
    let (heap, pages) = (total(model::HEAP_ALLOC)?, total(model::PAGE_ALLOC).unwrap_or(0));
    (!recording.run.is_filtered && (heap == 0 || heap < 1 << 20 && pages > 32 << 20)).then(|| {
        "the heap view is all but empty: the program maps its memory itself, or has its allocator linked in, \
         or did not load the heap library. page-live shows its memory all the same"
            .to_owned()
    })
}

fn advice(recording: &Recording) -> impl Iterator<Item = String> {
    let run = &recording.run;
    let has_no_cpu = recording.event_index(model::CPU).is_some_and(|cpu| recording.samples_of(cpu).next().is_none());
    let no_samples = (has_no_cpu || main_event(recording).is_none()).then(|| why_no_samples(recording));
    // Idle thread pools and waiting parents are blocked all the time, so the target must also leave the CPU idle.
    let waits = run
        .scheduling
        .is_some_and(|times| times.blocked_ns > times.ran_ns && times.ran_ns + times.waited_ns < run.duration_ns / 2);
    let off_cpu = (waits && recording.event_index(model::OFF_CPU).is_none())
        .then(|| "the target was mostly blocked: add `-e +off-cpu` to see where".to_owned());
    no_samples.into_iter().chain(off_cpu).chain(why_heap_is_empty(recording))
}

pub fn why_no_samples(recording: &Recording) -> String {
    let period_ns = 1_000_000_000 / recording.run.frequency_hz.max(1);
    match recording.run.scheduling.filter(|_| recording.event_index(model::CPU).is_some()) {
        _ if recording.run.is_filtered => "no samples pass the filters. `memprof info` shows what there is".to_owned(),
        _ if recording.run.is_imported => "no samples: every value in it is 0. Give a file that has some".to_owned(),
        Some(times) if times.ran_ns < 4 * period_ns => format!(
            "no CPU samples: the target ran for {}, and one is taken every {}. Give it more work, or raise -F",
            duration(times.ran_ns),
            duration(period_ns)
        ),
        _ => "no samples: none of the events occurred in the target. Record for longer, or choose others with -e"
            .to_owned(),
    }
}
