//! What `/proc` says of one process.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::{System, numbered_entries};

/// An executable mapping.
#[derive(Clone, Debug, PartialEq)]
pub struct MapsLine {
    pub start: u64,
    pub end: u64,
    pub file_offset: u64,
    /// Major and minor.
    pub device: (u32, u32),
    pub inode: u64,
    pub path: PathBuf,
}

impl MapsLine {
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut next = || str::from_utf8(fields.next()?).ok();
        let (range, permissions, offset, device, inode) = (next()?, next()?, next()?, next()?, next()?);
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let ((start, end), (major, minor)) = (range.split_once('-')?, device.split_once(':')?);
        permissions.contains('x').then_some(())?;
        Some(Self {
            start: hex(start)?,
            end: hex(end)?,
            file_offset: hex(offset)?,
            device: (hex(major)? as u32, hex(minor)? as u32),
            inode: inode.parse().ok()?,
            path: OsStr::from_bytes(fields.next().unwrap_or_default().trim_ascii_start()).into(),
        })
    }
}

/// A thread's time on a CPU and waiting for one, since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ThreadTimes {
    pub ran_ns: u64,
    pub waited_ns: u64,
}

/// Who a process is: its effective ids, and the id that it knows itself by.
#[derive(Clone, Copy, Debug)]
pub struct Identity {
    pub uid: u32,
    pub gid: u32,
    pub own_pid: u32,
}

/// What `top` would show of a process.
#[derive(Clone, Debug)]
pub struct ProcessRow {
    pub pid: u32,
    pub parent: u32,
    pub name: String,
    pub state: char,
    pub start_ns: u64,
    pub cpu_ns: u64,
    pub major_faults: u64,
    pub threads: u64,
    pub resident_bytes: u64,
}

impl System {
    pub fn process_rows(&self) -> Vec<ProcessRow> {
        let tick_ns = 1_000_000_000 / rustix::param::clock_ticks_per_second();
        let row = |pid| {
            let stat = self.text(format!("proc/{pid}/stat"))?;
            let (name, fields) = stat.split_once('(')?.1.rsplit_once(") ")?;
            let fields: Vec<_> = fields.split(' ').take(22).collect();
            // Counted as proc(5) does.
            let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
            Some(ProcessRow {
                pid,
                parent: field(4)? as u32,
                name: name.to_owned(),
                state: fields.first()?.chars().next()?,
                start_ns: field(22)? * tick_ns,
                cpu_ns: (field(14)? + field(15)?) * tick_ns,
                major_faults: field(12)?,
                threads: field(20)?,
                resident_bytes: field(24)? * rustix::param::page_size() as u64,
            })
        };
        self.pids().into_iter().filter_map(row).collect()
    }

    /// The words after `key` in the process's status.
    fn status_words(&self, pid: u32, key: &str) -> Option<Vec<String>> {
        let status = self.text(format!("proc/{pid}/status"))?;
        Some(
            status
                .lines()
                .find_map(|line| line.strip_prefix(key))?
                .split_ascii_whitespace()
                .map(str::to_owned)
                .collect(),
        )
    }

    pub fn identity(&self, pid: u32) -> Option<Identity> {
        let effective = |key| self.status_words(pid, key)?.get(1)?.parse().ok();
        let own_pid = self.status_words(pid, "NSpid:").and_then(|ids| ids.last()?.parse().ok()).unwrap_or(pid);
        Some(Identity { uid: effective("Uid:")?, gid: effective("Gid:")?, own_pid })
    }

    pub fn catches_signal(&self, pid: u32, signal: i32) -> bool {
        let caught = self.status_words(pid, "SigCgt:").and_then(|words| u64::from_str_radix(words.first()?, 16).ok());
        caught.is_some_and(|caught| caught >> (signal - 1) & 1 != 0)
    }

    pub fn is_stopped(&self, pid: u32) -> bool {
        self.stat_field(pid, 3).is_some_and(|state| state.eq_ignore_ascii_case("t"))
    }

    /// Whether its arguments or its environment hold this text. The process can make this block.
    pub fn was_started_with(&self, pid: u32, text: &str) -> bool {
        ["cmdline", "environ"]
            .iter()
            .any(|file| self.text(format!("proc/{pid}/{file}")).is_some_and(|all| all.contains(text)))
    }

