//! `memprof report`

use std::path::PathBuf;

use anyhow::Result;

use super::print::say;
use super::record::DEFAULT_FILE;
use super::source::{SourceArgs, SplitArgs};
use crate::model::Recording;
use crate::render::{report, summary};
use crate::store;
use crate::sys::output::{Directory, ORDINARY, PRIVATE};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    source: SourceArgs,
}

#[derive(clap::Args)]
pub struct ReportArgs {
    /// The directory to write the report in
    #[arg(short, long, value_name = "DIR", default_value = "memprof-report")]
    output: PathBuf,
    #[command(flatten)]
    split: SplitArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let recording = args.source.load()?;
    say(&args.report.write(&args.report.prepare()?, &recording)?);
    Ok(())
}

impl ReportArgs {
    pub fn prepare(&self) -> Result<Directory> {
        Directory::create(&self.output)
    }

    /// Returns the summary, and the list of what it wrote.
    pub fn write(&self, directory: &Directory, recording: &Recording) -> Result<String> {
        Ok(format!("\n{}\n{}", summary::summary(recording), write(directory, recording, self.split.threads)?))
    }
}

/// Returns the list of what it wrote.
pub fn write(directory: &Directory, recording: &Recording, by_thread: bool) -> Result<String> {
    let earlier =
        store::read(&directory.entry(DEFAULT_FILE)).map(|earlier| report::graph_names(&earlier)).unwrap_or_default();
    // First, so that a failure to draw loses nothing.
    directory.write(DEFAULT_FILE, PRIVATE, &store::encode(recording)?)?;
    let files = report::files(recording, by_thread)?;
    for (name, contents) in &files {
        directory.write(name, ORDINARY, contents.as_bytes())?;
    }
    // The graphs of an earlier run would pass for this one's.
    for stale in earlier.iter().filter(|&stale| files.iter().all(|(name, _)| name != stale)) {
        let _ = std::fs::remove_file(directory.entry(stale));
    }
    let names = files.iter().map(|(name, _)| name.as_str()).chain([DEFAULT_FILE]);
    Ok(names.map(|name| format!("  {}\n", directory.path().join(name).display())).collect())
}
