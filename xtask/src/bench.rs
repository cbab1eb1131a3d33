//! `cargo xtask bench`: installs the peers, and runs the measurements in `tests/bench`.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{build, test, tools};

/// samply wants this, even as root. The old value is put back afterwards.
const SETTINGS: [&str; 1] = ["kernel.perf_event_paranoid=1"];

#[derive(clap::Args)]
pub struct Args {
    /// Run only these benchmarks
    names: Vec<String>,
}

pub fn run(shell: &Shell, args: &Args) -> Result<()> {
    test::install_tools(shell)?;
    tools::debian_packages(shell, &["bpftrace", "heaptrack", "hyperfine"])?;
    let peers = tools::conda_environment(shell, "peers", &["samply", "py-spy"])?;
    if !peers.join("bin/inferno-flamegraph").exists() {
        cmd!(shell, "cargo install inferno@0.12.8 --locked --root {peers}").run()?;
    }
    let built = build::product_and_tests(shell, None)?;
    let mut bench = test::suite_environment(&built)?;
    bench.arg(built.executable("bench")?).args(&args.names);

    let sysctl =
        |arguments: &[&str]| tools::succeed(tools::env_as_root().args(["/sbin/sysctl", "-qw"]).args(arguments));
    let before =
        cmd!(shell, "/sbin/sysctl").args(SETTINGS.iter().filter_map(|setting| setting.split('=').next())).read()?;
    sysctl(&SETTINGS)?;
    let result = tools::succeed(&mut bench);
    sysctl(&before.replace(' ', "").lines().collect::<Vec<_>>()).and(result)
}

/// Checks a real Pyroscope server, which somebody else has started.
pub fn pyroscope(shell: &Shell, url: &str) -> Result<()> {
    let built = build::product_and_tests(shell, None)?;
    tools::succeed(test::suite_environment(&built)?.arg(built.executable("bench")?).args(["--pyroscope", url]))
}
