use memprof_tests::{MIB, assert_close};

use crate::sandbox;

#[test]
fn the_function_that_caused_an_oom_kill_is_the_widest_of_the_victim() {
    let sandbox = sandbox();
    sandbox
        .run("cd /sys/fs/cgroup; echo +memory > cgroup.subtree_control; mkdir -p tight; echo 200M > tight/memory.max");
    let output =
        sandbox.try_run("memprof profile -o . -- sh -c 'echo 0 > /sys/fs/cgroup/tight/cgroup.procs; exec holding oom'");
    assert!(output.code == 137 && output.stderr.contains("the OOM killer ended holding"), "{output:?}");
    assert_eq!(sandbox.info()["marks"][0]["pid"], sandbox.processes("holding")[0]["pid"]);
    assert_close(sandbox.folded("-e page-live").total() / MIB, 200.0, 0.05);
    assert_close(sandbox.svg("page-live.svg").frame("runs_away").width, 168.0 / 200.0, 0.05);
}

#[test]
fn a_failed_allocation_is_not_counted() {
    let sandbox = sandbox();
    sandbox.run("echo 0 > /proc/sys/vm/compact_unevictable_allowed");
    let _fragments = sandbox.start_ready("exec holding fragment 0 wait");
    sandbox.write("ask", "for i in $(seq $1); do echo 10000 > /proc/sys/vm/nr_hugepages; done");
    let failures = "awk '/htlb_buddy_alloc_fail/ { print \"failures\", $2 }' /proc/vmstat";
    let before = sandbox.run(&format!("sh ask 5; {failures}")).fact("failures");
    let output = sandbox.try_run(&format!(
        "trap 'echo 0 > /proc/sys/vm/nr_hugepages' EXIT; memprof record -e page-alloc -- sh ask 100; {failures}"
    ));
    assert!(output.succeeded().fact("failures") >= before + 100.0);
    assert!(sandbox.folded("-e page-alloc").total() < 50.0 * MIB);
}

#[test]
fn pages_that_the_kernel_merges_keep_their_stack_and_what_it_adds_is_unexplained() {
    let sandbox = sandbox();
    let settings = "/sys/kernel/mm/transparent_hugepage/khugepaged";
    let memprof = sandbox.start_ready("exec memprof record -- holding merged");
    sandbox.run(&format!("echo 100000 > {settings}/pages_to_scan; echo 10 > {settings}/scan_sleep_millisecs"));
    let all_merged = "[ $(awk '/AnonHugePages/ { print $2 }' /proc/$(pidof holding)/smaps_rollup) = 131072 ]";
    sandbox.run(&format!("for _ in $(seq 100); do {all_merged} && exit; sleep 0.1; done; false"));
    sandbox.run(&format!("echo 10000 > {settings}/scan_sleep_millisecs"));
    memprof.go().succeeded();
    let live = sandbox.folded("-e page-live");
    assert_close(live.value("[anonymous];...;takes_pages") / MIB, 48.0, 0.1);
    assert_close(live.value("[unexplained]") / MIB, 64.0, 0.1);
}

#[test]
fn pages_that_the_kernel_moves_keep_their_stack_until_they_are_freed() {
    let sandbox = sandbox();
    for (how, least_moved) in [("compacted 448", 0.4), ("rebound", 0.99)] {
        let moved =
            sandbox.run(&format!("memprof record -e page-live --page-interval 128K -- holding {how}")).fact("moved");
        let live = sandbox.folded("-e page-live");
        assert!(moved > least_moved, "{how}: {moved}");
        assert_close(live.value("[anonymous];...;touches_kept") / MIB, 32.0, 0.15);
        assert!(live.value("[anonymous]") - live.value("[anonymous];...;touches_kept") < 2.0 * MIB, "{how}: {live:?}");
    }
    sandbox.run("memprof record -e page-live -- holding rebound-huge");
    let live = sandbox.folded("-e page-live");
    assert_close(live.value("[anonymous];...;takes_huge_pages") / MIB, 48.0, 0.02);
    assert_close(live.value("[anonymous]") / MIB, 48.0, 0.05);
}
