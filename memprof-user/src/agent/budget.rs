//! Decides the sampling rate from what the last window cost, and when memory is short.

use crate::model::Run;

/// The rate doubles again only if that would leave room, so that it does not go back and forth.
const RECOVERS_BELOW: f64 = 0.4;
/// Much of a window's cost does not go by the rate, so after this many that fit, it doubles on trial.
const TRIES_AFTER: u32 = 10;
const LEAST_DEFAULT_MEMORY_BYTES: u64 = 128 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// Of all the machine's CPUs.
    pub cpu_share: f64,
    pub disk_bytes_per_second: f64,
}

impl Budget {
    /// How often to halve the rate after a window of this size, and why. The rate stays above one a second.
    /// `steady` windows before it have had the same rate.
    pub fn halvings(&self, run: &Run, bytes: u64, cpu_ns: u64, steady: u32) -> (u32, &'static str) {
        let seconds = run.duration_ns as f64 / 1e9;
        let cpu = cpu_ns as f64 / 1e9 / (self.cpu_share * seconds * f64::from(run.cpus));
        let disk = bytes as f64 / (self.disk_bytes_per_second * seconds);
        let halved = (run.halvings + 1).min(run.frequency_hz.max(1).ilog2().min(15));
        match cpu.max(disk) {
            ..RECOVERS_BELOW => (run.halvings.saturating_sub(1), "there is room again"),
            ..=1.0 if steady >= TRIES_AFTER => (run.halvings.saturating_sub(1), "there may be room again"),
            ..=1.0 => (run.halvings, "it fits"),
            _ if cpu > disk => (halved, "the agent took more than --max-cpu"),
            _ => (halved, "a window outgrew its part of --max-disk"),
        }
    }
}

#[derive(Clone, Copy)]
pub struct MemoryBudget {
    limit_bytes: u64,
    /// What the BPF maps take of it.
    pub table_bytes: u64,
}

impl MemoryBudget {
    /// The maps grow with the machine's memory and CPUs, and so does the default. `None` if they leave too little.
    pub fn new(asked_bytes: Option<u64>, table_bytes: u64) -> Option<Self> {
        let limit_bytes = asked_bytes.unwrap_or(LEAST_DEFAULT_MEMORY_BYTES.max(2 * table_bytes));
        (table_bytes <= limit_bytes / 4 * 3).then_some(Self { limit_bytes, table_bytes })
    }

    /// What the symbol worker may allocate for one file.
    pub fn worker_bytes(asked_bytes: Option<u64>) -> u64 {
        asked_bytes.unwrap_or(LEAST_DEFAULT_MEMORY_BYTES) / 2
    }

    pub fn is_short(&self, bytes: u64) -> bool {
        bytes > self.limit_bytes / 5 * 4
    }
}
