//! `cargo xtask run`

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{build, target_directory};

const VERBS_THAT_RECORD: [&str; 2] = ["profile", "record"];

pub fn run(shell: &Shell, mut arguments: Vec<OsString>) -> Result<ExitCode> {
    let built = build::product(shell, None)?;
    let memprof = built.executable("memprof")?;
    if arguments.is_empty() {
        let demo = target_directory().join("demo");
        cmd!(shell, "rustc --edition 2024 -O -g -o {demo} memprof-user/examples/demo.rs").run()?;
        arguments = vec!["profile".into(), "--".into(), demo.into()];
    }
    let asks_for_help = arguments.iter().take_while(|word| *word != "--").any(|word| word == "-h" || word == "--help");
    let records = VERBS_THAT_RECORD.iter().any(|&verb| arguments[0] == verb) && !asks_for_help;
    let can_record =
        || Command::new(memprof).arg("doctor").stdout(Stdio::null()).status().is_ok_and(|status| status.success());
    let mut command = if records && !rustix::process::geteuid().is_root() && !can_record() {
        eprintln!("Loading BPF programs needs root, so this uses sudo. The command still runs as you.");
        crate::tools::with_sudo(memprof)
    } else {
        Command::new(memprof)
    };
    // In memprof's place, so that signals and the exit code are its own.
    Err(command.args(arguments).exec()).context("cannot start memprof, or sudo")
}
