use memprof_tests::assert_time;

use crate::sandbox;

/// A script that changes a sysctl for the length of `command`.
fn with_sysctl(name: &str, value: &str, command: &str) -> String {
    format!("old=$(sysctl -n {name}); trap \"sysctl -qw {name}=$old\" EXIT; sysctl -qw {name}={value}; {command}")
}

#[test]
fn a_cpu_that_is_plugged_in_later_is_sampled() {
    let sandbox = sandbox();
    sandbox.write(
        "plug",
        "cpu=/sys/devices/system/cpu/cpu1/online
         echo 1 > $cpu; sleep 0.5; taskset 2 split 0.5
         echo 0 > $cpu; echo 1 > $cpu; sleep 2.5; taskset 2 split-fixed 0.5",
    );
    sandbox.run("echo 0 > /sys/devices/system/cpu/cpu1/online; memprof record -- sh -e plug");
    let cpu = sandbox.folded("");
    assert_eq!(sandbox.info()["run"]["cpus"], 1);
    assert_time(cpu.value("split;_start;...;main;run"), 0.5, 0.1);
    assert_time(cpu.value("split-fixed;_start;...;main;run"), 0.5, 0.1);
}

#[test]
fn hidden_kernel_symbols_cost_one_warning_and_no_user_frames() {
    let sandbox = sandbox();
    let output = sandbox.run(&with_sysctl("kernel.kptr_restrict", "2", "memprof record -- pages faults"));
    assert_eq!(output.stderr.matches("kernel symbols are hidden").count(), 1, "{output:?}");
    let cpu = sandbox.folded("");
    assert!(cpu.share("pages;_start;...;faulting;...;[kernel]_[k]") > 0.1, "{cpu:?}");
    assert!(
        cpu.0.iter().flat_map(|(frames, _)| frames).all(|frame| !frame.ends_with("_[k]") || frame == "[kernel]_[k]")
    );
}

#[test]
fn a_module_that_is_loaded_during_the_recording_has_names() {
    let sandbox = sandbox();
    sandbox.write(
        "load",
        "insmod $OVERLAY_MODULE; mkdir lower upper work merged
         mount -t overlay none -o lowerdir=lower,upperdir=upper,workdir=work merged
         dd if=/dev/zero of=merged/file bs=4096 count=8192; umount merged",
    );
    sandbox.run("! grep -q overlay /proc/modules || rmmod overlay; memprof record -- sh -e load");
    assert!(sandbox.folded("-e page-alloc").with("dd").share("vfs_write_[k];ovl_write_iter_[k]") > 0.8);
}

#[test]
fn a_lowered_maximum_rate_clamps_the_frequency() {
    let sandbox = sandbox();
    let output =
        sandbox.run(&with_sysctl("kernel.perf_event_max_sample_rate", "1250", "memprof record -F 4000 -- split 1"));
    assert!(output.stderr.contains("sampling at 750 Hz, not 4000"), "{output:?}");
    assert_time(sandbox.folded("").total(), output.fact("cpu"), 0.05);
}

#[test]
fn a_low_limit_on_locked_memory_means_smaller_buffers_or_a_named_limit() {
    let sandbox = sandbox();
    let record = "cp $MEMPROF $W/split .; ulimit -l 0; as-nobody 39,38,21 ./memprof record -- ./split 0.5";
    sandbox.run(&with_sysctl("kernel.perf_event_mlock_kb", "20", record));
    sandbox.folded("").assert_split(4.0);
    sandbox.refuses(&with_sysctl("kernel.perf_event_mlock_kb", "0", record), &["locked memory", "ulimit -l"]);
}

#[test]
fn the_whole_machine_includes_kernel_threads_and_every_page() {
    let sandbox = sandbox();
    let allocated = || {
        sandbox.run("awk '/^pgalloc/ { pages += $2 } END { print \"pages\", pages }' /proc/vmstat").fact("pages")
            * 4096.0
    };
    let memprof = sandbox.start_sampling("exec memprof record -F 499 -a");
    let before = allocated();
    sandbox.run("pages small");
    let counted = allocated() - before;
    // A kernel thread cleans up after each network namespace.
    sandbox.run("for i in $(seq 30); do unshare -n true; done");
    memprof.signal("INT");
    memprof.wait().succeeded();
    // The kernel's count is of everybody, memprof and the shells included.
    let share = sandbox.processes("pages")[0]["totals"]["page-alloc"].as_f64().unwrap() / counted;
    assert!((0.94..=1.0).contains(&share), "{share}");
    let workers = sandbox.folded("").with("kworker*");
    workers.assert_all("worker_thread_[k]", "kthread_[k];worker_thread_[k]");
    workers.assert_whole(1.0);
}
