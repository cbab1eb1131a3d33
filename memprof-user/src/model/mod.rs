//! What a recording is. No I/O happens here.
//!
//! Tables refer to each other by index. The field names are part of the file format: add fields with
//! a default, and never rename one.

mod builder;
mod columns;
mod event;
pub mod gate;
mod limits;
mod merge;
pub mod pprof;
mod time;
mod validate;

use std::collections::BTreeMap;

pub use builder::Builder;
pub use event::*;
pub use limits::*;
pub use merge::{Merger, merge};
use serde::{Deserialize, Serialize};
pub use time::*;
pub use validate::Invalid;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Recording {
    pub run: Run,
    #[serde(deserialize_with = "at_most::<MAX_EVENTS, _, _>")]
    pub events: Vec<Event>,
    #[serde(deserialize_with = "at_most::<MAX_NAMED, _, _>")]
    pub processes: Vec<Process>,
    #[serde(deserialize_with = "at_most::<MAX_NAMED, _, _>")]
    pub tasks: Vec<Task>,
    #[serde(deserialize_with = "at_most::<MAX_NAMED, _, _>")]
    pub modules: Vec<Module>,
    #[serde(deserialize_with = "at_most::<MAX_NAMED, _, _>")]
    pub functions: Vec<Function>,
    #[serde(deserialize_with = "at_most::<MAX_STACKS, _, _>")]
    pub locations: Vec<Location>,
    #[serde(deserialize_with = "at_most::<MAX_STACKS, _, _>")]
    pub stacks: Vec<Stack>,
    #[serde(with = "columns")]
    pub samples: Vec<Sample>,
    /// For the `*-live` events: what a task and stack held at the end of each tick in which that changed.
    #[serde(with = "columns")]
    pub history: Vec<Sample>,
    /// The whole machine's CPU time.
    #[serde(deserialize_with = "at_most::<MAX_NAMED, _, _>")]
    pub system: Vec<CpuPoint>,
    /// The whole machine's paging.
    #[serde(deserialize_with = "at_most::<MAX_NAMED, _, _>")]
    pub paging: Vec<PagingPoint>,
    #[serde(deserialize_with = "at_most::<MAX_NAMED, _, _>")]
    pub snapshots: Vec<Snapshot>,
    /// The stretches of time between windows for which there is none.
    #[serde(deserialize_with = "at_most::<MAX_NAMED, _, _>")]
    pub breaks: Vec<[u64; 2]>,
    /// Of merged windows: each moment from which there was another rate, with its frequency and its halvings.
    #[serde(deserialize_with = "at_most::<MAX_NAMED, _, _>")]
    pub rates: Vec<(u64, u64, u32)>,
    #[serde(deserialize_with = "at_most::<MAX_NAMED, _, _>")]
    pub marks: Vec<Mark>,
    #[serde(deserialize_with = "at_most::<MAX_EVENTS, _, _>")]
    pub losses: Vec<Loss>,
    /// What was skipped or changed while recording, and why: one line each.
    #[serde(deserialize_with = "at_most::<MAX_NAMED, _, _>")]
    pub notes: Vec<String>,
}

/// Where, when and how the recording was made.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Run {
    pub memprof_version: String,
    pub target: String,
    pub host: String,
    pub kernel: String,
    pub architecture: String,
    pub cpus: u32,
    pub frequency_hz: u64,
    /// How often the rate of every event was halved to keep within a budget. Values are scaled up already.
    pub halvings: u32,
    /// The same in the windows of one run of the agent, and 0 elsewhere.
    pub series: u64,
    pub start_unix_ns: u64,
    /// The same moment on the monotonic clock, which some traces go by.
    pub start_monotonic_ns: u64,
    pub duration_ns: u64,
    /// It came from another tool's file, so its samples have no times.
    pub is_imported: bool,
    /// It is what a filter left of a recording.
    pub is_filtered: bool,
    /// The part of its time that the filter left.
    pub stretch_ns: Option<[u64; 2]>,
    pub scheduling: Option<Scheduling>,
    pub cost: Option<Cost>,
}

