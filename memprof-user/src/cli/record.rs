//! `memprof record`

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::capture_args::CaptureArgs;
use crate::model::Recording;
use crate::render::summary;
use crate::store;
use crate::sys::output::{Destination, PRIVATE};

pub const DEFAULT_FILE: &str = "recording.memprof";

#[derive(clap::Args)]
pub struct Args {
    /// The recording to write
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_FILE)]
    output: PathBuf,
    #[command(flatten)]
    capture: CaptureArgs,
}

pub fn run(args: Args) -> Result<u8> {
    let destination = Destination::prepare(&args.output)?;
    args.capture.record(&args.output, |recording| save(destination, &args.output, recording))
}

/// Returns the closing words.
pub fn save(destination: Destination, path: &Path, recording: &Recording) -> Result<String> {
    destination.write(PRIVATE, &store::encode(recording)?)?;
    let (headline, totals, remarks) =
        (summary::headline(recording), summary::totals(recording), summary::remarks(recording));
    let path = path.to_string_lossy();
    Ok(format!("\n{headline}\n{totals}{remarks}\nWrote {path}. Next: memprof report {}\n", shlex::try_quote(&path)?))
}
