//! Sends the frames that are not on the native stack: CPython's, and a goroutine's during a cgo call.
//!
//! Each step is a global function, which the verifier checks once however often it is called.
//! Such a function takes only numbers, so it finds its state again by the program's number.

use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, PerCpuArray};
use memprof_common::{
    Code, GoLayout, MAX_CHAIN, MAX_PYTHON_THREADS, MAX_SCRIPT_FRAMES, Memory, PythonLayout, PythonWalk, Sample,
    ScriptStack, at_most, frame_kind, kind, mix, signal,
};

use crate::kernel::{UserMemory, load};
use crate::maps::{Entry, PROGRAMS, read_signal, send_bytes};

const THREAD_SLOTS: u32 = 4096;
const CODE_SLOTS: u32 = 16_384;
/// For this long, code at the same address and with the same globals is taken to be the same, unread.
const TRUST_NS: u64 = 100_000_000;
/// In Go's `g`, the top of its stack and its saved stack pointer.
const G_STACK_TOP: u64 = 8;
const G_SAVED_SP: u64 = 56;
/// The callback keeps the earlier value of that stack pointer at the bottom of its frame.
const CALLBACK_FRAME_BYTES: u64 = 24;

#[repr(C)]
struct State {
    walk: PythonWalk,
    go: GoLayout,
    frame_pointer: u64,
    stack: ScriptStack,
    code: Code,
}

#[map]
static SCRIPT_STATE: PerCpuArray<State> = PerCpuArray::with_max_entries(PROGRAMS, 0);

/// By a hash of the thread's id, the thread state that it had last time. It is checked before use.
#[map]
static THREAD_STATES: Array<u64> = Array::with_max_entries(THREAD_SLOTS, 0);

#[repr(C)]
struct Sent {
    key: u64,
    /// The two XORed, so that an entry which two CPUs wrote at once matches neither.
    key_and_place: u64,
    checked_ns: u64,
}

/// By where their code and globals are, functions that have been sent. One that is pushed out is sent again.
#[map]
static CODES_SENT: Array<Sent> = Array::with_max_entries(CODE_SLOTS, 0);

#[inline(always)]
fn begin(program: u32, sample: &Sample) -> Option<&'static mut State> {
    let state = SCRIPT_STATE.entry(program)?;
    (state.stack.kind, state.stack.kernel_tid, state.stack.time_ns) =
        (kind::SCRIPT_STACK, sample.kernel_tid, sample.time_ns);
    state.stack.len = 0;
    Some(state)
}

/// Calls a step until it returns 0, at most `limit` times.
#[inline(always)]
fn repeat(limit: usize, step: impl Fn() -> u32) {
    for _ in 0..limit {
        if step() == 0 {
            break;
        }
    }
}

#[inline(always)]
fn finish(state: &State) -> bool {
    let frames = at_most::<{ 2 * MAX_SCRIPT_FRAMES }>(load(&state.stack.len)).min(MAX_SCRIPT_FRAMES);
    frames == 0 || send_bytes((&raw const state.stack).cast(), ScriptStack::HEADER_BYTES + frames * 16)
}

