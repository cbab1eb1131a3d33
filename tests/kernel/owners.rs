use std::time::Duration;

use memprof_tests::{MIB, Sandbox, assert_close, assert_near, timing};

/// 2 GiB, or in an emulator as much as there is time for.
fn churned_mib() -> f64 {
    2048.0 / timing(1.0)
}

#[track_caller]
fn assert_keeps_but_does_not_churn(sandbox: &Sandbox) {
    for (pool, tolerance) in [("page", 0.05), ("heap", 0.1)] {
        let (live, allocated) =
            (sandbox.folded(&format!("-e {pool}-live")), sandbox.folded(&format!("-e {pool}-alloc")));
        assert_close(live.value("main;keeps") / MIB, 256.0, tolerance);
        assert!(live.value("churns") < 0.02 * live.value("keeps"), "{live:?}");
        assert_close(allocated.value("main;churns") / MIB, churned_mib(), tolerance);
        // At the peak, one block of the churn was there too.
        assert_close(sandbox.folded(&format!("-e {pool}-peak")).value("main;churns") / MIB, 64.0, 0.2);
    }
    assert_close(sandbox.folded("-e heap-live-objects").value("main;keeps;malloc"), 256.0 * 64.0, 0.1);
}

#[test]
fn what_is_kept_is_live_and_what_is_churned_is_not() {
    let sandbox = Sandbox::default();
    sandbox.run(&format!("memprof record --heap -- holding churn {}", churned_mib()));
    assert_keeps_but_does_not_churn(&sandbox);
    sandbox.run("memprof flamegraph recording.memprof -e page-live -o live.svg");
    assert!(sandbox.svg("live.svg").subtitle.contains("first touched"));
}

#[test]
fn the_same_holds_for_a_service_that_started_with_the_library() {
    let sandbox = Sandbox::default();
    let without = sandbox.start_ready("exec holding churn 0 wait");
    sandbox.refuses(&format!("memprof record --heap -p {}", without.pid()), &["memprof heap-library", "LD_PRELOAD"]);
    sandbox.run("memprof heap-library -o heap.so");
    sandbox.attach(
        sandbox.start_ready(&format!("LD_PRELOAD=$PWD/heap.so exec holding churn {} wait", churned_mib())),
        "--heap",
    );
    assert_keeps_but_does_not_churn(&sandbox);
    assert_near(sandbox.folded("-e heap-alloc").total(), (256.0 + churned_mib()) * MIB, 0.0);
}

#[test]
fn a_huge_page_counts_once_and_goes_back_in_pieces() {
    for (freed_mib, left_mib) in [(1, 32.0), (2, 0.0)] {
        let sandbox = Sandbox::default();
        sandbox.run(&format!("memprof record --page-interval 32K -- holding split {freed_mib}"));
        assert_near(sandbox.folded("-e page-peak").value("[anonymous];...;takes_huge_pages") / MIB, 64.0, 0.5);
        assert_near(sandbox.folded("-e page-live").value("[anonymous];...;takes_huge_pages") / MIB, left_mib, 1.0);
    }
}

#[test]
fn a_page_that_another_process_frees_leaves_its_owner() {
    let sandbox = Sandbox::default();
    sandbox.run("memprof record -- holding child");
    let live = sandbox.folded("-e page-live");
    assert!(live.value("takes_pages") < MIB, "{live:?}");
    assert_close(live.value("takes_more") / MIB, 32.0, 0.1);
    assert_close(sandbox.folded("-e page-peak").value("takes_pages") / MIB, 64.0, 0.1);
}

#[test]
fn anonymous_memory_the_page_cache_and_the_kernels_own_pages_are_told_apart() {
    let sandbox = Sandbox::default();
    let memprof = sandbox.start_ready("exec memprof record --user-only -- holding kinds");
    // From outside the target.
    sandbox.run("rm removed");
    memprof.go().succeeded();
    let live = sandbox.folded("-e page-live");
    for (chain, mib) in [
        ("[anonymous];...;takes_more", 32.0),
        ("[page cache];...;writes_file", 32.0),
        ("[kernel memory];...;fills_pipes", 16.0),
    ] {
        assert_close(live.value(&format!("holding;{chain}")) / MIB, mib, 0.12);
    }
    assert_close(sandbox.folded("-e page-peak").value("[page cache];...;writes_file") / MIB, 64.0, 0.1);
}

#[test]
fn what_an_interrupt_does_is_not_charged_to_the_process_that_it_interrupts() {
    let sandbox = Sandbox::default();
    sandbox.run("unshare -n sh -ec 'busybox ip link set lo up; memprof record -- holding send'");
    assert!(sandbox.folded("-e page-alloc").value("main;sends") > 25.0 * MIB);
    let totals = &sandbox.processes("holding")[0]["totals"];
    assert!(
        totals["page-free"].as_f64() < Some(4.0 * MIB) && totals["page-live"].as_f64() < Some(4.0 * MIB),
        "{totals}"
    );
    ["__do_softirq_[k]", "handle_softirqs_[k]"]
        .iter()
        .for_each(|frame| sandbox.folded("-e page-free").assert_none(frame));
}

#[test]
fn older_memory_shows_as_such_and_freeing_it_takes_nothing_from_the_rest() {
    let sandbox = Sandbox::default();
    let workload = sandbox.start_ready("exec holding older 0 wait");
    let memprof = sandbox.start_sampling(&format!("exec memprof record -p {}", workload.pid()));
    std::thread::sleep(Duration::from_millis(200));
    workload.go().succeeded();
    memprof.wait().succeeded();
    let live = sandbox.folded("-e page-live");
    assert_near(live.value("holding;[before recording]") / MIB, 16.0, 2.5);
    assert_close(live.value("takes_more") / MIB, 32.0, 0.1);
    live.assert_none("[unexplained]");
}

#[test]
fn every_page_can_be_taken() {
    let sandbox = Sandbox::default();
    sandbox.run("memprof record -e page-live --page-interval 4K -- holding few");
    assert_near(sandbox.folded("-e page-live").value("[anonymous];...;takes_few"), 777.0 * 4096.0, 4096.0);
}
