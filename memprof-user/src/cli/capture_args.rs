//! The options of the verbs that record, and the steps that they share.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use indicatif::ProgressBar;

use super::partial::Partial;
use super::print::{self, say};
use crate::capture::{self, Capture, Finished, Frames, Options, Signals, Target, Unwind, Woken};
use crate::model::Recording;
use crate::procfs::System;
use crate::render::text::clipped;

const HZ_FOR_A_COMMAND: u64 = 499;
const HZ_FOR_WHAT_RUNS: u64 = 99;

#[derive(clap::Args)]
#[command(next_help_heading = "What to sample")]
pub struct CaptureArgs {
    /// Events, separated by commas; a leading + adds them to the defaults
    ///
    /// The defaults are cpu and pages (page-alloc, page-free, page-live and page-peak), and where the machine has them cycles, instructions,
    /// branch-misses and cache-misses. There are also off-cpu, perf's generic names such as page-faults, and raw rNNNN.
    #[arg(short, long = "event", value_name = "EVENT")]
    events: Vec<String>,
    /// Samples a second, for each event [default: 499 for a command, 19 in the agent, 99 otherwise]
    #[arg(short = 'F', long, value_name = "HZ", value_parser = clap::value_parser!(u64).range(1..=100_000))]
    frequency: Option<u64>,
    /// Take a stack every so many bytes of pages [default: 256K, wider under load]
    #[arg(long, value_name = "SIZE", value_parser = page_interval)]
    page_interval: Option<u64>,
    /// Sample malloc and its relatives too
    #[arg(long)]
    heap: bool,
    /// With --heap and a command, take a stack every so many bytes; 1 takes every block [default: 512K]
    #[arg(long, value_name = "SIZE", value_parser = heap_interval, requires_all = ["heap", "command"])]
    heap_interval: Option<u64>,
    /// How to take user stacks
    #[arg(long, value_enum, default_value = "auto")]
    unwind: Unwind,
    /// Keep only kernel frames, and read no user memory
    #[arg(long, conflicts_with = "user_only")]
    kernel_only: bool,
    /// Keep only user frames
    #[arg(long)]
    user_only: bool,
    /// Ask JVMs for the names of their methods [default for a command and for -p]
    #[arg(long, conflicts_with = "no_attach")]
    attach: bool,
    /// Leave JVMs alone
    #[arg(long)]
    no_attach: bool,
    #[command(flatten)]
    target: TargetArgs,
    /// Stop after this long, such as 30s or 5m
    #[arg(short, long, value_parser = duration, help_heading = "Target")]
    duration: Option<Duration>,
}

#[derive(clap::Args)]
#[group(multiple = false)]
#[command(next_help_heading = "Target")]
struct TargetArgs {
    /// Running processes, with their descendants
    #[arg(short, long = "pid", value_name = "PID", value_delimiter = ',')]
    pids: Vec<u32>,
    /// A cgroup v2, with those below it
    #[arg(short = 'G', long, value_name = "CGROUP")]
    cgroup: Option<PathBuf>,
    /// Every process in this PID namespace and below
    #[arg(short, long)]
    all: bool,
    /// A command to run, with its descendants
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = seconds.or_else(|| humantime::parse_duration(text).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or_else(|| "give a time such as 500ms, 30s or 5m".to_owned())
}

/// As a fraction.
pub fn percentage(text: &str) -> Result<f64, &'static str> {
    // A bare 0.5 could be a half, or half a percent.
    let percent = text.trim().strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    Ok(percent
        .filter(|percent| (0.0..1e6).contains(percent))
        .ok_or("give a percentage with its sign, such as 3% or 0.5%")?
        / 100.0)
}

pub fn size(text: &str) -> Result<u64, String> {
    parse_size::Config::new()
        .with_binary()
        .parse_size(text)
        .map_err(|_| "give a size such as 512, 64K or 1M".to_owned())
}

fn heap_interval(text: &str) -> Result<u64, String> {
    size(text).ok().filter(|size| (1..=1 << 30).contains(size)).ok_or_else(|| "give a size from 1 to 1G".to_owned())
}

fn page_interval(text: &str) -> Result<u64, String> {
    size(text)
        .ok()
        .filter(|size| (4 << 10..=1 << 30).contains(size))
        .ok_or_else(|| "give a size from 4K to 1G".to_owned())
}

