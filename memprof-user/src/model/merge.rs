//! Makes one recording of several.
//!
//! Times are kept where each recording has its own. Of what is held, the recordings that run to the end give what is
//! live, and the one with the highest gives the peak: neither is a sum over time.

use std::collections::HashMap;

use rustc_hash::FxHashMap;

use super::{
    Builder, Cost, CpuPoint, Frame, Location, Loss, Mark, PagingPoint, Point, Process, Recording, Run, Sample,
    Snapshot, Stack, TICK_NS, Task,
};

pub fn merge(mut recordings: Vec<Recording>) -> Result<Recording, String> {
    if recordings.len() == 1 {
        return Ok(recordings.remove(0));
    }
    recordings.sort_by_key(|recording| recording.run.start_unix_ns);
    let in_all = |event: &super::Event| recordings.iter().all(|recording| recording.event_index(&event.name).is_some());
    if !recordings.first().is_some_and(|first| first.events.iter().any(in_all)) {
        return Err("they have no event in common".to_owned());
    }
    let (mut merger, count) = (Merger::default(), recordings.len());
    recordings.into_iter().try_for_each(|recording| merger.push(recording, 0))?;
    merger.all.notes.push(format!(
        "merged from {count} sources: the length includes any gaps, and the machine and rate are the first one's"
    ));
    merger.finish()
}

/// An event, a task and a stack.
type Holder = (u32, u32, u32);

/// Takes recordings one at a time, oldest first, and keeps none of them.
#[derive(Default)]
pub struct Merger {
    all: Recording,
    builder: Builder,
    previous: Option<Run>,
    /// The agent's processes, which go on from one window to the next: by machine, id and start, or else by name.
    processes: HashMap<(u32, u64, String), u32>,
    /// What the previous recording held at its end.
    held: FxHashMap<Holder, Sample>,
    /// By event, the candidates for what is live or at its peak, each with its end or its total.
    levels: HashMap<u32, Vec<(u64, Vec<Sample>)>>,
    coarse_ns: Option<u64>,
}

fn ticks(time_ns: u64) -> u32 {
    u32::try_from(time_ns / TICK_NS).unwrap_or(u32::MAX)
}

impl Merger {
    /// Without this, time counts from the start of the first.
    pub fn start_at(&mut self, unix_ns: u64) {
        self.all.run.start_unix_ns = unix_ns;
    }

    /// Unless `grain_ns` is 0, all that it holds gets one time, which it shares with others that start within that long.
    pub fn push(&mut self, mut one: Recording, grain_ns: u64) -> Result<(), String> {
        if self.all.run.start_unix_ns == 0 {
            self.all.run.start_unix_ns = one.run.start_unix_ns;
        }
        let offset_ns = one.run.start_unix_ns.saturating_sub(self.all.run.start_unix_ns);
        let rate = (offset_ns, one.run.frequency_hz, one.run.halvings);
        let is_new_rate =
            one.run.series != 0 && self.all.rates.last().is_none_or(|last| (last.1, last.2) != (rate.1, rate.2));
        self.all.rates.extend(is_new_rate.then_some(rate));
        let is_sequel = self.previous.as_ref().is_some_and(|previous| {
            let end_ns = previous.start_monotonic_ns.saturating_add(previous.duration_ns);
            previous.series != 0 && previous.series == one.run.series && end_ns == one.run.start_monotonic_ns
        });
        let shared_ns =
            self.coarse_ns.filter(|&shared_ns| is_sequel && !is_new_rate && offset_ns.abs_diff(shared_ns) < grain_ns);
        if shared_ns.is_some() {
            one.snapshots.clear();
        }
        self.coarse_ns = (grain_ns != 0).then(|| shared_ns.unwrap_or(offset_ns));
        if !is_sequel {
            self.end_series(&one.run, offset_ns);
        }
        let events = self.events(&one)?;
        let processes: Vec<_> = std::mem::take(&mut one.processes)
            .into_iter()
            .map(|process| self.process(process, &one.run, offset_ns))
            .collect();
        let process = |process: Option<u32>| process.map(|process| processes[process as usize]);
        let task = |task: Task| self.builder.task(Task { process: process(task.process), ..task });
        let tasks: Vec<_> = std::mem::take(&mut one.tasks).into_iter().map(task).collect();
        let (stacks, coarse_ns) = (self.stacks(&mut one), self.coarse_ns);
        let moved = |sample: &Sample| Sample {
            event: events[sample.event as usize],
            task: tasks[sample.task as usize],
            stack: stacks[sample.stack as usize],
            tick: coarse_ns.map_or_else(|| sample.tick.saturating_add(ticks(offset_ns)), ticks),
            ..*sample
        };
        for (event, index) in one.events.iter().zip(0..) {
            let samples = one.samples_of(index).map(moved);
            match event.level() {
                Some((_, is_peak)) => self.offer_level(events[index as usize], is_peak, &one.run, samples.collect()),
                None => samples.for_each(|sample| self.builder.add(sample)),
            }
        }
        one.history.sort_by_key(|sample| sample.tick);
        self.add_history(one.history.iter().map(moved).collect(), ticks(coarse_ns.unwrap_or(offset_ns)));
        let later = |time_ns: u64| time_ns.saturating_add(offset_ns);
        let mark = |mark: Mark| Mark { time_ns: later(mark.time_ns), process: process(mark.process), ..mark };
        self.all.marks.extend(std::mem::take(&mut one.marks).into_iter().map(mark));
        self.add_machine(&mut one, offset_ns);
        self.add_run(one, offset_ns);
        Ok(())
    }

