use memprof_tests::{assert_time, with_agent_functions};

use crate::sandbox;

#[test]
fn the_agent_survives_a_full_disk_steps_of_the_clock_and_a_cpu_that_goes_and_comes() {
    let sandbox = sandbox();
    let output = sandbox.run(&with_agent_functions(
        "mkdir d; mount -t tmpfs -o size=8m,mode=750 none d; agent --window 1s --max-cpu 100% -F 99; windows 1
         cat /dev/zero > d/filler || true; await 'grep -q window-dropped log'; rm d/filler
         more() { windows $(( $(grep -c '\"window\"' log) + 2 )); }
         more; first=$(ls d/*ms.memprof | head -1); then=$(date +%s)
         date -s @$((then + 999999999)); more; date -s @$((then - 100)); more; test -e $first; date -s @$((then + 60))
         cpu=/sys/devices/system/cpu/cpu1/online; echo 0 > $cpu; more; echo 1 > $cpu; more
         taskset 2 split 1; finish; cp -r d copy; umount d; rmdir d; mv copy d",
    ));
    assert!(sandbox.logged("window-dropped")[0]["reason"].as_str().unwrap().contains("--min-free"));
    assert_time(sandbox.windows("--comm split").total(), output.fact("cpu"), 0.05);
    assert!(sandbox.run("memprof info d").stdout.contains("a break from"));
}

#[test]
fn the_bundle_shows_reclaim_under_memory_pressure() {
    let sandbox = sandbox();
    sandbox.run(&with_agent_functions(
        "mkdir ballast; mount -t tmpfs -o size=4g none ballast; trap 'umount ballast' EXIT
         fallocate -l $(awk '/MemFree/ { print int($2 / 1024) - 330 }' /proc/meminfo)M ballast/file
         memprof agent --kernel-only --bundle 2> log & A=$!; await 'grep -q Recording log'
         pages lazy; kill -INT $A; wait $A; tar xJf memprof-bundle.tar.xz",
    ));
    sandbox.run("cp memprof-bundle/recording.memprof .; grep -q shrink_ memprof-bundle/reports/*/page-free.svg");
    let reclaim = sandbox.folded("-e page-free").with("kswapd0");
    reclaim.assert_all("kswapd_[k]", "kthread_[k];kswapd_[k];...;shrink_node_[k]");
    assert!(sandbox.folded("").value("kswapd_[k];...;shrink_node_[k]") > 0.0 && reclaim.total() > 3e7);
    let stolen = sandbox.run("awk '/pgsteal_kswapd/ { print $2 }' memprof-bundle/snapshots/*/vmstat").stdout;
    let stolen: Vec<u64> = stolen.lines().map(|pages| pages.parse().unwrap()).collect();
    assert!(stolen.is_sorted() && stolen[stolen.len() - 1] > stolen[0] + 10_000, "{stolen:?}");
    sandbox.run(
        "cd memprof-bundle/snapshots
         if [ -e /sys/kernel/debug/lru_gen_full ]; then grep -q memcg */lru_gen_full; else grep -q lru_gen_full */absent; fi",
    );
}
