//! The recording in progress: its tables, and what was lost, skipped and spent on the way.

use std::collections::BTreeMap;

use memprof_common::Loss;

use crate::model::{self, Builder, Cost, Mark, Recording};

#[derive(Default)]
pub struct Ledger {
    pub builder: Builder,
    pub notes: Vec<String>,
    pub marks: Vec<Mark>,
    /// Whether kernel frames go without names, so that one stands for a run of them.
    pub kernel_is_hidden: bool,
    pub drops_kernel_frames: bool,
    losses: BTreeMap<Loss, u64>,
    worker: Cost,
}

impl Ledger {
    pub fn lose(&mut self, loss: Loss, count: u64) {
        if count > 0 {
            *self.losses.entry(loss).or_default() += count;
        }
    }

    pub fn charge_worker(&mut self, cpu_ns: u64, peak_rss_bytes: u64) {
        self.worker = Cost {
            cpu_ns: self.worker.cpu_ns + cpu_ns,
            peak_rss_bytes: self.worker.peak_rss_bytes.max(peak_rss_bytes),
        };
    }

    pub fn finish(self, mut recording: Recording) -> Recording {
        let loss = |(loss, count): (Loss, u64)| model::Loss {
            reason: loss.key().into(),
            explanation: loss.explanation().into(),
            count,
        };
        recording.losses = self.losses.into_iter().map(loss).collect();
        (recording.notes, recording.marks) = (self.notes, self.marks);
        let (cpu_ns, peak_rss_bytes) = crate::sys::clock::own_usage();
        recording.run.cost = Some(Cost {
            cpu_ns: cpu_ns + self.worker.cpu_ns,
            peak_rss_bytes: peak_rss_bytes + self.worker.peak_rss_bytes,
        });
        self.builder.finish(recording)
    }
}
