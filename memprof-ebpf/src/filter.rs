//! Decides which processes belong to the target.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, CgroupArray, HashMap};
use memprof_common::{Loss, Process, scope, slot};

use crate::kernel::{Task, TypedTask, setting};
use crate::maps::{Entry, PROCESSES, count_loss};

/// Processes that user space has named by their ids in its own PID namespace, until they first run.
#[map]
static LISTED: HashMap<u32, u32> = HashMap::with_max_entries(1, 0);

#[map]
static CGROUP: CgroupArray = CgroupArray::with_max_entries(1, 0);

/// By the low bits of its id, whether a process may be the launched command's. It spares all others a hash look-up.
#[map]
static MAY_BE_LAUNCHED: Array<u32> = Array::with_max_entries(PID_SLOTS, 0);
const PID_SLOTS: u32 = 16_384;

/// The running process, if it belongs to the target.
#[inline(always)]
pub fn current() -> Option<&'static mut Process> {
    running(TypedTask::current())
}

/// The same, for a caller that already has the running task.
#[inline(always)]
pub fn running(task: TypedTask) -> Option<&'static mut Process> {
    let scope = setting!(scope);
    if scope == scope::CGROUP && CGROUP.current_task_under_cgroup(0) != Ok(true) {
        return None;
    }
    let kernel_pid = task.kernel_pid();
    if scope == scope::COMMAND && *MAY_BE_LAUNCHED.entry(kernel_pid % PID_SLOTS)? == 0 {
        return None;
    }
    match PROCESSES.entry(kernel_pid) {
        Some(process) => (scope != scope::COMMAND || process.active != 0).then_some(process),
        None if scope == scope::COMMAND || kernel_pid == 0 => None,
        None => adopt(Task::current(), scope != scope::LISTED),
    }
}

/// The process of any task, if it belongs to the target.
#[inline(always)]
pub fn of(task: Task) -> Option<&'static mut Process> {
    match PROCESSES.entry(task.kernel_pid()) {
        Some(process) => (process.active != 0).then_some(process),
        None => adopt(task, setting!(scope) == scope::ALL),
    }
}

/// Takes on a process that was there before the recording, the first time that it is seen.
#[inline(always)]
fn adopt(task: Task, unconditionally: bool) -> Option<&'static mut Process> {
    let leader = task.leader();
    let pid = leader.tid();
    if pid == 0 || !(unconditionally || LISTED.entry(pid).is_some()) {
        return None;
    }
    let kernel_pid = task.kernel_pid();
    // Another thread of the process may have been quicker, and has then counted into its entry.
    let process = enrol(leader, kernel_pid, true, BPF_NOEXIST.into());
    // A later process with the same id is not the one that was meant.
    let _ = LISTED.remove(pid);
    process
}

/// Enters a process into the target, and returns it if it is there now.
#[inline(never)]
pub fn enrol(leader: Task, kernel_pid: u32, active: bool, flags: u64) -> Option<&'static mut Process> {
    let process = Process {
        pid: leader.tid(),
        active: active.into(),
        first_samples: 0,
        root: leader.root(),
        start_ns: leader.start_since_boot_ns(),
        page_bytes: [0; 2],
        name: leader.name(),
    };
    if let Some(may_be) = MAY_BE_LAUNCHED.entry(kernel_pid % PID_SLOTS) {
        *may_be = 1;
    }
    let _ = PROCESSES.insert(kernel_pid, process, flags);
    let entered = PROCESSES.entry(kernel_pid);
    if entered.is_none() {
        count_loss(Loss::ProcessTableFull, slot::CPU, 0);
    }
    entered
}
