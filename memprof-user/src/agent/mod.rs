//! The agent: one capture that never ends, cut into windows that are kept, and pushed, within budgets.
//!
//! This thread only samples. Whatever can wait on a disk or a network has a thread of its own.

mod budget;
mod keeper;
mod metrics;
mod pusher;
mod status;
mod top;
mod writer;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
pub use budget::Budget;
use budget::MemoryBudget;
use keeper::Keeper;
pub use keeper::Retention;
pub use status::Happening;
use status::Shared;
use tokio::time::{Instant, sleep_until};
use writer::Writer;

use crate::capture::{Capture, Finished, NAMES_POLL, Options, Signals, Window, Woken};
use crate::model::Unit;
use crate::procfs::System;
use crate::push::Client;
use crate::render::text::amount;

/// A window with more sums than this is closed early, since they all take memory.
const MAX_ROWS: usize = 60_000;
/// How long a closed window waits for its names.
const NAMES_PATIENCE: Duration = Duration::from_secs(10);
/// For the last window to be pushed.
const LAST_PUSH: Duration = Duration::from_secs(3);

pub struct Settings {
    pub directory: PathBuf,
    pub window: Duration,
    pub retention: Retention,
    pub budget: Budget,
    pub max_memory_bytes: Option<u64>,
    pub metrics: Option<SocketAddr>,
    pub clients: Vec<Client>,
}

/// Returns once the last window is written. `log` is called from several threads.
pub async fn run(
    settings: Settings,
    mut options: Options,
    signals: &mut Signals,
    log: fn(Happening),
) -> Result<Finished> {
    let Settings { directory, window, retention, budget, max_memory_bytes, metrics, clients } = settings;
    let (system, shared) = (System::default(), Arc::new(Shared::new(log)));
    crate::sys::memory::keep_no_large_blocks();
    let keeper = Keeper::open(&directory, retention, &shared)?;
    metrics.map(|address| metrics::serve(address, window, &shared)).transpose()?;
    let samples_per_second = options.frequency_hz * (options.events.len() * system.online_cpus().len()) as u64;
    let check_every = Duration::from_secs_f64((MAX_ROWS as f64 / 4.0 / samples_per_second as f64).clamp(0.1, 10.0));
    options.worker.max_data_bytes = MemoryBudget::worker_bytes(max_memory_bytes);
    let mut capture = Capture::prepare(options)?;
    let table_bytes = system.own_map_bytes();
    let memory = MemoryBudget::new(max_memory_bytes, table_bytes).with_context(|| format!(
        "the tables for this machine take {}, which leaves too little of --max-memory. Raise that, or leave pages out with -e cpu",
        amount(table_bytes, Unit::Bytes)
    ))?;
    clients.into_iter().try_for_each(|client| pusher::start(client, &keeper, window, &shared))?;
    let writer = Writer::start(keeper, budget, memory, &shared)?;
    capture.begin()?;
    crate::sys::memory::trim();
    log::info!("sampling");
    log(Happening::Started { directory: directory.display().to_string(), target: capture.target().to_owned() });

    let (mut due, mut closed) = (Instant::now() + window, None::<(Window, Instant)>);
    let ending = loop {
        let wake = due.min(Instant::now() + if closed.is_some() { NAMES_POLL } else { check_every });
        if let Woken::Ended(ending) = capture.sample_until(signals, sleep_until(wake)).await? {
            break ending;
        }
        let (now, is_overgrown) = (Instant::now(), capture.window_rows() > MAX_ROWS);
        let closes = now >= due || is_overgrown;
        if let Some((window, _)) =
            closed.take_if(|(_, since)| capture.has_names() || closes || now > *since + NAMES_PATIENCE)
        {
            writer.write(capture.conclude(window));
            let sheds = shared.status().is_short_of_memory;
            capture.shrink(sheds);
            crate::sys::memory::trim();
        }
        if closes {
            let halvings = shared.status().halvings;
            closed = Some((capture.close_window(halvings), now));
            capture.ask_for_names();
            writer.take_snapshot();
            due = Some(due + window).filter(|&next| !is_overgrown && next > now + window / 2).unwrap_or(now + window);
        }
    };
    if let Some((window, _)) = closed {
        capture.wait_for_names();
        writer.write(capture.conclude(window));
    }
    writer.take_snapshot();
    let mut finished = capture.end(ending);
    writer.finish(std::mem::take(&mut finished.recording));
    shared.wait_for_pushes(LAST_PUSH);
    log(Happening::Stopped);
    Ok(finished)
}
