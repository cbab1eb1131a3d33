//! The thread that sends the directory's windows to one server, in order.
//!
//! After each request it notes in the directory how far it has come, so that a restart repeats at most the one whose
//! answer it never saw.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::keeper::Keeper;
use super::status::{Happening, Pushed, Shared};
use crate::push::{Answer, Client, pause};
use crate::store::{self, windows::Entry};
use crate::sys::clock;
use crate::sys::output::Directory;

/// Two numbers of 20 digits, so that each write covers the last.
const CURSOR_BYTES: usize = 42;

struct Pusher {
    client: Client,
    directory: Arc<Directory>,
    shared: Arc<Shared>,
    cursor: File,
    /// The number of the window that is next, and how many of its requests are done.
    next: (u64, usize),
    longest_pause: Duration,
}

pub fn start(client: Client, keeper: &Keeper, window: Duration, shared: &Arc<Shared>) -> Result<()> {
    let (cursor, mut bytes) =
        (keeper.directory.open_state(&format!("pushed-to-{}", client.name()))?, [0; CURSOR_BYTES]);
    let saved = cursor.read_exact_at(&mut bytes, 0).ok().and_then(|()| {
        let (number, requests) = str::from_utf8(&bytes).ok()?.trim().split_once(' ')?;
        Some((number.parse().ok()?, requests.parse().ok()?))
    });
    let newest = (shared.status().next_number, 0);
    let (directory, shared, longest_pause) =
        (Arc::clone(&keeper.directory), Arc::clone(shared), window.min(Duration::from_secs(60)));
    let mut pusher = Pusher { client, directory, shared, cursor, next: newest, longest_pause };
    pusher.advance(saved.unwrap_or(newest).min(newest));
    let work = move || {
        while let Some(entry) = pusher.shared.wait_for_window(pusher.next.0) {
            pusher.push(entry);
        }
    };
    Ok(std::thread::Builder::new().name("pusher".into()).spawn(work).map(drop)?)
}

impl Pusher {
    fn count(&self, change: impl FnOnce(&mut Pushed)) {
        change(self.shared.status().pushed.entry(self.client.name()).or_default());
    }

    fn advance(&mut self, next: (u64, usize)) {
        self.next = next;
        let _ = self.cursor.write_all_at(format!("{:020} {:020}\n", next.0, next.1).as_bytes(), 0);
        self.count(|pushed| pushed.next = next.0);
    }

    fn push(&mut self, entry: Entry) {
        // Retention has deleted those in between.
        let deleted = entry.number - self.next.0;
        let is_sent = self.send(entry, if deleted == 0 { self.next.1 } else { 0 });
        let windows = deleted + u64::from(!is_sent);
        self.count(|pushed| {
            (pushed.windows, pushed.skipped_windows) =
                (pushed.windows + u64::from(is_sent), pushed.skipped_windows + windows)
        });
        if windows > 0 {
            (self.shared.log)(Happening::PushSkipped { to: self.client.name(), windows });
        }
        self.advance((entry.number + 1, 0));
        self.shared.notify();
    }

    /// Returns false if the window is, or grows, too old, or cannot be read.
    fn send(&mut self, entry: Entry, done: usize) -> bool {
        let (max_age, to) = (self.client.max_age(), self.client.name());
        let is_fresh = || {
            entry
                .span_ns()
                .is_some_and(|[start_ns, _]| Duration::from_nanos(clock::unix_ns().saturating_sub(start_ns)) < max_age)
        };
        let Some(window) = is_fresh().then(|| store::read(&self.directory.entry(entry.name())).ok()).flatten() else {
            return false;
        };
        for (index, request) in self.client.requests(&window).iter().enumerate().skip(done) {
            for attempt in 0.. {
                match self.client.send(request) {
                    Answer::Accepted => self.count(|pushed| {
                        (pushed.requests, pushed.bytes) = (pushed.requests + 1, pushed.bytes + request.len() as u64)
                    }),
                    Answer::Refused(reason) => {
                        self.count(|pushed| pushed.refused += 1);
                        (self.shared.log)(Happening::PushRefused { to, reason });
                    }
                    Answer::Failed { reason, wait, .. } => {
                        let pause = pause(attempt, self.longest_pause, wait);
                        self.count(|pushed| pushed.failures += 1);
                        (self.shared.log)(Happening::PushFailed { to, reason, retry_seconds: pause.as_secs_f64() });
                        std::thread::sleep(pause);
                        if is_fresh() {
                            continue;
                        }
                        return false;
                    }
                }
                break;
            }
            self.advance((entry.number, index + 1));
        }
        true
    }
}
