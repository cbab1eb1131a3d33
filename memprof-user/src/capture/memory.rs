//! The collector's side of memory: turns samples and notices into steps of the holdings, and those into samples.

use std::collections::HashSet;

use memprof_common::{Count, Loss, Notice, Sample, kind, slot};

use super::collector::{Collector, Key};
use super::events::derived;
use super::holdings::{Amount, Holder, Pool, Step};
use super::timelines::Reading;
use crate::model::{self, Mark, Memory, Root, TICK_NS};

/// No block is larger. The heap library runs inside the target, which can make it say anything.
const MAX_BYTES: u64 = 1 << 44;

/// The processes that had sampled blocks before an exec, which their library's totals leave out.
#[derive(Default)]
pub struct HeapUsers {
    sampled: HashSet<u32>,
    replaced: HashSet<u32>,
}

impl Collector {
    pub(super) fn follow_block(&mut self, sample: &Sample, key: Key, process: u32, memory: Option<Memory>) {
        if sample.stack_depth != 0 {
            self.holdings.push(sample.time_ns, Step::StackDepth { process, bytes: sample.stack_depth });
        }
        let (pool, stack, length, objects) = match (sample.slot, memory) {
            (slot::PAGE_ALLOC, Some(memory)) => {
                (Pool::Pages, self.stacks.of_memory(key.stack, memory), sample.block_size, 0)
            }
            (slot::HEAP_ALLOC, _) => {
                let objects = (sample.value + sample.block_size / 2).checked_div(sample.block_size).unwrap_or(1);
                self.add(
                    Key { slot: derived::HEAP_ALLOC_OBJECTS, ..key },
                    sample.time_ns,
                    Count { samples: 1, value: objects },
                );
                self.heap_users.sampled.insert(process);
                self.ledger.lose(Loss::HeapTableFull, u64::from(sample.block == 0));
                (Pool::Heap, key.stack, 1, objects)
            }
            _ => return,
        };
        if sample.block != 0 {
            let holder =
                Holder { pool, process, task: key.task, stack, is_anonymous: memory == Some(Memory::Anonymous) };
            let amount = Amount { bytes: sample.value, objects, samples: 1 };
            self.holdings.push(sample.time_ns, Step::Take { holder, start: sample.block, length, amount });
        }
    }

    pub(super) fn is_believable(sample: &Sample) -> bool {
        sample.slot != slot::HEAP_ALLOC || sample.value.max(sample.block_size) <= MAX_BYTES
    }

    pub fn notice(&mut self, notice: &Notice) {
        let process = (notice.pid != 0).then(|| self.tasks.process(notice.pid, notice.process_start_ns));
        let step = match (notice.kind, process) {
            (kind::PAGES_FREED, ending) => {
                ending.inspect(|&process| self.holdings.push(notice.time_ns, Step::End { process }));
                Step::FreePages { start: notice.first, length: notice.second }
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
                self.ledger.marks.push(Mark { name: model::OOM_KILL.to_owned(), time_ns, process: Some(process) });
                Step::End { process }
            }
            _ => return,
        };
        self.holdings.push(notice.time_ns, step);
    }

    /// Takes the exact bytes and blocks that a process has allocated in the recording.
    pub fn heap_totals(&mut self, pid: u32, start_ns: u64, totals: [u64; 2]) {
        let process = self.tasks.process(pid, start_ns);
        if !self.heap_users.replaced.contains(&process) && totals.iter().all(|&total| total <= MAX_BYTES << 8) {
            self.tasks.set_totals(process, [model::HEAP_ALLOC, model::HEAP_ALLOC_OBJECTS].into_iter().zip(totals));
        }
    }

    /// The holders of a process's memory that has no stack: what it had before the recording, and what nothing explains.
    pub fn gaps_of(&mut self, pid: u32, start_ns: u64, name: &str, cgroup: String) -> [Holder; 2] {
        let (task, process) = self.tasks.of_process(pid, start_ns, name, cgroup, &mut self.ledger.builder);
        [Root::Before, Root::Unexplained].map(|root| {
            let bare = self.stacks.bare(root);
            Holder {
                pool: Pool::Pages,
                process,
                task,
                stack: self.stacks.of_memory(bare, Memory::Anonymous),
                is_anonymous: false,
            }
        })
    }

    pub fn read_process(&mut self, gaps: [Holder; 2], reading: Reading, time_ns: u64) {
        self.holdings.push(time_ns, Step::Read { process: gaps[0].process, reading, gaps });
    }

    /// Adds what is held, and what was at the peak, to the sums. Returns the history of the former.
    pub(super) fn sum_up_holdings(&mut self) -> Vec<(Key, u32, Count)> {
        self.holdings.finish();
        let counts = |holder: &Holder, amount: Amount, slots: [u32; 3]| {
            let of_pool = if holder.pool == Pool::Pages {
                vec![(slots[0], amount.bytes)]
            } else {
                vec![(slots[1], amount.bytes), (slots[2], amount.objects)]
            };
            let (task, stack) = (holder.task, holder.stack);
            of_pool
                .into_iter()
                .map(move |(slot, value)| (Key { slot, task, stack }, Count { samples: amount.samples, value }))
        };
        let holders = std::mem::take(&mut self.holdings.holders);
        for (holder, held) in &holders {
            for (amount, slots, of_peak) in
                [(held.live(), derived::LIVE, None), (held.at_peak, derived::PEAK, Some(holder.pool))]
            {
                let time_ns = self.start_ns + u64::from(self.holdings.tick(of_peak)) * TICK_NS;
                counts(holder, amount, slots).for_each(|(key, count)| self.add(key, time_ns, count));
            }
        }
        let entries = |(index, tick, amount): (usize, u32, Amount)| {
            let holder = holders.get_index(index).into_iter();
            holder
                .flat_map(move |(holder, _)| counts(holder, amount, derived::LIVE))
                .map(move |(key, count)| (key, tick, count))
        };
        std::mem::take(&mut self.holdings.history).into_iter().flat_map(entries).collect()
    }
}
