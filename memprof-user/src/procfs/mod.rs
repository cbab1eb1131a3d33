//! Reads `/proc` and `/sys`, under a root that tests can replace. Names and paths in them are chosen
//! by the targets, and need not be text.

mod cgroups;
mod containers;
mod cpus;
mod kernel;
mod memory;
mod processes;
mod secrets;
mod snapshot;

use std::path::{Path, PathBuf};

pub use containers::Container;
pub use cpus::Pmu;
pub use kernel::Release;
pub use processes::{Identity, MapsLine, ProcessRow, ThreadTimes};
pub use secrets::without_secrets;

#[derive(Clone, Debug)]
pub struct System {
    root: PathBuf,
}

impl Default for System {
    fn default() -> Self {
        Self::under("/")
    }
}

impl System {
    pub fn under(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.root.join(relative)
    }

    fn text(&self, relative: impl AsRef<Path>) -> Option<String> {
        let bytes = std::fs::read(self.path(relative)).ok()?;
        Some(String::from_utf8_lossy(&bytes).trim_end().to_owned())
    }
}

/// The number after `key` in lines of the form `key value`.
fn keyed_number(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_ascii_whitespace();
        (words.next()? == key).then(|| words.next()?.parse().ok())?
    })
}

/// The entries of a directory that are named by a number.
fn numbered_entries(directory: &Path) -> Vec<u32> {
    let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}
