//! A recording as pprof, with who was sampled in labels.

use std::collections::{BTreeMap, HashMap};

use indexmap::IndexSet;
use prost::Message;
use rustc_hash::FxHashMap;

use crate::model::pprof::{self, LABELS};
use crate::model::{Frame, Recording, Task, Unit};

/// Each module gets this many addresses, of which a location's is its offset in the file.
const MODULE_BYTES: u64 = 1 << 36;

pub fn unit_name(unit: Unit) -> &'static str {
    match unit {
        Unit::Nanoseconds => "nanoseconds",
        Unit::Bytes => "bytes",
        Unit::Events => "count",
    }
}

/// The first of `events` is the one that pprof shows unasked. The result is not compressed yet.
pub fn encode(recording: &Recording, events: &[u32]) -> Vec<u8> {
    let types =
        events.iter().map(|&event| &recording.events[event as usize]).map(|event| [&event.name, unit_name(event.unit)]);
    let (mut encoder, mut values) = (Encoder::new(recording, types), BTreeMap::<(u32, u32), Vec<i64>>::new());
    for (column, &event) in events.iter().enumerate() {
        for sample in recording.samples_of(event) {
            values.entry((sample.task, sample.stack)).or_insert_with(|| vec![0; events.len()])[column] +=
                sample.value as i64;
        }
    }
    for ((task, stack), values) in values {
        let (location_ids, labels) = (encoder.stack(stack), encoder.labels(&recording.tasks[task as usize]));
        encoder.profile.samples.push(pprof::Sample { location_ids, values, labels });
    }
    encoder.finish()
}

/// A profile in the making, which holds only what its samples use of the recording.
pub struct Encoder<'a> {
    pub profile: pprof::Profile,
    recording: &'a Recording,
    strings: IndexSet<&'a str>,
    /// By their indices in the recording.
    mappings: FxHashMap<u32, u64>,
    functions: FxHashMap<u32, u64>,
    locations: FxHashMap<u32, u64>,
    frames: HashMap<&'a str, u64>,
}

impl<'a> Encoder<'a> {
    /// Each of the samples' types is a name and a unit.
    pub fn new(recording: &'a Recording, types: impl Iterator<Item = [&'a str; 2]>) -> Self {
        let profile = pprof::Profile {
            time_ns: recording.run.start_unix_ns,
            duration_ns: recording.run.duration_ns,
            ..Default::default()
        };
        let (mappings, functions, locations, frames) = Default::default();
        let mut encoder = Self { profile, recording, strings: [""].into(), mappings, functions, locations, frames };
        encoder.profile.sample_types = types.map(|names| encoder.value_type(names)).collect();
        encoder.profile.default_sample_type = encoder.profile.sample_types.first().map_or(0, |first| first.name);
        encoder
    }

    pub fn value_type(&mut self, [name, unit]: [&'a str; 2]) -> pprof::ValueType {
        pprof::ValueType { name: self.string(name), unit: self.string(unit) }
    }

    /// The ids of its locations, innermost first.
    pub fn stack(&mut self, stack: u32) -> Vec<u64> {
        let stack = &self.recording.stacks[stack as usize];
        let mut ids: Vec<_> = stack.markers().map(|marker| self.frame(marker)).collect();
        ids.extend(stack.locations.iter().map(|&location| self.location(location)));
        ids.reverse();
        ids
    }

    /// The id of a location that is only a name.
    pub fn frame(&mut self, name: &'a str) -> u64 {
        self.frames.get(name).copied().unwrap_or_else(|| {
            let lines = vec![pprof::Line { function_id: self.add_function(name, ""), line: 0 }];
            let id = self.add_location(pprof::Location { lines, ..Default::default() });
            *self.frames.entry(name).or_insert(id)
        })
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.profile.string_table =
            self.strings.into_iter().map(|text| bytes::Bytes::copy_from_slice(text.as_bytes())).collect();
        self.profile.encode_to_vec()
    }

    fn string(&mut self, text: &'a str) -> u64 {
        self.strings.insert_full(text).0 as u64
    }

    fn add_function(&mut self, name: &'a str, file: &'a str) -> u64 {
        let (id, name, file) = (self.profile.functions.len() as u64 + 1, self.string(name), self.string(file));
        self.profile.functions.push(pprof::Function { id, name, system_name: 0, file });
        id
    }

    fn add_location(&mut self, location: pprof::Location) -> u64 {
        let id = self.profile.locations.len() as u64 + 1;
        self.profile.locations.push(pprof::Location { id, ..location });
        id
    }

    fn mapping(&mut self, index: u32) -> u64 {
        self.mappings.get(&index).copied().unwrap_or_else(|| {
            let (id, module) = (self.profile.mappings.len() as u64 + 1, &self.recording.modules[index as usize]);
            let (start, path, build_id) = (id * MODULE_BYTES, self.string(&module.path), self.string(&module.build_id));
            let ([has_functions, has_files, has_lines, has_inlined], end) = ([true; 4], start + MODULE_BYTES);
            self.profile.mappings.push(pprof::Mapping {
                id,
                start,
                end,
                file_offset: 0,
                path,
                build_id,
                has_functions,
                has_files,
                has_lines,
                has_inlined,
            });
            *self.mappings.entry(index).or_insert(id)
        })
    }

    fn line(&mut self, frame: Frame) -> pprof::Line {
        let function_id = self.functions.get(&frame.function).copied().unwrap_or_else(|| {
            let function = &self.recording.functions[frame.function as usize];
            let id = self.add_function(&function.name, &function.file);
            *self.functions.entry(frame.function).or_insert(id)
        });
        pprof::Line { function_id, line: frame.line.into() }
    }

    fn location(&mut self, index: u32) -> u64 {
        self.locations.get(&index).copied().unwrap_or_else(|| {
            let location = &self.recording.locations[index as usize];
            let mapping_id = location.module.map_or(0, |module| self.mapping(module));
            let address = mapping_id * MODULE_BYTES + location.file_offset % MODULE_BYTES;
            let lines = location.frames.iter().rev().map(|&frame| self.line(frame)).collect();
            let id = self.add_location(pprof::Location { id: 0, mapping_id, address, lines });
            *self.locations.entry(index).or_insert(id)
        })
    }

    fn labels(&mut self, task: &'a Task) -> Vec<pprof::Label> {
        let Some(process) = task.process else { return Vec::new() };
        let numbers = [self.recording.processes[process as usize].pid, task.tid].map(|number| ("", number));
        let texts =
            [&task.process_name, &task.thread_name, &task.cgroup, &task.container].map(|text| (text.as_str(), 0));
        let known = LABELS.into_iter().zip(numbers.into_iter().chain(texts)).filter(|&(_, value)| value != ("", 0));
        known
            .map(|(key, (text, number))| pprof::Label {
                key: self.string(key),
                text: self.string(text),
                number: number.into(),
            })
            .collect()
    }
}
