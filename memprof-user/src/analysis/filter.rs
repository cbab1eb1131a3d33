//! Narrows a recording to a stretch of time, some processes or some stacks. Every reader goes through here.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use regex_lite::Regex;

use crate::model::{Function, Kind, Recording, Sample, Task, nearest_tick};

#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// From the recording's start.
    pub since_ns: Option<u64>,
    pub until_ns: Option<u64>,
    pub pids: Vec<u32>,
    pub names: Vec<String>,
    /// With those below them.
    pub cgroups: Vec<String>,
    /// The starts of their ids.
    pub containers: Vec<String>,
    pub focus: Option<Regex>,
    pub ignore: Option<Regex>,
}

impl Filter {
    fn takes_task(&self, recording: &Recording, task: &Task) -> bool {
        fn any_or_none<T>(wanted: &[T], matches: impl Fn(&T) -> bool) -> bool {
            wanted.is_empty() || wanted.iter().any(matches)
        }
        let pid = task.process.map(|process| recording.processes[process as usize].pid);
        any_or_none(&self.pids, |&wanted| pid == Some(wanted))
            // The kernel keeps only the first 15 bytes of a name.
            && any_or_none(&self.names, |wanted| *wanted == task.process_name || task.process_name.len() == 15 && wanted.starts_with(&task.process_name))
            && any_or_none(&self.cgroups, |wanted| std::path::Path::new(&task.cgroup).starts_with(std::path::Path::new("/").join(wanted)))
            && any_or_none(&self.containers, |wanted| !task.container.is_empty() && task.container.starts_with(wanted))
    }

    /// By stack, whether any of its frames matches.
    fn matches(pattern: &Regex, recording: &Recording) -> Vec<bool> {
        // Tables show the kernel's functions with a mark, which only a pattern that spells it out is after.
        let is_match = |function: &Function| {
            pattern.is_match(&function.name)
                || function.kind == Kind::Kernel
                    && pattern.as_str().contains(r"\[kernel")
                    && pattern.is_match(&format!("{} [kernel]", function.name))
        };
        let functions: Vec<_> = recording.functions.iter().map(is_match).collect();
        let matches = |stack: u32| {
            recording.stacks[stack as usize].markers().any(|marker| pattern.is_match(marker))
                || recording.frames(stack).any(|(frame, _)| functions[frame.function as usize])
        };
        (0..recording.stacks.len() as u32).map(matches).collect()
    }

    pub fn apply(&self, recording: &mut Recording) {
        let by_task =
            !(self.pids.is_empty() && self.names.is_empty() && self.cgroups.is_empty() && self.containers.is_empty());
        let by_time = self.since_ns.is_some() || self.until_ns.is_some();
        if !(by_task || by_time || self.focus.is_some() || self.ignore.is_some()) {
            return;
        }
        let tasks: Vec<_> = recording.tasks.iter().map(|task| self.takes_task(recording, task)).collect();
        let [focused, ignored] = [&self.focus, &self.ignore]
            .map(|pattern| pattern.as_ref().map(|pattern| Self::matches(pattern, recording)));
        let takes = |sample: &Sample| {
            let matched = |stacks: &Vec<bool>| stacks[sample.stack as usize];
            tasks[sample.task as usize]
                && focused.as_ref().is_none_or(matched)
                && !ignored.as_ref().is_some_and(matched)
        };
        recording.samples.retain(takes);
        recording.history.retain(takes);

        let time_ns = self.since_ns.unwrap_or(0)..self.until_ns.unwrap_or(u64::MAX);
        // The last tick may be cut short before its middle.
        let runs_to_end = time_ns.end >= recording.run.duration_ns;
        let ticks = nearest_tick(time_ns.start)..if runs_to_end { u32::MAX } else { nearest_tick(time_ns.end) };
        for event in 0..recording.events.len() as u32 {
            narrow_event(recording, event, &ticks, runs_to_end, by_task);
        }
        recording.history.retain(|sample| sample.tick < ticks.end);
        recording.system.retain(|point| time_ns.contains(&point.time_ns));
        recording.paging.retain(|point| time_ns.contains(&point.time_ns));
        recording.breaks.retain(|&[from_ns, to_ns]| from_ns < time_ns.end && to_ns >= time_ns.start);
        recording.marks.retain(|mark| mark.time_ns < time_ns.end);

        let mut is_taken = vec![!by_task; recording.processes.len()];
        let taken =
            recording.tasks.iter().zip(&tasks).filter_map(|(task, &is_taken)| task.process.filter(|_| is_taken));
        taken.for_each(|process| is_taken[process as usize] = true);
        for (process, &is_taken) in recording.processes.iter_mut().zip(&is_taken) {
            process.timeline.retain(|point| is_taken && time_ns.contains(&point.time_ns));
            process.exact.clear();
        }
        drop_processes(recording, &is_taken);
        // These are totals over all of it.
        recording.run.scheduling = None;
        recording.run.is_filtered = true;
        let [start_ns, end_ns] = recording.run.stretch_ns.unwrap_or([0, recording.run.duration_ns]);
        recording.run.stretch_ns = Some([time_ns.start, time_ns.end].map(|time_ns| time_ns.min(end_ns).max(start_ns)));
    }
}

