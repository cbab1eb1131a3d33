use memprof_tests::assert_time;

use crate::sandbox;

const CONTAINER: &str = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

#[test]
fn a_cgroup_is_followed_with_those_below_it_and_whoever_joins() {
    let sandbox = sandbox();
    let _outside = sandbox.start("cp $W/split outside; exec ./outside 600");
    let early = sandbox
        .start_ready("mkdir -p /sys/fs/cgroup/app; echo 0 > /sys/fs/cgroup/app/cgroup.procs; exec split 0.5 wait");
    let memprof = sandbox.start_sampling("exec memprof record -F 499 -G /app");
    early.go().succeeded();
    // This cgroup is gone again by the time that its last samples are read.
    let below = format!("/sys/fs/cgroup/app/docker-{CONTAINER}.scope");
    sandbox.run(&format!("mkdir {below}; sh -c 'echo 0 > {below}/cgroup.procs; exec split-fixed 0.5'; rmdir {below}"));
    memprof.signal("INT");
    memprof.wait().succeeded();

    let cpu = sandbox.folded("");
    assert_time(cpu.value("split;_start;...;main;run"), 0.5, 0.1);
    assert_time(cpu.value("split-fixed;_start;...;main;run"), 0.5, 0.1);
    cpu.assert_none("outside");
    let (first, second) =
        (&sandbox.processes("split")[0]["threads"][0], &sandbox.processes("split-fixed")[0]["threads"][0]);
    assert_eq!((first["cgroup"].as_str(), first["container"].as_str()), (Some("/app"), Some("")));
    assert_eq!(second["cgroup"].as_str(), below.strip_prefix("/sys/fs/cgroup"));
    assert_eq!(second["container"], CONTAINER);
}

#[test]
fn time_held_back_by_a_cpu_limit_shows_as_throttled() {
    let sandbox = sandbox();
    let workload = sandbox.start_ready(
        "cd /sys/fs/cgroup; echo +cpu > cgroup.subtree_control; mkdir -p limited; echo '25000 100000' > limited/cpu.max
         echo 0 > limited/cgroup.procs; exec taskset 1 split 0.5 wait",
    );
    sandbox.attach(workload, "");
    assert_time(sandbox.info()["run"]["scheduling"]["throttled_ns"].as_f64().unwrap(), 1.5, 0.27);
    sandbox.run("memprof record -- split 0.2");
    assert_eq!(sandbox.info()["run"]["scheduling"]["throttled_ns"], 0);
}