    pub fn finish(mut self) -> Result<Recording, String> {
        for (_, samples) in self.levels.into_values().flatten() {
            samples.into_iter().for_each(|sample| self.builder.add(sample));
        }
        let all = self.builder.finish(self.all);
        all.validate().map_err(|invalid| invalid.to_string()).map(|()| all)
    }

    /// Past the end of the previous recording, nothing is known of what it held.
    fn end_series(&mut self, next: &Run, offset_ns: u64) {
        let Some(previous) = &self.previous else { return };
        let end_ns =
            previous.start_unix_ns.saturating_sub(self.all.run.start_unix_ns).saturating_add(previous.duration_ns);
        let is_break = previous.series != 0 && next.series != 0 && previous.host == next.host;
        let tick = ticks(end_ns).saturating_add(1).min(if is_break { ticks(offset_ns) } else { u32::MAX });
        self.all.history.extend(self.held.drain().map(|(_, held)| Sample { tick, value: 0, count: 0, ..held }));
        self.all.breaks.extend(is_break.then_some([end_ns, offset_ns]));
    }

    fn events(&mut self, one: &Recording) -> Result<Vec<u32>, String> {
        let index = |event: &super::Event| {
            let index = self.all.event_index(&event.name).unwrap_or_else(|| {
                self.all.events.push(event.clone());
                self.all.events.len() as u32 - 1
            });
            let is_alike = self.all.events[index as usize].unit == event.unit;
            if is_alike { Ok(index) } else { Err(format!("`{}` has a different unit in each", event.name)) }
        };
        one.events.iter().map(index).collect()
    }

    fn process(&mut self, mut process: Process, run: &Run, offset_ns: u64) -> u32 {
        let new = self.all.processes.len() as u32;
        let key = || (process.pid, process.start_ns, if process.pid == 0 { &process.name } else { &run.host }.clone());
        let index = if run.series == 0 { new } else { *self.processes.entry(key()).or_insert(new) };
        process
            .timeline
            .iter_mut()
            .for_each(|point| *point = Point { time_ns: point.time_ns.saturating_add(offset_ns), ..*point });
        match self.all.processes.get_mut(index as usize) {
            Some(known) => {
                known.name = process.name;
                known.timeline.append(&mut process.timeline);
                for (event, total) in process.exact {
                    let sum = known.exact.entry(event).or_default();
                    *sum = sum.saturating_add(total);
                }
            }
            None => self.all.processes.push(process),
        }
        index
    }

    fn stacks(&mut self, one: &mut Recording) -> Vec<u32> {
        let builder = &mut self.builder;
        let modules: Vec<_> = one.modules.iter().map(|module| builder.module(module)).collect();
        let functions: Vec<_> = one.functions.drain(..).map(|function| builder.function(function)).collect();
        let location = |mut location: Location| {
            location.frames.iter_mut().for_each(|Frame { function, .. }| *function = functions[*function as usize]);
            builder.location(Location { module: location.module.map(|module| modules[module as usize]), ..location })
        };
        let locations: Vec<_> = one.locations.drain(..).map(location).collect();
        let stack = |mut stack: Stack| {
            stack.locations.iter_mut().for_each(|location| *location = locations[*location as usize]);
            builder.stack(stack)
        };
        one.stacks.drain(..).map(stack).collect()
    }

