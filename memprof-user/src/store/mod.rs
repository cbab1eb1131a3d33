//! Reads and writes recordings, and reads the formats of other tools.

pub mod baseline;
mod folded;
mod native;
mod pprof;
pub mod windows;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
pub use folded::UNNAMED_EVENT;
pub use native::encode;

use crate::model::Recording;

/// The most that any input may hold, once it is decompressed.
const MAX_BYTES: u64 = 1 << 30;

/// A file's bytes, without gzip around them.
pub fn bytes_of(path: &Path) -> Result<Vec<u8>> {
    let within_limit = |input: &mut dyn Read, expected: u64| -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(expected.min(MAX_BYTES) as usize + 1);
        input.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_BYTES, "it holds more than 1 GiB");
        Ok(bytes)
    };
    let mut file = File::open(path).map_err(|error| {
        anyhow!("cannot open {}: {error}. Check its name, and that you may read it", path.display())
    })?;
    let size = file.metadata().map_or(0, |metadata| metadata.len());
    let bytes = within_limit(&mut file, size).and_then(|bytes| match bytes[..] {
        [0x1f, 0x8b, ..] => within_limit(&mut flate2::read::MultiGzDecoder::new(&*bytes), size)
            .context("its gzip is damaged or cut short"),
        _ => Ok(bytes),
    });
    bytes.with_context(|| format!("cannot read {}", path.display()))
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
