//! `memprof profile`

use anyhow::Result;

use super::capture_args::CaptureArgs;
use super::record::DEFAULT_FILE;
use super::report::ReportArgs;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    capture: CaptureArgs,
}

pub fn run(args: Args) -> Result<u8> {
    let directory = args.report.prepare()?;
    args.capture.record(&directory.path().join(DEFAULT_FILE), |recording| args.report.write(&directory, recording))
}
