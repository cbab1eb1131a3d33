//! `memprof agent`

use std::collections::HashSet;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::parser::ValueSource;
use clap::{CommandFactory, FromArgMatches};

use super::capture_args::{CaptureArgs, conclude, duration, percentage, size, with_signals};
use super::print::say;
use super::push::ServerArgs;
use super::{bundle, settings};
use crate::agent::{self, Budget, Happening, Retention, Settings};
use crate::capture::Options;
use crate::render::text::utc;
use crate::store::windows::{Reading, Windows};
use crate::sys::clock;
use crate::sys::output::Destination;

const HZ: u64 = 19;
const HZ_FOR_A_BUNDLE: u64 = 99;
const WINDOW: Duration = Duration::from_secs(60);
const WINDOW_FOR_A_BUNDLE: Duration = Duration::from_secs(5);
/// However many windows have to share the disk, each may have this much. Older ones go sooner instead.
const LEAST_WINDOW_BYTES: f64 = 65_536.0;
const WINDOW_BYTES_FOR_A_BUNDLE: f64 = 1_048_576.0;
/// The flags of which only one can hold.
const TARGETS: [&str; 4] = ["pids", "cgroup", "all", "command"];

#[derive(clap::Parser)]
#[command(
    about = "Record all the time, in windows that are kept within budgets",
    after_help = "Every flag can also be set as MEMPROF_NAME in the environment, or as name = \"value\" in the file of --config."
)]
pub struct Args {
    /// The directory for the windows
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// For a bug report: sample at 99 Hz with no CPU budget, and write one archive at Ctrl-C
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = bundle::DEFAULT_FILE)]
    bundle: Option<PathBuf>,
    /// Read settings from this TOML file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The length of a window [default: 60s, or 5s for a bundle]
    #[arg(long, value_name = "TIME", value_parser = window)]
    window: Option<Duration>,
    /// What to call this machine [default: its host name]
    #[arg(long, value_name = "NAME")]
    host: Option<String>,
    /// Serve /metrics and /health here, such as 127.0.0.1:9464
    #[arg(long, value_name = "ADDR", value_parser = address)]
    metrics: Option<SocketAddr>,
    /// Delete windows that are older
    #[arg(long, value_name = "TIME", value_parser = retention, default_value = "7d", help_heading = "Budgets")]
    retain: Duration,
    /// Delete the oldest windows to stay under this
    #[arg(long, value_name = "SIZE", value_parser = least::<{ 256 << 10 }>, default_value = "1G", help_heading = "Budgets")]
    max_disk: u64,
    /// Write nothing while less of the disk is free [default: 5% of it, and at most 1G]
    #[arg(long, value_name = "SIZE", value_parser = size, help_heading = "Budgets")]
    min_free: Option<u64>,
    /// Shed caches and detail near this much memory, BPF maps included [default: 128M, or twice the maps]
    #[arg(long, value_name = "SIZE", value_parser = least::<{ 16 << 20 }>, help_heading = "Budgets")]
    max_memory: Option<u64>,
    /// Halve the rate above this part of the machine's CPU time
    #[arg(long, value_name = "PERCENT", value_parser = percentage, default_value = "0.5%", help_heading = "Budgets")]
    max_cpu: f64,
    #[command(flatten)]
    servers: ServerArgs,
    #[command(flatten)]
    capture: CaptureArgs,
}

fn window(text: &str) -> Result<Duration, &'static str> {
    duration(text)
        .ok()
        .filter(|window| (100..=1_800_000).contains(&window.as_millis()))
        .ok_or("give a time from 100ms to 30m")
}

fn retention(text: &str) -> Result<Duration, &'static str> {
    // Taken as seconds, a bare 7 would delete a week of windows.
    duration(text)
        .ok()
        .filter(|_| text.trim().parse::<f64>().is_err())
        .ok_or("give a time with its unit, such as 12h or 7d")
}

fn least<const BYTES: u64>(text: &str) -> Result<u64, String> {
    Some(size(text)?)
        .filter(|&bytes| bytes >= BYTES)
        .ok_or_else(|| format!("give a size with its unit, of at least {}K", BYTES >> 10))
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    text.to_socket_addrs()
        .ok()
        .and_then(|mut found| found.next())
        .ok_or("give an address and a port, such as 127.0.0.1:9464")
}