    fn offer_level(&mut self, event: u32, is_peak: bool, run: &Run, samples: Vec<Sample>) {
        let candidates = self.levels.entry(event).or_default();
        if is_peak {
            let total = samples.iter().map(|sample| sample.value).sum();
            candidates.retain(|&(highest, _)| highest > total);
            candidates.extend(candidates.is_empty().then_some((total, samples)));
        } else {
            // A later window outdates an earlier one, whatever the clock has done in between.
            let follows =
                self.previous.as_ref().is_some_and(|previous| previous.series != 0 && previous.host == run.host);
            candidates.retain(|&(end_ns, _)| !follows && end_ns > run.start_unix_ns);
            candidates.push((run.start_unix_ns.saturating_add(run.duration_ns.max(1)), samples));
        }
    }

    /// A window starts by saying again all that is held, so only what differs from the previous one's end is kept.
    fn add_history(&mut self, history: Vec<Sample>, first_tick: u32) {
        let holder = |sample: &Sample| (sample.event, sample.task, sample.stack);
        let (first, later) = history.split_at(history.partition_point(|sample| sample.tick <= first_tick));
        let now: FxHashMap<_, _> = first.iter().map(|sample| (holder(sample), *sample)).collect();
        let before = std::mem::replace(&mut self.held, now);
        let gone = before.values().filter(|held| !self.held.contains_key(&holder(held)));
        self.all.history.extend(gone.map(|held| Sample { tick: first_tick, value: 0, count: 0, ..*held }));
        let is_news = |now: &&Sample| before.get(&holder(now)).map_or(0, |held| held.value) != now.value;
        self.all.history.extend(self.held.values().filter(is_news).chain(later));
        self.held.extend(later.iter().map(|sample| (holder(sample), *sample)));
        self.held.retain(|_, held| held.value > 0);
    }

    fn add_machine(&mut self, one: &mut Recording, offset_ns: u64) {
        let (all, later) = (&mut self.all, |time_ns: u64| time_ns.saturating_add(offset_ns));
        all.breaks.extend(one.breaks.iter().map(|ends| ends.map(later)));
        all.snapshots
            .extend(one.snapshots.drain(..).map(|snapshot| Snapshot { time_ns: later(snapshot.time_ns), ..snapshot }));
        // Counts since boot compare only on one machine, and only moving forward.
        if all.system.last().is_none_or(|last| last.time_ns <= offset_ns && all.run.host == one.run.host) {
            let skipped = |points: usize| if self.coarse_ns.is_some() { points.saturating_sub(1) } else { 0 };
            let system = one.system.iter().skip(skipped(one.system.len()));
            all.system.extend(system.map(|point| CpuPoint { time_ns: later(point.time_ns), ..*point }));
            let paging = one.paging.iter().skip(skipped(one.paging.len()));
            all.paging.extend(paging.map(|point| PagingPoint { time_ns: later(point.time_ns), ..*point }));
        }
    }

    fn add_run(&mut self, one: Recording, offset_ns: u64) {
        let all = &mut self.all;
        for loss in one.losses {
            match all.losses.iter_mut().find(|known| known.reason == loss.reason) {
                Some(Loss { count, .. }) => *count = count.saturating_add(loss.count),
                None => all.losses.push(loss),
            }
        }
        let notes: Vec<_> = one.notes.into_iter().filter(|note| !all.notes.contains(note)).collect();
        all.notes.extend(notes);
        let duration_ns = all.run.duration_ns.max(one.run.duration_ns.saturating_add(offset_ns));
        if self.previous.is_none() {
            let start_unix_ns = all.run.start_unix_ns;
            all.run = Run {
                start_unix_ns,
                scheduling: None,
                stretch_ns: None,
                cost: Some(Cost::default()),
                ..one.run.clone()
            };
        } else if all.run.target != one.run.target && !all.run.target.ends_with(" and others") {
            all.run.target += " and others";
        }
        let cost = all.run.cost.zip(one.run.cost).filter(|_| one.run.series != 0).map(|(all, one)| Cost {
            cpu_ns: all.cpu_ns.saturating_add(one.cpu_ns),
            peak_rss_bytes: all.peak_rss_bytes.max(one.peak_rss_bytes),
        });
        (all.run.duration_ns, all.run.cost) = (duration_ns, cost);
        self.previous = Some(one.run);
    }
}
