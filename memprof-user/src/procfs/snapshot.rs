//! What the kernel says of the whole machine, as text for people. What is absent is listed, and skipped.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::System;
use super::secrets::{sounds_secret, without_secrets};

const MAX_FILE_BYTES: u64 = 512 << 10;
const STATE: [(&str, &str); 6] = [
    ("vmstat", "proc/vmstat"),
    ("meminfo", "proc/meminfo"),
    ("pressure-cpu", "proc/pressure/cpu"),
    ("pressure-io", "proc/pressure/io"),
    ("pressure-memory", "proc/pressure/memory"),
    ("lru_gen_full", "sys/kernel/debug/lru_gen_full"),
];
const DESCRIPTION: [(&str, &str); 7] = [
    ("version", "proc/version"),
    ("cpuinfo", "proc/cpuinfo"),
    ("swaps", "proc/swaps"),
    ("swappiness", "proc/sys/vm/swappiness"),
    ("zoneinfo", "proc/zoneinfo"),
    ("partitions", "proc/partitions"),
    ("lru_gen", "sys/kernel/mm/lru_gen/enabled"),
];
const BLOCK_DEVICE: [&str; 5] = ["size", "device/model", "queue/rotational", "queue/scheduler", "queue/read_ahead_kb"];
/// Serial numbers are not among them.
const BOARD: [&str; 6] = ["sys_vendor", "product_name", "board_vendor", "board_name", "bios_version", "bios_date"];

/// By name.
pub type Files = BTreeMap<String, String>;

fn bounded(input: impl Read) -> Option<String> {
    let mut bytes = Vec::new();
    input.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
    let cut = if bytes.len() as u64 == MAX_FILE_BYTES { "\n[cut at 512 KiB]\n" } else { "" };
    Some(String::from_utf8_lossy(&bytes).into_owned() + cut)
}

fn files(found: impl IntoIterator<Item = (&'static str, Option<String>)>) -> Files {
    let mut files = Files::new();
    for (name, text) in found {
        match text.filter(|text| !text.is_empty()) {
            Some(text) => drop(files.insert(name.to_owned(), text)),
            None => files.entry("absent".to_owned()).or_default().extend([name, "\n"]),
        }
    }
    files
}

impl System {
    fn whole(&self, path: impl AsRef<Path>) -> Option<String> {
        bounded(File::open(self.path(path)).ok()?)
    }

    /// What changes as the machine runs.
    pub fn state(&self) -> Files {
        files(STATE.map(|(name, path)| (name, self.whole(path))))
    }

    /// What hardly changes.
    pub fn description(&self) -> Files {
        let packed =
            File::open(self.path("proc/config.gz")).ok().and_then(|file| bounded(flate2::read::GzDecoder::new(file)));
        let config = packed.or_else(|| self.whole(format!("boot/config-{}", self.sysctl("kernel.osrelease")?)));
        // Quotes can hold spaces, so without whole words nothing of it is safe to keep.
        let words = self.text("proc/cmdline").and_then(|line| shlex::split(&line));
        let cmdline = words.map(|words| without_secrets(words.iter().map(String::as_str)).join(" ") + "\n");
        let huge_pages =
            ["transparent_hugepage", "hugepages"].map(|name| self.settings(&format!("sys/kernel/mm/{name}")));
        let hardware =
            self.fields("sys/class/dmi", &BOARD) + &self.fields("sys/bus/pci/devices", &["class", "vendor", "device"]);
        let gathered = [
            ("config", config),
            ("cmdline", cmdline),
            ("huge-pages", Some(huge_pages.concat())),
            ("block-devices", Some(self.fields("sys/block", &BLOCK_DEVICE))),
            ("hardware", Some(hardware)),
            ("sysctls", Some(self.settings("proc/sys"))),
        ];
        files(DESCRIPTION.map(|(name, path)| (name, self.whole(path))).into_iter().chain(gathered))
    }

    /// A line for each of these files in each entry of a directory.
    fn fields(&self, directory: &str, fields: &[&str]) -> String {
        let entries = walkdir::WalkDir::new(self.path(directory)).min_depth(1).max_depth(1).sort_by_file_name();
        let lines = |entry: walkdir::DirEntry| {
            let line = |field| {
                Some(format!("{}/{field} = {}\n", entry.file_name().display(), self.text(entry.path().join(field))?))
            };
            fields.iter().filter_map(line).collect::<String>()
        };
        entries.into_iter().flatten().map(lines).collect()
    }

    /// A line for each file below a directory. The kernel keeps its secrets in files that not everybody may read.
    fn settings(&self, directory: &str) -> String {
        let root = self.path(directory);
        let is_wanted = |entry: &walkdir::DirEntry| {
            let name = entry.file_name().to_string_lossy();
            // A host can have thousands of network interfaces. Looking into binfmt_misc mounts it, and the
            // kernel logs a warning when one of the other two is read.
            let is_interface =
                entry.path().parent().is_some_and(|parent| parent.ends_with("conf") || parent.ends_with("neigh"));
            let has_effect = ["binfmt_misc", "base_reachable_time", "retrans_time"].contains(&name.as_ref());
            (!is_interface || name == "all" || name == "default") && !has_effect && !sounds_secret(&name)
        };
        let line = |entry: walkdir::DirEntry| {
            entry.path().metadata().ok().filter(|file| file.is_file() && file.permissions().mode() & 0o004 != 0)?;
            let name = entry.path().strip_prefix(&root).ok()?.display();
            Some(format!("{name} = {}\n", self.text(entry.path())?.replace('\n', " ")))
        };
        walkdir::WalkDir::new(&root)
            .sort_by_file_name()
            .into_iter()
            .filter_entry(is_wanted)
            .flatten()
            .filter_map(line)
            .collect()
    }
}