impl TargetArgs {
    fn resolve(self) -> Result<Target> {
        let system = System::default();
        match (self.command.split_first(), &self.cgroup) {
            (Some((program, arguments)), _) => Ok(Target::Command(program.clone(), arguments.to_vec())),
            (_, Some(cgroup)) => Target::cgroup(&system, cgroup),
            _ if self.all => Ok(Target::All),
            _ if !self.pids.is_empty() => Target::processes(&system, &self.pids),
            _ => bail!("nothing to profile. Give a command after `--`, or -p PID, -G CGROUP or -a"),
        }
    }
}

impl CaptureArgs {
    pub fn has_command(&self) -> bool {
        !self.target.command.is_empty()
    }

    /// For the agent, whose target is everything unless it is told otherwise.
    pub fn continuous(mut self, default_hz: u64) -> Result<Options> {
        let target = &mut self.target;
        target.all |= target.pids.is_empty() && target.cgroup.is_none() && target.command.is_empty();
        (self.frequency, self.no_attach) = (self.frequency.or(Some(default_hz)), true);
        Ok(Options { is_continuous: true, ..self.options()? })
    }

    pub fn options(mut self) -> Result<Options> {
        self.events.extend(self.heap.then(|| "+heap".to_owned()));
        let (events, target) = (capture::select(&self.events)?, self.target.resolve()?);
        let default_hz = if matches!(target, Target::Command(..)) { HZ_FOR_A_COMMAND } else { HZ_FOR_WHAT_RUNS };
        let frames = match (self.kernel_only, self.user_only) {
            (true, _) => Frames::Kernel,
            (_, true) => Frames::User,
            _ => Frames::Both,
        };
        let attaches = self.attach || !self.no_attach && matches!(target, Target::Command(..) | Target::Processes(_));
        let (frequency_hz, page_interval) = (self.frequency.unwrap_or(default_hz), self.page_interval);
        Ok(Options {
            page_interval,
            heap_interval: self.heap_interval,
            unwind: self.unwind,
            frames,
            attaches,
            duration: self.duration,
            ..Options::new(target, events, frequency_hz)
        })
    }

    pub fn record(self, file: &Path, save: impl FnOnce(&Recording) -> Result<String>) -> Result<u8> {
        let options = self.options()?;
        with_signals(async |signals| record(options, file, signals, save).await)
    }
}

/// Runs `work` with SIGINT and SIGTERM caught.
pub fn with_signals<T>(work: impl AsyncFnOnce(&mut Signals) -> Result<T>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async { work(&mut Signals::catch()?).await })
}

/// Records, has `save` write `file` and return the closing words, and returns the exit code.
pub async fn record(
    options: Options,
    file: &Path,
    signals: &mut Signals,
    save: impl FnOnce(&Recording) -> Result<String>,
) -> Result<u8> {
    // A command has the terminal to itself.
    let progress = if options.target.is_command() { ProgressBar::hidden() } else { print::spinner() };
    let mut capture = Capture::prepare(options)?;
    let mut partial = Partial::beside(file, &mut capture);
    capture.begin()?;
    log::info!("sampling");
    if !progress.is_hidden() {
        progress.set_message(format!("recording {}; Ctrl-C ends it", clipped(capture.target(), 50)));
        progress.enable_steady_tick(Duration::from_millis(250));
    }
    let never = std::future::pending::<std::convert::Infallible>();
    let Woken::Ended(ending) = Partial::sample_until(&mut partial, &mut capture, signals, never).await?;
    let mut finished = capture.end(ending);
    progress.finish_and_clear();
    let saved = Partial::settle(partial, save(&finished.recording));
    let code = conclude(&mut finished, signals).await?;
    say(&saved?);
    Ok(code)
}

/// Sees the command to its end, if there is one, and returns the exit code.
pub async fn conclude(finished: &mut Finished, signals: &mut Signals) -> Result<u8> {
    let waiting = || say("memprof: waiting for the command to stop; one more Ctrl-C kills it\n");
    let Some(command) = finished.command.take() else { return Ok(0) };
    command.conclude(finished.ending, signals, waiting).await
}
