use memprof_tests::{Folded, Sandbox, assert_time};

fn folded(sandbox: &Sandbox, arguments: &str) -> Folded {
    Folded::parse(&sandbox.run(&format!("memprof export --format folded {arguments}")).stdout)
}

#[test]
fn folded_files_as_people_save_them_read_like_clean_ones() {
    let sandbox = Sandbox::default();
    let clean = "main;f(int, char) const;vector<é>::at_[i];read_[k] 7\nmain;thread 2 5\n";
    let utf16: Vec<u8> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        clean.to_owned(),
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
        format!("\u{feff}{clean}"),
        clean.replace('\n', " \n\n"),
        clean.trim().to_owned(),
        format!("# made by hand\n{clean}"),
    ];
    for bytes in texts.map(String::into_bytes).into_iter().chain([utf16]) {
        sandbox.write("stacks", bytes);
        assert_eq!(sandbox.run("memprof export --format folded stacks").stdout, clean);
    }
    assert_eq!(sandbox.run("gzip < stacks | memprof export --format folded -").stdout, clean);
    sandbox.write("latin1", b"main;caf\xe9 3\n");
    assert_eq!(folded(&sandbox, "latin1").value("main;caf*"), 3.0);
    sandbox.refuses("printf 'a;b 1\\na;c\\n' > stacks; memprof top stacks", &["line 2", "whole number"]);
    sandbox.refuses("memprof top latin1 --since 1s", &["no times"]);
}

#[test]
fn filters_work_on_every_reader_and_sources_merge() {
    let sandbox = Sandbox::default();
    let all = sandbox.record("-- sh -c 'cp $W/split early; cp $W/split late; ./early 1; ./late 1'");
    let late = sandbox.folded("--comm late");
    assert_eq!((late.total(), late.value("early")), (all.value("late"), 0.0));
    assert_eq!(sandbox.folded(&format!("--pid {}", sandbox.processes("late")[0]["pid"])).0, late.0);
    let (start, end) = (sandbox.folded("--until 0.5s"), sandbox.folded("--since -0.5s"));
    assert_time(start.value("early"), 0.45, 0.3);
    assert_eq!((start.value("late"), end.value("early")), (0.0, 0.0));
    assert_eq!(sandbox.folded("--until 1s").total() + sandbox.folded("--since 1s").total(), all.total());
    assert_eq!(sandbox.folded("--focus '^(half|fifth)$' --ignore fifth").total(), all.value("half"));
    assert!(
        !format!("{:?}", sandbox.folded(r"--ignore '\[kernel\]'")).contains("_[k]")
            && format!("{all:?}").contains("_[k]")
    );
    assert_eq!(sandbox.folded("--cgroup /").total(), all.total());
    for nothing in ["--cgroup /no/such", "--container f00", "--focus no-such"] {
        sandbox.refuses(&format!("memprof top recording.memprof {nothing}"), &["no samples pass"]);
    }
    sandbox.refuses("memprof top recording.memprof --since 1h", &["lasts"]);
    sandbox.refuses("memprof top recording.memprof --phase warm", &["no phase"]);

    for reader in ["top --json", "flamegraph", "info --json", "export --format chrome"] {
        let output = |filter: &str| sandbox.run(&format!("memprof {reader} recording.memprof {filter}")).stdout;
        let [whole, part] = ["", "--comm late"].map(|filter| output(filter).replace("./early", ""));
        assert!(
            whole != part
                && (whole.contains("early") && !part.contains("of early") && !part.contains("\"early\"")
                    || reader == "top --json"),
            "{reader}"
        );
    }
    sandbox.run("memprof timeline recording.memprof --comm late -o plots; test $(ls plots/*.data | wc -l) = 1");
    // A filtered report leaves the recording that it was drawn from whole.
    sandbox.run("memprof report recording.memprof; memprof report memprof-report --comm late");
    assert!(sandbox.svg("memprof-report/cpu.svg").frame("late").width > 0.99);
    assert_eq!(folded(&sandbox, "memprof-report").0, all.0);

    sandbox.run("memprof record -o more -- split 0.3; memprof export more --format pprof -o more.pb.gz");
    let more = folded(&sandbox, "more").value("half");
    assert_eq!(folded(&sandbox, "recording.memprof more more.pb.gz").value("half"), all.value("half") + 2.0 * more);
}

