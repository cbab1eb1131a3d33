//! Before and after: how much each function and each frame has changed, and whether that is more than noise.

use std::collections::{BTreeMap, BTreeSet};

use regex_lite::Regex;

use super::Weight;
use super::swings::{Between, Swing};
use super::top::{Share, Table};
use super::totals::Totals;
use super::tree::{Node, Tree};
use crate::model::{self, Kind, Recording};

/// A change counts from this many standard errors on. A graph has hundreds of frames, so two would colour several by chance.
const SIGNIFICANT: f64 = 3.0;
/// Two samples against none are within this many.
const LIKELY: f64 = 1.5;

/// Takes Rust's hashes out of the names, and the numbers of the copies that compilers make of a function.
pub fn drop_build_marks(recording: &mut Recording) {
    let noise = Regex::new(r"::h[0-9a-f]{16}\b|\[[0-9a-f]{12,16}\]| \[clone [^\]]*\]|\.(llvm|isra|constprop|part|lto_priv|__uniq)\.\d+|\.cold\b").expect("it is valid");
    for function in recording.functions.iter_mut().filter(|function| function.name.contains(['.', '[', ':'])) {
        function.name = noise.replace_all(&function.name, "").into_owned();
    }
}

/// Renames what differs between builds although the code is the same.
pub fn align_names(after: &mut Recording, before: &mut Recording) {
    [&mut *after, &mut *before].into_iter().for_each(drop_build_marks);
    match (after.run.is_imported, before.run.is_imported) {
        (true, false) => align_import(after, before),
        (false, true) => align_import(before, after),
        _ => {}
    }
    // Two builds of one program are often kept under two names.
    let names = |recording: &Recording| {
        recording
            .tasks
            .iter()
            .map(|task| task.process_name.clone())
            .filter(|name| !name.is_empty())
            .collect::<BTreeSet<_>>()
    };
    let (new, old) = (names(after), names(before));
    if let ([new], [old]) =
        (&new.difference(&old).collect::<Vec<_>>()[..], &old.difference(&new).collect::<Vec<_>>()[..])
    {
        before
            .tasks
            .iter_mut()
            .filter(|task| task.process_name == **old)
            .for_each(|task| task.process_name.clone_from(new));
    }
}

/// Another tool's file may not tell kinds of code apart, and may have no frames for processes.
fn align_import(imported: &mut Recording, own: &mut Recording) {
    let known: BTreeSet<_> = own.functions.iter().map(|function| (function.name.as_str(), function.kind)).collect();
    for function in imported.functions.iter_mut().filter(|function| function.kind == Kind::Native) {
        let first = known.range((function.name.as_str(), Kind::Native)..).next();
        function.kind = first.filter(|(name, _)| *name == function.name).map_or(Kind::Native, |&(_, kind)| kind);
    }
    let names = processes_and_markers(own);
    if imported.processes.is_empty() && !imported.functions.iter().any(|function| names.contains(&*function.name)) {
        own.tasks.iter_mut().for_each(|task| task.process = None);
    }
}

/// The frames that are not functions, although an export makes them look so.
fn processes_and_markers(recording: &Recording) -> BTreeSet<&str> {
    let markers = recording.stacks.iter().flat_map(|stack| stack.markers()).map(|marker| marker as &str);
    recording.tasks.iter().map(|task| task.process_name.as_str()).chain(markers).collect()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Change {
    /// Scaled, if the comparison is normalised.
    pub before: f64,
    pub after: f64,
    /// The size of the change, less the memory that only comes and goes.
    lasting: f64,
    /// That, in standard errors of the sampling.
    errors: f64,
}

impl Change {
    pub fn amount(&self) -> f64 {
        self.after - self.before
    }

    pub fn is_significant(&self) -> bool {
        self.errors > SIGNIFICANT
    }

    /// The size of the lasting change, less what chance may well have added.
    fn likely_amount(&self) -> f64 {
        self.lasting * (1.0 - LIKELY / self.errors).max(0.0)
    }
}

pub struct Row<'a> {
    pub name: &'a str,
    pub kind: Kind,
    pub own: Change,
    pub total: Change,
}