/// The command line, with what it leaves open taken from the environment, and failing that from the file.
fn with_settings() -> Result<Args> {
    let (parser, typed): (_, Vec<_>) = (Args::command().no_binary_name(true), std::env::args_os().skip(2).collect());
    let matches = parser.clone().try_get_matches_from(&typed)?;
    let is_typed = |id: &&clap::Id| matches.value_source(id.as_str()) == Some(ValueSource::CommandLine);
    let mut settled: HashSet<_> = matches.ids().filter(is_typed).map(|id| id.as_str().to_owned()).collect();
    let path =
        matches.get_one::<PathBuf>("config").cloned().or_else(|| Some(std::env::var_os("MEMPROF_CONFIG")?.into()));
    let file = path.as_deref().map(settings::File::read).transpose()?;
    let from_file = file.map(|file| file.flags(&file.table()?, &parser, &[])).transpose()?.unwrap_or_default();
    let mut words = Vec::new();
    for flags in [settings::from_environment(&parser)?, from_file] {
        if TARGETS.iter().any(|&id| settled.contains(id)) {
            settled.extend(TARGETS.map(str::to_owned));
        }
        words.extend(
            flags.into_iter().filter(|flag| settled.insert(flag.id.as_str().to_owned())).flat_map(|flag| flag.words),
        );
    }
    let matches = parser.try_get_matches_from(words.into_iter().chain(typed)).map_err(|error| {
        anyhow!(
            "the settings do not go together: {}",
            error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ")
        )
    })?;
    Ok(Args::from_arg_matches(&matches)?)
}

/// One line of JSON.
fn log(happening: Happening) {
    #[derive(serde::Serialize)]
    struct Line {
        time: String,
        level: &'static str,
        #[serde(flatten)]
        happening: Happening,
    }
    let line =
        Line { time: utc(clock::unix_ns()), level: if happening.is_warning() { "warn" } else { "info" }, happening };
    say(&(serde_json::to_string(&line).unwrap_or_default() + "\n"));
}

/// Somebody is at the terminal.
fn log_for_bundle(happening: Happening) {
    match happening {
        Happening::Started { .. } => say("Recording. Reproduce the problem, then press Ctrl-C.\n"),
        _ if happening.is_warning() => log(happening),
        _ => {}
    }
}

pub fn run() -> Result<u8> {
    let args = with_settings()?;
    ensure!(
        args.dir.is_some() || args.bundle.is_some(),
        "the agent needs somewhere to write. Add --dir DIR, or --bundle"
    );
    let destination = args.bundle.as_deref().map(Destination::prepare).transpose()?;
    let is_bundle = destination.is_some();
    // Beside the archive, since /tmp may be in memory. It stays if anything goes wrong.
    let directory = args.dir.clone().unwrap_or_else(|| {
        args.bundle
            .clone()
            .unwrap_or_default()
            .with_file_name(format!("memprof-windows-{}", clock::unix_ns() / 1_000_000))
    });
    let window = args.window.unwrap_or(if is_bundle { WINDOW_FOR_A_BUNDLE } else { WINDOW });
    let least_window_bytes = if is_bundle { WINDOW_BYTES_FOR_A_BUNDLE } else { LEAST_WINDOW_BYTES };
    let settings = Settings {
        directory: directory.clone(),
        window,
        retention: Retention { age: args.retain, disk_bytes: args.max_disk, min_free_bytes: args.min_free },
        budget: Budget {
            cpu_share: if is_bundle { f64::INFINITY } else { args.max_cpu },
            disk_bytes_per_second: (args.max_disk as f64 / args.retain.as_secs_f64())
                .max(least_window_bytes / window.as_secs_f64()),
        },
        max_memory_bytes: args.max_memory,
        metrics: args.metrics,
        clients: args.servers.clients()?,
    };
    let (options, start_ns) =
        (args.capture.continuous(if is_bundle { HZ_FOR_A_BUNDLE } else { HZ })?, clock::unix_ns());
    let options = Options { host: args.host, ..options };
    with_signals(async |signals| {
        let mut finished = agent::run(settings, options, signals, if is_bundle { log_for_bundle } else { log }).await?;
        let written = destination.zip(args.bundle.as_deref()).map(|(destination, path)| {
            let since_ns = if args.dir.is_some() { start_ns } else { 0 };
            let reading = Reading {
                stretch_ns: [since_ns, u64::MAX],
                steps: bundle::STEPS,
                narrow: &|_| {},
                held_since_ns: 0,
                needs_pids: false,
            };
            let windows = Windows::open(&directory)?.map(|windows| windows.read(&reading, |_| {})).transpose()?;
            let written = bundle::write(destination, path, &windows.flatten().context("no window was written")?);
            written.with_context(|| format!("no archive; `memprof bundle {}` tries again", directory.display()))?;
            args.dir.is_none().then(|| std::fs::remove_dir_all(&directory));
            anyhow::Ok(())
        });
        let code = conclude(&mut finished, signals).await?;
        written.transpose().map(|_| code)
    })
}
