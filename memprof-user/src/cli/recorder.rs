//! `memprof start`, `mark` and `stop`: a recording in the background, and its socket.
//!
//! A recorder holds a lock for as long as it lives, and takes orders on a socket that only its user can reach. No
//! process id is kept, so none can go stale, and nothing is ever signalled.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixListener;

use super::capture_args::{CaptureArgs, conclude, with_signals};
use super::partial::Partial;
use super::print::say;
use super::record;
use crate::capture::{Capture, Ending, Signals, Woken};
use crate::sys::output::{Destination, Directory, PRIVATE};

/// It tells the recorder that it is one.
const DETACHED: &str = "--detached";
const STOP: &str = "stop";
const MARK: &str = "mark ";
const DONE: &str = "done";
const MAX_ORDER_BYTES: u64 = 256;
const POLL: Duration = Duration::from_millis(5);

#[derive(clap::Args)]
pub struct Name {
    /// Which recorder, if there are several
    #[arg(long, default_value = "default", value_parser = plain)]
    name: String,
}

#[derive(clap::Args)]
pub struct StartArgs {
    /// The recording to write
    #[arg(short, long, value_name = "FILE", default_value = record::DEFAULT_FILE)]
    output: PathBuf,
    #[command(flatten)]
    recorder: Name,
    #[arg(long, hide = true)]
    detached: bool,
    #[command(flatten)]
    capture: CaptureArgs,
}

#[derive(clap::Args)]
pub struct MarkArgs {
    /// The phase that begins, and lasts until the next
    #[arg(value_name = "NAME", value_parser = phase)]
    phase: String,
    #[command(flatten)]
    recorder: Name,
}

fn plain(text: &str) -> Result<String, &'static str> {
    let is_plain = (1..=40).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    is_plain.then(|| text.to_owned()).ok_or("give up to 40 letters, digits, - and _")
}

fn phase(text: &str) -> Result<String, &'static str> {
    ((1..=200).contains(&text.len()) && !text.contains(char::is_control))
        .then(|| text.to_owned())
        .ok_or("give a name of up to 200 bytes, on one line")
}

struct State<'a> {
    directory: Directory,
    name: &'a str,
    lock: File,
}

impl<'a> State<'a> {
    fn open(Name { name }: &'a Name) -> Result<Self> {
        // The same from every login of this user.
        let path = match rustix::process::geteuid().as_raw() {
            0 => PathBuf::from("/run/memprof"),
            uid => PathBuf::from(format!("/tmp/memprof-{uid}")),
        };
        let directory = Directory::create_private(&path)?;
        Ok(Self { lock: directory.open_state(&format!("{name}.lock"))?, directory, name })
    }

    fn file(&self, extension: &str) -> PathBuf {
        self.directory.path().join(self.name).with_extension(extension)
    }

    fn is_running(&self) -> bool {
        self.lock.try_lock_shared().is_err() || self.lock.unlock().is_err()
    }

    fn clear(&self) {
        ["socket", "result"].into_iter().for_each(|extension| drop(std::fs::remove_file(self.file(extension))));
    }

    /// Returns once it is carried out, or the recorder has ended.
    fn order(&self, order: &str) -> std::io::Result<bool> {
        let (mut stream, mut answer) = (UnixStream::connect(self.file("socket"))?, String::new());
        stream.write_all(format!("{order}\n").as_bytes())?;
        stream.read_to_string(&mut answer).map(|_| answer == DONE)
    }

    /// The exit code and the closing words of a recorder that has ended by itself, or been stopped.
    fn result(&self) -> Option<(u8, String)> {
        serde_json::from_slice(&std::fs::read(self.file("result")).ok()?).ok()
    }
}

