use memprof_tests::{MIB, Sandbox, assert_close, assert_time};
use serde_json::{Value, json};

/// Windows as short as the tests' cost far more than the default allows.
const BRISK: &str = "--window 300ms --max-cpu 50%";

fn windows(sandbox: &Sandbox) -> Vec<String> {
    sandbox.run("ls d/*ms.memprof").stdout.lines().map(str::to_owned).collect()
}

fn run_of(sandbox: &Sandbox, file: &str) -> Value {
    sandbox.json(&format!("memprof info --json {file}"))["run"].clone()
}

#[test]
fn windows_meet_exactly_and_any_stretch_can_be_read_while_the_agent_writes() {
    let sandbox = Sandbox::default();
    let output = sandbox.isolated(&format!(
        "agent {BRISK} -F 199 -e +off-cpu; sleep 2.5 & split 1.5; sleep 0.4; now > middle; sleep 0.4; stacks recursion 5 1
         sleep 0.5; memprof top d --since 1s > recent; finish"
    ));
    let runs: Vec<_> = windows(&sandbox).iter().map(|file| run_of(&sandbox, file)).collect();
    let number = |run: &Value, name: &str| run[name].as_u64().unwrap();
    for (pair, start) in runs.windows(2).flat_map(|pair| [(pair, "start_unix_ns"), (pair, "start_monotonic_ns")]) {
        assert_eq!(number(&pair[0], start) + number(&pair[0], "duration_ns"), number(&pair[1], start));
    }
    assert!(runs.len() >= 10);
    assert_time(sandbox.windows("--comm split").total(), output.fact("cpu"), 0.05);
    sandbox.windows("").assert_split(4.0);
    // Each window has its own part of a long block.
    assert_time(sandbox.windows("-e off-cpu --comm sleep").total(), 3.8, 0.1);
    let (before, after) = (sandbox.windows("--until $(cat middle)"), sandbox.windows("--since $(cat middle)"));
    assert!(before.value("recurse") + after.value("half") == 0.0 && after.value("recurse") > 0.9e9, "{after:?}");
    assert!(sandbox.read("recent").contains("work") && !sandbox.read("recent").contains("half"));
    // A time of day is local, and lies in the past.
    sandbox.run("export TZ=Asia/Kolkata; memprof top d --since $(date -d -2min +%H:%M) --until $(date -d +2min +%H:%M) | grep half");
    sandbox.refuses("memprof top d --until 1h", &["no window", "They run from"]);
    // Nothing outside the stretch is opened.
    sandbox.write(&windows(&sandbox)[0], "junk");
    assert_eq!(sandbox.run("memprof top d --since $(cat middle)").stderr, "");
}

#[test]
fn programs_that_end_between_two_readings_keep_their_names_and_pin_no_mount() {
    let sandbox = Sandbox::default();
    // At the defaults, all of this fits between two of the agent's timed readings.
    sandbox.isolated(
        "mkdir inner outer; mount -t tmpfs none outer; cp $W/split outer/deleted; cp $W/split outer/stays; agent; sleep 0.1
         outer/deleted 0.6; rm outer/deleted; outer/stays 0.1
         for _ in $(seq 12); do unshare -mpf sh -c 'mount -t tmpfs none inner; cp $W/split inner/brief; exec inner/brief 0.06'; done
         /usr/bin/python3 -c 'import time\ndef spin():\n  while time.process_time() < 1.5: sum(range(9999))\nspin()'
         await 'umount outer 2> /dev/null'; finish",
    );
    let cpu = sandbox.windows("");
    for (program, function, share) in [("deleted", "run", 0.8), ("brief", "run", 0.7), ("python3", "spin_[j]", 0.7)] {
        assert!(cpu.with(program).share(function) > share, "{:?}", cpu.with(program));
    }
}

#[test]
fn over_many_windows_brief_processes_go_by_name_and_the_total_stays() {
    let sandbox = Sandbox::default();
    sandbox
        .isolated("agent --window 100ms --max-cpu 50% -F 499; lifecycle repeat 30 lifecycle brief; windows 3; finish");
    let processes = || sandbox.json("memprof info d --json")["processes"].as_array().unwrap().clone();
    let (apart, total) = (processes(), sandbox.windows("--comm lifecycle").total());
    sandbox.run(
        "last=$(ls d/*ms.memprof | tail -1); for n in $(seq 1000 1120); do cp $last d/000000${n}_${last#*_}; done",
    );
    assert!(processes().len() + 15 < apart.len() && sandbox.windows("--comm lifecycle").total() == total);
    let one = apart.iter().filter(|process| process["name"] == "lifecycle" && process["pid"] != 0).nth(5).unwrap();
    assert!(sandbox.windows(&format!("--pid {}", one["pid"])).total() > 0.0);
}

