//! Collects the repeats that the BPF programs count in a map instead of sending.

use std::collections::VecDeque;

use memprof_common::{COUNT_PERIOD_NS, Count, Sample};

use super::collector::{Collector, Key, scaled};
use crate::bpf::Probes;

/// A program that read the clock just before a period ended may count a little after.
const SETTLE_NS: u64 = 50_000_000;

struct First {
    count_key: u64,
    key: Key,
    time_ns: u64,
    enabled_and_running_ns: (u64, u64),
}

#[derive(Default)]
pub struct Counted(VecDeque<First>);

impl Counted {
    pub fn expect_repeats(&mut self, sample: &Sample, key: Key) {
        if sample.count_key != 0 {
            let enabled_and_running_ns = (sample.enabled_ns, sample.running_ns);
            self.0.push_back(First {
                count_key: sample.count_key,
                key,
                time_ns: sample.time_ns,
                enabled_and_running_ns,
            });
        }
    }

    /// Takes the counts of every period that was over by `now_ns`.
    pub fn collect(&mut self, now_ns: u64, probes: &mut Probes, collector: &mut Collector) {
        let period = now_ns.saturating_sub(SETTLE_NS) / COUNT_PERIOD_NS;
        while let Some(first) = self.0.pop_front_if(|first| first.time_ns / COUNT_PERIOD_NS < period) {
            let (count, (enabled_ns, running_ns)) = (probes.take_count(first.count_key), first.enabled_and_running_ns);
            collector.add(
                first.key,
                first.time_ns,
                Count { value: scaled(count.value, enabled_ns, running_ns), ..count },
            );
        }
    }
}
