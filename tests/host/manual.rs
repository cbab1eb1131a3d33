//! Runs the manual's commands and settings files, with stand-ins for the programs, places and times that it imagines.

use memprof_tests::Sandbox;

const WORLD: &str = r#"
mkdir -p old new build/debug-files .local/share/bash-completion/completions; export HOME=$PWD
for program in old/parser new/parser parser; do printf '#!/bin/sh\nexec job 0.6\n' | install /dev/stdin $program; done
cp $W/leaky old/server; printf '#!/bin/sh\nsleep 0.05; awk -f leak.awk; exec old/server 0.8 600\n' | install /dev/stdin server
echo "BEGIN { for (i = 0; i < 200000; i++) kept[i] = i }" > leak.awk;  echo 'for (let i = 0; i < 3e8; i++);' > app.js
agent --window 300ms --max-cpu 50%; sleep 0.5; now > middle; ./server; finish
memprof record -- split 0.5; for name in one yesterday host before after; do cp recording.memprof $name.memprof; done
sleep 1000 & idle=$!
sudo() {
    case $2 in
        agent) timeout --preserve-status -s INT 1.5 "$@";;
        gate) shift 2; memprof gate --max-time 4s "$@" || [ $? != 2 ];;
        *) "$@";;
    esac
}
man() { grep -q '^.TH'; }
set -x
"#;
const STAND_INS: [(&str, &str); 13] = [
    ("-d 30s", "-d 300ms"),
    ("-d 1m", "-d 300ms"),
    ("30s", "200ms"),
    ("4242", "$idle"),
    ("--dir /var/lib/memprof", "--dir other"),
    ("/var/lib/memprof", "d"),
    ("/usr/local/lib", "$PWD"),
    ("03:10", "$(date -d -9min +%H:%M)"),
    ("03:15", "$(date -d +2min +%H:%M)"),
    ("until 1h", "until $(cat middle)"),
    ("localhost:4040", "$(cat pyroscope)"),
    ("localhost:4318", "$(cat otlp)"),
    // An operator would not be so quick.
    ("server &", "server & sleep 0.2"),
];

fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    page.split("```").skip(1).step_by(2).filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

#[test]
fn its_commands_and_settings_work() {
    let (sandbox, mut sinks) = (Sandbox::default(), Vec::new());
    for name in ["pyroscope", "otlp"] {
        sinks.push(sandbox.sink(name));
        sandbox.run(&format!("mv address {name}"));
    }
    let manual = sandbox.run("cat $PROJECT/README.md $PROJECT/docs/*.md").stdout;
    // This test is run by those of cargo, and `tests/counters` has the counters for CPI.
    let can_run = |line: &&str| !line.starts_with("cargo xtask") && !line.contains("--cpi");
    let commands: Vec<_> = blocks(&manual, "sh").into_iter().flat_map(str::lines).filter(can_run).collect();
    assert!(commands.len() > 40, "{commands:?}");
    let script = STAND_INS.iter().fold(commands.join("\n"), |script, (imagined, real)| script.replace(imagined, real));
    let [agent, gate] = blocks(&manual, "toml")[..] else { panic!("there are other settings files now") };
    sandbox.write("agent.toml", agent.replace(":9464", ":0").replace("/var/lib/memprof", "d"));
    sandbox.write("memprof.toml", gate);
    sandbox.isolated(&format!("{WORLD}{script}\nsudo memprof agent --config agent.toml; sudo memprof gate"));
}

#[test]
fn its_links_lead_somewhere() {
    let sandbox = Sandbox::default();
    let links = sandbox.run(r"cd $PROJECT; grep -oP '\]\(\K[^):]+(?=\))' README.md docs/*.md").stdout;
    assert!(links.lines().count() > 30);
    for (page, link) in links.lines().map(|line| line.split_once(':').unwrap()) {
        let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
        let page = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(page);
        let target = std::fs::read(if file.is_empty() { page } else { page.with_file_name(file) }).expect(link);
        let anchor_of = |heading: &str| {
            heading.to_lowercase().replace(' ', "-").replace(|c: char| !c.is_alphanumeric() && c != '-', "")
        };
        let text = String::from_utf8_lossy(&target);
        let mut headings = text.lines().filter(|line| line.starts_with('#')).filter_map(|line| line.split_once(' '));
        assert!(anchor.is_empty() || headings.any(|(_, heading)| anchor_of(heading) == anchor), "{link}");
    }
}
