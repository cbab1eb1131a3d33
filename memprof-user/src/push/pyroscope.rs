//! Pyroscope's `push.v1.PusherService`, over the Connect protocol.
//!
//! Each request holds one profile. Of several, the server may keep some and still answer 429, and they would count twice.

use prost::Message;

use super::series::{Labels, Series};
use crate::model::{self, Event, Recording};
use crate::render::pprof::{Encoder, unit_name};

pub const PATH: &str = "/push.v1.PusherService/Push";
pub const HEADERS: &[(&str, &str)] = &[("Content-Type", "application/proto"), ("Connect-Protocol-Version", "1")];
const MAX_SAMPLES: usize = 16_000;
/// A profile may have 4 MiB, but by default the server lets no more than 2 MB through at once.
const MAX_BYTES: usize = 1 << 20;
/// Less is not worth compressing.
const SMALL_BYTES: usize = 1500;
/// The server cuts a deeper stack at its leaf, which is the end that matters most.
const MAX_DEPTH: usize = 1000;

#[derive(Message)]
struct PushRequest {
    #[prost(message, repeated, tag = "1")]
    series: Vec<RawProfileSeries>,
}

#[derive(Message)]
struct RawProfileSeries {
    #[prost(message, repeated, tag = "1")]
    labels: Vec<LabelPair>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<RawSample>,
}

#[derive(Message)]
struct LabelPair {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    value: String,
}

#[derive(Message)]
struct RawSample {
    #[prost(bytes, tag = "1")]
    raw_profile: Vec<u8>,
}

/// A profile's name, and the type and the unit of its period.
type Family = [&'static str; 3];

/// The names that Grafana knows, where it knows one. The server refuses a `-`.
fn profile_type(event: &Event) -> (Family, String) {
    let ([pages, heap], name) =
        (["pages", "memory"].map(|name| [name, "space", "bytes"]), event.name.replace('-', "_"));
    let (family, known) = match event.name.as_str() {
        model::CPU => (["process_cpu", "cpu", "nanoseconds"], "cpu"),
        model::OFF_CPU => (["off_cpu", "off_cpu", "nanoseconds"], "off_cpu"),
        model::PAGE_ALLOC => (pages, "alloc_space"),
        model::PAGE_FREE => (pages, "free_space"),
        model::PAGE_LIVE => (pages, "inuse_space"),
        model::PAGE_PEAK => (pages, "peak_space"),
        model::HEAP_ALLOC => (heap, "alloc_space"),
        model::HEAP_LIVE => (heap, "inuse_space"),
        model::HEAP_PEAK => (heap, "peak_space"),
        model::HEAP_ALLOC_OBJECTS => (heap, "alloc_objects"),
        model::HEAP_LIVE_OBJECTS => (heap, "inuse_objects"),
        model::HEAP_PEAK_OBJECTS => (heap, "peak_objects"),
        _ => (["events", "events", "count"], name.as_str()),
    };
    (family, known.to_owned())
}

/// A stack, its process's name, and its values.
type Row<'a> = (u32, &'a str, Vec<i64>);

pub fn requests(recording: &Recording, all: &[Series<'_>]) -> Vec<Vec<u8>> {
    let mut families = indexmap::IndexMap::<Family, Vec<(usize, String)>>::new();
    for (index, (family, name)) in recording.events.iter().map(profile_type).enumerate() {
        families.entry(family).or_default().push((index, name));
    }
    let mut requests = Vec::new();
    for (series, (family, columns)) in all.iter().flat_map(|series| families.iter().map(move |family| (series, family)))
    {
        let row = |(&(stack, name), values): (&(u32, _), &Vec<i64>)| {
            (stack, name, columns.iter().map(|&(event, _)| values[event]).collect())
        };
        let rows: Vec<Row<'_>> = series
            .rows
            .iter()
            .map(row)
            .filter(|(.., values): &Row<'_>| values.iter().any(|&value| value != 0))
            .collect();
        let (mut pending, mut part): (Vec<_>, _) = (rows.chunks(MAX_SAMPLES).rev().collect(), 0);
        while let Some(rows) = pending.pop() {
            let profile = profile(recording, *family, columns, rows, part);
            if profile.len() > MAX_BYTES && rows.len() > 1 {
                pending.extend(rows.chunks(rows.len().div_ceil(2)).rev());
            } else {
                requests.push(request(family[0], &series.labels, profile));
                part += 1;
            }
        }
    }
    requests
}

fn profile(
    recording: &Recording,
    [_, period, unit]: Family,
    columns: &[(usize, String)],
    rows: &[Row<'_>],
    part: u64,
) -> Vec<u8> {
    let types = columns.iter().map(|(event, name)| [name.as_str(), unit_name(recording.events[*event].unit)]);
    let mut encoder = Encoder::new(recording, types);
    encoder.profile.period_type = Some(encoder.value_type([period, unit]));
    // The server takes two profiles of one series and one millisecond for copies.
    encoder.profile.time_ns += part * 1_000_000;
    for (stack, name, values) in rows {
        let mut location_ids = encoder.stack(*stack);
        if location_ids.len() >= MAX_DEPTH {
            location_ids.truncate(MAX_DEPTH - 2);
            location_ids.extend(model::Root::Incomplete.marker().map(|marker| encoder.frame(marker)));
        }
        location_ids.extend((!name.is_empty()).then(|| encoder.frame(name)));
        encoder.profile.samples.push(model::pprof::Sample { location_ids, values: values.clone(), labels: Vec::new() });
    }
    encoder.finish()
}

fn request(name: &str, labels: &Labels, profile: Vec<u8>) -> Vec<u8> {
    // Without the second, the server would take allocations for totals since the start.
    let all = [("__name__", name), ("__delta__", "false")]
        .into_iter()
        .chain(labels.iter().map(|(name, value)| (&**name, &**value)));
    let labels = all.map(|(name, value)| LabelPair { name: name.to_owned(), value: value.to_owned() }).collect();
    let raw_profile = if profile.len() < SMALL_BYTES { profile } else { super::gzip(&profile) };
    PushRequest { series: vec![RawProfileSeries { labels, samples: vec![RawSample { raw_profile }] }] }.encode_to_vec()
}
