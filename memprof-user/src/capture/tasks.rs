//! Works out who a sample belongs to.

use std::collections::HashMap;

use indexmap::IndexMap;
use memprof_common::Sample;

use crate::model::{self, Builder, Task};
use crate::process::{CgroupNames, container_id};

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
    seen: HashMap<Seen, u32>,
}

fn name(comm: &[u8; 16]) -> String {
    String::from_utf8_lossy(comm.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

impl Tasks {
    pub fn new(cgroups: CgroupNames) -> Self {
        Self { cgroups, processes: IndexMap::new(), seen: HashMap::new() }
    }

    pub fn of(&mut self, sample: &Sample, builder: &mut Builder) -> u32 {
        let &Sample { pid, tid, process_start_ns, cgroup_id, process_name, thread_name, .. } = sample;
        let seen = Seen { process: (pid, process_start_ns), tid, cgroup_id, process_name, thread_name };
        if let Some(&task) = self.seen.get(&seen) {
            return task;
        }
        let cgroup = self.cgroups.path(cgroup_id, pid);
        let task = builder.task(Task {
            process: Some(self.process(pid, process_start_ns, &process_name).0),
            tid,
            process_name: name(&process_name),
            thread_name: name(&thread_name),
            container: container_id(&cgroup).to_owned(),
            cgroup,
        });
        self.seen.insert(seen, task);
        task
    }

    /// Enters a process's exact totals, each under its event's name.
    pub fn set_totals<'a>(&mut self, process: &memprof_common::Process, totals: impl Iterator<Item = (&'a str, u64)>) {
        if process.active != 0 {
            let (_, entry) = self.process(process.pid, process.start_ns, &process.name);
            entry.exact = totals.map(|(event, total)| (event.to_owned(), total)).collect();
        }
    }

    fn process(&mut self, pid: u32, start_ns: u64, comm: &[u8; 16]) -> (u32, &mut model::Process) {
        let entry = self.processes.entry((pid, start_ns));
        let (index, process) = (entry.index() as u32, entry.or_default());
        (process.pid, process.name) = (pid, name(comm));
        (index, process)
    }

    pub fn into_processes(self) -> Vec<model::Process> {
        self.processes.into_values().collect()
    }
}
