//! Where the sampled blocks of memory lie, and whose each is.

use std::collections::BTreeMap;

use super::tasks::ProcessId;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Amount {
    pub bytes: u64,
    pub objects: u64,
    pub samples: u64,
}

impl Amount {
    pub fn plus(self, other: Self) -> Self {
        self.combined(other, u64::saturating_add)
    }

    pub fn less(self, other: Self) -> Self {
        self.combined(other, u64::saturating_sub)
    }

    fn combined(self, other: Self, operation: fn(u64, u64) -> u64) -> Self {
        Self {
            bytes: operation(self.bytes, other.bytes),
            objects: operation(self.objects, other.objects),
            samples: operation(self.samples, other.samples),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Block {
    pub length: u64,
    pub holder: usize,
    pub amount: Amount,
}

/// By the process whose heap it is, or none for pages, and by where it starts. No two overlap.
#[derive(Default)]
pub struct Extents(pub BTreeMap<(ProcessId, u64), Block>);

impl Extents {
    /// Takes out the last piece that lies in a range, with where it starts. A huge page may go a piece at a time.
    pub fn cut(&mut self, space: ProcessId, start: u64, length: u64) -> Option<(u64, Block)> {
        let end = start.saturating_add(length);
        let (&(_, at), &block) = self.0.range((space, 0)..(space, end)).next_back()?;
        let block_end = Some(at.saturating_add(block.length)).filter(|&block_end| block_end > start)?;
        self.0.remove(&(space, at));
        let mut amount = block.amount;
        for (from, to) in [(at, start), (end, block_end)].into_iter().filter(|(from, to)| from < to) {
            // The sample goes with the first piece that is left.
            let left = Amount { bytes: block.amount.bytes / block.length * (to - from), ..amount };
            amount = amount.less(left);
            self.0.insert((space, from), Block { length: to - from, amount: left, ..block });
        }
        Some((at.max(start), Block { length: block_end.min(end) - at.max(start), amount, ..block }))
    }

    /// Keeps half as many blocks, each of which then stands for two. Every one of the `holders` keeps its total.
    pub fn thin(&mut self, holders: usize) {
        let mut pairs = vec![(0, None); holders];
        self.0.values().for_each(|block| pairs[block.holder].0 += 1);
        self.0.retain(|_, block| {
            let (left, dropped) = &mut pairs[block.holder];
            *left -= 1;
            match dropped.take() {
                Some(amount) => block.amount = block.amount.plus(amount),
                None if *left > 0 => *dropped = Some(block.amount),
                None => {}
            }
            dropped.is_none()
        });
    }
}
