//! Builds, tests and measures memprof.

mod bench;
mod bpf;
mod build;
mod dist;
mod fuzz;
mod install;
mod lint;
mod run;
mod test;
mod tools;
mod vm;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use xshell::Shell;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build memprof and run it, on a bundled example if no arguments follow `--`
    Run {
        #[arg(last = true)]
        arguments: Vec<OsString>,
    },
    /// Check formatting and lints, then run every test, on this machine and in VMs
    Test(test::Args),
    /// Rebuild the BPF object that memprof embeds
    Bpf,
    /// Run the kernel tests under QEMU
    Vm(vm::Args),
    /// Measure memprof beside its peers
    Bench(bench::Args),
    /// Build the archives for x86-64 and arm64
    Dist,
    /// Fuzz one of the parsers
    Fuzz(fuzz::Args),
    /// Push a recording to a running Pyroscope server, and query it back
    Pyroscope { url: String },
}

fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies inside the workspace")
}

fn target_directory() -> PathBuf {
    workspace().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

fn run(task: Task) -> Result<ExitCode> {
    let shell = Shell::new()?;
    shell.change_dir(workspace());
    match task {
        Task::Run { arguments } => return run::run(&shell, arguments),
        Task::Test(args) => test::run(&shell, &args)?,
        Task::Bpf => bpf::build(&shell)?,
        Task::Vm(args) => vm::run(&shell, &args, |_| Ok(()))?,
        Task::Dist => dist::run(&shell)?,
        Task::Fuzz(args) => fuzz::run(&shell, &args)?,
        Task::Pyroscope { url } => bench::pyroscope(&shell, &url)?,
        Task::Bench(args) => bench::run(&shell, &args)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    run(Task::parse()).unwrap_or_else(|error| {
        eprintln!("xtask: {error:#}");
        ExitCode::FAILURE
    })
}
