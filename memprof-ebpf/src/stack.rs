//! Takes a thread's stack and sends it, or counts it.

use core::ffi::c_void;
use core::mem::offset_of;

use aya_ebpf::bindings::{BPF_F_USER_STACK, BPF_NOEXIST};
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{HashMap, PerCpuArray};
use memprof_common::{
    COUNT_PERIOD_NS, Count, Loss, MAX_CHAIN, MAX_STACK_PAGES, OTHER_STACK_PAGES, Process, REGISTER_WORDS,
    SPLIT_STACK_BYTES, STACK_PAGE, Sample, UPPER_PAGES, context, kind, language, mix, signal, slot, user_stack,
};

use crate::kernel::{Task, TypedTask, add, load, read, read_user, setting};
use crate::maps::{Entry, GAPS, PROGRAMS, RUNTIMES, Ring, count_loss, read_signal, ring, send};
use crate::script;

/// The programs that take stacks.
#[derive(Clone, Copy)]
pub enum Program {
    Sample,
    PageAlloc,
    PageFree,
    Switch,
    Sweep,
    Heap,
}

/// What the thread was running.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    User,
    Kernel,
}

#[repr(C)]
pub struct Scratch {
    pub sample: Sample,
    /// One more than the number of the program that is using it, or 0.
    busy: u32,
}

#[map]
static SCRATCH: PerCpuArray<Scratch> = PerCpuArray::with_max_entries(PROGRAMS, 0);

/// Repeats of the stacks that were walked on frame pointers. Each stack's first sample is in a ring.
#[map]
static COUNTS: HashMap<u64, Count> = HashMap::with_max_entries(1, 0);

const CHAIN_BYTES: u32 = (MAX_CHAIN * 8) as u32;
const PAGE: u64 = STACK_PAGE as u64;
/// The entry code pops its arguments, so the stack pointer can be a little above the top.
const ABOVE_TOP: u64 = 64;
/// Further below the top than this, the first thread is on another stack. Nothing else is mapped so near.
const MAX_STACK_DEPTH: u64 = 128 << 20;
/// arm64's link register. On x86-64 the word stays 0.
const LINK_REGISTER: usize = 30;

impl Scratch {
    /// Starts a sample that stands for `value` of the event in `slot`.
    #[inline(always)]
    pub fn claim(program: Program, slot: u32, value: u64, time_ns: u64) -> Option<&'static mut Self> {
        let scratch = SCRATCH.entry(program as u32)?;
        if load(&scratch.busy) != 0 {
            count_loss(Loss::Reentered, slot, value);
            return None;
        }
        scratch.busy = program as u32 + 1;
        let sample = &mut scratch.sample;
        (sample.kind, sample.slot, sample.value, sample.time_ns) = (kind::SAMPLE, slot, value, time_ns);
        (sample.enabled_ns, sample.running_ns, sample.count_key, sample.cgroup_id) = (0, 0, 0, 0);
        (sample.live_pages, sample.copied_pages, sample.kernel_len, sample.chain_len) = (0, 0, 0, 0);
        (sample.unread_pages, sample.leaf_callers, sample.block, sample.stack_depth) = (0, [0; 2], 0, 0);
        (sample.first_upper_page, sample.gap_bytes) = (0, 0);
        Some(scratch)
    }

    #[inline(always)]
    pub fn release(&mut self) {
        self.busy = 0;
    }

    /// Tells apart, without unwinding, the places in the programs that the running thread may be at.
    /// Only the low bits of an address count, which are the same in every process of a program.
    #[inline(always)]
    pub fn site(&mut self, process: &Process) -> u64 {
        let sample = &mut self.sample;
        locate(sample, TypedTask::current());
        let name = u128::from_ne_bytes(process.name);
        // SAFETY: the helper has no preconditions.
        let cgroup = unsafe { helper::bpf_get_current_cgroup_id() };
        let program = mix(mix(mix(cgroup, sample.slot.into()), name as u64), (name >> 64) as u64);
        if load(&sample.context) > context::OTHER_STACK {
            return program;
        }
        note_leaf_callers(sample);
        let [first, second] = core::mem::take(&mut sample.leaf_callers);
        let depth = if sample.stack_depth == 0 { user_register(setting!(layout.regs_sp)) } else { sample.stack_depth };
        let code = (user_register(setting!(layout.regs_ip)) % PAGE) | (sample.registers[LINK_REGISTER] % PAGE) << 12;
        mix(program, code | (first % PAGE) << 24 | (second % PAGE) << 36 | (depth % PAGE) << 48)
    }

    /// Completes the sample with the running thread's stack, and says whether it got out.
    #[inline(always)]
    pub fn send_current(&mut self, ctx: *mut c_void, process: &Process) -> bool {
        self.send_from(Mode::Kernel, ctx, process)
    }

    #[inline(always)]
    pub fn send_from(&mut self, mode: Mode, ctx: *mut c_void, process: &Process) -> bool {
        let sample = &mut self.sample;
        describe(sample, TypedTask::current(), process);
        // SAFETY: the helper has no preconditions.
        sample.cgroup_id = unsafe { helper::bpf_get_current_cgroup_id() };
        // The kernel's stack says what a page is for.
        let is_wanted = setting!(kernel_stack) != 0 || sample.slot == slot::PAGE_ALLOC && sample.block != 0;
        if is_wanted && mode == Mode::Kernel {
            sample.kernel_len = call_chain(ctx, &mut sample.kernel, 0);
        }
        let sent = send_user_stack(ctx, sample, self.busy - 1);
        if !sent {
            count_loss(Loss::RingFull, sample.slot, sample.value);
        }
        self.release();
        sent
    }
}

