//! `memprof heap-library`

use std::path::PathBuf;

use anyhow::Result;

use super::print::say;
use crate::capture::HEAP_LIBRARY;
use crate::sys::output::{Destination, READABLE};

#[derive(clap::Args)]
pub struct Args {
    /// The file to write, such as /usr/local/lib/libmemprof-heap.so
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    Destination::prepare(&args.output)?.write(READABLE, HEAP_LIBRARY)?;
    let path = std::path::absolute(&args.output)?;
    say(&format!("Start the service with LD_PRELOAD={}, then: memprof profile --heap -p PID\n", path.display()));
    Ok(())
}
