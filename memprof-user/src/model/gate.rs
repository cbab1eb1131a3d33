//! What the gate measures, what it keeps of a baseline, and what it concludes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Recording, Unit};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Metric {
    Cpu,
    Instructions,
    Cycles,
    PageAlloc,
    /// It stands in for the bytes of pages where those cannot be counted.
    PageFaults,
    PeakMemory,
    HeapAlloc,
    HeapAllocObjects,
    Wall,
}

/// All that differs between metrics.
pub struct Traits {
    pub name: &'static str,
    pub unit: Unit,
    /// A smaller rise is never a regression, whatever the threshold.
    pub floor: f64,
    /// Whether it depends on how fast the machine is.
    pub is_speed: bool,
    /// The event whose stacks show where it goes.
    pub event: &'static str,
}

impl Metric {
    pub const ALL: [Self; 9] = [
        Self::Cpu,
        Self::Instructions,
        Self::Cycles,
        Self::PageAlloc,
        Self::PageFaults,
        Self::PeakMemory,
        Self::HeapAlloc,
        Self::HeapAllocObjects,
        Self::Wall,
    ];

    pub fn traits(self) -> Traits {
        use super::{CPU, CYCLES, HEAP_ALLOC, HEAP_ALLOC_OBJECTS, INSTRUCTIONS, OFF_CPU, PAGE_ALLOC, PAGE_PEAK};
        let (name, unit, floor, is_speed, event) = match self {
            Self::Cpu => (CPU, Unit::Nanoseconds, 200_000, true, CPU),
            Self::Instructions => (INSTRUCTIONS, Unit::Events, 20_000, false, INSTRUCTIONS),
            Self::Cycles => (CYCLES, Unit::Events, 500_000, true, CYCLES),
            Self::PageAlloc => (PAGE_ALLOC, Unit::Bytes, 256 << 10, false, PAGE_ALLOC),
            Self::PageFaults => ("page-faults", Unit::Events, 64, false, PAGE_ALLOC),
            Self::PeakMemory => ("peak-memory", Unit::Bytes, 512 << 10, false, PAGE_PEAK),
            Self::HeapAlloc => (HEAP_ALLOC, Unit::Bytes, 64 << 10, false, HEAP_ALLOC),
            Self::HeapAllocObjects => (HEAP_ALLOC_OBJECTS, Unit::Events, 100, false, HEAP_ALLOC_OBJECTS),
            Self::Wall => ("wall", Unit::Nanoseconds, 1_000_000, true, OFF_CPU),
        };
        Traits { name, unit, floor: f64::from(floor), is_speed, event }
    }

    pub fn name(self) -> &'static str {
        self.traits().name
    }
}

/// One run of a command. What could not be measured is absent.
pub type Measured = BTreeMap<Metric, u64>;

/// From the best to the worst, which is the verdict on several things together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Pass,
    Inconclusive,
    Regression,
}

/// A change as a fraction, and the bounds that it lies within. Those are infinite with too few runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    pub change: f64,
    pub low: f64,
    pub high: f64,
}

/// One metric against the earlier build, or against a budget.
#[derive(Clone, Debug, PartialEq)]
pub struct Judged {
    pub metric: Metric,
    pub is_budget: bool,
    /// The medians of the runs, or the budget.
    pub before: f64,
    pub after: f64,
    pub estimate: Estimate,
    /// With the floor in it.
    pub threshold: f64,
    pub verdict: Verdict,
    /// Whether it counts towards the whole verdict.
    pub is_gated: bool,
    /// More runs cannot settle it, for this reason.
    pub hopeless: Option<&'static str>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Culprit {
    pub function: String,
    pub metric: Metric,
    /// As a fraction of the earlier build's total.
    pub change: f64,
    /// Of the line that grew most; empty and 0 if unknown.
    pub file: String,
    pub line: u32,
}

#[derive(Clone, Debug)]
pub struct Outcome {
    pub name: String,
    pub verdict: Verdict,
    /// Of each side.
    pub runs: usize,
    pub seconds: f64,
    pub metrics: Vec<Judged>,
    pub culprits: Vec<Culprit>,
    /// Warnings, and what would settle an inconclusive verdict: one line each.
    pub notes: Vec<String>,
    /// After a regression, the sampled runs of the later build and of the earlier one, each merged.
    pub profiles: Option<[Recording; 2]>,
}

/// What makes times comparable.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Machine {
    pub host: String,
    pub architecture: String,
    pub processor: String,
    pub cpus: u32,
    pub kernel: String,
}

/// The CPU time of two fixed pieces of work, one bound by the core and one by memory.
pub type Reference = [u64; 2];

/// One benchmark's runs, for when its build is no longer at hand.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Baseline {
    pub command: String,
    pub machine: Machine,
    pub runs: Vec<Measured>,
    /// One beside each run.
    pub references: Vec<Reference>,
    /// The recordings of a few more runs. They stay packed, since memprof's own size is the least that a command's can be.
    pub profiles: Vec<Vec<u8>>,
}
