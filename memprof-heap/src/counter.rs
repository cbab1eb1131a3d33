//! Each thread's counts, and its place in the stream of bytes that samples are drawn from.
//!
//! The stream is cut into strata of one interval, with one random point in each. A block that takes
//! in a point stands for the whole stratum. A block of an interval or more stands for itself.

use core::arch::{asm, global_asm};
use core::ffi::{c_char, c_int, c_uint, c_void};
use core::ptr::null;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64};

use crate::abi::{COUNTER_BYTES, DEFAULT_INTERVAL, INTERVAL_VARIABLE, MAX_COUNTERS};
use crate::next::Next;

/// Only its thread writes to it, so plain loads and stores do. It outlives the thread, and passes to another.
#[repr(C, align(64))]
pub struct Counter {
    bytes: AtomicU64,
    blocks: AtomicU64,
    /// The value of `bytes` past which lies the next point, and that at which its stratum ends.
    point: AtomicU64,
    stratum_end: AtomicU64,
    random: AtomicU64,
    is_taken: AtomicBool,
}

const _: () = assert!(size_of::<Counter>() == COUNTER_BYTES);

#[unsafe(export_name = "memprof_heap_counters")]
// SAFETY: zero is a valid value of every atomic.
static COUNTERS: [Counter; MAX_COUNTERS] = unsafe { core::mem::zeroed() };
static INTERVAL: AtomicU64 = AtomicU64::new(DEFAULT_INTERVAL);
static PID: AtomicI32 = AtomicI32::new(0);
/// One more than the key whose destructor frees a thread's counter, or 0.
static KEY: AtomicU32 = AtomicU32::new(0);

type Callback = Option<extern "C" fn()>;
static SET_SPECIFIC: Next<unsafe extern "C" fn(c_uint, *const Counter) -> c_int> = Next::new(c"pthread_setspecific");

unsafe extern "C" {
    fn getenv(name: *const c_char) -> *const c_char;
    safe fn getpid() -> c_int;
}

#[repr(C)]
struct ThreadLocal {
    counter: *const Counter,
    is_searching: bool,
}

// Stable Rust has no thread-local variable that is reached without a call, and that call may allocate.
global_asm!(
    ".pushsection .tbss,\"awT\",%nobits",
    ".p2align 3",
    ".globl memprof_heap_local",
    ".hidden memprof_heap_local",
    "memprof_heap_local: .zero 16",
    ".popsection"
);

#[inline(always)]
fn local() -> *mut ThreadLocal {
    let address;
    // SAFETY: this only adds the variable's offset, from the GOT, to the thread pointer.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov {0}, fs:0", "add {0}, [rip + memprof_heap_local@GOTTPOFF]", out(reg) address, options(nostack, pure, nomem));
        #[cfg(target_arch = "aarch64")]
        asm!(
            "adrp {0}, :gottprel:memprof_heap_local",
            "ldr {0}, [{0}, #:gottprel_lo12:memprof_heap_local]",
            "mrs {1}, tpidr_el0",
            "add {0}, {0}, {1}",
            out(reg) address,
            out(reg) _,
            options(nostack, pure, nomem)
        );
    }
    address
}

/// Notes whether this thread is inside the dynamic loader on this library's behalf, and returns whether it was.
pub fn set_searching(is_searching: bool) -> bool {
    // SAFETY: the variable is this thread's.
    unsafe { (&raw mut (*local()).is_searching).replace(is_searching) }
}

#[inline(always)]
pub fn own() -> &'static Counter {
    // SAFETY: the variable is this thread's, and is null or points into `COUNTERS`.
    unsafe { (*local()).counter.as_ref() }.unwrap_or_else(claim)
}

fn in_use() -> impl Iterator<Item = &'static Counter> {
    COUNTERS.iter().skip(1).take(COUNTERS[0].bytes.load(Relaxed) as usize)
}

#[cold]
#[inline(never)]
fn claim() -> &'static Counter {
    // Past the limit, threads share the last counter and may lose some of each other's counts.
    let free = COUNTERS
        .iter()
        .enumerate()
        .skip(1)
        .find(|(_, counter)| !counter.is_taken.load(Relaxed) && !counter.is_taken.swap(true, Acquire));
    let (index, counter) = free.unwrap_or((MAX_COUNTERS - 1, &COUNTERS[MAX_COUNTERS - 1]));
    if COUNTERS[0].bytes.fetch_max(index as u64, Relaxed) == 0 {
        read_interval();
    }
    if counter.stratum_end.load(Relaxed) == 0 {
        counter.random.store((&raw const *counter) as u64 ^ (getpid() as u64) << 32, Relaxed);
        counter.next_stratum();
    }
    // SAFETY: the variable is this thread's, and the key is valid once it is set.
    unsafe {
        (*local()).counter = counter;
        if let Some(key) = KEY.load(Relaxed).checked_sub(1) {
            SET_SPECIFIC.get().map(|set| set(key, counter));
        }
    }
    counter
}

