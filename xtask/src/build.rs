//! Calls cargo, and finds what it built.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Cmd, Shell, cmd};

use crate::tools;

pub const ARM64: &str = "aarch64-unknown-linux-gnu";

#[derive(Default)]
pub struct Built {
    executables: BTreeMap<String, PathBuf>,
    /// Where the tests' build script put their workloads.
    pub workloads: PathBuf,
}

impl Built {
    pub fn executable(&self, name: &str) -> Result<&PathBuf> {
        self.executables.get(name).with_context(|| format!("cargo did not build {name}"))
    }

    /// Has the tests run another binary than the one just built.
    pub fn use_memprof(&mut self, binary: PathBuf) {
        self.executables.insert("memprof".to_owned(), binary);
    }

    fn add(&mut self, cargo: Cmd<'_>) -> Result<()> {
        eprintln!("$ {cargo}");
        let mut command = Command::from(cargo.arg("--message-format=json-render-diagnostics"));
        let output = command.stderr(Stdio::inherit()).output()?;
        ensure!(output.status.success(), "the build failed");
        for message in serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>() {
            let message = message?;
            if let (Some(name), Some(path)) = (message["target"]["name"].as_str(), message["executable"].as_str()) {
                self.executables.insert(name.to_owned(), path.into());
            }
            if let Some(path) = message["out_dir"].as_str().filter(|path| path.contains("/memprof-tests-")) {
                self.workloads = path.into();
            }
        }
        Ok(())
    }
}

fn release_build<'a>(shell: &'a Shell, target: Option<&str>) -> Result<Cmd<'a>> {
    let cargo = cmd!(shell, "cargo build --release --locked");
    let Some(target) = target else { return Ok(cargo) };
    tools::debian_packages(shell, &["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"])?;
    let cargo =
        cargo.args(["--target", target]).env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc");
    if tools::rust_target(shell, target)? {
        return Ok(cargo);
    }
    tools::rust_source(shell)?;
    Ok(cargo.env("RUSTC_BOOTSTRAP", "1").arg("-Zbuild-std=std,panic_unwind"))
}

/// The release binary, for this machine or for `target`.
pub fn product(shell: &Shell, target: Option<&str>) -> Result<Built> {
    let mut built = Built::default();
    built.add(release_build(shell, target)?.args(["-p", "memprof"]))?;
    Ok(built)
}

/// The product, the suites of tests that run it, and their workloads.
pub fn product_and_tests(shell: &Shell, target: Option<&str>) -> Result<Built> {
    let mut built = product(shell, target)?;
    built.add(release_build(shell, target)?.args([
        "-p",
        "memprof-tests",
        "--features",
        "privileged",
        "--tests",
        "--bins",
    ]))?;
    Ok(built)
}
