//! Go. Its stacks are walked on frame pointers, and its names come from the program's own table.

use bytemuck::Zeroable;
use memprof_common::{GoLayout, language};

use super::{Exports, Found, Runtime};
use crate::process::{Binary, GoTable};

pub struct Go;

impl Runtime for Go {
    fn recognise(&self, binary: &Binary, _: &Exports) -> Option<Found> {
        let elf = binary.elf.as_ref().filter(|elf| elf.go.is_some())?;
        let Some(mut table) = GoTable::open(binary.file.as_ref()?, elf) else {
            return Some(Found::Unsupported(format!(
                "{} has no Go table that memprof knows, which are those of 1.18 and later",
                binary.path.display()
            )));
        };
        // Go's one thread-local variable is the first of those that start at zero.
        let g_offset = elf.thread_locals.map_or(0, |[set, all, alignment]| {
            let rounded =
                |bytes: u64, alignment: u64| bytes.checked_next_multiple_of(alignment.max(1)).unwrap_or(0) as i64;
            let start = if cfg!(target_arch = "aarch64") {
                rounded(16, alignment)
            } else {
                rounded(all, alignment).wrapping_neg()
            };
            start.wrapping_add(rounded(set, 8))
        });
        let (caller_at, depth_at, record_below) = if cfg!(target_arch = "aarch64") { (0, 8, 8) } else { (8, 0, 0) };
        let has_callbacks = g_offset != 0 && cfg!(target_arch = "x86_64");
        let callback = has_callbacks.then(|| table.runtime_function("runtime.cgocallback")).flatten().unwrap_or(0..0);
        let (callback_start, callback_end) = (callback.start, callback.end);
        let go = GoLayout {
            text_start: table.text.start,
            text_end: table.text.end,
            callback_start,
            callback_end,
            g_offset,
            caller_at,
            depth_at,
            record_below,
        };
        Some(Found::Readable(Box::new(memprof_common::Runtime { language: language::GO, go, ..Zeroable::zeroed() })))
    }
}
