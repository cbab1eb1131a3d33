//! Works out who a sample belongs to.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use by_address::ByAddress;
use indexmap::IndexMap;
use memprof_common::Sample;

use crate::model;
use crate::process::{CgroupNames, container_id};

/// `/proc` gives a process's start no more exactly than this.
const START_ROUNDING_NS: u64 = 10_000_000;
const PID_BITS: u32 = 22;

/// A process's id and its start, which no other process has. The default stands for no process in particular.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ProcessId(u64);

impl ProcessId {
    pub fn new(pid: u32, start_ns: u64) -> Self {
        Self((start_ns / START_ROUNDING_NS) << PID_BITS | u64::from(pid))
    }

    pub fn described(self, name: &str) -> model::Process {
        let (pid, start_ns) = ((self.0 % (1 << PID_BITS)) as u32, (self.0 >> PID_BITS) * START_ROUNDING_NS);
        model::Process { pid, start_ns, name: name.to_owned(), ..model::Process::default() }
    }
}

#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub struct Who {
    /// `None` for what cannot be traced to a process.
    pub process: Option<ProcessId>,
    pub task: model::Task,
}

pub type Task = ByAddress<Rc<Who>>;

#[derive(PartialEq, Eq, Hash)]
struct Seen {
    process: ProcessId,
    tid: u32,
    cgroup_id: u64,
    process_name: [u8; 16],
    thread_name: [u8; 16],
}

pub struct Tasks {
    pub cgroups: CgroupNames,
    /// Those that this window has seen anything of.
    processes: IndexMap<ProcessId, model::Process>,
    /// By event, the exact totals that earlier windows have had of each process.
    earlier: HashMap<ProcessId, HashMap<String, u64>>,
    ended: Vec<ProcessId>,
    seen: HashMap<Seen, Task>,
    known: HashSet<Rc<Who>>,
}

pub fn name(comm: &[u8; 16]) -> String {
    String::from_utf8_lossy(comm.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

impl Tasks {
    pub fn new(cgroups: CgroupNames) -> Self {
        let (processes, earlier, ended, seen, known) = Default::default();
        Self { cgroups, processes, earlier, ended, seen, known }
    }

    pub fn of(&mut self, sample: &Sample) -> Task {
        let &Sample { pid, tid, process_start_ns, cgroup_id, process_name, thread_name, .. } = sample;
        let process = ProcessId::new(pid, process_start_ns);
        let seen = Seen { process, tid, cgroup_id, process_name, thread_name };
        if let Some(known) = self.seen.get(&seen) {
            return known.clone();
        }
        let cgroup = self.cgroups.path(cgroup_id, pid);
        self.name_process(process, name(&process_name));
        let task = self.of_thread(process, tid, [name(&process_name), name(&thread_name)], cgroup);
        self.seen.entry(seen).or_insert(task).clone()
    }

    pub fn of_thread(
        &mut self,
        process: ProcessId,
        tid: u32,
        [process_name, thread_name]: [String; 2],
        cgroup: String,
    ) -> Task {
        let container = container_id(&cgroup).to_owned();
        let task = model::Task { process: None, tid, process_name, thread_name, container, cgroup };
        self.intern(Who { process: Some(process), task })
    }

    /// Who holds a task's memory in the next window: its process, or all ended ones of its name, since threads and processes come and go.
    pub fn heir(&mut self, Who { process, task }: &Who, has_ended: bool, keeps_cgroup: bool) -> Task {
        let (process, cgroup) =
            (process.filter(|_| !has_ended).unwrap_or_default(), if keeps_cgroup { &task.cgroup } else { "" });
        self.of_thread(
            process,
            process.described("").pid,
            [task.process_name.clone(), task.process_name.clone()],
            cgroup.to_owned(),
        )
    }

    pub fn nobody(&mut self) -> Task {
        self.intern(Who::default())
    }

    fn intern(&mut self, who: Who) -> Task {
        let who = self.known.get(&who).cloned().unwrap_or_else(|| Rc::new(who));
        self.known.insert(Rc::clone(&who));
        who.into()
    }

    /// Takes a process's exact totals since the capture began, each under its event's name.
    pub fn set_totals<'a>(&mut self, process: ProcessId, totals: impl Iterator<Item = (&'a str, u64)>) {
        for (event, total) in totals {
            let earlier = self.earlier.get(&process).and_then(|totals| totals.get(event)).copied().unwrap_or(0);
            self.process(process).exact.insert(event.to_owned(), total.saturating_sub(earlier));
        }
    }

    pub fn process(&mut self, process: ProcessId) -> &mut model::Process {
        self.processes.entry(process).or_insert_with(|| process.described(""))
    }

    pub fn name_process(&mut self, process: ProcessId, name: String) {
        self.process(process).name = name;
    }

    /// No more totals will come of it.
    pub fn end(&mut self, process: ProcessId) {
        self.ended.push(process);
    }

    /// Returns the window's processes.
    pub fn close_window(&mut self) -> IndexMap<ProcessId, model::Process> {
        for (&id, process) in &self.processes {
            for (event, total) in process.exact.iter().filter(|(_, total)| **total > 0) {
                *self.earlier.entry(id).or_default().entry(event.clone()).or_default() += total;
            }
        }
        self.ended.drain(..).for_each(|process| drop(self.earlier.remove(&process)));
        self.seen = HashMap::new();
        std::mem::take(&mut self.processes)
    }

    pub fn shrink(&mut self) {
        self.known.retain(|who| Rc::strong_count(who) > 1);
    }
}
