//! `memprof report`

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::print::say;
use super::record::DEFAULT_FILE;
use super::source::{BaseArgs, SourceArgs, SplitArgs};
use crate::analysis::change::Comparison;
use crate::model::Recording;
use crate::render::{report, summary};
use crate::store;
use crate::sys::output::{Directory, ORDINARY, PRIVATE};

/// Where the recording that a report held goes, when another takes its place.
const PREVIOUS_FILE: &str = "previous.memprof";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    source: SourceArgs,
    #[command(flatten)]
    base: BaseArgs,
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
    let (recording, base) = args.source.load_with(&args.base, None)?;
    ensure!(
        !recording.run.is_filtered || summary::main_event(&recording).is_some(),
        summary::why_no_samples(&recording)
    );
    let events = recording.events.iter().filter_map(|event| recording.sampled_event(&event.name));
    let comparisons: Vec<_> = events.filter_map(|event| base.as_ref()?.try_compare(&recording, event)).collect();
    ensure!(
        base.is_none() || !comparisons.is_empty(),
        "the base has none of the recording's events. Give one that was recorded with the same -e"
    );
    let directory = args.report.prepare()?;
    // The report holds what it was drawn from, which must not take the place of something larger.
    let own = directory.entry(DEFAULT_FILE);
    let keeps_recording = args.source.reads(&own);
    let paths = write(&directory, &recording, &comparisons, args.report.split.threads, keeps_recording)?;
    say(&format!("{}\n{paths}", summary::summary(&recording)));
    Ok(())
}

impl ReportArgs {
    pub fn prepare(&self) -> Result<Directory> {
        Directory::create(&self.output)
    }

    /// Returns the summary, and the list of what it wrote.
    pub fn write(&self, directory: &Directory, recording: &Recording) -> Result<String> {
        Ok(format!(
            "\n{}\n{}",
            summary::summary(recording),
            write(directory, recording, &[], self.split.threads, false)?
        ))
    }
}

/// Returns the list of what it wrote. With `keeps_recording`, the recording that is there stays.
pub fn write(
    directory: &Directory,
    recording: &Recording,
    comparisons: &[Comparison<'_>],
    by_thread: bool,
    keeps_recording: bool,
) -> Result<String> {
    let is_there = directory.entry(DEFAULT_FILE).symlink_metadata().is_ok_and(|file| file.is_file());
    let earlier = is_there.then(|| store::read(&directory.entry(DEFAULT_FILE)).ok()).flatten();
    // First, so that a failure to draw loses nothing.
    if !keeps_recording {
        // One that cannot be read here may be a newer memprof's.
        let moved_to = (is_there && earlier.as_ref() != Some(recording)).then_some(PREVIOUS_FILE);
        directory.replace(DEFAULT_FILE, moved_to, PRIVATE, &store::encode(recording)?)?;
    }
    let files = report::files(recording, comparisons, by_thread)?;
    for (name, contents) in &files {
        directory.write(name, ORDINARY, contents.as_bytes())?;
    }
    // The graphs of an earlier run would pass for this one's.
    for stale in
        earlier.iter().flat_map(report::graph_names).filter(|stale| files.iter().all(|(name, _)| name != stale))
    {
        let _ = std::fs::remove_file(directory.entry(stale));
    }
    let names = files.iter().map(|(name, _)| name.as_str()).chain((!keeps_recording).then_some(DEFAULT_FILE));
    Ok(names.map(|name| format!("  {}\n", directory.path().join(name).display())).collect())
}
