//! The set of sampled blocks that are still live. Every `free` asks it, so saying no takes one load.

use core::ffi::c_void;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU8, AtomicUsize};

const BUCKET_BITS: u32 = 15;
const BUCKETS: usize = 1 << BUCKET_BITS;

static COUNTS: [AtomicU8; BUCKETS] = [const { AtomicU8::new(0) }; BUCKETS];
/// A page of it takes memory only once it is used.
static BLOCKS: [[AtomicUsize; 8]; BUCKETS] = [const { [const { AtomicUsize::new(0) }; 8] }; BUCKETS];

#[inline(always)]
fn bucket(block: *mut c_void) -> usize {
    (block as usize).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - BUCKET_BITS)
}

#[inline(always)]
pub fn may_hold(block: *mut c_void) -> bool {
    COUNTS[bucket(block)].load(Relaxed) != 0
}

fn replace(bucket: usize, old: usize, new: usize) -> bool {
    BLOCKS[bucket]
        .iter()
        .any(|slot| slot.load(Relaxed) == old && slot.compare_exchange(old, new, Relaxed, Relaxed).is_ok())
}

/// Says whether there was room.
pub fn insert(block: *mut c_void) -> bool {
    let is_in = replace(bucket(block), 0, block as usize);
    COUNTS[bucket(block)].fetch_add(is_in.into(), Relaxed);
    is_in
}

/// Says whether it was there.
pub fn remove(block: *mut c_void) -> bool {
    let was_in = !block.is_null() && replace(bucket(block), block as usize, 0);
    if was_in {
        COUNTS[bucket(block)].fetch_sub(1, Relaxed);
    }
    was_in
}
