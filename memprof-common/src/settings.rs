//! Load-time constants. The verifier sees their values, so what is switched off costs nothing.

use bytemuck::{Pod, Zeroable};

/// Which processes are sampled.
pub mod scope {
    /// The children of one thread, from their exec on, with their descendants.
    pub const COMMAND: u32 = 0;
    /// The listed processes, with their descendants.
    pub const LISTED: u32 = 1;
    /// Whatever runs in one cgroup or below it.
    pub const CGROUP: u32 = 2;
    /// Every process in memprof's PID namespace or below it.
    pub const ALL: u32 = 3;
}

/// How the user half of a stack is taken.
pub mod user_stack {
    pub const NONE: u32 = 0;
    /// Copy the live bytes, for user space to unwind.
    pub const COPY: u32 = 1;
    /// Walk frame pointers, and count repeats in a map.
    pub const FRAME_POINTERS: u32 = 2;
}

/// How the interval between the stacks of pages widens when they come too fast.
pub mod widening {
    pub const NEVER: u32 = 0;
    pub const BY_CPU: u32 = 1;
    /// Far sooner, but for each place in each program alone, so that churn hides no slow leak.
    pub const BY_SITE: u32 = 2;
}

/// The event that a sample belongs to.
pub mod slot {
    pub const CPU: u32 = 0;
    pub const PAGE_ALLOC: u32 = 1;
    pub const PAGE_FREE: u32 = 2;
    pub const OFF_CPU: u32 = 3;
    pub const HEAP_ALLOC: u32 = 4;
    /// This and the following slots go to perf counters, in the order asked for.
    pub const FIRST_COUNTER: u32 = 8;
    pub const COUNT: u32 = 32;
}

/// The samplers of pages that each CPU has, and the further ones over which the agent spreads allocations.
pub const FIXED_SAMPLERS: u32 = 4;
pub const SPREAD_SAMPLERS: u32 = 512;

/// The most ring buffers that the CPUs are spread over.
pub const MAX_RINGS: u32 = 8;

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Settings {
    pub cpu_period_ns: u64,
    /// For allocations, and for frees.
    pub page_intervals: [u64; 2],
    pub page_size: u64,
    /// A ring that holds this many bytes wakes user space.
    pub wake_bytes: u64,
    /// A ring that holds this many bytes takes only some of the stacks of pages.
    pub crowded_bytes: u64,
    pub page_widening: u32,
    pub scope: u32,
    /// The thread that launches the command, in memprof's PID namespace.
    pub launcher_tid: u32,
    /// The inode of memprof's PID namespace, or 0 in the initial one.
    pub pid_namespace: u32,
    pub user_stack: u32,
    pub kernel_stack: u32,
    /// 0 on kernels where reading user memory from an interrupt can hang the host.
    pub may_read_user: u32,
    /// The number of rings in use, less one. The number is a power of two.
    pub ring_mask: u32,
    /// Whether sampled pages are followed to their frees.
    pub follows_pages: u32,
    /// The words of the table that has one bit for each page: a power of two.
    pub page_words: u32,
    /// The number of pages to which the start of the kernel's table of all pages is aligned: a power of two.
    pub page_table_alignment: u32,
    /// How many of those a page is looked for away from its copy.
    pub page_table_reach: u32,
    /// Whether frees are counted and sampled where they happen.
    pub samples_frees: u32,
    /// Whether execs and exits are reported, which following memory needs.
    pub reports_lives: u32,
    /// Whether user space reads the rings so seldom that a new program has to wake it.
    pub introduces: u32,
    /// Whether diagnostics are sent. Their code takes longer to verify than all the rest.
    pub logs: u32,
    pub layout: Layout,
}

/// Byte offsets into the running kernel's structures, from its BTF.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Layout {
    pub task_state: u32,
    pub task_flags: u32,
    pub task_pid: u32,
    pub task_tgid: u32,
    pub task_mm: u32,
    pub task_group_leader: u32,
    pub task_thread_pid: u32,
    pub task_start_time: u32,
    pub task_start_boottime: u32,
    pub task_stack: u32,
    pub task_signal: u32,
    pub signal_live: u32,
    pub task_comm: u32,
    pub task_fs: u32,
    pub fs_root: u32,
    pub task_in_execve: u32,
    pub task_in_execve_mask: u32,
    pub task_runtime: u32,
    /// 0 where the kernel does not count the time spent waiting for a CPU.
    pub task_run_delay: u32,
    pub task_thread_pointer: u32,
    pub mm_start_stack: u32,
    pub mm_start_code: u32,
    pub mm_end_code: u32,
    pub pid_level: u32,
    pub pid_numbers: u32,
    pub pid_namespace_inum: u32,
    /// The bytes of `pt_regs` that hold user registers.
    pub regs_size: u32,
    pub regs_sp: u32,
    pub regs_ip: u32,
    pub regs_fp: u32,
    /// The first argument of a call.
    pub regs_argument: u32,
    /// The bytes of one entry of the table of all pages, `struct page`.
    pub page_struct_size: u32,
    /// The page's index in the mapping follows it.
    pub page_mapping: u32,
    /// The bytes below the stack pointer that a function may use.
    pub red_zone: u32,
}

const _: () = assert!(size_of::<Settings>() == 112 + size_of::<Layout>());