/// Fills in who the thread is, and all that [`locate`] does.
#[inline(never)]
pub fn describe(sample: &mut Sample, typed: TypedTask, process: &Process) {
    let task = typed.untyped();
    (sample.pid, sample.process_start_ns) = (process.pid, process.start_ns);
    (sample.tid, sample.process_name, sample.thread_name) = (task.tid(), task.leader().name(), task.name());
    locate(sample, typed);
}

/// Fills in the thread's user registers, and where its live stack lies.
#[inline(never)]
fn locate(sample: &mut Sample, typed: TypedTask) {
    let task = typed.untyped();
    let mm = task.mm();
    sample.kernel_tid = task.kernel_tid();
    sample.context = if task.never_runs_user_code() {
        context::KERNEL_THREAD
    } else if task.is_in_exec() {
        context::EXEC
    } else if mm == 0 || task.is_exiting() {
        context::EXIT
    } else if setting!(user_stack) == user_stack::NONE {
        context::NOT_TAKEN
    } else {
        let registers = typed.user_registers();
        let size = setting!(layout.regs_size).min(REGISTER_WORDS as u32 * 8);
        // SAFETY: the size is at most that of the field.
        unsafe { helper::bpf_probe_read_kernel(sample.registers.as_mut_ptr().cast(), size, registers as _) };
        let sp: u64 = read(registers, setting!(layout.regs_sp));
        sample.stack_base = sp.wrapping_sub(setting!(layout.red_zone).into()) & !(PAGE - 1);
        // glibc and musl put a thread's control block just above its stack.
        let thread_top: u64 = task.field(setting!(layout.task_thread_pointer));
        let main_top = read::<u64>(mm, setting!(layout.mm_start_stack)) + ABOVE_TOP;
        sample.thread_pointer = thread_top;
        sample.stack_depth = Some(main_top.wrapping_sub(sp))
            .filter(|&depth| depth < MAX_STACK_DEPTH && sample.kernel_tid == typed.kernel_pid())
            .unwrap_or(0);
        let in_reach = |top: u64| top >= sp && top - sample.stack_base < SPLIT_STACK_BYTES;
        let (context, top) = if in_reach(main_top) {
            (context::MAIN_STACK, main_top)
        } else if in_reach(thread_top) {
            (context::THREAD_STACK, thread_top)
        } else {
            (context::OTHER_STACK, sample.stack_base + OTHER_STACK_PAGES as u64 * PAGE - 1)
        };
        (sample.stack_top, sample.live_pages) = (top, ((top - sample.stack_base) / PAGE + 1) as u16);
        if usize::from(sample.live_pages) > MAX_STACK_PAGES {
            leave_gap(sample);
        }
        context
    };
}

