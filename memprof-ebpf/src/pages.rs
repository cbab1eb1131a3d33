//! Counts every page that the target allocates and frees, takes a stack every so many bytes, and
//! reports when a sampled page is freed or moved, by whomever.

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::{Array, LruHashMap, PerCpuArray};
use aya_ebpf::programs::RawTracePointContext;
use memprof_common::{
    ByteSampler, Dice, FIXED_SAMPLERS, ORDER_BITS, Process, Quota, SPREAD_SAMPLERS, kind, signal, slot, widening,
};

use crate::filter;
use crate::kernel::{KernelDice, SETTINGS, Task, TypedTask, add, load, now_ns, setting, since_boot_ns};
use crate::maps::{Entry, notify, read_signal, ring};
use crate::moves::{copy_of, note_huge_page};
use crate::stack::{Program, Scratch};

const MIGRATE_MOVABLE: u64 = 1;
/// That of the smallest huge page.
const HUGE_ORDER: u64 = 2;
/// Of a larger block, only this many words' worth of pages is followed.
const MAX_WORDS: u64 = 33;
const CPU_QUOTA: Quota = Quota { samples: 64, period_ns: 100_000_000, max_doublings: 12 };
/// A leak of a mebibyte a minute stays within it. A sample that is live at some moment counts in full, however
/// little its site holds, so at the default interval none grows past 32 MiB.
const SITE_QUOTA: Quota = Quota { samples: 16, period_ns: 180_000_000_000, max_doublings: 7 };
/// Short-lived commands take pages at so many sites that none reaches its quota, and they hold no slow leak.
const YOUTH_NS: u64 = 1_000_000_000;
const YOUNG_INTERVALS: u64 = 4;
const ONE_IN_A_CROWD: u32 = 8;
/// Heavier samples are few, and would grow too coarse.
const MAX_THINNED_BYTES: u64 = 4 << 20;

/// One sampler for allocations and one for frees, then the same for young processes, then the agent's for allocations.
/// All processes share them, so that one which allocates less than an interval in its whole life still has its fair chance.
#[map]
static PAGE_SAMPLERS: PerCpuArray<ByteSampler> = PerCpuArray::with_max_entries(1, 0);

/// By site, the samplers that pick among what those have picked.
#[map]
static SITE_SAMPLERS: LruHashMap<u64, ByteSampler> = LruHashMap::with_max_entries(1, 0);

/// One bit for each page of the machine, set while the page belongs to a sampled block. User space knows whose it is.
#[map]
static SAMPLED_PAGES: Array<u64> = Array::with_max_entries(1, 0);

/// The pages that a tracepoint speaks of, by their place in the kernel's table of all pages.
#[derive(Clone, Copy)]
struct Pages {
    first: u64,
    count: u64,
}

impl Pages {
    #[inline(always)]
    fn of(ctx: &RawTracePointContext) -> Self {
        let (page, size) = (ctx.arg::<u64>(0), u64::from(setting!(layout.page_struct_size)));
        // The usual size needs no division.
        Self { first: if size == 64 { page >> 6 } else { page / size.max(1) }, count: 1 << (ctx.arg::<u64>(1) & 31) }
    }
}

/// What to do with a block's bits. They are the block's alone, so adding and subtracting set and clear them.
const TEST: u32 = 0;
const SET: u32 = 1;
const CLEAR: u32 = 2;

/// Returns whether any of the pages that lie in `first`'s word was sampled.
#[inline(always)]
fn on_word(first: u64, count: u64, action: u32) -> u32 {
    let Some(word) = SAMPLED_PAGES.entry((first >> 6) as u32 & setting!(page_words).wrapping_sub(1)) else {
        return 0;
    };
    let (mask, now) = (u64::MAX >> (64 - count.clamp(1, 64)) << (first & 63), load(word));
    match action {
        SET => add(word, mask & !now),
        CLEAR => add(word, (mask & now).wrapping_neg()),
        _ => {}
    }
    (mask & now != 0).into()
}

/// Global, so that the verifier follows its loop only once.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn on_block(first: u64, count: u64, action: u32) -> u32 {
    let (mut any, end) = (0, first + count);
    for index in 0..MAX_WORDS {
        let start = ((first & !63) + index * 64).max(first);
        if start >= end {
            break;
        }
        any |= on_block_word(start, end - start, action);
    }
    any
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn on_block_word(first: u64, count: u64, action: u32) -> u32 {
    on_word(first, count, action)
}

#[raw_tracepoint(tracepoint = "mm_page_alloc")]
fn page_alloc(ctx: RawTracePointContext) -> u32 {
    // The tracepoint also fires for a failed allocation, with no page.
    if ctx.arg::<u64>(0) != 0 {
        // Loaded apart, or the verifier would follow all the rest once for each size.
        // SAFETY: a context is the tracepoint's arguments.
        if load(unsafe { &*ctx.as_ptr().cast::<u64>().add(1) }) >= HUGE_ORDER && is_movable(&ctx) {
            let Pages { first, count } = Pages::of(&ctx);
            note_huge_page(first, count);
        }
        allocated(&ctx);
    }
    0
}

#[inline(always)]
fn is_movable(ctx: &RawTracePointContext) -> bool {
    ctx.arg::<u64>(3) as u32 as u64 == MIGRATE_MOVABLE
}