/// Says whether all that there was got out.
#[inline(always)]
pub fn send_python_frames(program: u32, sample: &Sample, layout: &PythonLayout) -> bool {
    let (Some(state), Some(known)) = (begin(program, sample), THREAD_STATES.entry(sample.kernel_tid % THREAD_SLOTS))
    else {
        return false;
    };
    let walk = &mut state.walk;
    (walk.layout, walk.thread_pointer, walk.thread) = (*layout, sample.thread_pointer, *known);
    (walk.salt, state.code.pid) =
        (mix(mix(sample.process_start_ns, sample.pid.into()), read_signal(signal::SCRIPT_EPOCH)), sample.pid);
    if !walk.enter_thread(&UserMemory) {
        walk.start_search(&UserMemory);
        repeat(MAX_PYTHON_THREADS, || python_thread_step(program));
        *known = load(&walk.thread);
    }
    repeat(MAX_SCRIPT_FRAMES, || python_frame_step(program));
    finish(state)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn python_thread_step(program: u32) -> u32 {
    SCRIPT_STATE
        .entry(program)
        .is_some_and(|state| state.walk.next_thread(&UserMemory) && !state.walk.enter_thread(&UserMemory))
        .into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn python_frame_step(program: u32) -> u32 {
    let Some(state) = SCRIPT_STATE.entry(program).filter(|state| !state.walk.is_done()) else { return 0 };
    let Some(place) = state.walk.next_frame(&UserMemory, &mut state.stack) else { return 1 };
    let Some(sent) = CODES_SENT.entry(place as u32 % CODE_SLOTS) else { return 0 };
    let mut key = load(&sent.key);
    let is_known = key ^ sent.key_and_place == place;
    if !is_known || state.stack.time_ns.wrapping_sub(sent.checked_ns) > TRUST_NS {
        let known = core::mem::replace(&mut key, state.walk.identify(&UserMemory));
        if is_known && known == key
            || send_bytes((&raw const state.code).cast(), state.walk.describe(&UserMemory, key, &mut state.code))
        {
            *sent = Sent { key, key_and_place: key ^ place, checked_ns: state.stack.time_ns };
        }
    }
    state.walk.push_frame(&UserMemory, key, &mut state.stack);
    1
}

/// C code runs on the thread's own stack, from `system_sp` down. On its way there, Go leaves word of the
/// goroutine that called. Returns the frame pointer of that call.
#[inline(always)]
fn caller_of_c(layout: &GoLayout, system_sp: u64) -> u64 {
    let left_at = system_sp.wrapping_sub(16) & !15;
    let top = UserMemory.word(UserMemory.word(left_at + layout.caller_at) + G_STACK_TOP);
    top.wrapping_sub(UserMemory.word(left_at + layout.depth_at) + layout.record_below)
}

/// For a thread that may be in C: sends the frames of the goroutine that called it.
#[inline(always)]
pub fn send_goroutine_frames(program: u32, sample: &Sample, layout: &GoLayout) -> bool {
    let Some(state) = begin(program, sample) else { return false };
    let system_g = UserMemory.word(sample.thread_pointer.wrapping_add_signed(layout.g_offset));
    (state.go, state.frame_pointer) = (*layout, caller_of_c(layout, UserMemory.word(system_g + G_SAVED_SP)));
    repeat(MAX_CHAIN, || goroutine_step(program));
    finish(state)
}

/// Walks the sample's chain again, over the C code between a callback and the goroutine that called C.
#[inline(always)]
pub fn chain_over_callbacks(program: u32, sample: &mut Sample, layout: &GoLayout, frame_pointer: u64) {
    let Some(state) = begin(program, sample) else { return };
    (state.go, state.frame_pointer) = (*layout, frame_pointer);
    repeat(MAX_CHAIN - 1, || goroutine_step(program));
    for (address, frame) in sample.chain[1..].iter_mut().zip(&state.stack.frames) {
        *address = frame.key;
    }
    sample.chain_len = load(&state.stack.len) as u16 + 1;
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn goroutine_step(program: u32) -> u32 {
    let Some(state) = SCRIPT_STATE.entry(program).filter(|state| state.frame_pointer != 0) else { return 0 };
    let return_address = UserMemory.word(state.frame_pointer + 8);
    state.frame_pointer = UserMemory.word(state.frame_pointer);
    if (state.go.callback_start..state.go.callback_end).contains(&return_address) {
        state.frame_pointer =
            caller_of_c(&state.go, UserMemory.word(state.frame_pointer.wrapping_sub(CALLBACK_FRAME_BYTES)));
    }
    if return_address != 0 {
        state.stack.push(return_address, 0, frame_kind::GOROUTINE);
    }
    1
}
