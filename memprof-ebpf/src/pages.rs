//! Counts every page that the target allocates and frees, and takes a stack every so many bytes.

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::PerCpuArray;
use aya_ebpf::programs::RawTracePointContext;
use memprof_common::{ByteSampler, slot};

use crate::filter;
use crate::kernel::{KernelDice, add, now_ns, setting};
use crate::maps::Entry;
use crate::stack::{Program, Scratch};

/// One sampler for allocations and one for frees. All processes share them, so that one which
/// allocates less than an interval in its whole life still has its fair chance.
#[map]
static PAGE_SAMPLERS: PerCpuArray<ByteSampler> = PerCpuArray::with_max_entries(2, 0);

#[raw_tracepoint(tracepoint = "mm_page_alloc")]
fn page_alloc(ctx: RawTracePointContext) -> u32 {
    // The tracepoint also fires for a failed allocation, with no page.
    if ctx.arg::<u64>(0) != 0 {
        count(&ctx, slot::PAGE_ALLOC, Program::PageAlloc);
    }
    0
}

#[raw_tracepoint(tracepoint = "mm_page_free")]
fn page_free(ctx: RawTracePointContext) -> u32 {
    count(&ctx, slot::PAGE_FREE, Program::PageFree);
    0
}

#[inline(always)]
fn count(ctx: &RawTracePointContext, slot: u32, program: Program) -> Option<()> {
    let process = filter::current()?;
    let direction = slot - slot::PAGE_ALLOC;
    let bytes = setting!(page_size) << (ctx.arg::<u64>(1) & 31);
    add(&mut process.page_bytes[direction as usize], bytes);
    let widens = setting!(page_interval_widens) != 0;
    let value = PAGE_SAMPLERS.entry(direction)?.pass(bytes, setting!(page_interval), widens, &mut KernelDice);
    if value != 0 {
        Scratch::claim(program, slot, value, now_ns())?.send_current(ctx.as_ptr(), process);
    }
    Some(())
}
