//! Adds samples up into windows. It knows nothing of the kernel, so samples can be replayed through it.

use std::collections::HashMap;

use anyhow::Result;
use indexmap::IndexMap;
use memprof_common::{Count, slot};
use rustc_hash::FxBuildHasher;

use super::events::{EventSpec, needs_heap, needs_owners};
use super::holdings::Holdings;
use super::ledger::Ledger;
use super::memory::HeapUsers;
use super::places::Places;
use super::stacks::{KernelNames, Stack, Stacks};
use super::tasks::{self, ProcessId, Task, Tasks};
use super::window::{Rows, Window};
use crate::model::{Mark, Recording, Root, Run, TICK_NS};
use crate::process::{CgroupNames, Processes};
use crate::procfs::System;
use crate::runtimes::{Leftovers, Policy, Runtimes};
use crate::symbols::Detail;
use crate::symbols::worker::Recipe;
use crate::unwind::Snapshot;

/// Samples arrive no later than this, so older history can go.
const HISTORY_NS: u64 = 2_000_000_000;

/// What a value is added to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub(super) slot: u32,
    pub(super) task: Task,
    pub(super) stack: Stack,
}

/// What has been added since the last checkpoint.
#[derive(Default)]
pub struct Recent {
    rows: Rows,
    first_tick: u32,
    first_mark: usize,
}

pub struct Collector {
    pub processes: Processes,
    pub(super) tasks: Tasks,
    pub(super) ledger: Ledger,
    /// That of the window.
    pub start_ns: u64,
    events: Vec<EventSpec>,
    pub(super) is_continuous: bool,
    /// Times are rounded down to a multiple of this many ticks.
    pub(super) grain: u32,
    pub(super) stacks: Stacks,
    pub(super) holdings: Holdings,
    pub(super) charged_ns: HashMap<ProcessId, u64>,
    pub(super) heap_users: HeapUsers,
    pub(super) marks: Vec<(Mark, Option<ProcessId>)>,
    pub(super) recent: Option<Recent>,
    /// By tick.
    sums: IndexMap<(Key, u32), Count, FxBuildHasher>,
}

/// Makes up for the time that a multiplexed counter spent off the hardware.
pub fn scaled(value: u64, enabled_ns: u64, running_ns: u64) -> u64 {
    if running_ns == 0 || running_ns >= enabled_ns {
        value
    } else {
        (value as f64 * enabled_ns as f64 / running_ns as f64) as u64
    }
}

impl Collector {
    /// A continuous one carries what is held from window to window.
    pub fn new(
        events: Vec<EventSpec>,
        processes: Processes,
        system: &System,
        policy: Policy,
        worker: Recipe,
    ) -> Result<Self> {
        let is_continuous = policy.is_continuous;
        let places = Places::new(worker, if is_continuous { Detail::Functions } else { Detail::Lines })?;
        let (ledger, start_ns, charged_ns, heap_users, marks, sums) = Default::default();
        Ok(Self {
            processes,
            tasks: Tasks::new(CgroupNames::new(system.clone())),
            holdings: Holdings::new([needs_owners(&events), needs_heap(&events)], is_continuous),
            stacks: Stacks::new(places, Runtimes::new(system.clone(), policy)),
            grain: 1,
            recent: None,
            events,
            is_continuous,
            ledger,
            start_ns,
            charged_ns,
            heap_users,
            marks,
            sums,
        })
    }

    pub fn start_at(&mut self, time_ns: u64) {
        (self.start_ns, self.holdings.start_ns) = (time_ns, time_ns);
    }

    pub fn events_mut(&mut self) -> &mut [EventSpec] {
        &mut self.events
    }

    /// Unwinds a sample. Every change up to its time must have been applied to `processes`.
    pub fn add_sample(&mut self, snapshot: Snapshot<'_>, kernel_names: KernelNames<'_>) -> Key {
        let sample = snapshot.sample;
        let (stack, holding) = self.stacks.of(snapshot, &mut self.processes, kernel_names);
        self.stacks.release(&self.processes.files.take_evicted(), &mut self.ledger);
        let key = Key { slot: sample.slot, task: self.tasks.of(sample), stack };
        if Self::is_believable(sample) {
            self.follow_block(sample, &key, holding);
            let value = scaled(sample.value, sample.enabled_ns, sample.running_ns);
            self.add(key.clone(), sample.time_ns, Count { samples: 1, value });
        }
        key
    }

    pub fn add(&mut self, key: Key, time_ns: u64, count: Count) {
        if count.value > 0 {
            let tick = (time_ns.saturating_sub(self.start_ns) / TICK_NS) as u32;
            self.recent.iter_mut().for_each(|recent| recent.rows.push(((key.clone(), tick), count)));
            let sum = self.sums.entry((key, tick - tick % self.grain)).or_default();
            (sum.samples, sum.value) = (sum.samples + count.samples, sum.value.saturating_add(count.value));
        }
    }

    /// How many sums the window has so far, which is what its size goes by.
    pub fn rows(&self) -> usize {
        self.sums.len()
    }

