//! `cargo xtask fuzz`: runs libFuzzer on one of the parsers. What it finds is left in `target/fuzz`.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{build, target_directory, tools};

/// Only memprof's own code is instrumented. It gets overflow checks, too.
const WRAPPER: &str = r#"#!/bin/sh
case "$*" in *"--crate-name memprof "* | *"--crate-name fuzz "*)
    exec "$@" -Coverflow-checks -Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=3 \
        -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
        -Cllvm-args=-sanitizer-coverage-trace-compares -Clink-arg="$LIBFUZZER" -Clink-arg=-lstdc++ -Clink-arg=-lm -Clink-arg=-lc
esac
exec "$@"
"#;
const SEEDS: &str = r#"
mkdir -p recording folded pprof trace go perf-map
for file in $FIXTURES/recording.memprof $FIXTURES/agent/*.memprof; do tail -c +25 $file | zstd -d > recording/$(basename $file); done
$MEMPROF export $FIXTURES/recording.memprof --format folded | head -c 3000 | sed '$d' > folded/seed
$MEMPROF export $FIXTURES/recording.memprof --format pprof | gzip -d > pprof/seed
echo '{"traceEvents": [{"ph": "X", "ts": 1000, "dur": 9e5, "pid": 1, "name": "a"}], "other": {}}' > trace/object
printf '[{"ph": "B", "ts": 1000000.5},\n{"ph": "E", "ts": 1900000},' > trace/array
printf '1000 100 first\n0x1080 0x10 two words\n' > perf-map/seed
printf '\10\0\0\0\377\377\0\0' > go/seed
"#;

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_parser = ["recording", "folded", "pprof", "trace", "go", "perf-map"])]
    parser: String,
    #[arg(long, default_value = "600")]
    seconds: String,
}

pub fn run(shell: &Shell, Args { parser, seconds }: &Args) -> Result<()> {
    tools::debian_packages(shell, &["libclang-rt-14-dev", "zstd"])?;
    let (directory, memprof) =
        (target_directory().join("fuzz"), build::product(shell, None)?.executable("memprof")?.clone());
    let (wrapper, program, harness) =
        (directory.join("wrapper"), directory.join("go-program"), directory.join("harness"));
    shell.write_file(&wrapper, WRAPPER)?;
    cmd!(shell, "chmod +x {wrapper}").run()?;
    let library = cmd!(shell, "find /usr/lib/llvm-14 -name")
        .arg(format!("libclang_rt.fuzzer-{}.a", std::env::consts::ARCH))
        .read()?;
    let build = cmd!(shell, "cargo build --release --locked -p memprof-tests --features fuzz --bin fuzz");
    build.env("RUSTC_WORKSPACE_WRAPPER", &wrapper).env("LIBFUZZER", library).run()?;
    shell.copy_file(target_directory().join("release/fuzz"), &harness)?;
    cmd!(shell, "go build -C tests/workloads/go -buildvcs=false -o {program} ./pure").run()?;
    let (fixtures, _inside) = (shell.current_dir().join("tests/fixtures/format-1"), shell.push_dir(&directory));
    cmd!(shell, "sh -ec {SEEDS}").env("MEMPROF", memprof).env("FIXTURES", fixtures).quiet().run()?;
    let fuzz = cmd!(
        shell,
        "{harness} -max_total_time={seconds} -timeout=10 -max_len=30000 -artifact_prefix={parser}- {parser}"
    );
    Ok(fuzz.env("PARSER", parser).env("GO_PROGRAM", program).run()?)
}
