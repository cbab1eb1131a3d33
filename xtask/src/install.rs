//! Installs memprof in the two ways that users do, for the tests to run.

use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{dist, target_directory};

/// The tests that each installation has to pass.
pub const TESTS: [&str; 2] = ["heap::totals_are_exact", "report::profile_writes_every_graph"];

fn empty_directory(shell: &Shell, name: &str) -> Result<PathBuf> {
    let directory = target_directory().join("installed").join(name);
    shell.remove_path(&directory)?;
    Ok(shell.create_dir(directory)?)
}

/// Returns the binary.
pub fn from_archive(shell: &Shell, target: Option<&str>) -> Result<PathBuf> {
    let (archive, root) = (dist::archive(shell, target)?, empty_directory(shell, target.unwrap_or("archive"))?);
    cmd!(shell, "tar -xzf {archive} -C {root} --strip-components=1").quiet().run()?;
    let _inside = shell.push_dir(&root);
    for (file, word) in [
        ("memprof.service", "ExecStart"),
        ("THIRD-PARTY-LICENSES", "blazesym"),
        ("memprof.1", "flamegraph"),
        ("completions/memprof", "flamegraph"),
    ] {
        cmd!(shell, "grep -q {word} {file}").quiet().run()?;
    }
    Ok(root.join("memprof"))
}

/// From a repository that holds the files as they are now. The dependencies that are built already are reused.
pub fn with_cargo(shell: &Shell) -> Result<PathBuf> {
    let (repository, root) = (empty_directory(shell, "repository")?, empty_directory(shell, "cargo")?);
    let git =
        || cmd!(shell, "git --git-dir {repository}/.git --work-tree . -c user.name=test -c user.email=test").quiet();
    cmd!(shell, "git init -q -b main {repository}").quiet().run()?;
    git().args(["add", "--all"]).run()?;
    git().args(["commit", "-q", "--no-gpg-sign", "-m", "The working tree"]).run()?;
    // Cargo takes a checkout of its own never to change, and would not compile what this workspace has compiled.
    let (own, built) = (target_directory().join("release"), empty_directory(shell, "target")?);
    cmd!(shell, "cp -a --link {own} {built}").quiet().run()?;
    cmd!(shell, "cargo clean --quiet --release -p memprof -p memprof-common --target-dir {built}").run()?;
    cmd!(shell, "cargo install --locked --git file://{repository} --root {root} --target-dir {built} memprof").run()?;
    Ok(root.join("bin/memprof"))
}
