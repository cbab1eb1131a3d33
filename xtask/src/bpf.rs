//! `cargo xtask bpf`: builds the BPF object, which is committed so that building memprof needs only stable Rust.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};
use xshell::{Shell, cmd};

use crate::{target_directory, tools, workspace};

const OBJECT: &str = "memprof-user/bpf/memprof.bpf.o";
/// A digest of the object together with what it was built from.
const STAMP: &str = "memprof-user/bpf/memprof.bpf.sha256";
const TARGET: &str = "bpfel-unknown-none";

pub fn build(shell: &Shell) -> Result<()> {
    tools::rust_source(shell)?;
    tools::debian_packages(shell, &["llvm"])?;
    let cargo_home =
        std::env::var_os("CARGO_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cargo")));
    let registries = shell.read_dir(cargo_home.context("cargo has no home")?.join("registry/src"))?;
    let sysroot = PathBuf::from(cmd!(shell, "rustc --print sysroot").read()?);
    // BTF keeps the path of every source file, and none of this machine's may stay in it.
    let prefixes = [(workspace().to_owned(), "memprof"), (sysroot, "rust")]
        .into_iter()
        .chain(registries.into_iter().map(|path| (path, "crates")));
    let mut flags: Vec<_> =
        prefixes.map(|(path, name)| format!("--remap-path-prefix={}={name}", path.display())).collect();
    flags.push(format!("-Clinker={}", tools::bpf_linker(shell)?.display()));
    // The programs use nothing that depends on the architecture named here.
    flags.extend([r#"--cfg=bpf_target_arch="x86_64""#, "-Clink-arg=--btf", "-Ctarget-cpu=v3"].map(str::to_owned));

    let directory = target_directory().join("bpf-build");
    cmd!(
        shell,
        "cargo build --locked -p memprof-ebpf --profile bpf --target {TARGET} -Zbuild-std=core --target-dir {directory}"
    )
    .env("RUSTC_BOOTSTRAP", "1")
    .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
    .run()?;
    cmd!(shell, "llvm-strip --strip-debug -o {OBJECT} {directory}/{TARGET}/bpf/memprof-ebpf").run()?;
    Ok(shell.write_file(STAMP, digest(workspace())?)?)
}

fn digest(workspace: &Path) -> Result<String> {
    let mut files = vec![workspace.join(OBJECT)];
    for package in ["memprof-common", "memprof-ebpf"].map(|package| workspace.join(package)) {
        files.push(package.join("Cargo.toml"));
        for entry in std::fs::read_dir(package.join("src"))? {
            files.push(entry?.path());
        }
    }
    files.sort();
    let mut digest = Sha256::new();
    for file in files {
        digest.update(std::fs::read(file)?);
    }
    Ok(format!("{:x}\n", digest.finalize()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_object_is_built_from_these_sources() {
        let stamp = std::fs::read_to_string(workspace().join(STAMP)).unwrap();
        assert_eq!(stamp, digest(workspace()).unwrap(), "the BPF object is stale: run `cargo xtask bpf`");
    }

    #[test]
    fn the_object_holds_no_path_of_the_machine_that_built_it() {
        let object = std::fs::read(workspace().join(OBJECT)).unwrap();
        let strings = object.split(|&byte| byte == 0).filter_map(|bytes| str::from_utf8(bytes).ok());
        let paths: Vec<_> = strings.filter(|text| text.ends_with(".rs")).collect();
        assert!(paths.iter().any(|path| path.ends_with("memprof-ebpf/src/stack.rs")), "{paths:?}");
        assert!(paths.iter().all(|path| !path.starts_with('/') && !path.contains("registry")), "{paths:?}");
    }
}