#[inline(always)]
fn allocated(ctx: &RawTracePointContext) -> Option<()> {
    let (process, scratch) = count(ctx, slot::PAGE_ALLOC, Program::PageAlloc)?;
    let (pages, follows) = (Pages::of(ctx), setting!(follows_pages) != 0);
    if follows {
        (scratch.sample.block, scratch.sample.block_size) = (pages.first, pages.count);
        scratch.sample.is_movable = is_movable(ctx).into();
    }
    if scratch.send_current(ctx.as_ptr(), process) && follows {
        on_block(pages.first, pages.count, SET);
    }
    Some(())
}

#[raw_tracepoint(tracepoint = "mm_page_free")]
fn page_free(ctx: RawTracePointContext) -> u32 {
    if setting!(follows_pages) != 0 {
        let Pages { first, count } = Pages::of(&ctx);
        if (if count == 1 { on_word(first, 1, TEST) } else { on_block(first, count, TEST) }) != 0 {
            report_free(first, count, ctx.arg::<u64>(1) & 31);
        }
    }
    if setting!(samples_frees) != 0
        && let Some((process, scratch)) = count(&ctx, slot::PAGE_FREE, Program::PageFree)
    {
        scratch.send_current(ctx.as_ptr(), process);
    }
    0
}

#[inline(always)]
fn report_free(first: u64, count: u64, order: u64) {
    let copy = copy_of(first, count);
    let is_sent = if copy != 0 {
        notify(kind::PAGES_MOVED, None, first, copy << ORDER_BITS | order)
    } else {
        // Some kernels free an exiting process's memory before they report its exit.
        let ending = filter::current().filter(|_| Task::current().is_last_to_exit());
        notify(kind::PAGES_FREED, ending.as_deref(), first, count)
    };
    // If it is lost, the pages' next free tells.
    if is_sent {
        on_block(first, count, CLEAR);
        if copy != 0 {
            on_block(copy, count, SET);
        }
    }
}

/// Counts the pages if they are the target's doing, and starts a sample if their turn has come.
#[inline(always)]
fn count(
    ctx: &RawTracePointContext,
    slot: u32,
    program: Program,
) -> Option<(&'static mut Process, &'static mut Scratch)> {
    let task = TypedTask::current();
    let process = filter::running(task)?;
    // A raw tracepoint's arguments are on the stack, and an interrupt has a stack of its own.
    if !task.has_on_its_stack(ctx.as_ptr() as u64) {
        return None;
    }
    let direction = slot - slot::PAGE_ALLOC;
    let bytes = setting!(page_size) << (ctx.arg::<u64>(1) & 31);
    add(&mut process.page_bytes[direction as usize], bytes);
    // A sampler that a leak has to itself takes it exactly once an interval. Among churn, it is left to chance.
    let is_spread = direction == 0 && setting!(page_widening) == widening::BY_SITE;
    let sampler =
        if is_spread { FIXED_SAMPLERS + (task.user_position() >> 32) as u32 % SPREAD_SAMPLERS } else { direction };
    let mut value = pass_cpu(sampler, interval(direction), bytes);
    if value != 0 && setting!(page_widening) == widening::BY_SITE && since_boot_ns() < process.start_ns + YOUTH_NS {
        value = pass_cpu(2 + direction, interval(direction) * YOUNG_INTERVALS, value);
    }
    if value == 0 {
        return None;
    }
    let scratch = Scratch::claim(program, slot, value, now_ns())?;
    if setting!(page_widening) == widening::BY_SITE {
        scratch.sample.value = pass_site(direction, scratch.site(process), value);
    }
    if setting!(page_widening) != widening::NEVER {
        scratch.sample.value = pass_crowd(scratch.sample.value);
    }
    if load(&scratch.sample.value) == 0 {
        scratch.release();
        return None;
    }
    Some((process, scratch))
}

#[inline(always)]
fn interval(direction: u32) -> u64 {
    load(&SETTINGS.page_intervals[direction as usize & 1])
}

/// This and the next two are global, so that the verifier follows their branches only once.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn pass_cpu(sampler: u32, interval: u64, bytes: u64) -> u64 {
    let quota = if setting!(page_widening) == widening::BY_CPU { CPU_QUOTA } else { Quota { samples: 0, ..CPU_QUOTA } };
    PAGE_SAMPLERS.entry(sampler).map_or(0, |sampler| sampler.pass(bytes, interval, quota, &mut KernelDice))
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn pass_site(direction: u32, site: u64, bytes: u64) -> u64 {
    let first_sight = || SITE_SAMPLERS.insert(site, ByteSampler::default(), BPF_NOEXIST.into());
    let sampler = SITE_SAMPLERS.entry(site).or_else(|| first_sight().ok().and_then(|()| SITE_SAMPLERS.entry(site)));
    let Some(sampler) = sampler else { return bytes };
    let halvings = read_signal(signal::HALVINGS) & 15;
    sampler.pass(
        bytes,
        interval(direction) << halvings,
        Quota { period_ns: SITE_QUOTA.period_ns << halvings, ..SITE_QUOTA },
        &mut KernelDice,
    )
}

/// A burst of pages can fill a ring before user space gets a CPU. Fewer and heavier samples leave room.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn pass_crowd(bytes: u64) -> u64 {
    if bytes > MAX_THINNED_BYTES || ring().filled_bytes() < setting!(crowded_bytes) {
        bytes
    } else if KernelDice.random().is_multiple_of(ONE_IN_A_CROWD) {
        bytes * u64::from(ONE_IN_A_CROWD)
    } else {
        0
    }
}
