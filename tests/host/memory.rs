use memprof_tests::{MIB, Sandbox, assert_close};

#[test]
fn totals_are_exact_in_front_of_every_allocator() {
    let sandbox = Sandbox::default();
    sandbox.run("g++ $CFLAGS $SOURCES/operators.cc -o operators; musl-gcc $CFLAGS $SOURCES/heap_calls.c -o with-musl");
    for allocator in ["", "libjemalloc.so.2", "libtcmalloc_minimal.so.4"] {
        sandbox.assert_exact_heap(allocator, "./operators", 1, [4000.0, 4.0], 1000.0);
        sandbox.assert_exact_heap(allocator, "heap-calls", 2, [10_000.0, 10.0], 100.0);
    }
    sandbox.run("memprof record --heap --heap-interval 1 -- ./with-musl 10");
    assert_eq!(sandbox.folded("-e heap-live").value("leaks"), 2000.0);
}

#[test]
fn filled_blocks_are_both_heap_and_pages() {
    let sandbox = Sandbox::default();
    sandbox.run("memprof experiment heap_fill_huge heap_fill_page heap_notrim_page");
    let column = |name: &str, script: &str| {
        sandbox
            .run(&format!("awk 'NR > 1 {{ {script} }} END {{ print \"value\", value }}' results/{name}/*.data"))
            .fact("value")
            / MIB
    };
    assert_close(column("heap_fill_huge", "if ($2 != \"NaN\" && $2 > value) value = $2"), 100.0, 0.05);
    assert_close(column("heap_fill_huge", "if ($4 > value) value = $4"), 100.0, 0.05);
    // The last whole reading before the exit.
    let at_end = |name| column(name, "value = before; before = $4");
    assert!(at_end("heap_fill_page") < 6.0 && at_end("heap_notrim_page") > 19.0);
}

#[test]
fn anonymous_pages_follow_redis_up_and_down() {
    let sandbox = Sandbox::default();
    let redis =
        sandbox.start("exec redis-server --port 0 --unixsocket socket --save '' --enable-debug-command local > log");
    let anonymous = || {
        sandbox
            .run(&format!("awk '/RssAnon/ {{ print \"bytes\", $2 * 1024 }}' OFMT=%.0f /proc/{}/status", redis.pid()))
            .fact("bytes")
    };
    sandbox.run("until redis-cli -s socket ping; do sleep 0.05; done");
    let before = anonymous();
    let start =
        |name: &str| sandbox.start_sampling(&format!("exec memprof record -e page-live -o {name} -p {}", redis.pid()));
    let (up, down) = (start("up"), start("down"));
    let mut grown = 0.0;
    for (recorder, name, commands) in
        [(up, "up", "debug populate 1000000 key 1000"), (down, "down", "flushall sync\nmemory purge")]
    {
        sandbox.run(&format!("echo '{commands}' | redis-cli -s socket; sleep 0.3"));
        recorder.signal("INT");
        recorder.wait().succeeded();
        let (growth, info) = (anonymous() - before, sandbox.json(&format!("memprof info {name} --json")));
        grown = growth.max(grown);
        let followed = info["events"][0]["parts"]["[anonymous]"].as_f64().unwrap_or(0.0);
        println!("{name}: RssAnon grew by {:.1} MiB, and page-live has {:.1} MiB", growth / MIB, followed / MIB);
        assert!(
            grown > 1000.0 * MIB && (followed - growth).abs() < 0.03 * grown && (name == "up" || growth < 0.2 * grown),
            "{info}"
        );
    }
}

/// An emulated machine takes pages too slowly for the interval to widen as well.
#[test]
fn a_burst_while_memprof_cannot_run_is_sampled_more_thinly_and_not_lost() {
    let sandbox = Sandbox::default();
    let job = "sh -c 'kill -STOP $PPID; pages small; kill -CONT $PPID'";
    sandbox.run(&format!("memprof record -e page-alloc -- {job}"));
    assert!(sandbox.losses("ring-full") == 0 && sandbox.folded("-e page-alloc").share("touch_much") > 0.3);
}
