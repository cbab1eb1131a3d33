//! `memprof export`

use std::path::PathBuf;

use anyhow::Result;

use super::print;
use super::source::{SourceArgs, SplitArgs, event};
use crate::analysis::tree::Tree;
use crate::render::folded;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// One line for each stack: process;root;...;leaf VALUE
    Folded,
}

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, value_enum)]
    format: Format,
    /// The event to export [default: cpu]
    #[arg(short, long)]
    event: Option<String>,
    /// The file to write [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    split: SplitArgs,
    #[command(flatten)]
    source: SourceArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let recording = args.source.load()?;
    match args.format {
        Format::Folded => {
            let tree = Tree::build(&[(&recording, event(&recording, args.event.as_deref())?)], args.split.threads);
            print::deliver(args.output.as_deref(), |out| folded::write(&tree, out))
        }
    }
}
