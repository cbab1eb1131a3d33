use std::net::TcpListener;
use std::time::{Duration, Instant};

use memprof_tests::{Folded, Sandbox};

const BUILD_ID: &str = "ab0123456789abcdef0123456789abcdef012345";

/// Builds `app`, stripped, with its debug information in `app.debug`.
fn stripped(linker_flags: &str) -> Sandbox {
    let sandbox = Sandbox::default();
    sandbox.run(&format!(
        "gcc $CFLAGS {linker_flags} $SOURCES/split.c -o app; objcopy --only-keep-debug app app.debug; strip app"
    ));
    sandbox
}

fn with_build_id() -> Sandbox {
    stripped(&format!("-Wl,--build-id=0x{BUILD_ID}"))
}

#[track_caller]
fn assert_named(cpu: &Folded) {
    cpu.assert_all("half", "main;run;half;burn_[i]");
}

#[test]
fn a_debug_link_is_followed_unless_it_leads_to_another_build() {
    for flags in ["", "-Wl,--build-id=none"] {
        let sandbox = stripped(flags);
        sandbox.run("objcopy --add-gnu-debuglink=app.debug app; mkdir .debug; mv app.debug .debug");
        assert_named(&sandbox.record("-e cpu -- ./app 0.3"));
        sandbox.run("objcopy --only-keep-debug $W/split-fp .debug/app.debug");
        sandbox.record("-e cpu -- ./app 0.3").assert_none("half");
    }
}

#[test]
fn a_build_id_folder_is_searched_in_the_targets_root_and_on_the_host() {
    let sandbox = with_build_id();
    sandbox.run(&format!(
        "mkdir -p /usr/lib/debug debug/.build-id/ab; mv app.debug debug/.build-id/ab/{}.debug",
        &BUILD_ID[2..]
    ));
    sandbox.record("-e cpu -- ./app 0.3").assert_none("half");
    assert_named(&sandbox.record("-e cpu -- unshare -m sh -c 'mount --bind debug /usr/lib/debug; exec ./app 0.3'"));
    sandbox.run(
        "unshare -m sh -ec 'mount --bind debug /usr/lib/debug
                            memprof record -e cpu -- unshare -m sh -c \"umount /usr/lib/debug; exec ./app 0.3\"'",
    );
    assert_named(&sandbox.folded(""));
}

#[test]
fn mini_debug_info_gives_names() {
    let sandbox = with_build_id();
    sandbox.run(
        "objcopy --strip-debug app.debug mini; rm app.debug; xz mini; objcopy --add-section .gnu_debugdata=mini.xz app",
    );
    sandbox.record("-e cpu -- ./app 0.5").assert_split(4.0);
}

#[test]
fn symbols_that_turn_up_later_name_a_recording() {
    let sandbox = with_build_id();
    sandbox.record("-e cpu -- ./app 0.3").assert_none("half");
    sandbox.run("mkdir -p later/deep; mv app app.debug later/deep");
    assert_named(&sandbox.folded("--symbols later"));
    sandbox.refuses("memprof info recording.memprof --symbols missing", &["--symbols missing"]);
}

#[test]
fn damaged_debug_information_costs_only_lines() {
    let sandbox = Sandbox::default();
    sandbox.run("head -c 4000 /dev/urandom > noise; objcopy --update-section .debug_info=noise $W/split app");
    let cpu = sandbox.record("-e cpu -- ./app 0.5");
    cpu.assert_split(4.0);
    cpu.assert_none("burn_[i]");
}

#[test]
fn debuginfod_is_asked_only_when_it_is_set_and_then_cached() {
    let sandbox = with_build_id();
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    // In a network namespace of their own, since the server cannot be told to listen on loopback only.
    sandbox.write(
        "serve",
        format!(
            "busybox ip link set lo up
             debuginfod -p {port} -d :memory: -F served > log 2>&1 &
             trap \"kill $!\" EXIT
             for i in $(seq 100); do busybox wget -qO /dev/null http://127.0.0.1:{port}/buildid/{BUILD_ID}/debuginfo && break; sleep 0.1; done
             memprof record -e cpu -o unset -- ./app 0.3
             DEBUGINFOD_URLS=http://127.0.0.1:{port} memprof record -e cpu -- ./app 0.3"
        ),
    );
    sandbox.run("mkdir served; mv app.debug served; unshare -n sh -e serve");
    assert_named(&sandbox.folded(""));
    assert!(!sandbox.run("memprof export unset --format folded").stdout.contains("half"));
    // The server is gone by now.
    sandbox.run(&format!("DEBUGINFOD_URLS=http://127.0.0.1:{port} memprof record -e cpu -- ./app 0.3"));
    assert_named(&sandbox.folded(""));
}

#[test]
fn a_debuginfod_server_that_never_answers_costs_only_the_time_limit() {
    let (sandbox, silent) = (with_build_id(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (address, started) = (silent.local_addr().unwrap(), Instant::now());
    let output = sandbox
        .run(&format!("DEBUGINFOD_MAXTIME=1 DEBUGINFOD_URLS=http://{address} memprof record -e cpu -- ./app 0.3"));
    assert!(
        output.stderr.contains("gave up on the debuginfod server") && started.elapsed() < Duration::from_secs(10),
        "{output:?}"
    );
    sandbox.folded("").assert_whole(0.99);
}
