//! What is measured, and in which unit.

use serde::{Deserialize, Serialize};

pub const CPU: &str = "cpu";
pub const CYCLES: &str = "cycles";
pub const INSTRUCTIONS: &str = "instructions";
pub const BRANCH_MISSES: &str = "branch-misses";
pub const CACHE_MISSES: &str = "cache-misses";
pub const PAGE_ALLOC: &str = "page-alloc";
pub const PAGE_FREE: &str = "page-free";
pub const PAGE_LIVE: &str = "page-live";
pub const PAGE_PEAK: &str = "page-peak";
pub const HEAP_ALLOC: &str = "heap-alloc";
pub const HEAP_LIVE: &str = "heap-live";
pub const HEAP_PEAK: &str = "heap-peak";
pub const HEAP_ALLOC_OBJECTS: &str = "heap-alloc-objects";
pub const HEAP_LIVE_OBJECTS: &str = "heap-live-objects";
pub const HEAP_PEAK_OBJECTS: &str = "heap-peak-objects";
pub const OFF_CPU: &str = "off-cpu";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Unit {
    Nanoseconds,
    Bytes,
    #[default]
    Events,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Event {
    pub name: String,
    pub unit: Unit,
    /// The share of the time for which a counter was on the hardware, if it was not all of it.
    /// Values are already scaled up by it. At 0 the event never ran, and its total is unknown.
    pub ran_share: Option<f64>,
}

impl Event {
    pub fn new(name: &str, unit: Unit) -> Self {
        Self { name: name.to_owned(), unit, ran_share: None }
    }

    /// For what is held rather than spent: the event whose history says how much at any time, and whether this is its peak.
    pub fn level(&self) -> Option<(&'static str, bool)> {
        [(PAGE_LIVE, PAGE_PEAK), (HEAP_LIVE, HEAP_PEAK), (HEAP_LIVE_OBJECTS, HEAP_PEAK_OBJECTS)]
            .into_iter()
            .find_map(|(live, peak)| (self.name == live || self.name == peak).then(|| (live, self.name == peak)))
    }

    /// Whether it is what is held at the end.
    pub fn is_live(&self) -> bool {
        self.level().is_some_and(|(_, is_peak)| !is_peak)
    }

    pub fn never_ran(&self) -> bool {
        self.ran_share == Some(0.0)
    }
}
