//! Assembles a recording, keeping each function, location, stack and task once.

use std::hash::Hash;
use std::path::Path;

use indexmap::{IndexMap, IndexSet};
use rustc_hash::FxBuildHasher;

use super::{Frame, Function, Kind, Location, Module, Recording, Sample, Stack, Task};

#[derive(Default)]
pub struct Builder {
    // Names come from outside, so these four resist chosen collisions.
    tasks: IndexSet<Task>,
    modules: IndexSet<Module>,
    functions: IndexSet<Function>,
    locations: IndexSet<Location>,
    stacks: IndexSet<Stack, FxBuildHasher>,
    samples: IndexMap<(u32, u32, u32, u32), (u64, u64), FxBuildHasher>,
}

fn intern<T: Hash + Eq, S: std::hash::BuildHasher>(set: &mut IndexSet<T, S>, item: T) -> u32 {
    set.insert_full(item).0 as u32
}

impl Builder {
    pub fn task(&mut self, task: Task) -> u32 {
        intern(&mut self.tasks, task)
    }

    pub fn module(&mut self, module: &Module) -> u32 {
        self.modules
            .get_index_of(module)
            .map_or_else(|| intern(&mut self.modules, module.clone()), |index| index as u32)
    }

    pub fn function(&mut self, function: Function) -> u32 {
        intern(&mut self.functions, function)
    }

    pub fn location(&mut self, location: Location) -> u32 {
        intern(&mut self.locations, location)
    }

    /// A location of which only the function's name is known.
    pub fn named_location(&mut self, name: &str, kind: Kind) -> u32 {
        let function = self.function(Function { name: name.to_owned(), file: String::new(), kind });
        self.location(Location { frames: vec![Frame { function, line: 0 }], ..Location::default() })
    }

    /// The one frame of code without a symbol: `FILE+0xSTART`, so that a function's samples merge.
    pub fn unnamed_frame(&mut self, path: &Path, start: u64) -> Frame {
        let name = format!("{:.255}+{start:#x}", path.file_name().unwrap_or(path.as_os_str()).to_string_lossy());
        Frame { function: self.function(Function { name, file: String::new(), kind: Kind::Unnamed }), line: 0 }
    }

    /// The function that holds a location's code.
    pub fn function_of(&self, location: u32) -> &Function {
        &self.functions[self.locations[location as usize].frames[0].function as usize]
    }

    pub fn stack(&mut self, stack: Stack) -> u32 {
        intern(&mut self.stacks, stack)
    }

    pub fn add(&mut self, sample: Sample) {
        let (value, count) = self.samples.entry((sample.event, sample.tick, sample.task, sample.stack)).or_default();
        *value = value.saturating_add(sample.value);
        *count = count.saturating_add(sample.count);
    }

    /// Puts the tables into `recording`, which brings everything else.
    pub fn finish(mut self, recording: Recording) -> Recording {
        // In order they compress better, and equal inputs give equal files.
        self.samples.sort_unstable_keys();
        let sample = |((event, tick, task, stack), (value, count))| Sample { event, task, stack, tick, value, count };
        Recording {
            tasks: self.tasks.into_iter().collect(),
            modules: self.modules.into_iter().collect(),
            functions: self.functions.into_iter().collect(),
            locations: self.locations.into_iter().collect(),
            stacks: self.stacks.into_iter().collect(),
            samples: self.samples.into_iter().map(sample).collect(),
            ..recording
        }
    }
}
