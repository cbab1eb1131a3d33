//! Compiles the heap library, which memprof embeds.

use std::env::var;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=../memprof-heap/src");
    println!("cargo::rerun-if-changed=../memprof-common/src/heap.rs");
    let setting = |name: &str| var(name).unwrap_or_else(|_| panic!("cargo did not set {name}"));
    let mut rustc = Command::new(setting("RUSTC"));
    rustc.args(["../memprof-heap/src/lib.rs", "--edition=2024", "--crate-type=cdylib", "--crate-name=memprof_heap"]);
    rustc.args(["--target", &setting("TARGET"), "--out-dir", &setting("OUT_DIR")]);
    rustc.args([
        "-Copt-level=3",
        "-Cpanic=abort",
        "-Clto",
        "-Cstrip=debuginfo",
        "-Cforce-unwind-tables",
        "-Cforce-frame-pointers",
    ]);
    // It names no symbol versions and needs no start-up code, so it loads under musl and under any glibc.
    // Before 2.34, glibc kept `dlsym` in libdl. Calls between its own functions must stay inside it.
    rustc.arg("-Clink-args=-nostartfiles -Wl,-Bsymbolic-functions -Wl,--no-as-needed -l:libdl.so.2");
    rustc.args(var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    assert!(rustc.status().is_ok_and(|status| status.success()), "{rustc:?} failed");
}
