//! Each function's own and inclusive share of an event.

use std::collections::BTreeSet;

use indexmap::IndexSet;
use rustc_hash::FxHashMap;

use super::owners::{Owners, goes_to_owner};
use super::ratio::MIN_SAMPLES;
use super::swings::{Between, Swing};
use super::{Weight, by_stack};
use crate::model::{self, Frame, Kind, Recording};

/// The ratios that are shown where their events were recorded: a name, the two events, and a factor.
const RATES: [(&str, &str, &str, f64); 3] = [
    ("CPI", model::CYCLES, model::INSTRUCTIONS, 1.0),
    ("branch MPKI", model::BRANCH_MISSES, model::INSTRUCTIONS, 1000.0),
    ("cache MPKI", model::CACHE_MISSES, model::INSTRUCTIONS, 1000.0),
];
const HOTTEST_LINES: usize = 5;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Share {
    /// With the function innermost or, for memory, the innermost of the program's own.
    pub own: Weight,
    /// With the function anywhere on the stack, however often.
    pub total: Weight,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Row<'a> {
    pub name: &'a str,
    pub kind: Kind,
    pub share: Share,
    /// One for each of the table's rates, over the function's own code. `None` with too few samples to tell.
    pub rates: Vec<Option<f64>>,
    index: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Line<'a> {
    pub file: &'a str,
    pub line: u32,
    /// With what it calls.
    pub value: u64,
}

pub struct Table<'a> {
    pub recording: &'a Recording,
    pub event: u32,
    pub all: Weight,
    pub rate_names: Vec<&'static str>,
    /// The functions that have samples, the largest own value first.
    pub rows: Vec<Row<'a>>,
    with_inlined: bool,
    /// One name is one row, whichever files its code came from.
    names: IndexSet<(&'a str, Kind)>,
    name_of_function: Vec<u32>,
}

impl<'a> Table<'a> {
    /// Without `with_inlined`, inlined code counts as part of the function that holds it.
    pub fn new(recording: &'a Recording, event: u32, with_inlined: bool) -> Self {
        let mut names = IndexSet::new();
        let name_of_function = recording
            .functions
            .iter()
            .map(|function| names.insert_full((&*function.name, function.kind)).0 as u32)
            .collect();
        let (all, rate_names, rows) = Default::default();
        let mut table = Self { recording, event, all, rate_names, rows, with_inlined, names, name_of_function };
        recording.samples_of(event).for_each(|sample| table.all += sample.into());

        let mut rates = Vec::new();
        for (name, above, below, factor) in RATES {
            if let Some((above, below)) = recording.sampled_event(above).zip(recording.sampled_event(below)) {
                table.rate_names.push(name);
                rates.push((table.shares(above), table.shares(below), factor));
            }
        }
        let row = |(index, share): (usize, Share)| {
            let rate = |(above, below, factor): &(Vec<Share>, Vec<Share>, f64)| {
                let (above, below) = (above[index].own, below[index].own);
                (above.count.min(below.count) >= MIN_SAMPLES && below.value > 0)
                    .then(|| factor * above.value as f64 / below.value as f64)
            };
            let (name, kind) = table.names[index];
            Row { name, kind, share, rates: rates.iter().map(rate).collect(), index }
        };
        let mut rows: Vec<_> =
            table.shares(event).into_iter().enumerate().filter(|(_, share)| share.total.value > 0).map(row).collect();
        rows.sort_unstable_by_key(|row| {
            (std::cmp::Reverse((row.share.own.value, row.share.total.value)), row.name, row.kind)
        });
        table.rows = rows;
        table
    }

    /// Innermost first.
    fn frames(&self, stack: u32) -> impl Iterator<Item = Frame> {
        self.recording.frames(stack).rev().filter(|&(_, inlined)| self.with_inlined || !inlined).map(|(frame, _)| frame)
    }

    fn name(&self, frame: Frame) -> usize {
        self.name_of_function[frame.function as usize] as usize
    }

    /// Gives each stack the name whose own it is.
    fn owner_of(&self, event: u32) -> impl Fn(u32) -> Option<usize> {
        let owners = goes_to_owner(&self.recording.events[event as usize]).then(|| Owners::new(self.recording));
        move |stack| {
            let depth = owners.as_ref().map_or(0, |owners| owners.depth(stack));
            let mut frames = self.recording.frames(stack).rev().skip(depth);
            frames.find(|&(_, inlined)| self.with_inlined || !inlined).map(|(frame, _)| self.name(frame))
        }
    }

    /// Gives each function the swing of its own memory, and that of its total.
    pub fn swings(&self, between: &Between<'_>) -> impl Fn(&str, Kind) -> [Swing; 2] {
        let owner_of = self.owner_of(self.event);
        let swings = between.swings(|held| {
            let totals: BTreeSet<_> = self.frames(held.stack).map(|frame| 2 * self.name(frame) + 1).collect();
            totals.into_iter().chain(owner_of(held.stack).map(|name| 2 * name)).collect()
        });
        move |name, kind| {
            let names: &IndexSet<(&str, Kind)> = &self.names;
            let index = names.get_index_of(&(name, kind));
            [0, 1].map(|part| index.and_then(|index| swings.get(&(2 * index + part))).copied().unwrap_or_default())
        }
    }

    /// By name.
    fn shares(&self, event: u32) -> Vec<Share> {
        // With the last stack that each was counted in.
        let mut shares = vec![(Share::default(), u32::MAX); self.names.len()];
        let owner_of = self.owner_of(event);
        for (stack, weight) in by_stack(self.recording, event) {
            owner_of(stack).inspect(|&name| shares[name].0.own += weight);
            for frame in self.frames(stack) {
                let (share, last_stack) = &mut shares[self.name(frame)];
                if std::mem::replace(last_stack, stack) != stack {
                    share.total += weight;
                }
            }
        }
        shares.into_iter().map(|(share, _)| share).collect()
    }

    /// For each row, the lines that cost most, as far as lines are known.
    pub fn hottest_lines(&self) -> Vec<Vec<Line<'a>>> {
        let mut values = FxHashMap::<Frame, (u64, u32)>::default();
        for (stack, weight) in by_stack(self.recording, self.event) {
            for frame in self.frames(stack).filter(|frame| frame.line != 0) {
                let (value, last_stack) = values.entry(frame).or_insert((0, u32::MAX));
                *value += if std::mem::replace(last_stack, stack) == stack { 0 } else { weight.value };
            }
        }
        let mut by_name = vec![Vec::new(); self.names.len()];
        for (frame, (value, _)) in values {
            let file = &self.recording.functions[frame.function as usize].file;
            by_name[self.name(frame)].push(Line { file, line: frame.line, value });
        }
        let hottest = |row: &Row<'_>| {
            let mut lines = std::mem::take(&mut by_name[row.index]);
            lines.sort_unstable_by_key(|line| (std::cmp::Reverse(line.value), line.file, line.line));
            lines.truncate(HOTTEST_LINES);
            lines
        };
        self.rows.iter().map(hottest).collect()
    }
}