impl Run {
    /// The start and the end of what there is of it, on the wall clock.
    pub fn span_ns(&self) -> [u64; 2] {
        self.stretch_ns.unwrap_or([0, self.duration_ns]).map(|time_ns| self.start_unix_ns.saturating_add(time_ns))
    }

    /// Samples a second.
    pub fn rate_hz(&self) -> f64 {
        self.frequency_hz as f64 / 2f64.powi(self.halvings.min(64) as i32)
    }
}

/// How the target's threads spent the recording, added up over threads, as the scheduler counts it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Scheduling {
    pub ran_ns: u64,
    /// Runnable, but not on a CPU.
    pub waited_ns: u64,
    /// Held back by a CPU limit, over the target's cgroups. `None` if no cgroup reports it.
    pub throttled_ns: Option<u64>,
    pub blocked_ns: u64,
}

/// What memprof's own processes used up to the end of the recording.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cost {
    pub cpu_ns: u64,
    pub peak_rss_bytes: u64,
}

/// One process from its fork to its exit. A reused id makes a second one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Process {
    /// 0 where it stands for all of one name that have ended, or that had no sample.
    pub pid: u32,
    /// When it started, since boot and to a hundredth of a second.
    pub start_ns: u64,
    /// Its latest name.
    pub name: String,
    /// By event, the totals that were counted exactly rather than sampled.
    pub exact: BTreeMap<String, u64>,
    #[serde(skip_serializing_if = "is_default")]
    #[serde(deserialize_with = "at_most::<MAX_NAMED, _, _>")]
    pub timeline: Vec<Point>,
}

/// Who was sampled: a thread, with the names and the cgroup that it had at that moment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Task {
    /// `None` for what cannot be traced to a process, such as lost samples.
    pub process: Option<u32>,
    pub tid: u32,
    pub process_name: String,
    pub thread_name: String,
    pub cgroup: String,
    #[serde(skip_serializing_if = "is_default")]
    pub container: String,
}

/// A file of code.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Module {
    pub path: String,
    /// In hexadecimal; empty if the file has none.
    pub build_id: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    #[default]
    Native,
    /// Native code with no symbol, called `FILE+0xSTART`.
    Unnamed,
    Kernel,
    /// Interpreted or JIT-compiled.
    Script,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Function {
    pub name: String,
    /// The source file; empty if unknown.
    #[serde(skip_serializing_if = "is_default")]
    pub file: String,
    pub kind: Kind,
}

/// A place in the code. Kernel locations have no module and no addresses.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Location {
    #[serde(skip_serializing_if = "is_default")]
    pub module: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub file_offset: u64,
    /// The address that the module's own symbols use for that offset, if the module could be read.
    #[serde(skip_serializing_if = "is_default")]
    pub address: Option<u64>,
    /// The function that holds the code, then those inlined into it, outermost first.
    #[serde(deserialize_with = "at_most::<MAX_DEPTH, _, _>")]
    pub frames: Vec<Frame>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "(u32, u32)", into = "(u32, u32)")]
pub struct Frame {
    pub function: u32,
    /// 0 if unknown.
    pub line: u32,
}

/// What lies below a stack's first location.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Root {
    /// Nothing: it is the start of the program, a thread or a coroutine.
    #[default]
    Reached,
    Incomplete,
    /// There was no user stack, since the process was in exec.
    Exec,
    /// There was no user stack, since the process was exiting.
    Exit,
    /// The user stack was not asked for.
    User,
    /// The sample was lost.
    Lost,
    /// Counted exactly, but too little for any stack to be taken.
    Unsampled,
    /// Memory that the process had before the recording.
    Before,
    /// Resident memory that no allocation accounts for: khugepaged fills up huge pages, for one.
    Unexplained,
}

/// What pages are used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Memory {
    Anonymous,
    /// Files, and shared memory.
    PageCache,
    /// Page tables, slabs, socket buffers and the like.
    Kernel,
}

