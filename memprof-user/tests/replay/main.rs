//! Replays captured samples through the mapping history, the unwinder and the symbolizer, without privileges.

mod capture;
mod oracle;

use std::process::Command;

use capture::{Captured, PID, Replay};
use memprof::model::{Recording, Root};
use memprof::process::{Change, Mapped};
use memprof_common::slot;
use memprof_tests::{Svg, assert_near};
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

/// The stack of the sample with this value: its root, and the names of its functions.
fn stack_of(recording: &Recording, value: u64) -> (Root, String) {
    let stack = recording.samples.iter().find(|sample| sample.value == value).unwrap().stack;
    let functions = recording
        .frames(stack)
        .filter(|&(_, inlined)| !inlined)
        .map(|(frame, _)| &recording.functions[frame.function as usize]);
    (
        recording.stacks[stack as usize].root,
        functions.map(|function| function.name.as_str()).collect::<Vec<_>>().join(";"),
    )
}

fn is_whole_down_to(recording: &Recording, value: u64, leaf: &str) -> bool {
    let (root, names) = stack_of(recording, value);
    root == Root::Reached && names.starts_with("_start;") && names.ends_with(&format!(";main;parent;{leaf}"))
}

#[test]
fn a_sample_is_unwound_against_the_mappings_of_its_own_moment() {
    let captured = Captured::new();
    let mut replay = Replay::new(&captured, "cpu");
    let program = captured.mappings.iter().find(|mapped| mapped.path.ends_with("snapshot")).unwrap();
    // Every change is applied before any sample arrives.
    replay.change(10, Change::Fork { pid: PID + 1, parent: PID });
    replay.change(20, Change::Map { pid: PID, mapped: Mapped { inode: 0, path: "//anon".into(), ..program.clone() } });
    replay.change(30, Change::Exec { pid: PID + 1 });
    for (time, pid, value) in [(5, PID, 1), (25, PID, 2), (25, PID + 1, 4), (35, PID + 1, 8)] {
        replay.sample(time, &captured.flowing, |sample| (sample.pid, sample.value) = (pid, value));
    }
    let recording = replay.finish();
    assert!(
        is_whole_down_to(&recording, 1, "flowing") && is_whole_down_to(&recording, 4, "flowing"),
        "{:?}",
        stack_of(&recording, 1)
    );
    assert!(stack_of(&recording, 2).1.ends_with("[anonymous code]"));
    assert_eq!(stack_of(&recording, 8), (Root::Incomplete, "[unknown]".to_owned()));
}

#[test]
fn a_caller_has_the_line_of_its_call() {
    let captured = Captured::new();
    let mut replay = Replay::new(&captured, "cpu");
    replay.sample(5, &captured.flowing, |_| {});
    let recording = replay.finish();
    let is_parent =
        |(frame, _): &(memprof::model::Frame, bool)| recording.functions[frame.function as usize].name == "parent";
    let (frame, _) = recording.frames(recording.samples[0].stack).find(is_parent).unwrap();
    assert!(recording.functions[frame.function as usize].file.ends_with("snapshot.c"));
    // The return address itself is on the next line.
    assert_eq!(include_str!("snapshot.c").lines().nth(frame.line as usize - 1), Some("    flowing();"));
}

#[test]
fn unequal_periods_and_multiplexing_give_the_known_cpis_and_both_miss_graphs() {
    let captured = Captured::new();
    let mut replay = Replay::new(&captured, "cycles,instructions,branch-misses,cache-misses");
    // For each event: the share of the time that it ran, and each function's samples and their period.
    let readings = [
        (2, [(100, 5_000), (60, 25_000)]), // 1M and 3M cycles
        (4, [(50, 10_000), (250, 1_000)]), // 2M and 1M instructions
        (5, [(30, 60), (40, 5)]),          // 9,000 and 1,000 branch misses
        (1, [(40, 50), (80, 100)]),        // 2,000 and 8,000 cache misses
    ];
    for ((one_in, functions), slot) in readings.into_iter().zip(slot::FIRST_COUNTER..) {
        for (snapshot, (samples, period)) in [&captured.flowing, &captured.stalled].into_iter().zip(functions) {
            for time in 10..10 + samples {
                replay.sample(time, snapshot, |sample| {
                    (sample.slot, sample.value, sample.enabled_ns, sample.running_ns) =
                        (slot, period, time * one_in, time);
                });
            }
        }
    }
    let directory = captured.directory.path();
    std::fs::write(directory.join("replayed"), memprof::store::encode(&replay.finish()).unwrap()).unwrap();
    let report = Command::new(env!("CARGO_BIN_EXE_memprof"))
        .args(["report", "replayed", "-o", "."])
        .current_dir(directory)
        .output();
    assert!(report.unwrap().status.success());
    let graph = |name: &str| Svg::parse(&std::fs::read_to_string(directory.join(name)).unwrap());

    let cpi = graph("cpi.svg");
    for (function, expected, width) in [("flowing", 0.5, 0.25), ("stalled", 3.0, 0.75), ("parent", 4.0 / 3.0, 1.0)] {
        assert_near(cpi.frame(function).figure.unwrap(), expected, 0.005);
        assert_near(cpi.frame(function).width, width, 0.001);
    }
    assert!(cpi.frame("flowing").color[2] > cpi.frame("flowing").color[0] && cpi.frame("stalled").is_red(), "{cpi:?}");
    assert_near(graph("branch-misses.svg").frame("flowing").width, 0.9, 0.001);
    assert_near(graph("cache-misses.svg").frame("flowing").width, 0.2, 0.001);
}

#[test]
fn an_event_that_never_ran_has_no_total() {
    let captured = Captured::new();
    let mut replay = Replay::new(&captured, "cycles,instructions");
    replay.sample(5, &captured.flowing, |sample| sample.slot = slot::FIRST_COUNTER);
    replay.collector.events_mut()[1].event.ran_share = Some(0.0);
    let recording = replay.finish();
    let info = memprof::render::info::json(&recording);
    assert!(info["events"][0]["total"] == 1 && info["events"][1]["total"].is_null() && info["cpi"].is_null(), "{info}");
    assert!(memprof::render::summary::summary(&recording).contains("never ran"));
}

#[test]
fn damage_to_a_file_or_a_stack_never_panics_or_hangs() {
    let captured = Captured::new();
    let program = captured.directory.path().join("snapshot");
    let original = std::fs::read(&program).unwrap();
    let config = ProptestConfig {
        cases: 60,
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let damage = |length: usize| prop::collection::vec((0..length, any::<u8>()), 1..400);
    let cases = (damage(original.len()), damage(captured.stalled.pages.len()));
    let result = TestRunner::new(config).run(&cases, |(in_file, in_stack)| {
        let (mut file, mut stalled) = (original.clone(), captured.stalled.clone());
        in_file.into_iter().for_each(|(at, byte)| file[at] = byte);
        in_stack.into_iter().for_each(|(at, byte)| stalled.pages[at] = byte);
        std::fs::write(&program, file).unwrap();
        let mut replay = Replay::new(&captured, "cpu");
        replay.sample(5, &captured.flowing, |_| {});
        replay.sample(5, &stalled, |_| {});
        let recording = replay.finish();
        prop_assert_eq!(recording.validate(), Ok(()));
        prop_assert_eq!(recording.samples.iter().map(|sample| sample.value).sum::<u64>(), 2);
        Ok(())
    });
    result.unwrap();
}