#[test]
fn a_leak_beside_churn_ranks_first_in_growth_and_a_restart_is_a_break() {
    let sandbox = Sandbox::default();
    sandbox.isolated(&format!(
        "agent {BRISK}; leaky 60 600 & sleep 1; now > from; sleep 3; now > to; sleep 0.5; finish; agent {BRISK}; windows 2; finish"
    ));
    let growth = sandbox.json("memprof top d -e page-live --json --base-until $(cat from) --until $(cat to)");
    assert_eq!(growth["functions"][0]["name"], "leak");
    let grown = |name: &str| {
        growth["functions"].as_array().unwrap().iter().find(|row| row["name"] == name).map(|row| row["total"].clone())
    };
    assert_close(grown("leak").unwrap()["change"].as_f64().unwrap() / MIB, 30.0, 0.35);
    assert!(
        grown("leak").unwrap()["significant"] == true
            && grown("churn").is_none_or(|churn| churn["significant"] == false),
        "{growth}"
    );
    let allocated = sandbox.windows("-e page-alloc");
    assert!(allocated.value("churn") > 20.0 * allocated.value("leak"));

    let live = sandbox.windows("-e page-live --comm leaky");
    // One coarse sample of the churn takes that much off what seems to be older.
    assert!(
        live.value("[before recording]") + live.value("churn") > 40.0 * MIB && live.value("leak") < 20.0 * MIB,
        "{live:?}"
    );
    assert_eq!(sandbox.json("memprof info d --json")["breaks"].as_array().unwrap().len(), 1);
    assert!(sandbox.run("memprof report d").stderr.contains("a break from"));
    sandbox.browse("agent");
}

#[test]
fn memory_that_comes_and_goes_does_not_outrank_a_leak_and_old_windows_are_not_read_for_it() {
    let sandbox = Sandbox::default();
    sandbox.isolated(&format!(
        "agent {BRISK}; leaky 60 300 & windows 6; now > from
         for time in first second; do sleep 0.4; now > before-$time; sleep 0.4; (sleep 0.6; now > $time; sleep 0.5) | holding waits; done; finish"
    ));
    let times = |from: &str| format!("d -e page-live --base-until $(cat {from}) --until $(cat second)");
    let growth = sandbox.json(&format!("memprof top {} --json", times("from")));
    let rows = growth["functions"].as_array().unwrap();
    let passing = &rows.iter().find(|row| row["name"] == "takes_pages").unwrap()["self"];
    assert!(rows[0]["name"] == "leak" && rows[0]["self"]["significant"] == true, "{growth}");
    assert!(
        passing["change"].as_f64() > rows[0]["self"]["change"].as_f64() && passing["significant"] == false,
        "{growth}"
    );
    sandbox.run(&format!("memprof flamegraph {} -o change.svg", times("from")));
    let graph = sandbox.svg("change.svg");
    assert!(
        graph.frames.iter().any(|frame| frame.name.ends_with("] leak") && frame.is_red())
            && graph.frame("takes_pages").is_grey()
    );
    // Where it has only come, it is the largest growth.
    assert_eq!(
        sandbox.json(&format!("memprof top {} --json", times("before-second")))["functions"][0]["name"],
        "takes_pages"
    );

    sandbox.run(&format!("truncate -s -7 {}", windows(&sandbox)[0]));
    assert_eq!(sandbox.run(&format!("memprof top {}; memprof top d -e page-live", times("from"))).stderr, "");
    assert!(sandbox.run("memprof top d").stderr.contains("skipped a window"));
    // A hole between the two times is not memory that went and came again.
    sandbox.run(&format!("truncate -s -7 {}", windows(&sandbox).iter().rev().nth(3).unwrap()));
    let leak = &sandbox.json(&format!("memprof top {} --json --comm leaky", times("from")))["functions"][0];
    assert!(leak["name"] == "leak" && leak["self"]["significant"] == true, "{leak}");
}

