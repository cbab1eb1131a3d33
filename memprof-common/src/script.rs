//! Frames that are not on the native stack, and how to read CPython's.
//!
//! The walk is written once, over any [`Memory`]: the BPF programs run it at each sample, and user
//! space runs it on threads that are blocked.

use bytemuck::{Pod, Zeroable};

use crate::mix;

/// The most frames of an interpreter in one stack, with the anchors between them.
pub const MAX_SCRIPT_FRAMES: usize = 512;
/// The most of a process's thread states that are searched for the sampled thread's.
pub const MAX_PYTHON_THREADS: usize = 1024;
pub const NAME_BYTES: usize = 256;
pub const FILE_BYTES: usize = 512;
pub const LINE_TABLE_BYTES: usize = 8192;

/// A process's memory.
pub trait Memory {
    /// Fills `place`, with zeros if the memory is not there.
    fn read(&self, place: &mut [u8], address: u64);

    #[inline(always)]
    fn word(&self, address: u64) -> u64 {
        let mut word = 0u64;
        self.read(bytemuck::bytes_of_mut(&mut word), address);
        word
    }
}

pub mod language {
    pub const PYTHON: u64 = 1;
    pub const GO: u64 = 2;
}

/// What the BPF programs are told of a process whose stacks need more than copying.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Runtime {
    pub language: u64,
    pub python: PythonLayout,
    pub go: GoLayout,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct GoLayout {
    /// The addresses of the Go code.
    pub text_start: u64,
    pub text_end: u64,
    /// The addresses of the function through which C calls Go.
    pub callback_start: u64,
    pub callback_end: u64,
    /// From the thread pointer to the variable that holds the running goroutine. 0 without cgo.
    pub g_offset: i64,
    /// Where a cgo call keeps, on the system stack, the calling goroutine and the depth of its stack.
    pub caller_at: u64,
    pub depth_at: u64,
    /// From that depth down to the frame record of the call.
    pub record_below: u64,
}

/// How the frames that one call of the interpreter runs are told from those of the call before.
pub mod entry {
    /// Each frame has a call of its own.
    pub const EVERY_FRAME: u32 = 0;
    /// The call's first frame has a flag.
    pub const FLAGGED: u32 = 1;
    /// The call puts a frame of its own on the native stack.
    pub const SHIM: u32 = 2;
}

/// Offsets into one CPython's structures.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct PythonLayout {
    /// The address of the pointer to the first interpreter.
    pub interpreters: u64,
    pub interpreter_next: u32,
    pub interpreter_threads: u32,
    pub thread_id: u32,
    /// Each call of the interpreter links a record on the native stack from here. 0 if it does not.
    pub thread_call: u32,
    pub call_previous: u32,
    /// The current frame is in the thread state at this offset...
    pub thread_frame: u32,
    /// ...or, if that is 0, in the call's record at this one.
    pub call_frame: u32,
    pub entry: u32,
    pub frame_previous: u32,
    pub frame_code: u32,
    pub frame_globals: u32,
    pub frame_instruction: u32,
    /// The byte with the flag or the owner. It and the fields above lie within `frame_bytes`.
    pub frame_mark: u32,
    pub frame_bytes: u32,
    pub code_name: u32,
    pub code_file: u32,
    pub code_lines: u32,
    pub code_first_line: u32,
    /// 0 where a frame holds its instruction's index, and not its address.
    pub code_instructions: u32,
    pub ascii_text: u32,
    pub other_text: u32,
    pub padding: u32,
}

pub mod frame_kind {
    /// `key` names a [`Code`].
    pub const PYTHON: u32 = 0;
    /// The frames since the last anchor run in the native frame that holds the stack address `key`.
    pub const ANCHOR: u32 = 1;
    /// `key` is a return address on a goroutine's stack.
    pub const GOROUTINE: u32 = 2;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct ScriptFrame {
    pub key: u64,
    pub instruction: u32,
    pub kind: u32,
}

/// Comes just before the sample of the same thread and time. Only the frames in use are sent.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct ScriptStack {
    pub kind: u32,
    pub kernel_tid: u32,
    pub time_ns: u64,
    pub len: u64,
    /// Innermost first.
    pub frames: [ScriptFrame; MAX_SCRIPT_FRAMES],
}

