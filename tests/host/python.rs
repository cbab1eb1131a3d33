use memprof_tests::{MIB, Sandbox, assert_close, assert_time};

use crate::runtimes::{assert_chains, hottest_line, start_contained};

const HEAVY: &str =
    "main_[j];...;Heavy.outer_[j];...;Heavy.middle_[j];...;Heavy.middle.<locals>.größer_[j];...;spin_[j]";
const LIGHT: &str = "light_outer_[j];...;light_middle_[j];...;light_inner_[j];...;spin_[j]";

/// Debian's is stripped and has the interpreter in the program. So have conda-forge's, with symbols.
fn interpreters() -> Vec<String> {
    ["3.10", "3.12", "3.13", "3.14"]
        .map(|version| format!("$TOOLS/python{version}/bin/python"))
        .into_iter()
        .chain(["/usr/bin/python3".to_owned()])
        .collect()
}

#[test]
fn every_version_shows_its_chains_and_lines_when_attached_in_a_container() {
    for python in interpreters() {
        let sandbox = Sandbox::default();
        sandbox.run("cp $SOURCES/calls.py .");
        sandbox.attach(
            start_contained(&sandbox, &format!("{} calls.py split wait", python.replace("$TOOLS", "/tmp/tools"))),
            "",
        );
        let cpu = sandbox.folded("");
        assert_chains(&cpu, HEAVY, LIGHT);
        cpu.assert_all("spin_[j]", "Py_BytesMain;...;<module> (calls.py)_[j];...;main_[j]");
        cpu.assert_whole(0.99);
        assert!(
            hottest_line(&sandbox, "Heavy.middle.<locals>.größer", "calls.py").contains("line of größer"),
            "{python}"
        );
    }
}

#[test]
fn python_calling_c_calling_python_comes_out_in_that_order() {
    let sandbox = Sandbox::default();
    sandbox.run("echo 'int Py_BytesMain(int, char **); int main(int c, char **v) { return Py_BytesMain(c, v); }' | gcc -xc - -l:libpython3.11.so.1.0 -o shared");
    for python in interpreters().into_iter().chain(["./shared".to_owned()]) {
        let cpu = sandbox.record(&format!("-e cpu -- {python} $SOURCES/calls.py callback"));
        let in_c = if python.contains("TOOLS") { "builtin_sorted*" } else { "PyObject_*" };
        cpu.assert_all("slow_key_[j]", &format!("main_[j];...;sorts_[j];...;{in_c};...;slow_key_[j];...;spin_[j]"));
        assert_time(cpu.value("slow_key_[j]"), 0.5, 0.1);
    }
}

#[test]
fn each_thread_has_its_own_frames_with_the_gil_or_without() {
    for python in interpreters() {
        let cpu = Sandbox::default().record(&format!("-e cpu -- {python} $SOURCES/calls.py threads"));
        cpu.assert_all("PKCS5_PBKDF2_HMAC", "Thread.run_[j];...;hashes_without_gil_[j];...;PKCS5_PBKDF2_HMAC");
        cpu.assert_all("spin_[j]", "Thread.run_[j];...;spins_with_gil_[j];...;spin_[j]");
        cpu.assert_none("spin_[j];...;PKCS5_PBKDF2_HMAC");
    }
}

#[test]
fn pages_and_blocks_name_the_python_function() {
    let sandbox = Sandbox::default();
    sandbox.run("memprof record -- /usr/bin/python3 $SOURCES/calls.py memory");
    assert_close(
        sandbox.folded("-e page-alloc").value("main_[j];fills_buffer_[j];...;handle_mm_fault_[k]") / MIB,
        256.0,
        0.05,
    );

    let workload = sandbox.start_ready("exec /usr/bin/python3 $SOURCES/calls.py nothing wait");
    sandbox.run(&format!("sleep 0.1; memprof record -e off-cpu -d 0.5s -p {}", workload.pid()));
    sandbox.folded("-e off-cpu").assert_share("main_[j];waits_for_go_[j];...;read", 1.0, 0.01);
}

#[test]
fn an_unknown_version_keeps_its_native_frames_and_says_why() {
    let sandbox = Sandbox::default();
    let cpu = sandbox.record("-e cpu -- $TOOLS/python3.9/bin/python $SOURCES/calls.py callback");
    assert!(cpu.share("_PyEval_EvalFrameDefault") > 0.9, "{cpu:?}");
    cpu.assert_none("spin*");
    assert!(sandbox.run("memprof info recording.memprof").stdout.contains("is Python 3.9 or older"));
}
