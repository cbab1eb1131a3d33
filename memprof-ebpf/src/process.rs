//! Keeps the set of target processes at fork, exec and exit, and reports each thread's end.

use aya_ebpf::bindings::BPF_ANY;
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use aya_log_ebpf::warn;
use memprof_common::{Loss, Process, ThreadEnd, kind, scope, signal, slot, stage};

use crate::filter;
use crate::kernel::{Task, add, now_ns, setting};
use crate::maps::{BLOCKS, Entry, GAPS, PROCESSES, RUNTIMES, SIGNALS, count_loss, introduce, notify, send};

const CONTAINERS_APART_NS: u64 = 1_000_000;

#[raw_tracepoint(tracepoint = "sched_process_fork")]
fn process_fork(ctx: RawTracePointContext) -> u32 {
    let (parent, child) = (Task(ctx.arg(0)), Task(ctx.arg(1)));
    let kernel_pid = child.kernel_pid();
    if child.kernel_tid() != kernel_pid {
        return 0;
    }
    // An earlier process with this id may not have been freed yet.
    if let Some(earlier) = PROCESSES.entry(kernel_pid) {
        report_end(Task(0), stage::PROCESS_FREED, earlier);
        let _ = PROCESSES.remove(kernel_pid);
    }
    let root = filter::current().map(|parent| parent.root);
    let launched = setting!(scope) == scope::COMMAND && parent.tid() == setting!(launcher_tid);
    if root.is_none() && !launched {
        return 0;
    }
    match filter::enrol(child, kernel_pid, root.is_some(), BPF_ANY.into()) {
        // The parent may have changed its root since user space last looked.
        Some(process) => process.root = root.unwrap_or(process.root),
        None if setting!(logs) != 0 => warn!(&ctx, "no room to follow process {}", kernel_pid),
        None => {}
    }
    0
}

#[raw_tracepoint(tracepoint = "sched_process_exec")]
fn process_exec(_ctx: RawTracePointContext) -> u32 {
    let task = Task::current();
    if let Some(process) = PROCESSES.entry(task.kernel_pid()) {
        // The new program may have the old one's addresses.
        if let Some(generation) = SIGNALS.entry(signal::GENERATION) {
            add(generation, 1);
        }
        (process.active, process.first_samples, process.name) = (1, 0, task.name());
        let _ = RUNTIMES.remove(process.pid);
        if setting!(reports_lives) != 0 {
            notify(kind::EXEC, Some(process), 0, 0);
        }
        // A container's root goes with its last process.
        let root = task.root();
        if root != process.root && introduce(signal::NEW_CONTAINER_NS, CONTAINERS_APART_NS) {
            process.root = root;
        }
    }
    0
}

#[raw_tracepoint(tracepoint = "sched_process_exit")]
fn process_exit(_ctx: RawTracePointContext) -> u32 {
    if let Some(process) = filter::current() {
        report_end(Task::current(), stage::EXITING, process);
        if setting!(reports_lives) != 0 && Task::current().is_last_to_exit() {
            notify(kind::ENDING, Some(process), 0, 0);
        }
    }
    0
}

#[raw_tracepoint(tracepoint = "mark_victim")]
fn process_oom(ctx: RawTracePointContext) -> u32 {
    // The argument is the victim's id, or from Linux 6.9 on its task.
    let victim: u64 = ctx.arg(0);
    if let Some(process) = PROCESSES.entry(if victim >> 32 == 0 { victim as u32 } else { Task(victim).kernel_pid() }) {
        notify(kind::OOM_KILL, Some(process), 0, 0);
    }
    0
}

/// A process leaves the target only here, since it still runs and frees its pages after its exit.
#[raw_tracepoint(tracepoint = "sched_process_free")]
fn process_free(ctx: RawTracePointContext) -> u32 {
    let task = Task(ctx.arg(0));
    let (kernel_pid, kernel_tid) = (task.kernel_pid(), task.kernel_tid());
    let _ = BLOCKS.remove(kernel_tid);
    let _ = GAPS.remove(kernel_tid);
    let Some(process) = PROCESSES.entry(kernel_pid) else { return 0 };
    if kernel_tid != kernel_pid || task.start_since_boot_ns() != process.start_ns {
        report_end(task, stage::THREAD_FREED, process);
    } else if report_end(task, stage::PROCESS_FREED, process) {
        // Otherwise its totals stay in the map, where user space finds them in the end.
        let _ = PROCESSES.remove(kernel_pid);
    }
    0
}

#[inline(never)]
fn report_end(task: Task, stage: u32, process: &Process) -> bool {
    let run_delay = setting!(layout.task_run_delay);
    let sent = send(&ThreadEnd {
        kind: kind::THREAD_END,
        stage,
        tid: task.tid(),
        kernel_tid: task.kernel_tid(),
        time_ns: now_ns(),
        start_ns: task.start_ns(),
        ran_ns: task.field(setting!(layout.task_runtime)),
        waited_ns: if run_delay == 0 { 0 } else { task.field(run_delay) },
        process: *process,
    });
    if !sent && stage == stage::EXITING {
        count_loss(Loss::RingFull, slot::CPU, 0);
    }
    sent
}
