//! Reads folded stacks: `root;...;leaf VALUE`, a line each.

use anyhow::{Result, anyhow, ensure};
use rustc_hash::FxHashMap;

use crate::model::{Event, Frame, Function, Kind, Location, Recording, Run, Sample, Stack, Task, Unit};

/// The file does not say what its values are.
pub const UNNAMED_EVENT: &str = "samples";

fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..)
        .zip(
            text.lines()
                .flat_map(|line| line.split_terminator('\r').chain(line.is_empty().then_some(line)))
                .map(str::trim),
        )
        .filter(|(_, line)| !line.is_empty() && *line != "#" && !line.starts_with("# "))
}

/// A whole number, which some tools write with a fraction of zeros.
fn parse(line: &str) -> Option<(&str, u64)> {
    let (stack, value) = line.rsplit_once([' ', '\t'])?;
    let whole = value
        .split_once('.')
        .filter(|(_, fraction)| fraction.len() != 3 && fraction.bytes().all(|digit| digit == b'0'));
    Some((stack.trim_end(), whole.map_or(value, |(whole, _)| whole).parse().ok()?))
}

/// `None` if none of its first lines is a stack.
pub fn decode(text: &str) -> Option<Result<Recording>> {
    lines(text).take(5).any(|(_, line)| parse(line).is_some() || line.contains(';')).then(|| convert(text))
}

fn convert(text: &str) -> Result<Recording> {
    let run = Run { is_imported: true, ..Run::default() };
    let mut recording = Recording {
        run,
        events: vec![Event::new(UNNAMED_EVENT, Unit::Events)],
        tasks: vec![Task::default()],
        ..Recording::default()
    };
    // A location is a function with those inlined into it, so it is known by the text of them all.
    let (mut locations, mut functions, mut ids) =
        (FxHashMap::<&str, u32>::default(), FxHashMap::<&str, u32>::default(), Vec::new());
    for (number, line) in lines(text) {
        let (stack, value) = parse(line).ok_or_else(|| {
            let end: String = line.chars().rev().take(40).collect::<Vec<_>>().into_iter().rev().collect();
            anyhow!(
                "line {number} does not end in a space and a whole number: `{}`. Mend it, or start it with `# `",
                end.escape_debug()
            )
        })?;
        ensure!(recording.stacks.len() < crate::model::MAX_STACKS, "it has more than 16 million stacks");
        ids.clear();
        let mut location_of = |frames| {
            *locations.entry(frames).or_insert_with(|| {
                let frames = str::split(frames, ';').map(|frame| Frame {
                    function: function_of(frame, &mut functions, &mut recording.functions),
                    line: 0,
                });
                recording.locations.push(Location { frames: frames.collect(), ..Location::default() });
                recording.locations.len() as u32 - 1
            })
        };
        let (mut start, mut end) = (0, 0);
        for (index, next) in memchr::memchr_iter(b';', stack.as_bytes()).chain([stack.len()]).enumerate() {
            if index > 0 && !stack[end..next].ends_with("_[i]") {
                ids.push(location_of(&stack[start..end]));
                start = end + 1;
            }
            end = next;
        }
        ids.push(location_of(&stack[start..]));
        ensure!(ids.len() <= crate::model::MAX_DEPTH, "line {number} has more than 65,536 frames");
        recording.samples.push(Sample {
            event: 0,
            task: 0,
            stack: recording.stacks.len() as u32,
            tick: 0,
            value,
            count: 0,
        });
        recording.stacks.push(Stack { locations: ids.clone(), ..Stack::default() });
    }
    super::estimate_counts(&mut recording);
    Ok(recording)
}

fn function_of<'a>(frame: &'a str, known: &mut FxHashMap<&'a str, u32>, functions: &mut Vec<Function>) -> u32 {
    let frame = frame.strip_suffix("_[i]").unwrap_or(frame);
    *known.entry(frame).or_insert_with(|| {
        let marked = [("_[k]", Kind::Kernel), ("_[j]", Kind::Script)]
            .into_iter()
            .find_map(|(suffix, kind)| Some((frame.strip_suffix(suffix)?, kind)));
        let (name, kind) = marked.unwrap_or((frame, Kind::Native));
        functions.push(Function { name: name.to_owned(), file: String::new(), kind });
        functions.len() as u32 - 1
    })
}
