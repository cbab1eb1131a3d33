//! Gives addresses their names, lines and inlined frames.
//!
//! Reading symbols means mapping and parsing the target's files, which can crash or hang the reader.
//! So a worker process does it, one file at a time and against a deadline: a bad file costs its own
//! names and nothing else.

mod debug_file;
mod debuginfod;
mod exports;
mod later;
mod lookup;
mod plt;
mod supervisor;
pub mod worker;

use std::path::PathBuf;

pub use later::name_from_directories;
use serde::{Deserialize, Serialize};
pub use supervisor::Namer;

use crate::process::SourceLine;

/// The addresses of one file that need names.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    /// Where the worker can open the file.
    pub file: OsPath,
    /// The file's path under `root`, beside which its debug link points.
    pub path: OsPath,
    pub root: Option<OsPath>,
    /// What the file's build id was when it was sampled.
    pub build_id: Vec<u8>,
    pub addresses: Vec<Address>,
    pub detail: Detail,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Detail {
    /// With lines and inlined frames, which can take seconds and gigabytes to read.
    Lines,
    /// From the symbols of the file, and of its debug file.
    Functions,
    /// For a second try, after a debug file has crashed or hung the worker.
    OwnFunctions,
}

/// A path that need not be text.
pub type OsPath = std::ffi::OsString;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Address {
    /// As the file's own symbols count.
    pub address: u64,
    /// Where the unwind data says that its function starts.
    pub function: Option<u64>,
}

/// The frames at each address, outermost first; none where there is no symbol.
pub type Names = Vec<Vec<SourceLine>>;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Reply {
    /// `None` if the file could not be read.
    pub names: Option<Names>,
    pub notes: Vec<String>,
    /// The worker's CPU time for this file, and its peak size so far.
    pub cpu_ns: u64,
    pub peak_rss_bytes: u64,
}

fn build_id_path(build_id: &[u8]) -> Option<PathBuf> {
    let (first, rest) = build_id.split_first()?;
    Some(format!(".build-id/{first:02x}/{}.debug", hex::encode(rest)).into())
}
