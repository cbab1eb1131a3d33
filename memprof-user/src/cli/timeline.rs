//! `memprof timeline`

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::print::say;
use super::source::SourceArgs;
use crate::model::Recording;
use crate::render::timeline;
use crate::sys::output::{Directory, ORDINARY};

#[derive(clap::Args)]
pub struct Args {
    /// The directory to write pid_N.data and pid_N.png in
    #[arg(short, long, value_name = "DIR", default_value = "memprof-report")]
    output: PathBuf,
    #[command(flatten)]
    source: SourceArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let paths = write(&args.source.load()?, &Directory::create(&args.output)?)?;
    say(&paths);
    Ok(())
}

/// Returns the list of what it wrote.
pub fn write(recording: &Recording, directory: &Directory) -> Result<String> {
    let (mut paths, mut uses) = (String::new(), HashMap::<u32, u32>::new());
    // One point makes no line.
    for process in recording.processes.iter().filter(|process| process.timeline.len() > 1) {
        let stem = match uses.entry(process.pid).and_modify(|uses| *uses += 1).or_insert(1) {
            1 => format!("pid_{}", process.pid),
            again => format!("pid_{}_{again}", process.pid),
        };
        directory.write(format!("{stem}.data"), ORDINARY, timeline::data(process).as_bytes())?;
        directory.write(format!("{stem}.png"), ORDINARY, &timeline::png(process)?)?;
        paths += &format!(
            "  {}.png and .data: {}\n",
            directory.path().join(stem).display(),
            crate::render::text::printable(&process.name)
        );
    }
    ensure!(!recording.run.is_imported, "pprof and folded files have no timelines. Give a recording");
    ensure!(
        !paths.is_empty() || !recording.run.is_filtered,
        "no timeline passes the filters. `memprof info` shows what there is"
    );
    ensure!(!paths.is_empty(), "no process lived long enough for a timeline. Record one that runs for longer");
    Ok(paths)
}

/// Removes the timelines of an earlier run, whose process had another id.
pub fn remove_earlier(directory: &Directory) {
    let is_timeline = |name: &str| {
        let stem = name.strip_suffix(".png").or_else(|| name.strip_suffix(".data"));
        stem.and_then(|stem| stem.strip_prefix("pid_")).is_some_and(|pid| pid.parse::<u32>().is_ok())
    };
    for entry in std::fs::read_dir(directory.entry(".")).into_iter().flatten().flatten() {
        if entry.file_name().to_str().is_some_and(is_timeline) {
            let _ = std::fs::remove_file(entry.path());
        }
    }
}
