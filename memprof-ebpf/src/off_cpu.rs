//! Measures how long the target's threads are blocked, and where.
//!
//! A stack can be read only as its thread goes to sleep, when nobody knows for how long. So the
//! switch takes the stack with a chance that falls the more often that place blocks, and the wake-up
//! weighs the block by that chance. Long blocks are not left to luck: `sweep` fetches theirs.

use core::ffi::c_void;

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::{BPF_NOEXIST, seq_file, task_struct};
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::PerCpuArray;
use aya_ebpf::programs::RawTracePointContext;
use memprof_common::{Block, Dice, FETCH_BLOCK_NS, Loss, Sample, Woke, kind, mix, signal, slot};

use crate::filter;
use crate::kernel::{KernelDice, Task, TypedTask, now_ns, read, setting};
use crate::maps::{BLOCKS, Entry, SIGNALS, count_loss, send};
use crate::stack::{Program, Scratch, describe, kernel_chain_of};

const SITE_BITS: u32 = 9;
/// The entry after the sites counts the stacks that this CPU has taken.
const TAKEN: u32 = 1 << SITE_BITS;
/// Counts start again after 2^27 ns, about an eighth of a second.
const PERIOD_SHIFT: u32 = 27;
/// In each period, this many blocks at one place all have their stacks taken...
const FREE_PER_SITE: u32 = 16;
/// ...as long as this CPU has taken fewer stacks than this.
const FREE_PER_CPU: u32 = 128;

#[repr(C)]
struct Recent {
    period: u32,
    count: u32,
}

/// How often threads have lately blocked at each place, by a hash of their stack and instruction pointers.
#[map]
static SITES: PerCpuArray<Recent> = PerCpuArray::with_max_entries(TAKEN + 1, 0);

#[inline(always)]
fn recent(index: u32, now_ns: u64) -> Option<&'static mut u32> {
    let (recent, period) = (SITES.entry(index)?, (now_ns >> PERIOD_SHIFT) as u32);
    if recent.period != period {
        *recent = Recent { period, count: 0 };
    }
    Some(&mut recent.count)
}

/// The thread's entry, made on first use with a block that began at `since_ns`.
#[inline(always)]
fn block_of(task: Task, since_ns: u64) -> Option<&'static mut Block> {
    let kernel_tid = task.kernel_tid();
    BLOCKS.entry(kernel_tid).or_else(|| {
        let _ = BLOCKS.insert(kernel_tid, Block { since_ns, one_in: 1, has_stack: 0 }, BPF_NOEXIST.into());
        let block = BLOCKS.entry(kernel_tid);
        if block.is_none() {
            count_loss(Loss::BlockTableFull, slot::OFF_CPU, 0);
        }
        block
    })
}

#[raw_tracepoint(tracepoint = "sched_switch")]
fn switch(ctx: RawTracePointContext) -> u32 {
    let preempted = ctx.arg::<u64>(0) & 1 != 0;
    if !preempted {
        begin_block(&ctx);
    }
    0
}

#[inline(always)]
fn begin_block(ctx: &RawTracePointContext) -> Option<()> {
    let process = filter::current()?;
    let task = Task(ctx.arg(1));
    if !task.is_blocked() {
        return None;
    }
    let now = now_ns();
    let block = block_of(task, now)?;
    *block = Block { since_ns: now, one_in: 0, has_stack: 0 };

    let registers = TypedTask::current().user_registers();
    let place =
        read::<u64>(registers, setting!(layout.regs_sp)) ^ read::<u64>(registers, setting!(layout.regs_ip)) << 20;
    let at_site = recent((mix(0, place) >> (64 - SITE_BITS)) as u32, now)?;
    let taken = recent(TAKEN, now)?;
    let one_in = (1 + *at_site / FREE_PER_SITE) << (*taken / FREE_PER_CPU * 2).min(12);
    *at_site += 1;
    if !KernelDice.random().is_multiple_of(one_in) {
        let skipped_ns = SIGNALS.entry(signal::BLOCK_SKIPPED_NS)?;
        // Written rarely, since all CPUs share the word.
        if now.wrapping_sub(*skipped_ns) > FETCH_BLOCK_NS {
            *skipped_ns = now;
        }
        return None;
    }
    *taken += 1;
    block.one_in = one_in;
    let sent = Scratch::claim(Program::Switch, slot::OFF_CPU, 0, now)?.send_current(ctx.as_ptr(), process);
    block.has_stack = sent.into();
    Some(())
}

#[raw_tracepoint(tracepoint = "sched_wakeup")]
fn wakeup(ctx: RawTracePointContext) -> u32 {
    let kernel_tid = Task(ctx.arg(0)).kernel_tid();
    let Some(block) = BLOCKS.entry(kernel_tid).filter(|block| block.since_ns != 0) else { return 0 };
    let time_ns = now_ns();
    let value = block.value(time_ns);
    if block.has_stack != 0 {
        if !send(&Woke { kind: kind::WOKE, kernel_tid, since_ns: block.since_ns, time_ns, value }) {
            count_loss(Loss::RingFull, slot::OFF_CPU, value);
        }
    } else if value != 0 {
        count_loss(Loss::BlockMissed, slot::OFF_CPU, value);
    }
    block.since_ns = 0;
    0
}

/// The kernel's `bpf_iter__task`. Its `meta` starts with the file that the program writes to.
#[repr(C)]
struct TaskIteration {
    meta: *const *mut seq_file,
    task: *mut task_struct,
}

/// Run by user space over every thread: describes those that have been blocked for a while with no
/// stack taken, which includes all that were blocked before the recording.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
extern "C" fn sweep(ctx: *mut c_void) -> u32 {
    // SAFETY: the kernel passes a `bpf_iter__task`.
    fetch(unsafe { &*ctx.cast::<TaskIteration>() });
    0
}

#[inline(always)]
fn fetch(iteration: &TaskIteration) -> Option<()> {
    let typed = TypedTask(iteration.task);
    let task = typed.untyped();
    if typed.0.is_null() || !task.is_blocked() || task.is_exiting() {
        return None;
    }
    let process = filter::of(task)?;
    let now = now_ns();
    let block = block_of(task, now)?;
    let since_ns = block.since_ns;
    let due = block.one_in != 0 || now.wrapping_sub(since_ns) >= FETCH_BLOCK_NS;
    if since_ns == 0 || block.has_stack != 0 || !due {
        return None;
    }
    let scratch = Scratch::claim(Program::Sweep, slot::OFF_CPU, 0, since_ns)?;
    describe(&mut scratch.sample, typed, process);
    if setting!(kernel_stack) != 0 {
        kernel_chain_of(typed, &mut scratch.sample);
    }
    let data = (&raw const scratch.sample).cast();
    // SAFETY: `meta` is valid for the call, and the size is that of the sample.
    let written = unsafe { helper::bpf_seq_write(*iteration.meta, data, size_of::<Sample>() as u32) } == 0;
    // When the reader's buffer is full, the program runs again for the same thread.
    if written && block.since_ns == since_ns {
        block.has_stack = 1;
    }
    scratch.release();
    Some(())
}
