//! Joins the stack of each block with its length, which come in separate records and in either order.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use memprof_common::{Count, LONG_BLOCK_NS, Loss, STACK_PAGE, Sample, Woke, context, kind, slot};

use super::collector::{Collector, Key};
use crate::bpf::Probes;
use crate::sys::errand::{self, Subject};
use crate::sys::memory;

/// A long block is spread over the time that it took, in pieces of at least this length...
const PIECE_NS: u64 = 500_000_000;
/// ...and at most this many.
const MAX_PIECES: u64 = 64;

enum Half {
    /// With the moment up to which earlier windows have counted the block.
    Stack(Key, u64),
    Length(Woke),
}

#[derive(Default)]
pub struct Blocks {
    /// By thread and by the time at which the block began.
    halves: HashMap<(u32, u64), Half>,
    /// The sum of the long blocks, which are measured and not sampled.
    pub long_ns: u64,
}

impl Blocks {
    pub fn began(&mut self, sample: &Sample, key: Key, collector: &mut Collector) {
        self.join((sample.kernel_tid, sample.time_ns), Half::Stack(key, sample.time_ns), collector);
    }

    pub fn ended(&mut self, woke: &Woke, collector: &mut Collector) {
        let length_ns = woke.time_ns.saturating_sub(woke.since_ns);
        self.long_ns = self.long_ns.saturating_add(if length_ns >= LONG_BLOCK_NS { length_ns } else { 0 });
        self.join((woke.kernel_tid, woke.since_ns), Half::Length(*woke), collector);
    }

    fn join(&mut self, block: (u32, u64), half: Half, collector: &mut Collector) {
        match self.halves.entry(block) {
            Entry::Vacant(entry) => drop(entry.insert(half)),
            Entry::Occupied(entry) => match (entry.remove(), half) {
                (Half::Stack(key, from_ns), Half::Length(woke)) | (Half::Length(woke), Half::Stack(key, from_ns)) => {
                    spread(&key, from_ns, &woke, collector)
                }
                (first, _) => drop(self.halves.insert(block, first)),
            },
        }
    }

    /// Counts the threads that are still blocked, up to `end_ns`. Unless that `is_final`, brief blocks wait for their end.
    pub fn close_window(&mut self, end_ns: u64, is_final: bool, probes: &Probes, collector: &mut Collector) {
        let mut open = HashSet::new();
        for (kernel_tid, block) in probes.open_blocks() {
            let (since_ns, value) = (block.since_ns, block.value(end_ns));
            let woke = Woke { kind: kind::WOKE, kernel_tid, since_ns, time_ns: end_ns, value };
            open.insert((kernel_tid, since_ns));
            if is_final {
                self.ended(&woke, collector);
            } else if let Some(Half::Stack(key, from_ns)) = self.halves.get_mut(&(kernel_tid, since_ns))
                && since_ns + LONG_BLOCK_NS <= end_ns
            {
                spread(key, std::mem::replace(from_ns, end_ns), &woke, collector);
            }
        }
        // The other half may still be in a ring.
        let is_stale = |block: &(u32, u64), half: &mut Half| match half {
            Half::Stack(_, from_ns) => !open.contains(block) && *from_ns < collector.start_ns,
            Half::Length(woke) => is_final || woke.time_ns + LONG_BLOCK_NS < end_ns,
        };
        for (_, half) in self.halves.extract_if(is_stale).collect::<Vec<_>>() {
            if let Half::Length(woke @ Woke { value: 1.., .. }) = half {
                collector.ledger.lose(Loss::BlockMissed, 1);
                spread(&collector.lost(slot::OFF_CPU), woke.since_ns, &woke, collector);
            }
        }
    }
}

/// Counts the part of a block from `from_ns` on.
fn spread(key: &Key, from_ns: u64, woke: &Woke, collector: &mut Collector) {
    let (length_ns, total) = (woke.time_ns.saturating_sub(from_ns), woke.value.saturating_sub(from_ns - woke.since_ns));
    let pieces = (length_ns / PIECE_NS).clamp(1, MAX_PIECES);
    for piece in 0..pieces {
        let value = total / pieces + if piece == 0 { total % pieces } else { 0 };
        collector.add(
            key.clone(),
            from_ns + length_ns / pieces * piece,
            Count { samples: u64::from(piece == 0), value },
        );
    }
}

/// Reads the stack of a thread that is blocked, and so leaves it alone. Marks in `sample` what is missing.
pub fn fetch_stack(sample: &mut Sample) -> Vec<u8> {
    if sample.context > context::OTHER_STACK {
        return Vec::new();
    }
    let (tid, addresses): (_, Vec<_>) =
        (sample.tid, (0..sample.live_pages.into()).map(|page| sample.page_address(page)).collect());
    let read = move || addresses.into_iter().map(|address| memory::read(tid, address, STACK_PAGE)).collect::<Vec<_>>();
    let mut pages = errand::run(Subject::Process(sample.pid), read).unwrap_or_default();
    for (index, page) in pages.iter_mut().enumerate() {
        sample.unread_pages |= u64::from(page.len() < STACK_PAGE) << index;
        page.resize(STACK_PAGE, 0);
    }
    pages.concat()
}
