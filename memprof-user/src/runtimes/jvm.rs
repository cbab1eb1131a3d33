//! HotSpot 17 and later, which writes a map of its compiled code when it is asked over its attach socket.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::code_map::{self, Owner};
use super::jit::Compiler;
use super::{Exports, Found, Runtime};
use crate::process::{Binary, SourceLine};
use crate::procfs::System;
use crate::sys::launch::{self, Signal};
use crate::sys::{clock, privileges, socket, target_file};

pub const SYMBOL: &str = "JVM_GetManagement";
/// For a JVM to open its socket, and for each answer.
const PATIENCE: Duration = Duration::from_secs(5);
const ASK_EVERY: Duration = Duration::from_secs(2);
/// A large JVM is asked so rarely that it spends one part in this many answering.
const REST_PER_ANSWER: u32 = 200;
const MAX_ANSWER_BYTES: u64 = 1 << 16;

pub struct Jvm;

impl Runtime for Jvm {
    fn recognise(&self, _: &Binary, exports: &Exports) -> Option<Found> {
        exports.contains_key(SYMBOL).then_some(Found::Jit(&Self))
    }

    /// Older JVMs do not know the last flag, and must start all the same.
    fn launch_flags(&self) -> Option<(&'static str, &'static str)> {
        let flags = "-XX:+PreserveFramePointer -XX:+IgnoreUnrecognizedVMOptions -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit";
        Some(("JAVA_TOOL_OPTIONS", flags))
    }
}

impl Compiler for Jvm {
    /// Drops the return type from `int pkg.Class.method(long)`.
    fn source_line(&self, name: &str) -> SourceLine {
        let is_method = |(kind, method): &(&str, &str)| {
            !kind.contains('(')
                && method.ends_with(')')
                && method.split('(').next().is_some_and(|path| path.contains('.'))
        };
        let function = name.split_once(' ').filter(is_method).map_or(name, |(_, method)| method);
        SourceLine { function: function.to_owned(), file: String::new(), line: 0 }
    }

    fn needs_asking(&self) -> bool {
        true
    }
}

pub struct Answer {
    pub map: Vec<u8>,
    pub time_ns: u64,
    pub keeps_frame_pointers: bool,
    took: Duration,
}

/// Asks one JVM, each time on a thread of its own, so that a stuck JVM holds nothing up.
pub struct Attachment {
    system: System,
    owner: Owner,
    channel: (Sender<Result<Answer>>, Receiver<Result<Answer>>),
    received: Vec<Result<Answer>>,
    is_asking: bool,
    /// `None` after a failure: a JVM that did not answer the signal must not get another.
    due: Option<Instant>,
}

impl Attachment {
    pub fn new(system: System, owner: Owner) -> Self {
        Self {
            system,
            owner,
            channel: mpsc::channel(),
            received: Vec::new(),
            is_asking: false,
            due: Some(Instant::now()),
        }
    }

    pub fn ask_if_due(&mut self) {
        if self.due.is_some_and(|due| due <= Instant::now()) {
            self.ask();
        }
    }

    pub fn ask(&mut self) {
        if self.is_asking || self.due.is_none() || !self.system.is_running(self.owner.pid) {
            return;
        }
        let (system, owner, answers) = (self.system.clone(), self.owner.clone(), self.channel.0.clone());
        self.is_asking =
            std::thread::Builder::new().name("attach".into()).spawn(move || answers.send(ask(&system, &owner))).is_ok();
    }

    pub fn wait_until(&mut self, deadline: Instant) {
        if self.is_asking {
            let answer = self.channel.1.recv_timeout(deadline.saturating_duration_since(Instant::now()));
            self.received.push(answer.context("it did not answer in time").flatten());
        }
    }

    pub fn answers(&mut self) -> Vec<Result<Answer>> {
        self.received.extend(self.channel.1.try_iter());
        for answer in &self.received {
            self.is_asking = false;
            self.due = match answer {
                Ok(answer) => Some(Instant::now() + ASK_EVERY.max(answer.took * REST_PER_ANSWER)),
                Err(error) if error.is::<NotNow>() => Some(Instant::now() + ASK_EVERY),
                Err(_) => None,
            };
        }
        // One that has exited in the meantime is no cause for a note.
        self.received.drain(..).filter(|answer| answer.is_ok() || self.system.is_running(self.owner.pid)).collect()
    }
}

