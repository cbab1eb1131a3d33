//! The worker process: answers requests on its standard input, which is a socket, until that closes.

use std::io::{BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use anyhow::Result;

use super::debuginfod::Client;
use super::{Reply, Request, lookup};
use crate::sys::{clock, launch};

/// The hidden verb that runs it.
pub const VERB: &str = "name-addresses";
pub const OWN_PROGRAM: &str = "/proc/self/exe";
/// A file that unpacks to more than this costs its names, not the host's memory.
const MAX_DATA_BYTES: u64 = 4 << 30;

pub fn serve() -> Result<()> {
    launch::confine_self(MAX_DATA_BYTES);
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