    pub fn pids(&self) -> Vec<u32> {
        numbered_entries(&self.path("proc"))
    }

    pub fn threads(&self, pid: u32) -> Vec<u32> {
        numbered_entries(&self.path(format!("proc/{pid}/task")))
    }

    /// One of the fields that follow the name in `stat`, counted as proc(5) does.
    fn stat_field(&self, id: u32, number: usize) -> Option<String> {
        let stat = self.text(format!("proc/{id}/stat"))?;
        stat.rsplit_once(") ")?.1.split(' ').nth(number - 3).map(str::to_owned)
    }

    /// When a process or thread started, since boot and to a hundredth of a second. With its id, that identifies it.
    pub fn start_ns(&self, id: u32) -> Option<u64> {
        Some(self.stat_field(id, 22)?.parse::<u64>().ok()? * (1_000_000_000 / rustix::param::clock_ticks_per_second()))
    }

    pub fn thread_is_running(&self, tid: u32) -> bool {
        self.stat_field(tid, 3).is_some_and(|state| state != "Z" && state != "X")
    }

    /// Whether any of its threads has yet to exit.
    pub fn is_running(&self, pid: u32) -> bool {
        self.thread_is_running(pid) || self.threads(pid).len() > 1
    }

    /// The process that a process or thread id belongs to.
    pub fn process_of(&self, id: u32) -> Option<u32> {
        self.status_words(id, "Tgid:")?.first()?.parse().ok()
    }

    pub fn process_name(&self, pid: u32) -> Option<String> {
        self.text(format!("proc/{pid}/comm"))
    }

    /// `roots` and all their descendants.
    pub fn with_descendants(&self, roots: &[u32]) -> BTreeSet<u32> {
        let mut children = HashMap::<u32, Vec<u32>>::new();
        for pid in self.pids() {
            if let Some(parent) = self.stat_field(pid, 4).and_then(|parent| parent.parse().ok()) {
                children.entry(parent).or_default().push(pid);
            }
        }
        let (mut found, mut pending) = (BTreeSet::new(), roots.to_vec());
        while let Some(pid) = pending.pop() {
            found.insert(pid);
            pending.extend(children.remove(&pid).unwrap_or_default());
        }
        found
    }

    pub fn directory(&self, id: u32) -> PathBuf {
        self.path(format!("proc/{id}"))
    }

    /// The directory that shows the process's memory and root. Its own shows neither once its first thread has exited.
    pub fn live_directory(&self, pid: u32) -> PathBuf {
        let directory = |id| self.directory(id);
        let is_live = |directory: &PathBuf| directory.join("root").read_link().is_ok();
        let of_other_thread = || self.threads(pid).into_iter().map(directory).find(is_live);
        Some(directory(pid)).filter(is_live).or_else(of_other_thread).unwrap_or_else(|| directory(pid))
    }

    /// The process can make this block, so it belongs in an errand.
    pub fn executable_mappings(&self, pid: u32) -> Vec<MapsLine> {
        let maps = std::fs::read(self.live_directory(pid).join("maps")).unwrap_or_default();
        maps.split(|&byte| byte == b'\n').filter_map(MapsLine::parse).collect()
    }

    pub fn thread_times(&self, pid: u32, tid: u32) -> Option<ThreadTimes> {
        let text = self.text(format!("proc/{pid}/task/{tid}/schedstat"))?;
        let mut numbers = text.split(' ').map(|number| number.parse().ok());
        Some(ThreadTimes { ran_ns: numbers.next()??, waited_ns: numbers.next()?? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_may_hold_spaces_and_any_bytes() {
        let line = MapsLine::parse(b"7f00-7f10 r-xp 00001000 fe:01 42     /a b/\xff.so (deleted)").unwrap();
        assert_eq!(
            (line.start, line.end, line.file_offset, line.device, line.inode),
            (0x7f00, 0x7f10, 0x1000, (254, 1), 42)
        );
        assert_eq!(line.path.as_os_str().as_bytes(), b"/a b/\xff.so (deleted)");
        assert_eq!(MapsLine::parse(b"7f00-7f10 rw-p 00001000 fe:01 42     /data"), None);
    }
}
