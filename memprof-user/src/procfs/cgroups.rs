//! The cgroup hierarchies.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{System, keyed_number};

impl System {
    /// Where cgroup v2 is mounted: alone, or beside the v1 controllers.
    pub fn cgroup_root(&self) -> Option<PathBuf> {
        let candidates = ["sys/fs/cgroup", "sys/fs/cgroup/unified"].map(|path| self.path(path));
        candidates.into_iter().find(|path| path.join("cgroup.controllers").exists())
    }

    /// The directory of a cgroup given as that directory, or as `/proc/PID/cgroup` names it.
    pub fn cgroup_directory(&self, name: &Path) -> Option<PathBuf> {
        let below_root = self.cgroup_root().map(|root| root.join(name.strip_prefix("/").unwrap_or(name)));
        [Some(name.to_owned()), below_root].into_iter().flatten().find(|path| path.join("cgroup.controllers").exists())
    }

    /// The cgroup at `directory` and every one below it, each with its id.
    pub fn cgroups_from(&self, directory: &Path) -> Vec<(u64, PathBuf)> {
        let (mut found, mut pending) = (Vec::new(), vec![directory.to_owned()]);
        while let Some(directory) = pending.pop() {
            let entries = std::fs::read_dir(&directory).into_iter().flatten().flatten();
            pending.extend(
                entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()),
            );
            found.extend(directory.metadata().map(|metadata| (metadata.ino(), directory)));
        }
        found
    }

    /// The processes in a cgroup and below it.
    pub fn cgroup_members(&self, directory: &Path) -> BTreeSet<u32> {
        let list = |(_, path): (u64, PathBuf)| self.text(path.join("cgroup.procs"));
        let lists: Vec<_> = self.cgroups_from(directory).into_iter().filter_map(list).collect();
        // Processes outside this PID namespace are listed as 0.
        lists.iter().flat_map(|list| list.lines()).filter_map(|pid| pid.parse().ok()).filter(|&pid| pid != 0).collect()
    }

    /// A process's cgroup in the v1 hierarchy with this controller, or in v2 if `controller` is empty.
    pub fn cgroup_of(&self, pid: u32, controller: &str) -> Option<String> {
        self.text(format!("proc/{pid}/cgroup"))?.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|name| name == controller).then(|| path.to_owned())
        })
    }

    /// The directory of the cgroup that limits a process's CPU time, in v1 if that has the controller.
    pub fn cpu_cgroup(&self, pid: u32) -> Option<PathBuf> {
        match self.cgroup_of(pid, "cpu") {
            Some(path) => Some(self.path("sys/fs/cgroup/cpu").join(path.trim_start_matches('/'))),
            None => Some(self.cgroup_root()?.join(self.cgroup_of(pid, "")?.trim_start_matches('/'))),
        }
    }

    /// How long this cgroup's own limit has held it back, added up over CPUs.
    pub fn throttled_ns(&self, directory: &Path) -> Option<u64> {
        let stat = self.text(directory.join("cpu.stat"))?;
        keyed_number(&stat, "throttled_usec").map(|usec| usec * 1000).or_else(|| keyed_number(&stat, "throttled_time"))
    }
}