impl ScriptStack {
    pub const HEADER_BYTES: usize = 24;

    #[inline(always)]
    pub fn push(&mut self, key: u64, instruction: u32, kind: u32) {
        if let Some(frame) = self.frames.get_mut(self.len as usize) {
            *frame = ScriptFrame { key, instruction, kind };
            self.len += 1;
        }
    }
}

/// One Python function, sent when it is first seen: its process may be gone by the time that it is named.
/// Only the part of the line table that is in use is sent.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Code {
    pub kind: u32,
    pub pid: u32,
    pub key: u64,
    pub first_line: u32,
    /// 1 for the line table of Python 3.10.
    pub has_old_lines: u32,
    pub name_shape: TextShape,
    pub file_shape: TextShape,
    pub lines_len: u64,
    pub name: [u8; NAME_BYTES],
    pub file: [u8; FILE_BYTES],
    pub lines: [u8; LINE_TABLE_BYTES],
}

impl Code {
    pub const HEADER_BYTES: usize = size_of::<Self>() - LINE_TABLE_BYTES;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct TextShape {
    /// Bytes for each character: 1, 2 or 4.
    pub width: u32,
    pub bytes: u32,
}

const THREAD_NEXT: u64 = 8;
/// Of strings and of `bytes`.
const LENGTH: u64 = 16;
const STRING_STATE: u64 = 32;
const BYTES_DATA: u64 = 32;
const CODE_BYTES: usize = 144;
/// Owners from this one up are the interpreter's own frames.
const SHIM_OWNER: u64 = 3;
/// A thread's id is the address of its control block, which on arm64 lies just below the thread pointer.
const CONTROL_BLOCK_BYTES: u64 = 4096;

/// A walk in progress. Each step is small, so that the verifier has little to follow.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct PythonWalk {
    pub layout: PythonLayout,
    pub thread_pointer: u64,
    /// Tells this process's code objects from those at the same addresses in others.
    pub salt: u64,
    /// The thread state that is being tried, or that was found.
    pub thread: u64,
    interpreter: u64,
    call: u64,
    frame: u64,
    /// Of the current frame.
    code: u64,
    instruction: u64,
    mark: u64,
    /// The start of the structure that was read last.
    words: [u64; 32],
}

impl PythonWalk {
    /// Starts at the innermost frame of `self.thread`, if that is the sampled thread's state and has one.
    #[inline(always)]
    pub fn enter_thread(&mut self, memory: &impl Memory) -> bool {
        let (layout, thread) = (&self.layout, self.thread);
        let field = |base: u64, offset: u32| memory.word(base + u64::from(offset));
        if thread == 0 || self.thread_pointer.wrapping_sub(field(thread, layout.thread_id)) >= CONTROL_BLOCK_BYTES {
            return false;
        }
        self.call = if layout.thread_call == 0 { 0 } else { field(thread, layout.thread_call) };
        self.frame = if layout.thread_frame == 0 {
            field(self.call, layout.call_frame)
        } else {
            field(thread, layout.thread_frame)
        };
        self.frame != 0
    }

    #[inline(always)]
    pub fn start_search(&mut self, memory: &impl Memory) {
        (self.interpreter, self.thread, self.frame) = (memory.word(self.layout.interpreters), 0, 0);
    }

    /// Moves on to the next thread state, and says whether there may be one.
    #[inline(always)]
    pub fn next_thread(&mut self, memory: &impl Memory) -> bool {
        if self.thread != 0 {
            self.thread = memory.word(self.thread + THREAD_NEXT);
        } else if self.interpreter != 0 {
            self.thread = memory.word(self.interpreter + u64::from(self.layout.interpreter_threads));
            self.interpreter = memory.word(self.interpreter + u64::from(self.layout.interpreter_next));
        } else {
            return false;
        }
        true
    }

    #[inline(always)]
    pub fn is_done(&self) -> bool {
        self.frame == 0
    }

    #[inline(always)]
    fn load(&mut self, memory: &impl Memory, address: u64, bytes: usize) {
        let place = bytemuck::bytes_of_mut(&mut self.words);
        memory.read(&mut place[..bytes & 0xff], address);
    }

    /// The loaded bytes from `offset` to the end of their word.
    #[inline(always)]
    fn field(&self, offset: u32) -> u64 {
        self.words[(offset as usize / 8) & 31] >> (offset % 8 * 8)
    }

