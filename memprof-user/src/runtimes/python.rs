//! CPython 3.10 to 3.14: where each keeps its frames, and what their functions are called.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use bytemuck::Zeroable;
use memprof_common::{
    Code, MAX_PYTHON_THREADS, MAX_SCRIPT_FRAMES, Memory, PythonLayout, PythonWalk, Sample, ScriptFrame, ScriptStack,
    TextShape, entry, language, mix,
};
use rustc_hash::FxHashMap;

use super::{Exports, Found, Runtime, Ticket};
use crate::process::{Binary, Root, SourceLine};
use crate::sys::errand::{self, Subject};
use crate::sys::{memory, target_file};

pub const STATE: &str = "_PyRuntime";
/// Exported from 3.11 on.
pub const VERSION: &str = "Py_Version";
pub const SINCE_3_10: &str = "Py_NewRef";
const MAX_SOURCE_BYTES: u64 = 4 << 20;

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

struct Function {
    name: String,
    file: String,
    first_line: u32,
    has_old_lines: bool,
    lines: Box<[u8]>,
}

/// The functions that have been described, and the places in them that have been sampled.
#[derive(Default)]
pub struct Functions {
    functions: FxHashMap<u64, Function>,
    /// From before the BPF programs were last told to describe all again.
    older: FxHashMap<u64, Function>,
    tickets: FxHashMap<(u64, u32), Ticket>,
    /// The source file that was read last.
    source: HashMap<String, String>,
}

impl Functions {
    pub fn add(&mut self, code: &Code, root: Option<Arc<Root>>) {
        let (Some(mut name), Some(file)) = (text(&code.name, code.name_shape), text(&code.file, code.file_shape))
        else {
            return;
        };
        if self.functions.contains_key(&code.key) {
            return;
        }
        let has_old_lines = code.has_old_lines != 0;
        // 3.10 keeps the qualified name in the function object, which its frames do not point to.
        if let Some(root) = root.filter(|_| has_old_lines && file.starts_with('/') && name != "<module>") {
            if !self.source.contains_key(&file) {
                self.source = [(file.clone(), read_source(root, &file, code.pid))].into();
            }
            name = qualified(&name, &self.source[&file], code.first_line).unwrap_or(name);
        }
        let lines = code.lines[..code.lines.len().min(code.lines_len as usize)].into();
        self.functions.insert(code.key, Function { name, file, first_line: code.first_line, has_old_lines, lines });
    }

    pub fn ticket(&mut self, frame: &ScriptFrame) -> Ticket {
        self.tickets.entry((frame.key, frame.instruction)).or_default().clone()
    }

    /// Says whether the functions have to be described again.
    pub fn shrink(&mut self, max_functions: usize) -> bool {
        self.tickets.retain(|_, ticket| ticket.is_in_use());
        let is_full = self.functions.len() > max_functions;
        self.older = if is_full { std::mem::take(&mut self.functions) } else { FxHashMap::default() };
        is_full
    }

    pub fn name_tickets(&self) {
        for (&(key, instruction), ticket) in self.tickets.iter().filter(|(_, ticket)| ticket.name().is_none()) {
            let function = self.functions.get(&key).or_else(|| self.older.get(&key));
            let Some(Function { name, file, first_line, has_old_lines, lines }) = function else {
                continue;
            };
            // Before its first instruction, a frame's index is -1.
            let instruction = (instruction as i32).max(0) as u64;
            let change =
                if *has_old_lines { old_line_change(lines, instruction) } else { line_change(lines, instruction) };
            let line = change.and_then(|change| first_line.checked_add_signed(change)).unwrap_or(0);
            // Every file has a `<module>`, so that name alone would say nothing.
            let file_name = Path::new(file).file_name().unwrap_or_default().display();
            let function = if name.starts_with('<') { format!("{name} ({file_name})") } else { name.clone() };
            ticket.set_name(SourceLine { function, file: file.clone(), line });
        }
    }
}

/// `None` unless it is a string with something in it.
fn text(bytes: &[u8], shape: TextShape) -> Option<String> {
    let bytes =
        bytes.get(..shape.bytes as usize).filter(|bytes| !bytes.is_empty() && matches!(shape.width, 1 | 2 | 4))?;
    let character = |unit: &[u8]| char::from_u32(unit.iter().rfold(0, |value, &byte| value << 8 | u32::from(byte)));
    Some(
        bytes
            .chunks_exact(shape.width as usize)
            .map(|unit| character(unit).unwrap_or(char::REPLACEMENT_CHARACTER))
            .collect(),
    )
}

