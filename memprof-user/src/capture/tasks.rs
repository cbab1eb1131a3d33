//! Works out who a sample belongs to.

use std::collections::HashMap;

use indexmap::IndexMap;
use memprof_common::Sample;

use crate::model::{self, Builder, Task};
use crate::process::{CgroupNames, container_id};

/// `/proc` gives a process's start no more exactly than this.
const START_ROUNDING_NS: u64 = 10_000_000;

#[derive(PartialEq, Eq, Hash)]
struct Seen {
    process: (u32, u64),
    tid: u32,
    cgroup_id: u64,
    process_name: [u8; 16],
    thread_name: [u8; 16],
}

pub struct Tasks {
    pub cgroups: CgroupNames,
    /// By id and start time.
    processes: IndexMap<(u32, u64), model::Process>,
    seen: HashMap<Seen, (u32, u32)>,
}

pub fn name(comm: &[u8; 16]) -> String {
    String::from_utf8_lossy(comm.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

impl Tasks {
    pub fn new(cgroups: CgroupNames) -> Self {
        Self { cgroups, processes: IndexMap::new(), seen: HashMap::new() }
    }

    /// The sample's task, and its process.
    pub fn of(&mut self, sample: &Sample, builder: &mut Builder) -> (u32, u32) {
        let &Sample { pid, tid, process_start_ns, cgroup_id, process_name, thread_name, .. } = sample;
        let seen = Seen { process: (pid, process_start_ns), tid, cgroup_id, process_name, thread_name };
        if let Some(&known) = self.seen.get(&seen) {
            return known;
        }
        let (process, cgroup) =
            (self.named_process(pid, process_start_ns, name(&process_name)), self.cgroups.path(cgroup_id, pid));
        let task = builder.task(task(process, tid, [name(&process_name), name(&thread_name)], cgroup));
        *self.seen.entry(seen).or_insert((task, process))
    }

    /// The task of a process's first thread, and the process.
    pub fn of_process(
        &mut self,
        pid: u32,
        start_ns: u64,
        name: &str,
        cgroup: String,
        builder: &mut Builder,
    ) -> (u32, u32) {
        let process = self.named_process(pid, start_ns, name.to_owned());
        (builder.task(task(process, pid, [name.to_owned(), name.to_owned()], cgroup)), process)
    }

    /// Enters a process's exact totals, each under its event's name.
    pub fn set_totals<'a>(&mut self, process: u32, totals: impl Iterator<Item = (&'a str, u64)>) {
        self.processes[process as usize].exact.extend(totals.map(|(event, total)| (event.to_owned(), total)));
    }

    pub fn process(&mut self, pid: u32, start_ns: u64) -> u32 {
        let entry = self.processes.entry((pid, start_ns / START_ROUNDING_NS));
        let index = entry.index() as u32;
        entry.or_insert_with(|| model::Process { pid, ..model::Process::default() });
        index
    }

    /// The process, if anything has been seen of it.
    pub fn known_process(&self, pid: u32, start_ns: u64) -> Option<usize> {
        self.processes.get_index_of(&(pid, start_ns / START_ROUNDING_NS))
    }

    pub fn named_process(&mut self, pid: u32, start_ns: u64, name: String) -> u32 {
        let process = self.process(pid, start_ns);
        self.processes[process as usize].name = name;
        process
    }

    pub fn into_processes(self) -> Vec<model::Process> {
        self.processes.into_values().collect()
    }
}

fn task(process: u32, tid: u32, [process_name, thread_name]: [String; 2], cgroup: String) -> Task {
    Task { process: Some(process), tid, process_name, thread_name, container: container_id(&cgroup).to_owned(), cgroup }
}
