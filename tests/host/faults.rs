//! What goes wrong on a real host gives a right result or a clear error, and never costs an earlier output.

use memprof_tests::{SECOND, Sandbox, assert_time};

#[test]
fn killed_at_any_moment_it_leaves_the_target_unharmed_and_nothing_loaded() {
    let sandbox = Sandbox::default();
    sandbox.isolated(
        "echo earlier > recording.memprof; split 100 & target=$!
         kill_after() { M=$!; sleep $1; cat /proc/$M/fdinfo/* 2> /dev/null | grep -E '^(prog|map)_id' >> ids || true; kill -9 $M; wait $M || true; }
         for delay in $(seq 0.005 0.015 0.3); do
             memprof record -e +off-cpu -p $target & kill_after $delay
             memprof record --heap -- sh -c 'echo >> began; heap-calls 1000 > /dev/null && sleep 0.4 && heap-calls 1000 > /dev/null && echo >> ended' & kill_after $delay
         done
         await 'cmp -s began ended'; test $(wc -l < ended) -ge 5
         grep 'State:.R' /proc/$target/status; grep 'TracerPid:.0' /proc/$target/status
         test $(wc -l < ids) -gt 200; await '! loaded'; await '! pgrep memprof'",
    );
    assert_eq!(sandbox.read("recording.memprof"), "earlier\n");
}

#[test]
fn a_closed_pipe_ends_a_reader_quietly_and_costs_no_recording() {
    let sandbox = Sandbox::default();
    let closed = "mkfifo pipe; exec 3<> pipe 4> pipe 3<&-; rm pipe";
    let output = sandbox.run(&format!("{closed}; memprof profile -- split 0.3 2>&4; cp memprof-report/*.memprof ."));
    assert_time(sandbox.folded("").total(), output.fact("cpu"), 0.1);
    for reader in ["top", "info", "info --json", "export --format folded", "export --format pprof", "flamegraph"] {
        let output = sandbox.try_run(&format!("{closed}; memprof {reader} recording.memprof >&4"));
        assert!(matches!(output.code, 0 | 141) && output.stderr.is_empty(), "{reader}: {output:?}");
    }
    sandbox.run("echo first > log; memprof flamegraph recording.memprof -o /dev/stdout >> log; grep -q '^first' log; grep -q '<svg' log");
    sandbox.refuses("memprof top recording.memprof > /dev/full", &["No space left"]);
}

#[test]
fn ten_thousand_forks_or_threads_have_their_whole_time() {
    let sandbox = Sandbox::default();
    for (mode, processes) in [("forks", 10_001), ("threads", 1)] {
        let output = sandbox.run(&format!("memprof record -F 999 -- lifecycle {mode} 10000"));
        let folded = sandbox.folded("");
        assert_time(folded.total(), output.fact("cpu"), 0.1);
        assert_time(folded.value("slice"), output.fact("slices"), 0.25);
        assert!(folded.value("[incomplete]") + folded.value("[lost]") < 0.03 * folded.total(), "{mode}");
        assert_eq!(sandbox.processes("lifecycle").len(), processes);
    }
}

#[test]
fn few_descriptors_give_the_whole_result_or_name_the_limit() {
    let (sandbox, mut outcomes) = (Sandbox::default(), Vec::new());
    for limit in (12..=140).step_by(8) {
        sandbox.write("recording.memprof", "earlier");
        let output = sandbox.try_run(&format!("ulimit -n {limit}; memprof record -- split 0.2"));
        if output.code == 0 {
            sandbox.folded("").assert_split(10.0);
        } else {
            assert!(output.code == 2 && output.stderr.contains("ulimit -n"), "{limit}: {output:?}");
            assert!(output.stdout.is_empty() && sandbox.read("recording.memprof") == "earlier", "{limit}");
        }
        outcomes.push(output.code);
    }
    assert_eq!((outcomes[0], outcomes.pop()), (2, Some(0)));
}

#[test]
fn two_at_once_each_have_the_whole_time_and_one_file_stays_whole() {
    let sandbox = Sandbox::default();
    let target = sandbox.start_ready("exec split 1 wait");
    let record =
        |file: &str| sandbox.start_sampling(&format!("exec memprof record -F 499 -o {file} -p {}", target.pid()));
    let recorders = ["recording.memprof", "recording.memprof", "other.memprof"].map(record);
    target.go().succeeded();
    recorders.into_iter().for_each(|recorder| drop(recorder.wait().succeeded()));
    for _ in 0..2 {
        sandbox.folded("").assert_split(4.0);
        assert!((0.95..1.05).contains(&(sandbox.folded("").total() / SECOND)));
        sandbox.run("cp other.memprof recording.memprof");
    }
}

#[test]
fn nothing_that_another_user_planted_redirects_a_read_or_a_write() {
    let sandbox = Sandbox::default();
    sandbox.run(
        "mkdir -m 700 private; echo precious > private/summary.txt; memprof record -e cpu -o private/r -- split 0.1
         as-nobody '' /bin/sh -c 'ln -s private link; ln -s private/r file; mkfifo pipe; mkdir theirs; ln -s ../private/summary.txt theirs/summary.txt'",
    );
    for (command, words) in [
        ("record -o link/new -- true", "another user's symbolic link"),
        ("record -o pipe -- true", "another user's pipe"),
        ("report private/r -o link", "another user's symbolic link"),
        ("report private/r -o link/below", "another user's symbolic link"),
        ("flamegraph private/r -o link/summary.txt", "another user's symbolic link"),
        ("gate --json file --against true -- true", "another user's symbolic link"),
        ("export file --format folded", "another user's symbolic link"),
        ("top link/r", "another user's symbolic link"),
        ("top pipe", "another user's pipe"),
        ("agent --dir link -- true", "another user's symbolic link"),
        ("agent --dir theirs -- true", "another user can change"),
    ] {
        sandbox.refuses(&format!("timeout 20 memprof {command}"), &[words]);
    }
    sandbox.run("memprof report private/r -o theirs; test ! -L theirs/summary.txt");
    assert_eq!(sandbox.run("ls private; cat private/summary.txt").stdout, "r\nsummary.txt\nprecious\n");
    // One's own links are followed.
    sandbox.run("ln -s private own; memprof flamegraph own/r -o own/graph.svg; test -s private/graph.svg");
}

#[test]
fn the_preloaded_library_is_not_another_users_to_change() {
    let sandbox = Sandbox::default();
    let tries = "for file in $LD_PRELOAD $(dirname $LD_PRELOAD)/new; do LD_PRELOAD= as-nobody '' /bin/sh -c \"echo >> $file\" && exit 1; done; test -s $LD_PRELOAD";
    sandbox.write("tries", tries);
    sandbox.run("umask 0; memprof record --heap -- sh tries");
    assert_eq!(sandbox.try_run("cp $MEMPROF lib; chmod 666 lib; LD_PRELOAD=./lib sh tries").code, 1);
}