    /// Moves on to the next frame. If it is a Python function's, returns a hash of its code's and its globals'
    /// addresses, and [`Self::push_frame`] has to follow.
    #[inline(always)]
    pub fn next_frame(&mut self, memory: &impl Memory, stack: &mut ScriptStack) -> Option<u64> {
        let frame = self.frame;
        self.load(memory, frame, self.layout.frame_bytes as usize);
        self.frame = self.field(self.layout.frame_previous);
        self.mark = self.field(self.layout.frame_mark) & 0xff;
        if self.layout.entry == entry::SHIM && self.mark >= SHIM_OWNER {
            stack.push(frame, 0, frame_kind::ANCHOR);
            return None;
        }
        // The low bits of a reference say how it is counted.
        self.code = self.field(self.layout.frame_code) & !3;
        let (at, first) =
            (self.field(self.layout.frame_instruction), self.code + u64::from(self.layout.code_instructions));
        self.instruction = if self.layout.code_instructions == 0 { at } else { at.wrapping_sub(first) / 2 };
        Some(mix(mix(self.salt, self.code), self.field(self.layout.frame_globals)))
    }

    /// Reads the frame's code object, and returns its key. A freed one's address goes to the next, so the key takes in what it points to.
    #[inline(always)]
    pub fn identify(&mut self, memory: &impl Memory) -> u64 {
        self.load(memory, self.code, CODE_BYTES);
        let key =
            mix(mix(mix(self.salt, self.code), self.field(self.layout.code_name)), self.field(self.layout.code_file));
        mix(mix(key, self.field(self.layout.code_lines)), self.field(self.layout.code_first_line) & 0xffff_ffff)
    }

    #[inline(always)]
    pub fn push_frame(&mut self, memory: &impl Memory, key: u64, stack: &mut ScriptStack) {
        stack.push(key, self.instruction as u32, frame_kind::PYTHON);
        if self.layout.entry == entry::EVERY_FRAME || self.layout.entry == entry::FLAGGED && self.mark != 0 {
            stack.push(self.call, 0, frame_kind::ANCHOR);
            self.call = memory.word(self.call + u64::from(self.layout.call_previous));
        }
    }

    /// Fills in the function that was identified last, and returns how many of the record's bytes are in use.
    #[inline(always)]
    pub fn describe(&self, memory: &impl Memory, key: u64, code: &mut Code) -> usize {
        (code.kind, code.key) = (crate::kind::CODE, key);
        code.first_line = self.field(self.layout.code_first_line) as u32;
        code.has_old_lines = (self.layout.entry == entry::EVERY_FRAME).into();
        code.name_shape = self.text(memory, self.field(self.layout.code_name), &mut code.name);
        code.file_shape = self.text(memory, self.field(self.layout.code_file), &mut code.file);
        let lines = self.field(self.layout.code_lines);
        let len = at_most::<LINE_TABLE_BYTES>(memory.word(lines + LENGTH));
        memory.read(&mut code.lines[..len], lines + BYTES_DATA);
        code.lines_len = len as u64;
        Code::HEADER_BYTES + len
    }

    #[inline(always)]
    fn text<const BYTES: usize>(&self, memory: &impl Memory, string: u64, place: &mut [u8; BYTES]) -> TextShape {
        let state = memory.word(string + STRING_STATE);
        let (width, is_ascii) = (state >> 2 & 7, state >> 6 & 1 != 0);
        let len = at_most::<BYTES>(memory.word(string + LENGTH).wrapping_mul(width));
        memory.read(
            &mut place[..len],
            string + u64::from(if is_ascii { self.layout.ascii_text } else { self.layout.other_text }),
        );
        TextShape { width: width as u32, bytes: len as u32 }
    }
}

/// Less than `LIMIT`, a power of two. Older verifiers believe only the mask.
#[inline(always)]
pub fn at_most<const LIMIT: usize>(value: u64) -> usize {
    core::hint::black_box(value.min(LIMIT as u64 - 1)) as usize & (LIMIT - 1)
}

const _: () = assert!(size_of::<ScriptStack>() == ScriptStack::HEADER_BYTES + MAX_SCRIPT_FRAMES * 16);
const _: () = assert!(size_of::<Runtime>() == 168);
