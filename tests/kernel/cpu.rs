use memprof_tests::{Sandbox, assert_close, assert_time, timing};

#[test]
fn shares_and_total_are_right_and_a_busy_neighbour_is_absent() {
    let sandbox = Sandbox::default();
    let _neighbour = sandbox.start("cp $W/split neighbour; exec ./neighbour 600");
    let output = sandbox.run("memprof record -- split 2");
    let cpu = sandbox.folded("");
    cpu.assert_split(2.0);
    cpu.assert_whole(0.99);
    cpu.assert_all("half", "split;_start;...;main;run;half");
    cpu.assert_share("split", 1.0, 0.0);
    assert_time(sandbox.info()["events"][0]["samples"].as_f64().unwrap() * 1e9 / 499.0, output.fact("cpu"), 0.05);
    assert_time(cpu.total(), output.fact("cpu"), 0.05);
}

#[test]
fn time_spent_waking_idle_cpus_is_in_the_total() {
    let sandbox = Sandbox::default();
    let output = sandbox.run(&format!(
        "memprof record -e cpu -- lifecycle repeat 1 waiting ping-pong {}",
        100_000.0 / timing(1.0).powi(2)
    ));
    assert_time(sandbox.folded("").total(), output.fact("cpu"), 0.08);
}

#[test]
fn frame_pointers_give_the_same_shares() {
    let sandbox = Sandbox::default();
    let output = sandbox.run("memprof record --unwind fp -- split-fp 2");
    let cpu = sandbox.folded("");
    cpu.assert_split(2.0);
    assert_time(cpu.value("main;run"), output.fact("cpu"), 0.05);
    // Without them the walk stops, and says so.
    let without = sandbox.record("--unwind fp -- split 0.3");
    without.assert_none("main;run;half");
    without.assert_all("half", "[incomplete]");
}

#[test]
fn inlined_functions_are_frames() {
    let cpu = Sandbox::default().record("-- split 0.5");
    assert!(cpu.with("half").share("half;burn_[i];count_to_[i]") > 0.5, "{cpu:?}");
}

#[test]
fn either_half_of_the_stack_can_be_left_out() {
    let sandbox = Sandbox::default();
    let has_kernel = |frames: &[String]| frames.iter().any(|frame| frame.ends_with("_[k]"));
    let kernel_only = sandbox.record("-e cpu --kernel-only -- pages faults");
    assert!(
        kernel_only.share("handle_mm_fault_[k]") > 0.05 && kernel_only.share("pages;[user]") > 0.4,
        "{kernel_only:?}"
    );
    kernel_only.assert_none("main");
    let user_only = sandbox.record("-e cpu --user-only -- pages faults");
    assert!(!user_only.0.iter().any(|(frames, _)| has_kernel(frames)), "{user_only:?}");
    user_only.assert_share("main;faulting", 0.5, 0.08);
}

#[test]
fn a_counter_is_weighted_by_its_period_and_its_ratio_is_coloured() {
    let sandbox = Sandbox::default();
    let output = sandbox.run("memprof record -e cpu,page-faults -- pages faults");
    let faults = sandbox.folded("-e page-faults");
    assert_close(faults.total(), output.fact("faults"), 0.05);
    faults.assert_share("main;faulting", 1.0, 0.05);
    sandbox.folded("").assert_all("handle_mm_fault_[k]", "pages;...;handle_mm_fault_[k]");

    sandbox.run("memprof flamegraph recording.memprof --ratio page-faults/cpu -o ratio.svg");
    let graph = sandbox.svg("ratio.svg");
    assert!(graph.frame("faulting").is_red() && graph.frame("computing").is_blue(), "{graph:?}");
    assert_close(graph.frame("faulting").figure.unwrap(), output.fact("faults") / 0.75, timing(0.15));
    assert!(graph.legend.len() == 3 && graph.frames.iter().any(|frame| frame.is_grey() && frame.figure.is_none()));
}

#[test]
fn samples_that_do_not_fit_are_shown_as_lost_and_the_total_stays_true() {
    let sandbox = Sandbox::default();
    let workload = sandbox.start_ready("exec split 2 wait");
    let memprof = sandbox.start_sampling(&format!("exec memprof record -e cpu -F 499 -p {}", workload.pid()));
    memprof.signal("STOP");
    let output = workload.go();
    memprof.signal("CONT");
    memprof.wait().succeeded();
    let cpu = sandbox.folded("");
    assert!(cpu.share("[lost]") > 0.5 && sandbox.losses("ring-full") > 100, "{cpu:?}");
    assert_time(cpu.total(), output.fact("cpu"), 0.05);
    assert!(sandbox.run("memprof info recording.memprof").stdout.contains("lost: samples came faster"));
}

#[test]
fn a_kernel_that_can_hang_is_walked_on_frame_pointers_only() {
    let sandbox = Sandbox::default();
    let output = sandbox.run(
        "echo 6.1.20 > release; echo '#1 SMP' > version
         unshare -m sh -ec 'mount --bind release /proc/sys/kernel/osrelease; mount --bind version /proc/sys/kernel/version
                            memprof record -- sh -c \"split-fp 0.3; split 0.3\"'",
    );
    assert_eq!(output.stderr.matches("only frame pointers are followed").count(), 1, "{output:?}");
    let cpu = sandbox.folded("");
    assert!(cpu.with("split-fp").share("main;run") > 0.7, "{cpu:?}");
    cpu.with("split").assert_none("main;run;half");
}
