use memprof_tests::Sandbox;

#[test]
fn what_cannot_work_is_refused_before_the_command_starts() {
    let sandbox = Sandbox::default();
    sandbox.run("echo earlier > recording.memprof; touch plain");
    for (arguments, words) in [
        ("record -e cpu,cycels -- touch started", &["unknown event `cycels`", "Did you mean `cycles`"][..]),
        ("record -e node-prefetch-misses -- touch started", &["cannot sample node-prefetch-misses", "Leave it out"]),
        ("record -o missing/file -- touch started", &["cannot write missing/file", "-o"]),
        ("record -o . -- touch started", &["not a file", "-o"]),
        ("profile -o plain/report -- touch started", &["cannot write plain/report", "-o"]),
        ("profile -- no-such-program", &["cannot run no-such-program", "full path"]),
        ("record -- ./plain", &["cannot run ./plain", "may run"]),
        ("record -p 4194304", &["no process 4194304", "pgrep"]),
        ("record -G no-such-group", &["no-such-group is not a cgroup", "/proc/PID/cgroup"]),
        ("record", &["nothing to profile", "-p PID"]),
    ] {
        sandbox.refuses(&format!("memprof {arguments}"), words);
    }
    assert_eq!(sandbox.run("ls -A; cat recording.memprof").stdout, "plain\nrecording.memprof\nearlier\n");
}

#[test]
fn a_file_that_is_not_a_whole_recording_is_refused_by_every_reader() {
    let sandbox = Sandbox::default();
    sandbox.run("memprof record -e cpu -- split 0.1");
    let good = std::fs::read(sandbox.path("recording.memprof")).unwrap();
    let changed = |at: usize| [&good[..at], &[good[at] ^ 0x40], &good[at + 1..]].concat();
    for (bytes, words) in [
        (b"\x7fELF\0\0\0 and so on, for a while".to_vec(), ["not a recording", "memprof record"]),
        (good[..10].to_vec(), ["cut short", "again"]),
        (good[..good.len() - 1].to_vec(), ["cut short", "again"]),
        (changed(good.len() / 2), ["checksum", "again"]),
        (changed(8), ["newer memprof", "Upgrade"]),
    ] {
        sandbox.write("bad", bytes);
        for reader in ["info", "report", "flamegraph", "export --format folded"] {
            sandbox.refuses(&format!("memprof {reader} bad"), &words);
        }
    }
    sandbox.refuses("memprof info missing", &["cannot open missing"]);
    sandbox.refuses("memprof flamegraph recording.memprof -e off-cpu", &["no event `off-cpu`", "It has cpu"]);
}
