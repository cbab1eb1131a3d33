//! Adds up how long the target's threads ran, waited for a CPU, were throttled and were blocked.
//!
//! The scheduler counts the first two for each thread. The rest of a thread's life is blocked time.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use memprof_common::{ThreadEnd, stage};

use super::tasks::ProcessId;
use crate::model::Scheduling;
use crate::procfs::{System, ThreadTimes};
use crate::sys::clock;

/// `/proc` rounds a thread's start down by up to this much.
const START_ROUNDING_NS: u64 = 20_000_000;
/// A thread that has exited and is still not freed after this long is a zombie, and has stopped running.
const EXIT_NS: u64 = 5_000_000_000;
const MAX_CGROUPS: usize = 256;

/// How long the scheduler says that each process ran.
pub type Charged = HashMap<ProcessId, u64>;

pub struct SchedulingSums {
    system: System,
    start_ns: u64,
    /// By thread, what had been counted before the recording.
    before: HashMap<u32, ThreadTimes>,
    /// By kernel thread id and start time, the threads that are on their way out.
    exiting: HashMap<(u32, u64), ThreadEnd>,
    times: ThreadTimes,
    lived_ns: u64,
    ran_ns: Charged,
    /// Each cgroup's first and latest reading.
    throttled_ns: BTreeMap<PathBuf, (u64, u64)>,
}

impl SchedulingSums {
    pub fn start(system: &System, members: &BTreeSet<u32>) -> Self {
        let threads = members.iter().flat_map(|&pid| system.threads(pid).into_iter().map(move |tid| (pid, tid)));
        let before = threads.filter_map(|(pid, tid)| Some((tid, system.thread_times(pid, tid)?))).collect();
        let (exiting, times, lived_ns, ran_ns, throttled_ns) = Default::default();
        let mut sums = Self {
            system: system.clone(),
            start_ns: clock::monotonic_ns(),
            before,
            exiting,
            times,
            lived_ns,
            ran_ns,
            throttled_ns,
        };
        members.iter().for_each(|&pid| sums.watch_cgroup_of(pid));
        sums
    }

    /// Counts from now on what the limits on this process's cgroup, and on those above it, hold back.
    pub fn watch_cgroup_of(&mut self, pid: u32) {
        let directory = self.system.cpu_cgroup(pid);
        for directory in directory.iter().flat_map(|directory| directory.ancestors()) {
            if !self.throttled_ns.contains_key(directory) && self.throttled_ns.len() < MAX_CGROUPS {
                let first = self.system.throttled_ns(directory);
                self.throttled_ns.extend(first.map(|first| (Path::to_owned(directory), (first, first))));
            }
        }
    }

    pub fn thread_ended(&mut self, end: &ThreadEnd) {
        let (key, now) = ((end.kernel_tid, end.start_ns), ThreadTimes { ran_ns: end.ran_ns, waited_ns: end.waited_ns });
        let process = ProcessId::new(end.process.pid, end.process.start_ns);
        if end.stage == stage::EXITING {
            let before =
                if end.start_ns >= self.start_ns { Some(ThreadTimes::default()) } else { self.before.remove(&end.tid) };
            if let Some(before) = before {
                self.add(process, before, now, end.time_ns.saturating_sub(end.start_ns.max(self.start_ns)));
                self.exiting.insert(key, *end);
            }
        } else if let Some(exit) = self.exiting.remove(&key) {
            let tail_ns = (now.ran_ns + now.waited_ns).saturating_sub(exit.ran_ns + exit.waited_ns);
            self.add(process, ThreadTimes { ran_ns: exit.ran_ns, waited_ns: exit.waited_ns }, now, tail_ns);
        }
    }

    fn add(&mut self, process: ProcessId, before: ThreadTimes, now: ThreadTimes, lived_ns: u64) {
        *self.ran_ns.entry(process).or_default() += now.ran_ns.saturating_sub(before.ran_ns);
        self.times.ran_ns += now.ran_ns.saturating_sub(before.ran_ns);
        self.times.waited_ns += now.waited_ns.saturating_sub(before.waited_ns);
        self.lived_ns += lived_ns;
    }

    /// Reads the cgroups while they are still there.
    pub fn tidy(&mut self, now_ns: u64) {
        self.exiting.retain(|_, exit| exit.time_ns + EXIT_NS > now_ns);
        for (directory, (_, latest)) in &mut self.throttled_ns {
            *latest = self.system.throttled_ns(directory).unwrap_or(*latest);
        }
    }

    /// The sums, and how long each process ran. `None` on a kernel that does not keep these figures.
    pub fn finish(
        mut self,
        members: &BTreeSet<u32>,
        end_ns: u64,
        seen_blocked_ns: u64,
    ) -> Option<(Scheduling, Charged)> {
        self.system.thread_times(std::process::id(), std::process::id())?;
        let exiting: BTreeSet<u32> = self.exiting.values().map(|exit| exit.tid).collect();
        let (system, duration_ns) = (self.system.clone(), end_ns.saturating_sub(self.start_ns));
        for (pid, tid) in members.iter().flat_map(|&pid| system.threads(pid).into_iter().map(move |tid| (pid, tid))) {
            let is_live = !exiting.contains(&tid) && system.thread_is_running(tid);
            let (true, Some(now), Some(born_ns)) = (is_live, system.thread_times(pid, tid), system.start_ns(tid))
            else {
                continue;
            };
            let age_ns = clock::boot_ns().saturating_sub(born_ns).saturating_sub(clock::monotonic_ns() - end_ns);
            // A thread that joined the target later brings along times from outside it, and is left out.
            let newborn = (age_ns <= duration_ns + START_ROUNDING_NS).then(ThreadTimes::default);
            if let Some(before) = self.before.get(&tid).copied().or(newborn) {
                self.add(ProcessId::new(pid, system.start_ns(pid).unwrap_or(0)), before, now, age_ns.min(duration_ns));
            }
        }
        self.tidy(end_ns);
        let ThreadTimes { ran_ns, waited_ns } = self.times;
        let throttled_ns =
            self.throttled_ns.values().map(|(first, latest)| latest.saturating_sub(*first)).reduce(|a, b| a + b);
        let blocked_ns = self.lived_ns.saturating_sub(ran_ns + waited_ns);
        // From 6.12 on, Linux counts a sleep as waiting for a CPU if it moves the thread before dequeueing it.
        let slept_ns = seen_blocked_ns.saturating_sub(blocked_ns).min(waited_ns);
        let (waited_ns, blocked_ns) = (waited_ns - slept_ns, blocked_ns + slept_ns);
        Some((Scheduling { ran_ns, waited_ns, throttled_ns, blocked_ns }, self.ran_ns))
    }
}
