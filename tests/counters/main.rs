//! Real cycle and instruction sampling, through the kernel's driver, where the true CPI is known.

use memprof_tests::{Sandbox, assert_close};

#[test]
fn the_cpi_graph_shows_the_true_cpi() {
    let true_cpi: f64 = std::env::var("TRUE_CPI").expect("run this through `cargo xtask vm`").parse().unwrap();
    let sandbox = Sandbox::default();
    let output = sandbox.run("memprof profile -o . -- split 3");
    let graph = sandbox.svg("cpi.svg");
    for function in ["main", "half", "third", "fifth"] {
        let frame = graph.frame(function);
        println!("{function}: CPI {:?}, true {true_cpi}", frame.figure);
        assert_close(frame.figure.unwrap(), true_cpi, 0.05);
        assert_eq!(frame.is_red(), true_cpi > 4.0);
    }
    assert!(graph.subtitle.contains("Width is cycles") && graph.legend == ["0.25", "1.00", "4.00"], "{graph:?}");
    // The emulated clock runs at 1 GHz. The counters pause while they are sampled, which takes long on so slow a CPU.
    let cycles = sandbox.folded("-e cycles");
    assert_close(cycles.total() / 1e9, output.fact("cpu"), 0.1);
    cycles.assert_split(2.0);
    sandbox.folded("-e instructions").assert_split(2.0);
    assert!(
        output.stderr.contains("skipped branch-misses, cache-misses: ") && !sandbox.path("cache-misses.svg").exists(),
        "{output:?}"
    );
}

#[test]
fn the_gate_catches_one_percent_more_instructions() {
    let sandbox = Sandbox::default();
    let gate =
        |work| sandbox.gate("", &format!("--threshold 0.5% --max-time 12s --against 'job 0.01' -- job 0.01 {work}"));
    let ((same, _), (more, said)) = (gate(0.0), gate(0.0098));
    let instructions =
        more["metrics"].as_array().unwrap().iter().find(|metric| metric["name"] == "instructions").unwrap();
    println!("{said}");
    assert!(same["verdict"] == "pass" && instructions["verdict"] == "regression", "{same}");
    assert_close(instructions["change"].as_f64().unwrap(), 0.01, 0.1);
}
