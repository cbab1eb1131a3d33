//! `cargo xtask vm`: runs the tests that depend on the kernel, on other kernels, under QEMU.

mod console;
mod debian;
mod image;

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::build::{self, Built};
use crate::{install, tools};

/// While one x86 CPU patches a tracepoint's code, QEMU before 8.1 can translate the passing breakpoint for the other
/// and keep it, which then spins there for good. Switching a tracepoint in tracefs under load does the same.
const REBOOTS: u32 = 2;
/// The second has no CPU, and is there for pages to be moved to.
const NODES: &str = "-object memory-backend-ram,id=near,size=1408M -numa node,memdev=near,cpus=0-1 \
                     -object memory-backend-ram,id=far,size=128M -numa node,memdev=far";

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Machine {
    /// Debian's 6.1 for x86-64
    #[value(name = "x86-6.1")]
    X86Old,
    /// Debian's 6.12 for x86-64
    #[value(name = "x86-6.12")]
    X86New,
    /// Debian's 6.1 for arm64
    Arm64,
    /// The same, with emulated counters: every instruction takes two cycles
    Arm64Cpi2,
    /// The same, with eight cycles
    Arm64Cpi8,
}

#[derive(clap::Args)]
pub struct Args {
    /// Boot only these
    #[arg(long = "machine", value_delimiter = ',')]
    pub machines: Vec<Machine>,
    /// Run only the tests whose names contain this
    pub filter: Option<String>,
}

impl Machine {
    fn is_arm64(self) -> bool {
        !matches!(self, Self::X86Old | Self::X86New)
    }

    /// The modules of tests that would show nothing here that this machine and another VM do not.
    fn skipped(self) -> &'static str {
        match self {
            Self::X86Old => "bad_input experiments report system",
            Self::X86New => "bad_input experiments files privileges report stacks",
            _ => "agent bad_input experiments files privileges system",
        }
    }

    /// With `-icount shift=N`, QEMU counts 2^N cycles for each instruction.
    fn icount_shift(self) -> Option<u32> {
        match self {
            Self::Arm64Cpi2 => Some(1),
            Self::Arm64Cpi8 => Some(3),
            _ => None,
        }
    }

    fn qemu(self, kernel: PathBuf, image: PathBuf) -> Command {
        let (program, console, board): (_, _, &[_]) = if self.is_arm64() {
            ("qemu-system-aarch64", "ttyAMA0", &["-M", "virt", "-cpu", "cortex-a72"])
        } else {
            ("qemu-system-x86_64", "ttyS0", &["-cpu", "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt"])
        };
        let mut qemu = Command::new(program);
        qemu.args(board);
        match self.icount_shift() {
            Some(shift) => qemu.args(["-icount", &format!("shift={shift},sleep=off")]),
            None => qemu.args(["-smp", "2"]).args(NODES.split(' ')),
        };
        qemu.args(["-m", "1536", "-nic", "none", "-no-reboot", "-display", "none", "-serial", "mon:stdio"]);
        qemu.arg("-kernel").arg(kernel).arg("-initrd").arg(image);
        let flags = "quiet loglevel=3 panic=-1 softlockup_panic=1 sysctl.kernel.panic_on_rcu_stall=1 \
                     sysrq_always_enabled numa_balancing=disable mitigations=off";
        qemu.args(["-append", &format!("console={console} {flags}")]);
        qemu
    }
}

/// A guest leaves a core idle much of the time. The arm64 build gets it first, and then `chore`, which may run cargo.
pub fn run<T: Send>(shell: &Shell, args: &Args, chore: impl FnOnce(&Shell) -> Result<T> + Send) -> Result<T> {
    tools::debian_packages(shell, &["qemu-system-x86", "qemu-system-arm", "cpio", "xz-utils"])?;
    let machines = if args.machines.is_empty() { clap::ValueEnum::value_variants() } else { &args.machines[..] };
    let (arm64, x86): (Vec<Machine>, _) = machines.iter().partition(|machine| machine.is_arm64());
    let (filter, mut failed) = (args.filter.as_deref().unwrap_or_default(), Vec::new());
    let build_for = |shell: &Shell, machines: &[Machine]| {
        let Some(target) = machines.first().map(|machine| machine.is_arm64().then_some(build::ARM64)) else {
            return Ok(Built::default());
        };
        let mut built = build::product_and_tests(shell, target)?;
        built.use_memprof(install::from_archive(shell, target)?);
        Ok(built)
    };
    let mut boot_each = |machines: &[Machine], built: Built| {
        for &machine in machines {
            failed.extend(boot(shell, machine, &built, filter)?.map(|said| format!("on {machine:?}:\n{said}")));
        }
        Ok(())
    };
    let built = build_for(shell, &x86)?;
    let built = beside(shell, || boot_each(&x86, built), |shell| build_for(shell, &arm64))?;
    let done = beside(shell, || boot_each(&arm64, built), chore)?;
    ensure!(failed.is_empty(), "the tests failed {}", failed.join("\n\nand "));
    Ok(done)
}

/// Does `background` only while a CPU is idle. That policy is a thread's own, and passes to its children.
fn beside<T: Send>(
    shell: &Shell,
    foreground: impl FnOnce() -> Result<()>,
    background: impl FnOnce(&Shell) -> Result<T> + Send,
) -> Result<T> {
    let shell = shell.clone();
    std::thread::scope(|scope| {
        let thread = scope.spawn(move || {
            let thread = rustix::thread::gettid().as_raw_nonzero().to_string();
            cmd!(shell, "chrt --idle --pid 0 {thread}").quiet().run()?;
            background(&shell)
        });
        foreground()?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Returns what the guest said, if it failed.
fn boot(shell: &Shell, machine: Machine, built: &Built, filter: &str) -> Result<Option<String>> {
    let (architecture, series) = match machine {
        Machine::X86Old => ("amd64", "6.1"),
        Machine::X86New => ("amd64", "6.12"),
        _ => ("arm64", "6.1"),
    };
    let packages = debian::unpack(shell, architecture, series)?;
    let skips: String = machine.skipped().split(' ').map(|module| format!("--skip {module}:: ")).collect();
    let mut filter = if filter.is_empty() { skips } else { filter.to_owned() };
    let mut reboots = if machine.is_arm64() { 0..0 } else { 0..REBOOTS };
    loop {
        let guest = image::Guest {
            built,
            packages: &packages,
            is_arm64: machine.is_arm64(),
            cpi: machine.icount_shift().map(|shift| 1 << shift),
            filter: &filter,
        };
        let directory = shell.create_temp_dir()?;
        let qemu = machine.qemu(packages.kernel.clone(), guest.pack(shell, directory.path())?);
        eprintln!("Booting {machine:?}");
        let transcript = console::follow(qemu, console::SILENCE)?;
        if transcript.has_passed() || !transcript.has_locked_up() || reboots.next().is_none() {
            return Ok((!transcript.has_passed()).then(|| transcript.trouble()));
        }
        eprintln!("The guest locked up. It gets another boot, for the tests that have not passed");
        filter.extend(transcript.passed_tests().map(|name| format!(" --skip {name}")));
    }
}
