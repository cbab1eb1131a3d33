//! What format 1 wrote, every later version opens. The fixtures never change.

use memprof_tests::Sandbox;

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::default();
    sandbox.run("cp -r $PROJECT/tests/fixtures/format-1/* .; mv agent d");
    sandbox
}

#[test]
fn a_recording_and_an_agents_directory_of_format_1_open_whole() {
    let sandbox = sandbox();
    assert_eq!([sandbox.folded("").total(), sandbox.folded("-e page-alloc").total()], [266_533_064.0, 33_767_424.0]);
    assert_eq!([sandbox.windows("").total(), sandbox.windows("-e page-alloc").total()], [530_612_238.0, 77_824.0]);
    for source in ["recording.memprof", "d"] {
        assert_eq!(sandbox.json(&format!("memprof top {source} --json"))["functions"][0]["name"], "hash_keys");
        sandbox.run(&format!("memprof report {source}; grep -q hash_keys memprof-report/index.html"));
    }
    sandbox.run("memprof bundle d; tar tf memprof-bundle.tar.xz | grep snapshots/.*/processes");
}

#[test]
fn a_baseline_of_format_1_judges_a_build_and_a_newer_one_is_refused() {
    let sandbox = sandbox();
    let (outcome, said) =
        sandbox.gate("", "--baseline baseline.json --max-time 5s -- 'dd if=/dev/zero of=/dev/null bs=200M count=1'");
    assert!(outcome["verdict"] == "regression" && said.contains("peak-memory"), "{said}");
    sandbox.run("sed -i '/memprof_baseline/s/1/2/' baseline.json");
    sandbox.refuses("memprof gate --baseline baseline.json -- true", &["newer memprof", "Upgrade"]);
}
