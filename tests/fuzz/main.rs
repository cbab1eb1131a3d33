//! The entry for libFuzzer, which `cargo xtask fuzz` links in. The variable `PARSER` says which parser gets the input.
#![no_main]

use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, LazyLock};

use memprof::analysis::change::Comparison;
use memprof::analysis::filter::Filter;
use memprof::model::{self, Recording, Run};
use memprof::process::{Elf, GoTable, TargetFile};
use memprof::render::trace::Trace;
use memprof::render::{chrome, info, pprof, report, timeline};
use memprof::runtimes::CodeMap;
use memprof::store;

static PARSER: LazyLock<String> = LazyLock::new(|| std::env::var("PARSER").unwrap());

/// # Safety
/// `data` points to `size` bytes.
#[expect(unsafe_code, reason = "libFuzzer is C++")]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn LLVMFuzzerTestOneInput(data: *const u8, size: usize) -> i32 {
    // SAFETY: libFuzzer promises that.
    let bytes = unsafe { std::slice::from_raw_parts(data, size) };
    match PARSER.as_str() {
        // Without the checksum and the compression, which no mutation would get past.
        "recording" => drop(store::from_message_pack(bytes).map(read)),
        "folded" | "pprof" => drop(store::decode(bytes.to_vec().into()).map(read)),
        "trace" => merge_trace(bytes),
        "go" => look_up_in_go(bytes),
        "perf-map" => look_up_in_map(bytes),
        other => panic!("there is no parser {other}"),
    }
    0
}

/// What a parser lets through, every reader has to bear.
fn read(recording: Recording) {
    if recording.validate().is_err() || recording.events.is_empty() {
        return;
    }
    let mut filtered = recording.clone();
    Filter { since_ns: Some(100_000_000), until_ns: Some(300_000_000), ..Filter::default() }.apply(&mut filtered);
    let merged = model::merge(vec![recording.clone(), filtered]).unwrap_or_else(|_| recording.clone());
    let _ =
        (info::text(&recording), info::json(&recording), pprof::encode(&recording, &[0]), chrome::alone(&recording));
    recording.processes.iter().for_each(|process| drop(timeline::data(process)));
    let comparison = recording
        .sampled_event(&recording.events[0].name)
        .map(|event| Comparison::new((&recording, event), (&merged, 0), true));
    let _ = report::files(&recording, comparison.as_slice(), true);
}

fn merge_trace(bytes: &[u8]) {
    let run = Run {
        start_unix_ns: 1_000_000_000,
        start_monotonic_ns: 1_000_000,
        duration_ns: 1_000_000_000,
        ..Run::default()
    };
    let system = (0..3)
        .map(|step| model::CpuPoint { time_ns: step * 400_000_000, user: step, system: step, idle: step })
        .collect();
    let (recording, text) = (Recording { run, system, ..Recording::default() }, String::from_utf8_lossy(bytes));
    for start_ns in [None, Some(1_000_000_000)] {
        let _ = Trace::parse(&text).and_then(|trace| chrome::merged(&recording, &trace, start_ns));
    }
}

/// Each eight bytes are a place in the table of the program `GO_PROGRAM`, and a word to put there.
fn look_up_in_go(bytes: &[u8]) {
    static PROGRAM: LazyLock<(Vec<u8>, std::fs::File)> = LazyLock::new(|| {
        let (program, mut file) =
            (std::fs::read(std::env::var("GO_PROGRAM").unwrap()).unwrap(), tempfile::tempfile().unwrap());
        file.write_all(&program).unwrap();
        (program, file)
    });
    let (original, file) = &*PROGRAM;
    let elf = Elf::read(file).unwrap();
    let (table, _) = elf.go.unwrap();
    let place = |patch: &[u8; 8]| {
        table.file_offset + u64::from(u32::from_le_bytes(patch[..4].try_into().unwrap())) % (table.size - 4)
    };
    let patches = bytes.as_chunks::<8>().0;
    patches.iter().for_each(|patch| file.write_all_at(&patch[4..], place(patch)).unwrap());
    if let Some(mut go) = GoTable::open(&Arc::new(TargetFile::open(file).unwrap()), &elf) {
        go.runtime_function("runtime.cgocallback");
        for step in 0..40 {
            let address = go.text.start.wrapping_add(step * 9973 + bytes.len() as u64);
            go.function_at(address).map(|function| (go.name(&function), go.frame_bytes(&function, address)));
            go.source_lines(address);
        }
    }
    patches.iter().for_each(|patch| file.write_all_at(&original[place(patch) as usize..][..4], place(patch)).unwrap());
}

fn look_up_in_map(bytes: &[u8]) {
    let mut map = CodeMap::default();
    for (time_ns, part) in (1..).zip(bytes.split(|&byte| byte == 0)) {
        map.add(part, time_ns);
        let _ = [0, 0x1000, u64::MAX].map(|address| map.name_at(address, time_ns - 1));
        map.forget_before(time_ns / 2);
    }
}
