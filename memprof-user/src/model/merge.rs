//! Makes one recording of several.

use std::collections::HashMap;

use super::{Builder, CpuPoint, Frame, Location, Loss, Mark, Point, Recording, Run, Sample, Stack, TICK_NS, Task};

/// Times are kept where each recording has its own. Of what is held, the recordings that run to the
/// end give what is live, and the one with the highest gives the peak: neither is a sum over time.
pub fn merge(mut recordings: Vec<Recording>) -> Result<Recording, String> {
    if recordings.len() == 1 {
        return Ok(recordings.remove(0));
    }
    recordings.sort_by_key(|recording| recording.run.start_unix_ns);
    let in_all = |event: &super::Event| recordings.iter().all(|recording| recording.event_index(&event.name).is_some());
    if !recordings.first().is_some_and(|first| first.events.iter().any(in_all)) {
        return Err("they have no event in common".to_owned());
    }
    let first_ns =
        recordings.iter().map(|recording| recording.run.start_unix_ns).find(|&start| start != 0).unwrap_or(0);
    let starts =
        recordings.iter().flat_map(|one| one.events.iter().map(|event| (event.name.clone(), one.run.start_unix_ns)));
    let (last_start_ns, count): (HashMap<_, _>, _) = (starts.collect(), recordings.len());
    let mut highest = HashMap::<String, (u64, usize)>::new();
    for (index, recording) in recordings.iter().enumerate() {
        for (event, number) in
            recording.events.iter().zip(0..).filter(|(event, _)| event.level().is_some_and(|(_, is_peak)| is_peak))
        {
            let best = highest.entry(event.name.clone()).or_default();
            *best = (*best).max((recording.samples_of(number).map(|sample| sample.value).sum(), index));
        }
    }

    let (mut builder, mut all) = (Builder::default(), Recording::default());
    for (index, recording) in recordings.into_iter().enumerate() {
        let offset_ns = recording.run.start_unix_ns.saturating_sub(first_ns);
        let end_ns = recording.run.start_unix_ns.saturating_add(recording.run.duration_ns);
        let keeps = |event: &super::Event| match event.level() {
            Some((_, true)) => highest[&event.name].1 == index,
            Some((_, false)) => end_ns >= last_start_ns[&event.name],
            None => true,
        };
        let kept: Vec<_> = recording.events.iter().map(keeps).collect();
        append(&mut all, &mut builder, recording, offset_ns, &kept)?;
    }
    all.run.start_unix_ns = first_ns;
    all.notes.push(format!(
        "merged from {count} sources: the length includes any gaps, and the machine and rate are the first one's"
    ));
    let all = builder.finish(all);
    all.validate().map_err(|invalid| invalid.to_string()).map(|()| all)
}

fn append(
    all: &mut Recording,
    builder: &mut Builder,
    one: Recording,
    offset_ns: u64,
    kept: &[bool],
) -> Result<(), String> {
    let mut events = Vec::new();
    for event in one.events {
        let index = all.event_index(&event.name).unwrap_or_else(|| {
            all.events.push(event.clone());
            all.events.len() as u32 - 1
        });
        if all.events[index as usize].unit != event.unit {
            return Err(format!("`{}` has a different unit in each", event.name));
        }
        events.push(index);
    }
    let (later, first_process) = (|time_ns: u64| time_ns.saturating_add(offset_ns), all.processes.len() as u32);
    let process = |process: Option<u32>| process.map(|process| first_process + process);
    let tasks: Vec<_> =
        one.tasks.into_iter().map(|task| builder.task(Task { process: process(task.process), ..task })).collect();
    let modules: Vec<_> = one.modules.into_iter().map(|module| builder.module(module)).collect();
    let functions: Vec<_> = one.functions.into_iter().map(|function| builder.function(function)).collect();
    let location = |location: Location| {
        let frames = location
            .frames
            .iter()
            .map(|frame| Frame { function: functions[frame.function as usize], ..*frame })
            .collect();
        builder.location(Location {
            module: location.module.map(|module| modules[module as usize]),
            frames,
            ..location
        })
    };
    let locations: Vec<_> = one.locations.into_iter().map(location).collect();
    let stack = |stack: Stack| {
        builder.stack(Stack { locations: stack.locations.iter().map(|&at| locations[at as usize]).collect(), ..stack })
    };
    let stacks: Vec<_> = one.stacks.into_iter().map(stack).collect();
    let ticks = |time_ns: u64| u32::try_from(time_ns / TICK_NS).unwrap_or(u32::MAX);
    let moved = |sample: &Sample| Sample {
        event: events[sample.event as usize],
        task: tasks[sample.task as usize],
        stack: stacks[sample.stack as usize],
        tick: sample.tick.saturating_add(ticks(offset_ns)),
        ..*sample
    };
    one.samples.iter().filter(|sample| kept[sample.event as usize]).for_each(|sample| builder.add(moved(sample)));
    all.history.extend(one.history.iter().map(moved));
    // Past its end, nothing is known of what it held.
    let after = |sample: &Sample| Sample {
        tick: ticks(later(one.run.duration_ns)).saturating_add(1),
        value: 0,
        count: 0,
        ..moved(sample)
    };
    all.history.extend(one.history.iter().filter(|sample| sample.value > 0).map(after));

    for mut process in one.processes {
        process.timeline.iter_mut().for_each(|point| *point = Point { time_ns: later(point.time_ns), ..*point });
        all.processes.push(process);
    }
    // Ticks since boot compare only on one machine, and only moving forward.
    let is_sequel = all.system.last().is_none_or(|last| last.time_ns <= offset_ns && all.run.host == one.run.host);
    all.system.extend(
        one.system.iter().filter(|_| is_sequel).map(|point| CpuPoint { time_ns: later(point.time_ns), ..*point }),
    );
    all.marks.extend(one.marks.into_iter().map(|mark| Mark {
        time_ns: later(mark.time_ns),
        process: process(mark.process),
        ..mark
    }));
    for loss in one.losses {
        match all.losses.iter_mut().find(|known| known.reason == loss.reason) {
            Some(Loss { count, .. }) => *count = count.saturating_add(loss.count),
            None => all.losses.push(loss),
        }
    }
    let notes: Vec<_> = one.notes.into_iter().filter(|note| !all.notes.contains(note)).collect();
    all.notes.extend(notes);
    let duration_ns = all.run.duration_ns.max(later(one.run.duration_ns));
    if all.run.target.is_empty() {
        all.run = Run { scheduling: None, cost: None, ..one.run };
    } else if all.run.target != one.run.target && !all.run.target.ends_with(" and others") {
        all.run.target += " and others";
    }
    all.run.duration_ns = duration_ns;
    Ok(())
}
