//! `memprof export`

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;

use super::event;
use super::moment::Moment;
use super::print;
use super::source::{SourceArgs, SplitArgs};
use crate::analysis::tree::Tree;
use crate::model::Recording;
use crate::render::trace::Trace;
use crate::render::{chrome, folded, pprof};
use crate::store;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    /// One line for each stack: process;root;...;leaf VALUE
    Folded,
    /// For `go tool pprof` and its relatives
    Pprof,
    /// The machine's CPU time and each process's memory, for Perfetto and chrome://tracing
    Chrome,
}

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, value_enum)]
    format: Format,
    /// The event to export [default: cpu; for pprof, all]
    #[arg(short, long)]
    event: Option<String>,
    /// With --format chrome: add to a copy of this trace what falls within its time
    #[arg(long, value_name = "TRACE.json")]
    into: Option<PathBuf>,
    /// When that trace's first event happened, if its clock is unknown
    #[arg(long, value_name = "TIME", value_parser = Moment::parse, requires = "into", allow_hyphen_values = true)]
    trace_start: Option<Moment>,
    /// The file to write; one named *.gz is compressed [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    split: SplitArgs,
    #[command(flatten)]
    source: SourceArgs,
}

pub fn run(args: &Args) -> Result<()> {
    ensure!(args.into.is_none() || args.format == Format::Chrome, "--into takes a Chrome trace. Use --format chrome");
    ensure!(
        args.event.is_none() || args.format != Format::Chrome,
        "a Chrome trace has timelines, not events. Leave -e out"
    );
    args.source.check_output(None, args.output.as_deref())?;
    let (recording, output) = (args.source.load_event(args.event.as_deref())?, args.output.as_deref());
    let is_named_gz = output.and_then(Path::extension).is_some_and(|extension| extension == "gz");
    match args.format {
        Format::Folded => {
            let tree =
                Tree::build(&[(&recording, event::choose(&recording, args.event.as_deref())?)], args.split.threads);
            deliver(output, is_named_gz, |out| folded::write(&tree, out))
        }
        Format::Pprof => {
            let first = event::choose(&recording, args.event.as_deref())?;
            let others = (0..recording.events.len() as u32).filter(|&other| other != first && args.event.is_none());
            let events: Vec<_> = [first].into_iter().chain(others).collect();
            deliver(output, true, |out| out.write_all(&pprof::encode(&recording, &events)))
        }
        Format::Chrome => {
            let trace = args
                .into
                .as_deref()
                .map_or_else(|| chrome::alone(&recording), |into| merged(&recording, into, args.trace_start))?;
            deliver(output, is_named_gz, |out| out.write_all(trace.as_bytes()))
        }
    }
}

fn merged(recording: &Recording, into: &Path, start: Option<Moment>) -> Result<String> {
    let bytes = store::bytes_of(into)?;
    let (text, _, has_errors) = encoding_rs::UTF_8.decode(&bytes);
    let merge = || {
        ensure!(!has_errors, "it is not UTF-8 text. Give a JSON trace");
        chrome::merged(recording, &Trace::parse(&text)?, start.map(|start| start.unix_ns(&recording.run)).transpose()?)
    };
    merge().with_context(|| format!("cannot add to {}", into.display()))
}

fn deliver(output: Option<&Path>, gzips: bool, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    print::deliver(output, |out| {
        if !gzips {
            return write(out);
        }
        let mut encoder = GzEncoder::new(out, Compression::fast());
        write(&mut encoder)?;
        encoder.try_finish()
    })
}
