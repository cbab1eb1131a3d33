use memprof_tests::{Sandbox, assert_near};
use serde_json::Value;

const MERGE: &str = "memprof export recording.memprof --format chrome --into";

fn events(trace: &Value) -> &[Value] {
    trace.get("traceEvents").unwrap_or(trace).as_array().unwrap()
}

fn time(event: &Value) -> f64 {
    event["ts"].as_f64().unwrap()
}

fn times_of(events: &[Value], name: &str) -> Vec<f64> {
    events.iter().filter(|event| event["name"] == name && event["ph"] == "C").map(time).collect()
}

/// Merges into `trace.json`, checks that nothing in it changed, and returns its events and the new ones.
fn merge(sandbox: &Sandbox) -> (Vec<Value>, Vec<Value>) {
    let text = sandbox.read("trace.json");
    let (before, mut after): (Value, _) =
        (serde_json::from_str(&text).unwrap(), sandbox.json(&format!("{MERGE} trace.json")));
    let added = after["traceEvents"].as_array_mut().unwrap().split_off(events(&before).len());
    assert!(after == before && sandbox.read("trace.json") == text);
    (events(&before).to_vec(), added)
}

#[test]
fn every_recording_has_the_machines_cpu_shares_on_the_epoch() {
    let sandbox = Sandbox::default();
    let started = sandbox.run("date '+now %s%6N'; memprof record -- split 1 > out").fact("now");
    let trace = sandbox.json("memprof export recording.memprof --format chrome");
    let times = times_of(events(&trace), "cpu");
    assert!(times.len() >= 9 && !times_of(events(&trace), "memory of split").is_empty(), "{trace}");
    assert_near(times[0] - started, 5e5, 5e5);
    assert_near((times[8] - times[0]) / 8.0, 1e5, 1e4);
    for event in events(&trace).iter().filter(|event| event["name"] == "cpu") {
        assert_eq!(event["pid"], 1);
        assert_near(["user", "sys", "idle"].map(|key| event["args"][key].as_f64().unwrap()).iter().sum(), 1.0, 1e-9);
    }
}

#[test]
fn nodes_trace_takes_the_merge_at_the_right_times() {
    let sandbox = Sandbox::default();
    sandbox.write("grow.js", "setTimeout(() => { console.time('fill'); global.kept = Buffer.alloc(200e6, 1); console.timeEnd('fill'); setTimeout(() => {}, 500) }, 500)");
    sandbox.run("memprof record -- sh -c 'sleep 0.5; node --trace-events-enabled --trace-event-file-pattern trace.json grow.js'");
    let (own, added) = merge(&sandbox);
    let fill: Vec<_> = own.iter().filter(|event| event["name"] == "time::fill").map(time).collect();
    let is_half_filled = |event: &&Value| event["args"]["kmem"].as_f64().is_some_and(|bytes| bytes > 120e6);
    assert_near(
        time(added.iter().find(is_half_filled).unwrap()),
        fill[0].midpoint(fill[1]),
        (fill[1] - fill[0]) / 2.0 + 2e4,
    );
    assert!(times_of(&added, "cpu").len() >= 10 && times_of(&added, "memory of sleep").is_empty());
}

#[test]
fn clangs_trace_takes_the_merge_at_the_right_times() {
    let sandbox = Sandbox::default();
    sandbox
        .write("trace.cc", "#include <regex>\nbool f(const char *s) { return std::regex_match(s, std::regex(s)); }\n");
    sandbox.run("memprof record -- sh -c 'sleep 1; clang++-14 -ftime-trace -c trace.cc; split 0.5'");
    let (own, added) = merge(&sandbox);
    let length = own.iter().find(|event| event["name"] == "ExecuteCompiler").unwrap()["dur"].as_f64().unwrap();
    let memory = times_of(&added, "memory of clang++-14");
    assert_near(memory[0], 0.0, 5e4);
    assert_near(memory[memory.len() - 1], length, 1e5);
    assert_near(times_of(&added, "cpu").len() as f64, length / 1e5, 2.5);
    assert!(times_of(&added, "memory of split").is_empty());
}

#[test]
fn a_trace_is_merged_in_any_form_or_refused_with_the_reason() {
    let sandbox = Sandbox::default();
    sandbox.run("memprof record -- split 1");
    let start = times_of(events(&sandbox.json("memprof export recording.memprof --format chrome")), "cpu")[0] as u64;
    let own = |ts: u64| format!(r#"{{"name":"é","ph":"X","ts":{ts},"dur":300000,"pid":7}},{{"ph":"M","pid":7}}"#);
    let merged = |text: String, options: &str| {
        sandbox.write("trace.json", text);
        events(&sandbox.json(&format!("{MERGE} trace.json {options}"))).to_vec()
    };
    let (first, list) = (start + 250_000, own(start + 250_000));
    let clean = merged(format!("[{list}]"), "");
    let times = times_of(&clean, "cpu");
    assert!(
        (3..=5).contains(&times.len()) && times.iter().all(|&ts| (first..=first + 300_000).contains(&(ts as u64))),
        "{times:?}"
    );
    let pretty = serde_json::to_string_pretty(&clean[..2]).unwrap();
    for text in [
        format!("[{list}"),
        format!("[{list},\n"),
        format!("{{\"a\":[1],\"traceEvents\":[{list}],\"b\":2}}"),
        format!("\u{feff}\r\n{}\r\n\r\n", pretty.replace('\n', "\r\n")),
    ] {
        assert_eq!(merged(text, ""), clean);
    }
    assert_eq!(
        events(
            &sandbox.json(&format!("gzip -k trace.json; {MERGE} trace.json.gz -o trace.json.gz; zcat trace.json.gz"))
        ),
        clean
    );

    assert_eq!(times_of(&merged(format!("[{}]", own(0)), "--trace-start 0.25s"), "cpu")[0], 0.0);
    sandbox.refuses(&format!("{MERGE} trace.json"), &["--trace-start"]);
    sandbox.write("trace.json", format!("[{}]", own(1_600_000_000_000_000)));
    sandbox.refuses(&format!("{MERGE} trace.json -o trace.json"), &["trace runs from 2020-09-13", "recording from 20"]);
    assert_eq!(sandbox.read("trace.json"), format!("[{}]", own(1_600_000_000_000_000)));
    sandbox.refuses(&format!("printf '[{{}},\\nnonsense]' > trace.json; {MERGE} trace.json"), &["line 2"]);
}
