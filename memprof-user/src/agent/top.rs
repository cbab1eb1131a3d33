//! The table of processes that goes with each window.

use std::cmp::Reverse;
use std::collections::HashMap;

use crate::model::Unit;
use crate::procfs::{ProcessRow, System};
use crate::render::text::{amount, printable, table};
use crate::sys::clock;

/// So many of the busiest are listed, and so many of the largest.
const LISTED: usize = 25;

#[derive(Default)]
pub struct Top {
    /// By id and start, each process's CPU time and major faults at the last look.
    before: HashMap<(u32, u64), (u64, u64)>,
    before_ns: u64,
}

impl Top {
    /// The table since the last look, and the resident size of this process with its workers.
    pub fn look(&mut self, system: &System) -> (String, u64) {
        let (rows, now_ns) = (system.process_rows(), clock::boot_ns());
        let now = rows.iter().map(|row| ((row.pid, row.start_ns), (row.cpu_ns, row.major_faults))).collect();
        let (before, elapsed_ns) =
            (std::mem::replace(&mut self.before, now), now_ns - std::mem::replace(&mut self.before_ns, now_ns));
        let own = std::process::id();
        // A launched command is a child too, but has another name.
        let is_own = |row: &&ProcessRow| row.pid == own || row.parent == own && row.name == "exe";
        let own_bytes = rows.iter().filter(is_own).map(|row| row.resident_bytes).sum();
        let since = |row: &ProcessRow| {
            let (cpu_ns, faults) = before.get(&(row.pid, row.start_ns)).copied().unwrap_or_default();
            (row.cpu_ns.saturating_sub(cpu_ns), row.major_faults.saturating_sub(faults))
        };
        let (all, mut rows) = (rows.len(), rows);
        rows.sort_by_cached_key(|row| Reverse((since(row), row.resident_bytes)));
        rows[LISTED.min(all)..].sort_by_key(|row| Reverse(row.resident_bytes));
        let cells = |row: &ProcessRow| {
            let (cpu_ns, faults) = since(row);
            let (cpu, resident) = (
                format!("{:.1}%", cpu_ns as f64 * 100.0 / elapsed_ns.max(1) as f64),
                amount(row.resident_bytes, Unit::Bytes),
            );
            vec![
                row.pid.to_string(),
                row.state.to_string(),
                cpu,
                resident,
                faults.to_string(),
                row.threads.to_string(),
                printable(&row.name).into_owned(),
            ]
        };
        let head = ["pid", "state", "cpu", "resident", "major faults", "threads", "name"].map(str::to_owned).to_vec();
        let listed: Vec<_> = [head].into_iter().chain(rows.iter().take(2 * LISTED).map(cells)).collect();
        (
            format!("{all} processes; the {LISTED} busiest, then the {LISTED} largest\n{}", table(&listed, &[6])),
            own_bytes,
        )
    }
}
