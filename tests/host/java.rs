use memprof_tests::{Folded, Sandbox};

use crate::runtimes::{assert_chains, leaving_nothing, start_contained};

/// A code map has no inlined methods.
const JAVA: &str = "java -XX:-Inline -XX:-UsePerfData -cp .";

fn compiled() -> Sandbox {
    let sandbox = Sandbox::outside_tmp();
    sandbox.run("javac -d . $SOURCES/Calls.java");
    sandbox
}

#[track_caller]
fn assert_named_and_whole(cpu: &Folded) {
    let chain = |name: &str| {
        format!("Calls.{name}Outer(int)_[j];Calls.{name}Middle(int)_[j];Calls.{name}Inner(int)_[j];Calls.spin(int)_[j]")
    };
    assert_chains(cpu, &chain("heavy"), &chain("light"));
    cpu.with("Calls.spin(int)_[j]").assert_whole(0.99);
    cpu.assert_all("Calls.spin(int)_[j]", "JavaMain;...;Calls.spin(int)_[j]");
}

#[test]
fn a_launched_jvm_needs_no_flags_and_leaves_no_file() {
    for options in ["", "--no-attach"] {
        let sandbox = compiled();
        leaving_nothing(&sandbox, &format!("memprof record {options} -- {JAVA} Calls"));
        assert_named_and_whole(&sandbox.folded(""));
    }
}

#[test]
fn a_running_jvm_of_another_user_in_a_container_is_asked_for_its_names() {
    let sandbox = compiled();
    let workload = start_contained(&sandbox, &format!("{JAVA} -XX:+PreserveFramePointer Calls wait"));
    // It is still running when the recording ends.
    let memprof = sandbox.start_sampling(&format!("exec memprof record -F 499 -d 1s -p {}", workload.pid()));
    assert_eq!(workload.go().succeeded().stdout, "");
    memprof.wait().succeeded();
    assert_named_and_whole(&sandbox.folded(""));
}

#[test]
fn without_frame_pointers_hot_methods_keep_their_names_and_the_flag_is_named() {
    let sandbox = compiled();
    let workload = start_contained(&sandbox, &format!("{JAVA} Calls wait"));
    let memprof = sandbox.start_sampling(&format!("exec memprof record -d 1s -p {}", workload.pid()));
    workload.go().succeeded();
    assert_eq!(memprof.wait().succeeded().stderr.matches("-XX:+PreserveFramePointer").count(), 1);
    sandbox.folded("").assert_share("java;[incomplete];...;Calls.spin(int)_[j]", 1.0, 0.1);
}

#[test]
fn with_all_processes_attaching_has_to_be_asked_for() {
    let sandbox = compiled();
    let output = leaving_nothing(
        &sandbox,
        &format!(
            "{JAVA} Calls for ever < /dev/null > /dev/null & sleep 1
             memprof record -a -d 0.3s -o unasked; memprof record -a --attach -d 0.3s; kill $!; wait"
        ),
    );
    assert_eq!(output.stderr.matches("add --attach").count(), 1, "{output:?}");
    assert!(!sandbox.run("memprof export unasked --format folded").stdout.contains("Calls.spin"));
    assert!(sandbox.folded("").value("Calls.spin(int)_[j]") > 0.0);
}

#[test]
fn attaching_a_hundred_times_harms_no_jvm_and_leaves_nothing() {
    let sandbox = compiled();
    let output = leaving_nothing(
        &sandbox,
        &format!(
            "start() {{ {JAVA} $1 Calls for ever < /dev/null > out$2 2>&1 & }}
             start '' 1; plain=$!; start -Xrs 2; reduced=$!; start '' 3; stopped=$!; start -XX:+DisableAttachMechanism 4; closed=$!
             sleep 3; before=$(ls -A /tmp)
             for round in $(seq 100); do
                 # It is stopped only once it has been sampled, so that there is something to ask it about.
                 kill -CONT $stopped; rm -f log
                 MEMPROF_LOG=memprof=info memprof record -e cpu -F 999 -p $plain,$reduced,$stopped,$closed 2> log &
                 until grep -qs sampling log; do kill -0 $!; sleep 0.01; done
                 sleep 0.05; kill -STOP $stopped; sleep 0.01; kill $!; wait $!; cat log >&2
             done
             [ \"$(ls -A /tmp)\" = \"$before\" ]
             kill -CONT $stopped; sleep 0.5; kill $plain $reduced $stopped $closed; wait; rm -f /tmp/.java_pid$reduced; cat out?"
        ),
    );
    assert_eq!(output.stdout, "ready 1\n".repeat(4));
    // Those two were refused, and the other two answered.
    let refusals = ["it was stopped", "DisableAttachMechanism", "may have no names"]
        .map(|text| output.stderr.matches(text).count());
    assert!(refusals[0] > 80 && refusals[1] > 80 && refusals[2] == refusals[0] + refusals[1], "{refusals:?}");
    assert!(output.stderr.matches("start the JVM with").count() > 80);
}
