//! Packs a guest's whole file system: busybox, libc, memprof, the tests and their workloads.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use super::console::PASSED;
use super::debian::Packages;
use crate::build::Built;
use crate::test::RUN_SUITE;

const LIBRARIES: [&str; 4] = ["libc.so.6", "libdl.so.2", "libm.so.6", "libgcc_s.so.1"];

/// The first root cannot be pivoted or lie under an overlay, so everything moves to a tmpfs.
const INIT: &str = "#!/bin/busybox sh
/bin/busybox --install -s /bin
mkdir /new && mount -t tmpfs none /new && cp -a /bin /lib* /tests /new && exec switch_root /new /tests/run
";

const MOUNTS: &str = "#!/bin/sh
mkdir /proc /sys /dev /tmp
mount -t proc none /proc
mount -t sysfs none /sys
mount -t devtmpfs none /dev
mount -t cgroup2 none /sys/fs/cgroup
mount -t debugfs none /sys/kernel/debug
chmod 1777 /tmp
export PATH=/bin MEMPROF=/tests/memprof WORKLOADS=/tests/workloads OVERLAY_MODULE=/tests/overlay.ko
";

pub struct Guest<'a> {
    pub built: &'a Built,
    pub packages: &'a Packages,
    pub is_arm64: bool,
    /// The true cycles per instruction, on a machine whose counters are emulated.
    pub cpi: Option<u32>,
    pub filter: &'a str,
}

impl Guest<'_> {
    /// Returns the archive, which it makes inside `directory`.
    pub fn pack(&self, shell: &Shell, directory: &Path) -> Result<PathBuf> {
        let root = directory.join("root");
        let (libraries, loader) = if self.is_arm64 {
            (Path::new("/usr/aarch64-linux-gnu/lib"), "lib/ld-linux-aarch64.so.1")
        } else {
            (Path::new("/lib/x86_64-linux-gnu"), "lib64/ld-linux-x86-64.so.2")
        };
        let suites: &[&str] = if self.cpi.is_some() { &["counters"] } else { &["machine", "kernel"] };
        let mut files = vec![
            (self.packages.busybox.clone(), "bin/busybox".to_owned()),
            (self.packages.overlay_module.clone(), "tests/overlay.ko".to_owned()),
            (libraries.join(loader.rsplit('/').next().unwrap_or(loader)), loader.to_owned()),
            (self.built.workloads.clone(), "tests/workloads".to_owned()),
        ];
        files.extend(LIBRARIES.map(|name| (libraries.join(name), format!("lib/{name}"))));
        for name in suites.iter().chain(&["memprof"]) {
            files.push((self.built.executable(name)?.clone(), format!("tests/{name}")));
        }
        for (from, to) in files {
            let to = root.join(to);
            shell.create_dir(to.parent().unwrap_or(&root))?;
            cmd!(shell, "cp -rL {from} {to}").quiet().run()?;
        }
        let (cpi, filter) = (self.cpi.unwrap_or(0), self.filter);
        let show = if self.cpi.is_some() { "--nocapture" } else { "" };
        let runs: String = suites
            .iter()
            .map(|suite| format!("sh /tests/run-suite /tests/{suite} {show} {filter} || failed=1\n"))
            .collect();
        shell.write_file(root.join("init"), INIT)?;
        shell.write_file(root.join("tests/run-suite"), RUN_SUITE)?;
        // Unless its clock goes by instructions, an emulated CPU misses timers whenever the host is busy.
        let slack = if self.cpi.is_some() { 1 } else { 4 };
        let script = format!(
            "{MOUNTS}export TRUE_CPI={cpi} TIMING_SLACK={slack}\nuname -mr\n{runs}[ $failed ] || echo '{PASSED}'\npoweroff -f\n"
        );
        shell.write_file(root.join("tests/run"), script)?;

        let _inside = shell.push_dir(&root);
        cmd!(shell, "chmod +x init tests/run").quiet().run()?;
        let archive = directory.join("initrd.cpio");
        cmd!(shell, "cpio --quiet -o -H newc -R 0:0 -O {archive}")
            .stdin(cmd!(shell, "find .").read()?)
            .quiet()
            .run()?;
        Ok(archive)
    }
}
