//! CPython 3.10 to 3.14: where each keeps its frames.

use bytemuck::Zeroable;
use memprof_common::{
    Code, MAX_PYTHON_THREADS, MAX_SCRIPT_FRAMES, Memory, PythonLayout, PythonWalk, Sample, ScriptFrame, ScriptStack,
    entry, language, mix,
};

use super::{Exports, Found, Runtime};
use crate::process::Binary;
use crate::sys::errand::{self, Subject};
use crate::sys::memory;

pub const STATE: &str = "_PyRuntime";
/// Exported from 3.11 on.
pub const VERSION: &str = "Py_Version";
pub const SINCE_3_10: &str = "Py_NewRef";

pub struct Python;

impl Runtime for Python {
    fn recognise(&self, binary: &Binary, exports: &Exports) -> Option<Found> {
        let state = *exports.get(STATE)?;
        let minor = match exports.get(VERSION) {
            Some(&address) => binary
                .initial_value::<u32>(address)
                .filter(|version| version >> 24 == 3)
                .map(|version| version >> 16 & 0xff),
            None => exports.contains_key(SINCE_3_10).then_some(10),
        };
        Some(match minor.and_then(|minor| layout(minor, state, binary)) {
            Some(python) => Found::Readable(Box::new(memprof_common::Runtime {
                language: language::PYTHON,
                python,
                ..Zeroable::zeroed()
            })),
            None => Found::Unsupported(format!(
                "{} is Python {}, so it has only its native frames: memprof reads 3.10 to 3.14, built with the GIL",
                binary.path.display(),
                minor.map_or("3.9 or older".to_owned(), |minor| format!("3.{minor}"))
            )),
        })
    }
}

fn layout(minor: u32, state: u64, binary: &Binary) -> Option<PythonLayout> {
    let v3_10 = PythonLayout {
        interpreters: state.wrapping_add(32),
        interpreter_next: 0,
        interpreter_threads: 8,
        thread_id: 176,
        thread_call: 48,
        call_previous: 8,
        thread_frame: 24,
        call_frame: 0,
        entry: entry::EVERY_FRAME,
        frame_previous: 24,
        frame_code: 32,
        frame_globals: 48,
        frame_instruction: 96,
        frame_mark: 0,
        frame_bytes: 104,
        code_name: 112,
        code_file: 104,
        code_lines: 120,
        code_first_line: 40,
        code_instructions: 0,
        ascii_text: 48,
        other_text: 72,
        padding: 0,
    };
    let v3_11 = PythonLayout {
        interpreters: state.wrapping_add(40),
        interpreter_threads: 16,
        thread_id: 152,
        thread_call: 56,
        call_previous: 16,
        thread_frame: 0,
        call_frame: 8,
        entry: entry::FLAGGED,
        frame_previous: 48,
        frame_globals: 8,
        frame_instruction: 56,
        frame_mark: 68,
        frame_bytes: 72,
        code_name: 128,
        code_file: 112,
        code_lines: 136,
        code_first_line: 72,
        code_instructions: 184,
        ..v3_10
    };
    let v3_12 = PythonLayout {
        interpreter_threads: 72,
        thread_id: 136,
        call_frame: 0,
        entry: entry::SHIM,
        frame_previous: 8,
        frame_code: 0,
        frame_globals: 24,
        frame_mark: 70,
        code_first_line: 68,
        code_instructions: 192,
        ascii_text: 40,
        other_text: 56,
        ..v3_11
    };
    // From 3.13 on, the runtime's state starts with the offsets that move between builds.
    let self_described = |layout: PythonLayout| {
        let [cookie, _, is_free_threaded, _, _, first, _, _, next, threads]: [u64; 10] = binary.initial_value(state)?;
        let (interpreters, interpreter_next, interpreter_threads) =
            (state.wrapping_add(first), next as u32, threads as u32);
        let layout = PythonLayout {
            interpreters,
            interpreter_next,
            interpreter_threads,
            thread_id: 152,
            thread_call: 0,
            thread_frame: 72,
            ..layout
        };
        (cookie.to_ne_bytes() == *b"xdebugpy" && is_free_threaded == 0).then_some(layout)
    };
    match minor {
        10 => Some(v3_10),
        11 => Some(v3_11),
        12 => Some(v3_12),
        13 => self_described(PythonLayout { code_instructions: 200, ..v3_12 }),
        14 => self_described(PythonLayout { code_instructions: 208, frame_mark: 74, frame_bytes: 80, ..v3_12 }),
        _ => None,
    }
}

struct Remote(u32);

impl Memory for Remote {
    fn read(&self, place: &mut [u8], address: u64) {
        let mut bytes = memory::read(self.0, address, place.len());
        bytes.resize(place.len(), 0);
        place.copy_from_slice(&bytes);
    }
}

/// What the BPF programs would have sent of a thread, had it been running.
pub fn frames_of_blocked_thread(sample: &Sample, layout: PythonLayout) -> (Vec<ScriptFrame>, Vec<Code>) {
    let (mut walk, memory, pid) = (PythonWalk::zeroed(), Remote(sample.tid), sample.pid);
    (walk.layout, walk.thread_pointer, walk.salt) =
        (layout, sample.thread_pointer, mix(sample.process_start_ns, pid.into()));
    let read = move || {
        walk.start_search(&memory);
        let _ = (0..MAX_PYTHON_THREADS).find(|_| !walk.next_thread(&memory) || walk.enter_thread(&memory));
        let (mut stack, mut codes) = (ScriptStack::zeroed(), Vec::new());
        while !walk.is_done() && (stack.len as usize) < MAX_SCRIPT_FRAMES {
            if walk.next_frame(&memory, &mut stack).is_some() {
                let (key, mut code) = (walk.identify(&memory), Code { pid, ..Code::zeroed() });
                walk.push_frame(&memory, key, &mut stack);
                walk.describe(&memory, key, &mut code);
                codes.push(code);
            }
        }
        (stack.frames[..stack.len as usize].to_vec(), codes)
    };
    errand::run(Subject::Process(pid), read).unwrap_or_default()
}
