//! What the BPF programs send. Every record starts with its kind.

use bytemuck::{Pod, Zeroable};

use crate::Process;

pub mod kind {
    pub const SAMPLE: u32 = 1;
    pub const THREAD_END: u32 = 2;
    pub const WOKE: u32 = 3;
    pub const SCRIPT_STACK: u32 = 4;
    pub const CODE: u32 = 5;

    // The rest are a `Notice`.
    /// The first page and the number of pages. It has a process only if that one is ending.
    pub const PAGES_FREED: u32 = 6;
    /// The address of a sampled block of the heap.
    pub const BLOCK_FREED: u32 = 7;
    pub const BLOCK_KEPT: u32 = 8;
    /// The bytes and the blocks.
    pub const HEAP_TOTALS: u32 = 9;
    pub const EXEC: u32 = 10;
    /// The process's last thread is exiting.
    pub const ENDING: u32 = 11;
    pub const OOM_KILL: u32 = 12;
    /// The first page, and that of the copy with the block's order below it.
    pub const PAGES_MOVED: u32 = 13;
}

/// The low bits that hold a block's order. A page's number leaves as many free.
pub const ORDER_BITS: u32 = 5;

/// What a thread was doing when it was sampled, as far as its stack is concerned.
pub mod context {
    /// On the process's first stack, whose top is known.
    pub const MAIN_STACK: u32 = 0;
    /// On a thread's stack, whose top is known.
    pub const THREAD_STACK: u32 = 1;
    /// On a coroutine's or signal stack, or too far from the top to copy it all.
    pub const OTHER_STACK: u32 = 2;
    /// Walked on frame pointers, with no bytes copied.
    pub const FRAME_POINTERS: u32 = 3;
    pub const EXEC: u32 = 4;
    pub const EXIT: u32 = 5;
    pub const KERNEL_THREAD: u32 = 6;
    /// User stacks are switched off.
    pub const NOT_TAKEN: u32 = 7;
}

/// The unit in which stacks are copied. It divides every page size.
pub const STACK_PAGE: usize = 4096;
/// The most pages of one stack that are copied.
pub const MAX_STACK_PAGES: usize = 64;
/// The pages that are copied of a stack whose top is not in reach.
pub const OTHER_STACK_PAGES: usize = 16;
/// A stack that is deeper than `MAX_STACK_PAGES` but no deeper than this may owe that to one large frame...
pub const SPLIT_STACK_BYTES: u64 = 2 << 20;
/// ...so this many of the pages are taken from its top.
pub const UPPER_PAGES: u64 = 16;
/// The kernel's own default limit on a call chain, `kernel.perf_event_max_stack`.
pub const MAX_CHAIN: usize = 127;
/// Enough words for the user registers of x86-64 and of arm64.
pub const REGISTER_WORDS: usize = 34;
/// Repeats of a stack are counted together within one such period.
pub const COUNT_PERIOD_NS: u64 = 1_000_000_000;

/// One stack of one event. `copied_pages` pages of the user stack follow it in the ring.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Sample {
    pub kind: u32,
    pub slot: u32,
    /// Process and thread id, in memprof's PID namespace.
    pub pid: u32,
    pub tid: u32,
    /// The thread id in the initial PID namespace.
    pub kernel_tid: u32,
    pub context: u32,
    pub time_ns: u64,
    pub process_start_ns: u64,
    pub cgroup_id: u64,
    /// Events, nanoseconds or bytes that this sample stands for.
    pub value: u64,
    /// How long the counter has been enabled, and how long it has been on the hardware.
    pub enabled_ns: u64,
    pub running_ns: u64,
    /// If not 0, repeats of this stack are counted in the map under this key.
    pub count_key: u64,
    /// If not 0, the block of pages or of the heap that is to be followed to its free.
    pub block: u64,
    /// In pages, or for the heap in bytes.
    pub block_size: u64,
    /// Whether the kernel can move these pages, as it can anonymous ones and the page cache.
    pub is_movable: u64,
    /// The bytes in use of the process's first stack; 0 if the thread is on another.
    pub stack_depth: u64,
    pub process_name: [u8; 16],
    pub thread_name: [u8; 16],
    /// The address of the first byte of the live stack's first page.
    pub stack_base: u64,
    /// The pages from this one on lie `gap_bytes` higher: of a very deep stack, only the two ends are copied.
    pub first_upper_page: u64,
    pub gap_bytes: u64,
    /// Whether the gap is one that user space has said holds no frames.
    pub gap_is_known: u64,
    pub stack_top: u64,
    pub thread_pointer: u64,
    /// One bit for each copied page that could not be read.
    pub unread_pages: u64,
    pub live_pages: u16,
    pub copied_pages: u16,
    pub kernel_len: u16,
    pub chain_len: u16,
    pub registers: [u64; REGISTER_WORDS],
    /// With frame pointers: the two words at the stack pointer, each only if it points into the
    /// program's code. One of them is the caller of a function that has not set up its frame.
    pub leaf_callers: [u64; 2],
    /// The kernel stack, innermost first.
    pub kernel: [u64; MAX_CHAIN],
    /// The user frame-pointer chain, innermost first.
    pub chain: [u64; MAX_CHAIN],
}

/// When a [`ThreadEnd`] was sent.
pub mod stage {
    /// The thread is exiting, and will still run for a moment.
    pub const EXITING: u32 = 0;
    /// The thread is gone and its figures are final.
    pub const THREAD_FREED: u32 = 1;
    /// As `THREAD_FREED`, for the last thread: the process's figures are final too.
    pub const PROCESS_FREED: u32 = 2;
}

/// A thread's time with the scheduler.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct ThreadEnd {
    pub kind: u32,
    pub stage: u32,
    /// Known only while exiting.
    pub tid: u32,
    pub kernel_tid: u32,
    pub time_ns: u64,
    pub start_ns: u64,
    pub ran_ns: u64,
    pub waited_ns: u64,
    pub process: Process,
}

/// The end of a block. Its stack is the `off-cpu` sample with this thread and `since_ns` as its time.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Woke {
    pub kind: u32,
    pub kernel_tid: u32,
    pub since_ns: u64,
    pub time_ns: u64,
    /// The blocked time that this block stands for.
    pub value: u64,
}

impl Sample {
    /// The address of one of the pages to copy.
    #[inline(always)]
    pub fn page_address(&self, index: u64) -> u64 {
        // All ones from the first upper page on. A branch would double the verifier's work for every page.
        let is_upper = (self.first_upper_page.wrapping_sub(index + 1) as i64 >> 63) as u64;
        self.stack_base.wrapping_add(index * STACK_PAGE as u64).wrapping_add(self.gap_bytes & is_upper)
    }
}

/// Something that happened, with two values whose meaning depends on the kind.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Notice {
    pub kind: u32,
    /// 0 if it has no process.
    pub pid: u32,
    pub process_start_ns: u64,
    pub time_ns: u64,
    pub first: u64,
    pub second: u64,
}

const _: () = assert!(size_of::<Notice>() == 40);
const _: () = assert!(size_of::<Sample>() == 2528);
const _: () = assert!(size_of::<ThreadEnd>() == 48 + size_of::<Process>());
const _: () = assert!(size_of::<Woke>() == 32);
const _: () = assert!(MAX_STACK_PAGES <= u64::BITS as usize);
