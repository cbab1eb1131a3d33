//! The values of the maps that both sides touch.

use bytemuck::{Pod, Zeroable};

/// A process of the target, under its id in the initial PID namespace.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Process {
    /// Its id in memprof's PID namespace.
    pub pid: u32,
    /// 0 for the launched command until its exec: before that it runs memprof's code.
    pub active: u16,
    /// How often its present program has been sampled, until user space has been woken for it.
    pub first_samples: u16,
    /// Stands for the root directory that user space knows it to have.
    pub root: u64,
    /// Since boot, as `/proc` has it.
    pub start_ns: u64,
    /// Exact bytes of pages that it allocated, and that it freed.
    pub page_bytes: [u64; 2],
    pub name: [u8; 16],
}

/// Samples, and what they stand for.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Count {
    pub samples: u64,
    pub value: u64,
}

/// Entries of the map of single words that change during a recording.
pub mod signal {
    /// Changes when addresses take on a new meaning, so that counted stacks start afresh.
    pub const GENERATION: u32 = 0;
    /// When a thread last blocked without its stack being taken.
    pub const BLOCK_SKIPPED_NS: u32 = 1;
    /// How often the rate of every event is halved.
    pub const HALVINGS: u32 = 2;
    /// Changes when user space is about to forget Python's functions, so that they are sent again.
    pub const SCRIPT_EPOCH: u32 = 3;
    /// When user space was last woken for a new program, and for a new container.
    pub const NEW_PROGRAM_NS: u32 = 4;
    pub const NEW_CONTAINER_NS: u32 = 5;
    /// The place of frame 0 in the kernel's table of all pages, once it has been found.
    pub const PAGE_OF_FRAME_ZERO: u32 = 6;
    pub const COUNT: u32 = 7;
}

/// A block this long always counts in full: user space fetches its stack if the switch did not take it.
pub const LONG_BLOCK_NS: u64 = 100_000_000;
/// The age at which a block's stack is fetched. The rest of [`LONG_BLOCK_NS`] is user space's slack.
pub const FETCH_BLOCK_NS: u64 = 20_000_000;

/// A thread's latest block.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Block {
    /// 0 while the thread is not blocked.
    pub since_ns: u64,
    /// The stack was taken at the switch with a chance of one in this many; 0 if it was not taken.
    pub one_in: u32,
    pub has_stack: u32,
}

impl Block {
    /// The blocked time that this block stands for if it ends now.
    #[inline(always)]
    pub fn value(&self, now_ns: u64) -> u64 {
        let length = now_ns.saturating_sub(self.since_ns);
        if length >= LONG_BLOCK_NS { length } else { length * u64::from(self.one_in) }
    }
}

/// Room for a kernel symbol's name and its module's.
pub const KERNEL_NAME_BYTES: usize = 576;

const _: () = assert!(size_of::<Process>() == 56);
const _: () = assert!(size_of::<Count>() == 16);
const _: () = assert!(size_of::<Block>() == 16);
