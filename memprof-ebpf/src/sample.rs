//! Samples on the overflow of a perf event. The attachment's cookie is the event's slot.

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::{bpf_perf_event_data, bpf_perf_event_value};
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::{map, perf_event};
use aya_ebpf::maps::PerCpuArray;
use aya_ebpf::programs::PerfEventContext;
use memprof_common::{signal, slot};

use crate::filter;
use crate::kernel::{now_ns, setting};
use crate::maps::{Entry, introduce, read_signal};
use crate::stack::{Mode, Program, Scratch};

/// A program that ends sooner has too few samples to be worth a waking.
const SAMPLES_TO_INTRODUCE: u16 = 3;
const PROGRAMS_APART_NS: u64 = 250_000_000;

/// Each counter's value at its previous sample on this CPU, and its overflows so far.
#[map]
static LAST_COUNT: PerCpuArray<[u64; 2]> = PerCpuArray::with_max_entries(slot::COUNT, 0);

#[perf_event]
fn sample(ctx: PerfEventContext) -> u32 {
    take(&ctx);
    // Nothing goes on to perf's own buffer.
    0
}

#[inline(always)]
fn take(ctx: &PerfEventContext) -> Option<()> {
    // SAFETY: this is the program's context.
    let slot = unsafe { helper::bpf_get_attach_cookie(ctx.as_ptr()) } as u32;
    let ([last_count, overflows], halvings) = (LAST_COUNT.entry(slot)?, read_signal(signal::HALVINGS) & 15);
    *overflows += 1;
    if *overflows & ((1 << halvings) - 1) != 0 {
        return None;
    }
    let mut reading = bpf_perf_event_value { counter: 0, enabled: 0, running: 0 };
    let period = if slot == slot::CPU {
        setting!(cpu_period_ns) << halvings
    } else {
        // The kernel retunes the period all the time, and the counter says what it really was.
        // SAFETY: the size is that of `reading`.
        unsafe { helper::bpf_perf_prog_read_value(ctx.ctx, &raw mut reading, size_of_val(&reading) as u32) };
        let last = core::mem::replace(last_count, reading.counter);
        // A CPU that comes back online has a new counter.
        reading.counter.checked_sub(last).unwrap_or(reading.counter)
    };
    let process = filter::current()?;
    let scratch = Scratch::claim(Program::Sample, slot, period, now_ns())?;
    (scratch.sample.enabled_ns, scratch.sample.running_ns) = (reading.enabled, reading.running);
    scratch.send_from(interrupted(ctx), ctx.as_ptr(), process);
    if setting!(introduces) != 0 && process.first_samples < SAMPLES_TO_INTRODUCE {
        let is_due = process.first_samples == SAMPLES_TO_INTRODUCE - 1;
        process.first_samples += u16::from(!is_due || introduce(signal::NEW_PROGRAM_NS, PROGRAMS_APART_NS));
    }
    Some(())
}

#[inline(always)]
fn interrupted(ctx: &PerfEventContext) -> Mode {
    // A context is read only at fixed offsets: that of x86-64, or that of arm64.
    let address = if setting!(layout.regs_ip) == 16 * 8 { register::<16>(ctx.ctx) } else { register::<32>(ctx.ctx) };
    if address < 0 { Mode::Kernel } else { Mode::User }
}

/// Not inlined, or LLVM would make one read of the two.
#[inline(never)]
fn register<const INDEX: usize>(ctx: *mut bpf_perf_event_data) -> i64 {
    // SAFETY: the context starts with the interrupted registers, and the verifier checks the offset.
    unsafe { ctx.cast::<i64>().add(INDEX).read_volatile() }
}
