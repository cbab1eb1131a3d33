//! The recording's file format.
//!
//! ```text
//! "MEMPROF\n"   8 bytes
//! version       u32, little-endian
//! length        u64: the bytes of the body
//! checksum      u32: CRC-32 of the body
//! body          a zstd frame that holds the `Recording` as MessagePack, with named fields
//! ```

use anyhow::{Context, Result, anyhow, ensure};
use bytes::{Buf, BufMut};

use super::MAX_BYTES;
use crate::model::Recording;

const MAGIC: &[u8; 8] = b"MEMPROF\n";
const VERSION: u32 = 1;
const HEADER_BYTES: usize = 24;
/// An agent's windows stay for days. The higher level makes them a tenth smaller, and takes three times as long.
const COMPRESSION_LEVEL: i32 = 3;
const COMPRESSION_LEVEL_OF_WINDOWS: i32 = 7;
const AGAIN: &str = "Copy it again from where it was made, or record again";

pub fn encode(recording: &Recording) -> Result<Vec<u8>> {
    let level = if recording.run.series == 0 { COMPRESSION_LEVEL } else { COMPRESSION_LEVEL_OF_WINDOWS };
    let bytes = rmp_serde::to_vec_named(recording)?;
    ensure!(
        bytes.len() as u64 <= MAX_BYTES && recording.is_within_limits(),
        "the recording is larger than any reader takes. Use `memprof agent` for such long ones"
    );
    let body = zstd::bulk::compress(&bytes, level)?;
    let mut file = Vec::with_capacity(HEADER_BYTES + body.len());
    file.put_slice(MAGIC);
    file.put_u32_le(VERSION);
    file.put_u64_le(body.len() as u64);
    file.put_u32_le(crc32fast::hash(&body));
    file.put_slice(&body);
    Ok(file)
}

/// `None` if it does not start as a recording does.
pub fn decode(file: &[u8]) -> Option<Result<Recording>> {
    (file.starts_with(MAGIC) || !file.is_empty() && MAGIC.starts_with(file)).then(|| {
        let (header, body) =
            file.split_at_checked(HEADER_BYTES).with_context(|| format!("it is cut short. {AGAIN}"))?;
        let mut header = &header[MAGIC.len()..];
        let (version, length, checksum) = (header.get_u32_le(), header.get_u64_le(), header.get_u32_le());
        ensure!(
            version <= VERSION,
            "it has format {version}, from a newer memprof; this one reads up to {VERSION}. Upgrade"
        );
        ensure!(body.len() as u64 >= length, "it is cut short, at {} of {length} bytes. {AGAIN}", body.len());
        ensure!(
            version > 0 && body.len() as u64 == length && crc32fast::hash(body) == checksum,
            "its checksum is wrong. {AGAIN}"
        );
        decode_body(body).map_err(|error| anyhow!("it is damaged ({error}). {AGAIN}"))
    })
}

fn decode_body(body: &[u8]) -> Result<Recording> {
    let size = zstd::zstd_safe::get_frame_content_size(body).ok().flatten();
    let size = size.filter(|&size| size <= MAX_BYTES).context("it unpacks to more than 1 GiB")?;
    from_message_pack(&zstd::bulk::decompress(body, size as usize)?)
}

/// It has not been validated yet.
pub fn from_message_pack(bytes: &[u8]) -> Result<Recording> {
    let mut input = rmp_serde::Deserializer::from_read_ref(bytes);
    input.set_max_depth(32);
    Ok(serde::Deserialize::deserialize(&mut input)?)
}
