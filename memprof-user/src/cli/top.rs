//! `memprof top`

use anyhow::Result;

use super::print;
use super::source::{SourceArgs, event};
use crate::analysis::top::Table;
use crate::render::top;

#[derive(clap::Args)]
pub struct Args {
    /// The event to rank by [default: cpu]
    #[arg(short, long)]
    event: Option<String>,
    /// How many functions to show [default: 30, or all with --json]
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<usize>,
    /// Count inlined code as part of the function that holds it
    #[arg(long)]
    no_inline: bool,
    /// Print JSON, with each function's hottest lines
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    source: SourceArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let recording = args.source.load()?;
    let table = Table::new(&recording, event(&recording, args.event.as_deref())?, !args.no_inline);
    if args.json {
        print::json(&top::json(&table, args.limit.unwrap_or(usize::MAX)))
    } else {
        print::text(None, &top::text(&table, args.limit.unwrap_or(top::ROWS)))
    }
}
