//! `cargo xtask vm`: runs the tests that depend on the kernel, on other kernels, under QEMU.

mod debian;
mod image;

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use xshell::Shell;

use crate::{build, tools};

/// What the guest prints last if every suite passed.
const PASSED: &str = "memprof-vm: passed";
const TIME_LIMIT: &str = "10m";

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

    /// With `-icount shift=N`, QEMU counts 2^N cycles for each instruction.
    fn icount_shift(self) -> Option<u32> {
        match self {
            Self::Arm64Cpi2 => Some(1),
            Self::Arm64Cpi8 => Some(3),
            _ => None,
        }
    }

    fn qemu(self, kernel: PathBuf, image: PathBuf) -> Command {
        let mut qemu = Command::new("timeout");
        qemu.args(["--foreground", TIME_LIMIT]);
        let console = if self.is_arm64() {
            qemu.args(["qemu-system-aarch64", "-M", "virt", "-cpu", "cortex-a72"]);
            "ttyAMA0"
        } else {
            qemu.args(["qemu-system-x86_64", "-cpu", "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt"]);
            "ttyS0"
        };
        match self.icount_shift() {
            Some(shift) => qemu.args(["-icount", &format!("shift={shift},sleep=off")]),
            None => qemu.args(["-smp", "2"]),
        };
        qemu.args([
            "-m",
            "1536",
            "-nic",
            "none",
            "-no-reboot",
            "-display",
            "none",
            "-monitor",
            "none",
            "-serial",
            "stdio",
        ]);
        qemu.arg("-kernel").arg(kernel).arg("-initrd").arg(image);
        qemu.args(["-append", &format!("console={console} quiet loglevel=3 panic=-1 mitigations=off")]);
        qemu
    }
}

pub fn run(shell: &Shell, args: &Args) -> Result<()> {
    tools::debian_packages(shell, &["qemu-system-x86", "qemu-system-arm", "cpio", "xz-utils"])?;
    let machines = if args.machines.is_empty() { clap::ValueEnum::value_variants() } else { &args.machines[..] };
    let mut failed = Vec::new();
    for &machine in machines {
        let built = build::product_and_tests(shell, machine.is_arm64().then_some(build::ARM64))?;
        let (architecture, series) = match machine {
            Machine::X86Old => ("amd64", "6.1"),
            Machine::X86New => ("amd64", "6.12"),
            _ => ("arm64", "6.1"),
        };
        let packages = debian::unpack(shell, architecture, series)?;
        let guest = image::Guest {
            built: &built,
            packages: &packages,
            is_arm64: machine.is_arm64(),
            cpi: machine.icount_shift().map(|shift| 1 << shift),
            filter: args.filter.as_deref().unwrap_or_default(),
        };
        let directory = shell.create_temp_dir()?;
        if !passes(machine, machine.qemu(packages.kernel.clone(), guest.pack(shell, directory.path())?))? {
            failed.push(machine);
        }
    }
    ensure!(failed.is_empty(), "the tests failed, or took over {TIME_LIMIT}, on {failed:?}");
    Ok(())
}

fn passes(machine: Machine, mut qemu: Command) -> Result<bool> {
    eprintln!("Booting {machine:?}");
    let mut guest = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().context("cannot start QEMU")?;
    let mut passed = false;
    for line in BufReader::new(guest.stdout.take().context("QEMU has no output")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        passed |= line == PASSED;
        println!("{line}");
    }
    guest.wait()?;
    Ok(passed)
}
