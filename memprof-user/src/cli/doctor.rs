//! `memprof doctor`

use anyhow::Result;

use super::print;
use crate::capture::host::{self, Check, Status};
use crate::capture::{self, Capture, Options, Target};
use crate::procfs::System;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<u8> {
    let system = System::default();
    let mut checks = host::checks(&system);
    let is_missing = |check: &Check| check.status == Status::Missing;
    if !checks.iter().any(is_missing) {
        checks.extend([programs()?, counters(&system)?]);
    }
    checks.push(match system.cgroup_root() {
        Some(root) => Check::ok("cgroups", format!("v2 at {}", root.display())),
        None => Check::failed(
            "cgroups",
            Status::Limited,
            "without cgroup v2 there is no -G",
            "Run `mount -t cgroup2 none /sys/fs/cgroup`",
        ),
    });
    let can_record = !checks.iter().any(is_missing);
    if args.json {
        print::json(&serde_json::json!({"can_record": can_record, "checks": checks}))?;
    } else {
        print::text(None, &text(&checks, can_record))?;
    }
    Ok(if can_record { 0 } else { super::ERROR })
}

/// Loads every program and opens the perf events, without starting either.
fn programs() -> Result<Check> {
    let options =
        Options::new(Target::Processes(Vec::new()), capture::select(&["cpu,pages,heap,off-cpu".to_owned()])?, 99);
    Ok(match Capture::prepare(options) {
        Ok(_) => Check::ok("bpf", "the programs load, and perf events open"),
        Err(error) => {
            let remedy =
                "In a container, allow the bpf and perf_event_open system calls. Otherwise run with MEMPROF_LOG=debug";
            Check::failed(
                "bpf",
                Status::Missing,
                format!("{error:#}").replace(". `memprof doctor` says what is missing", ""),
                remedy,
            )
        }
    })
}

fn counters(system: &System) -> Result<Check> {
    let skipped = capture::keep_available(&mut capture::select(&[])?, system, 99)?;
    Ok(if skipped.is_empty() {
        Check::ok("counters", "cycles, instructions and both kinds of miss can be sampled")
    } else {
        Check::failed(
            "counters",
            Status::Limited,
            skipped.join("; "),
            "Use bare metal, or a VM with a virtual PMU (QEMU: `-cpu host`)",
        )
    })
}

fn text(checks: &[Check], can_record: bool) -> String {
    let (mut text, mut last_remedy) = (String::new(), None);
    for check in checks {
        let status = match check.status {
            Status::Ok => "ok",
            Status::Limited => "limited",
            Status::Missing => "MISSING",
        };
        text += &format!("{status:<8} {:<23} {}\n", check.name, check.detail);
        if let Some(remedy) = check.remedy.as_ref().filter(|&remedy| last_remedy.replace(remedy) != Some(remedy)) {
            text += &format!("{:<32} {remedy}\n", "");
        }
    }
    text + if can_record {
        "\nmemprof can record here.\n"
    } else {
        "\nmemprof cannot record here. It can still read recordings.\n"
    }
}
