//! The clocks, and what memprof itself has used.

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use rustix::time::{ClockId, clock_getres, clock_gettime};

fn read(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// The clock of BPF and of perf's records.
pub fn monotonic_ns() -> u64 {
    read(ClockId::Monotonic)
}

/// As the monotonic clock, but with the time spent suspended. `/proc` gives start times on it.
pub fn boot_ns() -> u64 {
    read(ClockId::Boottime)
}

pub fn thread_cpu_ns() -> u64 {
    read(ClockId::ThreadCPUTime)
}

pub fn unix_ns() -> u64 {
    read(ClockId::Realtime)
}

/// The kernel's `HZ`.
pub fn ticks_per_second() -> u64 {
    1_000_000_000 / (clock_getres(ClockId::MonotonicCoarse).tv_nsec as u64).clamp(1_000_000, 10_000_000)
}

/// The wall-clock time of a recent moment on the monotonic clock.
pub fn to_unix_ns(time_ns: u64) -> u64 {
    unix_ns().saturating_sub(monotonic_ns().saturating_sub(time_ns))
}

/// This process's CPU time in nanoseconds and its peak resident size in bytes.
pub fn own_usage() -> (u64, u64) {
    getrusage(UsageWho::RUSAGE_SELF).map_or((0, 0), |usage| {
        ((usage.user_time() + usage.system_time()).num_nanoseconds() as u64, usage.max_rss() as u64 * 1024)
    })
}
