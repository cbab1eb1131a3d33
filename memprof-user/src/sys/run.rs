//! Runs a shell command once, and reads what it cost from the kernel's own accounts. None of this needs privileges.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{ExitStatus, Stdio};

use perf_event::events::Hardware;
use rustix::process::{Pid, PidfdFlags, Signal};

use super::readiness::Watch;
use super::{clock, launch};

/// Of the command and all its descendants.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub cpu_ns: u64,
    pub wall_ns: u64,
    pub faults: u64,
    /// That of the largest process.
    pub peak_rss_bytes: u64,
    /// In user code: the kernel's depend on interrupts, and on who may count them.
    pub instructions: Option<u64>,
    pub cycles: Option<u64>,
}

/// A command in a process group of its own, which is killed when this is dropped.
pub struct Running {
    pid: Pid,
    _handle: OwnedFd,
    exit: Watch,
    start_ns: u64,
    counters: [Option<perf_event::Counter>; 2],
    is_reaped: bool,
}

impl Running {
    /// Both of its outputs go to `output`.
    pub fn start(
        script: &str,
        directory: &Path,
        environment: &[(OsString, OsString)],
        output: &File,
    ) -> io::Result<Self> {
        // What the command leaves running then becomes this process's to count.
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        // A child starts with this process's resident memory as its peak.
        super::memory::trim();
        let mut command = launch::command(&"/bin/sh".into(), &["-c".into(), script.into()]);
        command.current_dir(directory).envs(environment.iter().cloned()).process_group(0);
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?);
        let counters = [Hardware::INSTRUCTIONS, Hardware::CPU_CYCLES]
            .map(|event| perf_event::Builder::new(event).inherit(true).enable_on_exec(true).build().ok());
        let start_ns = clock::monotonic_ns();
        let pid = Pid::from_child(&command.spawn()?);
        let handle = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
        Ok(Self {
            pid,
            exit: Watch::new([handle.as_fd()].into_iter())?,
            _handle: handle,
            start_ns,
            counters,
            is_reaped: false,
        })
    }

    pub fn pid(&self) -> u32 {
        self.pid.as_raw_nonzero().get() as u32
    }

    pub async fn exited(&self) {
        self.exit.readable().await;
    }

    /// Ends whatever is left of it.
    pub fn finish(&mut self) -> (ExitStatus, Usage) {
        let mut usage = Usage { wall_ns: clock::monotonic_ns() - self.start_ns, ..Usage::default() };
        let (mut own_status, pid) = (0, self.pid.as_raw_nonzero().get());
        // The group's id cannot go to another before its leader is reaped.
        if !std::mem::replace(&mut self.is_reaped, true) {
            let _ = rustix::process::kill_process_group(self.pid, Signal::KILL);
        }
        // The leader by its own id too, in case it has left the group.
        for whom in [-pid, pid] {
            while let Some((reaped, status, used)) = reap(whom) {
                let nanoseconds = |time: libc::timeval| time.tv_sec as u64 * 1_000_000_000 + time.tv_usec as u64 * 1000;
                usage.cpu_ns += nanoseconds(used.ru_utime) + nanoseconds(used.ru_stime);
                usage.faults += (used.ru_minflt + used.ru_majflt) as u64;
                usage.peak_rss_bytes = usage.peak_rss_bytes.max(used.ru_maxrss as u64 * 1024);
                own_status = if reaped == pid { status } else { own_status };
            }
        }
        // A count that was off the hardware for a while, as on another kind of core, is no count.
        [usage.instructions, usage.cycles] = self.counters.each_mut().map(|counter| {
            let reading = counter.as_mut()?.read_count_and_time().ok()?;
            (reading.count > 0 && reading.time_running == reading.time_enabled).then_some(reading.count)
        });
        (ExitStatus::from_raw(own_status), usage)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if !self.is_reaped {
            let _ = rustix::process::kill_process(self.pid, Signal::KILL);
            self.finish();
        }
    }
}

fn reap(whom: libc::pid_t) -> Option<(libc::pid_t, libc::c_int, libc::rusage)> {
    // SAFETY: `rusage` is all integers, and the call writes only to the two places that it is given.
    unsafe {
        let (mut status, mut usage) = (0, std::mem::zeroed());
        let pid = libc::wait4(whom, &raw mut status, 0, &raw mut usage);
        (pid > 0).then_some((pid, status, usage))
    }
}
