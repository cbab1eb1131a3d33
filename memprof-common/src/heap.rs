//! What the heap library tells memprof. The library is built without cargo, so this file depends on nothing.

/// The function on which the probe sits. Its argument points to four words: one of the calls below, and its values.
pub const PROBE: &str = "memprof_heap_probe";
/// A sampled block's address, its size, and the bytes that it stands for.
pub const ALLOCATED: u64 = 1;
/// The address of a sampled block.
pub const FREED: u64 = 2;
/// The address of the block that this process freed last, which a failed `realloc` has left in place after all.
pub const KEPT: u64 = 4;
/// All the bytes and all the blocks that the process has allocated, as it exits.
pub const TOTALS: u64 = 3;

/// An array of counters. The first word is the number of those in use after the first. Each of the
/// others starts with the bytes and the blocks that its threads have allocated.
pub const COUNTERS: &str = "memprof_heap_counters";
pub const COUNTER_BYTES: usize = 64;
pub const MAX_COUNTERS: usize = 16_384;

/// The environment variable that gives the bytes between samples.
pub const INTERVAL_VARIABLE: &core::ffi::CStr = c"MEMPROF_HEAP_INTERVAL";
pub const DEFAULT_INTERVAL: u64 = 512 << 10;
