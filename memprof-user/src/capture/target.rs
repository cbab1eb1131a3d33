//! What is profiled.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use memprof_common::scope;

use crate::procfs::{System, without_secrets};

#[derive(Clone, Debug)]
pub enum Target {
    /// A program and its arguments.
    Command(OsString, Vec<OsString>),
    Processes(Vec<u32>),
    /// Its directory.
    Cgroup(PathBuf),
    All,
}

impl Target {
    /// A thread's id stands for its process.
    pub fn processes(system: &System, ids: &[u32]) -> Result<Self> {
        let process = |&id| {
            let pid = system.process_of(id).filter(|&pid| system.is_running(pid));
            pid.with_context(|| format!("no process {id} is running. Look its id up with `pgrep NAME`"))
        };
        ids.iter().map(process).collect::<Result<_>>().map(Self::Processes)
    }

    pub fn cgroup(system: &System, name: &Path) -> Result<Self> {
        system.cgroup_directory(name).map(Self::Cgroup).with_context(|| {
            format!(
                "{} is not a cgroup v2. Give the path after `0::` in /proc/PID/cgroup, or its directory",
                name.display()
            )
        })
    }

    pub fn is_command(&self) -> bool {
        matches!(self, Self::Command(..))
    }

    pub fn scope(&self) -> u32 {
        match self {
            Self::Command(..) => scope::COMMAND,
            Self::Processes(_) => scope::LISTED,
            Self::Cgroup(_) => scope::CGROUP,
            Self::All => scope::ALL,
        }
    }

    /// Its processes, as far as `/proc` can tell right now.
    pub fn members(&self, system: &System) -> BTreeSet<u32> {
        match self {
            Self::Command(..) => BTreeSet::new(),
            Self::Processes(pids) => system.with_descendants(pids),
            Self::Cgroup(directory) => system.cgroup_members(directory),
            Self::All => system.pids().into_iter().collect(),
        }
    }

    pub fn describe(&self, system: &System) -> String {
        match self {
            Self::Command(program, arguments) => {
                let words: Vec<_> = [program].into_iter().chain(arguments).map(|word| word.to_string_lossy()).collect();
                shlex::try_join(without_secrets(words.iter().map(AsRef::as_ref)).iter().map(String::as_str))
                    .unwrap_or_default()
            }
            Self::Processes(pids) => {
                let name = |&pid: &u32| format!("{} (pid {pid})", system.process_name(pid).unwrap_or_default());
                pids.iter().map(name).collect::<Vec<_>>().join(", ")
            }
            Self::Cgroup(directory) => format!("cgroup {}", directory.display()),
            Self::All => "all processes".to_owned(),
        }
    }
}
