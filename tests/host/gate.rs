use memprof_tests::{Sandbox, assert_near};
use serde_json::{Value, json};

/// Well beyond the noise of a busy machine.
const SLOWER: &str = "job 0.3 0.4";

fn metric<'a>(outcome: &'a Value, name: &str) -> &'a Value {
    let found = outcome["metrics"]
        .as_array()
        .unwrap()
        .iter()
        .find(|metric| metric["name"] == name && metric["budget"] == false);
    found.unwrap_or_else(|| panic!("no {name} in {outcome}"))
}

fn culprits(outcome: &Value, metric: &str) -> Vec<String> {
    let of_metric = outcome["culprits"].as_array().unwrap().iter().filter(|culprit| culprit["metric"] == metric);
    of_metric.map(|culprit| culprit["function"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_slower_function_is_named_and_a_rename_and_an_inlining_are_not() {
    let sandbox = Sandbox::default();
    let (outcome, said) =
        sandbox.gate("", "--markdown out.md --junit out.xml --against 'job 0.3' -- job-refactored 0.3 0.4");
    assert_eq!(culprits(&outcome, "cpu"), ["parse_row"], "{said}");
    let (culprit, change) = (&outcome["culprits"][0], metric(&outcome, "cpu")["change"].as_f64().unwrap());
    assert_near(change, 0.33, 0.12);
    assert_near(culprit["change"].as_f64().unwrap(), change, 0.1);
    let source = std::fs::read_to_string(culprit["file"].as_str().map(|file| format!("/{file}")).unwrap()).unwrap();
    assert!(source.lines().nth(culprit["line"].as_u64().unwrap() as usize - 1).unwrap().contains("the hot line"));
    assert!(metric(&outcome, "page-alloc")["verdict"] == "pass", "{said}");
    assert!(sandbox.read("out.md").contains("| parse&#95;row | cpu | +"));
    let junit = sandbox.read("out.xml");
    assert!(roxmltree::Document::parse(&junit).unwrap().descendants().any(|node| node.has_tag_name("failure")));
    let graph = sandbox.svg("memprof-gate/cpu-change.svg");
    assert!(graph.frames.iter().any(|frame| frame.name.ends_with("parse_row") && frame.is_red()), "{graph:?}");

    let (swapped, said) = sandbox.gate("", "--against 'job-refactored 0.3 0.4' -- job 0.3");
    assert_eq!(swapped["verdict"], "pass", "{said}");
    assert_near((1.0 + change) * (1.0 + metric(&swapped, "cpu")["change"].as_f64().unwrap()), 1.0, 0.1);
}

#[test]
fn more_memory_is_named_but_a_few_kilobytes_fail_nothing() {
    let sandbox = Sandbox::default();
    let (outcome, said) = sandbox.gate("", "--heap --threshold cpu=50% --against 'job 0.5' -- job 0.5 0 0.05");
    for name in ["page-alloc", "heap-alloc"] {
        assert_near(metric(&outcome, name)["change"].as_f64().unwrap(), 0.05, 0.005);
        assert_eq!(culprits(&outcome, name), ["build_index"], "{said}");
    }
    // A tenth more, of next to nothing.
    let (outcome, said) = sandbox.gate("", "--heap --threshold cpu=50% --against 'job 0.01' -- job 0.01 0 0.1");
    assert!(
        outcome["verdict"] == "pass" && metric(&outcome, "heap-alloc")["change"].as_f64().unwrap() > 0.09,
        "{said}"
    );
    assert!(metric(&outcome, "peak-memory")["after"].as_f64().unwrap() < 3e6, "memprof's own memory is in it: {said}");
}

#[test]
fn budgets_and_wall_time_are_gated_on_request() {
    let verdict =
        |arguments: &str| Sandbox::default().gate("", &format!("--threshold cpu=90% {arguments}")).0["verdict"].clone();
    assert_eq!(verdict("--budget peak-memory=8M --against 'job 0.1' -- job 0.1"), "pass");
    assert_eq!(verdict("--budget peak-memory=3M --against 'job 0.1' -- job 0.1"), "regression");
    assert_eq!(verdict("--against 'sleep 0.01' -- sleep 0.03"), "pass");
    assert_eq!(verdict("--wall --max-time 2s --against 'sleep 0.01' -- sleep 0.03"), "regression");
    let (outcome, said) = Sandbox::default().gate("", "--threshold 500% --against 'sleep 0.01' -- sleep 0.2");
    assert!(outcome["verdict"] == "pass" && said.contains("warning: wall time"), "{said}");
}

#[test]
fn too_little_time_is_inconclusive_and_says_what_would_settle_it() {
    let (outcome, said) = Sandbox::default().gate("", "--max-time 0.3s --against 'job 0.5' -- job 0.1");
    assert!(outcome["verdict"] == "inconclusive" && said.contains("too few. Try --max-time"), "{said}");
}

#[test]
fn a_command_that_fails_or_hangs_is_an_error_with_the_end_of_its_output() {
    let sandbox = Sandbox::default();
    let failed = sandbox.try_run("memprof gate --against true -- 'seq 5000; echo broken >&2; exit 7'");
    assert!(
        failed.code == 2 && failed.stderr.contains("exit status: 7") && failed.stderr.ends_with("| 5000\n  | broken\n"),
        "{failed:?}"
    );
    let hung =
        sandbox.try_run("memprof gate --timeout 200ms --against 'sleep 100 & echo $! > pid; echo stuck; wait' -- true");
    assert!(hung.code == 2 && hung.stderr.contains("--timeout") && hung.stderr.contains("stuck"), "{hung:?}");
    sandbox.run("! test -d /proc/$(cat pid) || exit 1");
    sandbox.refuses("memprof gate -- true", &["--against"]);
    sandbox.refuses("memprof gate --budget heap-alloc=1M --against true -- true", &["--heap"]);
}

#[test]
fn without_privileges_it_still_decides() {
    let sandbox = Sandbox::default();
    sandbox.run("cp $MEMPROF $W/job $W/as-nobody .");
    let gate = |new: &str| {
        sandbox.gate("./as-nobody , env PATH=.", &format!("--threshold cpu=15% --against 'job 0.3' -- {new}"))
    };
    let (outcome, said) = gate(&format!("{SLOWER} 0.1"));
    assert!(
        outcome["verdict"] == "regression" && outcome["culprits"] == json!([]) && said.contains("Culprits and"),
        "{said}"
    );
    assert_near(metric(&outcome, "page-faults")["change"].as_f64().unwrap(), 0.1, 0.01);
    assert_eq!(gate("job 0.3").0["verdict"], "pass");
}

#[test]
fn a_baseline_from_another_machine_judges_bytes_but_not_time() {
    let sandbox = Sandbox::default();
    sandbox.run("memprof gate --save here.json -- job 0.3");
    let (outcome, said) = sandbox.gate("", "--baseline here.json -- job 0.3 3");
    assert_eq!(culprits(&outcome, "cpu"), ["parse_row"], "{said}");
    for factor in [0.25, 4.0] {
        let mut baseline: Value = serde_json::from_str(&sandbox.read("here.json")).unwrap();
        let saved = &mut baseline["benchmarks"]["command"];
        saved["machine"]["processor"] = json!("another");
        for run in saved["runs"].as_array_mut().unwrap() {
            run["cpu"] = json!((run["cpu"].as_f64().unwrap() * factor) as u64);
        }
        sandbox.write("there.json", baseline.to_string());
        let (outcome, said) = sandbox.gate("", "--baseline there.json -- job 0.3");
        assert!(outcome["verdict"] == "inconclusive" && said.contains("another machine"), "{said}");
    }
    assert_eq!(sandbox.gate("", "--baseline there.json --budget cpu=2s -- job 0.3").0["verdict"], "pass");
    assert_eq!(culprits(&sandbox.gate("", "--baseline there.json -- job 0.3 0 0.1").0, "page-alloc"), ["build_index"]);
    sandbox.write("newer.json", r#"{"memprof_baseline": 99}"#);
    sandbox.refuses("memprof gate --baseline newer.json -- true", &["newer memprof"]);
}

#[test]
fn a_file_lists_several_benchmarks() {
    let sandbox = Sandbox::default();
    let file = format!(
        "\u{feff}threshold = '15%'\r\n[[benchmark]]\r\nname = 'same'\r\nsetup = 'echo 0.1 > size'\r\nprepare = 'echo >> runs'\r\n\
         command = 'job $(cat size)'\r\nagainst = 'job 0.1'\r\nthreshold = {{ cpu = '90%', page_alloc = '50%' }}\r\n\
         [[benchmark]]\r\nname = '<slower>'\r\ncommand = '{SLOWER}'\r\nagainst = 'job 0.3'\r\n"
    );
    sandbox.write("memprof.toml", &file);
    let (outcome, said) = sandbox.gate("", "--junit out.xml");
    let verdicts = [0, 1].map(|index| &outcome["benchmarks"][index]["verdict"]);
    assert!(verdicts == ["pass", "regression"] && outcome["culprits"][0]["benchmark"] == "<slower>", "{said}");
    assert_eq!(sandbox.read("runs").len() as u64, 2 + 2 * outcome["benchmarks"][0]["runs"].as_u64().unwrap());
    roxmltree::Document::parse(&sandbox.read("out.xml")).unwrap();
    assert_eq!(sandbox.gate("", "same").0["verdict"], "pass");
    sandbox.refuses("memprof gate sane", &["Did you mean `same`"]);
    for (from, to, words) in [
        ("prepare", "prepair", ["line 5", "`prepare`?"]),
        ("'15%'", "15", ["line 1", "3%"]),
        ("cpu =", "cpus =", ["line 8", "`cpu`?"]),
    ] {
        sandbox.write("memprof.toml", file.replace(from, to));
        sandbox.refuses("memprof gate", &words);
    }
}

#[test]
fn the_github_action_lints_and_only_warns_when_inconclusive() {
    let sandbox = Sandbox::default();
    sandbox.run(
        "git init -q .; mkdir -p .github/workflows memprof; cp -r $PROJECT/deploy memprof
         sed -n '/^on: pull_request/,/^```/p' $PROJECT/docs/gate.md | sed '$d' > .github/workflows/gate.yml
         $TOOLS/actionlint/bin/actionlint
         sed -i s/against:/agianst:/ .github/workflows/gate.yml; if $TOOLS/actionlint/bin/actionlint; then exit 1; fi",
    );
    let run = |arguments: &str| {
        sandbox.try_run(&format!(
            "GITHUB_STEP_SUMMARY=summary GITHUB_OUTPUT=output AGAINST='job 0.3' COMMAND='{SLOWER}' ARGUMENTS='{arguments}' \
             memprof/deploy/github-action/gate.sh"
        ))
    };
    assert!(run("--max-time 0.1s").succeeded().stdout.starts_with("::warning"));
    assert_eq!((run("").code, sandbox.read("output").as_str()), (1, "verdict=inconclusive\nverdict=regression\n"));
    assert!(sandbox.read("summary").contains("## memprof gate: regression"));
}
