//! The launched command: starting it, and seeing it to its end.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::process::{Child, Command};
use tokio::time::timeout;

use super::{Ending, Signals};
use crate::procfs::System;
use crate::sys::launch::{self, Signal};

/// The terminal sends Ctrl-C to the command too, and many programs take a second one as "quit without saving".
const PATIENCE_AFTER_CTRL_C: Duration = Duration::from_secs(2);
const PATIENCE_IN_SILENCE: Duration = Duration::from_secs(3);

pub struct Launched {
    child: Child,
    pid: u32,
    /// The command's processes that ran when sampling stopped, with their start times.
    survivors: Vec<(u32, Option<u64>)>,
}

impl Launched {
    pub(super) fn start(
        program: &OsString,
        arguments: &[OsString],
        environment: &[(OsString, OsString)],
    ) -> Result<Self> {
        let child = Command::from(launch::command(program, arguments))
            .envs(environment.iter().cloned())
            .spawn()
            .map_err(|error| {
                let remedy = match error.kind() {
                    ErrorKind::NotFound => "Check its name, or give its full path: sudo has a PATH of its own",
                    _ => "Check that it is a program which this user may run",
                };
                anyhow!("cannot run {}: {error}. {remedy}", program.display())
            })?;
        Ok(Self { pid: child.id().unwrap_or(0), child, survivors: Vec::new() })
    }

    pub(super) fn pid(&self) -> u32 {
        self.pid
    }

    pub(super) async fn exited(&mut self) {
        let _ = self.child.wait().await;
    }

    pub(super) fn note_descendants(&mut self, system: &System, pids: impl Iterator<Item = u32>) {
        self.survivors = pids.map(|pid| (pid, system.start_ns(pid))).collect();
    }

    fn signal(&self, signal: Signal) {
        for &(pid, start_ns) in &self.survivors {
            launch::signal(pid, signal, || System::default().start_ns(pid) == start_ns);
        }
    }

    /// Ends the command if the recording ended first, and returns the exit code to pass on.
    /// `waiting` is called if that takes a while.
    pub async fn conclude(mut self, ending: Ending, signals: &mut Signals, waiting: impl FnOnce()) -> Result<u8> {
        let heard_ctrl_c = ending == Ending::Interrupted && launch::is_in_foreground();
        let patience = if heard_ctrl_c { PATIENCE_AFTER_CTRL_C } else { Duration::ZERO };
        let is_running = self.child.try_wait()?.is_none() && timeout(patience, self.exited()).await.is_err();
        if is_running {
            self.signal(if ending == Ending::Interrupted { Signal::INT } else { Signal::TERM });
            if timeout(PATIENCE_IN_SILENCE, self.exited()).await.is_err() {
                waiting();
                tokio::select! {
                    () = self.exited() => {}
                    _ = signals.next() => self.signal(Signal::KILL),
                }
            }
        }
        let status = self.child.wait().await?;
        // A command that was stopped because the time was up has not failed.
        let was_stopped = is_running && ending == Ending::TimeIsUp;
        Ok(if was_stopped {
            0
        } else {
            status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
        })
    }
}
