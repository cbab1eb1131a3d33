//! The collector's side of memory: turns samples and notices into steps of the holdings, and those into samples.

use std::collections::HashSet;

use memprof_common::{Count, Loss, Notice, ORDER_BITS, Sample, kind, slot};

use super::collector::{Collector, Key};
use super::events::derived;
use super::extents::Amount;
use super::holdings::{Held, Holder, Pool, Step};
use super::stacks::Stack;
use super::tasks::ProcessId;
use super::timelines::{Reading, Timelines};
use super::window::Rows;
use crate::model::{self, Mark, Memory, Root, TICK_NS};

/// No block is larger. The heap library runs inside the target, which can make it say anything.
const MAX_BYTES: u64 = 1 << 44;
/// The holders that keep their stacks from one window to the next, at the full rate.
const CARRIED_HOLDERS: usize = 2048;

/// The processes that had sampled blocks before an exec, which their library's totals leave out.
#[derive(Default)]
pub struct HeapUsers {
    sampled: HashSet<ProcessId>,
    replaced: HashSet<ProcessId>,
}

impl HeapUsers {
    pub fn forget(&mut self, process: ProcessId) {
        self.sampled.remove(&process);
        self.replaced.remove(&process);
    }
}

impl Collector {
    pub(super) fn follow_block(&mut self, sample: &Sample, key: &Key, holding: Option<Stack>) {
        let process = ProcessId::new(sample.pid, sample.process_start_ns);
        if sample.stack_depth != 0 {
            self.holdings.push(sample.time_ns, Step::StackDepth { process, bytes: sample.stack_depth });
        }
        let (pool, stack, length, objects) = match (sample.slot, holding) {
            (slot::PAGE_ALLOC, Some(stack)) => (Pool::Pages, stack, sample.block_size, 0),
            (slot::HEAP_ALLOC, _) => {
                let objects = (sample.value + sample.block_size / 2).checked_div(sample.block_size).unwrap_or(1);
                let count = Count { samples: 1, value: objects };
                self.add(Key { slot: derived::HEAP_ALLOC_OBJECTS, ..key.clone() }, sample.time_ns, count);
                self.heap_users.sampled.insert(process);
                self.ledger.lose(Loss::HeapTableFull, u64::from(sample.block == 0));
                (Pool::Heap, key.stack.clone(), 1, objects)
            }
            _ => return,
        };
        if sample.block != 0 {
            let (holder, amount) =
                (Holder { pool, task: key.task.clone(), stack }, Amount { bytes: sample.value, objects, samples: 1 });
            self.holdings.push(sample.time_ns, Step::Take { holder, start: sample.block, length, amount });
        }
    }

    pub(super) fn is_believable(sample: &Sample) -> bool {
        sample.slot != slot::HEAP_ALLOC || sample.value.max(sample.block_size) <= MAX_BYTES
    }

    pub fn notice(&mut self, notice: &Notice) {
        let process = (notice.pid != 0).then(|| ProcessId::new(notice.pid, notice.process_start_ns));
        let step = match (notice.kind, process) {
            (kind::PAGES_FREED, ending) => {
                ending.inspect(|&process| self.holdings.push(notice.time_ns, Step::End { process }));
                Step::FreePages { start: notice.first, length: notice.second }
            }
            (kind::PAGES_MOVED, _) => {
                let (to, order) = (notice.second >> ORDER_BITS, notice.second % (1 << ORDER_BITS));
                Step::MovePages { start: notice.first, length: 1 << order, to }
            }
            (kind::BLOCK_FREED, Some(process)) => Step::FreeBlock { process, address: notice.first },
            (kind::BLOCK_KEPT, Some(process)) => Step::KeepBlock { process, address: notice.first },
            (kind::EXEC, Some(process)) => {
                self.heap_users.replaced.extend(self.heap_users.sampled.take(&process));
                Step::Exec { process }
            }
            (kind::ENDING, Some(process)) => Step::End { process },
            (kind::OOM_KILL, Some(process)) => {
                let time_ns = notice.time_ns.saturating_sub(self.start_ns);
                self.marks.push((Mark { name: model::OOM_KILL.to_owned(), time_ns, process: None }, Some(process)));
                Step::End { process }
            }
            _ => return,
        };
        self.holdings.push(notice.time_ns, step);
    }