fn read_interval() {
    // SAFETY: the name ends in a NUL, and so does a value.
    let value = unsafe { getenv(INTERVAL_VARIABLE.as_ptr()).as_ref().map(|text| core::ffi::CStr::from_ptr(text)) };
    let digit = |number: u64, byte: &u8| {
        number.checked_mul(10)?.checked_add(byte.checked_sub(b'0').filter(|&digit| digit < 10)?.into())
    };
    if let Some(interval @ 1..) = value.and_then(|text| text.to_bytes().iter().try_fold(0, digit)) {
        INTERVAL.store(interval.min(1 << 31), Relaxed);
    }
}

pub fn follow_threads_and_forks() {
    static CREATE_KEY: Next<unsafe extern "C" fn(&mut c_uint, extern "C" fn(&Counter)) -> c_int> =
        Next::new(c"pthread_key_create");
    // glibc has only the first, and musl only the second, which ignores the last argument.
    static AT_FORK: [Next<unsafe extern "C" fn(Callback, Callback, Callback, *const c_void) -> c_int>; 2] =
        [Next::new(c"__register_atfork"), Next::new(c"pthread_atfork")];

    extern "C" fn thread_ended(counter: &Counter) {
        // SAFETY: the variable is this thread's.
        unsafe { (*local()).counter = null() };
        counter.is_taken.store(false, Release);
    }

    /// A child's totals start from nothing.
    extern "C" fn forked() {
        PID.store(getpid(), Relaxed);
        for counter in in_use() {
            [&counter.bytes, &counter.blocks, &counter.stratum_end].into_iter().for_each(|word| word.store(0, Relaxed));
            counter.is_taken.store(false, Relaxed);
        }
        // SAFETY: the variable is this thread's.
        unsafe { (*local()).counter = null() };
    }

    PID.store(getpid(), Relaxed);
    let mut key = 0;
    // SAFETY: the callbacks have the types that these functions take, and stay loaded.
    unsafe {
        if SET_SPECIFIC.get().is_some() && CREATE_KEY.get().is_some_and(|create| create(&mut key, thread_ended) == 0) {
            KEY.store(key + 1, Relaxed);
        }
        AT_FORK.iter().find_map(Next::get).map(|register| register(None, None, Some(forked), null()));
    }
}

pub fn is_own_process() -> bool {
    PID.load(Relaxed) == getpid()
}

pub fn totals() -> [u64; 2] {
    in_use().fold([0, 0], |[bytes, blocks], counter| [bytes + counter.bytes.load(Relaxed), blocks + counter.blocks()])
}

#[inline(always)]
fn increase(word: &AtomicU64, amount: u64) -> u64 {
    let sum = word.load(Relaxed).wrapping_add(amount);
    word.store(sum, Relaxed);
    sum
}

impl Counter {
    #[inline(always)]
    pub fn blocks(&self) -> u64 {
        self.blocks.load(Relaxed)
    }

    /// Says whether [`Self::draw`] has to look at the block.
    #[inline(always)]
    pub fn add(&self, size: u64) -> bool {
        increase(&self.blocks, 1);
        (increase(&self.bytes, size) > self.point.load(Relaxed)) | (size >= INTERVAL.load(Relaxed))
    }

    /// The bytes that the latest block stands for.
    pub fn draw(&self, size: u64) -> u64 {
        let interval = INTERVAL.load(Relaxed);
        if size >= interval {
            increase(&self.point, size);
            increase(&self.stratum_end, size);
            return size;
        }
        let mut weight = 0;
        while self.bytes.load(Relaxed) > self.point.load(Relaxed) {
            weight += interval;
            self.next_stratum();
        }
        weight
    }

    fn next_stratum(&self) {
        let interval = INTERVAL.load(Relaxed);
        let state = increase(&self.random, 0x9e37_79b9_7f4a_7c15);
        let random = (state ^ state >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32;
        self.point.store(self.stratum_end.load(Relaxed) + ((random * interval) >> 32), Relaxed);
        increase(&self.stratum_end, interval);
    }
}
