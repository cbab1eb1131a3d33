use memprof_tests::{SECOND, Sandbox, assert_time};

/// Checks the share of whole stacks, and the total against what the kernel charged.
fn is_whole_and_adds_up(sandbox: &Sandbox, command: &str, whole: f64) {
    let output = sandbox.run(&format!("memprof record -- lifecycle repeat 1 {command}"));
    let cpu = sandbox.folded("");
    cpu.assert_whole(whole);
    assert_time(cpu.total(), output.fact("cpu"), 0.05);
    assert!(cpu.total() > 0.5 * SECOND, "it did not do its work: {output:?}");
}

#[test]
fn sqlite3() {
    let sandbox = Sandbox::default();
    is_whole_and_adds_up(&sandbox, "/usr/bin/sqlite3 :memory: \".read $SOURCES/queries.sql\"", 0.99);
    sandbox.folded("").assert_all("sqlite3VdbeExec", "sqlite3_step;...;sqlite3VdbeExec");
}

#[test]
fn python3() {
    is_whole_and_adds_up(&Sandbox::default(), "/usr/bin/python3 $SOURCES/records.py 5", 0.99);
}

#[test]
fn gxx() {
    let sandbox = Sandbox::default();
    sandbox.write("regex.cc", "#include <regex>\nint main() { return std::regex_match(\"a\", std::regex(\"a+\")); }\n");
    is_whole_and_adds_up(&sandbox, "/usr/bin/g++ -O2 regex.cc", 0.99);
    assert!(sandbox.folded("").share("cc1plus;_start;...;toplev::main(int, char**)") > 0.7);
}

#[test]
fn a_shell_loop() {
    is_whole_and_adds_up(&Sandbox::default(), "bash -c 'for i in $(seq 2000); do /bin/true; done'", 0.995);
}

#[test]
fn a_parallel_build() {
    let sandbox = Sandbox::default();
    sandbox.run("for i in $(seq 200); do echo \"int f$i(int n) { return n * $i; }\" > $i.c; done");
    is_whole_and_adds_up(&sandbox, "make -s -j2 $(seq -f %g.o 200)", 0.995);
}
