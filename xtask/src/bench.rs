//! `cargo xtask bench`: installs the peers, and runs the measurements in `tests/bench`.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{build, test, tools};

/// samply wants it at 1 or lower, even as root.
const PARANOID: &str = "kernel.perf_event_paranoid";

#[derive(clap::Args)]
pub struct Args {
    /// Run only these benchmarks
    names: Vec<String>,
}

pub fn run(shell: &Shell, args: &Args) -> Result<()> {
    tools::debian_packages(shell, &test::PACKAGES)?;
    let peers = tools::conda_environment(shell, "peers", &["samply", "py-spy"])?;
    if !peers.join("bin/inferno-flamegraph").exists() {
        cmd!(shell, "cargo install inferno@0.12.8 --locked --root {peers}").run()?;
    }
    let built = build::product_and_tests(shell, None)?;
    let mut bench = test::suite_command(&built, "bench")?;
    bench.args(&args.names);

    let before = shell.read_file(format!("/proc/sys/{}", PARANOID.replace('.', "/")))?;
    let set = |level: &str| {
        tools::succeed(tools::env_as_root().args(["/sbin/sysctl", "-qw", &format!("{PARANOID}={level}")]))
    };
    set("1")?;
    let result = tools::succeed(&mut bench);
    set(before.trim()).and(result)
}
