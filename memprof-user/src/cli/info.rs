//! `memprof info`

use anyhow::Result;

use super::print;
use super::source::SourceArgs;
use crate::render::info;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    source: SourceArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let recording = args.source.load()?;
    if args.json { print::json(&info::json(&recording)) } else { print::text(None, &info::text(&recording)) }
}