    /// Takes the exact bytes and blocks that a process has allocated since the capture began.
    pub fn heap_totals(&mut self, pid: u32, start_ns: u64, totals: [u64; 2]) {
        let process = ProcessId::new(pid, start_ns);
        if !self.heap_users.replaced.contains(&process) && totals.iter().all(|&total| total <= MAX_BYTES << 8) {
            self.tasks.set_totals(process, [model::HEAP_ALLOC, model::HEAP_ALLOC_OBJECTS].into_iter().zip(totals));
        }
    }

    /// The holders of a process's memory that has no stack: what it had before the recording, and what nothing explains.
    pub(super) fn gaps_of(&mut self, pid: u32, start_ns: u64, name: &str, cgroup: String) -> [Holder; 2] {
        let task = self.tasks.of_thread(ProcessId::new(pid, start_ns), pid, [name.to_owned(), name.to_owned()], cgroup);
        [Root::Before, Root::Unexplained].map(|root| Holder {
            pool: Pool::Pages,
            task: task.clone(),
            stack: self.stacks.bare(root, Some(Memory::Anonymous)),
        })
    }

    pub(super) fn read_process(&mut self, gaps: [Holder; 2], reading: Reading, time_ns: u64) {
        let process = self.tasks.process(gaps[0].process());
        if process.name.is_empty() {
            process.name.clone_from(&gaps[0].task.task.process_name);
        }
        self.holdings.push(time_ns, Step::Read { reading, gaps });
    }

    /// What is held, and what was at the peak, in the last tick of any window.
    pub(super) fn held_now(&self) -> Rows {
        let both = |(holder, held): (_, &Held)| {
            counts(holder, held.live(), derived::LIVE).chain(counts(holder, held.at_peak, derived::PEAK))
        };
        self.holdings
            .holders
            .iter()
            .flat_map(both)
            .filter(|(_, count)| count.value > 0)
            .map(|(key, count)| ((key, u32::MAX), count))
            .collect()
    }

    /// Adds what is held, and what was at the peak, to the sums. Returns the history of the former.
    pub(super) fn close_holdings(&mut self, halvings: u32) -> (Rows, Timelines) {
        let closed = self.holdings.close(CARRIED_HOLDERS >> halvings, |holder, has_ended, is_minor| Holder {
            pool: holder.pool,
            task: self.tasks.heir(&holder.task, has_ended, !(has_ended && is_minor)),
            stack: if is_minor { self.stacks.bare(Root::Unsampled, holder.stack.memory) } else { holder.stack.clone() },
        });
        for (holder, held) in &closed.holders {
            let peak_tick = closed.peak_ticks[holder.pool as usize];
            for (amount, slots, tick) in
                [(held.live(), derived::LIVE, closed.last_tick), (held.at_peak, derived::PEAK, peak_tick)]
            {
                let time_ns = self.start_ns + u64::from(tick) * TICK_NS;
                counts(holder, amount, slots).for_each(|(key, count)| self.add(key, time_ns, count));
            }
        }
        let entries = |&(index, tick, amount): &(usize, u32, Amount)| {
            let counts = closed.holders.get_index(index).map(|(holder, _)| counts(holder, amount, derived::LIVE));
            let tick = tick - tick % self.grain;
            counts.into_iter().flatten().map(move |(key, count)| ((key, tick), count))
        };
        (closed.history.iter().flat_map(entries).collect(), closed.timelines)
    }
}

/// An amount as the events that its pool has, out of the three in `slots`.
fn counts(holder: &Holder, amount: Amount, slots: [u32; 3]) -> impl Iterator<Item = (Key, Count)> {
    let all = [(Pool::Pages, amount.bytes), (Pool::Heap, amount.bytes), (Pool::Heap, amount.objects)];
    let count = move |(slot, (_, value))| {
        (Key { slot, task: holder.task.clone(), stack: holder.stack.clone() }, Count { samples: amount.samples, value })
    };
    slots.into_iter().zip(all).filter(|(_, (pool, _))| *pool == holder.pool).map(count)
}
