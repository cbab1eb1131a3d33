//! Pure functions of recordings.

pub mod change;
pub mod culprits;
pub mod filter;
pub mod owners;
pub mod ratio;
pub mod sequential;
pub mod swings;
pub mod top;
pub mod totals;
pub mod tree;
pub mod verdict;

use std::ops::AddAssign;

use rustc_hash::FxHashMap;

use crate::model::{Recording, Sample};

/// A value, and the number of samples behind it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Weight {
    pub value: u64,
    pub count: u64,
}

impl AddAssign for Weight {
    fn add_assign(&mut self, other: Self) {
        self.value += other.value;
        self.count += other.count;
    }
}

impl From<&Sample> for Weight {
    fn from(sample: &Sample) -> Self {
        Self { value: sample.value, count: sample.count }
    }
}

/// Adds one event's samples up under the key that each is given, in the order of the keys.
fn sum_by<K: std::hash::Hash + Ord>(
    recording: &Recording,
    event: u32,
    mut key: impl FnMut(&Sample) -> K,
) -> Vec<(K, Weight)> {
    let mut sums = FxHashMap::<K, Weight>::default();
    for sample in recording.samples_of(event) {
        *sums.entry(key(sample)).or_default() += sample.into();
    }
    let mut sums: Vec<_> = sums.into_iter().collect();
    sums.sort_unstable_by(|a, b| a.0.cmp(&b.0));
    sums
}

/// Each stack that has samples of the event, with their sum.
fn by_stack(recording: &Recording, event: u32) -> impl Iterator<Item = (u32, Weight)> {
    let mut sums = vec![Weight::default(); recording.stacks.len()];
    recording.samples_of(event).for_each(|sample| sums[sample.stack as usize] += sample.into());
    (0..).zip(sums).filter(|(_, weight)| weight.value > 0)
}
