use memprof_tests::{Folded, Sandbox};

fn record(mode: &str) -> Folded {
    Sandbox::default().record(&format!("-e cpu -- stacks {mode}"))
}

#[test]
fn recursion_is_whole_up_to_the_limit_and_incomplete_past_it() {
    let deep = record("recursion 1000");
    deep.assert_all("work", &format!("stacks;_start;...;main;{}work", "recurse;".repeat(1000)));
    let sandbox = Sandbox::default();
    let too_deep = sandbox.record("-e cpu -F 99 -- stacks recursion 20000");
    too_deep.assert_all("work", "stacks;[incomplete];recurse");
    assert!(sandbox.losses("stack-too-deep") > 20);
}

#[test]
fn untouched_pages_of_a_large_array_are_skipped() {
    for bytes in [65_536, 1_000_000] {
        record(&format!("array {bytes}")).assert_all("work", "stacks;_start;...;main;under_array;work");
    }
    record("array 4000000").assert_all("work", "stacks;[incomplete];under_array;work");
}

#[test]
fn past_the_copied_bytes_frame_pointers_carry_on() {
    let cpu = Sandbox::default().record("-e cpu -- stacks-fp array 4000000");
    cpu.assert_all("work", "main;under_array;work");
}

#[test]
fn a_signal_handler_has_the_interrupted_code_below_it() {
    record("signal").assert_all("work", "stacks;_start;...;main;interrupted;...;handler;work");
}

#[test]
fn the_lazy_binding_resolver_has_its_caller_below_it() {
    let cpu = Sandbox::default().record("-e cpu -- env LD_BIND_NOT=1 stacks library 500").with("stacks");
    let is_resolving = |frames: &[String]| frames.iter().skip_while(|frame| *frame != "calls_library").count() > 1;
    let resolving: f64 = cpu.0.iter().filter(|(frames, _)| is_resolving(frames)).map(|(_, value)| value).sum();
    assert!(resolving > 0.8 * cpu.total(), "{cpu:?}");
    cpu.assert_whole(0.98);
}

#[test]
fn leaves_prologues_and_epilogues_keep_their_callers() {
    let cpu = record("brief");
    cpu.assert_all("empty_leaf", "main;calls_brief;brief;empty_leaf");
    cpu.assert_all("brief", "stacks;_start;...;main;calls_brief;brief");
    let on_frame_pointers = Sandbox::default().record("-e cpu --unwind fp -- stacks-fp brief");
    on_frame_pointers.assert_all("empty_leaf", "main;calls_brief;brief;empty_leaf");
}

#[test]
fn plt_stubs_are_named() {
    let cpu = Sandbox::default().record("-e cpu -F 999 -- stacks library 50000");
    cpu.assert_all("abs@plt", "stacks;_start;...;calls_library;abs@plt");
}

#[test]
fn the_vdso_has_names_and_callers() {
    let cpu = record("clock");
    let name = if cfg!(target_arch = "aarch64") { "__kernel_clock_gettime" } else { "clock_gettime" };
    assert!(cpu.share(&format!("stacks;_start;...;reads_clock;clock_gettime;{name}")) > 0.2, "{cpu:?}");
    cpu.assert_whole(0.98);
}

#[test]
fn threads_and_coroutines_are_whole_from_their_own_starts() {
    let sandbox = Sandbox::default();
    let cpu = sandbox.record("-e cpu -- stacks threads");
    cpu.with("thread;work").assert_whole(1.0);
    cpu.assert_none("left/*");
    let by_thread = sandbox.folded("--threads").with("thread;work");
    by_thread.assert_share("stacks;left/*", 0.5, 0.05);
    by_thread.assert_share("stacks;right/*", 0.5, 0.05);

    let coroutine = record("coroutine").with("coroutine;work");
    coroutine.assert_whole(1.0);
    coroutine.assert_none("main");
}

#[test]
fn bad_unwind_data_costs_only_the_stacks_that_pass_through_it() {
    let sandbox = Sandbox::default();
    let cpu = sandbox.record("-e cpu -- stacks bad-unwind-data").with("work");
    for chain in
        ["[incomplete];looping_unwind_data;work", "[incomplete];lying_unwind_data;work", "stacks;_start;...;main;work"]
    {
        cpu.assert_share(chain, 1.0 / 3.0, 0.03);
    }
    assert!(sandbox.losses("bad-unwind-data") > 200);
}
