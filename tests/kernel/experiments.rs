use std::time::Duration;

use memprof_tests::{MIB, Sandbox, assert_close};

/// The rows of the one timeline in a directory.
fn rows(sandbox: &Sandbox, directory: &str) -> Vec<[f64; 4]> {
    let text = sandbox.run(&format!("cat {directory}/pid_*.data")).stdout;
    assert_eq!(text.lines().next(), Some("ts heap stack kmem"));
    assert!(sandbox.run(&format!("head -c 4 {directory}/pid_*.png")).stdout.ends_with("PNG"));
    text.lines()
        .skip(1)
        .map(|line| line.split(' ').map(|value| value.parse().unwrap()).collect::<Vec<_>>().try_into().unwrap())
        .collect()
}

/// The highest heap, stack and kmem, in MiB.
fn highest(sandbox: &Sandbox, name: &str) -> [f64; 3] {
    let rows = rows(sandbox, &format!("results/{name}"));
    [1, 2, 3].map(|column| rows.iter().map(|row| row[column] / MIB).fold(f64::NAN, f64::max))
}

#[test]
fn untouched_blocks_are_heap_but_not_pages() {
    let sandbox = Sandbox::default();
    sandbox.run("memprof experiment heap_nofill_huge stack_fill_huge");
    let [heap, _, kmem] = highest(&sandbox, "heap_nofill_huge");
    assert_close(heap, 100.0, 0.05);
    assert!(kmem < 5.0, "{kmem}");
    let [heap, stack, _] = highest(&sandbox, "stack_fill_huge");
    assert_close(stack, 4.0, 0.05);
    assert!(heap < 1.0 && sandbox.path("results/stack_fill_huge/page-peak.svg").exists());
}

#[test]
fn an_experiment_of_ones_own_follows_its_flags() {
    let sandbox = Sandbox::default();
    sandbox.run("memprof experiment mine --where mmap --block-size 64K --count 200 --delay 5ms");
    let [heap, _, kmem] = highest(&sandbox, "mine");
    assert!(heap < 1.0 && (12.5..17.0).contains(&kmem), "{heap} {kmem}");
    let rows = rows(&sandbox, "results/mine");
    let [end_ns, _, _, left] = rows[rows.len() - 1];
    assert!(end_ns > 2e9, "{end_ns}");
    assert_close(kmem - left / MIB, 12.5, 0.1);
}

#[test]
fn names_are_checked_before_anything_runs() {
    let sandbox = Sandbox::default();
    sandbox.refuses("memprof experiment heap_fill_huge heap_fil", &["no experiment `heap_fil`", "--list"]);
    sandbox.refuses("memprof experiment --where stack --count 1000", &["no room", "ulimit -s"]);
    let listed = sandbox.run("memprof experiment --list").stdout;
    let planned = sandbox.run("memprof experiment --dry-run").stdout;
    assert!(
        listed.contains("heap_nofill_huge")
            && planned.lines().count() == listed.lines().count()
            && !sandbox.path("results").exists()
    );
}

#[test]
fn an_interrupt_ends_the_experiments_and_their_process() {
    let sandbox = Sandbox::default();
    let memprof = sandbox.start_sampling("exec memprof experiment --count 10 --delay 1m");
    std::thread::sleep(Duration::from_millis(500));
    memprof.signal("INT");
    // The pipes would stay open with the process.
    assert_eq!(memprof.wait().code, 130);
}

#[test]
fn a_timeline_has_a_point_every_10_ms_and_nan_for_what_was_not_measured() {
    let sandbox = Sandbox::default();
    sandbox.run("memprof record -- pages small; memprof timeline recording.memprof -o .");
    let rows = rows(&sandbox, ".");
    let mut steps: Vec<_> = rows.windows(2).map(|pair| pair[1][0] - pair[0][0]).collect();
    steps.sort_by(f64::total_cmp);
    assert_close(steps[steps.len() / 2], 1e7, memprof_tests::timing(0.15));
    assert!(rows.iter().all(|row| row[1].is_nan()) && rows.iter().any(|row| row[3] > 280.0 * MIB), "{rows:?}");
}
