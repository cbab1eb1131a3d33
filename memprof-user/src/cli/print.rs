//! Where memprof's words and results go.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::Path;

use anyhow::{Result, anyhow};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::sys::output::{Destination, ORDINARY};

/// memprof's own words go to standard error, so that a profiled command's output stays its own.
pub fn say(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

/// It shows on a terminal only, until it is dropped.
pub fn spinner() -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {elapsed} {msg}").expect("it is valid");
    ProgressBar::new_spinner().with_style(style).with_finish(ProgressFinish::AndClear)
}

pub fn is_standard_output(path: &Path) -> bool {
    path == Path::new("-") || path == Path::new("/dev/stdout")
}

/// Writes a result to a file, or to standard output. A reader that has seen enough is no error.
pub fn deliver(file: Option<&Path>, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    if let Some(path) = file.filter(|path| !is_standard_output(path)) {
        let (destination, mut bytes) = (Destination::prepare(path)?, Vec::new());
        write(&mut bytes)?;
        return destination.write(ORDINARY, &bytes);
    }
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(anyhow!("cannot write to standard output: {error}")),
        _ => Ok(()),
    }
}

pub fn text(file: Option<&Path>, text: &str) -> Result<()> {
    deliver(file, |out| out.write_all(text.as_bytes()))
}

pub fn json(value: &impl serde::Serialize) -> Result<()> {
    text(None, &(serde_json::to_string_pretty(value)? + "\n"))
}
