use memprof_tests::{Background, Folded, Output, Sandbox};

/// Starts a command as another user, in PID and mount namespaces of its own, with a `/tmp` of its own.
/// It sees the sandbox's files in its working directory, and the tools under `/tmp/tools`.
pub fn start_contained(sandbox: &Sandbox, command: &str) -> Background {
    let script =
        "cp $W/as-nobody .; exec 3< $TOOLS; mount -t tmpfs none /tmp; mkdir /tmp/work /tmp/tools; cp -r ./* /tmp/work
                  mount --no-canonicalize --bind /proc/self/fd/3 /tmp/tools; exec 3<&-; cd /tmp/work";
    sandbox.write("contain", format!("{script}\nexec ./as-nobody '' {command}"));
    sandbox.start_ready("exec unshare -mpf --mount-proc sh -e contain")
}

/// Checks that two chains of calls have 60% and 40% of the time that they have together, and most of all the time.
#[track_caller]
pub fn assert_chains(cpu: &Folded, heavy: &str, light: &str) {
    let (heavy, light) = (cpu.value(heavy), cpu.value(light));
    assert!(
        (heavy / (heavy + light) - 0.6).abs() < 0.03 && heavy + light > 0.7 * cpu.total(),
        "{heavy} {light}\n{cpu:?}"
    );
}

/// The line that a function of the latest recording spends most of its own time on, or in a call from.
pub fn hottest_line(sandbox: &Sandbox, function: &str, source: &str) -> String {
    let top = sandbox.json("memprof top recording.memprof --json");
    let row = top["functions"]
        .as_array()
        .unwrap()
        .iter()
        .find(|row| row["name"] == function)
        .unwrap_or_else(|| panic!("{top}"));
    assert!(row["lines"][0]["file"].as_str().unwrap().ends_with(source.rsplit('/').next().unwrap()), "{row}");
    sandbox.run(&format!("sed -n {}p $SOURCES/{source}", row["lines"][0]["line"])).stdout
}

/// Runs a script with an empty `/tmp`, and checks that it is empty again afterwards.
#[track_caller]
pub fn leaving_nothing(sandbox: &Sandbox, script: &str) -> Output {
    // The checkout may be under `/tmp` itself.
    let own_copies = "mkdir -p bin; cp -r $MEMPROF $W/* $SOURCES/* bin; W=$PWD/bin; SOURCES=$W; PATH=$W:$PATH";
    sandbox.write("script", format!("{own_copies}; mount -t tmpfs none /tmp\n{script}\nls -A /tmp > left"));
    let output = sandbox.run("unshare -mpf --mount-proc sh -e script");
    assert_eq!(sandbox.read("left"), "");
    output
}
