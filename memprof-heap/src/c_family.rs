//! `malloc` and its relatives.

use core::ffi::{c_int, c_void};
use core::ptr::null_mut;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use crate::next::Next;
use crate::{abi, allocated, allocated_by, freeing, memprof_heap_probe, sampled};

type Block = *mut c_void;
const ENOMEM: c_int = 12;

/// Some dynamic loaders allocate while they look the real allocator up. They get this, and it is never reused.
static EARLY: [AtomicUsize; 512] = [const { AtomicUsize::new(0) }; 512];
static EARLY_WORDS: AtomicUsize = AtomicUsize::new(1);

#[cold]
fn early_block(size: usize) -> Block {
    let words = size.div_ceil(16).min(EARLY.len()) * 2;
    let start = EARLY_WORDS.fetch_add(words, Relaxed);
    let block = EARLY.get(start..start + words + 1).map(|words| words.as_ptr().cast_mut());
    block.map_or(null_mut(), |block| block.map_addr(|address| address.next_multiple_of(16)).cast())
}

#[inline(always)]
fn is_early(block: Block) -> bool {
    (block as usize).wrapping_sub(EARLY.as_ptr() as usize) < size_of_val(&EARLY)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn malloc(size: usize) -> Block {
    static NEXT: Next<unsafe extern "C" fn(usize) -> Block> = Next::new(c"malloc");
    // SAFETY: the caller's contract.
    NEXT.get().map_or_else(|| early_block(size), |malloc| allocated(unsafe { malloc(size) }, size))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn calloc(count: usize, size: usize) -> Block {
    static NEXT: Next<unsafe extern "C" fn(usize, usize) -> Block> = Next::new(c"calloc");
    let bytes = count.saturating_mul(size);
    // SAFETY: the caller's contract.
    NEXT.get().map_or_else(|| early_block(bytes), |calloc| allocated_by(bytes, || unsafe { calloc(count, size) }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn free(block: Block) {
    static NEXT: Next<unsafe extern "C" fn(Block)> = Next::new(c"free");
    freeing(block);
    if let Some(free) = NEXT.get().filter(|_| !is_early(block)) {
        // SAFETY: the caller's contract.
        unsafe { free(block) }
    }
}

/// It counts as a free and a new block of the whole new size.
#[inline(always)]
fn resized(block: Block, size: usize, resize: impl FnOnce() -> Block) -> Block {
    let was_sampled = sampled::may_hold(block) && sampled::remove(block);
    if was_sampled {
        memprof_heap_probe(&[abi::FREED, block as u64, 0, 0]);
    }
    let moved = allocated_by(size, resize);
    // After a failure the old block is still there.
    if was_sampled && moved.is_null() && size != 0 && sampled::insert(block) {
        memprof_heap_probe(&[abi::KEPT, block as u64, 0, 0]);
    }
    moved
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn realloc(block: Block, size: usize) -> Block {
    static NEXT: Next<unsafe extern "C" fn(Block, usize) -> Block> = Next::new(c"realloc");
    let realloc = NEXT.get().filter(|_| !is_early(block));
    // SAFETY: the caller's contract.
    realloc.map_or(null_mut(), |realloc| resized(block, size, || unsafe { realloc(block, size) }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn reallocarray(block: Block, count: usize, size: usize) -> Block {
    // SAFETY: the caller's contract. No allocator has room for the largest size, so an overflow fails as it should.
    unsafe { realloc(block, count.saturating_mul(size)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn posix_memalign(place: *mut Block, alignment: usize, size: usize) -> c_int {
    static NEXT: Next<unsafe extern "C" fn(*mut Block, usize, usize) -> c_int> = Next::new(c"posix_memalign");
    let mut error = ENOMEM;
    // SAFETY: the caller's contract. On success, `place` has been written.
    allocated_by(size, || unsafe {
        error = NEXT.get().map_or(ENOMEM, |allocate| allocate(place, alignment, size));
        if error == 0 { *place } else { null_mut() }
    });
    error
}

macro_rules! aligned {
    ($($name:ident $symbol:literal ($($alignment:ident,)? ; $size:ident),)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($alignment: usize,)? $size: usize) -> Block {
            static NEXT: Next<unsafe extern "C" fn($($alignment: usize,)? $size: usize) -> Block> = Next::new($symbol);
            // SAFETY: the caller's contract.
            NEXT.get().map_or(null_mut(), |allocate| allocated_by($size, || unsafe { allocate($($alignment,)? $size) }))
        }
    )*};
}

aligned! {
    aligned_alloc c"aligned_alloc" (alignment,; size),
    memalign c"memalign" (alignment,; size),
    valloc c"valloc" (; size),
    pvalloc c"pvalloc" (; size),
}
