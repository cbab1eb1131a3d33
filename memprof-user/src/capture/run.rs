//! Drives a capture until its target ends, its time is up, or a signal comes.

use std::future::pending;
use std::time::Duration;

use anyhow::Result;
use memprof_common::slot;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until};

use super::heap::Heap;
use super::{Capture, Launched, Target};
use crate::model::Recording;
use crate::runtimes::Leftovers;
use crate::sys::readiness::Watch;

const TICK: Duration = Duration::from_millis(100);
/// Long blocks need their stacks fetched before they end.
const TICK_WITH_OFF_CPU: Duration = Duration::from_millis(25);
/// A change wakes memprof at once, for the sake of new files. After one that brought none, the next may wait.
const REST_AFTER_NOTHING_NEW: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    TargetEnded,
    TimeIsUp,
    Interrupted,
    Terminated,
}

pub struct Finished {
    pub recording: Recording,
    pub ending: Ending,
    pub command: Option<Launched>,
    /// Files that are removed when this is dropped, which should be once the command has ended.
    _leftovers: (Leftovers, Heap),
}

/// From its creation on, SIGINT and SIGTERM no longer end memprof by themselves.
pub struct Signals {
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    pub fn catch() -> Result<Self> {
        Ok(Self { interrupt: signal(SignalKind::interrupt())?, terminate: signal(SignalKind::terminate())? })
    }

    pub async fn next(&mut self) -> Ending {
        tokio::select! {
            _ = self.interrupt.recv() => Ending::Interrupted,
            _ = self.terminate.recv() => Ending::Terminated,
        }
    }
}

async fn readable_after(watch: &Watch, moment: Option<Instant>) {
    if let Some(moment) = moment {
        sleep_until(moment).await;
    }
    watch.readable().await;
}

impl Capture {
    /// Calls `started` once it samples.
    pub async fn run(mut self, signals: &mut Signals, started: impl FnOnce()) -> Result<Finished> {
        self.start()?;
        let deadline = self.options.duration.and_then(|duration| Instant::now().checked_add(duration));
        let mut command = match &self.options.target {
            Target::Command(program, arguments) => {
                self.pipeline.scheduling.watch_cgroup_of(std::process::id());
                let command = Launched::start(program, arguments, &self.environment)?;
                self.pipeline.collector.processes.expect(command.pid());
                Some(command)
            }
            _ => None,
        };
        started();
        let ending = self.sample_until_end(signals, deadline, command.as_mut()).await?;
        let end_ns = self.stop();
        if let Some(command) = &mut command {
            command.note_descendants(&self.system, self.survivors());
        }
        let heap = std::mem::take(&mut self.pipeline.heap);
        let (recording, leftovers) = self.finish(end_ns);
        Ok(Finished { recording, ending, command, _leftovers: (leftovers, heap) })
    }

    async fn sample_until_end(
        &mut self,
        signals: &mut Signals,
        deadline: Option<Instant>,
        mut command: Option<&mut Launched>,
    ) -> Result<Ending> {
        let rings = Watch::new(self.rings.descriptors())?;
        let mut changes = Watch::new(self.pipeline.cpus.descriptors())?;
        let mut ticks = interval(if self.has(slot::OFF_CPU) { TICK_WITH_OFF_CPU } else { TICK });
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut rest_until, mut more, mut census_at) = (None, false, Instant::now());
        loop {
            let exited =
                async { if let Some(command) = &mut command { command.exited().await } else { pending().await } };
            let time_is_up =
                async { if let Some(deadline) = deadline { sleep_until(deadline).await } else { pending().await } };
            tokio::select! {
                ending = signals.next() => return Ok(ending),
                () = exited => return Ok(Ending::TargetEnded),
                () = time_is_up => return Ok(Ending::TimeIsUp),
                () = rings.readable() => more = self.drain(),
                () = tokio::task::yield_now(), if more => more = self.drain(),
                () = readable_after(&changes, rest_until) => {
                    let opened = self.pipeline.collector.processes.files.opened();
                    self.pipeline.catch_up();
                    let is_news = self.pipeline.collector.processes.files.opened() != opened;
                    rest_until = (!is_news).then(|| Instant::now() + REST_AFTER_NOTHING_NEW);
                }
                () = sleep_until(census_at) => census_at = (census_at + self.take_census()).max(Instant::now()),
                _ = ticks.tick() => {
                    more = self.drain();
                    if self.tick() {
                        changes = Watch::new(self.pipeline.cpus.descriptors())?;
                    }
                    if self.target_has_ended() {
                        return Ok(Ending::TargetEnded);
                    }
                }
            }
        }
    }

    fn target_has_ended(&self) -> bool {
        match &self.options.target {
            Target::Processes(pids) => {
                !pids.iter().any(|&pid| self.system.is_running(pid)) && self.survivors().next().is_none()
            }
            Target::Cgroup(directory) => !directory.exists(),
            _ => false,
        }
    }
}
