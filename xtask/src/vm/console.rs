//! Follows a guest's serial console, and has a guest that falls silent show where its threads are.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result};

/// What the guest prints last if every suite passed.
pub const PASSED: &str = "memprof-vm: passed";
/// No test takes half as long.
pub const SILENCE: Duration = Duration::from_secs(75);
/// To QEMU, Ctrl-A and `b` is a break. To Linux, the next key is then a SysRq: log all, the threads, the CPUs.
const SHOW_STACKS: [&str; 3] = ["\x01b9", "\x01bt", "\x01bl"];
const REPEATED_LINES: usize = 120;

/// Prints what the guest does. Unless it passes, returns the end of what it said of anything but passed tests.
pub fn failure(mut qemu: Command, silence: Duration) -> Result<Option<String>> {
    let mut guest = qemu.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("cannot start QEMU")?;
    let (mut keys, screen) = guest.stdin.take().zip(guest.stdout.take()).context("QEMU has no console")?;
    let (sender, lines) = mpsc::channel();
    std::thread::spawn(move || {
        BufReader::new(screen).split(b'\n').map_while(Result::ok).all(|line| sender.send(line).is_ok())
    });
    let mut said = Vec::new();
    let mut is_silent_for = |pause: Duration| loop {
        match lines.recv_timeout(pause) {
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
    if said.iter().any(|line| line == PASSED) {
        return Ok(None);
    }
    let last_test = said.iter().rfind(|line| line.starts_with("test ")).cloned().unwrap_or_default();
    said.retain(|line| !line.is_empty() && !line.ends_with("... ok"));
    said.extend(has_stalled.then(|| format!("It fell silent for {silence:?} at: {last_test}")));
    Ok(Some(said[said.len().saturating_sub(REPEATED_LINES)..].join("\n")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_that_fails_or_falls_silent_says_where() {
        let boot = |script: &str| {
            let mut guest = Command::new("sh");
            guest.args(["-c", script]);
            failure(guest, Duration::from_secs(2)).unwrap()
        };
        assert_eq!(boot(&format!("echo test a ... ok; echo {PASSED}")), None);
        assert_eq!(boot("echo test a ... FAILED; echo test b ... ok").unwrap(), "test a ... FAILED");
        let stalled = boot("echo test a ... ok; exec sleep 60").unwrap();
        assert_eq!(stalled, "It fell silent for 2s at: test a ... ok");
    }
}
