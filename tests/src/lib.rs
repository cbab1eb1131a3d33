//! Runs the memprof binary as a user would, and reads what it writes.

mod agent;
mod folded;
mod sandbox;
mod svg;

pub use agent::with_agent_functions;
pub use folded::Folded;
pub use sandbox::{Background, Output, Sandbox};
pub use svg::{Svg, SvgFrame};

pub const MIB: f64 = (1 << 20) as f64;
pub const SECOND: f64 = 1e9;

/// Widens a tolerance that depends on timers coming on time. They do not in an emulator.
pub fn timing(tolerance: f64) -> f64 {
    tolerance * std::env::var("TIMING_SLACK").map_or(1.0, |slack| slack.parse().unwrap())
}

/// Checks that `nanoseconds` is within a `fraction` of `seconds`.
#[track_caller]
pub fn assert_time(nanoseconds: f64, seconds: f64, fraction: f64) {
    assert_close(nanoseconds / SECOND, seconds, timing(fraction));
}

/// Checks that `value` is within `tolerance` of `expected`.
#[track_caller]
pub fn assert_near(value: f64, expected: f64, tolerance: f64) {
    assert!((value - expected).abs() <= tolerance, "{value} is not within {tolerance} of {expected}");
}

/// Checks that `value` is within a `fraction` of `expected`.
#[track_caller]
pub fn assert_close(value: f64, expected: f64, fraction: f64) {
    assert_near(value, expected, expected * fraction);
}