fn read_source(root: Arc<Root>, file: &str, pid: u32) -> String {
    let path = file.to_owned();
    let read = move || {
        target_file::TargetFile::open(target_file::locate_in(&root.fd, path.as_ref()).ok()?)
            .ok()?
            .read_from(0, MAX_SOURCE_BYTES)
            .ok()
    };
    String::from_utf8_lossy(&errand::run(Subject::Process(pid), read).flatten().unwrap_or_default()).into_owned()
}

/// The name with the classes and functions around it, going by the source's indentation. `None` if the source does not define it there.
fn qualified(name: &str, source: &str, first_line: u32) -> Option<String> {
    let lines: Vec<_> = source.lines().collect();
    let (above, from) = lines.split_at_checked((first_line as usize).checked_sub(1)?)?;
    // A function's first line is that of its first decorator.
    let defines_it = from.iter().take(32).find_map(|line| definition(line)).is_some_and(|(defined, _)| defined == name);
    (defines_it || name.starts_with('<')).then_some(())?;
    let indentation = |line: &str| line.len() - line.trim_start().len();
    let (mut qualified, mut depth) = (name.to_owned(), indentation(from.first()?));
    // What starts with a bracket or a `#` opens no block, and neither does text inside a string.
    let opens_block = |line: &&&str| {
        definition(line).is_some()
            || line.trim_end().ends_with(':') && line.trim_start().starts_with(char::is_alphabetic)
    };
    for line in above.iter().rev().filter(opens_block) {
        if indentation(line) < depth {
            depth = indentation(line);
            if let Some((outer, is_class)) = definition(line) {
                qualified = format!("{outer}.{}{qualified}", if is_class { "" } else { "<locals>." });
            }
        }
    }
    Some(qualified)
}

/// The name that a line defines, and whether it is a class's.
fn definition(line: &str) -> Option<(&str, bool)> {
    let (keyword, rest) = line.trim_start().trim_start_matches("async ").split_once(' ')?;
    let name = rest.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next()?;
    matches!(keyword, "def" | "class").then_some((name, keyword == "class"))
}

/// 3.10's table is pairs of a length of bytecode and a change of line.
fn old_line_change(table: &[u8], instruction: u64) -> Option<i32> {
    let (mut end, mut change) = (0, 0);
    table.chunks_exact(2).find_map(|pair| {
        end += u64::from(pair[0]);
        // -128 marks code that has no line.
        change += Some(pair[1] as i8).filter(|&step| step != i8::MIN).map_or(0, i32::from);
        (instruction * 2 < end).then_some(change)
    })
}

/// From 3.11 on, each entry starts with a byte that has its top bit set, a form, and a number of instructions.
fn line_change(table: &[u8], instruction: u64) -> Option<i32> {
    let (mut end, mut change) = (0, 0i32);
    table.chunk_by(|_, next| next & 0x80 == 0).find_map(|entry| {
        end += u64::from(entry[0] & 7) + 1;
        change = change.wrapping_add(match entry[0] >> 3 & 15 {
            form @ 10..=12 => i32::from(form - 10),
            13 | 14 => {
                // Six bits a byte, lowest first, with the sign in the lowest of all.
                let length = entry[1..].iter().take(4).take_while(|&&byte| byte & 0x40 != 0).count() + 1;
                let number =
                    entry[1..].iter().take(length).rfold(0, |number, &byte| number << 6 | i32::from(byte & 0x3f));
                if number & 1 == 0 { number >> 1 } else { -(number >> 1) }
            }
            _ => 0,
        });
        (instruction < end).then_some(change)
    })
}

#[cfg(test)]
mod tests {
    use super::qualified;

    #[test]
    fn indentation_gives_the_qualified_name() {
        let source = "class A:\n    \"\"\"Text\nat the margin\n    \"\"\"\n    @property\n    async def f(\n        self,\n    ):\n        def g(): pass\nif x:\n    def h(): pass\n";
        assert_eq!(qualified("f", source, 5).as_deref(), Some("A.f"));
        assert_eq!(qualified("g", source, 9).as_deref(), Some("A.f.<locals>.g"));
        assert_eq!(qualified("h", source, 11).as_deref(), Some("h"));
        assert_eq!(qualified("edited", source, 5), None);
    }
}
