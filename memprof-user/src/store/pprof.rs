//! Reads pprof.

use std::borrow::Cow;
use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use prost::Message;
use rustc_hash::FxHashMap;

use crate::model::pprof::{self, LABELS};
use crate::model::{
    Builder, Event, Frame, Function, Kind, Location, MAX_EVENTS, MAX_STACKS, Module, Process, Recording, Run, Sample,
    Stack, Task, Unit,
};

const DANGLING: &str = "it refers to something that it does not hold";

/// `None` if it is not pprof at all.
pub fn decode(bytes: bytes::Bytes) -> Option<Result<Recording>> {
    let is_profile = |profile: &pprof::Profile| {
        !profile.sample_types.is_empty() && profile.string_table.first().is_some_and(|first| first.is_empty())
    };
    if records(&bytes)? > MAX_STACKS {
        return Some(Err(anyhow::anyhow!("it has more than 16 million records")));
    }
    pprof::Profile::decode(bytes).ok().filter(is_profile).map(|profile| convert(&profile))
}

/// Counts them up to just past the limit. Each takes many times its two bytes once it is decoded.
fn records(mut bytes: &[u8]) -> Option<usize> {
    let mut count = 0;
    while !bytes.is_empty() && count <= MAX_STACKS {
        let (tag, wire_type) = prost::encoding::decode_key(&mut bytes).ok().filter(|&(tag, _)| tag < 32)?;
        prost::encoding::skip_field(wire_type, tag, &mut bytes, Default::default()).ok()?;
        count += 1;
    }
    Some(count)
}

