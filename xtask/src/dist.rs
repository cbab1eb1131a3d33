//! `cargo xtask dist`: an archive for each architecture, with all that an installation needs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::{build, target_directory};

const COPIED: [&str; 7] = [
    "README.md",
    "CHANGELOG.md",
    "LICENSE-APACHE",
    "LICENSE-MIT",
    "docs",
    "deploy/memprof.service",
    "deploy/memprof.sysusers",
];

pub fn run(shell: &Shell) -> Result<()> {
    [None, Some(build::ARM64)]
        .into_iter()
        .try_for_each(|target| archive(shell, target).map(|path| println!("{}", path.display())))
}

/// For this machine, or for `target`.
pub fn archive(shell: &Shell, target: Option<&str>) -> Result<PathBuf> {
    let [own, wanted] = [None, target]
        .map(|target| Ok::<_, anyhow::Error>(build::product(shell, target)?.executable("memprof")?.clone()));
    let (own, wanted) = (own?, wanted?);
    let architecture = target.and_then(|target| target.split('-').next()).unwrap_or(std::env::consts::ARCH);
    let (name, scratch) =
        (format!("memprof-{}-{architecture}-linux", env!("CARGO_PKG_VERSION")), shell.create_temp_dir()?);
    let (parent, directory) = (scratch.path(), shell.create_dir(scratch.path().join(&name))?);
    cmd!(shell, "cp -r {wanted} {COPIED...} {directory}").quiet().run()?;
    let made = [
        ("memprof.1", "man"),
        ("completions/memprof", "completions bash"),
        ("completions/_memprof", "completions zsh"),
        ("completions/memprof.fish", "completions fish"),
    ];
    for (file, arguments) in made {
        shell.write_file(directory.join(file), cmd!(shell, "{own}").args(arguments.split(' ')).read()? + "\n")?;
    }
    shell.write_file(directory.join("THIRD-PARTY-LICENSES"), licences(shell, target)?)?;
    let archive = shell.create_dir(target_directory().join("dist"))?.join(format!("{name}.tar.gz"));
    cmd!(shell, "tar --owner=0 --group=0 --sort=name -czf {archive} -C {parent} {name}").quiet().run()?;
    Ok(archive)
}

/// Every crate in the binary with its licence, and each different text once.
fn licences(shell: &Shell, target: Option<&str>) -> Result<String> {
    let platform = target.unwrap_or("host-tuple");
    let format = "{p}";
    let tree =
        cmd!(shell, "cargo tree --locked -p memprof -e normal --prefix none --target {platform} --format {format}")
            .read()?;
    let used: BTreeSet<_> = tree.lines().map(|line| line.split(' ').take(2).collect::<Vec<_>>().join(" ")).collect();
    let metadata: Value = serde_json::from_str(
        &cmd!(shell, "cargo metadata --locked --format-version 1 --filter-platform {platform}").read()?,
    )?;
    let (mut list, mut texts) = (String::new(), BTreeMap::<String, Vec<String>>::new());
    for package in metadata["packages"].as_array().context("cargo listed no packages")? {
        let field = |name: &str| package[name].as_str().unwrap_or_default();
        let name = format!("{} v{}", field("name"), field("version"));
        if used.contains(&name) && !package["source"].is_null() {
            list += &format!("{name}: {} {}\n", field("license"), field("repository"));
            let directory = Path::new(field("manifest_path")).with_file_name("");
            let patterns = "-iname licen[cs]e* -o -iname copying* -o -iname notice*".split(' ');
            for file in cmd!(shell, "find {directory} -maxdepth 3 -type f ( {patterns...} )").read()?.lines() {
                texts
                    .entry(String::from_utf8_lossy(&shell.read_binary_file(file)?).into_owned())
                    .or_default()
                    .push(name.clone());
            }
        }
    }
    Ok(list
        + &texts.iter().map(|(text, names)| format!("\n======== {}\n\n{text}", names.join(", "))).collect::<String>())
}
