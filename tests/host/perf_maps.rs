use memprof_tests::Sandbox;

use crate::runtimes::{assert_chains, hottest_line, leaving_nothing};

#[test]
fn a_launched_node_shows_its_chains_and_leaves_no_file() {
    let sandbox = Sandbox::outside_tmp();
    // A map has no inlined functions.
    leaving_nothing(
        &sandbox,
        "mkdir empty; cd empty; memprof record -o ../recording.memprof -- node --no-turbo-inlining $SOURCES/calls.js; cd ..; rmdir empty",
    );
    let cpu = sandbox.folded("");
    let chain = |name: &str| format!("{name}Outer_[j];{name}Middle_[j];{name}Inner_[j];...;spin_[j]");
    assert_chains(&cpu, &chain("heavy"), &chain("light"));
    cpu.assert_all("spin_[j]", "node;_start;...;node::Start(int, char**);...;spin_[j]");
    assert!(hottest_line(&sandbox, "spin", "calls.js").contains("function spin"));
}

#[test]
fn a_running_node_without_its_flags_is_told_them() {
    let sandbox = Sandbox::default();
    let workload = sandbox.start_ready("exec node -e 'fs.writeSync(1, \"ready 1\\n\"); for (;;) Math.random()'");
    assert!(sandbox.run(&format!("memprof record -d 0.5s -p {}", workload.pid())).stderr.contains("--perf-basic-prof"));
}

#[test]
fn a_reused_address_has_the_name_of_its_moment_through_a_container() {
    let sandbox = Sandbox::outside_tmp();
    sandbox.run("cp $W/own-jit .");
    let cpu = sandbox.record("-- unshare -mpf sh -c 'mount -t tmpfs none /tmp; exec ./own-jit'");
    // A map has no times, so the change is placed only to within one reading of it.
    cpu.assert_share("tenant 1_[j]", 0.5, 0.07);
    cpu.assert_share("tenant 2_[j]", 0.5, 0.07);
}

#[test]
fn a_map_that_is_another_users_or_a_link_is_not_read() {
    for plant in [
        "touch /tmp/perf-1.map; chown 65534 /tmp/perf-1.map",
        "touch /tmp/elsewhere; ln -s /tmp/elsewhere /tmp/perf-1.map",
    ] {
        let sandbox = Sandbox::outside_tmp();
        sandbox.run("cp $W/own-jit .");
        let cpu = sandbox
            .record(&format!("-- unshare -mpf sh -c 'mount -t tmpfs -o mode=755 none /tmp; {plant}; exec ./own-jit'"));
        cpu.assert_share("[anonymous code]_[j]", 1.0, 0.07);
    }
}
