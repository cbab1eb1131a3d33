//! Tells a program's own code from the kernel, the C library and its language's runtime.

use crate::model::{Event, Frame, Kind, Recording};

const RUNTIME_FILES: [&str; 14] = [
    "libc.so",
    "libc-",
    "ld-",
    "libm.so",
    "libpthread",
    "libstdc++",
    "libc++",
    "libgcc",
    "libjemalloc",
    "libtcmalloc",
    "libmemprof-heap",
    "libpython",
    "python3",
    "[vdso]",
];
const RUNTIME_NAMES: [&str; 9] =
    ["std::", "core::", "alloc::", "hashbrown::", "__gnu_cxx::", "__rust", "__rdl_", "runtime.", "operator new"];

pub struct Owners<'a> {
    recording: &'a Recording,
    /// By module and by function.
    is_own: [Vec<bool>; 2],
}

/// Every stack of such an event ends in an allocator, which would tell nobody anything.
pub fn goes_to_owner(event: &Event) -> bool {
    event.name.starts_with("heap-") || event.name.starts_with("page-") && event.name != "page-faults"
}

impl<'a> Owners<'a> {
    pub fn new(recording: &'a Recording) -> Self {
        let starts = |name: &str, starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
        let modules = recording
            .modules
            .iter()
            .map(|module| !starts(module.path.rsplit('/').next().unwrap_or_default(), &RUNTIME_FILES));
        let functions = recording.functions.iter().map(|function| {
            let is_stub = function.name.ends_with("@plt") || starts(&function.file, &["/usr/include/", "/rustc/"]);
            function.kind != Kind::Kernel && !is_stub && !starts(function.name.trim_start_matches('<'), &RUNTIME_NAMES)
        });
        Self { recording, is_own: [modules.collect(), functions.collect()] }
    }

    /// A stack's frames that are the program's own, innermost first, each with how many lie further in. Failing any, its innermost.
    pub fn frames(&self, stack: u32) -> impl Iterator<Item = (usize, Frame)> {
        let locations =
            self.recording.stacks[stack as usize].locations.iter().map(|&at| &self.recording.locations[at as usize]);
        let all = locations
            .flat_map(|location| location.frames.iter().map(|&frame| (location.module, frame)))
            .rev()
            .enumerate();
        let is_own = |&(_, (module, frame)): &(usize, (Option<u32>, Frame))| {
            module.is_none_or(|module| self.is_own[0][module as usize]) && self.is_own[1][frame.function as usize]
        };
        let mut own = all.clone().filter(is_own).peekable();
        let innermost = all.take(usize::from(own.peek().is_none()));
        own.chain(innermost).map(|(depth, (_, frame))| (depth, frame))
    }

    /// How many frames lie further in than the one that a stack's cost goes to.
    pub fn depth(&self, stack: u32) -> usize {
        self.frames(stack).next().map_or(0, |(depth, _)| depth)
    }
}
