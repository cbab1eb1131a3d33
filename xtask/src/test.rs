//! `cargo xtask test`

use std::process::Command;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::build::{self, Built};
use crate::{tools, vm};

/// What the tests on this machine profile, compare with, or build their workloads with.
pub const PACKAGES: [&str; 13] = [
    "busybox-static",
    "clang-tidy",
    "debuginfod",
    "g++",
    "libcap2-bin",
    "linux-perf",
    "lld",
    "make",
    "musl-tools",
    "python3",
    "redis-server",
    "sqlite3",
    "xz-utils",
];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Stage {
    /// rustfmt, clippy, and the linters of the other languages
    Lint,
    /// The tests that need no privileges
    Unit,
    /// The tests that run memprof on this machine's kernel
    Host,
    /// The same in VMs, with those that need a machine to themselves
    Vm,
}

#[derive(clap::Args)]
pub struct Args {
    /// Run only these stages
    #[arg(long, value_delimiter = ',')]
    only: Vec<Stage>,
    /// Run only the tests whose names contain this
    filter: Option<String>,
}

pub fn run(shell: &Shell, args: &Args) -> Result<()> {
    let (runs, filter) = (|stage| args.only.is_empty() || args.only.contains(&stage), &args.filter);
    tools::debian_packages(shell, &PACKAGES)?;
    if runs(Stage::Lint) {
        lint(shell)?;
    }
    if runs(Stage::Unit) {
        cmd!(shell, "cargo test --locked -p xtask -p memprof-common {filter...}").run()?;
        cmd!(shell, "cargo test --release --locked -p memprof {filter...}").run()?;
    }
    if runs(Stage::Host) {
        let built = build::product_and_tests(shell, None)?;
        for suite in ["kernel", "host"] {
            // One at a time, since they measure shares of the CPU.
            tools::succeed(suite_command(&built, suite)?.arg("--test-threads=1").args(filter))?;
        }
    }
    if runs(Stage::Vm) {
        vm::run(shell, &vm::Args { machines: Vec::new(), filter: filter.clone() })?;
    }
    Ok(())
}

/// Runs one of the programs of the `tests` package as root itself, not on behalf of a user of sudo.
pub fn suite_command(built: &Built, name: &str) -> Result<Command> {
    let mut command = tools::env_as_root();
    command.args(["-u", "SUDO_UID", "-u", "SUDO_GID"]);
    for (variable, path) in [("MEMPROF", built.executable("memprof")?), ("TOOLS", &tools::directory())] {
        command.arg(format!("{variable}={}", path.display()));
    }
    // The tests compile Rust, with this user's toolchain.
    for variable in ["RUSTUP_HOME", "CARGO_HOME"] {
        command.args(std::env::var(variable).map(|value| format!("{variable}={value}")));
    }
    command.arg(built.executable(name)?);
    Ok(command)
}

fn lint(shell: &Shell) -> Result<()> {
    tools::rust_components(shell)?;
    cmd!(shell, "cargo fmt --all --check").run()?;
    cmd!(shell, "cargo clippy --locked --workspace --all-targets --all-features -- -D warnings").run()?;
    let sources = |patterns: &[&str]| -> Result<Vec<String>> {
        Ok(cmd!(shell, "git ls-files {patterns...}").read()?.lines().map(str::to_owned).collect())
    };
    let c = sources(&["*.c", "*.cc"])?;
    cmd!(shell, "clang-tidy --quiet {c...} -- -D_GNU_SOURCE -Wall -Wextra").run()?;
    let (python, linters) =
        (sources(&["*.py"])?, tools::conda_environment(shell, "python-linters", &["ruff", "mypy"])?.join("bin"));
    let (python, cache) = (&python, tools::directory().join("mypy-cache"));
    cmd!(shell, "{linters}/ruff check --no-cache {python...}").run()?;
    cmd!(shell, "{linters}/mypy --strict --cache-dir {cache} {python...}").run()?;
    Ok(())
}
