//! Chooses the event that a reader shows.

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::model::{self, Recording};
use crate::render::summary;

/// The event of this name, or without one the main event. It must have samples.
pub fn choose(recording: &Recording, name: Option<&str>) -> Result<u32> {
    // A filter must not change what is shown, only how much of it.
    let filtered = Some(model::CPU).filter(|cpu| recording.run.is_filtered && recording.event_index(cpu).is_some());
    let Some(name) = name.or(filtered) else {
        return summary::main_event(recording).ok_or_else(|| anyhow!(summary::why_no_samples(recording)));
    };
    let Some(index) = recording.event_index(name) else {
        let names: Vec<_> = recording.events.iter().map(|event| event.name.as_str()).collect();
        let or_record = if recording.run.is_imported || name == "pages" {
            String::new()
        } else {
            format!(", or record with `-e +{name}`")
        };
        bail!("the recording has no event `{name}`. It has {}; choose one{or_record}", names.join(", "));
    };
    ensure!(
        !recording.events[index as usize].never_ran(),
        "`{name}` never ran, since no counter was free. Record fewer events at once"
    );
    recording.sampled_event(name).with_context(|| {
        match summary::why_heap_is_empty(recording).filter(|_| name.starts_with("heap")) {
            _ if recording.run.is_filtered => summary::why_no_samples(recording),
            Some(why) => why,
            None => format!("`{name}` has no samples. Record for longer, or sample more often"),
        }
    })
}
