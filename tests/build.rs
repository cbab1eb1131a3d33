//! Compiles the workloads, for the machine that the tests will run on.

use std::env::var;
use std::process::Command;

/// Like a distribution's binaries, they have no frame pointers. Every call keeps its frame.
const FLAGS: &str =
    "-O2 -g -D_GNU_SOURCE -Wall -Wextra -Werror -pthread -fomit-frame-pointer -fno-optimize-sibling-calls -fno-ipa-icf";

/// Each program's name, its source, and its further flags.
const PROGRAMS: &[(&str, &str, &str)] = &[
    ("split", "split", ""),
    ("split-fp", "split", "-fno-omit-frame-pointer"),
    ("split-fixed", "split", "-no-pie"),
    ("split-static", "split", "-static"),
    ("split-stripped", "split", "-s -rdynamic"),
    ("stacks", "stacks", "-fno-builtin"),
    ("stacks-fp", "stacks", "-fno-builtin -fno-omit-frame-pointer"),
    ("pages", "pages", ""),
    ("lifecycle", "lifecycle", ""),
    ("libraries", "libraries", "-Wl,-rpath,$ORIGIN"),
    ("libfirst.so", "plugin", "-shared -fPIC -DNAME=first_work"),
    ("libother.so", "plugin", "-shared -fPIC -DNAME=other_work"),
    ("own-jit", "own_jit", ""),
    ("holding", "holding", "-fno-builtin"),
    ("heap-calls", "heap_calls", "-fno-builtin"),
    ("waiting", "waiting", ""),
    ("job", "job", "-fno-builtin"),
    ("job-refactored", "job", "-fno-builtin -DREFACTORED"),
    ("leaky", "leaky", ""),
    ("libown-samples.so", "own_samples", "-shared -fPIC"),
    ("as-nobody", "as_nobody", ""),
];

fn main() {
    println!("cargo::rerun-if-changed=workloads");
    let (out, is_native) = (var("OUT_DIR").unwrap(), var("HOST") == var("TARGET"));
    let compiler =
        if is_native { "gcc".to_owned() } else { format!("{}-linux-gnu-gcc", var("CARGO_CFG_TARGET_ARCH").unwrap()) };
    for (name, source, flags) in PROGRAMS {
        let mut command = Command::new(&compiler);
        command.args(FLAGS.split(' ')).args(flags.split_whitespace()).arg(format!("workloads/{source}.c"));
        assert!(command.arg("-o").arg(format!("{out}/{name}")).status().unwrap().success(), "{command:?}");
    }
    println!("cargo::rustc-env=WORKLOAD_FLAGS={FLAGS}");
}
