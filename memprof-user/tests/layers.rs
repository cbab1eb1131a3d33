//! Data flows one way: a module imports only those that are listed for it.

use std::collections::BTreeSet;
use std::path::Path;

use regex_lite::Regex;

const BELOW_CAPTURE: &str = "model sys procfs bpf process unwind symbols runtimes spelling";
/// `procfs` and `sys` are the machine, which the workflows read and write themselves.
const FROM_CAPTURE: &str = "capture model store analysis render push procfs sys spelling";

fn allowed(module: &str) -> String {
    match module {
        "model" | "sys" | "procfs" | "spelling" => "",
        "bpf" => "sys",
        "process" => "sys procfs",
        "unwind" => "process",
        "symbols" => "sys process model",
        "runtimes" => "sys procfs process model",
        "capture" => BELOW_CAPTURE,
        "store" => "model sys",
        "analysis" => "model",
        "render" => "model analysis",
        "push" => "model render store procfs",
        "agent" | "gate" | "experiment" => FROM_CAPTURE,
        // Readers name what had no name, and the symbol worker is a verb.
        "cli" => return format!("agent gate experiment symbols {FROM_CAPTURE}"),
        _ => panic!("{module} has no place among the layers yet"),
    }
    .to_owned()
}

/// The modules that some source names, alone or in a group, after `crate::`.
fn imports(source: &str) -> BTreeSet<String> {
    let (paths, first) =
        (Regex::new(r"\bcrate::(\w+|\{[^;]*\})").unwrap(), Regex::new(r"(?:^|^\{|,)\s*([a-z_]+)").unwrap());
    let names = |path: &str| first.captures_iter(path).map(|found| found[1].to_owned()).collect::<Vec<_>>();
    paths.captures_iter(source).flat_map(|found| names(&found[1])).collect()
}

#[test]
fn no_module_imports_one_that_comes_after_it() {
    assert_eq!(imports("use crate::{a, b::C};\ncrate::d::e()"), ["a", "b", "d"].map(str::to_owned).into());
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let files = walkdir::WalkDir::new(&root).into_iter().map(|entry| entry.unwrap().into_path());
    let mut wrong = Vec::new();
    for file in files.filter(|file| file.extension().is_some_and(|extension| extension == "rs")) {
        let module =
            file.strip_prefix(&root).unwrap().with_extension("").iter().next().unwrap().to_str().unwrap().to_owned();
        if module != "lib" && module != "main" {
            let (allowed, used) =
                (format!("{module} {}", allowed(&module)), imports(&std::fs::read_to_string(&file).unwrap()));
            wrong.extend(
                used.into_iter()
                    .filter(|used| !allowed.split(' ').any(|name| name == used))
                    .map(|used| (file.clone(), used)),
            );
        }
    }
    assert_eq!(wrong, []);
}
