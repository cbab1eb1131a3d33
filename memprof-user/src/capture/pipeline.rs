//! Routes each record from the kernel to what handles it, after the changes that came before it.

use std::collections::{HashMap, HashSet};

use memprof_common::{Count, LONG_BLOCK_NS, Loss, Notice, Sample, ScriptFrame, kind, language, slot, stage};
use rustc_hash::FxHashMap;

use super::blocks::{self, Blocks};
use super::collector::Collector;
use super::counted::Counted;
use super::cpus::Cpus;
use super::heap::Heap;
use super::scheduling::SchedulingSums;
use crate::bpf::{Probes, Record};
use crate::runtimes::frames_of_blocked_thread;
use crate::sys::clock;
use crate::sys::perf::Change;
use crate::unwind::Snapshot;

pub struct Pipeline {
    pub probes: Probes,
    pub cpus: Cpus,
    pub collector: Collector,
    /// A continuous capture goes without, since it would have to read every thread.
    pub scheduling: Option<SchedulingSums>,
    pub counted: Counted,
    pub blocks: Blocks,
    pub heap: Heap,
    pub follows_heap: bool,
    /// Read from the CPUs' side bands, but not applied yet.
    changes: Vec<(u64, Change)>,
    /// Every change before this moment has been applied.
    caught_up_ns: u64,
    /// Changes that turn out to be lost happened after this moment.
    previous_catch_up_ns: u64,
    cgroups_seen: HashSet<u64>,
    /// By thread and time, the frames whose samples are next in their rings.
    scripts: FxHashMap<(u32, u64), Vec<ScriptFrame>>,
    lost_so_far: HashMap<(Loss, u32), Count>,
}

impl Pipeline {
    pub fn new(probes: Probes, cpus: Cpus, collector: Collector) -> Self {
        let (counted, blocks, changes, caught_up_ns, previous_catch_up_ns, cgroups_seen, scripts, lost_so_far) =
            Default::default();
        Self {
            probes,
            cpus,
            collector,
            scheduling: None,
            heap: Heap::default(),
            follows_heap: false,
            counted,
            blocks,
            changes,
            caught_up_ns,
            previous_catch_up_ns,
            cgroups_seen,
            scripts,
            lost_so_far,
        }
    }

    /// Applies every change up to now. What caused a change was written before it, and so is among them.
    /// Returns how many there were.
    pub fn catch_up(&mut self) -> usize {
        let now_ns = clock::monotonic_ns();
        self.cpus.drain_changes(&mut self.changes);
        self.changes.sort_by_key(|&(time_ns, _)| time_ns);
        let due = self.changes.partition_point(|&(time_ns, _)| time_ns < now_ns);
        self.collector.processes.foresee(&self.changes);
        for (time_ns, change) in self.changes.drain(..due) {
            match change {
                Change::Cgroup { id, path } => self.collector.tasks.cgroups.created(id, &path),
                Change::Lost { records } => {
                    self.collector.ledger.lose(Loss::MappingsLost, records);
                    self.collector.processes.gap(self.previous_catch_up_ns, now_ns);
                }
                change => {
                    if self.collector.processes.apply(time_ns, change) {
                        self.probes.start_generation(now_ns);
                    }
                }
            }
        }
        self.previous_catch_up_ns = std::mem::replace(&mut self.caught_up_ns, now_ns);
        self.follow_news();
        due
    }

    pub fn follow_news(&mut self) {
        let (runtimes, processes) = self.collector.runtimes();
        let news = std::mem::take(&mut processes.news);
        for (pid, news) in news.iter().filter(|_| self.follows_heap) {
            self.heap.follow(*pid, news, &mut self.probes);
        }
        runtimes.follow(news, processes, |pid, runtime| self.probes.set_runtime(pid, runtime));
    }

    pub fn handle(&mut self, record: Record<'_>) {
        match record {
            Record::Sample(sample, pages) => {
                let script = self.scripts.remove(&(sample.kernel_tid, sample.time_ns)).unwrap_or_default();
                self.sample(Snapshot { sample, pages, script: &script });
            }
            Record::ScriptStack(key, frames) => drop(self.scripts.insert(key, frames.to_vec())),
            Record::Code(code) => {
                let (runtimes, processes) = self.collector.runtimes();
                runtimes.python_function(&code, processes);
            }
            Record::Notice(notice @ Notice { kind: kind::HEAP_TOTALS, .. }) => {
                let totals = self.heap.since_start(notice.pid, [notice.first, notice.second]);
                self.collector.heap_totals(notice.pid, notice.process_start_ns, totals);
            }
            Record::Notice(notice) => self.collector.notice(notice),
            Record::Woke(woke) => self.blocks.ended(woke, &mut self.collector),
            Record::ThreadEnd(end) => {
                self.scheduling.iter_mut().for_each(|sums| sums.thread_ended(end));
                if end.stage == stage::PROCESS_FREED {
                    // Until then, what its other threads did may still be among the changes.
                    if end.time_ns < self.caught_up_ns {
                        self.collector.processes.freed(end.process.pid, end.time_ns);
                    }
                    self.collector.process_ended(&end.process);
                }
            }
        }
    }

