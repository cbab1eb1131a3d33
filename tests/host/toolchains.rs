use memprof_tests::Sandbox;

#[test]
fn lld_and_musl_programs_have_the_right_names() {
    let sandbox = Sandbox::default();
    for (compiler, is_whole) in [("gcc -fuse-ld=lld", true), ("musl-gcc", false), ("musl-gcc -static", false)] {
        sandbox.run(&format!("{compiler} $CFLAGS $SOURCES/split.c -o built"));
        let cpu = sandbox.record("-e cpu -- ./built 0.6");
        cpu.assert_split(4.0);
        // musl's own start-up code has no unwind data.
        assert!(!is_whole || cpu.whole_share() > 0.99, "{cpu:?}");
    }
}

#[test]
fn cpp_and_rust_names_are_demangled_and_not_cut() {
    let sandbox = Sandbox::default();
    sandbox.run("g++ $CFLAGS $SOURCES/templates.cc -o templates");
    let name = "shapes::Polygon<long, 5>::operator()(std::map<long, int, std::less<long>, \
                std::allocator<std::pair<long const, int> > > const*, void (*)(int)) const";
    sandbox.run("memprof profile -o . -- ./templates");
    sandbox.folded("").assert_share(&format!("main;{name}"), 1.0, 0.05);
    assert!(sandbox.svg("cpu.svg").frame(name).width > 0.9);

    sandbox.run("rustc --edition 2024 -O -g $SOURCES/../../memprof-user/examples/demo.rs");
    let cpu = sandbox.record("-d 1s -- ./demo");
    cpu.assert_all("demo::chase_pointers", "demo;_start;...;demo::main;demo::chase_pointers");
    cpu.assert_whole(0.99);
}
