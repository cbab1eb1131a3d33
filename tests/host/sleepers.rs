//! Tests that take long and little CPU time. They run beside the others.

use memprof_tests::{Sandbox, assert_time};

#[test]
fn the_gates_default_time_stretches_for_a_workload_of_five_seconds() {
    let (outcome, said) =
        Sandbox::default().gate("", "--threshold cpu=50% --against 'job 0.5; sleep 5' -- 'job 0.5; sleep 5'");
    assert!(outcome["verdict"] == "pass" && outcome["benchmarks"][0]["seconds"].as_f64().unwrap() > 60.0, "{said}");
}

#[test]
fn a_long_recording_that_is_killed_keeps_all_but_its_last_seconds() {
    let sandbox = Sandbox::default();
    let work = "sh -c 'split 0.3; sleep 7; stacks recursion 5 0.3; sleep 5'";
    let recorder = sandbox.start_sampling(&format!("echo earlier > recording.memprof; exec memprof record -- {work}"));
    std::thread::sleep(std::time::Duration::from_secs(12));
    recorder.signal("KILL");
    recorder.wait();
    assert_eq!(sandbox.run("cat recording.memprof; mv recording.memprof.partial-* d").stdout, "earlier\n");
    for program in ["split", "stacks"] {
        assert_time(sandbox.windows(&format!("--comm {program}")).total(), 0.3, 0.15);
    }
    sandbox.windows("--comm split").assert_split(8.0);
    // One that ends well leaves only its file, with everything in it once.
    assert_time(sandbox.record(&format!("-- {work}")).value("run"), 0.3, 0.15);
    assert_eq!(sandbox.run("ls").stdout, "d\nrecording.memprof\n");
}
