//! Runs agents in a PID namespace of their own, and reads what they write and what they push.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::{Background, Folded, Output, Sandbox};

/// `agent ARGUMENTS` starts one on the directory `d` and waits until it samples. `finish` ends it.
/// `loaded` says whether the kernel still has any of the BPF programs and maps in the file `ids`.
const FUNCTIONS: &str = r#"
await() { for _ in $(seq ${PATIENCE:-1500}); do eval "$1" && return; sleep 0.02; done; echo "never: $1"; cat log; exit 1; }
agent() { : > log; $AS memprof agent --dir d "$@" 2> log & A=$!; await 'grep -q started log'; }
finish() { kill $A; wait $A; }
windows() { await "[ \$(grep -c '\"window\"' log) -ge $1 ]"; }
loaded() { for kind in prog map; do bpftool $kind list | sed -n "s/^\([0-9]*\):.*/${kind}_id:\t\1/p"; done | grep -Fxf ids; }
now() { date -u +%Y-%m-%dT%H:%M:%S.%NZ; }
"#;

/// A script that has the functions above.
pub fn with_agent_functions(script: &str) -> String {
    format!("{FUNCTIONS}\n{script}")
}

impl Sandbox {
    /// Runs a script in which `-a` means only what it starts.
    #[track_caller]
    pub fn isolated(&self, script: &str) -> Output {
        self.write("isolated", with_agent_functions(script));
        self.run("unshare --pid --fork --kill-child --mount-proc sh -e isolated")
    }

    /// The latest agent's log lines of one kind.
    pub fn logged(&self, event: &str) -> Vec<Value> {
        self.read("log")
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap())
            .filter(|line| line["event"] == event)
            .collect()
    }

    /// Exports the directory `d` with these options.
    #[track_caller]
    pub fn windows(&self, options: &str) -> Folded {
        Folded::parse(&self.run(&format!("memprof export d --format folded {options}")).stdout)
    }

    /// Starts one of `tests/sinks`. Its address is then in the file `address`.
    pub fn sink(&self, command: &str) -> Background {
        self.start_ready(&format!("exec $TOOLS/sinks/{command} 2> sink.log"))
    }

    /// The profiles that a sink has decoded.
    pub fn received(&self) -> Vec<Value> {
        self.read("received").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Checks that the profiles of a type add up to exactly the stacks of an event of a source.
    #[track_caller]
    pub fn assert_received(&self, kind: &str, source: &str, event: &str) {
        let (mut received, mut expected) = (BTreeMap::<String, f64>::new(), BTreeMap::<String, f64>::new());
        for profile in self.received().iter().filter(|profile| profile["type"] == kind) {
            for (stack, value) in profile["stacks"].as_object().unwrap().iter().filter(|(_, value)| *value != 0) {
                *received.entry(stack.clone()).or_default() += value.as_f64().unwrap();
            }
        }
        for (frames, value) in
            Folded::parse(&self.run(&format!("memprof export {source} --format folded -e {event}")).stdout).0
        {
            let stack = ["_[k]", "_[i]", "_[j]"].iter().fold(frames.join(";"), |stack, mark| stack.replace(mark, ""));
            *expected.entry(stack).or_default() += value;
        }
        let differing = expected.iter().find(|&(stack, value)| received.get(stack) != Some(value));
        assert!(
            received == expected && !expected.is_empty(),
            "{kind}: {differing:?}, of {} and {}",
            expected.len(),
            received.len()
        );
    }
}
