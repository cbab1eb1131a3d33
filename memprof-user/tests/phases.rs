//! Phases, in a recording that is written here.

use memprof::model::{Builder, CPU, Event, Mark, Recording, Run, Sample, Stack, TICK_NS, Task, Unit};
use serde_json::Value;

#[test]
fn a_phase_selects_its_samples_and_is_in_the_trace() {
    let mut builder = Builder::default();
    let (task, stack) = (builder.task(Task::default()), builder.stack(Stack::default()));
    for tick in 0..10 {
        builder.add(Sample { event: 0, task, stack, tick, value: 1 << tick, count: 1 });
    }
    let mark = |name: &str, tick: u64| Mark { name: name.to_owned(), time_ns: tick * TICK_NS, process: None };
    let recording = builder.finish(Recording {
        run: Run { start_unix_ns: 1_000_000_000, duration_ns: 9 * TICK_NS + 1, ..Run::default() },
        events: vec![Event::new(CPU, Unit::Nanoseconds)],
        marks: vec![mark("warm", 2), mark("load", 5)],
        ..Recording::default()
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, memprof::store::encode(&recording).unwrap()).unwrap();
    let json = |arguments: &str| -> Value {
        let output = std::process::Command::new(env!("CARGO_BIN_EXE_memprof"))
            .args(arguments.split(' '))
            .arg(file.path())
            .output();
        serde_json::from_slice(&output.unwrap().stdout).unwrap()
    };
    assert_eq!(json("top --json --phase warm")["total"], 0b1_1100);
    assert_eq!(json("top --json --phase load")["total"], 0b11_1110_0000);
    let first = &json("export --format chrome")["traceEvents"][0];
    assert!(first["name"] == "warm" && first["ts"] == 1_200_000 && first["dur"] == 300_000, "{first}");
}