/// A reason not to ask that may pass.
#[derive(Debug)]
struct NotNow(&'static str);

impl std::fmt::Display for NotNow {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(self.0)
    }
}

impl std::error::Error for NotNow {}

/// Removes an entry of a directory when it is dropped.
struct Removal<'a>(&'a OwnedFd, String);

impl Drop for Removal<'_> {
    fn drop(&mut self) {
        target_file::remove_entry(self.0, &self.1);
    }
}

fn ask(system: &System, owner: &Owner) -> Result<Answer> {
    // It would carry the request out once it was continued, with nobody there to clear up.
    ensure!(!system.is_stopped(owner.pid), NotNow("it was stopped"));
    let tmp = owner.tmp().context("it has no /tmp")?;
    let socket_name = format!(".java_pid{}", owner.identity.own_pid);
    let exists = |name: &str| target_file::locate_entry(&tmp, Path::new(name)).is_ok();
    let needs_signal = !exists(&socket_name);
    if needs_signal {
        check_signal_is_safe(system, owner.pid)?;
    }
    let started_ns = system.start_ns(owner.pid);
    privileges::become_in_this_thread(owner.identity.uid, owner.identity.gid)
        .context("memprof cannot act as its user")?;

    // The JVM opens its socket again for the next tool that asks.
    let _socket = needs_signal.then(|| Removal(&tmp, socket_name.clone()));
    if needs_signal {
        let trigger = format!(".attach_pid{}", owner.identity.own_pid);
        let _trigger = target_file::create_entry(&tmp, &trigger)
            .context("memprof cannot write to its /tmp")?
            .then(|| Removal(&tmp, trigger));
        launch::signal(owner.pid, Signal::QUIT, || system.start_ns(owner.pid) == started_ns);
        let deadline = Instant::now() + PATIENCE;
        while !exists(&socket_name) {
            ensure!(Instant::now() < deadline && system.is_running(owner.pid), "it did not open its attach socket");
            std::thread::sleep(Duration::from_millis(2));
        }
    }
    let request = |command: &str, argument: &str| -> Result<String> {
        let mut stream =
            socket::connect(&target_file::locate_entry(&tmp, Path::new(&socket_name))?, owner.pid, PATIENCE)?;
        stream.write_all(format!("1\0{command}\0{argument}\0\0\0").as_bytes())?;
        let mut answer = Vec::new();
        stream.take(MAX_ANSWER_BYTES).read_to_end(&mut answer)?;
        Ok(String::from_utf8_lossy(&answer).into_owned())
    };
    let keeps_frame_pointers = request("printflag", "PreserveFramePointer")?.contains("+PreserveFramePointer");
    let _map = (!exists(&owner.map_name())).then(|| Removal(&tmp, owner.map_name()));
    let (time_ns, started) = (clock::monotonic_ns(), Instant::now());
    request("jcmd", "Compiler.perfmap")?;
    let took = started.elapsed();
    let map = owner
        .open_map()
        .context("it wrote no code map, which needs Java 17 or later")?
        .read_from(0, code_map::MAX_BYTES)?;
    Ok(Answer { map, time_ns, keeps_frame_pointers, took })
}

/// SIGQUIT kills a process that does not catch it, and makes a JVM that refuses attaching print all its threads.
fn check_signal_is_safe(system: &System, pid: u32) -> Result<()> {
    let has_dispatcher = system
        .threads(pid)
        .into_iter()
        .any(|tid| system.process_name(tid).is_some_and(|name| name == "Signal Dispatch"));
    ensure!(
        system.catches_signal(pid, Signal::QUIT.as_raw()) && has_dispatcher,
        NotNow("it has no attach socket, and does not handle SIGQUIT")
    );
    ensure!(!system.was_started_with(pid, "-XX:+DisableAttachMechanism"), "it runs with -XX:+DisableAttachMechanism");
    Ok(())
}
