//! What a recording says about moments, as opposed to stacks. Times count from its start.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub const OOM_KILL: &str = "oom-kill";

/// Something that happened at one moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Mark {
    pub name: String,
    pub time_ns: u64,
    pub process: Option<u32>,
}

/// One process's memory, in bytes. What was not measured is `None`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "PointRow", into = "PointRow")]
pub struct Point {
    pub time_ns: u64,
    pub heap: Option<u64>,
    /// The depth of its first thread's stack at its latest sample.
    pub stack: Option<u64>,
    /// The pages that it owns.
    pub kmem: Option<u64>,
    pub rss: u64,
}

/// The clock ticks that all the machine's CPUs have spent in each way since it booted.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "[u64; 4]", into = "[u64; 4]")]
pub struct CpuPoint {
    pub time_ns: u64,
    pub user: u64,
    pub system: u64,
    pub idle: u64,
}

impl CpuPoint {
    /// The user, system and idle shares since `earlier`, which add up to 1. `None` if no tick has passed.
    pub fn shares_since(&self, earlier: &Self) -> Option<[f64; 3]> {
        let ticks = [(self.user, earlier.user), (self.system, earlier.system), (self.idle, earlier.idle)]
            .map(|(now, then)| now.saturating_sub(then) as f64);
        let all: f64 = ticks.iter().sum();
        (all > 0.0).then(|| ticks.map(|ticks| ticks / all))
    }
}

/// The pages that the machine has reclaimed and swapped since it booted, and its faults.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PagingPoint {
    pub time_ns: u64,
    /// Reclaimed, swapped in, swapped out, faults, and the major ones among them.
    pub counts: [u64; 5],
}

/// What the kernel said of the machine at one moment, by the name of the file that it is shown as.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Snapshot {
    pub time_ns: u64,
    pub files: BTreeMap<String, String>,
}

// Both are stored without their field names.
type PointRow = (u64, Option<u64>, Option<u64>, Option<u64>, u64);

impl From<PointRow> for Point {
    fn from((time_ns, heap, stack, kmem, rss): PointRow) -> Self {
        Self { time_ns, heap, stack, kmem, rss }
    }
}

impl From<Point> for PointRow {
    fn from(point: Point) -> Self {
        (point.time_ns, point.heap, point.stack, point.kmem, point.rss)
    }
}

impl From<[u64; 4]> for CpuPoint {
    fn from([time_ns, user, system, idle]: [u64; 4]) -> Self {
        Self { time_ns, user, system, idle }
    }
}

impl From<CpuPoint> for [u64; 4] {
    fn from(point: CpuPoint) -> Self {
        [point.time_ns, point.user, point.system, point.idle]
    }
}
