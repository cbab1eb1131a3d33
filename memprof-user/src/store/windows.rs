//! An agent's directory: a recording for each window, named so that a reader need open only those that it wants.
//!
//! ```text
//! 0000000042_20270102T031000.000Z_60000ms.memprof   a window: its number, its start and its length
//! 0000000042_system.memprof                         the machine, as the agent found it before that window
//! ```

use std::path::{Path, PathBuf};
use std::sync::mpsc;

use anyhow::{Context, Result, anyhow, ensure};
use jiff::Timestamp;
use jiff::fmt::strtime;

use crate::model::{Merger, Process, Recording, Run};

/// The agent holds a lock on it, and it marks the directory as an agent's.
pub const LOCK: &str = "agent.lock";
const TIME: &str = "%Y%m%dT%H%M%S%.3f";
const MS: u64 = 1_000_000;
const MAX_READERS: usize = 8;
const MAX_SYSTEMS: usize = 8;
/// One window says all that is held. The others stand in for it if it is damaged.
const LAST_WINDOWS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub number: u64,
    /// Its start on the wall clock and its length, in milliseconds. `None` for a description of the machine.
    pub window: Option<(u64, u64)>,
}

impl Entry {
    pub fn of_window(number: u64, run: &Run) -> Self {
        Self { number, window: Some((run.start_unix_ns / MS, run.duration_ns.div_ceil(MS))) }
    }

    pub fn name(&self) -> String {
        let Some((start_ms, length_ms)) = self.window else { return format!("{:010}_system.memprof", self.number) };
        let start = Timestamp::from_millisecond(start_ms as i64).unwrap_or_default();
        format!("{:010}_{}Z_{length_ms}ms.memprof", self.number, start.strftime(TIME))
    }

    /// Only for exactly the names that the agent gives, since it deletes these files.
    fn parse(name: &str) -> Option<Self> {
        let (number, rest) = name.strip_suffix(".memprof")?.split_once('_')?;
        let window = || {
            let (start, length) = rest.strip_suffix("ms")?.split_once("Z_")?;
            let start =
                jiff::tz::Offset::UTC.to_timestamp(strtime::parse(TIME, start).ok()?.to_datetime().ok()?).ok()?;
            Some((u64::try_from(start.as_millisecond()).ok()?, length.parse().ok()?))
        };
        let entry = Self { number: number.parse().ok().filter(|&number| number < 1 << 60)?, window: window() };
        (entry.name() == name).then_some(entry)
    }

    /// A window's start and end on the wall clock.
    pub fn span_ns(&self) -> Option<[u64; 2]> {
        self.window
            .map(|(start_ms, length_ms)| [start_ms, start_ms.saturating_add(length_ms)].map(|ms| ms.saturating_mul(MS)))
    }
}

/// From the first start to the last end.
pub fn hull(spans: impl Iterator<Item = [u64; 2]>) -> Option<[u64; 2]> {
    spans.reduce(|a, b| [a[0].min(b[0]), a[1].max(b[1])])
}

/// Oldest first.
pub fn list(directory: &Path) -> std::io::Result<Vec<Entry>> {
    let files =
        std::fs::read_dir(directory)?.flatten().filter(|file| file.file_type().is_ok_and(|kind| kind.is_file()));
    let mut entries: Vec<_> = files.filter_map(|file| Entry::parse(file.file_name().to_str()?)).collect();
    entries.sort_unstable();
    Ok(entries)
}

/// Which windows to read, and how.
pub struct Reading<'a> {
    /// Since and until, on the wall clock.
    pub stretch_ns: [u64; 2],
    /// A longer run of windows has its times rounded to about this many steps, and one snapshot for each.
    pub steps: usize,
    /// It gets each window before any of that.
    pub narrow: &'a (dyn Fn(&mut Recording) + Sync),
    /// Earlier windows are of no use, since only what is held from this time on is wanted.
    pub held_since_ns: u64,
    /// Whether brief processes stay apart, even past `steps`.
    pub needs_pids: bool,
}

pub struct Windows {
    directory: PathBuf,
    entries: Vec<Entry>,
}

impl Windows {
    /// `None` unless it is an agent's directory.
    pub fn open(directory: &Path) -> Result<Option<Self>> {
        if !directory.is_dir() {
            return Ok(None);
        }
        let entries = list(directory).map_err(|error| {
            anyhow!("cannot read {}: {error}. An agent's directory is open to its group", directory.display())
        })?;
        let is_agents = !entries.is_empty() || directory.join(LOCK).exists();
        let windows = Self { directory: directory.to_owned(), entries };
        ensure!(
            !is_agents || windows.span_ns().is_some(),
            "{} has no windows yet. Wait for the agent to close its first",
            directory.display()
        );
        Ok(is_agents.then_some(windows))
    }

    /// On the wall clock.
    pub fn span_ns(&self) -> Option<[u64; 2]> {
        hull(self.entries.iter().filter_map(Entry::span_ns))
    }

