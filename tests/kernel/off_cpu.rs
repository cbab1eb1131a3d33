use std::time::Duration;

use memprof_tests::{SECOND, Sandbox, assert_close, assert_time};

#[test]
fn a_sleep_and_a_lock_show_with_their_lengths() {
    let sandbox = Sandbox::default();
    let output = sandbox.run("memprof record -e +off-cpu -- waiting lock");
    let blocked = sandbox.folded("-e off-cpu");
    assert_time(blocked.value("waiter;sleeps"), 1.0, 0.05);
    assert_time(blocked.value("waiter;waits_for_lock"), 2.0, 0.05);
    blocked.assert_all("waits_for_lock", "waits_for_lock;...;schedule_[k]");
    blocked.assert_whole(0.99);
    assert!(blocked.value("computes") < 0.01 * SECOND && !output.stderr.contains("-e +off-cpu"));
    // The scheduler's own sums tell the same story.
    let times = &sandbox.info()["run"]["scheduling"];
    assert_close(times["blocked_ns"].as_f64().unwrap(), blocked.total(), 0.05);
    assert_time(times["ran_ns"].as_f64().unwrap(), 0.33, 0.24);
}

#[test]
fn long_blocks_among_many_brief_ones_are_not_left_to_luck() {
    let sandbox = Sandbox::default();
    let output = sandbox.run("memprof record -e off-cpu -- waiting mixed");
    let blocked = sandbox.folded("-e off-cpu");
    assert_time(blocked.value("_start;...;naps_long"), 0.9, 0.05);
    assert_time(blocked.value("naps_briefly"), output.fact("brief"), 0.35);
}

#[test]
fn a_thread_that_is_blocked_from_before_the_start_to_after_the_end_shows() {
    let sandbox = Sandbox::default();
    let workload = sandbox.start_ready("exec waiting stuck");
    std::thread::sleep(Duration::from_millis(100));
    sandbox.run(&format!("memprof record -e off-cpu -d 1s -p {}", workload.pid()));
    let blocked = sandbox.folded("-e off-cpu");
    assert_time(blocked.value("waiting;_start;...;main;waits_for_ever;...;ksys_read_[k]"), 1.0, 0.1);
    workload.go().succeeded();
}

#[test]
fn the_summary_suggests_off_cpu_only_when_waiting_dominates() {
    let sandbox = Sandbox::default();
    assert!(sandbox.run("memprof record -- sleep 1").stderr.contains("-e +off-cpu"));
    let busy = sandbox.run("memprof record -- taskset 1 sh -c 'split 0.5 & split 0.5; wait'");
    assert!(busy.stderr.contains("waited for a CPU") && !busy.stderr.contains("-e +off-cpu"), "{busy:?}");
    // Two on one CPU: each waits while the other runs.
    assert_time(sandbox.info()["run"]["scheduling"]["waited_ns"].as_f64().unwrap(), 1.1, 0.32);
}
