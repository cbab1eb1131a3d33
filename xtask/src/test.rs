//! `cargo xtask test`

use std::process::Command;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::build::{self, Built};
use crate::{install, lint, tools, vm};

/// What the tests on this machine profile, compare with, or build their workloads with.
const PACKAGES: &[&str] = &[
    "bpftool",
    "busybox-static",
    "chromium",
    "clang-14",
    "clang-tidy",
    "curl",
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
    "openssl",
    "procps",
    "python3",
    "redis-server",
    "shellcheck",
    "sqlite3",
    "systemd",
    "xz-utils",
];
const NODE_PACKAGES: [&str; 5] = ["eslint@9", "@eslint/js@9", "globals@16", "playwright-core@1.56", "typescript@5"];
/// Beside Debian's 3.11. memprof does not know the first.
const PYTHONS: [&str; 5] = ["3.9", "3.10", "3.12", "3.13", "3.14"];

/// A shell script that runs the suite `$1`, one test at a time, since they measure shares of the CPU.
/// They also sample at random on a noisy machine, so up to three that fail get two more tries, in plain view.
pub const RUN_SUITE: &str = r#"log=$(mktemp); trap 'rm $log' EXIT
"$@" --test-threads=1 --color never | tee $log
grep -q '^test result: ok' $log && exit
again=$(sed -n 's/^test \(.*\) \.\.\. FAILED$/\1/p' $log)
count=$(echo $again | wc -w)
[ $count -le 3 ] && grep -q "^test result: FAILED.* $count failed" $log || exit 1
for name in $again; do
    echo Trying again: $name
    "$1" --color never --exact $name || "$1" --color never --exact $name || exit 1
done
"#;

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
    /// A few of them on what `cargo install` and the archive install
    Install,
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
    install_tools(shell)?;
    if runs(Stage::Lint) {
        lint::run(shell)?;
    }
    if runs(Stage::Host) {
        on_this_machine(shell, filter.as_deref())?;
    }
    // These mostly compile, and time nothing.
    let chores = |shell: &Shell| {
        if runs(Stage::Unit) {
            cmd!(shell, "cargo test --locked -p xtask -p memprof-common {filter...}").run()?;
            cmd!(shell, "cargo test --release --locked -p memprof {filter...}").run()?;
        }
        runs(Stage::Install).then(|| install::with_cargo(shell)).transpose()
    };
    let installed = if runs(Stage::Vm) {
        vm::run(shell, &vm::Args { machines: Vec::new(), filter: filter.clone() }, chores)?
    } else {
        chores(shell)?
    };
    if let Some(installed) = installed {
        let mut built = build::product_and_tests(shell, None)?;
        for binary in [installed, install::from_archive(shell, None)?] {
            built.use_memprof(binary);
            tools::succeed(suite(&built, "kernel")?.args(install::TESTS))?;
        }
    }
    Ok(())
}

fn on_this_machine(shell: &Shell, filter: Option<&str>) -> Result<()> {
    let built = build::product_and_tests(shell, None)?;
    let run = |name: &str, arguments: &[&str]| tools::succeed(suite(&built, name)?.args(arguments));
    if let Some(filter) = filter {
        return run("kernel", &[filter]).and(run("host", &[filter]));
    }
    let kernel = run("kernel", &[]);
    // These mostly sleep, so they run beside the others.
    std::thread::scope(|scope| {
        let sleepers = scope.spawn(|| run("host", &["sleepers::"]));
        kernel.and(run("host", &["--skip", "sleepers::"])).and(sleepers.join().expect("it only waits for a command"))
    })
}

fn suite(built: &Built, name: &str) -> Result<Command> {
    let mut command = suite_environment(built)?;
    command.args(["sh", "-c", RUN_SUITE, "sh"]).arg(built.executable(name)?);
    Ok(command)
}

pub fn install_tools(shell: &Shell) -> Result<()> {
    tools::debian_packages(shell, PACKAGES)?;
    for version in PYTHONS {
        tools::conda_environment(shell, &format!("python{version}"), &[&format!("python={version}")])?;
    }
    tools::conda_environment(shell, "actionlint", &["actionlint"])?;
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
    let sinks = tools::directory().join("sinks/");
    Ok(cmd!(shell, "go build -C tests/sinks -buildvcs=false -o {sinks} ./...").run()?)
}

/// Takes one of the programs of the `tests` package as its next argument, and runs it as root itself, not on behalf of a user of sudo.
pub fn suite_environment(built: &Built) -> Result<Command> {
    let mut command = tools::env_as_root();
    command.args(["-u", "SUDO_UID", "-u", "SUDO_GID"]);
    for (variable, path) in [("MEMPROF", built.executable("memprof")?), ("TOOLS", &tools::directory())] {
        command.arg(format!("{variable}={}", path.display()));
    }
    // The tests compile Rust, with this user's toolchain.
    for variable in ["RUSTUP_HOME", "CARGO_HOME"] {
        command.args(std::env::var(variable).map(|value| format!("{variable}={value}")));
    }
    Ok(command)
}

#[cfg(test)]
mod tests {
    use xshell::{Shell, cmd};

    use super::RUN_SUITE;

    #[test]
    fn only_a_few_failures_that_do_not_come_back_pass() {
        let shell = Shell::new().unwrap();
        let directory = shell.create_temp_dir().unwrap();
        let suite = directory.path().join("suite");
        let passes = |first_run: &str, second_code: u8| {
            let script = format!("#!/bin/sh\ncase $* in *'--exact a') exit {second_code};; esac\nprintf '{first_run}'");
            cmd!(shell, "install /dev/stdin {suite}").stdin(script).run().unwrap();
            cmd!(shell, "sh -c {RUN_SUITE} sh {suite}").read().is_ok()
        };
        let failed = |count: u32| format!("test a ... FAILED\ntest result: FAILED. 9 passed; {count} failed;");
        assert!(passes("test result: ok.", 1) && passes(&failed(1), 0));
        assert!(
            !passes(&failed(1), 101)
                && !passes(&failed(2), 0)
                && !passes(&failed(11), 0)
                && !passes("test a ... FAILED\n", 0)
        );
    }
}
