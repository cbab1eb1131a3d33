//! `cargo xtask test`

use std::process::Command;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::build::{self, Built};
use crate::{lint, tools, vm};

/// What the tests on this machine profile, compare with, or build their workloads with.
const PACKAGES: [&str; 18] = [
    "busybox-static",
    "chromium",
    "clang-14",
    "clang-tidy",
    "debuginfod",
    "g++",
    "libcap2-bin",
    "libjemalloc2",
    "libpython3.11",
    "libtcmalloc-minimal4",
    "linux-perf",
    "lld",
    "make",
    "musl-tools",
    "python3",
    "redis-server",
    "sqlite3",
    "xz-utils",
];
const NODE_PACKAGES: [&str; 5] = ["eslint@9", "@eslint/js@9", "globals@16", "playwright-core@1.56", "typescript@5"];
/// Beside Debian's 3.11. memprof does not know the first.
const PYTHONS: [&str; 5] = ["3.9", "3.10", "3.12", "3.13", "3.14"];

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
    install(shell)?;
    if runs(Stage::Lint) {
        lint::run(shell)?;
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

pub fn install(shell: &Shell) -> Result<()> {
    tools::debian_packages(shell, &PACKAGES)?;
    for version in PYTHONS {
        tools::conda_environment(shell, &format!("python{version}"), &[&format!("python={version}")])?;
    }
    let lacks = |program: &str, flag: &str| cmd!(shell, "{program} {flag}").ignore_stderr().read().is_err();
    if lacks("javac", "-version") {
        tools::debian_packages(shell, &["default-jdk-headless"])?;
    }
    if lacks("npm", "--version") {
        tools::debian_packages(shell, &["nodejs", "npm"])?;
    }
    tools::node_packages(shell, &NODE_PACKAGES)?;
    if lacks("go", "version") {
        let go = tools::conda_environment(shell, "go", &["go"])?.join("bin");
        shell.set_var("PATH", format!("{}:{}", shell.var("PATH")?, go.display()));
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
