//! `memprof flamegraph`

use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use super::event;
use super::print;
use super::source::{BaseArgs, SourceArgs, SplitArgs};
use crate::analysis::ratio::Ratio;
use crate::analysis::totals::cpi_events;
use crate::render::{change, flame, ratio};

#[derive(clap::Args)]
pub struct Args {
    /// The event to draw [default: cpu]
    #[arg(short, long, group = "graph")]
    event: Option<String>,
    /// Colour each frame by its cycles per instruction
    #[arg(long, group = "graph")]
    cpi: bool,
    /// Colour each frame by its ratio of two events, such as page-faults/cpu
    #[arg(long, value_name = "A/B", group = "graph", value_parser = pair)]
    ratio: Option<(String, String)>,
    /// The file to write [default: standard output]
    #[arg(short, long, value_name = "FILE.svg")]
    output: Option<PathBuf>,
    #[command(flatten)]
    split: SplitArgs,
    #[command(flatten)]
    source: SourceArgs,
    #[command(flatten)]
    base: BaseArgs,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('/').map(|(a, b)| (a.to_owned(), b.to_owned())).ok_or("give two events, such as page-faults/cpu")
}

pub fn run(args: &Args) -> Result<()> {
    args.source.check_output(Some(&args.base), args.output.as_deref())?;
    let (recording, base) = args.source.load_with(&args.base, args.event.as_deref())?;
    let pair = match &args.ratio {
        Some((a, b)) => Some((event::choose(&recording, Some(a))?, event::choose(&recording, Some(b))?)),
        None if args.cpi => Some(cpi_events(&recording).context(
            "CPI needs samples of cycles and instructions, and this recording has none. \
             Record on a machine with hardware counters; `memprof doctor` says whether one has them",
        )?),
        None => None,
    };
    let event = || event::choose(&recording, args.event.as_deref());
    let svg = match (pair, base) {
        (Some(_), Some(_)) => {
            bail!("a graph shows a ratio or a change, not both. Leave --base out, or name one event with -e")
        }
        (None, Some(base)) => change::graph(&base.compare(&recording, event()?)?, args.split.threads)?,
        (Some((a, b)), None) => ratio::draw(&recording, &Ratio::new(&recording, a, b, args.split.threads))?,
        (None, None) => flame::of_event(&recording, event()?, args.split.threads)?,
    };
    print::text(args.output.as_deref(), &svg)
}
