//! Saves a recording as it goes, in windows beside its file, so that a recorder that is killed loses only its last seconds.

use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::mpsc::{self, SyncSender};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep_until};

use crate::capture::{Capture, NAMES_POLL, Signals, Window, Woken};
use crate::model::Recording;
use crate::store::{self, windows::Entry};
use crate::sys::clock;
use crate::sys::output::{Directory, PRIVATE, is_descriptor};

const PERIOD: Duration = Duration::from_secs(5);

pub struct Partial {
    path: PathBuf,
    due: Instant,
    /// It waits for its names.
    closed: Option<Window>,
    writer: Option<(SyncSender<Recording>, JoinHandle<Option<Directory>>)>,
}

impl Partial {
    /// `None` if the recording goes to a pipe or a device. The name is new each time, so no earlier one is lost.
    pub fn beside(file: &Path, capture: &mut Capture) -> Option<Self> {
        (!is_descriptor(file) && file.metadata().ok().is_none_or(|file| file.is_file())).then_some(())?;
        capture.keep_checkpoints();
        let path = file.with_added_extension(format!("partial-{}", clock::unix_ns() / 1_000_000));
        Some(Self { path, due: Instant::now() + PERIOD, closed: None, writer: None })
    }

    /// As the capture's own, with a checkpoint whenever one is due.
    pub async fn sample_until<T>(
        this: &mut Option<Self>,
        capture: &mut Capture,
        signals: &mut Signals,
        wake: impl Future<Output = T>,
    ) -> Result<Woken<T>> {
        let Some(this) = this else { return capture.sample_until(signals, wake).await };
        let mut wake = pin!(wake);
        loop {
            let next = if this.closed.is_some() { Instant::now() + NAMES_POLL } else { this.due };
            let either = async {
                tokio::select! {
                    value = &mut wake => Some(value),
                    () = sleep_until(next) => None,
                }
            };
            match capture.sample_until(signals, either).await? {
                Woken::Ended(ending) => return Ok(Woken::Ended(ending)),
                Woken::By(Some(value)) => return Ok(Woken::By(value)),
                Woken::By(None) => this.step(capture),
            }
        }
    }

    fn step(&mut self, capture: &mut Capture) {
        let now = Instant::now();
        if let Some(window) = self.closed.take_if(|_| capture.has_names() || now >= self.due) {
            self.write(capture.conclude_checkpoint(window));
        }
        if now >= self.due {
            self.due = now + PERIOD;
            // The whole recording may be written as soon as the next would be.
            self.closed = (!capture.ends_by(self.due)).then(|| capture.checkpoint());
        }
    }

    fn write(&mut self, window: Recording) {
        if self.writer.is_none() {
            let ((windows, queue), path) = (mpsc::sync_channel::<Recording>(16), self.path.clone());
            let work = move || {
                let directory = Directory::create(&path).ok()?;
                for (number, window) in (0..).zip(queue) {
                    let name = Entry::of_window(number, &window.run).name();
                    let _ = store::encode(&window).and_then(|bytes| directory.write(name, PRIVATE, &bytes));
                }
                Some(directory)
            };
            self.writer = std::thread::Builder::new().spawn(work).ok().map(|thread| (windows, thread));
        }
        let _ = self.writer.as_ref().map(|(windows, _)| windows.try_send(window).is_ok());
    }

    /// Removes the windows if the whole recording has been saved, and otherwise says where they are.
    pub fn settle<T>(this: Option<Self>, saved: Result<T>) -> Result<T> {
        let Some((windows, thread)) = this.and_then(|this| this.writer) else { return saved };
        drop(windows);
        let Some(directory) = thread.join().ok().flatten() else { return saved };
        let entries = store::windows::list(&directory.entry(".")).unwrap_or_default();
        let saved = saved.map_err(|error| {
            if entries.is_empty() {
                error
            } else {
                anyhow::anyhow!("{error:#}. What was saved on the way is in {}", directory.path().display())
            }
        })?;
        for entry in entries {
            let _ = std::fs::remove_file(directory.entry(entry.name()));
        }
        Ok(saved)
    }
}