/// Leaves out the middle of a stack that is too deep to copy.
#[inline(always)]
fn leave_gap(sample: &mut Sample) {
    let (base, pages) = (sample.stack_base, u64::from(sample.live_pages));
    let excess = pages - MAX_STACK_PAGES as u64;
    let fits =
        |&[start, end]: &[u64; 2]| start > base && end <= sample.stack_top && end.wrapping_sub(start) / PAGE >= excess;
    let known = GAPS.entry(sample.kernel_tid).map(|gap| *gap).filter(fits);
    (sample.first_upper_page, sample.gap_bytes, sample.gap_is_known) = match known {
        Some([start, end]) => ((start - base) / PAGE, end - start, 1),
        None => (MAX_STACK_PAGES as u64 - UPPER_PAGES, excess * PAGE, 0),
    };
    sample.live_pages = (pages - sample.gap_bytes / PAGE) as u16;
}

/// Has the kernel walk one of the running thread's stacks, and returns the number of frames.
#[inline(always)]
fn call_chain(ctx: *mut c_void, frames: &mut [u64; MAX_CHAIN], flags: u32) -> u16 {
    // SAFETY: the size is that of `frames`.
    frame_count(unsafe { helper::bpf_get_stack(ctx, frames.as_mut_ptr().cast(), CHAIN_BYTES, flags.into()) })
}

/// Has the kernel walk the kernel stack of a thread that is not running.
#[inline(always)]
pub fn kernel_chain_of(task: TypedTask, sample: &mut Sample) {
    // SAFETY: the size is that of the field.
    let bytes = unsafe { helper::bpf_get_task_stack(task.0, sample.kernel.as_mut_ptr().cast(), CHAIN_BYTES, 0) };
    sample.kernel_len = frame_count(bytes);
}

#[inline(always)]
fn frame_count(bytes_or_error: i64) -> u16 {
    ((bytes_or_error & !(bytes_or_error >> 63)) >> 3) as u16
}

#[inline(never)]
fn send_user_stack(ctx: *mut c_void, sample: &mut Sample, program: u32) -> bool {
    if load(&sample.context) > context::OTHER_STACK {
        return send(sample);
    }
    let runtime = if setting!(user_stack) == user_stack::COPY {
        RUNTIMES.entry(sample.pid).map(|runtime| &*runtime)
    } else {
        None
    };
    let go = runtime.filter(|runtime| runtime.language == language::GO).map(|runtime| &runtime.go);
    let is_chained = setting!(user_stack) == user_stack::FRAME_POINTERS
        || go.is_some_and(|go| (go.text_start..go.text_end).contains(&user_register(setting!(layout.regs_ip))));
    if is_chained || go.is_some() || sample.context == context::OTHER_STACK || sample.gap_bytes != 0 {
        sample.chain_len = call_chain(ctx, &mut sample.chain, BPF_F_USER_STACK);
    }
    if let Some(go) = go.filter(|go| go.callback_end != 0) {
        script::chain_over_callbacks(program, sample, go, user_register(setting!(layout.regs_fp)));
    }
    if is_chained {
        sample.context = context::FRAME_POINTERS;
        note_leaf_callers(sample);
        // A wait's length is not known yet, and a block of memory is followed on its own.
        return if sample.slot == slot::OFF_CPU || sample.slot == slot::HEAP_ALLOC || sample.block != 0 {
            send(sample)
        } else {
            count(sample)
        };
    }
    let has_room = match runtime {
        Some(runtime) if runtime.language == language::PYTHON => {
            script::send_python_frames(program, sample, &runtime.python)
        }
        Some(runtime) if runtime.go.g_offset != 0 => script::send_goroutine_frames(program, sample, &runtime.go),
        _ => true,
    };
    has_room && copy_live_pages(sample)
}

#[inline(always)]
fn user_register(offset: u32) -> u64 {
    read(TypedTask::current().user_registers(), offset)
}

#[inline(never)]
fn copy_live_pages(sample: &mut Sample) -> bool {
    // A reservation needs a constant size.
    match load(&sample.live_pages) {
        0..=2 => copy::<2>(sample),
        3..=4 => copy::<4>(sample),
        5..=6 => copy::<6>(sample),
        7..=8 => copy::<8>(sample),
        9..=16 => copy::<16>(sample),
        17..=32 => copy::<32>(sample),
        _ => copy::<MAX_STACK_PAGES>(sample),
    }
}

