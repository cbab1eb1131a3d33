//! Counts what the commands that this thread launches allocate, with no sampling to disturb them.

use std::collections::HashMap;
use std::ffi::OsString;

use anyhow::Result;
use memprof_common::{Notice, kind, stage};

use super::heap::Heap;
use super::tasks::ProcessId;
use super::{Frames, Options, Target, host, plan, select};
use crate::bpf::{Probes, Record, Rings};
use crate::model;
use crate::procfs::System;

#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub page_bytes: u64,
    /// Bytes and blocks. `None` if no process had the heap library.
    pub heap: Option<[u64; 2]>,
}

pub struct Tally {
    probes: Probes,
    rings: Rings,
    /// What a command needs in its environment.
    pub environment: Vec<(OsString, OsString)>,
    /// The pages already counted of the processes that the kernel has not freed yet.
    counted: HashMap<ProcessId, u64>,
    page_bytes: u64,
    heaps: HashMap<ProcessId, [u64; 2]>,
    _library: Heap,
}

impl Tally {
    pub fn start(with_heap: bool) -> Result<Self> {
        let system = System::default();
        host::require(&system)?;
        let events = [model::PAGE_ALLOC, model::HEAP_ALLOC].map(str::to_owned);
        let options = Options {
            page_interval: Some(plan::COARSE_INTERVAL),
            frames: Frames::Kernel,
            ..Options::new(Target::Command(OsString::new(), Vec::new()), select(&events[..=with_heap.into()])?, 1)
        };
        let ((mut probes, rings), mut library) = (Probes::load(&plan::plan(&options, &system)?)?, Heap::default());
        let environment = if with_heap { library.install(options.page_interval, &mut probes)? } else { Vec::new() };
        crate::sys::bpf::keep_rings_from_children()?;
        probes.attach_tracepoints()?;
        Ok(Self {
            probes,
            rings,
            environment,
            counted: HashMap::new(),
            page_bytes: 0,
            heaps: HashMap::new(),
            _library: library,
        })
    }

    /// Empties the rings, which a command of thousands of processes would fill.
    pub fn gather(&mut self) {
        self.rings.drain(|record| match record {
            Record::ThreadEnd(end) if end.stage == stage::PROCESS_FREED => {
                let before = self.counted.remove(&ProcessId::new(end.process.pid, end.process.start_ns));
                self.page_bytes += end.process.page_bytes[0].saturating_sub(before.unwrap_or(0));
            }
            Record::Notice(notice @ Notice { kind: kind::HEAP_TOTALS, .. }) => {
                self.heaps.insert(ProcessId::new(notice.pid, notice.process_start_ns), [notice.first, notice.second]);
            }
            _ => {}
        });
    }

    /// What has been allocated since the last call.
    pub fn take(&mut self) -> Totals {
        // First those that the kernel has not freed, so that one which goes meanwhile is not missed.
        for process in self.probes.processes() {
            let before = self.counted.insert(ProcessId::new(process.pid, process.start_ns), process.page_bytes[0]);
            self.page_bytes += process.page_bytes[0].saturating_sub(before.unwrap_or(0));
        }
        self.gather();
        let heap = self
            .heaps
            .drain()
            .map(|(_, totals)| totals)
            .reduce(|a, b| [0, 1].map(|index| a[index].saturating_add(b[index])));
        Totals { page_bytes: std::mem::take(&mut self.page_bytes), heap }
    }
}
