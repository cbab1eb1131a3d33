//! Starts the profiled command as it would have started without memprof, and signals it.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;

use nix::unistd::{Gid, Uid, setgid, setgroups, setuid};
pub use rustix::process::Signal;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, setrlimit};

use super::privileges::Invoker;

/// The variables with a bearer token and with a password, which no other process gets.
pub const CREDENTIALS: [&str; 2] = ["MEMPROF_BEARER_TOKEN", "MEMPROF_BASIC_AUTH"];

static INHERITED_FILE_LIMIT: OnceLock<Rlimit> = OnceLock::new();

/// Lets memprof open as many files as it may, and returns that number. Commands keep the old limit.
pub fn raise_file_limit() -> u64 {
    let inherited = *INHERITED_FILE_LIMIT.get_or_init(|| getrlimit(Resource::Nofile));
    let _ = setrlimit(Resource::Nofile, Rlimit { current: inherited.maximum, ..inherited });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// The command, set to run without memprof's privileges, and under sudo as the invoking user.
pub fn command(program: &OsString, arguments: &[OsString]) -> Command {
    let mut command = Command::new(program);
    command.args(arguments).env_remove(CREDENTIALS[0]).env_remove(CREDENTIALS[1]);
    let invoker = Invoker::find();
    if let Some(account) = invoker.and_then(Invoker::account) {
        command.env("HOME", &account.dir).env("USER", &account.name).env("LOGNAME", &account.name);
    }
    let identity = invoker.map(|invoker| (invoker, invoker.groups()));
    let file_limit = INHERITED_FILE_LIMIT.get().copied();
    let prepare = move || -> io::Result<()> {
        rustix::thread::clear_ambient_capability_set()?;
        if let Some(limit) = file_limit {
            setrlimit(Resource::Nofile, limit)?;
        }
        if let Some((invoker, groups)) = &identity {
            setgroups(groups)?;
            setgid(Gid::from_raw(invoker.gid))?;
            setuid(Uid::from_raw(invoker.uid))?;
        }
        Ok(())
    };
    // SAFETY: between fork and exec the closure only makes system calls; it neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
    command
}

/// Whether what is typed at the terminal reaches this process's group.
pub fn is_in_foreground() -> bool {
    let terminal = std::fs::File::open("/dev/tty");
    terminal.is_ok_and(|terminal| nix::unistd::tcgetpgrp(terminal) == Ok(nix::unistd::getpgrp()))
}

/// The id of the calling thread.
pub fn own_tid() -> u32 {
    rustix::thread::gettid().as_raw_nonzero().get() as u32
}

/// Signals a process, unless `is_the_one` says that its id has gone to another.
pub fn signal(pid: u32, signal: Signal, is_the_one: impl FnOnce() -> bool) {
    // The descriptor stays with the process that has the id now, so the check cannot go stale.
    let handle = Pid::from_raw(pid as i32)
        .and_then(|pid| rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty()).ok());
    if let Some(handle) = handle.filter(|_| is_the_one()) {
        let _ = rustix::process::pidfd_send_signal(handle, signal);
    }
}

/// Limits the memory that this process can allocate, and has it leave no core file.
pub fn confine_self(data_bytes: u64) {
    let limit = |resource, bytes| setrlimit(resource, Rlimit { current: Some(bytes), maximum: Some(bytes) });
    let _ = limit(Resource::Data, data_bytes);
    // At 0, the kernel would still pipe a dump to a handler.
    let _ = limit(Resource::Core, 1);
}
