//! Stands in front of a program's allocator, counts every block, and passes a probe point for a few.
//!
//! It takes no lock, allocates nothing, and leaves `errno` as the allocator set it. With no probe
//! attached, the probe point is an empty function.
#![no_std]
#![expect(unsafe_code, reason = "it implements the C allocator interface")]
#![expect(clippy::missing_safety_doc, reason = "each function has the contract of the one that it stands in for")]

#[path = "../../memprof-common/src/heap.rs"]
#[expect(dead_code, reason = "the names are for the other side")]
mod abi;
mod c_family;
mod counter;
mod cpp_family;
mod next;
mod sampled;

use core::ffi::{c_int, c_void};

use next::Next;

/// The kernel emulates a `nop` under a probe, and it leaves the stack alone, so samples in the trap unwind.
#[unsafe(no_mangle)]
#[unsafe(naked)]
pub extern "C" fn memprof_heap_probe(call: &[u64; 4]) {
    core::arch::naked_asm!(".cfi_startproc", "nop", "ret", ".cfi_endproc")
}

/// Counts a new block, and samples it if its turn has come.
#[inline(always)]
fn allocated(block: *mut c_void, size: usize) -> *mut c_void {
    if !block.is_null() && counter::own().add(size as u64) {
        sample(block, size as u64);
    }
    block
}

#[cold]
#[inline(never)]
fn sample(block: *mut c_void, size: u64) {
    let weight = counter::own().draw(size);
    if weight != 0 {
        // Without room to remember it, its free would go unseen, and it would look like a leak.
        let address = if sampled::insert(block) { block as u64 } else { 0 };
        memprof_heap_probe(&[abi::ALLOCATED, address, size, weight]);
    }
}

/// To be called before the block goes back, since another thread may get its address at once.
#[inline(always)]
fn freeing(block: *mut c_void) {
    if sampled::may_hold(block) {
        forget(block);
    }
}

#[cold]
#[inline(never)]
fn forget(block: *mut c_void) {
    if sampled::remove(block) {
        memprof_heap_probe(&[abi::FREED, block as u64, 0, 0]);
    }
}

/// For a function that may be built on another of ours: counts its block unless that one has.
#[inline(always)]
fn allocated_by(size: usize, allocate: impl FnOnce() -> *mut c_void) -> *mut c_void {
    let counter = counter::own();
    let before = counter.blocks();
    let block = allocate();
    if counter.blocks() == before { allocated(block, size) } else { block }
}

extern "C" fn report_totals() {
    let [bytes, blocks] = counter::totals();
    memprof_heap_probe(&[abi::TOTALS, bytes, blocks, 0]);
}

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = report_totals;

#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = start;

static EXIT: Next<unsafe extern "C" fn(c_int) -> !> = Next::new(c"_exit");

extern "C" fn start() {
    // Now, since a child of `vfork` or a signal handler must not call the dynamic loader.
    EXIT.get();
    counter::follow_threads_and_forks();
}

/// Forked children mostly end this way, which runs no destructors.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn _exit(status: c_int) -> ! {
    // A child of `vfork` would report its parent's.
    if counter::is_own_process() {
        report_totals();
    }
    // SAFETY: the caller's contract.
    EXIT.get().map_or_else(|| next::abort(), |exit| unsafe { exit(status) })
}

#[cfg(all(panic = "abort", not(test)))]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    next::abort()
}
