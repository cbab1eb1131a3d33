//! A recording as pprof, with who was sampled in labels.

use std::collections::BTreeMap;

use indexmap::IndexSet;
use prost::Message;

use crate::model::pprof::{self, LABELS};
use crate::model::{Recording, Task, Unit};

/// Each module gets this many addresses, of which a location's is its offset in the file.
const MODULE_BYTES: u64 = 1 << 36;

struct Strings<'a>(IndexSet<&'a str>);

impl<'a> Strings<'a> {
    fn of(&mut self, text: &'a str) -> u64 {
        self.0.insert_full(text).0 as u64
    }
}

/// The first of `events` is the one that pprof shows unasked. The result is not compressed yet.
pub fn encode(recording: &Recording, events: &[u32]) -> Vec<u8> {
    let mut strings = Strings([""].into());
    let mut profile = pprof::Profile {
        time_ns: recording.run.start_unix_ns,
        duration_ns: recording.run.duration_ns,
        ..Default::default()
    };
    for event in events.iter().map(|&event| &recording.events[event as usize]) {
        let unit = match event.unit {
            Unit::Nanoseconds => "nanoseconds",
            Unit::Bytes => "bytes",
            Unit::Events => "count",
        };
        profile.sample_types.push(pprof::ValueType { name: strings.of(&event.name), unit: strings.of(unit) });
    }
    profile.default_sample_type = profile.sample_types.first().map_or(0, |first| first.name);
    for (module, id) in recording.modules.iter().zip(1..) {
        let (start, path, build_id) = (id * MODULE_BYTES, strings.of(&module.path), strings.of(&module.build_id));
        let [has_functions, has_files, has_lines, has_inlined] = [true; 4];
        let end = start + MODULE_BYTES;
        profile.mappings.push(pprof::Mapping {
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
    }
    for (function, id) in recording.functions.iter().zip(1..) {
        profile.functions.push(pprof::Function {
            id,
            name: strings.of(&function.name),
            system_name: 0,
            file: strings.of(&function.file),
        });
    }
    for (location, id) in recording.locations.iter().zip(1..) {
        let mapping_id = location.module.map_or(0, |module| u64::from(module) + 1);
        let lines = location
            .frames
            .iter()
            .rev()
            .map(|frame| pprof::Line { function_id: u64::from(frame.function) + 1, line: frame.line.into() });
        profile.locations.push(pprof::Location {
            id,
            mapping_id,
            address: mapping_id * MODULE_BYTES + location.file_offset % MODULE_BYTES,
            lines: lines.collect(),
        });
    }

    let mut values = BTreeMap::<(u32, u32), Vec<i64>>::new();
    for (column, &event) in events.iter().enumerate() {
        for sample in recording.samples_of(event) {
            values.entry((sample.task, sample.stack)).or_insert_with(|| vec![0; events.len()])[column] +=
                sample.value as i64;
        }
    }
    let mut markers = BTreeMap::<&str, u64>::new();
    for ((task, stack), values) in values {
        let stack = &recording.stacks[stack as usize];
        let mut location_ids: Vec<_> = stack.locations.iter().rev().map(|&location| u64::from(location) + 1).collect();
        for marker in stack.markers().collect::<Vec<_>>().into_iter().rev() {
            location_ids.push(*markers.entry(marker).or_insert_with(|| {
                let (function_id, id) = (profile.functions.len() as u64 + 1, profile.locations.len() as u64 + 1);
                profile.functions.push(pprof::Function {
                    id: function_id,
                    name: strings.of(marker),
                    ..Default::default()
                });
                profile.locations.push(pprof::Location {
                    id,
                    lines: vec![pprof::Line { function_id, line: 0 }],
                    ..Default::default()
                });
                id
            }));
        }
        profile.samples.push(pprof::Sample {
            location_ids,
            values,
            labels: labels(recording, &recording.tasks[task as usize], &mut strings),
        });
    }
    profile.string_table = strings.0.into_iter().map(|text| bytes::Bytes::copy_from_slice(text.as_bytes())).collect();
    profile.encode_to_vec()
}

fn labels<'a>(recording: &Recording, task: &'a Task, strings: &mut Strings<'a>) -> Vec<pprof::Label> {
    let Some(process) = task.process else { return Vec::new() };
    let numbers = [recording.processes[process as usize].pid, task.tid].map(|number| ("", number));
    let texts = [&task.process_name, &task.thread_name, &task.cgroup, &task.container].map(|text| (text.as_str(), 0));
    let known = LABELS.into_iter().zip(numbers.into_iter().chain(texts)).filter(|&(_, value)| value != ("", 0));
    known
        .map(|(key, (text, number))| pprof::Label {
            key: strings.of(key),
            text: strings.of(text),
            number: number.into(),
        })
        .collect()
}
