//! What a capture is asked to do.

use std::time::Duration;

use super::{EventSpec, Target};
use crate::symbols::worker::Recipe;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Unwind {
    /// Copy the live stack and unwind it from .eh_frame
    Auto,
    /// Follow frame pointers in the kernel, and count repeats there
    Fp,
}

/// Which frames are kept. Totals are the same either way.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Frames {
    Both,
    Kernel,
    User,
}

#[derive(Clone, Debug)]
pub struct Options {
    pub target: Target,
    pub events: Vec<EventSpec>,
    pub frequency_hz: u64,
    /// Without one, the default interval widens under load.
    pub page_interval: Option<u64>,
    /// For a launched command. Without one, the library's own default holds.
    pub heap_interval: Option<u64>,
    pub unwind: Unwind,
    pub frames: Frames,
    /// Whether JVMs are asked for their code maps.
    pub attaches: bool,
    pub duration: Option<Duration>,
    /// Whether it is always on: sparing, and in windows that carry what is held from one to the next.
    pub is_continuous: bool,
    /// In place of the name that the machine has here.
    pub host: Option<String>,
    pub worker: Recipe,
}

impl Options {
    pub fn new(target: Target, events: Vec<EventSpec>, frequency_hz: u64) -> Self {
        let (page_interval, heap_interval, attaches, duration, is_continuous, host, worker) = Default::default();
        let (unwind, frames) = (Unwind::Auto, Frames::Both);
        Self {
            target,
            events,
            frequency_hz,
            page_interval,
            heap_interval,
            unwind,
            frames,
            attaches,
            duration,
            is_continuous,
            host,
            worker,
        }
    }

    pub(super) fn has(&self, slot: u32) -> bool {
        self.events.iter().any(|spec| spec.slot == slot)
    }
}
