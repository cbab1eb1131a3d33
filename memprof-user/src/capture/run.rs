//! Drives a capture until its target ends, its time is up, or a signal comes.

use std::ffi::OsString;
use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{Instant, sleep_until};

use super::heap::Heap;
use super::pace::SHORT_REST;
use super::{Capture, Launched, Target};
use crate::model::Recording;
use crate::runtimes::Leftovers;
use crate::sys::readiness::Watch;

/// So few changes at once are far from filling their buffer.
const CALM_CHANGES: usize = 100;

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
    pub(super) _leftovers: (Leftovers, Heap),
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

/// Why sampling has paused.
pub enum Woken<T> {
    Ended(Ending),
    By(T),
}

async fn readable_after(watch: &Watch, moment: Option<Instant>) {
    if let Some(moment) = moment {
        sleep_until(moment).await;
    }
    watch.readable().await;
}

impl Capture {
    /// Starts sampling, and launches the command if there is one.
    pub fn begin(&mut self) -> Result<()> {
        self.start()?;
        if let Target::Command(program, arguments) = &self.options.target {
            self.pipeline.scheduling.iter_mut().for_each(|sums| sums.watch_cgroup_of(std::process::id()));
            let command = Launched::start(program, arguments, &self.environment)?;
            self.expect(command.pid());
            self.command = Some(command);
        }
        Ok(())
    }

    /// What a command that this thread launches needs in its environment.
    pub fn environment(&self) -> &[(OsString, OsString)] {
        &self.environment
    }

    /// Follows a command that this thread has just launched.
    pub fn expect(&mut self, pid: u32) {
        self.pipeline.collector.processes.expect(pid);
    }

    /// Handles samples until `wake` is ready. Nothing is lost if the next call follows soon.
    pub async fn sample_until<T>(&mut self, signals: &mut Signals, wake: impl Future<Output = T>) -> Result<Woken<T>> {
        let rings = Watch::new(self.rings.descriptors())?;
        let mut changes = Watch::new(self.pipeline.cpus.descriptors())?;
        let (mut rest_until, mut more, mut wake) = (None, false, pin!(wake));
        loop {
            let ([tick_at, census_at], deadline, command) = (self.due, self.deadline, &mut self.command);
            let exited = async { if let Some(command) = command { command.exited().await } else { pending().await } };
            let time_is_up =
                async { if let Some(deadline) = deadline { sleep_until(deadline).await } else { pending().await } };
            tokio::select! {
                value = &mut wake => return Ok(Woken::By(value)),
                ending = signals.next() => return Ok(Woken::Ended(ending)),
                () = exited => return Ok(Woken::Ended(Ending::TargetEnded)),
                () = time_is_up => return Ok(Woken::Ended(Ending::TimeIsUp)),
                () = rings.readable() => more = self.drain(),
                () = tokio::task::yield_now(), if more => more = self.drain(),
                () = readable_after(&changes, rest_until) => {
                    let opened = self.pipeline.collector.processes.files.opened();
                    let is_calm = self.pipeline.catch_up() < CALM_CHANGES;
                    let is_news = self.pipeline.collector.processes.files.opened() != opened;
                    let rest = if is_calm { self.pace.calm_rest } else { SHORT_REST };
                    rest_until = (!is_news).then(|| Instant::now() + rest);
                }
                () = sleep_until(census_at) => self.due[1] = (census_at + self.take_census()).max(Instant::now()),
                () = sleep_until(tick_at) => {
                    more = self.drain();
                    self.due[0] = (tick_at + Duration::from_nanos(self.tick_ns())).max(Instant::now());
                    if self.tick() {
                        changes = Watch::new(self.pipeline.cpus.descriptors())?;
                    }
                    if self.target_has_ended() {
                        return Ok(Woken::Ended(Ending::TargetEnded));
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
