//! Installs what a task needs and the machine lacks.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::target_directory;

/// Later versions want a system LLVM. This one uses rustc's.
const BPF_LINKER_VERSION: &str = "0.10.4";

/// Where tools go that are not installed for the whole machine.
pub fn directory() -> PathBuf {
    target_directory().join("tools")
}

/// Runs a program through sudo, with this user's PATH.
pub fn with_sudo(program: impl AsRef<OsStr>) -> Command {
    let mut path = OsString::from("PATH=");
    path.push(std::env::var_os("PATH").unwrap_or_default());
    let mut command = Command::new("sudo");
    command.arg("env").arg(path).arg(program);
    command
}

/// Runs `env` as root, so its arguments are settings and then a program.
pub fn env_as_root() -> Command {
    if rustix::process::geteuid().is_root() { Command::new("env") } else { with_sudo("env") }
}

pub fn succeed(command: &mut Command) -> Result<()> {
    ensure!(command.status().with_context(|| format!("cannot run {command:?}"))?.success(), "{command:?} failed");
    Ok(())
}

pub fn debian_packages(shell: &Shell, packages: &[&str]) -> Result<()> {
    let format = "${Package} ${db:Status-Status}\n";
    let known = cmd!(shell, "dpkg-query -W -f {format} {packages...}").ignore_status().ignore_stderr().read();
    let known = known.with_context(|| format!("this task needs Debian 12, to install {}", packages.join(", ")))?;
    let missing: Vec<_> =
        packages.iter().filter(|package| !known.lines().any(|line| line == format!("{package} installed"))).collect();
    if !missing.is_empty() {
        succeed(env_as_root().args(["apt-get", "update", "-q"]))?;
        let install = ["DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-qy", "--no-install-recommends"];
        succeed(env_as_root().args(install).args(missing))?;
    }
    Ok(())
}

pub fn rust_components(shell: &Shell) -> Result<()> {
    for (verb, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if cmd!(shell, "cargo {verb} --version").read().is_err() {
            cmd!(shell, "rustup component add {component}").run()?;
        }
    }
    Ok(())
}

fn rustlib(shell: &Shell) -> Result<PathBuf> {
    Ok(Path::new(&cmd!(shell, "rustc --print sysroot").read()?).join("lib/rustlib"))
}

/// Says whether the standard library for `target` could be had.
pub fn rust_target(shell: &Shell, target: &str) -> Result<bool> {
    Ok(rustlib(shell)?.join(target).exists() || cmd!(shell, "rustup target add {target}").run().is_ok())
}

pub fn rust_source(shell: &Shell) -> Result<()> {
    let source = rustlib(shell)?.join("src");
    if source.join("rust").exists() || cmd!(shell, "rustup component add rust-src").run().is_ok() {
        return Ok(());
    }
    let version = cmd!(shell, "rustc --version").read()?;
    let package = format!("rust-src={}", version.split(' ').nth(1).context("rustc has no version")?);
    let prefix = conda_environment(shell, "rust-src", &["--no-deps", &package])?;
    cmd!(shell, "mkdir -p {source}").run()?;
    Ok(cmd!(shell, "cp -r {prefix}/lib/rustlib/src/rust {source}").run()?)
}

/// Installs packages from conda-forge in a directory of their own, and returns that.
pub fn conda_environment(shell: &Shell, name: &str, packages: &[&str]) -> Result<PathBuf> {
    let prefix = directory().join(name);
    if !prefix.join("complete").exists() {
        let created =
            cmd!(shell, "micromamba create --quiet --yes --prefix {prefix} --channel conda-forge {packages...}").run();
        created.context("this task needs micromamba on the PATH")?;
        shell.write_file(prefix.join("complete"), "")?;
    }
    Ok(prefix)
}

/// Installs packages from npm in `node/node_modules`.
pub fn node_packages(shell: &Shell, packages: &[&str]) -> Result<()> {
    let prefix = directory().join("node");
    if shell.read_file(prefix.join("complete")).ok() != Some(packages.join(" ")) {
        cmd!(shell, "npm install --silent --no-audit --no-fund --prefix {prefix} {packages...}").run()?;
        shell.write_file(prefix.join("complete"), packages.join(" "))?;
    }
    Ok(())
}

pub fn bpf_linker(shell: &Shell) -> Result<PathBuf> {
    let root = directory().join("bpf-linker");
    let linker = root.join("bin/bpf-linker");
    if !linker.exists() {
        cmd!(shell, "cargo install bpf-linker@{BPF_LINKER_VERSION} --locked --root {root}").run()?;
    }
    Ok(linker)
}
