//! Reads how much memory each of the target's processes has.

use std::collections::HashMap;

use super::collector::Collector;
use super::heap::Heap;
use super::holdings::Holder;
use super::timelines::Reading;
use crate::procfs::System;
use crate::sys::clock;

struct Known {
    gaps: [Holder; 2],
    is_older: bool,
}

#[derive(Default)]
pub struct Census {
    /// By process id and the time of its fork, which is 0 if that was before the recording.
    known: HashMap<(u32, u64), Known>,
}

impl Census {
    /// Returns how many processes there are.
    pub fn take(&mut self, system: &System, heap: &Heap, collector: &mut Collector) -> usize {
        let (running, mut earlier) = (collector.processes.running_targets(), std::mem::take(&mut self.known));
        for &(pid, born_ns) in &running {
            // A kernel thread has no memory of its own.
            let Some((resident_bytes, anonymous_bytes)) = system.resident_bytes(pid).filter(|&(all, _)| all > 0) else {
                continue;
            };
            let time_ns = clock::monotonic_ns();
            let meet = || {
                let (start_ns, name) = system.start_ns(pid).zip(system.process_name(pid))?;
                let gaps = collector.gaps_of(pid, start_ns, &name, system.cgroup_of(pid, "").unwrap_or_default());
                Some(Known { gaps, is_older: born_ns == 0 })
            };
            if let Some(known) = earlier.remove(&(pid, born_ns)).or_else(meet) {
                let reading = Reading {
                    resident_bytes,
                    anonymous_bytes,
                    is_older: known.is_older,
                    has_heap_library: heap.is_in(pid),
                };
                collector.read_process(known.gaps.clone(), reading, time_ns);
                self.known.insert((pid, born_ns), known);
            }
        }
        running.len()
    }
}
