//! Who holds what: follows each sampled block of pages or of the heap from its allocation to its free.
//!
//! Records come from several rings, so they wait here until they can be applied in time order.

use std::collections::HashMap;

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use super::extents::{Amount, Block, Extents};
use super::stacks::Stack;
use super::tasks::{ProcessId, Task};
use super::timelines::{Reading, Timelines};
use crate::model::{Memory, Point, Root, TICK_NS};

/// A gap between the sampled pages and the resident size counts as real above both of these.
const NOISE_BYTES: u64 = 2 << 20;
const NOISE_SHARE: u64 = 33;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Pool {
    Pages,
    Heap,
}

/// One stack of one task, as a holder of memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Holder {
    pub pool: Pool,
    pub task: Task,
    pub stack: Stack,
}

impl Holder {
    pub fn process(&self) -> ProcessId {
        self.task.process.unwrap_or_default()
    }

    /// Whether it stands for resident memory that no block accounts for.
    fn is_gap(&self) -> bool {
        matches!(self.stack.root, Root::Before | Root::Unexplained)
    }
}

#[derive(Debug)]
pub enum Step {
    /// `length` pages from `start` on, or with a length of 1 the heap block at that address.
    Take {
        holder: Holder,
        start: u64,
        length: u64,
        amount: Amount,
    },
    FreePages {
        start: u64,
        length: u64,
    },
    MovePages {
        start: u64,
        length: u64,
        to: u64,
    },
    FreeBlock {
        process: ProcessId,
        address: u64,
    },
    /// Undoes the process's latest `FreeBlock`.
    KeepBlock {
        process: ProcessId,
        address: u64,
    },
    Exec {
        process: ProcessId,
    },
    /// What it holds now is what the recording will say that it held.
    End {
        process: ProcessId,
    },
    StackDepth {
        process: ProcessId,
        bytes: u64,
    },
    /// `gaps` are the holders of what it had before the recording, and of what nothing explains.
    Read {
        reading: Reading,
        gaps: [Holder; 2],
    },
}

#[derive(Clone, Copy, Default)]
pub struct Held {
    now: Amount,
    at_end: Option<Amount>,
    pub at_peak: Amount,
    is_changed_in_tick: bool,
    is_changed_since_peak: bool,
}

impl Held {
    /// At the end of the recording, or just before its process ended.
    pub fn live(&self) -> Amount {
        self.at_end.unwrap_or(self.now)
    }
}

#[derive(Default)]
struct PoolState {
    bytes: u64,
    peak_bytes: u64,
    peak_tick: u32,
    changed_since_peak: Vec<usize>,
}

#[derive(Default)]
struct ProcessState {
    holders: Vec<usize>,
    /// By pool.
    bytes: [u64; 2],
    anonymous_bytes: u64,
    stack_depth: Option<u64>,
    last_freed: Option<(u64, Block)>,
    has_ended: bool,
    /// The anonymous memory that it had before the recording. `None` while it shares a parent's, which owns those pages.
    before_bytes: Option<u64>,
    is_read: bool,
    last_excess: u64,
    /// The most that one of its samples has stood for, in this window and the one before.
    coarsest: [u64; 2],
    /// Whether it has been read, or has ended, in this window.
    is_recent: bool,
}

#[derive(Default)]
pub struct Holdings {
    pub start_ns: u64,
    /// Which pools are followed at all.
    follows: [bool; 2],
    /// Whether what is held is carried from window to window. What a process held as it ended is then of no interest.
    is_continuous: bool,
    waiting: Vec<(u64, Step)>,
    tick: u32,
    blocks: Extents,
    pub holders: IndexMap<Holder, Held, FxBuildHasher>,
    pools: [PoolState; 2],
    processes: HashMap<ProcessId, ProcessState>,
    changed_in_tick: Vec<usize>,
    /// What a holder had at the end of each tick in which that changed.
    history: Vec<(usize, u32, Amount)>,
    pub timelines: Timelines,
}

/// The holdings of one window.
pub struct Closed {
    pub holders: IndexMap<Holder, Held, FxBuildHasher>,
    pub history: Vec<(usize, u32, Amount)>,
    pub timelines: Timelines,
    pub last_tick: u32,
    /// By pool.
    pub peak_ticks: [u32; 2],
}

impl Holdings {
    pub fn new(follows: [bool; 2], is_continuous: bool) -> Self {
        Self { follows, is_continuous, ..Self::default() }
    }

