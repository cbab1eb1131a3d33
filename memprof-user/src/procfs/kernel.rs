//! The kernel's version and settings.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;

use super::System;

/// The upstream release that a kernel is built from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(pub u32, pub u32, pub u32);

impl Release {
    pub const OLDEST_SUPPORTED: Self = Self(5, 15, 0);

    fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().ok());
        Some(Self(numbers.next()??, numbers.next()??, numbers.next().flatten().unwrap_or(0)))
    }

    /// Whether reading user memory from a perf interrupt can deadlock the host. Hardened usercopy
    /// has taken a lock there since 5.19; "mm: Fix copy_from_user_nofault()" is in 6.1.36, 6.3.10 and 6.4.
    pub fn user_reads_can_hang(self) -> bool {
        (Self(5, 19, 0)..Self(6, 1, 36)).contains(&self) || (Self(6, 2, 0)..Self(6, 3, 10)).contains(&self)
    }
}

impl System {
    pub fn sysctl(&self, name: &str) -> Option<String> {
        self.text(format!("proc/sys/{}", name.replace('.', "/")))
    }

    pub fn sysctl_number(&self, name: &str) -> Option<i64> {
        self.sysctl(name)?.parse().ok()
    }

    /// Debian and Ubuntu keep the last number of `uname -r` at 0, and give the real one elsewhere.
    pub fn release(&self) -> Release {
        let ubuntu = || Release::parse(self.text("proc/version_signature")?.rsplit(' ').next()?);
        let debian = || Release::parse(self.sysctl("kernel.version")?.split_once(" Debian ")?.1);
        let plain = || Release::parse(&self.sysctl("kernel.osrelease")?);
        ubuntu().or_else(debian).or_else(plain).unwrap_or_default()
    }

    /// Whether the kernel shows this process where its symbols are.
    pub fn shows_kernel_symbols(&self) -> bool {
        let lines = File::open(self.path("proc/kallsyms")).into_iter().flat_map(|file| BufReader::new(file).lines());
        // Per-CPU symbols come first on some kernels, and start at 0 for everybody.
        lines.take(32).map_while(Result::ok).any(|line| !line.starts_with("0000000000000000"))
    }

    /// The inode of this process's PID namespace, unless that is the initial one.
    pub fn own_pid_namespace(&self) -> Option<u32> {
        const INITIAL: u64 = 0xEFFF_FFFC;
        let inode = self.path("proc/self/ns/pid").metadata().ok()?.ino();
        (inode != INITIAL).then_some(inode as u32)
    }

    /// Whether `/proc` numbers processes as this process's own PID namespace does.
    pub fn proc_is_own(&self) -> bool {
        let status = self.text("proc/self/status").unwrap_or_default();
        let ids = status.lines().find_map(|line| line.strip_prefix("NSpid:"));
        !status.is_empty() && ids.is_none_or(|ids| ids.split_ascii_whitespace().count() == 1)
    }

    pub fn btf_path(&self) -> std::path::PathBuf {
        self.path("sys/kernel/btf/vmlinux")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn release(osrelease: &str, version: &str, signature: Option<&str>) -> Release {
        let root = tempfile::tempdir().unwrap();
        let kernel = root.path().join("proc/sys/kernel");
        std::fs::create_dir_all(&kernel).unwrap();
        std::fs::write(kernel.join("osrelease"), osrelease).unwrap();
        std::fs::write(kernel.join("version"), version).unwrap();
        if let Some(signature) = signature {
            std::fs::write(root.path().join("proc/version_signature"), signature).unwrap();
        }
        System::under(root.path()).release()
    }

    #[test]
    fn distributions_reveal_their_upstream_release() {
        let debian = "#1 SMP PREEMPT_DYNAMIC Debian 6.1.27-1 (2023-05-08)\n";
        assert_eq!(release("6.1.0-9-amd64\n", debian, None), Release(6, 1, 27));
        let ubuntu = Some("Ubuntu 6.2.0-39.40-generic 6.2.16\n");
        assert_eq!(release("6.2.0-39-generic\n", "#40-Ubuntu SMP\n", ubuntu), Release(6, 2, 16));
        assert_eq!(release("6.1.34-59.116.amzn2023.x86_64\n", "#1 SMP\n", None), Release(6, 1, 34));
    }

    #[test]
    fn only_releases_without_the_fix_can_hang() {
        for release in [Release(5, 19, 0), Release(6, 0, 19), Release(6, 1, 35), Release(6, 2, 16), Release(6, 3, 9)] {
            assert!(release.user_reads_can_hang(), "{release:?}");
        }
        for release in [Release(5, 15, 90), Release(6, 1, 36), Release(6, 3, 10), Release(6, 4, 0), Release(7, 0, 0)] {
            assert!(!release.user_reads_can_hang(), "{release:?}");
        }
    }
}
