//! `memprof bundle`

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::print::say;
use super::source::{Part, SourceArgs};
use crate::model::Recording;
use crate::render::bundle;
use crate::store;
use crate::sys::output::{Destination, PRIVATE};

pub const DEFAULT_FILE: &str = "memprof-bundle.tar.xz";
/// So many windows keep their snapshots: a day of the agent, or two hours of `agent --bundle`.
pub const STEPS: usize = 1500;

#[derive(clap::Args)]
pub struct Args {
    /// The archive to write
    #[arg(short, long, value_name = "FILE.tar.xz", default_value = DEFAULT_FILE)]
    output: PathBuf,
    #[command(flatten)]
    source: SourceArgs,
}

pub fn run(args: &Args) -> Result<()> {
    args.source.check_output(None, Some(&args.output))?;
    write(
        Destination::prepare(&args.output)?,
        &args.output,
        &args.source.load_part(Part { steps: STEPS, held_after: None })?,
    )
}

pub fn write(destination: Destination, path: &Path, recording: &Recording) -> Result<()> {
    destination.write(PRIVATE, &bundle::archive(recording, &store::encode(recording)?)?)?;
    say(&format!("Wrote {}. It names this machine, its processes and their functions.\n", path.display()));
    Ok(())
}