pub fn start(args: StartArgs) -> Result<u8> {
    let state = State::open(&args.recorder)?;
    let busy = || {
        anyhow!(
            "the recorder `{}` is running already. End it with `memprof stop`, or choose another --name",
            state.name
        )
    };
    if args.detached {
        rustix::process::setsid()?;
        state.lock.try_lock().map_err(|_| busy())?;
        state.clear();
        return with_signals(async |signals| detached(&state, args.capture, &args.output, signals).await);
    }
    ensure!(!state.is_running(), busy());
    // A command's output has no bound, and /run is in memory.
    let log_path = if args.capture.has_command() { args.output.with_added_extension("log") } else { state.file("log") };
    let log = Destination::prepare(&log_path)?.into_log()?;
    let mut command = Command::new(std::env::current_exe()?);
    command.arg0("memprof").args(["start", DETACHED]).args(std::env::args_os().skip(2));
    // With no descriptor of the connection left open, ssh can return.
    let mut recorder = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn()?;
    let is_ours = |stream: UnixStream, pid: u32| {
        nix::sys::socket::getsockopt(&stream, nix::sys::socket::sockopt::PeerCredentials)
            .is_ok_and(|peer| peer.pid() as u32 == pid)
    };
    while !UnixStream::connect(state.file("socket")).is_ok_and(|stream| is_ours(stream, recorder.id())) {
        match recorder.try_wait()? {
            Some(_) if state.result().is_some() => break,
            Some(_) => {
                bail!(std::fs::read_to_string(&log_path)?.trim().trim_start_matches("memprof: ").to_owned())
            }
            None => std::thread::sleep(POLL),
        }
    }
    let which = if state.name == "default" { String::new() } else { format!(" --name {}", state.name) };
    say(&format!(
        "Recording. `memprof mark NAME{which}` begins a phase, and `memprof stop{which}` writes {}.\n",
        args.output.display()
    ));
    Ok(0)
}

async fn detached(state: &State<'_>, capture: CaptureArgs, output: &Path, signals: &mut Signals) -> Result<u8> {
    let (destination, mut capture) = (Destination::prepare(output)?, Capture::prepare(capture.options()?)?);
    let mut partial = Partial::beside(output, &mut capture);
    capture.begin()?;
    let listener = UnixListener::bind(state.file("socket"))?;
    let ending = loop {
        let (order, mut stream) =
            match Partial::sample_until(&mut partial, &mut capture, signals, next_order(&listener)).await? {
                Woken::By(Ok(order)) => order,
                Woken::By(Err(_)) => continue,
                Woken::Ended(ending) => break ending,
            };
        if order == STOP {
            break Ending::TimeIsUp;
        }
        if let Some(phase) = order.strip_prefix(MARK) {
            let next_tick = tokio::time::sleep(capture.until_next_tick());
            if let Woken::Ended(ending) = capture.sample_until(signals, next_tick).await? {
                break ending;
            }
            capture.mark(phase.to_owned());
            let _ = stream.write_all(DONE.as_bytes()).await;
        }
    };
    let mut finished = capture.end(ending);
    let saved = Partial::settle(partial, record::save(destination, &std::path::absolute(output)?, &finished.recording));
    // A command that is told to stop may take its time, and nobody has to wait for that.
    let code = if ending == Ending::TargetEnded { conclude(&mut finished, signals).await? } else { 0 };
    let result = saved.map_or_else(|error| (super::ERROR, format!("memprof: {error:#}\n")), |words| (code, words));
    state.directory.write(format!("{}.result", state.name), PRIVATE, &serde_json::to_vec(&result)?)?;
    drop(listener);
    state.lock.unlock()?;
    conclude(&mut finished, signals).await
}

async fn next_order(listener: &UnixListener) -> Result<(String, tokio::net::UnixStream)> {
    let ((mut stream, _), mut order) = (listener.accept().await?, String::new());
    tokio::time::timeout(
        Duration::from_secs(5),
        BufReader::new((&mut stream).take(MAX_ORDER_BYTES)).read_line(&mut order),
    )
    .await??;
    Ok((order.trim_end_matches('\n').to_owned(), stream))
}

fn why_absent(state: &State<'_>) -> anyhow::Error {
    let name = state.name;
    match () {
        () if state.is_running() || state.result().is_some() => {
            anyhow!("the recorder `{name}` has ended by itself. `memprof stop` says how")
        }
        () if state.file("socket").exists() => {
            anyhow!("the recorder `{name}` was killed. What it had saved is beside its file, in *.partial-*")
        }
        () => anyhow!("no recorder `{name}` is running as this user. `memprof start` begins one"),
    }
}

pub fn mark(args: &MarkArgs) -> Result<()> {
    let state = State::open(&args.recorder)?;
    ensure!(state.order(&format!("{MARK}{}", args.phase)).unwrap_or(false), why_absent(&state));
    Ok(())
}

pub fn stop(name: &Name) -> Result<u8> {
    let state = State::open(name)?;
    // One that is still starting has no socket yet.
    while state.is_running() && state.order(STOP).is_err() {
        std::thread::sleep(POLL);
    }
    state.lock.lock().context("cannot wait for the recorder")?;
    state.lock.unlock()?;
    let result = state.result().ok_or_else(|| why_absent(&state));
    state.clear();
    let (code, words) = result?;
    say(&words);
    Ok(code)
}
