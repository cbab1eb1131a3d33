//! Pushes a recording to a real Pyroscope server, and asks for it back.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use memprof_tests::Sandbox;
use serde_json::json;

pub fn check(url: &str) {
    let (sandbox, now_ms) =
        (Sandbox::default(), SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as u64);
    sandbox.run("memprof record --heap -e +off-cpu,page-faults -- sh -c 'split 1; sleep 0.2; job 1'");
    // It has to be split.
    sandbox.write("large", (0..40_000).map(|index| format!("main;f{index} 3\n")).collect::<String>());
    sandbox.run(&format!(
        "for source in recording.memprof large; do memprof push $source --pyroscope {url} --label check=c{now_ms}; done"
    ));
    for (source, event, kind) in [
        ("recording.memprof", "cpu", "process_cpu:cpu:nanoseconds:cpu:nanoseconds"),
        ("recording.memprof", "off-cpu", "off_cpu:off_cpu:nanoseconds:off_cpu:nanoseconds"),
        ("recording.memprof", "page-faults", "events:page_faults:count:events:count"),
        ("recording.memprof", "page-alloc", "pages:alloc_space:bytes:space:bytes"),
        ("recording.memprof", "page-live", "pages:inuse_space:bytes:space:bytes"),
        ("recording.memprof", "heap-alloc", "memory:alloc_space:bytes:space:bytes"),
        ("large", "samples", "events:samples:count:events:count"),
    ] {
        let pushed = sandbox.json(&format!("memprof top {source} --json -e {event}"))["total"].to_string();
        let query = json!({"profileTypeID": kind, "labelSelector": format!("{{check=\"c{now_ms}\"}}"), "start": now_ms - 60_000, "end": now_ms + 120_000});
        let ask = |attempt: u64| {
            std::thread::sleep(Duration::from_secs(2 + attempt));
            let answer = sandbox
                .json(&format!("curl -sS --json '{query}' {url}/querier.v1.QuerierService/SelectMergeStacktraces"));
            answer["flamegraph"]["total"].as_str().map_or_else(|| answer.to_string(), str::to_owned)
        };
        let total = (0..6).map(ask).find(|total| *total == pushed).unwrap_or_else(|| ask(0));
        println!("{kind}: pushed {pushed}, queried {total}");
        assert_eq!(total, pushed);
    }
}