/// One event of two recordings.
#[derive(Clone, Copy)]
pub struct Comparison<'a> {
    pub after: (&'a Recording, u32),
    pub before: (&'a Recording, u32),
    /// What the earlier values are multiplied by.
    pub scale: f64,
    pub is_normalised: bool,
    /// The most that one sample is worth. Two files whose samples had to be estimated share the finer estimate.
    sample_cap: f64,
    /// Of memory that is held at two times of one recording, what happened in between.
    between: Option<Between<'a>>,
}

impl<'a> Comparison<'a> {
    /// With `is_normalised`, the earlier recording is scaled to the later one's total, so that shares are compared.
    pub fn new(after: (&'a Recording, u32), before: (&'a Recording, u32), is_normalised: bool) -> Self {
        let total = |(recording, event)| Totals::of(recording, event).all.value.max(1) as f64;
        let each = |side: (&'a Recording, u32)| total(side) / Totals::of(side.0, side.1).all.count.max(1) as f64;
        let sample_cap = if after.0.run.is_imported && before.0.run.is_imported {
            each(after).min(each(before))
        } else {
            f64::INFINITY
        };
        Self {
            sample_cap,
            after,
            before,
            scale: if is_normalised { total(after) / total(before) } else { 1.0 },
            is_normalised,
            between: None,
        }
    }

    /// The same, where both sides are stretches of one source.
    pub fn of_one_source(self) -> Self {
        let (recording, event) = self.after;
        let ([start_ns, end_ns], [_, then_ns]) = (recording.run.span_ns(), self.before.0.run.span_ns());
        let has_history = recording.events[event as usize].is_live() && (start_ns..=end_ns).contains(&then_ns);
        let since_tick = model::nearest_tick(then_ns.saturating_sub(recording.run.start_unix_ns)).saturating_sub(1);
        Self {
            between: (has_history && !self.is_normalised).then_some(Between { recording, event, since_tick }),
            ..self
        }
    }

    /// The number of samples that fall on a function is taken to be Poisson.
    fn change(&self, [after, before]: [Weight; 2], swing: Swing) -> Change {
        let values = [after.value as f64, before.value as f64 * self.scale];
        let size = (values[0] - values[1]).abs();
        let each =
            |Weight { value, count }| if count == 0 { 0.0 } else { self.sample_cap.min(value as f64 / count as f64) };
        let mut variance = values[0] * each(after) + values[1] * each(before) * self.scale;
        if self.between.is_some() {
            // Samples that were held all along are the same on both sides.
            variance = variance.min(size.max(swing.turnover as f64) * each(after).max(each(before)));
        }
        let lasting = (size - if values[0] > values[1] { swing.dip } else { swing.bump } as f64).max(0.0);
        let errors = if lasting == 0.0 { 0.0 } else { lasting / variance.sqrt() };
        Change { after: values[0], before: values[1], lasting, errors }
    }

    pub fn overall(&self) -> Change {
        let swing = self.between.and_then(|between| between.swings(|_| vec![0]).remove(&0)).unwrap_or_default();
        self.change([self.after, self.before].map(|(recording, event)| Totals::of(recording, event).all), swing)
    }

    /// Side 0 is after, and side 1 before. With it comes the change of all that passes through each node.
    pub fn tree(&self, by_thread: bool) -> (Tree, Vec<Change>) {
        let mut tree = Tree::build(&[self.after, self.before], by_thread);
        let swings = self.between.map(|between| tree.swings(&between, by_thread)).unwrap_or_default();
        let change =
            |(index, node): (usize, &Node)| self.change(node.total, swings.get(&index).copied().unwrap_or_default());
        let changes = tree.nodes.iter().enumerate().map(change).collect();
        (tree, changes)
    }

    /// The functions of either recording: first those that changed beyond noise, the largest change of their own first.
    /// For memory that is held, they go by the part of their own change that is likely to be real.
    pub fn functions(&self, with_inlined: bool) -> Vec<Row<'a>> {
        let mut shares = BTreeMap::<(&str, Kind), [Share; 2]>::new();
        let tables = [self.after, self.before].map(|(recording, event)| Table::new(recording, event, with_inlined));
        for (side, Table { recording, rows, .. }) in tables.iter().enumerate() {
            let other = [self.before.0, self.after.0][side];
            let skipped = if recording.run.is_imported { processes_and_markers(other) } else { BTreeSet::new() };
            let is_function =
                |name: &str| !skipped.contains(name) || other.functions.iter().any(|function| function.name == name);
            for row in rows.iter().filter(|row| is_function(row.name)) {
                shares.entry((row.name, row.kind)).or_default()[side] = row.share;
            }
        }
        let swings = self.between.as_ref().map(|between| tables[0].swings(between));
        let row = |((name, kind), shares): (_, [Share; 2])| {
            let [own, total] = swings.as_ref().map(|swings| swings(name, kind)).unwrap_or_default();
            let own = self.change(shares.map(|share| share.own), own);
            Row { name, kind, own, total: self.change(shares.map(|share| share.total), total) }
        };
        let mut rows: Vec<_> = shares.into_iter().map(row).collect();
        let size = |change: Change| if change.is_significant() { change.amount().abs() as u64 } else { 0 };
        // A young leak has too few samples to be beyond noise. Its size alone would not do either, since one
        // coarse sample of churn can outweigh it.
        let is_held = self.after.0.events[self.after.1 as usize].level().is_some();
        rows.sort_by_key(|&Row { own, total, .. }| {
            let first = if is_held { (own.likely_amount() as u64, own.errors.to_bits()) } else { (size(own), 0) };
            std::cmp::Reverse((first, size(total), own.amount().abs() as u64))
        });
        rows
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Builder, Event, Sample, Stack, Task, Unit};

    /// Each function with its mebibytes and its samples.
    fn recording(event: &str, rows: &[(&str, u64, u64)]) -> Recording {
        let mut builder = Builder::default();
        for &(name, mebibytes, count) in rows {
            let locations = vec![builder.named_location(name, Kind::Native)];
            let (task, stack) = (builder.task(Task::default()), builder.stack(Stack { locations, ..Stack::default() }));
            builder.add(Sample { event: 0, task, stack, tick: 0, value: mebibytes << 20, count });
        }
        builder.finish(Recording { events: vec![Event::new(event, Unit::Bytes)], ..Recording::default() })
    }

    #[test]
    fn an_old_leak_outranks_coarse_churn_and_a_small_clear_change() {
        let order = |event| {
            let before = recording(event, &[("leak", 1440, 5760)]);
            let after = recording(event, &[("leak", 1500, 6000), ("churn", 64, 2), ("small", 3, 12)]);
            let rows = Comparison::new((&after, 0), (&before, 0), false).functions(true);
            rows.iter().map(|row| row.name).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(order(model::PAGE_LIVE), "leak small churn");
        assert_eq!(order("page-alloc"), "small churn leak");
    }
}