impl Memory {
    /// The frame that stands for it in a graph.
    pub fn marker(self) -> &'static str {
        match self {
            Self::Anonymous => "[anonymous]",
            Self::PageCache => "[page cache]",
            Self::Kernel => "[kernel memory]",
        }
    }
}

impl Root {
    /// The frame that stands for it in a graph.
    pub fn marker(self) -> Option<&'static str> {
        match self {
            Self::Reached => None,
            Self::Incomplete => Some("[incomplete]"),
            Self::Exec => Some("[exec]"),
            Self::Exit => Some("[exit]"),
            Self::User => Some("[user]"),
            Self::Lost => Some("[lost]"),
            Self::Unsampled => Some("[unsampled]"),
            Self::Before => Some("[before recording]"),
            Self::Unexplained => Some("[unexplained]"),
        }
    }

    /// Whether the stack holds all that there was, of what was asked for.
    pub fn is_whole(self) -> bool {
        !matches!(self, Self::Incomplete | Self::Lost | Self::Unsampled | Self::Before | Self::Unexplained)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stack {
    pub root: Root,
    /// Set in the stacks that hold pages.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<Memory>,
    /// Outermost first.
    #[serde(deserialize_with = "at_most::<MAX_DEPTH, _, _>")]
    pub locations: Vec<u32>,
}

impl Stack {
    /// The frames that stand between its process and its first location.
    pub fn markers(&self) -> impl Iterator<Item = &'static str> {
        self.root.marker().into_iter().chain(self.memory.map(Memory::marker))
    }
}

/// Times are kept to this many nanoseconds.
pub const TICK_NS: u64 = 100_000_000;

/// A tick belongs to the stretch that holds its middle, so that adjacent stretches share none.
pub fn nearest_tick(time_ns: u64) -> u32 {
    u32::try_from(time_ns.saturating_add(TICK_NS / 2) / TICK_NS).unwrap_or(u32::MAX)
}

/// All that was seen of one event, in one task with one stack, within one tick.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sample {
    pub event: u32,
    pub task: u32,
    pub stack: u32,
    /// Ticks since the start.
    pub tick: u32,
    /// In the event's unit.
    pub value: u64,
    /// How many times the stack was taken, which says how far to trust the value.
    pub count: u64,
}

/// How often something was lost or cut, for one reason.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Loss {
    pub reason: String,
    pub explanation: String,
    pub count: u64,
}

impl Recording {
    pub fn event_index(&self, name: &str) -> Option<u32> {
        self.events.iter().position(|event| event.name == name).map(|index| index as u32)
    }

    /// The event of this name, if it has samples.
    pub fn sampled_event(&self, name: &str) -> Option<u32> {
        self.event_index(name).filter(|&event| self.samples_of(event).any(|sample| sample.value > 0))
    }

    /// Each mark that belongs to no process starts a phase, which lasts until the next.
    pub fn phases(&self) -> impl Iterator<Item = (&str, std::ops::Range<u64>)> {
        let starts = || self.marks.iter().filter(|mark| mark.process.is_none());
        let ends = starts().skip(1).map(|next| next.time_ns).chain([self.run.duration_ns]);
        starts().zip(ends).map(|(mark, end_ns)| (mark.name.as_str(), mark.time_ns..end_ns))
    }

    pub fn samples_of(&self, event: u32) -> impl Iterator<Item = &Sample> {
        self.samples.iter().filter(move |sample| sample.event == event)
    }

    /// A stack's frames, outermost first, each with whether it was inlined into the one before.
    pub fn frames(&self, stack: u32) -> impl DoubleEndedIterator<Item = (Frame, bool)> {
        self.stacks[stack as usize].locations.iter().flat_map(|&location| {
            self.locations[location as usize].frames.iter().enumerate().map(|(depth, &frame)| (frame, depth > 0))
        })
    }
}

/// Such a field is left out of the file.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl From<(u32, u32)> for Frame {
    fn from((function, line): (u32, u32)) -> Self {
        Self { function, line }
    }
}

impl From<Frame> for (u32, u32) {
    fn from(frame: Frame) -> Self {
        (frame.function, frame.line)
    }
}
