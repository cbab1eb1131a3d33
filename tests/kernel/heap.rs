use memprof_tests::Sandbox;

#[test]
fn totals_are_exact_for_every_kind_of_call_across_threads_and_forks() {
    Sandbox::default().assert_exact_heap("", "heap-calls", 2, [10_000.0, 10.0], 100.0);
}

#[test]
fn a_program_with_its_own_memory_is_told_why_its_heap_view_is_empty() {
    let sandbox = Sandbox::default();
    for program in ["holding child", "split-static 0.1"] {
        assert!(
            sandbox
                .run(&format!("memprof record --heap -- {program}"))
                .stderr
                .contains("the heap view is all but empty")
        );
    }
    assert!(!sandbox.run("memprof record --heap -- heap-calls 200").stderr.contains("all but empty"));
}

#[test]
fn the_programs_own_preloads_and_plugins_load_as_before() {
    let sandbox = Sandbox::default();
    let maps = sandbox
        .run("memprof record --heap -- sh -c 'LD_PRELOAD=$LD_PRELOAD:$W/libother.so exec libraries maps libfirst.so'")
        .stdout;
    assert!(
        maps.contains("libmemprof-heap.so") && maps.contains("libother.so") && maps.contains("libfirst.so"),
        "{maps}"
    );
    let own = sandbox.run("LD_PRELOAD=$W/libother.so memprof record --heap -- sh -c 'echo $LD_PRELOAD'").stdout;
    let (library, rest) = own.split_once(':').unwrap();
    assert!(rest.trim_end().ends_with("/libother.so") && !std::path::Path::new(library).exists(), "{own}");
}
