use memprof_tests::{SECOND, Sandbox, assert_close, assert_time, timing};

#[test]
fn processes_that_live_5_ms_have_whole_stacks_and_their_full_share() {
    let sandbox = Sandbox::default();
    let output = sandbox.run("memprof record -- lifecycle repeat 200 lifecycle brief");
    let cpu = sandbox.folded("");
    // On a CPU that leaves the accessed bit to software, as the emulated arm64 does, a new child's stack cannot be read.
    cpu.assert_whole(1.0 - memprof_tests::timing(0.02));
    assert_time(cpu.total(), output.fact("cpu"), 0.05);
    assert_time(cpu.value("lifecycle;_start;...;main;brief_work"), 1.05, 0.15);
    assert_eq!(sandbox.processes("lifecycle").len(), 201);
    // In exec and in exit there is only the kernel's stack.
    cpu.assert_all("[exec]", "lifecycle;[exec];...;bprm_execve*");
    cpu.assert_all("[exit]", "lifecycle;[exit];...;do_group_exit_[k]");
}

#[test]
fn each_sample_has_the_name_and_the_code_of_its_moment() {
    let cpu = Sandbox::default().record("-- lifecycle fork-exec env split 0.6");
    cpu.assert_all("before_exec", "lifecycle;_start;...;before_exec");
    cpu.assert_all("run", "split;_start;...;main;run");
    assert_close(cpu.value("before_exec") / cpu.value("main;run"), 0.5, timing(0.1));
}

#[test]
fn a_reused_pid_is_two_processes() {
    let sandbox = Sandbox::default();
    sandbox.run("unshare -pf --mount-proc sh -ec 'memprof record -- lifecycle reuse-pid'");
    let cpu = sandbox.folded("");
    cpu.assert_all("first_owner", "_start;...;first_owner");
    cpu.assert_all("second_owner", "_start;...;second_owner");
    let processes = sandbox.processes("lifecycle");
    let owners: Vec<_> =
        processes.iter().filter(|process| process["totals"]["cpu"].as_f64() > Some(0.15 * SECOND)).collect();
    assert!(owners.len() == 2 && owners[0]["pid"] == owners[1]["pid"], "{processes:?}");
}

#[test]
fn a_process_whose_first_thread_has_exited_is_still_followed() {
    let sandbox = Sandbox::default();
    sandbox.attach(sandbox.start_ready("exec lifecycle leader-exits"), "");
    let cpu = sandbox.folded("");
    assert!(cpu.share("outlives_leader") > 0.8, "{cpu:?}");
    cpu.assert_whole(0.98);
}

#[test]
fn pids_are_those_of_memprofs_own_namespace() {
    let sandbox = Sandbox::default();
    // The outer shell writes the id that memprof sees. In its own namespace the workload is 1.
    sandbox.run(
        "unshare -pf --mount-proc memprof record -- sh -c 'echo $$ > pid; exec unshare -pf --mount-proc split 0.5'",
    );
    let unshare: u64 = sandbox.read("pid").trim().parse().unwrap();
    let pid = sandbox.processes("split")[0]["pid"].as_u64().unwrap();
    assert!((unshare + 1..unshare + 4).contains(&pid), "{unshare} {pid}");
    sandbox.folded("").assert_all("half", "split;_start;...;main;run;half");
    sandbox.refuses("unshare -pf memprof record -- true", &["/proc does not show", "mount"]);
}

#[test]
fn a_hostile_name_is_one_frame_of_text() {
    let sandbox = Sandbox::default();
    let output = sandbox.run(r#"memprof profile -o . -- lifecycle rename "$(printf '<b>;\n\377\033[1m 12')""#);
    assert!(!output.stderr.contains('\x1b'));
    sandbox.folded("").assert_all("named_work", "<b>:\u{fffd}\u{fffd}\u{fffd}[1m 12;_start");
    assert!(sandbox.svg("cpu.svg").frame("<b>;\u{fffd}\u{fffd}\u{fffd}[1m 12").width > 0.5);
}
