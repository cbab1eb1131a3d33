//! Reads what perf recorded.

use std::collections::HashMap;

use memprof_tests::Sandbox;

pub struct Frame {
    /// In the file, for user code.
    pub address: u64,
    pub symbol: String,
    pub file: String,
}

/// Each sample's frames, innermost first.
pub fn samples(sandbox: &Sandbox, options: &str) -> Vec<Vec<Frame>> {
    let text = sandbox
        .run(&format!("perf script -i perf.data --no-inline --max-stack 4096 -F comm,ip,sym,dso {options}"))
        .stdout;
    let frame = |line: &str| {
        let (address, rest) = line.trim().split_once(' ')?;
        let (symbol, file) = rest.strip_suffix(')')?.rsplit_once(" (")?;
        Some(Frame {
            address: u64::from_str_radix(address, 16).ok()?,
            symbol: symbol.to_owned(),
            file: file.to_owned(),
        })
    };
    text.split("\n\n")
        .filter(|sample| !sample.trim().is_empty())
        .map(|sample| sample.lines().skip(1).filter_map(frame).collect())
        .collect()
}

/// By memprof's definition. A stripped program's entry has no name, but the function that it calls has.
pub fn is_whole(frames: &[Frame]) -> bool {
    let is_start = |frame: &Frame| {
        ["_start", "_dl_start", "__libc_start_main", "clone"].iter().any(|name| {
            frame.symbol.starts_with(name)
                || frame.symbol.trim_start_matches("__GI_").trim_start_matches('_').starts_with(name)
        })
    };
    let has_no_user_stack =
        |frame: &Frame| ["bprm_execve", "do_exit"].iter().any(|name| frame.symbol.starts_with(name));
    frames.iter().rev().take(3).any(is_start) || frames.iter().any(has_no_user_stack)
}

/// What binutils says of a file's functions, to match perf's names with memprof's.
#[derive(Default)]
pub struct Functions {
    starts: Vec<u64>,
    exported: HashMap<u64, Vec<String>>,
}

impl Functions {
    pub fn read(sandbox: &Sandbox, file: &str) -> Self {
        let hex = |text: &str| u64::from_str_radix(text, 16).ok();
        let frames =
            sandbox.try_run(&format!("readelf --debug-dump=frames,no-follow-links '{file}' | grep FDE")).stdout;
        let mut starts: Vec<_> =
            frames.lines().filter_map(|line| hex(line.split_once("pc=")?.1.split_once("..")?.0)).collect();
        starts.sort_unstable();
        let mut exported = HashMap::<u64, Vec<String>>::new();
        let script = format!(
            "nm -D --defined-only --without-symbol-versions '{file}'
             nm --defined-only /usr/lib/debug/.build-id/$(readelf -n '{file}' | sed -n 's|.*Build ID: \\(..\\)|\\1/|p').debug"
        );
        for line in sandbox.try_run(&script).stdout.lines() {
            let words: Vec<_> = line.split(' ').collect();
            exported.entry(hex(words[0]).unwrap()).or_default().push(words[2].to_owned());
        }
        Self { starts, exported }
    }

    /// Every name that the function around a frame may go by.
    pub fn aliases(&self, frame: &Frame) -> Vec<String> {
        let plain = frame.symbol.trim_start_matches("__vdso_").split(['.', '@']).next().unwrap();
        let mut names = vec![plain.to_owned(), format!("{}_[k]", frame.symbol), frame.symbol.clone()];
        if let Some(start) =
            self.starts.iter().rfind(|&&start| start <= frame.address).filter(|_| !frame.symbol.ends_with("@plt"))
        {
            names.insert(0, format!("{}+{start:#x}", frame.file.rsplit('/').next().unwrap()));
            names.extend(self.exported.get(start).cloned().unwrap_or_default());
        }
        names.retain(|name| !name.starts_with("[unknown]"));
        names
    }
}
