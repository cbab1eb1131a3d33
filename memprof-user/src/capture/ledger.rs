//! What was lost, skipped and spent on the way to a recording.

use std::collections::BTreeMap;

use memprof_common::Loss;

use crate::model::{self, Cost, Recording};

#[derive(Default)]
pub struct Ledger {
    /// These go into every window.
    pub standing_notes: Vec<String>,
    pub notes: Vec<String>,
    losses: BTreeMap<Loss, u64>,
    worker: Cost,
    /// The CPU time that earlier windows have been charged.
    charged_ns: u64,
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

    /// Moves all that there is since the last time into a recording.
    pub fn settle(&mut self, recording: &mut Recording) {
        let loss = |(loss, count): (Loss, u64)| model::Loss {
            reason: loss.key().into(),
            explanation: loss.explanation().into(),
            count,
        };
        recording.losses = std::mem::take(&mut self.losses).into_iter().map(loss).collect();
        recording.notes.splice(..0, self.standing_notes.iter().cloned().chain(self.notes.drain(..)));
        let (own_ns, peak_rss_bytes) = crate::sys::clock::own_usage();
        let cpu_ns = own_ns + self.worker.cpu_ns;
        recording.run.cost = Some(Cost {
            cpu_ns: cpu_ns.saturating_sub(std::mem::replace(&mut self.charged_ns, cpu_ns)),
            peak_rss_bytes: peak_rss_bytes + self.worker.peak_rss_bytes,
        });
    }
}