#[repr(C)]
struct Copied<const PAGES: usize> {
    sample: Sample,
    pages: [[u8; STACK_PAGE]; PAGES],
}

/// Copies the live stack straight into the ring, page by page, since a page never touched cannot be read.
#[inline(always)]
fn copy<const PAGES: usize>(sample: &mut Sample) -> bool {
    let ring: Ring = ring();
    let flags = ring.wake_flags();
    // SAFETY: the reservation is ours until it is submitted, and holds only integers.
    let Some(record) = (unsafe { ring.reserve::<Copied<PAGES>>().as_mut() }) else { return false };
    for (index, page) in record.pages.iter_mut().enumerate() {
        if index >= load(&sample.live_pages).into() {
            break;
        }
        sample.unread_pages |= read_user(page, sample.page_address(index as u64)) << index;
    }
    sample.copied_pages = sample.live_pages;
    // SAFETY: both are a `Sample`, and the reservation is not used again.
    unsafe {
        // Most samples have neither chain, and the two make up most of the bytes.
        let has_chains = load(&sample.kernel_len) | load(&sample.chain_len) != 0;
        let size = if has_chains { size_of::<Sample>() } else { offset_of!(Sample, kernel) } as u32;
        helper::bpf_probe_read_kernel((&raw mut record.sample).cast(), size, (&raw const *sample).cast());
        helper::bpf_ringbuf_submit((&raw mut *record).cast(), flags);
    }
    true
}

#[inline(always)]
fn note_leaf_callers(sample: &mut Sample) {
    if setting!(may_read_user) == 0 {
        return;
    }
    read_user(&mut sample.leaf_callers, user_register(setting!(layout.regs_sp)));
    let mm = Task::current().mm();
    let code = read(mm, setting!(layout.mm_start_code))..read(mm, setting!(layout.mm_end_code));
    for word in &mut sample.leaf_callers {
        if !code.contains(word) {
            *word = 0;
        }
    }
}

/// Counts a repeat in the map, or sends the first of its kind.
#[inline(always)]
fn count(sample: &mut Sample) -> bool {
    let key = hash(sample);
    if let Some(count) = COUNTS.entry(key) {
        add(&mut count.samples, 1);
        add(&mut count.value, sample.value);
        return true;
    }
    // With the map full, every sample goes through the ring.
    if COUNTS.insert(key, Count::default(), BPF_NOEXIST.into()).is_ok() {
        sample.count_key = key;
    }
    let sent = send(sample);
    if !sent {
        let _ = COUNTS.remove(key);
    }
    sent
}

/// Hashes everything that tells two samples apart. `bpf_get_stackid` would lose stacks to collisions.
#[inline(always)]
fn hash(sample: &Sample) -> u64 {
    let generation = read_signal(signal::GENERATION);
    // SAFETY: the helper has no preconditions.
    let cpu = unsafe { helper::bpf_get_smp_processor_id() };
    let name = u128::from_ne_bytes(sample.thread_name);
    let mut hash = mix(generation, sample.time_ns / COUNT_PERIOD_NS);
    hash = mix(hash, u64::from(sample.slot) << 56 | u64::from(cpu) << 32 | u64::from(sample.kernel_tid));
    hash = mix(mix(hash, sample.process_start_ns), sample.cgroup_id);
    hash = mix(mix(hash, name as u64), (name >> 64) as u64);
    hash = mix(mix(hash, sample.leaf_callers[0]), sample.leaf_callers[1]);
    hash = mix(hash, sample.registers[LINK_REGISTER]);
    hash = mix_chain(hash, &sample.kernel, sample.kernel_len);
    mix_chain(hash, &sample.chain, sample.chain_len) | 1
}

#[inline(never)]
fn mix_chain(mut hash: u64, frames: &[u64; MAX_CHAIN], len: u16) -> u64 {
    for (index, &frame) in frames.iter().enumerate() {
        // Reloaded, so that the verifier does not tell the loop's exits apart by what they imply of it.
        if index >= load(&len).into() {
            break;
        }
        hash = mix(hash, frame);
    }
    hash
}
