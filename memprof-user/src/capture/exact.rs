//! Makes the sampled stacks of an event add up to the total that was counted exactly.
//!
//! A process with enough samples is scaled to its own total. The others are scaled together: one
//! that got a sample by luck stands in for those that got none.

use std::collections::{BTreeMap, HashMap};

use crate::model::{CPU, Recording, Root, Sample, Stack, Task};

const ENOUGH_SAMPLES: u64 = 16;

/// The scheduler charges a woken thread from the moment of the wake-up, while its CPU is still leaving
/// idle, where no sample can see the thread. Where a process was charged clearly more than its samples
/// add up to, that becomes its total.
pub fn make_up_cpu(recording: &mut Recording, charged_ns: &HashMap<usize, u64>) {
    let Some(cpu) = recording.event_index(CPU) else { return };
    let mut sampled = vec![(0, 0); recording.processes.len()];
    for sample in recording.samples_of(cpu) {
        // Lost samples would be counted twice.
        let Some(process) = recording.tasks[sample.task as usize].process else { return };
        let (value, count) = &mut sampled[process as usize];
        (*value, *count) = (*value + sample.value, *count + sample.count);
    }
    let mut unseen_ns = 0;
    for (&process, &charged_ns) in charged_ns {
        let (value, count) = sampled[process];
        if count >= ENOUGH_SAMPLES && charged_ns as f64 > value as f64 * (1.02 + 2.0 / (count as f64).sqrt()) {
            recording.processes[process].exact.insert(CPU.to_owned(), charged_ns);
            unseen_ns += charged_ns - value;
        }
    }
    let share = unseen_ns as f64 / (unseen_ns + sampled.iter().map(|(value, _)| value).sum::<u64>()) as f64;
    if share >= 0.01 {
        recording.notes.push(format!(
            "{:.0}% of the CPU time that the kernel charged fell between samples, as waking an idle CPU does; \
             it is spread over the stacks of the processes concerned",
            share * 100.0
        ));
    }
}

pub fn reconcile(recording: &mut Recording) {
    for event in 0..recording.events.len() {
        let exact = |process: &crate::model::Process| process.exact.get(&recording.events[event].name).copied();
        let totals: Vec<_> = recording.processes.iter().map(exact).collect();
        if totals.iter().any(Option::is_some) {
            reconcile_event(recording, event as u32, &totals);
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Group {
    Own(usize),
    Pooled,
    Lost,
}

fn reconcile_event(recording: &mut Recording, event: u32, totals: &[Option<u64>]) {
    let process_of = |sample: &Sample| recording.tasks[sample.task as usize].process.map(|process| process as usize);
    let mut counts = vec![0; totals.len()];
    for sample in recording.samples_of(event) {
        process_of(sample).inspect(|&process| counts[process] += sample.count);
    }
    let group_of = |process: usize| if counts[process] >= ENOUGH_SAMPLES { Group::Own(process) } else { Group::Pooled };
    let mut members = BTreeMap::<Group, Vec<usize>>::new();
    for (index, sample) in recording.samples.iter().enumerate().filter(|(_, sample)| sample.event == event) {
        match process_of(sample) {
            Some(process) if totals[process].is_some() => members.entry(group_of(process)).or_default().push(index),
            Some(_) => {}
            None => members.entry(Group::Lost).or_default().push(index),
        }
    }
    let sampled =
        |indices: &Vec<usize>| indices.iter().map(|&index| u128::from(recording.samples[index].value)).sum::<u128>();
    let (all, lost) = (members.values().map(sampled).sum::<u128>(), members.get(&Group::Lost).map_or(0, sampled));

    // Nobody knows whose the lost samples were, so every process gives up the same share to them.
    let (mut targets, mut unsampled) = (BTreeMap::<Group, u64>::new(), Vec::new());
    for (process, total) in totals.iter().enumerate().filter_map(|(process, total)| Some((process, (*total)?))) {
        let given_up = (u128::from(total) * lost).checked_div(all).unwrap_or(0) as u64;
        *targets.entry(Group::Lost).or_default() += given_up;
        *targets.entry(group_of(process)).or_default() += total - given_up;
        if !members.contains_key(&group_of(process)) && total > given_up {
            unsampled.push((process, total - given_up));
        }
    }
    let sums: Vec<_> = members.values().map(sampled).collect();
    for ((group, indices), sum) in members.iter().zip(sums) {
        // Rounding the running sum, and not each value, keeps the total exact.
        let (target, mut running, mut given) = (u128::from(targets[group]), 0, 0);
        for &index in indices {
            running += u128::from(recording.samples[index].value);
            let due = (running * target).checked_div(sum).unwrap_or(0) as u64;
            recording.samples[index].value = due - std::mem::replace(&mut given, due);
        }
    }
    for (process, value) in unsampled {
        let (pid, name) = (recording.processes[process].pid, recording.processes[process].name.clone());
        let (task, stack) = (recording.tasks.len() as u32, recording.stacks.len() as u32);
        recording.tasks.push(Task {
            process: Some(process as u32),
            tid: pid,
            process_name: name.clone(),
            thread_name: name,
            ..Task::default()
        });
        recording.stacks.push(Stack { root: Root::Unsampled, ..Stack::default() });
        recording.samples.push(Sample { event, task, stack, tick: 0, value, count: 0 });
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::model::{Event, Process, Unit};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), ..ProptestConfig::default() })]

        #[test]
        fn the_stacks_add_up_to_the_exact_total(
            totals in prop::array::uniform3(0..1u64 << 40),
            samples in prop::collection::vec((0..4u32, 1..1u64 << 30, 1..12u64), 0..12),
        ) {
            let process = |total| Process { exact: [("page-alloc".to_owned(), total)].into(), ..Process::default() };
            let mut recording = Recording {
                events: vec![Event::new("page-alloc", Unit::Bytes)],
                processes: totals.map(process).into(),
                tasks: [Some(0), Some(1), Some(2), None].map(|process| Task { process, ..Task::default() }).into(),
                stacks: vec![Stack::default()],
                samples: samples.iter().map(|&(task, value, count)| Sample { event: 0, task, stack: 0, tick: 0, value, count }).collect(),
                ..Recording::default()
            };
            reconcile(&mut recording);
            prop_assert_eq!(recording.validate(), Ok(()));
            prop_assert_eq!(recording.samples.iter().map(|sample| sample.value).sum::<u64>(), totals.iter().sum::<u64>());
        }
    }
}
