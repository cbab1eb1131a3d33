//! OTLP profiles over HTTP, as in version 1.10.0 of the protocol.

use indexmap::IndexSet;
use opentelemetry_proto::tonic::collector::profiles::v1development::{
    ExportProfilesServiceRequest, ExportProfilesServiceResponse,
};
use opentelemetry_proto::tonic::common::v1::{AnyValue, InstrumentationScope, KeyValue, any_value};
use opentelemetry_proto::tonic::profiles::v1development as otlp;
use opentelemetry_proto::tonic::resource::v1::Resource;
use prost::Message;
use rustc_hash::FxHashMap;

use super::series::{Labels, SERVICE, Series};
use crate::model::{Kind, Recording};
use crate::render::pprof::unit_name;

pub const PATH: &str = "/v1development/profiles";
pub const HEADERS: &[(&str, &str)] = &[("Content-Type", "application/x-protobuf"), ("Content-Encoding", "gzip")];
/// The Collector takes 20 MiB at once.
const MAX_BYTES: usize = 4 << 20;
/// Each label's name in OpenTelemetry's conventions.
const CONVENTIONS: [(&str, &str); 5] = [
    (SERVICE, "service.name"),
    ("host", "host.name"),
    ("container", "container.name"),
    ("pod", "k8s.pod.name"),
    ("namespace", "k8s.namespace.name"),
];

type Row<'a> = (&'a Labels, &'a (u32, &'a str), &'a Vec<i64>);

pub fn requests(recording: &Recording, all: &[Series<'_>]) -> Vec<Vec<u8>> {
    let rows: Vec<Row<'_>> =
        all.iter().flat_map(|series| series.rows.iter().map(|(key, values)| (&series.labels, key, values))).collect();
    let (mut pending, mut requests): (Vec<_>, _) = (rows.chunks(32_000).rev().collect(), Vec::new());
    while let Some(rows) = pending.pop() {
        let request = request(recording, rows).encode_to_vec();
        if request.len() > MAX_BYTES && rows.len() > 1 {
            pending.extend(rows.chunks(rows.len().div_ceil(2)).rev());
        } else {
            requests.push(super::gzip(&request));
        }
    }
    requests
}

/// Why the server has kept only a part, if it says so.
pub fn rejection(body: &[u8]) -> Option<String> {
    let partial = ExportProfilesServiceResponse::decode(body).ok()?.partial_success?;
    (partial.rejected_profiles > 0)
        .then(|| format!("{} profiles: {}", partial.rejected_profiles, partial.error_message))
}

fn text(value: &str) -> Option<AnyValue> {
    Some(AnyValue { value: Some(any_value::Value::StringValue(value.to_owned())) })
}

fn request(recording: &Recording, rows: &[Row<'_>]) -> ExportProfilesServiceRequest {
    let mut tables = Tables::new(recording);
    let of_series = |rows: &[Row<'_>]| {
        let mut profiles = Vec::new();
        for (index, event) in recording.events.iter().enumerate() {
            let sample = |&(_, &(stack, name), values): &Row<'_>| otlp::Sample {
                stack_index: tables.stack(stack),
                attribute_indices: (!name.is_empty())
                    .then(|| tables.attribute("process.executable.name", name))
                    .into_iter()
                    .collect(),
                values: vec![values[index]],
                ..Default::default()
            };
            let samples: Vec<_> = rows.iter().filter(|(.., values)| values[index] != 0).map(sample).collect();
            let [type_strindex, unit_strindex] =
                [&event.name.replace('-', "_"), unit_name(event.unit)].map(|name| tables.string(name));
            let sample_type = Some(otlp::ValueType { type_strindex, unit_strindex });
            let (time_unix_nano, duration_nano) = (recording.run.start_unix_ns, recording.run.duration_ns);
            let profile = otlp::Profile {
                sample_type,
                period_type: sample_type,
                samples,
                time_unix_nano,
                duration_nano,
                ..Default::default()
            };
            profiles.extend(Some(profile).filter(|profile| !profile.samples.is_empty()));
        }
        let attribute = |(name, value): (&String, &String)| {
            let key = CONVENTIONS.iter().find(|(label, _)| label == name).map_or(name.as_str(), |(_, key)| key);
            KeyValue { key: key.to_owned(), value: text(value), ..Default::default() }
        };
        let scope = InstrumentationScope {
            name: "memprof".into(),
            version: env!("CARGO_PKG_VERSION").into(),
            ..Default::default()
        };
        otlp::ResourceProfiles {
            resource: Some(Resource { attributes: rows[0].0.iter().map(attribute).collect(), ..Default::default() }),
            scope_profiles: vec![otlp::ScopeProfiles { scope: Some(scope), profiles, ..Default::default() }],
            ..Default::default()
        }
    };
    let resource_profiles = rows.chunk_by(|a, b| std::ptr::eq(a.0, b.0)).map(of_series).collect();
    tables.dictionary.string_table = tables.strings.into_iter().collect();
    ExportProfilesServiceRequest { resource_profiles, dictionary: Some(tables.dictionary) }
}

/// Enters into the dictionary what is used of a recording's tables.
struct Tables<'a> {
    recording: &'a Recording,
    dictionary: otlp::ProfilesDictionary,
    strings: IndexSet<String>,
    /// By the recording's indices: of stacks, locations, functions and modules.
    indices: [Vec<i32>; 4],
    attributes: FxHashMap<(i32, i32), i32>,
    markers: FxHashMap<&'static str, i32>,
}

