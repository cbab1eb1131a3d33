//! `memprof top`

use anyhow::Result;

use super::event;
use super::print;
use super::source::{BaseArgs, SourceArgs};
use crate::analysis::top::Table;
use crate::render::{change, top};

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
    #[command(flatten)]
    base: BaseArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let (recording, base) = args.source.load_with(&args.base, args.event.as_deref())?;
    let (event, with_inlined) = (event::choose(&recording, args.event.as_deref())?, !args.no_inline);
    let limit = args.limit.unwrap_or(if args.json { usize::MAX } else { top::ROWS });
    match (base.as_ref().map(|base| base.compare(&recording, event)).transpose()?, args.json) {
        (Some(comparison), true) => print::json(&change::json(&comparison, with_inlined, limit)),
        (Some(comparison), false) => print::text(None, &change::text(&comparison, with_inlined, limit)),
        (None, true) => print::json(&top::json(&Table::new(&recording, event, with_inlined), limit)),
        (None, false) => print::text(None, &top::text(&Table::new(&recording, event, with_inlined), limit)),
    }
}
