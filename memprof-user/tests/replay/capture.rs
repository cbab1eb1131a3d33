//! Captures two samples and the mappings of a real process, which is gone by the time that they are replayed.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use bytemuck::Zeroable;
use memprof::capture::{Collector, select};
use memprof::model::{Recording, Run};
use memprof::process::{Change, Mapped, Processes};
use memprof::procfs::System;
use memprof::sys::clock;
use memprof_common::{Sample, context};

/// Above the highest id that Linux gives out.
pub const PID: u32 = 5_000_000;

#[derive(Clone)]
pub struct Snapshot {
    pub sample: Sample,
    pub pages: Vec<u8>,
}

pub struct Captured {
    pub flowing: Snapshot,
    pub stalled: Snapshot,
    pub mappings: Vec<Mapped>,
    pub directory: tempfile::TempDir,
}

impl Captured {
    pub fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let program = directory.path().join("snapshot");
        let flags = "-O2 -g -D_GNU_SOURCE -fomit-frame-pointer -fno-optimize-sibling-calls -fno-ipa-icf tests/replay/snapshot.c -o";
        assert!(Command::new("cc").args(flags.split(' ')).arg(&program).status().unwrap().success());
        let mut child = Command::new(program).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let [flowing, stalled] = [(); 2].map(|()| snapshot(&lines.next().unwrap().unwrap()));
        let mappings =
            System::default().executable_mappings(child.id()).into_iter().map(memprof::process::mapped).collect();
        child.wait().unwrap();
        Self { flowing, stalled, mappings, directory }
    }
}

fn snapshot(line: &str) -> Snapshot {
    let words: Vec<u64> = line.split(' ').map(|word| word.parse().unwrap()).collect();
    let mut sample =
        Sample { pid: PID, tid: PID, context: context::MAIN_STACK, cgroup_id: 1, value: 1, ..Sample::zeroed() };
    (sample.stack_base, sample.stack_top, sample.registers) = (words[0], words[1], words[2..36].try_into().unwrap());
    sample.process_name[..3].copy_from_slice(b"app");
    Snapshot { sample, pages: bytemuck::cast_slice(&words[36..]).to_vec() }
}

/// A recording in progress, in which one process has exec'd at time 1 and made the captured mappings at time 2.
pub struct Replay {
    pub collector: Collector,
}

impl Replay {
    pub fn new(captured: &Captured, events: &str) -> Self {
        let (system, events) = (System::default(), select(&[events.to_owned()]).unwrap());
        let processes = Processes::new(system.clone(), false, 64);
        let mut collector = Collector::new(
            events,
            processes,
            &system,
            Default::default(),
            memprof::symbols::worker::Recipe { program: env!("CARGO_BIN_EXE_memprof").into(), ..Default::default() },
        )
        .unwrap();
        collector.start_at(clock::monotonic_ns());
        collector.processes.expect(PID);
        let mut replay = Self { collector };
        replay.change(1, Change::Exec { pid: PID });
        for mapped in captured.mappings.clone() {
            replay.change(2, Change::Map { pid: PID, mapped });
        }
        replay
    }

    pub fn change(&mut self, time: u64, change: Change) {
        self.collector.processes.apply(self.collector.start_ns + time, change);
    }

    pub fn sample(&mut self, time: u64, snapshot: &Snapshot, adjust: impl FnOnce(&mut Sample)) {
        let mut sample = Sample { time_ns: self.collector.start_ns + time, ..snapshot.sample };
        adjust(&mut sample);
        self.collector.add_sample(
            memprof::unwind::Snapshot { sample: &sample, pages: &snapshot.pages, script: &[] },
            &mut |_| None,
        );
    }

    pub fn finish(self) -> Recording {
        self.collector.finish(Run::default()).0
    }
}
