use std::collections::BTreeSet;

use memprof_tests::{Folded, Sandbox, timing};

/// The stacks down to the workload's three functions.
fn shapes(cpu: &Folded) -> BTreeSet<String> {
    let shape = |frames: &[String]| {
        let leaf = frames.iter().position(|frame| ["half", "third", "fifth"].contains(&frame.as_str()))?;
        Some(frames[..=leaf].join(";"))
    };
    cpu.0.iter().filter_map(|(frames, _)| shape(frames)).collect()
}

#[test]
fn the_same_program_has_the_same_stacks_in_namespaces_on_an_overlay_and_deleted() {
    let sandbox = Sandbox::default();
    let plain = shapes(&sandbox.record("-- split 0.4"));
    assert_eq!(plain.len(), 3);
    sandbox.write(
        "container",
        "mount -t tmpfs none root; cd root; mkdir lower upper work merged; cp $W/split lower
         mount -t overlay none -o lowerdir=lower,upperdir=upper,workdir=work merged
         exec merged/split \"$@\"",
    );
    sandbox.run("mkdir root; [ -z \"$OVERLAY_MODULE\" ] || grep -q overlay /proc/modules || insmod $OVERLAY_MODULE");
    assert_eq!(shapes(&sandbox.record("-- unshare -mpf sh -e container 0.4")), plain);
    sandbox.attach(sandbox.start_ready("exec unshare -mpf sh -e container 0.4 wait"), "");
    assert_eq!(shapes(&sandbox.folded("")), plain);

    let workload = sandbox.start_ready("cp $W/split .; exec ./split 0.4 wait");
    sandbox.run("rm split; cp $W/stacks split");
    sandbox.attach(workload, "");
    assert_eq!(shapes(&sandbox.folded("")), plain);
}

#[test]
fn a_program_that_is_deleted_as_soon_as_it_ends_keeps_its_names() {
    let cpu =
        Sandbox::default().record("-- sh -c 'for i in 1 2 3 4 5; do cp $W/split brief; ./brief 0.05; rm brief; done'");
    assert!(cpu.with("brief").share("main;run") > 0.5, "{cpu:?}");
}

#[test]
fn one_path_is_a_different_file_in_each_container() {
    let sandbox = Sandbox::default();
    sandbox.write("container", "mount -t tmpfs none app; cp $W/$1 app/lib.so; exec libraries swap $PWD/app/lib.so");
    sandbox.run("mkdir app");
    let cpu =
        sandbox.record("-- sh -c 'unshare -m sh container libfirst.so & unshare -m sh container libother.so; wait'");
    cpu.with("plugin").assert_share("plugin;first_work", 0.5, 0.06);
    cpu.with("plugin").assert_share("plugin;other_work", 0.5, 0.06);
}

#[test]
fn a_library_that_takes_anothers_address_has_its_own_name() {
    let cpu =
        Sandbox::default().record("-- libraries swap $W/libfirst.so $W/libother.so $W/libother.so").with("plugin");
    cpu.assert_share("main;run;plugin;first_work", 1.0 / 3.0, 0.04);
    cpu.assert_share("main;run;plugin;other_work", 2.0 / 3.0, 0.04);
    let counted = Sandbox::default().record("--unwind fp -- libraries swap $W/libfirst.so $W/libother.so");
    assert!((counted.value("first_work") / counted.value("other_work") - 1.0).abs() < timing(0.15), "{counted:?}");
}

#[test]
fn a_truncated_file_costs_its_own_names_and_nothing_else() {
    let sandbox = Sandbox::default();
    sandbox.run("cp $W/libfirst.so .");
    let cpu = sandbox.record("-- libraries truncate ./libfirst.so");
    assert!(cpu.share("libfirst.so+0x*") > 0.3 && cpu.share("_start;...;main;own_work") > 0.3, "{cpu:?}");
    assert_eq!(sandbox.losses("file-unreadable"), 1);
}

#[test]
fn a_file_that_never_opens_costs_its_own_names_and_nothing_else() {
    let sandbox = Sandbox::default();
    sandbox.attach(sandbox.start_ready("cp $W/libfirst.so .; exec libraries hang ./libfirst.so"), "");
    let cpu = sandbox.folded("");
    assert!(cpu.share("libfirst.so+0x*") > 0.3 && cpu.share("_start;...;main;own_work") > 0.3, "{cpu:?}");
    assert_eq!(sandbox.losses("file-gone"), 1);
}

#[test]
fn more_files_than_descriptors_all_have_their_names() {
    let sandbox = Sandbox::default();
    sandbox.run("for i in $(seq 150); do cp $W/libfirst.so lib$i.so; done; ulimit -n 128; memprof record -e cpu -- libraries all ./lib*.so");
    let cpu = sandbox.folded("");
    assert!(cpu.value("plugin;first_work") > 1.3e9, "{cpu:?}");
    assert_eq!(sandbox.losses("file-gone") + sandbox.losses("file-unreadable"), 0);
}

#[test]
fn programs_that_are_not_position_independent_have_names() {
    for program in ["split-fixed", "split-static"] {
        let cpu = Sandbox::default().record(&format!("-e cpu -- {program} 0.5"));
        cpu.assert_split(4.0);
        cpu.assert_all("half", &format!("{program};_start;...;main;run;half"));
    }
}

#[test]
fn a_stripped_function_is_named_by_its_start_and_by_no_other_build() {
    let sandbox = Sandbox::default();
    let cpu = sandbox.record("-e cpu -- split-stripped 0.5").with("main");
    cpu.assert_whole(1.0);
    cpu.assert_none("exported");
    let leaves: BTreeSet<_> =
        cpu.0.iter().filter_map(|(frames, _)| frames.iter().skip_while(|frame| *frame != "main").nth(2)).collect();
    assert_eq!(leaves.iter().filter(|leaf| leaf.starts_with("split-stripped+0x")).count(), 3, "{cpu:?}");
    // Only the very same build will do.
    sandbox.run("mkdir other; cp $W/split other/split-stripped");
    sandbox.folded("--symbols other").assert_none("half");
}
