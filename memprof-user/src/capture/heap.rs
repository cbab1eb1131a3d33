//! Gets the heap library into a launched command, finds it in running processes, and reads its exact counts.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result};
use memprof_common::heap::{COUNTER_BYTES, COUNTERS, INTERVAL_VARIABLE, MAX_COUNTERS, PROBE};

use crate::bpf::Probes;
use crate::process::{Binary, Elf, News};
use crate::sys::errand::{self, Subject};
use crate::sys::memory;
use crate::sys::target_file::{TargetFile, Version, locate, own_path};

pub static LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libmemprof_heap.so"));

#[derive(Clone, Copy)]
struct Counters {
    address: u64,
    /// Bytes and blocks that were allocated before the recording.
    before: [u64; 2],
}

#[derive(Default)]
pub struct Heap {
    /// Holds the library for a launched command. Only its owner can change what is in it.
    directory: Option<tempfile::TempDir>,
    probed: HashSet<Version>,
    /// By binary, the address of its counters if it is the library.
    recognised: HashMap<u32, Option<u64>>,
    by_pid: HashMap<u32, Counters>,
    pub failure: Option<String>,
}

impl Heap {
    /// Writes the library out and probes it. Returns the variables that load it into a command.
    pub fn install(&mut self, interval: Option<u64>, probes: &mut Probes) -> Result<Vec<(OsString, OsString)>> {
        let mode = std::fs::Permissions::from_mode;
        let directory = tempfile::Builder::new()
            .prefix("memprof-")
            .tempdir()
            .context("cannot make a directory for the heap library. Set TMPDIR")?;
        let path = directory.path().join("libmemprof-heap.so");
        std::fs::write(&path, LIBRARY).context("cannot write the heap library. Set TMPDIR")?;
        std::fs::set_permissions(&path, mode(0o555))?;
        std::fs::set_permissions(&directory, mode(0o755))?;
        let is_runnable = !rustix::fs::statvfs(&path)?.f_flag.contains(rustix::fs::StatVfsMountFlags::NOEXEC);
        let is_one_word = !path.as_os_str().as_bytes().iter().any(|byte| b": ".contains(byte));
        anyhow::ensure!(
            is_runnable && is_one_word,
            "no library can be preloaded from {}. Set TMPDIR to another place",
            directory.path().display()
        );
        self.directory = Some(directory);
        let file = TargetFile::open(locate(&path)?)?;
        let (elf, exports) = Elf::read(file.file())
            .zip(crate::process::exports(file.file(), &[PROBE]))
            .context("the heap library is damaged")?;
        self.probe(&file, &elf, exports.first().context("the heap library is damaged")?.1, probes)?;

        let mut preload = path.into_os_string();
        preload.extend(std::env::var_os("LD_PRELOAD").into_iter().flat_map(|own| [":".into(), own]));
        let interval = interval.map(|bytes| {
            (std::ffi::OsStr::from_bytes(INTERVAL_VARIABLE.to_bytes()).to_owned(), bytes.to_string().into())
        });
        Ok([("LD_PRELOAD".into(), preload)].into_iter().chain(interval).collect())
    }

    fn probe(&mut self, file: &TargetFile, elf: &Elf, address: u64, probes: &mut Probes) -> Result<()> {
        if let Some(extent) = elf.extent_from(address).filter(|_| self.probed.insert(file.status.version)) {
            probes
                .attach_heap_probe(&own_path(file), extent.file_offset)
                .context("cannot probe the heap library, which needs root and uprobes")?;
        }
        Ok(())
    }

    pub fn follow(&mut self, pid: u32, news: &News, probes: &mut Probes) {
        match news {
            News::Mapped { binary, bias, is_older } => {
                if let Some(address) = self.counters_in(binary, probes).map(|address| address.wrapping_add(*bias)) {
                    let before = is_older.then(|| read_totals(pid, address)).flatten().unwrap_or_default();
                    self.by_pid.entry(pid).or_insert(Counters { address, before });
                }
            }
            News::ForkedFrom(parent) => match self.by_pid.get(parent) {
                Some(&counters) => drop(self.by_pid.insert(pid, Counters { before: [0; 2], ..counters })),
                None => drop(self.by_pid.remove(&pid)),
            },
            News::Exec | News::Gone => drop(self.by_pid.remove(&pid)),
        }
    }

    fn counters_in(&mut self, binary: &Binary, probes: &mut Probes) -> Option<u64> {
        if let Some(&known) = self.recognised.get(&binary.id) {
            return known;
        }
        let found = match (&binary.exports(&[PROBE, COUNTERS])[..], &binary.file, &binary.elf) {
            (&[(_, probe), (_, counters)], Some(file), Some(elf)) => self
                .probe(file, elf, probe, probes)
                .map(|()| counters)
                .inspect_err(|error| self.failure = Some(format!("{error:#}")))
                .ok(),
            _ => None,
        };
        *self.recognised.entry(binary.id).or_insert(found)
    }

    pub fn is_in(&self, pid: u32) -> bool {
        self.by_pid.contains_key(&pid)
    }

    pub fn is_anywhere(&self) -> bool {
        !self.by_pid.is_empty()
    }

    /// Of a process's totals, what falls in the recording.
    pub fn since_start(&self, pid: u32, totals: [u64; 2]) -> [u64; 2] {
        let before = self.by_pid.get(&pid).map_or([0; 2], |counters| counters.before);
        [0, 1].map(|index| totals[index].saturating_sub(before[index]))
    }

    /// The totals of a process that still runs.
    pub fn totals_now(&self, pid: u32) -> Option<[u64; 2]> {
        read_totals(pid, self.by_pid.get(&pid)?.address)
    }
}

fn read_totals(pid: u32, address: u64) -> Option<[u64; 2]> {
    let read = move || {
        let in_use =
            u64::from_ne_bytes(*memory::read(pid, address, 8).first_chunk()?).min(MAX_COUNTERS as u64 - 1) as usize;
        let counters = memory::read(pid, address.wrapping_add(COUNTER_BYTES as u64), in_use * COUNTER_BYTES);
        let counts = counters
            .chunks_exact(COUNTER_BYTES)
            .map(|counter| bytemuck::pod_read_unaligned::<[u64; 2]>(&counter[..16]));
        Some(counts.fold([0u64; 2], |sums, counts| [0, 1].map(|index| sums[index].saturating_add(counts[index]))))
    };
    errand::run(Subject::Process(pid), read).flatten()
}
