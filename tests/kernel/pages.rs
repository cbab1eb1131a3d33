use memprof_tests::{MIB, Output, Sandbox, assert_close};

fn touched_pages_are_counted(size: &str) -> Output {
    let sandbox = Sandbox::default();
    // Once before, so that reading the program from disk is not part of it.
    let output = sandbox.run(&format!("cat $W/pages > /dev/null; memprof record -- pages {size}"));
    let (allocated, freed) = (sandbox.folded("-e page-alloc"), sandbox.folded("-e page-free"));
    assert_close(allocated.value("main;touch_much") / MIB, 256.0, 0.05);
    assert_close(allocated.value("main;touch_little") / MIB, 64.0, 0.15);
    assert_close(allocated.total(), output.fact("held"), 0.01);
    assert_eq!(sandbox.processes("pages")[0]["totals"]["page-alloc"].as_f64(), Some(allocated.total()));
    // Reserving memory takes no pages, and the probe's own frames are not shown.
    assert!(allocated.value("reserve") < MIB);
    allocated.assert_none("bpf_*");
    allocated.assert_all("touch_much", "touch_much;...;handle_mm_fault_[k]");
    assert_close(freed.value("main;release_much") / MIB, 256.0, 0.05);
    assert_close(freed.value("[exit]") / MIB, 64.0, 0.2);
    output
}

#[test]
fn small_pages() {
    assert_eq!(touched_pages_are_counted("small").fact("huge"), 0.0);
}

#[test]
fn huge_pages() {
    assert!(touched_pages_are_counted("huge").fact("huge") >= 256.0 * MIB, "this needs transparent huge pages");
}

#[test]
fn a_wider_interval_takes_fewer_stacks_for_the_same_total() {
    let sandbox = Sandbox::default();
    let output = sandbox.run("memprof record -e page-alloc --page-interval 8M -- pages small");
    let event = &sandbox.info()["events"][0];
    assert_close(event["samples"].as_f64().unwrap(), 40.0, 0.1);
    assert_close(event["total"].as_f64().unwrap(), output.fact("held"), 0.01);
}

#[test]
fn threads_that_take_pages_at_once_are_counted_exactly() {
    let sandbox = Sandbox::default();
    let output = sandbox.run("cat $W/pages > /dev/null; memprof record -e page-alloc -- pages threads");
    // The thread's stack, which is gone by then, may have been a huge page.
    let beyond_held = (sandbox.folded("-e page-alloc").total() - output.fact("held")) / MIB;
    assert!((-0.5..3.0).contains(&beyond_held), "{beyond_held}");
}
