//! Fetches a kernel and busybox for a guest from the machine's own Debian sources, without installing them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::tools;

pub struct Packages {
    pub kernel: PathBuf,
    pub busybox: PathBuf,
    /// Uncompressed.
    pub overlay_module: PathBuf,
}

pub fn unpack(shell: &Shell, architecture: &str, series: &str) -> Result<Packages> {
    let directory = tools::directory().join(format!("guest-{architecture}-{series}"));
    let [kernel, busybox, overlay_module] = ["vmlinuz", "busybox", "overlay.ko"].map(|name| directory.join(name));
    if !kernel.exists() {
        let scratch = shell.create_temp_dir()?;
        let root = download(shell, scratch.path(), architecture, series)?;
        let find = |name: &str| {
            cmd!(shell, "find {root} -type f -name {name} -path *bin/* -o -type f -name {name} -not -name busybox")
                .read()
        };
        shell.create_dir(&directory)?;
        shell.copy_file(find("busybox")?, &busybox)?;
        let module = find("overlay.ko*")?;
        shell.write_file(&overlay_module, cmd!(shell, "xz --decompress --force --stdout {module}").output()?.stdout)?;
        shell.copy_file(find("vmlinuz-*")?, &kernel)?;
    }
    Ok(Packages { kernel, busybox, overlay_module })
}

/// Returns the directory that the packages are unpacked in.
fn download(shell: &Shell, scratch: &Path, architecture: &str, series: &str) -> Result<PathBuf> {
    shell.create_dir(scratch.join("lists/partial"))?;
    shell.write_file(scratch.join("status"), "")?;
    // State of its own, so that apt can look at another architecture and needs no root.
    let options = [
        format!("APT::Architecture={architecture}"),
        format!("APT::Architectures={architecture}"),
        format!("Dir::State::Lists={}/lists", scratch.display()),
        format!("Dir::State::status={}/status", scratch.display()),
        format!("Dir::Cache={}", scratch.display()),
        "APT::Sandbox::User=".to_owned(),
    ];
    let options = &options.map(|option| format!("-o{option}"));
    let _inside = shell.push_dir(scratch);
    // A source without this architecture must not stop the others.
    cmd!(shell, "apt-get {options...} -qq update").ignore_status().run()?;
    // The exact names change with every update.
    let pattern = format!(r"^linux-image-{}\.[0-9].*-cloud-{architecture}-unsigned$", series.replace('.', r"\."));
    let found = cmd!(shell, "apt-cache {options...} search --names-only {pattern}").read()?;
    let numbers = |name: &&str| {
        name.split(|c: char| !c.is_ascii_digit()).filter_map(|number| number.parse().ok()).collect::<Vec<u32>>()
    };
    let newest = found.lines().filter_map(|line| line.split(' ').next()).max_by_key(numbers);
    let kernel = newest.with_context(|| {
        format!("apt has no Linux {series} for {architecture}: this needs Debian 12 with its security updates")
    })?;
    cmd!(shell, "apt-get {options...} -qq download {kernel} busybox-static").run()?;
    for package in
        shell.read_dir(".")?.into_iter().filter(|path| path.extension().is_some_and(|extension| extension == "deb"))
    {
        cmd!(shell, "dpkg -x {package} root").run()?;
    }
    Ok(scratch.join("root"))
}
