use memprof_tests::assert_near;

#[test]
fn one_busy_cpu_of_two_is_half_user_time() {
    let sandbox = crate::sandbox();
    let user = |command: &str| {
        sandbox.run(&format!("memprof record -e cpu -F 19 -d 4s -- {command}"));
        let trace = sandbox.json("memprof export recording.memprof --format chrome --since 1s");
        let shares: Vec<_> = trace["traceEvents"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|event| event["args"]["user"].as_f64())
            .collect();
        shares.iter().sum::<f64>() / shares.len() as f64
    };
    assert_near(user("sh -c 'while :; do :; done'"), 0.5, 0.05);
    assert_near(user("sleep 9"), 0.0, 0.05);
}

#[test]
fn a_full_disk_is_a_clear_error_that_destroys_no_earlier_output() {
    let sandbox = crate::sandbox();
    sandbox.run(
        "mkdir small; mount -t tmpfs -o size=2m none small; cd small; memprof profile -e cpu -o report -- split 0.2",
    );
    let contents = || sandbox.run("cd small/report; ls -A; cat *.memprof *.svg *.html | md5sum").stdout;
    let before = contents();
    let filling = "sh -c 'cat /dev/zero > small/filler 2> /dev/null; true'";
    for command in [
        format!("record -e cpu -o small/report/recording.memprof -- {filling}"),
        "profile -e cpu -o small/report -- true".to_owned(),
        "flamegraph small/report -o small/report/cpu.svg".to_owned(),
    ] {
        let output = sandbox.try_run(&format!("memprof {command}"));
        assert!(output.code == 2 && output.stderr.contains("Make room"), "{output:?}");
        assert_eq!(contents(), before, "{command}");
    }
    sandbox.run("umount small");
}
