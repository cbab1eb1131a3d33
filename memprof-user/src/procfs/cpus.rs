//! Which CPUs there are, and which performance monitoring unit each has.

use super::System;

/// The counters of one kind of core.
#[derive(Clone, Debug, PartialEq)]
pub struct Pmu {
    pub name: String,
    /// Its `perf_event_attr` type.
    pub kind: u32,
    pub cpus: Vec<u32>,
}

/// Parses a list such as `0-3,8`.
fn cpu_list(text: &str) -> Vec<u32> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse::<u32>().ok()?..=last.parse().ok()?)
    };
    text.split(',').filter_map(range).flatten().collect()
}

impl System {
    pub fn online_cpus(&self) -> Vec<u32> {
        cpu_list(&self.text("sys/devices/system/cpu/online").unwrap_or_default())
    }

    /// What the first CPU calls itself.
    pub fn processor(&self) -> String {
        let text = self.text("proc/cpuinfo").unwrap_or_default();
        let fields = text.lines().take_while(|line| !line.is_empty()).filter_map(|line| line.split_once(':'));
        let naming = ["model name", "cpu family", "model", "CPU implementer", "CPU part"];
        fields
            .filter(|(key, _)| naming.contains(&key.trim()))
            .map(|(_, value)| value.trim())
            .collect::<Vec<_>>()
            .join(" ")
    }

    /// The units that serve only some of the CPUs, as on machines with performance and efficiency cores.
    pub fn core_pmus(&self) -> Vec<Pmu> {
        let entries = std::fs::read_dir(self.path("sys/bus/event_source/devices")).into_iter().flatten().flatten();
        let pmu = |entry: std::fs::DirEntry| {
            Some(Pmu {
                name: entry.file_name().into_string().ok()?,
                kind: self.text(entry.path().join("type"))?.parse().ok()?,
                cpus: cpu_list(&self.text(entry.path().join("cpus"))?),
            })
        };
        entries.filter_map(pmu).collect()
    }
}
