//! Each function's own and inclusive share of an event.

use indexmap::IndexMap;

use super::{Weight, sum_by};
use crate::model::{Kind, Recording};

#[derive(Clone, Debug, PartialEq)]
pub struct Row<'a> {
    pub name: &'a str,
    pub kind: Kind,
    /// With the function innermost.
    pub own: Weight,
    /// With the function anywhere on the stack, however often.
    pub total: Weight,
}

/// The functions that have samples, the largest own value first. Without `with_inlined`, inlined code
/// counts as part of the function that holds it.
pub fn functions(recording: &Recording, event: u32, with_inlined: bool) -> Vec<Row<'_>> {
    // One name is one row, whichever files its code came from. Each row notes the last stack that it was counted in.
    let mut rows = IndexMap::<(&str, Kind), (Weight, Weight, Option<u32>)>::new();
    let mut row_of = |name, kind| {
        let entry = rows.entry((name, kind));
        let index = entry.index();
        entry.or_default();
        index
    };
    let by_function: Vec<_> =
        recording.functions.iter().map(|function| row_of(&function.name, function.kind)).collect();
    for (stack, weight) in sum_by(recording, event, |sample| sample.stack) {
        for (depth, (frame, _)) in
            recording.frames(stack).rev().filter(|&(_, inlined)| with_inlined || !inlined).enumerate()
        {
            let (own, total, last_stack) = &mut rows[by_function[frame.function as usize]];
            if depth == 0 {
                *own += weight;
            }
            if last_stack.replace(stack) != Some(stack) {
                *total += weight;
            }
        }
    }
    let rows = rows.into_iter().map(|((name, kind), (own, total, _))| Row { name, kind, own, total });
    let mut rows: Vec<_> = rows.filter(|row| row.total.value > 0).collect();
    rows.sort_by(|a, b| (b.own.value, b.total.value, a.name).cmp(&(a.own.value, a.total.value, b.name)));
    rows
}