    pub fn push(&mut self, time_ns: u64, step: Step) {
        self.waiting.push((time_ns, step));
    }

    /// Applies the steps before `time_ns`, all of which must have arrived.
    pub fn advance(&mut self, time_ns: u64) {
        let mut waiting = std::mem::take(&mut self.waiting);
        waiting.sort_by_key(|&(time_ns, _)| time_ns);
        let due = waiting.partition_point(|&(step_ns, _)| step_ns < time_ns);
        for (step_ns, step) in waiting.drain(..due) {
            let since_start_ns = step_ns.saturating_sub(self.start_ns);
            if (since_start_ns / TICK_NS) as u32 > self.tick {
                self.end_tick();
                self.tick = (since_start_ns / TICK_NS) as u32;
            }
            self.apply(step, since_start_ns);
        }
        self.waiting = waiting;
    }

    /// Ends the window with the steps that have been applied. `heir` says who holds a holder's memory in the next,
    /// given whether its process has ended and whether it is not among the `largest`.
    pub fn close(&mut self, largest: usize, heir: impl FnMut(&Holder, bool, bool) -> Holder) -> Closed {
        self.end_tick();
        let closed = Closed {
            holders: std::mem::take(&mut self.holders),
            history: std::mem::take(&mut self.history),
            timelines: self.timelines.close(),
            last_tick: std::mem::take(&mut self.tick),
            peak_ticks: std::mem::take(&mut self.pools).map(|pool| pool.peak_tick),
        };
        if self.is_continuous {
            self.carry(&closed.holders, largest, heir);
        } else {
            (self.blocks, self.processes) = Default::default();
        }
        closed
    }

    fn carry(
        &mut self,
        holders: &IndexMap<Holder, Held, FxBuildHasher>,
        largest: usize,
        mut heir: impl FnMut(&Holder, bool, bool) -> Holder,
    ) {
        for state in self.processes.values_mut() {
            (state.holders, state.bytes, state.anonymous_bytes, state.last_freed) = Default::default();
        }
        let (mut heirs, mut indices) =
            (IndexMap::<Holder, (Amount, Vec<usize>), FxBuildHasher>::default(), vec![None; holders.len()]);
        for (old, (holder, held)) in holders.iter().enumerate().filter(|(_, (_, held))| held.now.bytes > 0) {
            let (is_recent, has_ended) =
                self.processes.get(&holder.process()).map_or((false, true), |state| (state.is_recent, state.has_ended));
            // A process that was not there to be read has ended, even if the record of that was lost.
            if is_recent || !holder.is_gap() {
                let (amount, olds) = heirs.entry(heir(holder, has_ended, false)).or_default();
                *amount = amount.plus(held.now);
                olds.push(old);
            }
        }
        // Among equals the newest, so that a leak which has just begun keeps its stack.
        heirs.sort_by_cached_key(|_, (amount, olds)| std::cmp::Reverse((amount.bytes, olds.last().copied())));
        for (rank, (holder, (amount, olds))) in heirs.into_iter().enumerate() {
            let is_minor = rank >= largest && !holder.is_gap();
            let index = self.index_of(if is_minor {
                heir(&holder, holder.process() == ProcessId::default(), true)
            } else {
                holder
            });
            self.change(index, |now| now.plus(amount));
            olds.into_iter().for_each(|old| indices[old] = Some(index));
        }
        self.blocks.0.retain(|_, block| indices[block.holder].inspect(|&index| block.holder = index).is_some());
        self.processes.retain(|_, state| {
            state.coarsest = [0, state.coarsest[0]];
            std::mem::take(&mut state.is_recent) || !state.holders.is_empty()
        });
    }

    /// Follows half as many blocks.
    pub fn thin(&mut self) {
        self.blocks.thin(self.holders.len());
    }

    pub fn blocks(&self) -> usize {
        self.blocks.0.len()
    }

    fn end_tick(&mut self) {
        for index in self.changed_in_tick.drain(..) {
            self.holders[index].is_changed_in_tick = false;
            self.history.push((index, self.tick, self.holders[index].now));
        }
    }