fn drop_processes(recording: &mut Recording, is_kept: &[bool]) {
    let mut next = 0..;
    let numbers: Vec<_> = is_kept.iter().map(|&is_kept| is_kept.then(|| next.next()).flatten()).collect();
    recording.marks.retain(|mark| mark.process.is_none_or(|process| is_kept[process as usize]));
    for process in recording
        .tasks
        .iter_mut()
        .map(|task| &mut task.process)
        .chain(recording.marks.iter_mut().map(|mark| &mut mark.process))
    {
        *process = process.and_then(|process| numbers[process as usize]);
    }
    let mut is_kept = is_kept.iter();
    recording.processes.retain(|_| is_kept.next() == Some(&true));
}

/// What is spent is summed over the ticks. What is live is its last value, and a peak the highest.
fn narrow_event(recording: &mut Recording, event: u32, ticks: &Range<u32>, runs_to_end: bool, by_task: bool) {
    let Some((live, is_peak)) = recording.events[event as usize].level() else {
        return recording.samples.retain(|sample| sample.event != event || ticks.contains(&sample.tick));
    };
    let live = recording.event_index(live);
    let mut history: Vec<_> = recording.history.iter().filter(|sample| Some(sample.event) == live).copied().collect();
    history.sort_by_key(|sample| sample.tick);
    let (stored, tick): (u64, _) = (
        recording.samples_of(event).map(|sample| sample.value).sum(),
        recording.samples_of(event).next().map(|sample| sample.tick),
    );
    let at = if is_peak {
        // The stored peak is exact in time, and the history only good to a tick. Other processes peak at other times.
        let (highest, at) = highest(&history, ticks);
        Some(at).filter(|_| !tick.is_some_and(|tick| ticks.contains(&tick)) || by_task && highest > stored)
    } else {
        Some(ticks.end.saturating_sub(1)).filter(|_| !runs_to_end)
    };
    if let Some(tick) = at {
        let held: BTreeMap<_, _> = history
            .iter()
            .take_while(|sample| sample.tick <= tick)
            .map(|sample| ((sample.task, sample.stack), sample))
            .collect();
        recording.samples.retain(|sample| sample.event != event);
        recording.samples.extend(held.into_values().filter(|sample| sample.value > 0).map(|&sample| Sample {
            event,
            tick,
            ..sample
        }));
    }
}

/// The most that was held at the end of any of the ticks, and that tick.
fn highest(history: &[Sample], ticks: &Range<u32>) -> (u64, u32) {
    let (mut held, mut total, mut best) = (HashMap::new(), 0, (0, ticks.start));
    for changes in history.chunk_by(|a, b| a.tick == b.tick).take_while(|changes| changes[0].tick < ticks.end) {
        for sample in changes {
            total = total - held.insert((sample.task, sample.stack), sample.value).unwrap_or(0) + sample.value;
        }
        if changes[0].tick <= ticks.start || total > best.0 {
            best = (total, changes[0].tick.max(ticks.start));
        }
    }
    best
}