#[test]
fn a_change_is_inclusive_keeps_what_vanished_and_leaves_noise_grey() {
    let sandbox = Sandbox::default();
    sandbox.write("before", "main;parse;lex::h0123456789abcdef 1000\nmain;old 500\nmain;same 400\nmain;rare 1\n");
    sandbox.write("after", "main;parse;lex::hfedcba9876543210 2000\nmain;same 420\nmain;rare 3\n");
    sandbox.run("memprof flamegraph after --base before -o change.svg; memprof report after --base before");
    let graph = sandbox.svg("change.svg");
    assert!(
        graph.frame("[+100%] parse").is_red()
            && graph.frame("[+100%] lex").is_red()
            && graph.frame("[gone] old").is_blue()
    );
    assert!(graph.frame("same").is_grey() && graph.frame("rare").is_grey() && graph.frame("[gone] old").width > 0.15);
    assert_eq!(sandbox.read("memprof-report/samples-change.svg"), sandbox.read("change.svg"));
    let top = sandbox.json("memprof top after --base before --json");
    assert!(top["functions"][0]["name"] == "lex" && top["functions"][0]["self"]["change"] == 1000, "{top}");

    // Twice the work in the same shares is a change, unless it is normalised.
    sandbox.run("memprof record -o short -- split 0.5; memprof record -o long -- split 1.5");
    let half = |options: &str| {
        let top = sandbox.json(&format!("memprof top long --base short --json {options}"));
        top["functions"].as_array().unwrap().iter().find(|row| row["name"] == "half").unwrap()["total"].clone()
    };
    assert_time(half("")["change"].as_f64().unwrap(), 0.5, 0.1);
    assert!(half("")["significant"] == true && half("--normalize")["significant"] == false);
}

#[test]
fn a_recording_does_not_differ_from_its_own_exports() {
    let sandbox = Sandbox::default();
    sandbox.run("memprof record -o run -- sh -c 'split 0.3; pages small'");
    for (format, event) in [("folded", "cpu"), ("pprof", "cpu"), ("pprof", "page-peak")] {
        sandbox.run(&format!("memprof export run -e {event} --format {format} -o export.gz"));
        let top = sandbox.json(&format!("memprof top run -e {event} --base export.gz --json"));
        assert!(top["functions"].as_array().unwrap().iter().all(|row| row["total"]["change"] == 0), "{top}");
        sandbox.run(&format!("memprof flamegraph run -e {event} --base export.gz -o change.svg"));
        assert!(sandbox.svg("change.svg").frames.iter().all(|frame| frame.is_grey()));
    }
    sandbox.refuses("memprof top run --base export.gz", &["no event `cpu`"]);
    sandbox.refuses(
        "memprof record -o other -e cpu -- sleep 0.1 2> log; memprof top run --base other --comm split",
        &["the base", "filters"],
    );
    // A later recording without pages says nothing about them.
    let live = |sources: &str| folded(&sandbox, &format!("-e page-live {sources}")).total();
    assert_eq!(live("run other"), live("run"));
    sandbox.refuses("echo 'a 3' > few; memprof top run few", &["no event in common"]);
    assert_eq!(sandbox.json("echo 'a 9000' | memprof top - --base few --json")["total"]["significant"], true);
}

#[test]
fn no_reader_destroys_a_recording() {
    let sandbox = Sandbox::default();
    sandbox.run("memprof profile -o out -- split 0.3; cp out/recording.memprof copy; echo 'a 3' > stacks");
    for reader in ["flamegraph out", "export out --format pprof", "flamegraph stacks --base out"] {
        sandbox.refuses(&format!("memprof {reader} -o out/recording.memprof"), &["would be lost"]);
    }
    sandbox.run("memprof report - --until 0.1s -o out < out/recording.memprof; cmp copy out/recording.memprof");
    sandbox.run("memprof report stacks -o out; memprof report stacks -o out; cmp copy out/previous.memprof");
    sandbox.run("echo x > out/recording.memprof; memprof report stacks -o out; grep -qx x out/previous.memprof");
    sandbox.run("echo kept > log; memprof export stacks --format folded -o /dev/stdout >> log");
    assert_eq!(sandbox.read("log"), "kept\na 3\n");
}

#[test]
fn completions_and_the_man_page_know_the_options() {
    let sandbox = Sandbox::default();
    let script = "source <(memprof completions bash); COMP_WORDS=(memprof top --norm); COMP_CWORD=2; _memprof memprof --norm top; echo $COMPREPLY";
    assert_eq!(sandbox.run(&format!("bash -c '{script}'")).stdout, "--normalize\n");
    let page = sandbox.run("memprof man").stdout;
    assert!(page.contains(".TH") && page.contains(r"\-\-page\-interval") && page.contains(r"\-\-trace\-start"));
}