    fn apply(&mut self, step: Step, since_start_ns: u64) {
        match step {
            Step::Take { holder, start, length, amount } => {
                let space = if holder.pool == Pool::Pages { ProcessId::default() } else { holder.process() };
                let coarsest = &mut self.processes.entry(holder.process()).or_default().coarsest[0];
                *coarsest = amount.bytes.max(*coarsest);
                // Whatever was there has been freed, even if the record of that was lost.
                self.free(space, start, length);
                let index = self.index_of(holder);
                self.blocks.0.insert((space, start), Block { length, holder: index, amount });
                self.change(index, |now| now.plus(amount));
            }
            Step::FreePages { start, length } => self.free(ProcessId::default(), start, length),
            Step::MovePages { start, length, to } => self.move_pages(start, length, to),
            Step::FreeBlock { process, address } => {
                self.processes.entry(process).or_default().last_freed =
                    self.blocks.0.get(&(process, address)).map(|&block| (address, block));
                self.free(process, address, 1);
            }
            Step::KeepBlock { process, address } => {
                let last_freed = self.processes.entry(process).or_default().last_freed.take();
                if let Some((start, Block { holder, amount, .. })) = last_freed.filter(|&(start, _)| start == address) {
                    self.apply(
                        Step::Take { holder: self.holder(holder).clone(), start, length: 1, amount },
                        since_start_ns,
                    );
                }
            }
            Step::Exec { process } => {
                self.free(process, 0, u64::MAX);
                let state = self.processes.entry(process).or_default();
                (state.before_bytes, state.is_read, state.stack_depth) = (Some(0), true, None);
            }
            Step::End { process } => self.end(process),
            Step::StackDepth { process, bytes } => self.processes.entry(process).or_default().stack_depth = Some(bytes),
            Step::Read { reading, gaps } => self.read(gaps[0].process(), reading, gaps, since_start_ns),
        }
    }

    fn holder(&self, index: usize) -> &Holder {
        self.holders.get_index(index).expect("holders stay for the whole window").0
    }

    fn index_of(&mut self, holder: Holder) -> usize {
        self.holders.get_index_of(&holder).unwrap_or_else(|| {
            let state = self.processes.entry(holder.process()).or_default();
            state.holders.push(self.holders.len());
            self.holders
                .insert_full(
                    holder,
                    Held { at_end: (state.has_ended && !self.is_continuous).then(Amount::default), ..Held::default() },
                )
                .0
        })
    }

    fn change(&mut self, index: usize, change: impl FnOnce(Amount) -> Amount) {
        let Some((holder, held)) = self.holders.get_index_mut(index) else { return };
        let old = held.now.bytes;
        held.now = change(held.now);
        let adjust = |total: &mut u64| *total = (*total - old).saturating_add(held.now.bytes);
        let (pool, process) =
            (&mut self.pools[holder.pool as usize], self.processes.entry(holder.process()).or_default());
        [&mut pool.bytes, &mut process.bytes[holder.pool as usize]].into_iter().for_each(adjust);
        (holder.stack.memory == Some(Memory::Anonymous) && !holder.is_gap())
            .then(|| adjust(&mut process.anonymous_bytes));
        self.changed_in_tick.extend((!std::mem::replace(&mut held.is_changed_in_tick, true)).then_some(index));
        pool.changed_since_peak.extend((!std::mem::replace(&mut held.is_changed_since_peak, true)).then_some(index));
        if pool.bytes > pool.peak_bytes {
            (pool.peak_bytes, pool.peak_tick) = (pool.bytes, self.tick);
            for index in pool.changed_since_peak.drain(..) {
                let held = &mut self.holders[index];
                (held.at_peak, held.is_changed_since_peak) = (held.now, false);
            }
        }
    }

    fn free(&mut self, space: ProcessId, start: u64, length: u64) {
        while let Some((_, freed)) = self.blocks.cut(space, start, length) {
            self.change(freed.holder, |now| now.less(freed.amount));
        }
    }

    fn move_pages(&mut self, start: u64, length: u64, to: u64) {
        let space = ProcessId::default();
        let pieces: Vec<_> = std::iter::from_fn(|| self.blocks.cut(space, start, length)).collect();
        self.free(space, to, length);
        self.blocks.0.extend(pieces.into_iter().map(|(at, piece)| ((space, at - start + to), piece)));
    }

    fn end(&mut self, process: ProcessId) {
        let state = self.processes.entry(process).or_default();
        state.is_recent = true;
        if std::mem::replace(&mut state.has_ended, true) {
            return;
        }
        let holders = std::mem::take(&mut state.holders);
        for &index in holders.iter().filter(|_| !self.is_continuous) {
            self.holders[index].at_end = Some(self.holders[index].now);
        }
        self.free(process, 0, u64::MAX);
        // Gaps are made of no blocks, so no free will take them away.
        for index in holders {
            if self.holder(index).is_gap() {
                self.change(index, |_| Amount::default());
            }
        }
    }

