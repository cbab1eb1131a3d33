//! Joins the stack of each block with its length, which come in separate records and in either order.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use memprof_common::{Count, Loss, STACK_PAGE, Sample, Woke, context, kind, slot};

use super::collector::{Collector, Key};
use crate::bpf::Probes;
use crate::sys::errand::{self, Subject};
use crate::sys::memory;

/// A long block is spread over the time that it took, in pieces of at least this length...
const PIECE_NS: u64 = 500_000_000;
/// ...and at most this many.
const MAX_PIECES: u64 = 64;

enum Half {
    Stack(Key),
    Length(Woke),
}

/// By thread and by the time at which the block began.
#[derive(Default)]
pub struct Blocks(HashMap<(u32, u64), Half>);

impl Blocks {
    pub fn began(&mut self, sample: &Sample, key: Key, collector: &mut Collector) {
        self.join((sample.kernel_tid, sample.time_ns), Half::Stack(key), collector);
    }

    pub fn ended(&mut self, woke: &Woke, collector: &mut Collector) {
        self.join((woke.kernel_tid, woke.since_ns), Half::Length(*woke), collector);
    }

    fn join(&mut self, block: (u32, u64), half: Half, collector: &mut Collector) {
        match self.0.entry(block) {
            Entry::Vacant(entry) => drop(entry.insert(half)),
            Entry::Occupied(entry) => match (entry.remove(), half) {
                (Half::Stack(key), Half::Length(woke)) | (Half::Length(woke), Half::Stack(key)) => {
                    spread(key, &woke, collector)
                }
                (first, _) => drop(self.0.insert(block, first)),
            },
        }
    }

    /// Counts the threads that are still blocked, up to `end_ns`.
    pub fn finish(mut self, end_ns: u64, probes: &Probes, collector: &mut Collector) {
        for (kernel_tid, block) in probes.open_blocks() {
            let woke = Woke {
                kind: kind::WOKE,
                kernel_tid,
                since_ns: block.since_ns,
                time_ns: end_ns,
                value: block.value(end_ns),
            };
            self.ended(&woke, collector);
        }
        for half in self.0.into_values() {
            if let Half::Length(woke @ Woke { value: 1.., .. }) = half {
                collector.ledger.lose(Loss::BlockMissed, 1);
                spread(collector.lost(slot::OFF_CPU), &woke, collector);
            }
        }
    }
}

fn spread(key: Key, woke: &Woke, collector: &mut Collector) {
    let length_ns = woke.time_ns.saturating_sub(woke.since_ns);
    let pieces = (length_ns / PIECE_NS).clamp(1, MAX_PIECES);
    for piece in 0..pieces {
        let value = woke.value / pieces + if piece == 0 { woke.value % pieces } else { 0 };
        collector.add(key, woke.since_ns + length_ns / pieces * piece, Count { samples: u64::from(piece == 0), value });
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
