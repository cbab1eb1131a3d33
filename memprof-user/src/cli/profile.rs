//! `memprof profile`

use anyhow::Result;

use super::capture_args::CaptureArgs;
use super::report::ReportArgs;
use crate::render::summary::summary;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    capture: CaptureArgs,
}

pub fn run(args: Args) -> Result<u8> {
    let directory = args.report.prepare()?;
    args.capture.record(|recording| {
        let paths = args.report.write(&directory, recording)?;
        Ok(format!("\n{}\n{paths}", summary(recording)))
    })
}