    fn read(&mut self, process: ProcessId, reading: Reading, gaps: [Holder; 2], since_start_ns: u64) {
        let state = self.processes.entry(process).or_default();
        if state.has_ended {
            return;
        }
        state.is_recent = true;
        let untracked = reading.anonymous_bytes.saturating_sub(state.anonymous_bytes);
        if !std::mem::replace(&mut state.is_read, true) && reading.is_older {
            state.before_bytes = Some(untracked);
        }
        if let Some(before) = state.before_bytes.filter(|_| self.follows[Pool::Pages as usize]) {
            // Two readings have to agree, since memory changes while it is being read.
            let excess = untracked.saturating_sub(before);
            let lasting = std::mem::replace(&mut state.last_excess, excess).min(excess);
            // Where sites are sampled at intervals of their own, a few samples more or less can be a lot.
            let coarsest = if self.is_continuous { state.coarsest[0].max(state.coarsest[1]) } else { 0 };
            let chance = 3 * coarsest.saturating_mul(reading.anonymous_bytes).isqrt();
            let unexplained =
                if lasting > NOISE_BYTES.max(reading.anonymous_bytes / NOISE_SHARE).max(chance) { lasting } else { 0 };
            for (holder, bytes) in gaps.into_iter().zip([before.min(untracked), unexplained]) {
                if bytes != self.holders.get(&holder).map_or(0, |held| held.now.bytes) {
                    let index = self.index_of(holder);
                    self.change(index, |_| Amount { bytes, ..Amount::default() });
                }
            }
        }
        let state = &self.processes[&process];
        let held = |pool: Pool| self.follows[pool as usize].then_some(state.bytes[pool as usize]);
        let (heap, kmem) = (held(Pool::Heap).filter(|_| reading.has_heap_library), held(Pool::Pages));
        self.timelines.add(
            process,
            Point { time_ns: since_start_ns, heap, stack: state.stack_depth, kmem, rss: reading.resident_bytes },
        );
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const PAGE: u64 = 4096;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]

        /// Blocks are taken, moved and freed in pieces of any size, some never having been taken, and arrive in reverse.
        #[test]
        fn live_and_peak_match_a_table_of_every_page(steps in prop::collection::vec((0..5usize, 0..60u64, 1..16u64), 0..120)) {
            let (mut holdings, mut owners) = (Holdings::new([true, false], true), [0; 80]);
            let holders = [(); 4].map(|()| Holder { pool: Pool::Pages, task: Task::default(), stack: Stack::default() });
            let bytes = |owners: &[usize], is_it: &dyn Fn(usize) -> bool| owners.iter().filter(|&&owner| is_it(owner)).count() as u64 * PAGE;
            for window in steps.chunks(50) {
                for (time_ns, &(owner, start, length)) in window.iter().enumerate().rev() {
                    let amount = Amount { bytes: length * PAGE, objects: 0, samples: 1 };
                    holdings.push(time_ns as u64, match owner {
                        0 => Step::FreePages { start, length },
                        4 => Step::MovePages { start, length, to: 60 - start },
                        _ => Step::Take { holder: holders[owner].clone(), start, length, amount },
                    });
                }
                let mut peak = bytes(&owners, &|owner| owner != 0);
                for &(owner, start, length) in window {
                    let pages = start as usize..(start + length) as usize;
                    let moved = owners[pages.clone()].to_vec();
                    owners[pages].fill(owner % 4);
                    if owner == 4 {
                        owners[60 - start as usize..][..moved.len()].copy_from_slice(&moved);
                    }
                    peak = peak.max(bytes(&owners, &|owner| owner != 0));
                }
                holdings.advance(u64::MAX);
                let closed = holdings.close(usize::MAX, |holder, _, _| holder.clone());
                for (number, holder) in holders.iter().enumerate().skip(1) {
                    let live = closed.holders.get(holder).map_or(0, |held| held.live().bytes);
                    prop_assert_eq!(live, bytes(&owners, &|owner| owner == number));
                }
                prop_assert_eq!(closed.holders.values().map(|held| held.at_peak.bytes).sum::<u64>(), peak);
            }
            let blocks = holdings.blocks();
            holdings.thin();
            prop_assert!(holdings.blocks() <= blocks / 2 + 2);
            prop_assert_eq!(holdings.blocks.0.values().map(|block| block.amount.bytes).sum::<u64>(), bytes(&owners, &|owner| owner != 0));
        }
    }
}
