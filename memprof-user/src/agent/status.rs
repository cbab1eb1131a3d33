//! What the agent's threads share, and what they tell the log.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::store::windows::Entry;

#[derive(Debug, serde::Serialize)]
#[serde(tag = "event", rename_all = "kebab-case")]
pub enum Happening {
    Started {
        directory: String,
        target: String,
    },
    Window {
        file: String,
        bytes: u64,
        cpu_seconds: f64,
        memory_bytes: u64,
        lost_samples: u64,
    },
    /// Something that a recording would say at its end.
    Note {
        note: String,
    },
    RateChanged {
        hz: f64,
        reason: &'static str,
    },
    Shedding {
        memory_bytes: u64,
    },
    WindowDropped {
        reason: String,
    },
    PushFailed {
        to: &'static str,
        reason: String,
        retry_seconds: f64,
    },
    PushRefused {
        to: &'static str,
        reason: String,
    },
    PushSkipped {
        to: &'static str,
        windows: u64,
    },
    Stopped,
}

impl Happening {
    pub fn is_warning(&self) -> bool {
        !matches!(self, Self::Started { .. } | Self::Window { .. } | Self::Stopped)
    }
}

/// One of the agent's files.
pub struct Kept {
    pub entry: Entry,
    pub disk_bytes: u64,
    /// On the clock that counts from boot, which nobody sets.
    pub closed_ns: i128,
}

#[derive(Clone, Copy, Default)]
pub struct Pushed {
    /// The number of the window that is next.
    pub next: u64,
    pub windows: u64,
    pub requests: u64,
    pub bytes: u64,
    pub failures: u64,
    pub refused: u64,
    pub skipped_windows: u64,
}

#[derive(Default)]
pub struct Status {
    /// Oldest first.
    pub kept: VecDeque<Kept>,
    pub next_number: u64,
    pub written_windows: u64,
    pub dropped_windows: u64,
    pub last_written: Option<Instant>,
    /// What the next window is to have.
    pub halvings: u32,
    pub cpu_ns: u64,
    pub memory_bytes: u64,
    pub is_short_of_memory: bool,
    pub samples: u64,
    /// By reason.
    pub losses: BTreeMap<String, u64>,
    /// By protocol.
    pub pushed: BTreeMap<&'static str, Pushed>,
}

pub struct Shared {
    status: Mutex<Status>,
    changed: Condvar,
    pub log: fn(Happening),
}

impl Shared {
    pub fn new(log: fn(Happening)) -> Self {
        Self { status: Mutex::default(), changed: Condvar::new(), log }
    }

    /// Nobody holds it while waiting for anything.
    pub fn status(&self) -> MutexGuard<'_, Status> {
        self.status.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// To be called when a window has been written or pushed.
    pub fn notify(&self) {
        self.changed.notify_all();
    }

    /// The first window of this number or above, once there is one.
    pub fn wait_for_window(&self, number: u64) -> Option<Entry> {
        let find = |status: &Status| {
            let first = status.kept.partition_point(|kept| kept.entry.number < number);
            status.kept.range(first..).map(|kept| kept.entry).find(|entry| entry.window.is_some())
        };
        find(&*self.changed.wait_while(self.status(), |status| find(status).is_none()).ok()?)
    }

    pub fn wait_for_pushes(&self, patience: Duration) {
        let is_behind = |status: &mut Status| status.pushed.values().any(|pushed| pushed.next < status.next_number);
        drop(self.changed.wait_timeout_while(self.status(), patience, is_behind));
    }
}
