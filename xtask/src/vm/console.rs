//! Follows a guest's serial console, and has a guest that falls silent show where its threads are.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// What the guest prints last if every suite passed.
pub const PASSED: &str = "memprof-vm: passed";
/// No test takes half as long.
pub const SILENCE: Duration = Duration::from_secs(75);
/// To QEMU, Ctrl-A and `b` is a break. To Linux, the next key is then a SysRq: log all, the threads, the CPUs.
const SHOW_STACKS: [&str; 3] = ["\x01b9", "\x01bt", "\x01bl"];
const TIME_LIMIT: Duration = Duration::from_secs(600);
const REPEATED_LINES: usize = 120;

pub struct Transcript {
    said: Vec<String>,
    has_stalled: bool,
}

/// Prints what the guest says, until it ends or falls silent.
pub fn follow(mut qemu: Command, silence: Duration) -> Result<Transcript> {
    let mut guest = qemu.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("cannot start QEMU")?;
    let (mut keys, screen) = guest.stdin.take().zip(guest.stdout.take()).context("QEMU has no console")?;
    let (sender, lines) = mpsc::channel();
    std::thread::spawn(move || {
        BufReader::new(screen).split(b'\n').map_while(Result::ok).all(|line| sender.send(line).is_ok())
    });
    let (mut said, started) = (Vec::new(), Instant::now());
    let mut is_silent_for = |pause: Duration| loop {
        match lines.recv_timeout(pause) {
            Ok(_) if started.elapsed() > TIME_LIMIT => break true,
            Ok(line) => {
                let line = String::from_utf8_lossy(&line).trim_end().to_owned();
                println!("{line}");
                said.push(line);
            }
            Err(why) => break why == RecvTimeoutError::Timeout,
        }
    };
    let has_stalled = is_silent_for(silence);
    for request in SHOW_STACKS.iter().filter(|_| has_stalled) {
        let _ = keys.write_all(request.as_bytes());
        is_silent_for(silence / 25);
    }
    guest.kill()?;
    guest.wait()?;
    Ok(Transcript { said, has_stalled })
}

impl Transcript {
    pub fn has_passed(&self) -> bool {
        self.said.iter().any(|line| line == PASSED)
    }

    /// Whether a CPU was stuck in the kernel.
    pub fn has_locked_up(&self) -> bool {
        self.said.iter().any(|line| line.contains("BUG: soft lockup") || line.contains("not syncing: RCU Stall"))
    }

    pub fn passed_tests(&self) -> impl Iterator<Item = &str> {
        self.said.iter().filter_map(|line| line.strip_prefix("test ")?.strip_suffix(" ... ok"))
    }

    /// The end of what it said of anything but passed tests.
    pub fn trouble(&self) -> String {
        let mut lines: Vec<_> =
            self.said.iter().map(String::as_str).filter(|line| !line.is_empty() && !line.ends_with("... ok")).collect();
        if self.has_stalled {
            lines.push("It got no further than:");
            lines.extend(self.said.iter().rfind(|line| line.starts_with("test ")).map(String::as_str));
        }
        lines[lines.len().saturating_sub(REPEATED_LINES)..].join("\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_told_from_a_lockup_and_both_say_where() {
        let boot = |script: &str| {
            let mut guest = Command::new("sh");
            guest.args(["-c", script]);
            follow(guest, Duration::from_secs(2)).unwrap()
        };
        assert!(boot(&format!("echo test a ... ok; echo {PASSED}")).has_passed());
        let failed = boot("echo test a ... FAILED; echo test b ... ok");
        assert!(!failed.has_passed() && !failed.has_locked_up() && failed.passed_tests().eq(["b"]));
        assert_eq!(failed.trouble(), "test a ... FAILED");
        let stalled = boot("echo test a ... ok; exec sleep 60");
        assert!(!stalled.has_locked_up() && boot("echo watchdog: BUG: soft lockup").has_locked_up());
        assert_eq!(stalled.trouble(), "It got no further than:\ntest a ... ok");
    }
}
