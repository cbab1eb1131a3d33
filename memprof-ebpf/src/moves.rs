//! Finds where the kernel has moved a page to, as it does in compaction and NUMA balancing.
//!
//! No tracepoint has both pages. The kernel maps the new one, which tells its frame number, and then frees the old
//! one. An anonymous page and its copy have the same mapping and the same index in it, which confirms the pair.

use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::PerCpuArray;
use aya_ebpf::programs::RawTracePointContext;

use crate::kernel::{now_ns, read, setting};
use crate::maps::Entry;

/// The old page is freed at once. This only spares the search at other times.
const MAX_AGE_NS: u64 = 100_000_000;
/// The bit of a page's mapping that says so.
const ANONYMOUS: u64 = 1;

/// The page table entry of the last page that was moved, and when.
#[map]
static LAST_MOVE: PerCpuArray<[u64; 2]> = PerCpuArray::with_max_entries(1, 0);

#[raw_tracepoint(tracepoint = "remove_migration_pte")]
fn page_remapped(ctx: RawTracePointContext) -> u32 {
    if let Some(last) = LAST_MOVE.entry(0) {
        *last = [ctx.arg(1), now_ns()];
    }
    0
}

/// The mapping and the index.
#[inline(always)]
fn identity(page: u64) -> [u64; 2] {
    read(page.wrapping_mul(setting!(layout.page_struct_size).into()), setting!(layout.page_mapping))
}

/// For a block that is being freed, the first page of its copy, or 0. Global, so that the verifier follows it only once.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn copy_of(first: u64, count: u64) -> u64 {
    let Some(&mut [entry, time_ns]) = LAST_MOVE.entry(0) else { return 0 };
    if now_ns() - time_ns > MAX_AGE_NS || identity(first)[0] & ANONYMOUS == 0 {
        return 0;
    }
    // Where the table of all pages starts is not known, but it is aligned, so the frame number gives the low bits.
    let (alignment, reach) = (u64::from(setting!(page_table_alignment)), u64::from(setting!(page_table_reach)));
    let low_bits = (entry / setting!(page_size).max(1)) & alignment.wrapping_sub(1) & count.wrapping_neg();
    let lowest = (first & alignment.wrapping_neg() | low_bits).wrapping_sub(reach * alignment);
    let mut copy = 0;
    for step in 0..2 * reach + 1 {
        copy |= if_copy(lowest.wrapping_add(step * alignment), first);
    }
    copy
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn if_copy(candidate: u64, page: u64) -> u64 {
    let ([mapping, index], own) = (identity(candidate), identity(page));
    if candidate != page && mapping == own[0] && index == own[1] { candidate } else { 0 }
}
