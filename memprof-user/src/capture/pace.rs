//! How often a capture does each thing. One that is always on does all of them far less often.

use std::time::Duration;

/// A change of mappings wakes memprof at once, for the sake of new files. After one that brought none, the next may wait.
pub const SHORT_REST: Duration = Duration::from_millis(2);
/// Up to this rate, waking every second would cost more than the samples do. A new program still wakes it at once.
const SLOW_HZ: u64 = 25;
const MS: u64 = 1_000_000;
pub const SECOND: u64 = 1000 * MS;

#[derive(Clone, Copy)]
pub struct Pace {
    /// The rings are read at least this often.
    pub tick_ns: u64,
    pub tidy_ns: u64,
    /// The least time between two readings of the processes' memory.
    pub census_ns: u64,
    /// Between two readings of the machine's CPU time. Samples' times are kept no finer.
    pub system_ns: u64,
    /// In place of [`SHORT_REST`], while changes are few.
    pub calm_rest: Duration,
}

impl Pace {
    pub fn of(options: &super::Options) -> Self {
        let pace = if options.is_continuous {
            // Stacks that the kernel counts have to be told apart soon after their addresses change meaning.
            let calm_rest = if options.unwind == super::Unwind::Auto { Duration::from_millis(100) } else { SHORT_REST };
            let tick_ns = if options.frequency_hz <= SLOW_HZ { 5 * SECOND } else { SECOND };
            Self { calm_rest, tick_ns, tidy_ns: 5 * SECOND, census_ns: 120 * SECOND, system_ns: SECOND }
        } else {
            let census_ns = if options.target.is_command() { 10 * MS } else { 100 * MS };
            Self { tick_ns: 100 * MS, tidy_ns: SECOND, census_ns, system_ns: 100 * MS, calm_rest: SHORT_REST }
        };
        // Long blocks need their stacks fetched before they end.
        if options.has(memprof_common::slot::OFF_CPU) { Self { tick_ns: 25 * MS, ..pace } } else { pace }
    }
}
