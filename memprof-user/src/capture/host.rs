//! What recording needs from the host, and what to do where it is missing.

use anyhow::{Result, bail};

use crate::procfs::{Release, System};
use crate::sys::privileges::{CapabilitySet, capabilities};

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    Ok,
    /// Recording works, with less in it.
    Limited,
    Missing,
}

#[derive(Clone, Debug, serde::Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Status,
    pub detail: String,
    pub remedy: Option<String>,
}

impl Check {
    pub fn ok(name: &'static str, detail: impl Into<String>) -> Self {
        Self { name, status: Status::Ok, detail: detail.into(), remedy: None }
    }

    pub fn failed(name: &'static str, status: Status, detail: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { name, status, detail: detail.into(), remedy: Some(remedy.into()) }
    }

    /// The cause and the remedy in one line.
    pub fn message(&self) -> String {
        [Some(&self.detail), self.remedy.as_ref()].into_iter().flatten().cloned().collect::<Vec<_>>().join(". ")
    }
}

/// Stops at the first thing that is missing. Returns a line for each that only limits the recording.
pub fn require(system: &System) -> Result<Vec<String>> {
    let checks = checks(system);
    if let Some(missing) = checks.iter().find(|check| check.status == Status::Missing) {
        bail!(missing.message());
    }
    Ok(checks.iter().filter(|check| check.status == Status::Limited).map(Check::message).collect())
}

pub fn checks(system: &System) -> Vec<Check> {
    let mut checks = vec![kernel(system), btf(system), proc(system)];
    checks.extend(privileges(system, capabilities()));
    checks.push(kernel_symbols(system));
    checks
}

fn kernel(system: &System) -> Check {
    let release @ Release(major, minor, patch) = system.release();
    let name = format!("Linux {major}.{minor}.{patch}");
    if release < Release::OLDEST_SUPPORTED {
        Check::failed("kernel", Status::Missing, format!("{name} is too old"), "Upgrade to 5.15 or later")
    } else if release.user_reads_can_hang() {
        let detail = format!("{name} can hang when BPF reads a stack, so only frame pointers are followed");
        Check::failed("kernel", Status::Limited, detail, "Upgrade to 6.1.36, 6.3.10, 6.4 or later for whole stacks")
    } else {
        Check::ok("kernel", name)
    }
}

fn btf(system: &System) -> Check {
    if system.btf_path().exists() {
        return Check::ok("btf", "the kernel describes its structures");
    }
    let remedy = "Mount /sys, or boot a kernel built with CONFIG_DEBUG_INFO_BTF=y";
    Check::failed("btf", Status::Missing, "/sys/kernel/btf/vmlinux is missing", remedy)
}

fn proc(system: &System) -> Check {
    if system.proc_is_own() {
        return Check::ok("proc", "/proc shows this PID namespace");
    }
    Check::failed(
        "proc",
        Status::Missing,
        "/proc does not show this PID namespace",
        "Run `mount -t proc proc /proc` in it",
    )
}

fn privileges(system: &System, held: CapabilitySet) -> Vec<Check> {
    const ALL: &str = "cap_bpf,cap_perfmon,cap_sys_ptrace,cap_checkpoint_restore,cap_dac_read_search,cap_syslog";
    // Debian's and Ubuntu's levels above 2 refuse perf events to all but CAP_SYS_ADMIN.
    let is_locked_down = system.sysctl_number("kernel.perf_event_paranoid").is_some_and(|level| level > 2)
        && system
            .sysctl("kernel.version")
            .is_some_and(|version| version.contains("Debian") || version.contains("Ubuntu"));
    let program = std::env::current_exe().unwrap_or_else(|_| "memprof".into());
    let extra = if is_locked_down { ",cap_sys_admin" } else { "" };
    let remedy =
        format!("Run it with sudo, or grant the capabilities: `sudo setcap {ALL}{extra}+ep {}`", program.display());
    let admin = CapabilitySet::SYS_ADMIN;
    let needs = [
        ("CAP_BPF", CapabilitySet::BPF | admin, Status::Missing, "memprof cannot load its BPF programs"),
        ("CAP_PERFMON", CapabilitySet::PERFMON | admin, Status::Missing, "memprof cannot sample"),
        (
            "CAP_SYS_ADMIN",
            admin,
            Status::Missing,
            "this kernel refuses perf events at kernel.perf_event_paranoid 3 and above",
        ),
        (
            "CAP_SYS_PTRACE",
            CapabilitySet::SYS_PTRACE,
            Status::Limited,
            "other users' processes have no names and no whole stacks",
        ),
        (
            "CAP_CHECKPOINT_RESTORE",
            CapabilitySet::CHECKPOINT_RESTORE | admin,
            Status::Limited,
            "deleted libraries have no names",
        ),
        (
            "CAP_DAC_READ_SEARCH",
            CapabilitySet::DAC_READ_SEARCH | CapabilitySet::DAC_OVERRIDE,
            Status::Limited,
            "files that this user cannot read have no names",
        ),
    ];
    let check = |(name, any_of, status, cost): (&'static str, CapabilitySet, Status, &str)| {
        if held.intersects(any_of) {
            Check::ok(name, "held")
        } else {
            Check::failed(name, status, format!("without {name}, {cost}"), &remedy)
        }
    };
    needs.into_iter().filter(|&(_, any_of, ..)| any_of != admin || is_locked_down).map(check).collect()
}

fn kernel_symbols(system: &System) -> Check {
    if system.shows_kernel_symbols() {
        return Check::ok("kernel-symbols", "visible");
    }
    let detail = "kernel symbols are hidden, so kernel frames show as [kernel]";
    let remedy = "They need CAP_SYSLOG, and `sysctl kernel.kptr_restrict=1` or lower";
    Check::failed("kernel-symbols", Status::Limited, detail, remedy)
}
