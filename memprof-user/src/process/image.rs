//! One address space through time: which code was mapped where, at any moment.

use std::collections::BTreeMap;

#[derive(Clone, Debug, PartialEq)]
pub struct Mapping<S> {
    pub start: u64,
    pub end: u64,
    pub file_offset: u64,
    pub since_ns: u64,
    pub source: S,
}

/// The kernel reports no unmapping, so a mapping lasts until another takes its place.
#[derive(Clone, Debug)]
pub struct Image<S> {
    /// By their ends. They do not overlap.
    current: BTreeMap<u64, Mapping<S>>,
    /// With the time at which each was replaced, oldest first.
    replaced: Vec<(Mapping<S>, u64)>,
}

impl<S> Default for Image<S> {
    fn default() -> Self {
        Self { current: BTreeMap::new(), replaced: Vec::new() }
    }
}

impl<S: Clone> Mapping<S> {
    fn part(&self, start: u64, end: u64) -> Option<Self> {
        let (start, end) = (start.max(self.start), end.min(self.end));
        (start < end).then(|| Self { start, end, file_offset: self.offset_of(start), ..self.clone() })
    }

    pub fn offset_of(&self, address: u64) -> u64 {
        self.file_offset.wrapping_add(address - self.start)
    }

    fn covers(&self, address: u64, time_ns: u64) -> bool {
        (self.start..self.end).contains(&address) && self.since_ns <= time_ns
    }
}

impl<S: Clone> Image<S> {
    /// Adds a mapping that is no older than those before it, and says whether it replaced any.
    pub fn map(&mut self, new: Mapping<S>) -> bool {
        let replaced = self.replaced.len();
        while let Some(end) = self.first_ending_after(new.start).filter(|old| old.start < new.end).map(|old| old.end) {
            let Some(old) = self.current.remove(&end) else { break };
            self.replaced.extend(old.part(new.start, new.end).map(|part| (part, new.since_ns)));
            self.current.extend(
                [old.part(0, new.start), old.part(new.end, u64::MAX)]
                    .into_iter()
                    .flatten()
                    .map(|part| (part.end, part)),
            );
        }
        self.current.extend((new.start < new.end).then_some((new.end, new)));
        self.replaced.len() > replaced
    }

    fn first_ending_after(&self, address: u64) -> Option<&Mapping<S>> {
        self.current.range(address.checked_add(1)?..).next().map(|(_, mapping)| mapping)
    }

    pub fn at(&self, address: u64, time_ns: u64) -> Option<&Mapping<S>> {
        let current = self.first_ending_after(address);
        current.filter(|mapping| mapping.covers(address, time_ns)).or_else(|| {
            let later = &self.replaced[self.replaced.partition_point(|&(_, until_ns)| until_ns <= time_ns)..];
            later.iter().map(|(mapping, _)| mapping).find(|mapping| mapping.covers(address, time_ns))
        })
    }

    pub fn current(&self) -> impl Iterator<Item = &Mapping<S>> {
        self.current.values()
    }

    /// What a child starts with.
    pub fn forked(&self) -> Self {
        Self { current: self.current.clone(), replaced: Vec::new() }
    }

    pub fn forget_before(&mut self, time_ns: u64) {
        self.replaced.retain(|&(_, until_ns)| until_ns > time_ns);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), ..ProptestConfig::default() })]

        #[test]
        fn every_address_at_every_time_has_the_latest_mapping_over_it(
            ranges in prop::collection::vec((0..40u64, 1..20u64, 0..100u64), 0..20),
        ) {
            let mapping = |(index, &(start, length, file_offset)): (usize, &(u64, u64, u64))| {
                Mapping { start, end: start + length, file_offset, since_ns: index as u64 * 2 + 1, source: index }
            };
            let all: Vec<_> = ranges.iter().enumerate().map(mapping).collect();
            let mut image = Image::default();
            for mapping in &all {
                image.map(mapping.clone());
            }
            for (address, time_ns) in (0..60).flat_map(|address| (0..42).map(move |time_ns| (address, time_ns))) {
                let answer = |mapping: &Mapping<usize>| (mapping.source, mapping.offset_of(address));
                let expected = all.iter().rfind(|mapping| mapping.covers(address, time_ns)).map(answer);
                prop_assert_eq!(image.at(address, time_ns).map(answer), expected);
            }
        }
    }
}
