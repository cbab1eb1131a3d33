//! The worker process: answers requests on its standard input, which is a socket, until that closes.

use std::io::{BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::Result;

use super::debuginfod::Client;
use super::{Reply, Request, lookup};
use crate::sys::{clock, launch};

/// The hidden verb that runs it.
pub const VERB: &str = "name-addresses";

/// How to start one.
#[derive(Clone, Debug)]
pub struct Recipe {
    /// memprof.
    pub program: PathBuf,
    /// A file that takes more than this to read costs its names, not the host's memory.
    pub max_data_bytes: u64,
}

impl Default for Recipe {
    fn default() -> Self {
        Self { program: "/proc/self/exe".into(), max_data_bytes: 4 << 30 }
    }
}

pub fn serve(max_data_bytes: u64) -> Result<()> {
    launch::confine_self(max_data_bytes);
    let mut socket = BufReader::new(UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?));
    let (mut servers, mut cpu_before_ns) = (Client::from_environment(), 0);
    while let Ok(request) = rmp_serde::from_read::<_, Request>(&mut socket) {
        let names =
            lookup::names(&request, &mut servers).inspect_err(|error| log::warn!("{:?}: {error:#}", request.path));
        let (cpu_ns, peak_rss_bytes) = clock::own_usage();
        let cpu_ns = cpu_ns - std::mem::replace(&mut cpu_before_ns, cpu_ns);
        let reply = Reply { names: names.ok(), notes: servers.take_notes(), cpu_ns, peak_rss_bytes };
        socket.get_mut().write_all(&rmp_serde::to_vec(&reply)?)?;
    }
    Ok(())
}
