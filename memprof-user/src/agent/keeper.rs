//! Keeps the agent's directory: writes its files, and deletes the oldest of them and no others.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use super::status::{Kept, Shared};
use crate::model::Unit;
use crate::render::text::amount;
use crate::store::windows::{self, Entry, LOCK};
use crate::sys::clock;
use crate::sys::output::{Directory, FOR_GROUP};

/// So many old files may go to keep the floor of free disk. If that is not enough, the disk is somebody else's
/// incident, and the windows before it are worth more than the next.
const MAX_SACRIFICED: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct Retention {
    pub age: Duration,
    pub disk_bytes: u64,
    /// Without one, a twentieth of the disk, and at most 1 GiB.
    pub min_free_bytes: Option<u64>,
}

pub struct Keeper {
    pub directory: Arc<Directory>,
    retention: Retention,
    shared: Arc<Shared>,
    _lock: File,
}

impl Keeper {
    pub fn open(path: &Path, retention: Retention, shared: &Arc<Shared>) -> Result<Self> {
        let directory = Directory::create_for_state(path)?;
        let lock = directory.open_state(LOCK)?;
        lock.try_lock()
            .map_err(|_| anyhow!("another agent is writing to {}. Stop it, or choose another --dir", path.display()))?;
        directory.remove_temporary_files();
        let entries =
            windows::list(&directory.entry(".")).with_context(|| format!("cannot read {}", path.display()))?;
        let (now_ns, boot_ns) = (clock::unix_ns(), i128::from(clock::boot_ns()));
        let kept = |&entry: &Entry| {
            let age_ns = entry.span_ns().map_or(0, |[_, end_ns]| now_ns.saturating_sub(end_ns));
            Kept { entry, disk_bytes: disk_bytes(&directory, entry), closed_ns: boot_ns - i128::from(age_ns) }
        };
        let (kept, next_number) = (
            entries.iter().map(kept).collect(),
            entries.last().map_or(0, |last| last.number + u64::from(last.window.is_some())),
        );
        let mut status = shared.status();
        (status.kept, status.next_number) = (kept, next_number);
        Ok(Self { directory: directory.into(), retention, shared: Arc::clone(shared), _lock: lock })
    }

    /// Once this returns, the file outlasts a crash.
    pub fn write(&self, entry: Entry, bytes: &[u8]) -> Result<()> {
        let now_ns = i128::from(clock::boot_ns());
        let total: u64 = self.shared.status().kept.iter().map(|kept| kept.disk_bytes).sum();
        let excess = (total + (bytes.len() as u64).next_multiple_of(4096)).saturating_sub(self.retention.disk_bytes);
        self.delete_oldest(excess, now_ns - self.retention.age.as_nanos() as i128);
        self.keep_floor(bytes.len() as u64)?;
        self.directory.write(entry.name(), FOR_GROUP, bytes)?;
        let kept = Kept { entry, disk_bytes: disk_bytes(&self.directory, entry), closed_ns: now_ns };
        let mut status = self.shared.status();
        // An agent that wrote no window leaves a description of the same number.
        status.kept.pop_back_if(|last| last.entry == entry);
        status.kept.push_back(kept);
        status.next_number = entry.number + u64::from(entry.window.is_some());
        Ok(())
    }

    fn keep_floor(&self, bytes: u64) -> Result<()> {
        let disk = rustix::fs::statvfs(self.directory.entry("."))?;
        let floor = self.retention.min_free_bytes.unwrap_or((disk.f_blocks * disk.f_frsize / 20).min(1 << 30));
        let (free, windows) = (disk.f_bavail * disk.f_frsize, |kept: &&Kept| kept.entry.window.is_some());
        let lacking = floor.saturating_add(bytes).saturating_sub(free);
        let spare: u64 =
            self.shared.status().kept.iter().filter(windows).take(MAX_SACRIFICED).map(|kept| kept.disk_bytes).sum();
        let [free, floor] = [free, floor].map(|bytes| amount(bytes, Unit::Bytes));
        ensure!(lacking <= spare, "only {free} of the disk is free, and --min-free is {floor}. Make room");
        self.delete_oldest(lacking, i128::MIN);
        Ok(())
    }

    /// Deletes windows until so many bytes are freed, and all that were closed before a moment.
    fn delete_oldest(&self, mut bytes: u64, before_ns: i128) {
        loop {
            let mut status = self.shared.status();
            // A description of the machine stays for as long as the window after it is of the same run.
            let is_window = |index: usize| status.kept.get(index).is_none_or(|kept| kept.entry.window.is_some());
            let index = usize::from(!is_window(0) && is_window(1));
            let is_due = |kept: &Kept| kept.entry.window.is_none() || bytes > 0 || kept.closed_ns < before_ns;
            let Some(kept) = status.kept.get(index).is_some_and(is_due).then(|| status.kept.remove(index)).flatten()
            else {
                return;
            };
            drop(status);
            let _ = std::fs::remove_file(self.directory.entry(kept.entry.name()));
            bytes = bytes.saturating_sub(kept.disk_bytes);
        }
    }
}

fn disk_bytes(directory: &Directory, entry: Entry) -> u64 {
    directory.entry(entry.name()).symlink_metadata().map_or(0, |file| (file.blocks() * 512).max(file.len()))
}
