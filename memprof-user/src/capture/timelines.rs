//! Reads each process's memory, and the machine's CPU time, at a pace that slows as a run grows.

use std::collections::HashMap;

use super::tasks::ProcessId;
use crate::model::{CpuPoint, PagingPoint, Point};
use crate::procfs::System;

/// When a run has had this many readings, the pace halves and so does what is kept.
const MAX_POINTS: u64 = 2048;
/// Each process adds this much to the time between readings, which holds their cost at about a hundredth of a CPU.
const PACE_PER_PROCESS_NS: u64 = 500_000;

#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub resident_bytes: u64,
    pub anonymous_bytes: u64,
    /// Whether the process was there before the recording.
    pub is_older: bool,
    pub has_heap_library: bool,
}

#[derive(Default)]
pub struct Timelines {
    pub by_process: HashMap<ProcessId, Vec<Point>>,
    pub system: Vec<CpuPoint>,
    pub paging: Vec<PagingPoint>,
}

impl Timelines {
    pub fn add(&mut self, process: ProcessId, point: Point) {
        let points = self.by_process.entry(process).or_default();
        // A flat stretch needs only its ends.
        if points
            .last_chunk::<2>()
            .is_some_and(|last| last.iter().all(|old| Point { time_ns: point.time_ns, ..*old } == point))
        {
            points.pop();
        }
        if points.len() as u64 >= 2 * MAX_POINTS {
            // Of each two the higher, so that no peak goes missing.
            *points = points.chunks(2).filter_map(|pair| pair.iter().max_by_key(|point| point.rss).copied()).collect();
        }
        points.push(point);
    }

    pub fn read_system(&mut self, system: &System, since_start_ns: u64, period_ns: u64) {
        let is_due = self.system.last().is_none_or(|last| since_start_ns >= last.time_ns + period_ns * 4 / 5);
        if let Some([user, system, idle]) = is_due.then(|| system.cpu_ticks()).flatten() {
            self.system.push(CpuPoint { time_ns: since_start_ns, user, system, idle });
        }
    }

    pub fn read_paging(&mut self, system: &System, since_start_ns: u64) {
        self.paging.extend(system.paging().map(|counts| PagingPoint { time_ns: since_start_ns, counts }));
    }

    /// The machine's latest readings are also the first of the next window.
    pub fn close(&mut self) -> Self {
        let system = self.system.last().map(|&last| CpuPoint { time_ns: 0, ..last }).into_iter().collect();
        let paging = self.paging.last().map(|&last| PagingPoint { time_ns: 0, ..last }).into_iter().collect();
        std::mem::replace(self, Self { system, paging, by_process: HashMap::new() })
    }
}

/// The time from one reading of the processes to the next.
pub fn period_ns(finest_ns: u64, since_start_ns: u64, processes: usize) -> u64 {
    let doublings = (since_start_ns / finest_ns / MAX_POINTS + 1).next_power_of_two();
    (finest_ns * doublings).max(processes as u64 * PACE_PER_PROCESS_NS)
}