fn convert(profile: &pprof::Profile) -> Result<Recording> {
    ensure!(profile.sample_types.len() <= MAX_EVENTS, "it has more than {MAX_EVENTS} types of sample");
    let texts: Vec<Cow<'_, str>> = profile.string_table.iter().map(|bytes| String::from_utf8_lossy(bytes)).collect();
    let text = |index: u64| texts.get(index as usize).map(AsRef::as_ref).context(DANGLING);
    // One long text can be copied for many who refer to it.
    let labels = profile.samples.iter().flat_map(|sample| &sample.labels).map(|label| label.text);
    let names = profile.functions.iter().flat_map(|function| [function.name, function.system_name, function.file]);
    let paths = profile.mappings.iter().flat_map(|mapping| [mapping.path, mapping.build_id]);
    let copied: usize = labels.chain(names).chain(paths).map(|index| text(index).map_or(0, str::len)).sum();
    ensure!(copied as u64 <= super::MAX_BYTES, "its names add up to more than 1 GiB");
    let mut builder = Builder::default();
    let locations = locations(profile, &text, &mut builder)?;

    // pprof shows the last type unless the file names another. memprof shows the first.
    let mut columns: Vec<_> = (0..profile.sample_types.len()).rev().collect();
    columns.sort_by_key(|&column| profile.sample_types[column].name != profile.default_sample_type);
    let (mut events, mut factors, mut counts_at) = (Vec::new(), Vec::new(), None);
    for &column in &columns {
        let (name, unit) = (text(profile.sample_types[column].name)?, text(profile.sample_types[column].unit)?);
        let (unit, factor) = match unit {
            "nanoseconds" | "ns" => (Unit::Nanoseconds, 1),
            "microseconds" | "us" => (Unit::Nanoseconds, 1000),
            "milliseconds" | "ms" => (Unit::Nanoseconds, 1_000_000),
            "seconds" | "s" => (Unit::Nanoseconds, 1_000_000_000),
            "bytes" => (Unit::Bytes, 1),
            _ => (Unit::Events, 1),
        };
        counts_at = counts_at.or((name == "samples").then_some(column));
        let plain: String =
            name.chars().take(64).map(|c| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' }).collect();
        events.push(Event::new(if plain.is_empty() { "samples" } else { &plain }, unit));
        factors.push(factor);
    }

    let (mut processes, mut by_pid, mut tasks, mut stacks, mut samples) =
        (Vec::new(), HashMap::new(), HashMap::new(), Vec::new(), Vec::new());
    for sample in &profile.samples {
        ensure!(sample.values.len() == columns.len(), "a sample has the wrong number of values");
        ensure!(
            sample.values.iter().all(|&value| value >= 0),
            "it has negative values, as a difference does. Compare the two originals with --base"
        );
        let task = *tasks.entry(&sample.labels).or_insert_with(|| {
            let label = |key: &str| sample.labels.iter().find(|label| text(label.key).is_ok_and(|name| name == key));
            let [pid, tid] = [0, 1].map(|index| label(LABELS[index]).map_or(0, |label| label.number as u32));
            let [process_name, thread_name, cgroup, container] = [2, 3, 4, 5].map(|index| {
                label(LABELS[index]).and_then(|label| text(label.text).ok()).unwrap_or_default().to_owned()
            });
            let process = (!process_name.is_empty()).then(|| {
                *by_pid.entry(pid).or_insert_with(|| {
                    processes.push(Process { pid, name: process_name.clone(), ..Process::default() });
                    processes.len() as u32 - 1
                })
            });
            builder.task(Task { process, tid, process_name, thread_name, cgroup, container })
        });
        let known: Option<Vec<_>> = sample.location_ids.iter().rev().map(|id| locations.get(id).copied()).collect();
        for (event, (&column, &factor)) in
            (0..).zip(columns.iter().zip(&factors)).filter(|(_, (column, _))| sample.values[**column] > 0)
        {
            let (value, count) = (
                (sample.values[column] as u64).saturating_mul(factor),
                counts_at.map_or(0, |column| sample.values[column] as u64),
            );
            samples.push(Sample { event, task, stack: stacks.len() as u32, tick: 0, value, count });
        }
        stacks.push(Stack { locations: known.context(DANGLING)?, ..Stack::default() });
    }
    let run =
        Run { start_unix_ns: profile.time_ns, duration_ns: profile.duration_ns, is_imported: true, ..Run::default() };
    let mut recording =
        Recording { stacks, samples, ..builder.finish(Recording { run, events, processes, ..Recording::default() }) };
    if counts_at.is_none() {
        super::estimate_counts(&mut recording);
    }
    Ok(recording)
}

/// By pprof's ids.
fn locations<'a>(
    profile: &pprof::Profile,
    text: &impl Fn(u64) -> Result<&'a str>,
    builder: &mut Builder,
) -> Result<FxHashMap<u64, u32>> {
    let (mut modules, mut functions, mut locations) = (HashMap::new(), HashMap::new(), FxHashMap::default());
    for mapping in &profile.mappings {
        let module = Module { path: text(mapping.path)?.to_owned(), build_id: text(mapping.build_id)?.to_owned() };
        modules.insert(mapping.id, (builder.module(&module), mapping));
    }
    for function in &profile.functions {
        let name = text(if function.name == 0 { function.system_name } else { function.name })?.to_owned();
        functions.insert(
            function.id,
            builder.function(Function { name, file: text(function.file)?.to_owned(), kind: Kind::Native }),
        );
    }
    for location in &profile.locations {
        let (module, mapping) = modules.get(&location.mapping_id).copied().unzip();
        let file_offset =
            mapping.map_or(0, |mapping| location.address.wrapping_sub(mapping.start).wrapping_add(mapping.file_offset));
        let frame = |line: &pprof::Line| {
            Some(Frame { function: *functions.get(&line.function_id)?, line: line.line.try_into().unwrap_or(0) })
        };
        let mut frames: Vec<_> = location.lines.iter().rev().map(frame).collect::<Option<_>>().context(DANGLING)?;
        if frames.is_empty() {
            let path = mapping.map_or(Ok(""), |mapping| text(mapping.path))?;
            frames.push(
                builder.unnamed_frame(path.as_ref(), if mapping.is_some() { file_offset } else { location.address }),
            );
        }
        locations.insert(location.id, builder.location(Location { module, file_offset, address: None, frames }));
    }
    Ok(locations)
}
