//! Names CPython's code objects, and finds their lines.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use memprof_common::{Code, ScriptFrame, TextShape};
use rustc_hash::FxHashMap;

use super::Ticket;
use crate::process::{Root, SourceLine};
use crate::sys::errand::{self, Subject};
use crate::sys::target_file;

const MAX_SOURCE_BYTES: u64 = 4 << 20;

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
