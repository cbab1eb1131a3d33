//! Adds samples up into a recording. It knows nothing of the kernel, so samples can be replayed through it.

use std::path::PathBuf;

use anyhow::Result;
use indexmap::IndexMap;
use memprof_common::{Count, slot};
use rustc_hash::FxBuildHasher;

use super::events::EventSpec;
use super::exact;
use super::ledger::Ledger;
use super::stacks::{KernelNames, Stacks};
use super::tasks::Tasks;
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
    slot: u32,
    task: u32,
    stack: u32,
}

pub struct Collector {
    pub processes: Processes,
    pub tasks: Tasks,
    pub ledger: Ledger,
    pub start_ns: u64,
    events: Vec<EventSpec>,
    stacks: Stacks,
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
            events,
            stacks: Stacks::new(Namer::start(memprof)?, Runtimes::new(system.clone(), policy)),
            sums: IndexMap::default(),
        })
    }

    pub fn events_mut(&mut self) -> &mut [EventSpec] {
        &mut self.events
    }

    /// Unwinds a sample. Every change up to its time must have been applied to `processes`.
    pub fn add_sample(&mut self, snapshot: Snapshot<'_>, kernel_names: KernelNames<'_>) -> Key {
        let sample = snapshot.sample;
        let stack = self.stacks.of(snapshot, &mut self.processes, kernel_names, &mut self.ledger);
        self.stacks.release(self.processes.files.take_evicted(), &mut self.ledger);
        let key = Key { slot: sample.slot, task: self.tasks.of(sample, &mut self.ledger.builder), stack };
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
            (sum.samples, sum.value) = (sum.samples + count.samples, sum.value + count.value);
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
        self.tasks.set_totals(
            process,
            self.events.iter().filter_map(|spec| Some((spec.event.name.as_str(), counted(spec)?))),
        );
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
        self.stacks.runtimes.follow(&mut self.processes, |_, _| true);
        self.stacks.release(self.processes.files.take_all(), &mut self.ledger);
        let (stacks, leftovers) = self.stacks.finish(&mut self.ledger);
        for ((key, tick), Count { samples: count, value }) in self.sums {
            let Some(event) = self.events.iter().position(|spec| spec.slot == key.slot) else { continue };
            let (stack, cut) = stacks[key.stack as usize];
            cut.inspect(|&loss| self.ledger.lose(loss, count));
            self.ledger.builder.add(model::Sample { event: event as u32, task: key.task, stack, tick, value, count });
        }
        let events = self.events.into_iter().map(|spec| spec.event).collect();
        let mut recording = self.ledger.finish(Recording {
            run,
            events,
            processes: self.tasks.into_processes(),
            ..Recording::default()
        });
        exact::reconcile(&mut recording);
        (recording, leftovers)
    }
}