    fn sample(&mut self, snapshot: Snapshot<'_>) {
        let sample = snapshot.sample;
        if sample.time_ns >= self.caught_up_ns {
            self.catch_up();
        }
        self.meet(sample);
        if let Some(sums) = &mut self.scheduling
            && self.cgroups_seen.insert(sample.cgroup_id)
        {
            sums.watch_cgroup_of(sample.pid);
        }
        let key = self.collector.add_sample(snapshot, &mut |address| self.probes.kernel_name(address));
        if sample.slot == slot::OFF_CPU {
            self.blocks.began(sample, key.clone(), &mut self.collector);
        }
        for (kernel_tid, gap) in self.collector.stacks.gaps.drain(..) {
            self.probes.set_gap(kernel_tid, gap);
        }
        self.counted.expect_repeats(sample, key);
    }

    /// Finds out what runs in a process, the first time that it is sampled.
    fn meet(&mut self, sample: &Sample) {
        self.collector.processes.at(sample.pid, sample.time_ns);
        self.follow_news();
    }

    /// Whether some block may be growing long with no stack taken.
    pub fn needs_sweep(&self, now_ns: u64) -> bool {
        now_ns.saturating_sub(self.probes.block_skipped_ns()) < 2 * LONG_BLOCK_NS
    }

    /// Fetches the stacks of the threads that have been blocked for long without one.
    pub fn sweep(&mut self) {
        for mut sample in self.probes.sweep().inspect_err(|error| log::warn!("sweep: {error:#}")).unwrap_or_default() {
            let pages = blocks::fetch_stack(&mut sample);
            self.meet(&sample);
            let (runtimes, processes) = self.collector.runtimes();
            let python = runtimes
                .runtime_of(sample.pid)
                .filter(|runtime| runtime.language == language::PYTHON && !pages.is_empty());
            let (script, codes) =
                python.map(|runtime| frames_of_blocked_thread(&sample, runtime.python)).unwrap_or_default();
            codes.iter().for_each(|code| runtimes.python_function(code, processes));
            self.sample(Snapshot { sample: &sample, pages: &pages, script: &script });
        }
    }

    /// Opens the events on CPUs that have come online, and says whether there were any.
    pub fn follow_hotplug(&mut self, thoroughly: bool, since_ns: u64) -> bool {
        let added = self.cpus.follow_hotplug(&mut self.probes, thoroughly, &mut self.changes);
        if !added.is_empty() {
            self.collector.processes.gap(since_ns, clock::monotonic_ns());
        }
        !added.is_empty()
    }

    /// Enters the exact totals of the processes that still run.
    pub fn count_processes(&mut self) {
        for process in self.probes.processes() {
            let totals = self.heap.totals_now(process.pid).map(|totals| self.heap.since_start(process.pid, totals));
            totals.inspect(|&totals| self.collector.heap_totals(process.pid, process.start_ns, totals));
            self.collector.count_process(&process);
        }
        self.collector.ledger.notes.extend(self.heap.failure.take());
    }

    /// Enters what the kernel side has lost since the last call.
    pub fn count_losses(&mut self, slots: &[u32], now_ns: u64) {
        // Frames whose samples found no room.
        self.scripts.retain(|&(_, time_ns), _| time_ns + LONG_BLOCK_NS > now_ns);
        // Losses that belong to no event are counted under `cpu`.
        let slots = slots.iter().copied().filter(|&slot| slot != slot::CPU && slot < slot::COUNT).chain([slot::CPU]);
        for (loss, slot) in slots.flat_map(|slot| Loss::IN_KERNEL.map(|loss| (loss, slot))) {
            let total = self.probes.lost(loss, slot);
            let before = self.lost_so_far.insert((loss, slot), total).unwrap_or_default();
            let new = Count {
                samples: total.samples.saturating_sub(before.samples),
                value: total.value.saturating_sub(before.value),
            };
            if new.samples > 0 {
                self.collector.ledger.lose(loss, new.samples);
                let key = self.collector.lost(slot);
                self.collector.add(key, now_ns, new);
            }
        }
    }
}
