//! The machine's memory and CPU time, and a process's resident size.

use super::System;

impl System {
    /// All of a process's resident memory, and the anonymous part of it.
    pub fn resident_bytes(&self, pid: u32) -> Option<(u64, u64)> {
        let text = self.text(format!("proc/{pid}/statm"))?;
        let mut pages = text.split(' ').skip(1).map(|pages| pages.parse::<u64>().ok());
        let (resident, shared, page) = (pages.next()??, pages.next()??, rustix::param::page_size() as u64);
        Some((resident * page, resident.saturating_sub(shared) * page))
    }

    /// The memory of the BPF maps that this process has open.
    pub fn own_map_bytes(&self) -> u64 {
        let map = |fd: u32| {
            let text = self.text(format!("proc/self/fdinfo/{fd}"))?;
            super::keyed_number(&text, "map_id:").zip(super::keyed_number(&text, "memlock:"))
        };
        let maps: std::collections::HashMap<_, _> =
            super::numbered_entries(&self.path("proc/self/fd")).into_iter().filter_map(map).collect();
        maps.values().sum()
    }

    /// The page frames from the machine's first to its last, holes included, and how many of them are memory.
    pub fn page_frames(&self) -> Option<(u64, u64)> {
        let (mut first, mut end, mut present, mut spanned) = (u64::MAX, 0, 0, 0);
        for line in self.text("proc/zoneinfo")?.lines() {
            let mut words = line.split_ascii_whitespace();
            match (words.next(), words.next().and_then(|number| number.parse::<u64>().ok())) {
                (Some("spanned"), Some(pages)) => spanned = pages,
                (Some("present"), Some(pages)) => present += pages,
                (Some("start_pfn:"), Some(start)) => (first, end) = (first.min(start), end.max(start + spanned)),
                _ => {}
            }
        }
        Some((end.checked_sub(first)?, present))
    }

    /// Since boot: the pages reclaimed, swapped in and swapped out, the faults, and the major ones among them.
    pub fn paging(&self) -> Option<[u64; 5]> {
        let text = self.text("proc/vmstat")?;
        let count = |key| super::keyed_number(&text, key).unwrap_or(0);
        let reclaimed = count("pgsteal_anon") + count("pgsteal_file");
        Some([reclaimed, count("pswpin"), count("pswpout"), count("pgfault"), count("pgmajfault")])
    }

    /// The clock ticks that all CPUs have spent in user code, in the kernel, and idle. Stolen time is in none of them.
    pub fn cpu_ticks(&self) -> Option<[u64; 3]> {
        let text = self.text("proc/stat")?;
        let ticks: Vec<u64> =
            text.lines().next()?.split_ascii_whitespace().filter_map(|ticks| ticks.parse().ok()).collect();
        let &[user, nice, system, idle, io_wait, irq, soft_irq] = ticks.first_chunk()?;
        Some([user + nice, system + irq + soft_irq, idle + io_wait])
    }
}
