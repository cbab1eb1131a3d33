//! A recording's timelines as events of Chrome's trace format, alone or inside another program's trace.

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use super::text::utc;
use super::timeline::SERIES;
use super::trace::Trace;
use crate::model::Recording;

/// The process that the machine's own counters are shown under.
const MACHINE_PID: u32 = 1;
/// A trace whose times are all larger than its own length by this factor did not start counting at its own start.
const FAR_FROM_ZERO: f64 = 10.0;

/// Each event, with the nanoseconds from the recording's start for which it holds.
fn events(recording: &Recording) -> Vec<(Range<u64>, Value)> {
    let mut events = Vec::new();
    for pair in recording.system.windows(2) {
        let counter = |[user, sys, idle]: [f64; 3]| json!({"name": "cpu", "ph": "C", "pid": MACHINE_PID, "args": {"user": user, "sys": sys, "idle": idle}});
        events.extend(pair[1].shares_since(&pair[0]).map(|shares| (pair[0].time_ns..pair[1].time_ns, counter(shares))));
    }
    for process in &recording.processes {
        for (index, point) in process.timeline.iter().enumerate() {
            let values: serde_json::Map<_, _> =
                SERIES.iter().filter_map(|(name, value)| Some((name.to_string(), value(point)?.into()))).collect();
            let until_ns = process.timeline.get(index + 1).unwrap_or(point).time_ns;
            events.push((
                point.time_ns..until_ns,
                json!({"name": format!("memory of {}", process.name), "ph": "C", "pid": process.pid, "args": values}),
            ));
        }
    }
    for (name, time_ns) in recording.phases() {
        events.push((time_ns, json!({"name": name, "cat": "phase", "ph": "X", "pid": MACHINE_PID, "tid": 0})));
    }
    for (mark, process) in
        recording.marks.iter().filter_map(|mark| Some((mark, &recording.processes[mark.process? as usize])))
    {
        events.push((
            mark.time_ns..mark.time_ns,
            json!({"name": mark.name, "ph": "i", "s": "p", "pid": process.pid, "tid": process.pid}),
        ));
    }
    events
}

/// The events that fall within `range_us`, on a clock that read `start_us` at the recording's start.
fn timed(recording: &Recording, start_us: f64, range_us: &Range<f64>) -> Vec<String> {
    let place = |(time_ns, mut event): (Range<u64>, Value)| {
        let [from, to] = [time_ns.start, time_ns.end].map(|time_ns| (start_us + time_ns as f64 / 1e3).floor());
        // What began earlier and still holds is moved up to the start.
        let ts = from.max(range_us.start.ceil());
        (ts <= range_us.end && (ts < to || ts == from)).then_some(())?;
        event["ts"] = json!(ts as i64);
        if event["ph"] == "X" {
            event["dur"] = json!((to.min(range_us.end) - ts) as i64);
        }
        Some(event.to_string())
    };
    events(recording).into_iter().filter_map(place).collect()
}

pub fn alone(recording: &Recording) -> Result<String> {
    let events = timed(recording, (recording.run.start_unix_ns / 1000) as f64, &(f64::MIN..f64::MAX));
    ensure!(
        !events.is_empty(),
        "it has no timelines, which only a recording of some length has. Try --format folded or pprof"
    );
    Ok(format!("{{\"traceEvents\":[\n{}\n]}}\n", events.join(",\n")))
}

/// `first_unix_ns` is when the trace's first event happened, if the user has said.
pub fn merged(recording: &Recording, trace: &Trace<'_>, first_unix_ns: Option<u64>) -> Result<String> {
    let (run, Some(range_us)) = (&recording.run, &trace.range_us) else {
        bail!("the trace has no event with a time. Give one that has")
    };
    let [unix_us, monotonic_us, length_us] =
        [run.start_unix_ns, run.start_monotonic_ns, run.duration_ns].map(|ns| (ns / 1000) as f64);
    let overlaps = |start_us: f64| start_us <= range_us.end && range_us.start <= start_us + length_us;
    let is_of_target = recording.processes.iter().any(|process| trace.pids.contains(&process.pid.into()));
    let is_far_from_zero = range_us.start > FAR_FROM_ZERO * (range_us.end - range_us.start).max(1e6);
    // Microseconds since boot reach a date in 2001 only after 31 years.
    let is_on_epoch = range_us.start > 1e15;
    let is_monotonic = run.start_monotonic_ns != 0
        && (is_of_target && overlaps(monotonic_us) && range_us.start > 1e6 || is_far_from_zero);
    let start_us = match (first_unix_ns, trace.zero_unix_us) {
        (Some(first_ns), _) => unix_us - (first_ns / 1000) as f64 + range_us.start,
        _ if is_on_epoch => unix_us,
        (_, Some(zero_us)) => unix_us - zero_us,
        _ if is_monotonic => monotonic_us,
        _ => bail!(
            "the trace's times run from {} to {} µs, on a clock that it does not name. Say with --trace-start when its first event happened",
            range_us.start,
            range_us.end
        ),
    };
    let date = |time_us: f64| utc(((time_us - start_us + unix_us) * 1e3) as u64);
    ensure!(
        overlaps(start_us),
        "the trace runs from {} to {}, and the recording from {} to {}. Record while the trace is written, or give --trace-start",
        date(range_us.start),
        date(range_us.end),
        date(start_us),
        date(start_us + length_us)
    );
    Ok(trace.with_events(&timed(recording, start_us, range_us)))
}
