use memprof_tests::{Sandbox, assert_time};

use crate::runtimes::{assert_chains, hottest_line, start_contained};

fn built(package: &str, flags: &str) -> Sandbox {
    let sandbox = Sandbox::default();
    sandbox.run(&format!(
        "GOCACHE=$TOOLS/go-cache go build -C $SOURCES/go -buildvcs=false {flags} -o $PWD/app ./{package}"
    ));
    sandbox
}

#[test]
fn a_stripped_program_has_names_lines_and_inlined_frames_when_attached_in_a_container() {
    for flags in ["-ldflags='-s -w'", "-ldflags='-s -w' -buildmode=pie", ""] {
        let sandbox = built("pure", flags);
        sandbox.attach(start_contained(&sandbox, "./app wait"), "");
        let cpu = sandbox.folded("");
        let chain = |name: &str| {
            format!(
                "app;runtime.goexit;runtime.main;main.main;main.{name}Outer;main.{name}Middle;main.{name}Inner;main.spin"
            )
        };
        assert_chains(&cpu, &chain("heavy"), &chain("light"));
        cpu.assert_whole(0.98);
        assert!(cpu.share("main.spin;main.step_[i]") > 0.2, "{cpu:?}");
        assert!(hottest_line(&sandbox, "main.spin", "go/pure/main.go").contains("line of the loop"));
    }
}

#[test]
fn stacks_are_whole_across_cgo_calls() {
    for flags in ["", "-buildmode=pie"] {
        let cpu = built("withc", flags).record("-- ./app");
        assert_time(
            cpu.value("app;runtime.goexit;...;main.callsC;...;runtime.cgocall;runtime.asmcgocall;...;in_c;c_leaf"),
            0.5,
            0.1,
        );
        cpu.assert_all("main.backInGo", "app;runtime.goexit;...;main.callsThroughC;...;main.backInGo");
        cpu.assert_whole(0.98);
    }
}
