//! Names one kernel address, when user space runs it. Asking the kernel takes microseconds, where
//! reading `/proc/kallsyms` takes tens of milliseconds, and it knows where each function ends.

use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::Array;
use aya_ebpf::programs::RawTracePointContext;
use memprof_common::KERNEL_NAME_BYTES;

use crate::maps::Entry;

#[map]
static KERNEL_NAME: Array<[u8; KERNEL_NAME_BYTES]> = Array::with_max_entries(1, 0);

static FORMAT: [u8; 4] = *b"%ps\0";

#[raw_tracepoint]
fn kernel_name(ctx: RawTracePointContext) -> u32 {
    let mut address: u64 = ctx.arg(0);
    if let Some(name) = KERNEL_NAME.entry(0) {
        let size = KERNEL_NAME_BYTES as u32;
        // SAFETY: the sizes are those of the buffers, and the format ends in a NUL.
        unsafe { helper::bpf_snprintf(name.as_mut_ptr().cast(), size, FORMAT.as_ptr().cast(), &raw mut address, 8) };
    }
    0
}
