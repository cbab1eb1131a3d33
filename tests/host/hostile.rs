//! Past its limit, each input is refused quickly and in little memory.

use memprof_tests::Sandbox;

#[track_caller]
fn refuses(sandbox: &Sandbox, arguments: &str, words: &[&str]) {
    sandbox.refuses(&format!("ulimit -d 300000; ulimit -t 5; timeout 30 memprof {arguments}"), words);
}

/// A recording whose header and checksum are right.
fn write_recording(sandbox: &Sandbox, body: &[u8]) {
    let header =
        [&b"MEMPROF\n\x01\0\0\0"[..], &(body.len() as u64).to_le_bytes(), &crc32fast::hash(body).to_le_bytes()];
    sandbox.write("input", [&header.concat(), body].concat());
}

#[test]
fn decompression_bombs_and_huge_files() {
    let sandbox = Sandbox::default();
    sandbox.run(
        "head -c 64M /dev/zero | gzip -1 > part; for _ in $(seq 300); do cat part; done > bomb; truncate -s 9G huge
         memprof record -e cpu -- true",
    );
    for file in ["bomb", "huge"] {
        refuses(&sandbox, &format!("top {file}"), &["more than 1 GiB"]);
        refuses(&sandbox, &format!("export recording.memprof --format chrome --into {file}"), &["more than 1 GiB"]);
        refuses(&sandbox, &format!("gate --baseline {file} -- true"), &["more than 1 GiB"]);
    }
    refuses(&sandbox, "gate --config part", &["part", "1 MiB"]);
    // A zstd frame that says it holds 64 GiB, in runs of one byte.
    let frame = [&b"\x28\xb5\x2f\xfd\xc0\x50"[..], &(64_u64 << 30).to_le_bytes(), &b"\x02\x00\x10\x00".repeat(1 << 19)];
    write_recording(&sandbox, &frame.concat());
    refuses(&sandbox, "info input", &["more than 1 GiB"]);
}

#[test]
fn tables_that_are_too_long_and_nesting_that_is_too_deep() {
    let sandbox = Sandbox::default();
    let nested = [&b"\x81\xa1x"[..], &[0x91; 1_000_000]].concat();
    for (body, word) in [(&b"\x81\xa7samples\x96\xdd\xff\xff\xff\xff"[..], "at most 64000000 rows"), (&nested, "depth")]
    {
        write_recording(&sandbox, &zstd::bulk::compress(body, 1).unwrap());
        refuses(&sandbox, "info input", &[word]);
    }
    let stack = |depth: usize| format!("{}f 1\n", "f;".repeat(depth - 1));
    sandbox.write("input", stack(5_000_000));
    refuses(&sandbox, "flamegraph input", &["65,536"]);
    sandbox.write("input", stack(65_536));
    sandbox.run("ulimit -d 1000000; ulimit -t 10; memprof report input; memprof export input --format pprof > pprof; memprof top pprof");
    sandbox.run("memprof record -e cpu -- true");
    sandbox.write("input", "[".repeat(5_000_000));
    refuses(&sandbox, "export recording.memprof --format chrome --into input", &["input"]);
    refuses(&sandbox, "gate --baseline input -- true", &["input"]);
    sandbox.write("input", format!("threshold = {}", "[".repeat(500_000)));
    refuses(&sandbox, "gate --config input", &["input", "line 1"]);
}