#[test]
fn after_fifty_kills_every_window_opens_and_nothing_stays_in_the_kernel() {
    let sandbox = Sandbox::default();
    sandbox.isolated(
        "split 100 &
         for delay in $(awk 'BEGIN { srand(8); for (i = 0; i < 50; i++) print rand() / 4 }'); do
             agent --window 100ms; cat /proc/$A/fdinfo/* 2> /dev/null | grep -E '^(prog|map)_id' >> ids; sleep $delay; kill -9 $A; wait $A || true
             grep -o '[0-9]*_[0-9TZ.]*_[0-9]*ms.memprof' log >> closed || true
         done
         agent; finish",
    );
    sandbox.run("cd d; test $(wc -l < ../closed) -ge 10; ls $(cat ../closed); for file in *ms.memprof; do memprof info $file; done; ! ls -A | grep '^[.]'");
    sandbox.isolated(
        "test $(wc -l < ids) -gt 500; await '! loaded'
         agent; cat /proc/$A/fdinfo/* 2> /dev/null | grep ^prog_id > ids; loaded; finish",
    );
    let (whole, damaged) = (sandbox.windows("").total(), &windows(&sandbox)[3]);
    sandbox.run(&format!("truncate -s -7 {damaged}"));
    assert!(sandbox.run("memprof info d").stderr.contains(damaged) && sandbox.windows("").total() > 0.8 * whole);
}

#[test]
fn retention_deletes_the_oldest_of_its_own_files_only_and_one_agent_has_a_directory() {
    let sandbox = Sandbox::default();
    sandbox.isolated(
        "mkdir d; echo mine > d/notes.memprof; head -c 1M /dev/zero > d/0000000000_large.memprof
         agent --window 100ms --retain 1s; if memprof agent --dir d 2> second; then exit 1; fi; windows 20; finish",
    );
    assert!(sandbox.read("second").contains("another agent"));
    assert!(
        (8..=13).contains(&windows(&sandbox).len()) && !windows(&sandbox)[0].contains("0000000000_"),
        "{:?}",
        windows(&sandbox)
    );
    sandbox.isolated("split 100 & agent --window 100ms --max-disk 256K; windows 70; finish");
    let kept = sandbox.run("cat d/notes.memprof; test -s d/0000000000_large.memprof; echo kib $(du -ck d/*ms.memprof d/*system.memprof | tail -1 | cut -f1)");
    assert!(
        (200.0..=256.0).contains(&kept.fact("kib")) && sandbox.run("ls d/*system*").stdout.lines().count() == 1,
        "{kept:?}"
    );
}

#[test]
fn over_a_budget_the_rate_halves_totals_stay_true_and_it_recovers() {
    let sandbox = Sandbox::default();
    let output = sandbox.isolated("agent --window 1s -e cpu -F 6000 --max-cpu 1.2%; stacks recursion 500 6; await 'grep -q \"room again\" log'; finish");
    let changes = sandbox.logged("rate-changed");
    assert!(
        changes[0]["hz"] == 3000.0 && changes[0]["reason"].as_str().unwrap().contains("--max-cpu"),
        "{changes:?} {output:?}"
    );
    assert_time(sandbox.windows("").value("work"), 6.0, 0.1);
    let rates = sandbox.json("memprof info d --json")["rates"].as_array().unwrap().len();
    let bundled = sandbox.run("memprof bundle d; tar tf memprof-bundle.tar.xz | grep 'Hz/summary.txt'").stdout;
    assert!(rates >= 3 && bundled.lines().count() == rates && bundled.contains("_1500Hz"), "{bundled}");

    // Each of these stacks is different, and takes room.
    sandbox.write("many.py", "import random\nfor i in range(400): exec(f'def f{i}(n): return random.choice(F)(n - 1) if n else sum(range(999))')\nF = [globals()[f'f{i}'] for i in range(400)]\nwhile True: f0(30)");
    sandbox.isolated("/usr/bin/python3 many.py & agent --window 1s -e cpu -F 3000 --max-cpu 100% --max-disk 100M; await 'grep -q max-disk log'; finish");
}

#[test]
fn near_its_memory_limit_it_sheds_but_loses_no_samples() {
    let sandbox = Sandbox::default();
    let output = sandbox.isolated(&format!("agent {BRISK} -F 199 --max-memory 24M; split 1.5; finish"));
    assert_eq!(sandbox.logged("shedding").len(), 1);
    assert_time(sandbox.windows("--comm split").total(), output.fact("cpu"), 0.05);
    sandbox.windows("").assert_split(4.0);
    sandbox.isolated(&format!("agent {BRISK}; windows 2; finish"));
    assert!(sandbox.logged("shedding").is_empty());
}

#[test]
fn a_symbol_table_that_outgrows_the_memory_budget_costs_only_its_own_names() {
    let sandbox = Sandbox::default();
    sandbox.run(
        "head -c 14M /dev/zero > zeros; objcopy --strip-debug --add-section .padding=zeros $W/split mini; xz -0 mini
         objcopy --strip-all --add-section .gnu_debugdata=mini.xz $W/split large",
    );
    let record = |flags: &str| {
        sandbox.isolated(&format!("rm -rf d; agent {BRISK} -F 199 {flags}; ./large 0.5; split 0.5; finish"));
        assert!(sandbox.windows("--comm split").share("half") > 0.3);
        (
            sandbox.windows("--comm large").share("half"),
            sandbox.run("memprof info d").stdout.contains("too much memory"),
        )
    };
    assert_eq!(record("--max-memory 24M"), (0.0, true));
    assert!(matches!(record(""), (0.3.., false)));
}

#[test]
fn the_bundle_describes_the_machine_without_its_secrets() {
    let sandbox = Sandbox::default();
    sandbox.isolated(
        "echo 'ro rd.iscsi.password=\"hunter2 too\" quiet' > cmdline; mount --bind cmdline /proc/cmdline
         memprof agent --bundle 2> log & A=$!; await 'grep -q Recording log'; sleep 100 & split 1; finish
         tar xf memprof-bundle.tar.xz; ! ls | grep memprof-windows",
    );
    let read = |path: &str| sandbox.run(&format!("cat memprof-bundle/{path}")).stdout;
    assert_eq!(read("system/*/cmdline"), "ro rd.iscsi.password=[left-out] quiet\n");
    assert!(read("system/*/sysctls").contains("vm/swappiness = ") && read("system/*/zoneinfo").contains("Node 0"));
    sandbox.run(
        "test -e /proc/sys/net/ipv4/tcp_fastopen_key; ! grep -rE 'fastopen_key|stable_secret|hunter2' memprof-bundle",
    );
    assert!(read("snapshots/*/vmstat").contains("pgfault") && read("snapshots/*/processes").contains("sleep"));
    assert!(read("reports/*_99Hz/summary.txt").contains("half") && read("reports/*/cpu.svg").contains("third"));
    sandbox.run("memprof top memprof-bundle | grep fifth");
}

#[test]
fn flags_override_the_environment_and_that_the_file_and_metrics_are_served() {
    let sandbox = Sandbox::default();
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    sandbox.write("agent.toml", format!("frequency = 11\nwindow = '30m'\nevent = ['cpu']\nuser_only = true\nmetrics = '127.0.0.1:{port}'\ndir = 'other'\n"));
    let output = sandbox.isolated(&format!(
        "export MEMPROF_WINDOW=200ms MEMPROF_FREQUENCY=22; split 100 & agent --config agent.toml -F 33; windows 3
         for path in health metrics; do curl -fsS --noproxy '*' 127.0.0.1:{port}/$path; done; finish"
    ));
    let info = sandbox.json("memprof info d --json");
    assert!(
        info["run"]["frequency_hz"] == 33
            && info["events"].as_array().unwrap().len() == 1
            && !sandbox.path("other").exists()
    );
    assert!(
        output.stdout.starts_with("ok\n")
            && output.fact("memprof_windows_total") >= 3.0
            && output.fact("memprof_samples_total") > 10.0
    );
    assert!(
        (5e6..64e6).contains(&output.fact("memprof_memory_bytes")) && output.fact("memprof_cpu_seconds_total") > 0.0
    );
    assert_eq!(sandbox.logged("window")[0]["level"], json!("info"));
    sandbox.write("agent.toml", "dir = 'd'\n\nretian = '1d'");
    sandbox.refuses("memprof agent --config agent.toml -p $$", &["agent.toml, line 3", "`retain`?"]);
    sandbox.refuses("MEMPROF_RETAIN=7 memprof agent --dir d -p $$", &["MEMPROF_RETAIN", "unit"]);
}

#[test]
fn the_unit_verifies_and_its_capabilities_name_kernel_and_container_code() {
    let sandbox = Sandbox::outside_tmp();
    let said = sandbox.run("sed \"s|/usr/local/bin/memprof|$MEMPROF|\" $PROJECT/deploy/memprof.service > memprof.service; systemd-analyze verify --man=no ./memprof.service");
    assert_eq!(said.stdout + &said.stderr, "");
    let numbers = [
        ("BPF", 39),
        ("PERFMON", 38),
        ("SYS_PTRACE", 19),
        ("CHECKPOINT_RESTORE", 40),
        ("DAC_READ_SEARCH", 2),
        ("SYSLOG", 34),
    ];
    let unit = sandbox.read("memprof.service");
    let names = unit.lines().find_map(|line| line.strip_prefix("AmbientCapabilities=")).unwrap().replace("CAP_", "");
    let held: Vec<_> =
        names.split(' ').map(|name| numbers.iter().find(|(known, _)| *known == name).unwrap().1.to_string()).collect();
    sandbox.run(&format!("grep -F 'add: [{}]' $PROJECT/deploy/daemonset.yaml", names.replace(' ', ", ")));
    sandbox.isolated(&format!(
        "cp $MEMPROF $W/as-nobody $W/pages .; PATH=.:$PATH; umask 027; AS='as-nobody {}'; agent {BRISK} -F 199
         unshare -m sh -c 'mount -t tmpfs -o mode=700 none /tmp; cp pages /tmp/contained; exec /tmp/contained faults'; finish
         setpriv --reuid 1234 --regid 65534 --clear-groups ./memprof top d > by-group
         if setpriv --reuid 1234 --regid 1234 --clear-groups ./memprof top d; then exit 1; fi",
        held.join(",")
    ));
    assert!(
        sandbox.windows("").share("contained;_start;...;main;faulting;...;handle_mm_fault_[k]") > 0.05
            && sandbox.read("by-group").contains("computing")
    );
}

#[test]
fn start_mark_and_stop_from_separate_shells_give_pure_phases() {
    let sandbox = Sandbox::default();
    let name = format!("--name test-{}", std::process::id());
    let mut harness = sandbox.start("while read -r command; do $command > /dev/null; echo done >> steps; done");
    // This returns only if the recorder keeps none of its pipes.
    sandbox.run(&format!("memprof start {name} -F 499 -p {}", harness.pid()));
    sandbox.refuses(&format!("memprof start {name} -p $$"), &["running already"]);
    for (count, (phase, command)) in (1..).zip([("first", "split 0.33"), ("second", "stacks recursion 5 0.33")]) {
        sandbox.run(&format!("memprof mark {phase} {name}"));
        harness.tell(command);
        sandbox.isolated(&format!("await '[ $(cat steps | wc -l) = {count} ]'"));
    }
    assert!(sandbox.run(&format!("cd /; memprof stop {name}")).stderr.contains("Wrote /"));
    let [first, second] = ["first", "second"].map(|phase| sandbox.folded(&format!("--phase {phase}")));
    assert!(first.value("stacks") + second.value("split") == 0.0, "{first:?}{second:?}");
    [first.value("split"), second.value("stacks")].into_iter().for_each(|time| assert_time(time, 0.33, 0.1));
    sandbox.refuses(&format!("memprof stop {name}"), &["no recorder"]);

    // The namespace's end kills the recorder, whose id then means nothing.
    sandbox.isolated(&format!("memprof start {name} -a"));
    sandbox.refuses(&format!("memprof mark late {name}"), &["was killed"]);
    sandbox.refuses(&format!("memprof stop {name}"), &["was killed"]);
    sandbox.refuses(&format!("memprof start {name} -p 999999999"), &["no process"]);
    assert_eq!(
        sandbox.try_run(&format!("memprof start {name} -- sh -c 'exit 5'; sleep 0.3; memprof stop {name}")).code,
        5
    );
    sandbox.run(&format!("rm /run/memprof/test-{}.*", std::process::id()));
}
