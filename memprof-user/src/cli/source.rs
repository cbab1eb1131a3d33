//! The options that every reader shares.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};

use super::print::say;
use super::record::DEFAULT_FILE;
use crate::model::Recording;
use crate::render::summary;
use crate::{store, symbols};

#[derive(clap::Args)]
pub struct SourceArgs {
    /// A recording, or a report's directory
    source: PathBuf,
    /// Name what had no name, from the files below DIR that have the same build ids
    #[arg(long, value_name = "DIR")]
    symbols: Vec<PathBuf>,
}

#[derive(clap::Args)]
pub struct SplitArgs {
    /// Split each process by thread
    #[arg(long)]
    pub threads: bool,
}

impl SourceArgs {
    pub fn load(&self) -> Result<Recording> {
        let in_report = self.source.join(DEFAULT_FILE);
        let mut recording = store::read(if self.source.is_dir() { &in_report } else { &self.source })?;
        if !self.symbols.is_empty() && symbols::name_from_directories(&mut recording, &self.symbols)? == 0 {
            say("memprof: --symbols named nothing new; `memprof info --json` lists the build ids to look for\n");
        }
        Ok(recording)
    }
}

/// The event of this name, or without one the main event. It must have samples.
pub fn event(recording: &Recording, name: Option<&str>) -> Result<u32> {
    let Some(name) = name else {
        return summary::main_event(recording).ok_or_else(|| anyhow::anyhow!(summary::why_no_samples(recording)));
    };
    let Some(index) = recording.event_index(name) else {
        let names: Vec<_> = recording.events.iter().map(|event| event.name.as_str()).collect();
        bail!(
            "the recording has no event `{name}`. It has {}; choose one, or record with `-e +{name}`",
            names.join(", ")
        );
    };
    ensure!(
        !recording.events[index as usize].never_ran(),
        "`{name}` never ran, since no counter was free. Record fewer events at once"
    );
    ensure!(
        recording.samples_of(index).any(|sample| sample.value > 0),
        "`{name}` has no samples. Record for longer, or raise -F"
    );
    Ok(index)
}
