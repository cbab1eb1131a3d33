//! Tells memory that comes and goes from memory that stays, by its history between two times.

use rustc_hash::FxHashMap;

use crate::model::{Recording, Sample, TICK_NS};

/// An event that is held, from some tick of a recording to its end.
#[derive(Clone, Copy)]
pub struct Between<'a> {
    pub recording: &'a Recording,
    pub event: u32,
    pub since_tick: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Swing {
    /// The most that was given back and then taken again.
    pub dip: u64,
    /// The most that was taken and then given back.
    pub bump: u64,
    /// All that came or went.
    pub turnover: u64,
}

/// Finds the deepest dip in a line, one point at a time.
#[derive(Clone, Copy, Default)]
struct Dips {
    /// The highest point so far, and the lowest since.
    high_and_low: Option<(i128, i128)>,
    deepest: u64,
}

impl Dips {
    fn pass(&mut self, level: i128) {
        let (high, low) = self.high_and_low.unwrap_or((level, level));
        self.deepest = self.deepest.max((level.min(high) - low).clamp(0, u64::MAX.into()) as u64);
        self.high_and_low = Some(if level >= high { (level, level) } else { (high, low.min(level)) });
    }
}

#[derive(Clone, Copy, Default)]
struct Sum {
    level: i128,
    turnover: u64,
    /// Of the level, and of its mirror image.
    lines: [Dips; 2],
}

impl Sum {
    fn settle(&mut self) {
        self.lines[0].pass(self.level);
        self.lines[1].pass(-self.level);
    }
}

impl Between<'_> {
    /// Ticks that count as one. The history has nothing held during a break, which does not mean that it was freed.
    fn moment(&self, tick: u32) -> u64 {
        let (breaks, tick) = (&self.recording.breaks, u64::from(tick.max(self.since_tick)));
        let next = breaks.get(breaks.partition_point(|&[_, to_ns]| to_ns / TICK_NS < tick));
        next.filter(|&&[from_ns, _]| from_ns / TICK_NS < tick).map_or(tick, |&[_, to_ns]| to_ns / TICK_NS)
    }

    /// The swing of each of some numbered sums. `sums_of` says which of them a task and stack count in.
    pub fn swings(&self, mut sums_of: impl FnMut(&Sample) -> Vec<usize>) -> FxHashMap<usize, Swing> {
        let mut history: Vec<_> = self.recording.history.iter().filter(|held| held.event == self.event).collect();
        history.sort_by_key(|held| held.tick);
        let (mut holders, mut sums) = (FxHashMap::default(), FxHashMap::<usize, Sum>::default());
        for changes in history.chunk_by(|a, b| self.moment(a.tick) == self.moment(b.tick)) {
            let mut moves = FxHashMap::<usize, i128>::default();
            for held in changes {
                let (value, its_sums) = holders.entry((held.task, held.stack)).or_insert_with(|| (0, sums_of(held)));
                let step = i128::from(held.value) - i128::from(std::mem::replace(value, held.value));
                its_sums.iter().for_each(|&sum| *moves.entry(sum).or_default() += step);
            }
            for (sum, step) in moves {
                let sum = sums.entry(sum).or_default();
                if changes[0].tick > self.since_tick {
                    sum.settle();
                    sum.turnover = sum.turnover.saturating_add(step.unsigned_abs() as u64);
                }
                sum.level += step;
                sum.settle();
            }
        }
        let swing = |sum: Sum| Swing { dip: sum.lines[0].deepest, bump: sum.lines[1].deepest, turnover: sum.turnover };
        sums.into_iter().map(|(index, sum)| (index, swing(sum))).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(11), ..ProptestConfig::default() })]

        #[test]
        fn a_swing_is_the_largest_there_and_back_of_any_three_ticks(
            changes in prop::collection::vec((0..12u32, 0..3u32, 0..9u64), 1..30),
            since_tick in 0..6u32,
        ) {
            let sample = |&(tick, stack, value): &(u32, u32, u64)| Sample { event: 0, task: 0, stack, tick, value, count: 1 };
            let recording = Recording { history: changes.iter().map(sample).collect(), ..Recording::default() };
            let held = |stack: u32, until: u32| {
                let earlier = changes.iter().filter(|change| change.1 == stack && change.0 <= until);
                earlier.max_by_key(|change| change.0).map_or(0, |change| change.2)
            };
            let levels: Vec<u64> = (since_tick..12).map(|tick| (0..3).map(|stack| held(stack, tick)).sum()).collect();
            let turnover = levels.windows(2).map(|pair| pair[0].abs_diff(pair[1])).sum();
            let mut expected = Swing { turnover, ..Swing::default() };
            for (middle, level) in levels.iter().enumerate() {
                for (first, last) in levels[..middle].iter().flat_map(|a| levels[middle..].iter().map(move |b| (a, b))) {
                    expected.dip = expected.dip.max(first.min(last).saturating_sub(*level));
                    expected.bump = expected.bump.max(level.saturating_sub(*first.max(last)));
                }
            }
            let swings = Between { recording: &recording, event: 0, since_tick }.swings(|_| vec![0]);
            prop_assert_eq!(swings[&0], expected);
        }
    }
}
