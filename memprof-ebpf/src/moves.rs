//! Finds where the kernel has copied an anonymous page to, by the time that it frees the page.
//!
//! No tracepoint has both pages. What ties them together is the page's place: its mapping, and its index in that.

use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::{Array, PerCpuArray};
use aya_ebpf::programs::RawTracePointContext;
use memprof_common::{Dice, signal};

use crate::kernel::{KernelDice, Task, now_ns, read, setting};
use crate::maps::{Entry, SIGNALS};

/// The old page is freed at once, unless the thread has to wait for a CPU.
const MAX_AGE_NS: u64 = 1_000_000_000;
/// The bit of a page's mapping that says so.
const ANONYMOUS: u64 = 1;
/// Of a page table entry.
const ADDRESS_BITS: u64 = (1 << 48) - 1;
/// Where there are more, as on a large arm64 machine, the first few moves go unnoticed.
const MAX_CANDIDATES: u64 = 32;

/// Compaction and NUMA balancing map the copy, and then free the old page. This is that page table entry, and its time.
#[map]
static LAST_REMAPPED: PerCpuArray<[u64; 2]> = PerCpuArray::with_max_entries(1, 0);

/// khugepaged allocates a huge page, isolates the small ones that it is to replace, and frees those.
#[repr(C)]
struct Merge {
    thread: u64,
    huge_page: u64,
    pages: u64,
    /// Of the last of the small pages.
    place: [u64; 2],
    time_ns: u64,
}

#[map]
static LAST_MERGE: Array<Merge> = Array::with_max_entries(1, 0);

#[raw_tracepoint(tracepoint = "remove_migration_pte")]
fn page_remapped(ctx: RawTracePointContext) -> u32 {
    if let Some(last) = LAST_REMAPPED.entry(0) {
        *last = [ctx.arg(1), now_ns()];
    }
    0
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn note_huge_page(first: u64, pages: u64) -> u32 {
    if Task::current().never_runs_user_code()
        && let Some(merge) = LAST_MERGE.entry(0)
    {
        (merge.thread, merge.huge_page, merge.pages, merge.time_ns) = (Task::current().0, first, pages, 0);
    }
    0
}

#[raw_tracepoint(tracepoint = "mm_collapse_huge_page_isolate")]
fn pages_isolated(ctx: RawTracePointContext) -> u32 {
    if let Some(merge) = LAST_MERGE.entry(0).filter(|merge| merge.thread == Task::current().0) {
        (merge.place, merge.time_ns) = (read(ctx.arg(0), setting!(layout.page_mapping)), now_ns());
    }
    0
}

#[inline(always)]
fn place_of(page: u64) -> [u64; 2] {
    read(page.wrapping_mul(setting!(layout.page_struct_size).into()), setting!(layout.page_mapping))
}

/// For a block that is being freed, the first page of its copy, or 0. Global, so that the verifier follows it only once.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn copy_of(first: u64, count: u64) -> u64 {
    let ([mapping, index], now_ns) = (place_of(first), now_ns());
    let Some((merge, &mut [entry, remapped_ns])) = LAST_MERGE.entry(0).zip(LAST_REMAPPED.entry(0)) else { return 0 };
    let is_recent = |time_ns: u64| mapping & ANONYMOUS != 0 && now_ns.wrapping_sub(time_ns) < MAX_AGE_NS;
    let is_merged = merge.place[0] == mapping && merge.place[1].wrapping_sub(index) < merge.pages;
    if is_recent(merge.time_ns) && is_merged && merge.thread == Task::current().0 {
        merge.huge_page + (index & (merge.pages - 1) & count.wrapping_neg())
    } else if is_recent(remapped_ns) {
        remapped_copy(first, ((entry & ADDRESS_BITS) / setting!(page_size).max(1)) & count.wrapping_neg())
    } else {
        0
    }
}

/// The first time, the number of a frame's page has to be searched for. The frame gives its low bits.
#[inline(always)]
fn remapped_copy(page: u64, frame: u64) -> u64 {
    let Some(offset) = SIGNALS.entry(signal::PAGE_OF_FRAME_ZERO) else { return 0 };
    if *offset != 0 {
        return if_copy(frame.wrapping_add(*offset), page);
    }
    let (alignment, reach) = (u64::from(setting!(page_table_alignment)), u64::from(setting!(page_table_reach)));
    let lowest = (page & alignment.wrapping_neg() | frame & alignment.wrapping_sub(1)).wrapping_sub(reach * alignment);
    let (mut copy, candidates, start) = (0, 2 * reach + 1, u64::from(KernelDice.random()));
    for step in 0..candidates.min(MAX_CANDIDATES) {
        copy |= if_copy(lowest.wrapping_add((start + step) % candidates * alignment), page);
    }
    if copy != 0 {
        *offset = copy.wrapping_sub(frame);
    }
    copy
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn if_copy(candidate: u64, page: u64) -> u64 {
    let ([mapping, index], own) = (place_of(candidate), place_of(page));
    if candidate != page && mapping == own[0] && index == own[1] { candidate } else { 0 }
}
