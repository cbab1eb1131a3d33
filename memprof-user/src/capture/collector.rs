//! Adds samples up into a recording. It knows nothing of the kernel, so samples can be replayed through it.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::Result;
use indexmap::IndexMap;
use memprof_common::{Count, slot};
use rustc_hash::FxBuildHasher;

use super::events::{EventSpec, needs_heap, needs_owners};
use super::exact;
use super::holdings::Holdings;
use super::ledger::Ledger;
use super::memory::HeapUsers;
use super::stacks::{KernelNames, Stacks};
use super::tasks::{self, Tasks};
use crate::model::{self, Recording, Root, Run, TICK_NS, Task};
use crate::process::{CgroupNames, Processes};
use crate::procfs::System;
use crate::runtimes::{Leftovers, Policy, Runtimes};
use crate::symbols::Namer;
use crate::unwind::Snapshot;

/// Samples arrive no later than this, so older history can go.
const HISTORY_NS: u64 = 2_000_000_000;

/// What a value is added to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub(super) slot: u32,
    pub(super) task: u32,
    pub(super) stack: u32,
}

pub struct Collector {
    pub processes: Processes,
    pub tasks: Tasks,
    pub ledger: Ledger,
    pub start_ns: u64,
    events: Vec<EventSpec>,
    pub(super) stacks: Stacks,
    pub(super) holdings: Holdings,
    charged_ns: HashMap<usize, u64>,
    pub(super) heap_users: HeapUsers,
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
    /// `memprof` is the program that names addresses.
    pub fn new(
        events: Vec<EventSpec>,
        processes: Processes,
        system: &System,
        policy: Policy,
        memprof: PathBuf,
    ) -> Result<Self> {
        Ok(Self {
            processes,
            tasks: Tasks::new(CgroupNames::new(system.clone())),
            ledger: Ledger::default(),
            start_ns: 0,
            holdings: Holdings::new(needs_owners(&events), needs_heap(&events)),
            charged_ns: HashMap::new(),
            heap_users: HeapUsers::default(),
            events,
            stacks: Stacks::new(Namer::start(memprof)?, Runtimes::new(system.clone(), policy)),
            sums: IndexMap::default(),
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
        let (stack, memory) = self.stacks.of(snapshot, &mut self.processes, kernel_names, &mut self.ledger);
        self.stacks.release(self.processes.files.take_evicted(), &mut self.ledger);
        let (task, process) = self.tasks.of(sample, &mut self.ledger.builder);
        let key = Key { slot: sample.slot, task, stack };
        if !Self::is_believable(sample) {
            return key;
        }
        self.follow_block(sample, key, process, memory);
        self.add(
            key,
            sample.time_ns,
            Count { samples: 1, value: scaled(sample.value, sample.enabled_ns, sample.running_ns) },
        );
        key
    }

    pub fn add(&mut self, key: Key, time_ns: u64, count: Count) {
        if count.value > 0 {
            let sum = self.sums.entry((key, (time_ns.saturating_sub(self.start_ns) / TICK_NS) as u32)).or_default();
            (sum.samples, sum.value) = (sum.samples + count.samples, sum.value.saturating_add(count.value));
        }
    }

    /// The runtimes, and the processes that they run in.
    pub fn runtimes(&mut self) -> (&mut Runtimes, &mut Processes) {
        (&mut self.stacks.runtimes, &mut self.processes)
    }

    /// The key of what the event in `slot` loses.
    pub fn lost(&mut self, slot: u32) -> Key {
        Key { slot, task: self.ledger.builder.task(Task::default()), stack: self.stacks.bare(Root::Lost) }
    }

    /// Takes a process's final counts.
    pub fn process_ended(&mut self, process: &memprof_common::Process) {
        let counted =
            |spec: &'_ EventSpec| process.page_bytes.get(spec.slot.checked_sub(slot::PAGE_ALLOC)? as usize).copied();
        if process.active != 0 {
            let index = self.tasks.named_process(process.pid, process.start_ns, tasks::name(&process.name));
            self.tasks.set_totals(
                index,
                self.events.iter().filter_map(|spec| Some((spec.event.name.as_str(), counted(spec)?))),
            );
        }
    }

    /// Takes CPU time that the scheduler has charged to a process.
    pub fn charge(&mut self, pid: u32, start_ns: u64, ran_ns: u64) {
        if let Some(process) = self.tasks.known_process(pid, start_ns) {
            *self.charged_ns.entry(process).or_default() += ran_ns;
        }
    }

    /// Lets go of the processes, mappings and files that no sample can need any more.
    pub fn tidy(&mut self, now_ns: u64) {
        self.stacks.runtimes.tidy(now_ns);
        self.processes.forget_before(now_ns.saturating_sub(HISTORY_NS));
        self.stacks.release(self.processes.files.take_unused(), &mut self.ledger);
    }

    pub fn forget_kernel_addresses(&mut self) {
        self.stacks.forget_kernel_addresses();
    }

    pub fn finish(mut self, run: Run) -> (Recording, Leftovers) {
        self.stacks.runtimes.follow(std::mem::take(&mut self.processes.news), &self.processes, |_, _| true);
        let history = self.sum_up_holdings();
        self.stacks.release(self.processes.files.take_all(), &mut self.ledger);
        let (stacks, leftovers) = self.stacks.finish(&mut self.ledger);
        let sample = |key: Key, tick, Count { samples: count, value }| {
            let event = self.events.iter().position(|spec| spec.slot == key.slot)? as u32;
            Some(model::Sample { event, task: key.task, stack: stacks[key.stack as usize].0, tick, value, count })
        };
        for ((key, tick), count) in self.sums {
            let Some(sample) = sample(key, tick, count) else { continue };
            self.ledger.builder.add(sample);
            // What is derived from a sample is not cut a second time.
            if let Some(loss) = stacks[key.stack as usize].1.filter(|_| key.slot < slot::COUNT) {
                self.ledger.lose(loss, sample.count);
            }
        }
        let history = history.into_iter().filter_map(|(key, tick, count)| sample(key, tick, count)).collect();
        let (mut processes, mut timelines) = (self.tasks.into_processes(), self.holdings.timelines);
        for (process, index) in processes.iter_mut().zip(0..) {
            process.timeline = timelines.by_process.remove(&index).unwrap_or_default();
        }
        let events = self.events.into_iter().map(|spec| spec.event).collect();
        let mut recording = self.ledger.finish(Recording {
            run,
            events,
            processes,
            history,
            system: timelines.system,
            ..Recording::default()
        });
        exact::make_up_cpu(&mut recording, &self.charged_ns);
        exact::reconcile(&mut recording);
        (recording, leftovers)
    }
}
