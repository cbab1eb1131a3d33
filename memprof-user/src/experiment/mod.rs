//! Small workloads that use memory in one known way, to see what the allocator and the kernel make of it.

mod workload;

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
pub use workload::perform;

use crate::capture::{self, Options, Target};

/// The hidden verb that performs one.
pub const VERB: &str = "perform-experiment";
pub const SIZES: [(&str, u64); 4] = [("byte", 1), ("word", 8), ("page", 4 << 10), ("huge", 1 << 20)];
/// The heap library can follow this many blocks at once, with room to spare.
const MAX_BLOCKS: u64 = 50_000;
const MAX_BYTES: u64 = 16 << 30;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
pub enum Place {
    Heap,
    Stack,
    Mmap,
}

/// Takes `count` blocks one after another, holds them for a moment, and gives them back, last first.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Experiment {
    pub place: Place,
    pub block_bytes: u64,
    pub count: u64,
    /// Whether each block is written to.
    pub fills: bool,
    /// glibc's `M_TRIM_THRESHOLD`: how much free memory at the top of the heap it keeps.
    pub trim_threshold: Option<u64>,
    /// After each block. Without one, taking all the blocks lasts about half a second.
    pub delay: Option<Duration>,
}

pub const HEAP_FILL_HUGE: Experiment =
    Experiment { place: Place::Heap, block_bytes: 1 << 20, count: 100, fills: true, trim_threshold: None, delay: None };
const HEAP_FILL_PAGE: Experiment = Experiment { block_bytes: 4 << 10, count: 5000, ..HEAP_FILL_HUGE };

/// Each one's name, and what it shows.
pub const BUILT_IN: [(&str, &str, Experiment); 8] = [
    ("heap_fill_huge", "touched blocks take pages", HEAP_FILL_HUGE),
    ("heap_nofill_huge", "untouched blocks take next to none", Experiment { fills: false, ..HEAP_FILL_HUGE }),
    (
        "heap_fill_word",
        "each small block costs several times its size",
        Experiment { block_bytes: 8, count: 40_000, ..HEAP_FILL_HUGE },
    ),
    ("heap_fill_page", "freed blocks go back to the kernel", HEAP_FILL_PAGE),
    (
        "heap_notrim_page",
        "past a high trim threshold they do not",
        Experiment { trim_threshold: Some(1 << 30), ..HEAP_FILL_PAGE },
    ),
    (
        "stack_fill_huge",
        "a stack keeps its pages when it shrinks",
        Experiment { place: Place::Stack, count: 4, ..HEAP_FILL_HUGE },
    ),
    ("mmap_fill_huge", "mapped memory takes pages, and no heap", Experiment { place: Place::Mmap, ..HEAP_FILL_HUGE }),
    (
        "mmap_nofill_huge",
        "until it is touched it takes neither",
        Experiment { place: Place::Mmap, fills: false, ..HEAP_FILL_HUGE },
    ),
];

impl Experiment {
    pub fn check(&self) -> Result<()> {
        let bytes = self.block_bytes.saturating_mul(self.count);
        ensure!(
            (1..=MAX_BLOCKS).contains(&self.count),
            "an experiment takes from 1 to {MAX_BLOCKS} blocks. Change --count"
        );
        ensure!(
            (1..=MAX_BYTES).contains(&bytes),
            "an experiment takes from 1 byte to 16 GiB. Change --count or --block-size"
        );
        let stack_bytes = rustix::process::getrlimit(rustix::process::Resource::Stack).current.unwrap_or(MAX_BYTES);
        ensure!(
            self.place != Place::Stack || bytes <= stack_bytes / 8 * 7,
            "the stack has no room for {bytes} bytes. Take less, or raise `ulimit -s`"
        );
        Ok(())
    }

    /// Records it with every block and every page.
    pub fn options(&self) -> Result<Options> {
        let arguments: Vec<OsString> = vec![VERB.into(), serde_json::to_string(self)?.into()];
        let target = Target::Command(std::env::current_exe()?.into(), arguments);
        Ok(Options {
            page_interval: Some(rustix::param::page_size() as u64),
            heap_interval: Some(1),
            ..Options::new(target, capture::select(&["cpu,pages,heap".to_owned()])?, 499)
        })
    }
}
