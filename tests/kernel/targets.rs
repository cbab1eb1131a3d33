use std::time::Duration;

use memprof_tests::{SECOND, Sandbox, assert_time};

#[test]
fn a_running_process_is_followed_with_its_descendants_old_and_new() {
    let sandbox = Sandbox::default();
    let _neighbour = sandbox.start("cp $W/split neighbour; exec ./neighbour 600");
    sandbox.attach(sandbox.start_ready("split 0.5 wait; split-fixed 0.5; true"), "");
    let cpu = sandbox.folded("");
    assert_time(cpu.value("split;_start;...;main;run"), 0.5, 0.1);
    assert_time(cpu.value("split-fixed;_start;...;main;run"), 0.5, 0.1);
    cpu.assert_none("neighbour");
}

#[test]
fn all_means_this_pid_namespace() {
    let sandbox = Sandbox::default();
    let _outside = sandbox.start("cp $W/split outside; exec ./outside 600");
    sandbox.run("unshare -pf --mount-proc sh -ec 'split 600 & memprof record -a -d 1s'");
    let cpu = sandbox.folded("");
    assert!(cpu.value("split;_start;...;main;run") > 0.3 * SECOND, "{cpu:?}");
    cpu.assert_none("outside");
    assert_eq!(sandbox.info()["run"]["frequency_hz"], 99);
}

#[test]
fn a_duration_ends_the_recording_and_the_command_with_its_children() {
    let sandbox = Sandbox::default();
    // The pipe stays open, and the test waits, for as long as any of them lives.
    sandbox.run("memprof record -d 1s -- sh -c 'split 600; true'");
    assert_time(sandbox.info()["run"]["duration_ns"].as_f64().unwrap(), 1.0, 0.3);
    assert!(sandbox.folded("").value("main;run") > 0.3 * SECOND);
}

#[test]
fn signals_end_the_recording_with_the_output_complete() {
    for (signal, code) in [("INT", 130), ("TERM", 143)] {
        let sandbox = Sandbox::default();
        let memprof = sandbox.start_sampling("exec memprof profile -o . -- split 600");
        std::thread::sleep(Duration::from_millis(700));
        memprof.signal(signal);
        assert_eq!(memprof.wait().code, code);
        assert!(sandbox.svg("cpu.svg").frame("half").width > 0.5);
    }
}

#[test]
fn an_attached_process_outlives_the_recording_unharmed() {
    let sandbox = Sandbox::default();
    let workload = sandbox.start_ready("exec split 0.1 wait");
    let memprof = sandbox.start_sampling(&format!("exec memprof record -p {}", workload.pid()));
    memprof.signal("INT");
    assert!(memprof.wait().succeeded().stderr.contains("no CPU samples: the target ran for"));
    workload.go().succeeded();
}

#[test]
fn the_commands_output_and_exit_code_stay_its_own() {
    let sandbox = Sandbox::default();
    let output = sandbox.try_run("echo in | memprof record -- sh -c 'split 0.2 > /dev/null; cat; exit 7'");
    assert_eq!((output.code, output.stdout.as_str()), (7, "in\n"));
    assert!(sandbox.folded("").value("half") > 0.0);
    assert_eq!(sandbox.try_run("memprof record -o killed -- sh -c 'kill -KILL $$'").code, 137);
    sandbox.run("memprof info killed");
}
