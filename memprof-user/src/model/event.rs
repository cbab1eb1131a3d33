//! What is measured, and in which unit.

use serde::{Deserialize, Serialize};

pub const CPU: &str = "cpu";
pub const CYCLES: &str = "cycles";
pub const INSTRUCTIONS: &str = "instructions";
pub const BRANCH_MISSES: &str = "branch-misses";
pub const CACHE_MISSES: &str = "cache-misses";
pub const PAGE_ALLOC: &str = "page-alloc";
pub const PAGE_FREE: &str = "page-free";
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

    pub fn never_ran(&self) -> bool {
        self.ran_share == Some(0.0)
    }
}
