//! What each event and each process adds up to.

use super::{Weight, sum_by};
use crate::model::{self, Recording, Root};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals {
    pub all: Weight,
    /// The value that has a whole stack.
    pub whole: u64,
    pub lost: u64,
}

impl Totals {
    pub fn of(recording: &Recording, event: u32) -> Self {
        let mut totals = Self::default();
        for sample in recording.samples_of(event) {
            let root = recording.stacks[sample.stack as usize].root;
            totals.all += sample.into();
            totals.whole += if root.is_whole() { sample.value } else { 0 };
            totals.lost += if root == Root::Lost { sample.value } else { 0 };
        }
        totals
    }

    pub fn whole_share(&self) -> Option<f64> {
        (self.all.value > 0).then(|| self.whole as f64 / self.all.value as f64)
    }
}

/// Each process's total of one event: the exact one, where there is one.
pub fn by_process(recording: &Recording, event: u32) -> Vec<u64> {
    let mut totals = vec![0; recording.processes.len()];
    for (process, weight) in sum_by(recording, event, |sample| recording.tasks[sample.task as usize].process) {
        process.inspect(|&process| totals[process as usize] = weight.value);
    }
    let name = &recording.events[event as usize].name;
    recording
        .processes
        .iter()
        .zip(totals)
        .map(|(process, sampled)| process.exact.get(name).copied().unwrap_or(sampled))
        .collect()
}

/// The cycles and instructions events, if both have samples.
pub fn cpi_events(recording: &Recording) -> Option<(u32, u32)> {
    recording.sampled_event(model::CYCLES).zip(recording.sampled_event(model::INSTRUCTIONS))
}

pub fn cpi(recording: &Recording) -> Option<f64> {
    let total = |event| Totals::of(recording, event).all.value as f64;
    cpi_events(recording).map(|(cycles, instructions)| total(cycles) / total(instructions))
}

/// An event of held pages by what they are used for, and by the marker of those that have no stack.
pub fn by_memory(recording: &Recording, event: u32) -> Vec<(&'static str, u64)> {
    let part = |sample: &model::Sample| match &recording.stacks[sample.stack as usize] {
        model::Stack { root: root @ (Root::Before | Root::Unexplained), .. } => (None, root.marker()),
        stack => (stack.memory, stack.memory.map(model::Memory::marker)),
    };
    let mut parts: Vec<_> = sum_by(recording, event, part)
        .into_iter()
        .filter_map(|((_, name), weight)| Some((name?, weight.value)))
        .collect();
    parts.sort_by_key(|&(_, value)| std::cmp::Reverse(value));
    parts
}
