//! The command line: one file for each verb. Only here is anything printed or an exit code chosen.

mod agent;
mod benchmarks;
mod bundle;
mod capture_args;
mod doctor;
mod event;
mod experiment;
mod export;
mod flamegraph;
mod gate;
mod heap_library;
mod info;
mod manual;
mod moment;
mod partial;
mod print;
mod profile;
mod push;
mod record;
mod recorder;
mod report;
mod settings;
mod source;
mod timeline;
mod top;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::symbols::worker;

/// memprof's own error, as opposed to the profiled command's.
const ERROR: u8 = 2;

const EXAMPLES: &str = "\
Examples:
  sudo memprof profile -- sqlite3 test.db .dump     a command, with its children
  sudo memprof profile -p 4242 -d 30s               a running process
  sudo memprof record -a -d 1m -o host.memprof      everything, for later
  memprof report host.memprof                       graphs from a recording, without root
  sudo memprof gate --against old/app -- new/app    has it regressed, and where?
  sudo memprof agent --dir /var/lib/memprof         always on
  memprof top /var/lib/memprof --since 10m          the last ten minutes of that";

/// Where the time goes, where the CPU stalls, and who allocates the memory
#[derive(Parser)]
#[command(name = "memprof", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    /// Record, then write a report
    Profile(profile::Args),
    /// Write a recording
    Record(record::Args),
    /// Write every graph of a recording, with index.html and summary.txt
    Report(report::Args),
    /// Show a recording's events, totals, processes and losses
    Info(info::Args),
    /// List the functions that cost most
    Top(top::Args),
    /// Draw one flame graph as SVG
    Flamegraph(flamegraph::Args),
    /// Write a recording in another tool's format
    Export(export::Args),
    /// Plot each process's heap, stack and pages over time
    Timeline(timeline::Args),
    /// Run small workloads that use memory in known ways, and plot them
    Experiment(experiment::Args),
    /// Judge a build against an earlier one, and name the functions that have regressed
    Gate(gate::Args),
    Agent(Box<agent::Args>),
    /// Send a recording to Pyroscope, or to an OTLP receiver
    Push(push::Args),
    /// Record in the background, and return once that has begun
    Start(recorder::StartArgs),
    /// Begin a named phase of that recording
    Mark(recorder::MarkArgs),
    /// End that recording, and return once it is written
    Stop(recorder::Name),
    /// Write one archive for a bug report
    Bundle(bundle::Args),
    /// Write the library that a service has to start with for --heap
    HeapLibrary(heap_library::Args),
    /// Say what works on this machine, and how to fix what does not
    Doctor(doctor::Args),
    /// Print a shell's completion script
    Completions {
        shell: clap_complete::Shell,
    },
    /// Print the man page
    Man,
    #[command(name = worker::VERB, hide = true)]
    Worker {
        max_data_bytes: u64,
    },
    #[command(name = crate::experiment::VERB, hide = true)]
    Perform {
        experiment: String,
    },
}

fn run(verb: Verb) -> Result<u8> {
    match verb {
        Verb::Profile(args) => profile::run(args),
        Verb::Record(args) => record::run(args),
        Verb::Doctor(args) => doctor::run(&args),
        Verb::Report(args) => report::run(&args).map(|()| 0),
        Verb::Info(args) => info::run(&args).map(|()| 0),
        Verb::Top(args) => top::run(&args).map(|()| 0),
        Verb::Flamegraph(args) => flamegraph::run(&args).map(|()| 0),
        Verb::Export(args) => export::run(&args).map(|()| 0),
        Verb::Timeline(args) => timeline::run(&args).map(|()| 0),
        Verb::Experiment(args) => experiment::run(&args),
        Verb::Gate(args) => gate::run(&args),
        // It parses its words again, with its other settings among them.
        Verb::Agent(_) => agent::run(),
        Verb::Push(args) => push::run(&args).map(|()| 0),
        Verb::Start(args) => recorder::start(args),
        Verb::Mark(args) => recorder::mark(&args).map(|()| 0),
        Verb::Stop(name) => recorder::stop(&name),
        Verb::Bundle(args) => bundle::run(&args).map(|()| 0),
        Verb::HeapLibrary(args) => heap_library::run(&args).map(|()| 0),
        Verb::Completions { shell } => manual::completions(shell, Cli::command()).map(|()| 0),
        Verb::Man => manual::man(Cli::command()).map(|()| 0),
        Verb::Perform { experiment } => crate::experiment::perform(&serde_json::from_str(&experiment)?).map(|()| 0),
        Verb::Worker { max_data_bytes } => worker::serve(max_data_bytes).map(|()| 0),
    }
}

pub fn main() -> ExitCode {
    env_logger::init_from_env(env_logger::Env::new().filter_or("MEMPROF_LOG", "off"));
    ExitCode::from(run(Cli::parse().verb).unwrap_or_else(|error| {
        print::say(&format!("memprof: {error:#}\n"));
        ERROR
    }))
}
