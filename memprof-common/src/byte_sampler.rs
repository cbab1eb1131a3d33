//! Picks one byte out of every so many.
//!
//! The stream of bytes is cut into strata of one interval, and one random point is drawn in each.
//! Every byte has the same chance, so no pattern in the program can bias the result, and a run of
//! bytes from one stack is off by at most one interval at each end.

use bytemuck::{Pod, Zeroable};

/// While the interval is widened, the clock is read once in this many events.
const EVENTS_PER_CLOCK_READ: u32 = 32;

/// The interval doubles after `samples` within one period, and halves after a period with under 3/8 of them.
#[derive(Clone, Copy)]
pub struct Quota {
    /// A power of two; 0 for no limit.
    pub samples: u32,
    pub period_ns: u64,
    /// Under 16.
    pub max_doublings: u32,
}

/// What the sampler needs from its surroundings. It asks for neither on its common path.
pub trait Dice {
    fn random(&mut self) -> u32;
    fn now_ns(&mut self) -> u64;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct ByteSampler {
    /// Bytes until the next point.
    to_point: u64,
    /// Bytes from that point to the end of its stratum.
    after_point: u64,
    /// The length of that stratum; 0 before the first.
    stratum: u64,
    period_start_ns: u64,
    samples: u32,
    doublings: u32,
    events: u32,
    padding: u32,
}

impl ByteSampler {
    /// Passes `bytes`, and returns how many bytes their stack stands for: 0 if it is not sampled.
    #[inline(always)]
    pub fn pass(&mut self, bytes: u64, interval: u64, quota: Quota, dice: &mut impl Dice) -> u64 {
        if self.doublings != 0 {
            self.events = self.events.wrapping_add(1);
            if self.events.is_multiple_of(EVENTS_PER_CLOCK_READ) {
                self.end_period(dice.now_ns(), quota);
            }
        }
        let interval = interval << (self.doublings & 15);
        let value = if bytes >= interval { bytes } else { self.cross_points(bytes, interval, dice) };
        if value != 0 && quota.samples != 0 {
            self.end_period(dice.now_ns(), quota);
            self.samples += 1;
            if self.samples.is_multiple_of(quota.samples) && self.doublings < quota.max_doublings {
                self.doublings += 1;
            }
        }
        value
    }

    #[inline(always)]
    fn cross_points(&mut self, mut bytes: u64, interval: u64, dice: &mut impl Dice) -> u64 {
        let mut value = 0;
        // Less than one interval holds at most two points, and a third pass starts the first stratum.
        for _ in 0..3 {
            if bytes <= self.to_point {
                break;
            }
            bytes -= self.to_point;
            value += self.stratum;
            // In units of 256 bytes, so that the product fits for intervals up to a tebibyte.
            let point = (((interval >> 8) * u64::from(dice.random())) >> 32) << 8;
            self.to_point = self.after_point + point;
            self.after_point = interval - point;
            self.stratum = interval;
        }
        self.to_point = self.to_point.saturating_sub(bytes);
        value
    }

    #[inline(always)]
    fn end_period(&mut self, now_ns: u64, quota: Quota) {
        let periods = now_ns.wrapping_sub(self.period_start_ns) / quota.period_ns;
        if periods == 0 {
            return;
        }
        if self.doublings != 0 && (self.samples < quota.samples * 3 / 8 || periods > 1) {
            self.doublings = if periods > 1 { 0 } else { self.doublings - 1 };
            // Abandon the wide stratum, or the quiet that follows a burst would be sampled as coarsely.
            (self.to_point, self.after_point, self.stratum) = (0, 0, 0);
        }
        (self.period_start_ns, self.samples) = (now_ns, 0);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const PAGE: u64 = 4096;
    const INTERVAL: u64 = 256 << 10;

    const NEVER: Quota = Quota { samples: 0, period_ns: 100_000_000, max_doublings: 12 };

    struct Fake {
        state: u64,
        now_ns: u64,
    }

    impl Dice for Fake {
        fn random(&mut self) -> u32 {
            self.state = self.state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (self.state >> 32) as u32
        }

        fn now_ns(&mut self) -> u64 {
            self.now_ns
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_total_is_within_one_interval(state: u64, orders in prop::collection::vec(0..10u32, 0..2000)) {
            let (mut sampler, mut dice) = (ByteSampler::zeroed(), Fake { state, now_ns: 0 });
            let exact: u64 = orders.iter().map(|order| PAGE << order).sum();
            let sampled: u64 = orders.iter().map(|order| sampler.pass(PAGE << order, INTERVAL, NEVER, &mut dice)).sum();
            prop_assert!(exact.abs_diff(sampled) <= INTERVAL);
        }
    }

    #[test]
    fn a_pattern_with_the_intervals_own_period_is_not_favoured() {
        let (mut sampler, mut dice) = (ByteSampler::zeroed(), Fake { state: 7, now_ns: 0 });
        let mut values = [0, 0];
        for page in 0..2_000_000 {
            values[usize::from(page % 64 < 16)] += sampler.pass(PAGE, INTERVAL, NEVER, &mut dice);
        }
        let share = values[1] as f64 / (values[0] + values[1]) as f64;
        assert!((share - 0.25).abs() < 0.01, "{share}");
    }

    #[test]
    fn a_burst_widens_the_interval_and_quiet_restores_it() {
        let (mut sampler, mut dice) = (ByteSampler::zeroed(), Fake { state: 7, now_ns: 0 });
        let mut run = |pages: u64, ns_per_page: u64| -> Vec<u64> {
            let pass = |_| {
                dice.now_ns += ns_per_page;
                sampler.pass(PAGE, INTERVAL, Quota { samples: 64, ..NEVER }, &mut dice)
            };
            (0..pages).map(pass).filter(|&value| value != 0).collect()
        };
        let burst = run(2_000_000, 1000);
        assert!(burst.len() < 2000, "{} samples in two seconds", burst.len());
        assert!((burst.iter().sum::<u64>() as f64 / (2_000_000 * PAGE) as f64 - 1.0).abs() < 0.01);
        assert_eq!(run(2000, 1_000_000).last(), Some(&INTERVAL));
    }
}
