use std::os::unix::fs::MetadataExt;

use memprof_tests::Sandbox;

/// BPF and PERFMON, and SYS_ADMIN where Debian's kernel asks for it.
fn least() -> &'static str {
    let paranoid: i32 =
        std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap().trim().parse().unwrap();
    if paranoid > 2 { "39,38,21" } else { "39,38" }
}

#[test]
fn under_sudo_the_command_and_the_output_belong_to_the_invoking_user() {
    let sandbox = Sandbox::default();
    let output = sandbox.run(
        "SUDO_UID=65534 SUDO_GID=65533 memprof profile -o new/report -- sh -c 'echo uid $(id -u); echo gid $(id -g)'",
    );
    assert_eq!((output.fact("uid"), output.fact("gid")), (65534.0, 65533.0));
    for name in ["new", "new/report", "new/report/recording.memprof", "new/report/summary.txt"] {
        let metadata = sandbox.path(name).metadata().unwrap();
        assert_eq!((metadata.uid(), metadata.gid()), (65534, 65533), "{name}");
    }
    assert_eq!(sandbox.run("memprof record -- sh -c 'echo uid $(id -u)'").fact("uid"), 0.0);
}

#[test]
fn capabilities_serve_in_place_of_root_and_the_command_gets_none() {
    let sandbox = Sandbox::default();
    // SYS_PTRACE, CHECKPOINT_RESTORE, DAC_READ_SEARCH and SYSLOG too.
    let all = format!("{},19,40,2,34", least());
    let output = sandbox.run(&format!(
        "cp $MEMPROF $W/split .; as-nobody {all} ./memprof record -- /bin/sh -c './split 0.5; grep CapEff /proc/self/status'"
    ));
    assert!(
        output.stdout.contains("CapEff:\t0000000000000000") && !output.stderr.contains("without CAP_"),
        "{output:?}"
    );
    sandbox.folded("").assert_split(4.0);

    let doctor = sandbox.run(&format!("as-nobody {} ./memprof doctor", least())).stdout;
    assert!(doctor.contains("without CAP_SYS_PTRACE, other users'") && doctor.contains("setcap"), "{doctor}");
}

#[test]
fn without_privileges_the_remedy_is_named_before_the_command_starts() {
    let sandbox = Sandbox::default();
    sandbox.run("cp $MEMPROF .");
    sandbox.refuses("as-nobody '' ./memprof profile -- touch started", &["CAP_BPF", "sudo"]);
    assert!(!sandbox.path("started").exists() && !sandbox.path("memprof-report").exists());
    let doctor = sandbox.try_run("as-nobody '' ./memprof doctor --json");
    assert!(doctor.code == 2 && doctor.stdout.contains(r#""can_record": false"#), "{doctor:?}");
    assert_eq!(sandbox.json("memprof doctor --json")["can_record"], true);
}

#[test]
fn another_users_link_does_not_redirect_the_output() {
    let sandbox = Sandbox::default();
    sandbox.run("echo precious > victim; as-nobody '' /bin/ln -s victim planted");
    sandbox.refuses("memprof record -o planted -- true", &["another user's symbolic link"]);
    assert_eq!(sandbox.read("victim"), "precious\n");
}
