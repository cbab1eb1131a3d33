//! Reads and writes recordings, and reads the formats of other tools.

pub mod baseline;
mod folded;
mod native;
mod pprof;
pub mod windows;

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
pub use folded::UNNAMED_EVENT;
pub use native::{encode, from_message_pack};

use crate::model::Recording;

/// The most that any input may hold, once it is decompressed.
const MAX_BYTES: u64 = 1 << 30;
const TOO_LARGE: &str = "it holds more than 1 GiB. Give a part of it";
const UNPACKED_AT_ONCE: u64 = 64 << 20;

/// A file's bytes, without gzip around them.
pub fn bytes_of(path: &Path) -> Result<Vec<u8>> {
    let file = crate::sys::trusted_path::open(path).map_err(|error| {
        anyhow!("cannot open {}: {error}. Check its name, and that you may read it", path.display())
    })?;
    let size = file.metadata().map_or(0, |metadata| metadata.len());
    let bytes = within_limit(file, size)
        .and_then(|bytes| if bytes.starts_with(&[0x1f, 0x8b]) { gunzip(&bytes) } else { Ok(bytes) });
    bytes.with_context(|| format!("cannot read {}", path.display()))
}

fn within_limit(input: impl Read, expected: u64) -> Result<Vec<u8>> {
    ensure!(expected <= MAX_BYTES, TOO_LARGE);
    let mut bytes = Vec::with_capacity(expected as usize + 1);
    input.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, TOO_LARGE);
    Ok(bytes)
}

fn gunzip(packed: &[u8]) -> Result<Vec<u8>> {
    let (start, mut bytes) = (|| flate2::bufread::MultiGzDecoder::new(packed), Vec::new());
    let mut input = start().take(UNPACKED_AT_ONCE);
    // The rest is only measured at first, so that a bomb costs no memory.
    let rest = input
        .read_to_end(&mut bytes)
        .and_then(|_| std::io::copy(&mut input.into_inner().take(MAX_BYTES), &mut std::io::sink()));
    match rest.context("its gzip is damaged or cut short")? {
        0 => Ok(bytes),
        rest => within_limit(start(), UNPACKED_AT_ONCE + rest),
    }
}

/// Reads a recording, a pprof profile or folded stacks, whichever the file is.
pub fn read(path: &Path) -> Result<Recording> {
    let bytes = bytes::Bytes::from(bytes_of(path)?);
    ensure!(!bytes.is_empty(), "{} is empty, so it is not a recording. `memprof record` makes one", path.display());
    let mut recording = decode(bytes).with_context(|| format!("cannot read {}", path.display()))?;
    if recording.run.is_imported && recording.run.target.is_empty() {
        recording.run.target = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    }
    Ok(recording)
}

pub fn decode(bytes: bytes::Bytes) -> Result<Recording> {
    let as_folded = || {
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        (!text.contains('\0')).then(|| folded::decode(&text)).flatten()
    };
    let recording = native::decode(&bytes).or_else(|| pprof::decode(bytes.clone())).or_else(as_folded);
    let recording =
        recording.context("it is not a recording, a pprof profile or folded stacks. `memprof record` makes one")??;
    recording.validate().map_err(|invalid| anyhow!("it is damaged: {invalid}"))?;
    Ok(recording)
}

/// For a file that does not say how many samples it has: takes an event's smallest value to be one.
fn estimate_counts(recording: &mut Recording) {
    let mut smallest = vec![u64::MAX; recording.events.len()];
    for sample in recording.samples.iter().filter(|sample| sample.value > 0) {
        smallest[sample.event as usize] = smallest[sample.event as usize].min(sample.value);
    }
    for sample in &mut recording.samples {
        // Small numbers of events are samples already.
        let unit = Some(smallest[sample.event as usize]).filter(|&smallest| smallest >= 1000).unwrap_or(1);
        sample.count = sample.value / unit;
    }
}