    /// Merges the windows that overlap a stretch of the wall clock, if any do. Those that are damaged go to `damaged`.
    pub fn read(&self, reading: &Reading<'_>, mut damaged: impl FnMut(&str)) -> Result<Option<Recording>> {
        let &Reading { stretch_ns: [since_ns, until_ns], steps, narrow, held_since_ns, needs_pids } = reading;
        // The names are rounded to milliseconds.
        let overlaps = |entry: &&Entry| {
            entry.span_ns().is_some_and(|[start, end]| start + MS < until_ns && end > since_ns.saturating_add(MS))
        };
        let mut wanted: Vec<_> = self.entries.iter().filter(overlaps).collect();
        let is_past = |entry: &&&Entry| entry.span_ns().is_some_and(|[_, end]| end < held_since_ns);
        wanted.drain(..wanted.iter().take_while(is_past).count().saturating_sub(LAST_WINDOWS));
        let Some((first, last)) = wanted.first().zip(wanted.last()) else { return Ok(None) };
        let lengths = wanted.iter().filter_map(|entry| entry.span_ns()).map(|[start, end]| end - start);
        let grain_ns = if wanted.len() > steps { lengths.fold(0, u64::saturating_add) / steps as u64 } else { 0 };
        let (mut merger, mut problems, mut is_any) = (Merger::default(), Vec::new(), false);
        // The first is not the earliest if the clock was set back.
        wanted
            .iter()
            .filter_map(|entry| entry.span_ns())
            .min()
            .filter(|&span| Some(span) < first.span_ns())
            .inspect(|[start_ns, _]| merger.start_at(*start_ns));
        let narrow = &|window: &mut Recording| {
            narrow(window);
            if grain_ns != 0 && !needs_pids {
                pool_brief_processes(window);
            }
        };
        self.read_each(&wanted, narrow, |index, window| {
            match window {
                // The two at the ends may be cut, and so keep their times.
                Ok(Some(window)) => {
                    is_any = true;
                    return merger.push(window, if index == 0 || index + 1 == wanted.len() { 0 } else { grain_ns });
                }
                Ok(None) => {}
                Err(error) => problems.push(format!("skipped a window: {error:#}")),
            }
            Ok(())
        })
        .map_err(|why| anyhow!("the windows cannot be merged: {why}"))?;
        ensure!(is_any || problems.is_empty(), "{}", problems[0].trim_start_matches("skipped a window: "));
        problems.iter().for_each(|problem| damaged(problem));
        let mut all = merger.finish().map_err(anyhow::Error::msg).context("the windows cannot be merged")?;
        all.notes.extend(problems);

        let systems: Vec<_> =
            self.entries.iter().filter(|entry| entry.window.is_none() && entry.number <= last.number).collect();
        let earliest = systems.iter().rposition(|entry| entry.number <= first.number).unwrap_or(0);
        for system in
            systems[earliest..].iter().rev().take(MAX_SYSTEMS).filter_map(|entry| self.read_one(entry).ok()?)
        {
            let time_ns = system.run.start_unix_ns.saturating_sub(all.run.start_unix_ns);
            all.snapshots.splice(
                ..0,
                system.snapshots.into_iter().map(|snapshot| crate::model::Snapshot { time_ns, ..snapshot }),
            );
        }
        Ok(is_any.then_some(all))
    }

    /// `None` if the agent has deleted it meanwhile.
    fn read_one(&self, entry: &Entry) -> Result<Option<Recording>> {
        let path = self.directory.join(entry.name());
        super::read(&path)
            .map(Some)
            .or_else(|error| if path.try_exists().is_ok_and(|exists| !exists) { Ok(None) } else { Err(error) })
    }

    /// In order, with a few being decoded ahead.
    fn read_each(
        &self,
        entries: &[&Entry],
        narrow: &(dyn Fn(&mut Recording) + Sync),
        mut take: impl FnMut(usize, Result<Option<Recording>>) -> Result<(), String>,
    ) -> Result<(), String> {
        let readers = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_READERS);
        let read = &|entry| {
            let mut window = self.read_one(entry);
            window.iter_mut().flatten().for_each(narrow);
            window
        };
        std::thread::scope(|scope| {
            let start = |reader: usize| {
                let (sender, receiver) = mpsc::sync_channel(4);
                scope.spawn(move || {
                    entries.iter().skip(reader).step_by(readers).all(|entry| sender.send(read(entry)).is_ok())
                });
                receiver
            };
            let queues: Vec<_> = (0..readers).map(start).collect();
            (0..entries.len())
                .try_for_each(|index| take(index, queues[index % readers].recv().map_err(|error| error.to_string())?))
        })
    }
}

/// A day has hundreds of thousands of processes that came and went within one window. They go by their names.
fn pool_brief_processes(window: &mut Recording) {
    let is_brief = |process: &Process| process.timeline.is_empty() && process.start_ns > window.run.start_monotonic_ns;
    let processes: Vec<_> = window.processes.iter().map(is_brief).collect();
    let tasks: Vec<_> =
        window.tasks.iter().map(|task| task.process.is_some_and(|process| processes[process as usize])).collect();
    for (process, _) in window.processes.iter_mut().zip(&processes).filter(|&(_, &is_brief)| is_brief) {
        (process.pid, process.start_ns) = (0, 0);
    }
    window.tasks.iter_mut().zip(&tasks).filter(|&(_, &is_brief)| is_brief).for_each(|(task, _)| task.tid = 0);
    // They hold nothing at either end of the window.
    window.history.retain(|held| !tasks[held.task as usize]);
}

#[cfg(test)]
mod tests {
    use super::Entry;

    #[test]
    fn only_the_agents_own_names_are_entries() {
        let (name, entry) = (
            "0000000042_20270102T031000.250Z_60000ms.memprof",
            Entry { number: 42, window: Some((1_798_859_400_250, 60_000)) },
        );
        assert_eq!((entry.name().as_str(), Entry::parse(name)), (name, Some(entry)));
        for other in [&name[1..], &name.replace("ms.", "ms (copy)."), "0000000042_notes.memprof", "recording.memprof"] {
            assert_eq!(Entry::parse(other), None, "{other}");
        }
    }
}