    /// The runtimes, and the processes that they run in.
    pub fn runtimes(&mut self) -> (&mut Runtimes, &mut Processes) {
        (&mut self.stacks.runtimes, &mut self.processes)
    }

    /// The key of what the event in `slot` loses.
    pub fn lost(&mut self, slot: u32) -> Key {
        Key { slot, task: self.tasks.nobody(), stack: self.stacks.bare(Root::Lost, None) }
    }

    /// Takes a process's counts so far.
    pub fn count_process(&mut self, process: &memprof_common::Process) {
        let counted =
            |spec: &'_ EventSpec| process.page_bytes.get(spec.slot.checked_sub(slot::PAGE_ALLOC)? as usize).copied();
        if process.active != 0 {
            let id = ProcessId::new(process.pid, process.start_ns);
            self.tasks.name_process(id, tasks::name(&process.name));
            self.tasks
                .set_totals(id, self.events.iter().filter_map(|spec| Some((spec.event.name.as_str(), counted(spec)?))));
        }
    }

    /// Takes a process's final counts.
    pub fn process_ended(&mut self, process: &memprof_common::Process) {
        self.count_process(process);
        let id = ProcessId::new(process.pid, process.start_ns);
        self.tasks.end(id);
        self.heap_users.forget(id);
    }

    /// Lets go of the processes, mappings and files that no sample can need any more.
    pub fn tidy(&mut self, now_ns: u64) {
        self.stacks.runtimes.tidy(now_ns);
        self.processes.forget_before(now_ns.saturating_sub(HISTORY_NS));
        self.stacks.release(&self.processes.files.take_unused(now_ns), &mut self.ledger);
        // Nothing keeps a file that is not running from being overwritten.
        self.processes.files.idle().for_each(|binary| self.stacks.places.ask_for_names_in(binary, &mut self.ledger));
    }

    /// Takes all that has been added. The next window starts where `run` ends.
    pub fn close_window(&mut self, run: Run) -> Window {
        let (history, timelines) = self.close_holdings(run.halvings);
        self.start_at(self.start_ns + run.duration_ns);
        Window {
            run,
            events: self.events.clone(),
            sums: std::mem::take(&mut self.sums).into_iter().collect(),
            history,
            processes: self.tasks.close_window(),
            timelines,
            marks: std::mem::take(&mut self.marks),
            charged_ns: std::mem::take(&mut self.charged_ns),
            is_sparing: self.is_continuous,
        }
    }

    /// `run` is that of the whole recording, of which nothing is taken away.
    pub(super) fn checkpoint(&mut self, run: &Run, now_ns: u64) -> Window {
        let (held, next_tick) = (self.held_now(), ((now_ns - self.start_ns) / TICK_NS) as u32);
        let next = Recent { rows: Rows::new(), first_tick: next_tick, first_mark: self.marks.len() };
        let Recent { rows, first_tick, first_mark } = self.recent.replace(next).unwrap_or_default();
        let [offset_ns, end_ns] = [first_tick, next_tick].map(|tick| u64::from(tick) * TICK_NS);
        let earlier = |(mark, process): &(Mark, _)| {
            (Mark { time_ns: mark.time_ns.saturating_sub(offset_ns), ..mark.clone() }, *process)
        };
        let rows = rows.into_iter().map(|((key, tick), count)| ((key, tick.saturating_sub(first_tick)), count));
        let (history, processes, timelines, charged_ns) = Default::default();
        Window {
            run: Run {
                start_unix_ns: run.start_unix_ns + offset_ns,
                start_monotonic_ns: run.start_monotonic_ns + offset_ns,
                duration_ns: end_ns - offset_ns,
                series: run.start_unix_ns,
                ..run.clone()
            },
            events: self.events.clone(),
            sums: rows.chain(held).collect(),
            marks: self.marks[first_mark..].iter().map(earlier).collect(),
            is_sparing: false,
            history,
            processes,
            timelines,
            charged_ns,
        }
    }

    pub(super) fn name_tickets(&mut self) {
        let notes: Vec<_> =
            self.stacks.runtimes.name_tickets().into_iter().filter(|note| !self.ledger.notes.contains(note)).collect();
        self.ledger.notes.extend(notes);
    }

    /// With the names that there are by now.
    pub fn conclude(&mut self, window: Window) -> Recording {
        self.name_tickets();
        window.into_recording(&mut self.ledger)
    }

    /// Closes the last window.
    pub fn finish(mut self, run: Run) -> (Recording, Leftovers) {
        self.stacks.runtimes.follow(std::mem::take(&mut self.processes.news), &self.processes, |_, _| true);
        self.stacks.release(&self.processes.files.take_all(), &mut self.ledger);
        self.holdings.advance(u64::MAX);
        let (window, leftovers) = (self.close_window(run), self.stacks.runtimes.finish());
        self.stacks.places.take_names(0, &mut self.ledger);
        (self.conclude(window), leftovers)
    }
}
