//! The recording's file format.
//!
//! ```text
//! "MEMPROF\n"   8 bytes
//! version       u32, little-endian
//! length        u64: the bytes of the body
//! checksum      u32: CRC-32 of the body
//! body          a zstd frame that holds the `Recording` as MessagePack, with named fields
//! ```

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::{Buf, BufMut};

use crate::model::Recording;

const MAGIC: &[u8; 8] = b"MEMPROF\n";
pub const VERSION: u32 = 1;
const HEADER_BYTES: usize = 24;
const COMPRESSION_LEVEL: i32 = 3;
/// The most that a body may hold once it is decompressed.
const MAX_BODY_BYTES: u64 = 1 << 30;

pub fn encode(recording: &Recording) -> Result<Vec<u8>> {
    let body = zstd::bulk::compress(&rmp_serde::to_vec_named(recording)?, COMPRESSION_LEVEL)?;
    let mut file = Vec::with_capacity(HEADER_BYTES + body.len());
    file.put_slice(MAGIC);
    file.put_u32_le(VERSION);
    file.put_u64_le(body.len() as u64);
    file.put_u32_le(crc32fast::hash(&body));
    file.put_slice(&body);
    Ok(file)
}

pub fn read(path: &Path) -> Result<Recording> {
    let file = File::open(path).map_err(|error| {
        anyhow!(
            "cannot open {}: {error}. Give a recording that you can read; `memprof record` makes one",
            path.display()
        )
    })?;
    decode(file).with_context(|| format!("cannot read {}", path.display()))
}

pub fn decode(mut input: impl Read) -> Result<Recording> {
    const AGAIN: &str = "Copy it again from where it was made, or record again";
    let header = read_up_to(&mut input, HEADER_BYTES as u64)?;
    let known = header.len().min(MAGIC.len());
    ensure!(known > 0 && header[..known] == MAGIC[..known], "it is not a recording. `memprof record` makes one");
    ensure!(header.len() == HEADER_BYTES, "it is cut short. {AGAIN}");
    let mut header = &header[MAGIC.len()..];
    let (version, length, checksum) = (header.get_u32_le(), header.get_u64_le(), header.get_u32_le());
    ensure!(
        version <= VERSION,
        "it has format {version}, from a newer memprof; this one reads up to {VERSION}. Upgrade"
    );
    ensure!(version > 0 && length <= MAX_BODY_BYTES, "its header is damaged. {AGAIN}");
    let body = read_up_to(&mut input, length + 1)?;
    ensure!(body.len() as u64 >= length, "it is cut short, at {} of {length} bytes. {AGAIN}", body.len());
    ensure!(body.len() as u64 == length && crc32fast::hash(&body) == checksum, "its checksum is wrong. {AGAIN}");
    decode_body(&body).map_err(|error| anyhow!("it is damaged ({error}). {AGAIN}"))
}

fn decode_body(body: &[u8]) -> Result<Recording> {
    let size = zstd::zstd_safe::get_frame_content_size(body).ok().flatten();
    let size = size.filter(|&size| size <= MAX_BODY_BYTES).context("it unpacks to more than 1 GiB")?;
    let recording: Recording = rmp_serde::from_slice(&zstd::bulk::decompress(body, size as usize)?)?;
    recording.validate()?;
    Ok(recording)
}

fn read_up_to(input: &mut impl Read, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    input.take(limit).read_to_end(&mut bytes).map_err(|error| anyhow!("{error}. Give a recording file"))?;
    Ok(bytes)
}
