//! The thread that gives each window its snapshot, writes it, and weighs it against the budget.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::thread::JoinHandle;
use std::time::Instant;

use anyhow::Result;

use super::budget::{Budget, MemoryBudget};
use super::keeper::Keeper;
use super::status::{Happening, Shared};
use super::top::Top;
use crate::model::{Recording, Root, Run, Snapshot};
use crate::procfs::System;
use crate::store::{self, windows::Entry};
use crate::sys::{bpf, clock};

/// Windows and snapshots that may wait for a disk that does not answer.
const MAX_WAITING: usize = 8;
const MAX_NOTES: usize = 1000;

enum Job {
    Snapshot,
    Window(Box<Recording>),
    LastWindow(Box<Recording>),
}

pub struct Writer {
    jobs: SyncSender<Job>,
    thread: JoinHandle<()>,
    shared: Arc<Shared>,
}

impl Writer {
    pub fn start(keeper: Keeper, budget: Budget, memory: MemoryBudget, shared: &Arc<Shared>) -> Result<Self> {
        let ((jobs, queue), (system, top, snapshots, notes)) = (mpsc::sync_channel(MAX_WAITING), Default::default());
        let mut desk = Desk {
            keeper,
            budget,
            memory,
            shared: Arc::clone(shared),
            system,
            top,
            snapshots,
            notes,
            description: None,
            steady: 0,
        };
        let work = move || {
            desk.describe();
            for job in queue {
                match job {
                    Job::Snapshot => desk.take_snapshot(),
                    Job::Window(window) => desk.write(*window, true),
                    Job::LastWindow(window) => desk.write(*window, false),
                }
            }
        };
        Ok(Self {
            jobs,
            thread: std::thread::Builder::new().name("writer".into()).spawn(work)?,
            shared: Arc::clone(shared),
        })
    }

    /// For the window that is written next.
    pub fn take_snapshot(&self) {
        let _ = self.jobs.try_send(Job::Snapshot);
    }

    pub fn write(&self, window: Recording) {
        if self.jobs.try_send(Job::Window(window.into())).is_err() {
            dropped(&self.shared, "the disk has not answered for several windows".to_owned());
        }
    }

    pub fn finish(self, window: Recording) {
        let _ = self.jobs.send(Job::LastWindow(window.into()));
        drop(self.jobs);
        let _ = self.thread.join();
    }
}

fn dropped(shared: &Shared, reason: String) {
    shared.status().dropped_windows += 1;
    (shared.log)(Happening::WindowDropped { reason });
}

struct Desk {
    keeper: Keeper,
    budget: Budget,
    memory: MemoryBudget,
    shared: Arc<Shared>,
    system: System,
    top: Top,
    /// With times on the monotonic clock.
    snapshots: Vec<Snapshot>,
    /// Those that have been logged.
    notes: HashSet<String>,
    /// The windows since the rate last changed.
    steady: u32,
    /// Until it has been written.
    description: Option<Recording>,
}

impl Desk {
    fn describe(&mut self) {
        let files =
            self.system.description().into_iter().map(|(name, text)| (format!("system/{name}"), text)).collect();
        let run = Run { start_unix_ns: clock::unix_ns(), ..Run::default() };
        self.description =
            Some(Recording { run, snapshots: vec![Snapshot { time_ns: 0, files }], ..Recording::default() });
        self.take_snapshot();
    }

    fn take_snapshot(&mut self) {
        let (time_ns, mut files, (table, own_bytes)) =
            (clock::monotonic_ns(), self.system.state(), self.top.look(&self.system));
        files.insert("processes".to_owned(), table);
        self.snapshots.push(Snapshot { time_ns, files });
        // The rings are among the tables already.
        let mapped: usize = bpf::mapped_rings().iter().flatten().map(|&(_, length)| length).sum();
        let memory_bytes = own_bytes.saturating_sub(mapped as u64) + self.memory.table_bytes;
        let (is_short, mut status) = (self.memory.is_short(memory_bytes), self.shared.status());
        status.memory_bytes = memory_bytes;
        if !std::mem::replace(&mut status.is_short_of_memory, is_short) && is_short {
            drop(status);
            (self.shared.log)(Happening::Shedding { memory_bytes });
        }
    }

    fn write(&mut self, mut window: Recording, adapts: bool) {
        let since_start = |snapshot: Snapshot| Snapshot {
            time_ns: snapshot.time_ns.saturating_sub(window.run.start_monotonic_ns).min(window.run.duration_ns),
            ..snapshot
        };
        window.snapshots = self.snapshots.drain(..).map(since_start).collect();
        if self.notes.len() > MAX_NOTES {
            self.notes.clear();
        }
        for note in window.notes.iter().filter(|&note| self.notes.insert(note.clone())) {
            (self.shared.log)(Happening::Note { note: note.clone() });
        }
        let entry = Entry::of_window(self.shared.status().next_number, &window.run);
        let cpu_ns = window.run.cost.map_or(0, |cost| cost.cpu_ns);
        let is_lost = |stack: u32| window.stacks[stack as usize].root == Root::Lost;
        let lost_samples =
            window.samples.iter().filter(|sample| is_lost(sample.stack)).map(|sample| sample.count).sum();
        let is_first = self.shared.status().cpu_ns == 0;
        let written = self.store(entry, &window);
        let memory_bytes = self.count(&window, cpu_ns, written.is_ok());
        match written {
            Ok(bytes) => {
                self.shared.notify();
                (self.shared.log)(Happening::Window {
                    file: entry.name(),
                    bytes,
                    cpu_seconds: cpu_ns as f64 / 1e9,
                    memory_bytes,
                    lost_samples,
                });
                if adapts {
                    // The first has paid for the start.
                    self.adapt(&window.run, bytes, if is_first { 0 } else { cpu_ns });
                }
            }
            Err(error) => dropped(&self.shared, format!("{error:#}")),
        }
    }

    fn store(&mut self, entry: Entry, window: &Recording) -> Result<u64> {
        if let Some(description) = &self.description {
            self.keeper.write(Entry { window: None, ..entry }, &store::encode(description)?)?;
            self.description = None;
        }
        let bytes = store::encode(window)?;
        self.keeper.write(entry, &bytes).map(|()| bytes.len() as u64)
    }

    /// Returns the agent's memory.
    fn count(&self, window: &Recording, cpu_ns: u64, is_written: bool) -> u64 {
        let is_taken = |event: u32| window.events[event as usize].level().is_none();
        let samples: u64 =
            window.samples.iter().filter(|sample| is_taken(sample.event)).map(|sample| sample.count).sum();
        let mut status = self.shared.status();
        (status.cpu_ns, status.samples) = (status.cpu_ns + cpu_ns, status.samples + samples);
        window.losses.iter().for_each(|loss| *status.losses.entry(loss.reason.clone()).or_default() += loss.count);
        if is_written {
            (status.written_windows, status.last_written) = (status.written_windows + 1, Some(Instant::now()));
        }
        status.memory_bytes
    }

    fn adapt(&mut self, run: &Run, bytes: u64, cpu_ns: u64) {
        let (halvings, reason) = self.budget.halvings(run, bytes, cpu_ns, self.steady);
        self.steady += 1;
        // A window from before the last change says nothing of the present rate.
        let mut status = self.shared.status();
        if run.halvings == status.halvings && halvings != std::mem::replace(&mut status.halvings, halvings) {
            drop(status);
            self.steady = 0;
            (self.shared.log)(Happening::RateChanged { hz: Run { halvings, ..run.clone() }.rate_hz(), reason });
        }
    }
}
