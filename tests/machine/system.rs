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
