//! Turns the cgroup id in a sample into a path and a container id.

use std::collections::HashMap;
use std::path::Path;

use crate::procfs::System;

/// Past this many names, they are all read again as they are needed.
const MAX_NAMES: usize = 16_384;
const ROOT_ID: u64 = 1;

pub struct CgroupNames {
    system: System,
    names: HashMap<u64, String>,
}

impl CgroupNames {
    pub fn new(system: System) -> Self {
        Self { system, names: HashMap::new() }
    }

    /// Learns of a new cgroup, which may be gone again before its samples are read.
    pub fn created(&mut self, id: u64, path: &Path) {
        if self.names.len() >= MAX_NAMES {
            self.names.clear();
        }
        self.names.insert(id, path.to_string_lossy().into_owned());
    }

    /// The path as `/proc/PID/cgroup` gives it; empty if it is unknown. An id of 0 asks for that of `pid`.
    pub fn path(&mut self, id: u64, pid: u32) -> String {
        if id == 0 {
            return self.system.cgroup_of(pid, "").unwrap_or_default();
        }
        if id == ROOT_ID {
            return "/".to_owned();
        }
        if !self.names.contains_key(&id) {
            self.read_tree();
        }
        self.names.entry(id).or_default().clone()
    }

    fn read_tree(&mut self) {
        let Some(root) = self.system.cgroup_root() else { return };
        for (id, directory) in self.system.cgroups_from(&root) {
            let path = Path::new("/").join(directory.strip_prefix(&root).unwrap_or(&directory));
            self.names.entry(id).or_insert_with(|| path.to_string_lossy().into_owned());
        }
    }
}

/// Docker, containerd, CRI-O and Podman all put a container's 64 hexadecimal digits in its cgroup's path.
pub fn container_id(cgroup: &str) -> &str {
    let is_id = |word: &&str| word.len() == 64 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
    cgroup.rsplit(['/', '-', '.', ':']).find(is_id).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::container_id;

    #[test]
    fn each_runtimes_path_gives_the_id() {
        let id = "0123456789abcdef".repeat(4);
        for path in [
            format!("/docker/{id}"),
            format!("/system.slice/docker-{id}.scope"),
            format!("/kubepods.slice/kubepods-pod12_34.slice/cri-containerd-{id}.scope"),
            format!("/machine.slice/libpod-{id}.scope/container"),
        ] {
            assert_eq!(container_id(&path), id);
        }
        assert_eq!(container_id("/user.slice/user-1000.slice/session-2.scope"), "");
    }
}