fn push<T>(table: &mut Vec<T>, item: T) -> i32 {
    table.push(item);
    table.len() as i32 - 1
}

impl<'a> Tables<'a> {
    fn new(recording: &'a Recording) -> Self {
        // The first entry of every table stands for none.
        let dictionary = otlp::ProfilesDictionary {
            mapping_table: vec![Default::default()],
            location_table: vec![Default::default()],
            function_table: vec![Default::default()],
            link_table: vec![Default::default()],
            attribute_table: vec![Default::default()],
            stack_table: vec![Default::default()],
            string_table: Vec::new(),
        };
        let Recording { stacks, locations, functions, modules, .. } = recording;
        let indices = [stacks.len(), locations.len(), functions.len(), modules.len()].map(|length| vec![0; length]);
        Self {
            recording,
            dictionary,
            strings: [String::new()].into(),
            indices,
            attributes: FxHashMap::default(),
            markers: FxHashMap::default(),
        }
    }

    fn once(&mut self, table: usize, index: u32, enter: impl FnOnce(&mut Self) -> i32) -> i32 {
        if self.indices[table][index as usize] == 0 {
            self.indices[table][index as usize] = enter(self);
        }
        self.indices[table][index as usize]
    }

    fn string(&mut self, text: &str) -> i32 {
        self.strings.get_index_of(text).unwrap_or_else(|| self.strings.insert_full(text.to_owned()).0) as i32
    }

    fn attribute(&mut self, key: &str, value: &str) -> i32 {
        let (key_strindex, known_value) = (self.string(key), self.string(value));
        let attribute = || otlp::KeyValueAndUnit { key_strindex, value: text(value), unit_strindex: 0 };
        *self
            .attributes
            .entry((key_strindex, known_value))
            .or_insert_with(|| push(&mut self.dictionary.attribute_table, attribute()))
    }

    fn function(&mut self, name: &str, file: &str) -> i32 {
        let (name_strindex, filename_strindex) = (self.string(name), self.string(file));
        push(
            &mut self.dictionary.function_table,
            otlp::Function { name_strindex, filename_strindex, ..Default::default() },
        )
    }

    fn mapping(&mut self, index: u32) -> i32 {
        self.once(3, index, |tables| {
            let module = &tables.recording.modules[index as usize];
            let build_id = (!module.build_id.is_empty())
                .then(|| tables.attribute("process.executable.build_id.gnu", &module.build_id));
            let (filename_strindex, attribute_indices) = (tables.string(&module.path), build_id.into_iter().collect());
            push(
                &mut tables.dictionary.mapping_table,
                otlp::Mapping { filename_strindex, attribute_indices, ..Default::default() },
            )
        })
    }

    fn location(&mut self, index: u32) -> i32 {
        self.once(1, index, |tables| {
            let (functions, location) = (&tables.recording.functions, &tables.recording.locations[index as usize]);
            let line = |frame: &crate::model::Frame| {
                let function = &functions[frame.function as usize];
                let function_index =
                    tables.once(2, frame.function, |tables| tables.function(&function.name, &function.file));
                otlp::Line { function_index, line: frame.line.into(), column: 0 }
            };
            let lines = location.frames.iter().rev().map(line).collect();
            // The conventions name each language, which a recording does not.
            let kind = match functions[location.frames[0].function as usize].kind {
                Kind::Kernel => Some("kernel"),
                Kind::Native | Kind::Unnamed => Some("native"),
                Kind::Script => None,
            };
            let attribute_indices = kind.map(|kind| tables.attribute("profile.frame.type", kind)).into_iter().collect();
            let (mapping_index, address) =
                (location.module.map_or(0, |module| tables.mapping(module)), location.file_offset);
            push(
                &mut tables.dictionary.location_table,
                otlp::Location { mapping_index, address, lines, attribute_indices },
            )
        })
    }

    fn marker(&mut self, name: &'static str) -> i32 {
        self.markers.get(name).copied().unwrap_or_else(|| {
            let lines = vec![otlp::Line { function_index: self.function(name, ""), ..Default::default() }];
            *self
                .markers
                .entry(name)
                .or_insert(push(&mut self.dictionary.location_table, otlp::Location { lines, ..Default::default() }))
        })
    }

    fn stack(&mut self, index: u32) -> i32 {
        self.once(0, index, |tables| {
            let stack = &tables.recording.stacks[index as usize];
            let mut location_indices: Vec<_> = stack.markers().map(|marker| tables.marker(marker)).collect();
            location_indices.extend(stack.locations.iter().map(|&location| tables.location(location)));
            location_indices.reverse();
            push(&mut tables.dictionary.stack_table, otlp::Stack { location_indices })
        })
    }
}
