//! Runs a benchmark's commands, every one in the same way.

use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};

use anyhow::{Context, Result, bail};
use tokio::time::timeout;

use super::Benchmark;
use crate::capture::{Capture, Signals, Tally, Window, Woken};
use crate::model::gate::{Measured, Metric};
use crate::render::text::printable;
use crate::sys::run::{Running, Usage};

const OUTPUT_BYTES_SHOWN: i64 = 2000;
const OUTPUT_LINES_SHOWN: usize = 15;
const GATHER_EVERY: std::time::Duration = std::time::Duration::from_millis(200);
const INTERRUPTED: &str = "interrupted before there was a verdict";

/// What counts pages and the heap, where BPF may be used.
pub struct Meter(Option<Tally>);

impl Meter {
    /// With a line on what is missing, if anything is.
    pub fn start(with_heap: bool) -> (Self, Vec<String>) {
        match Tally::start(with_heap) {
            Ok(tally) => (Self(Some(tally)), Vec::new()),
            Err(error) => {
                log::debug!("{error:#}");
                let heap = if with_heap { ", the heap" } else { "" };
                let note = format!(
                    "BPF is not available, so page faults stand in for pages. Culprits{heap} and bytes of pages need \
                     root, or a privileged container; `memprof doctor` says what is missing"
                );
                (Self(None), vec![note])
            }
        }
    }

    pub fn is_privileged(&self) -> bool {
        self.0.is_some()
    }
}

pub struct Runner<'a> {
    pub benchmark: &'a Benchmark,
    signals: &'a mut Signals,
}

/// A command that has been started, and the file that its output goes to.
struct Started<'a> {
    script: &'a str,
    running: Running,
    output: File,
}

impl<'a> Runner<'a> {
    pub async fn set_up(benchmark: &'a Benchmark, signals: &'a mut Signals) -> Result<Self> {
        let mut runner = Self { benchmark, signals };
        runner.run_unmeasured(benchmark.setup.as_deref()).await?;
        Ok(runner)
    }

    pub async fn measure(&mut self, script: &str, Meter(tally): &mut Meter) -> Result<Measured> {
        self.run_unmeasured(self.benchmark.prepare.as_deref()).await?;
        tally.as_mut().map(Tally::take);
        let usage = self.run(script, tally.as_mut()).await?;
        let totals = tally.as_mut().map(Tally::take);
        let heap = totals.and_then(|totals| totals.heap);
        let values = [
            (Metric::Cpu, Some(usage.cpu_ns)),
            (Metric::Instructions, usage.instructions),
            (Metric::Cycles, usage.cycles),
            (Metric::PageAlloc, totals.map(|totals| totals.page_bytes)),
            (Metric::PageFaults, Some(usage.faults)),
            (Metric::PeakMemory, Some(usage.peak_rss_bytes)),
            (Metric::HeapAlloc, heap.map(|[bytes, _]| bytes)),
            (Metric::HeapAllocObjects, heap.map(|[_, blocks]| blocks)),
            (Metric::Wall, Some(usage.wall_ns)),
        ];
        Ok(values.into_iter().filter_map(|(metric, value)| Some((metric, value?))).collect())
    }

    /// One run, as a window of its own.
    pub async fn sample(&mut self, script: &str, capture: &mut Capture) -> Result<Window> {
        if let Some(prepare) = &self.benchmark.prepare {
            self.run_sampled(prepare, capture).await?;
        }
        capture.close_window(0);
        self.run_sampled(script, capture).await?;
        Ok(capture.close_window(0))
    }

    async fn run_sampled(&mut self, script: &str, capture: &mut Capture) -> Result<Usage> {
        let started = self.start(script, capture.environment())?;
        capture.expect(started.running.pid());
        match capture.sample_until(self.signals, timeout(self.benchmark.timeout, started.running.exited())).await? {
            Woken::By(waited) => self.check(started, waited.is_ok()),
            Woken::Ended(_) => bail!(INTERRUPTED),
        }
    }

    async fn run_unmeasured(&mut self, script: Option<&str>) -> Result<()> {
        let Some(script) = script else { return Ok(()) };
        self.run(script, None).await.map(drop)
    }

    async fn run(&mut self, script: &str, mut tally: Option<&mut Tally>) -> Result<Usage> {
        let started = self.start(script, tally.as_ref().map_or(&[], |tally| &tally.environment))?;
        let exited = async {
            while timeout(GATHER_EVERY, started.running.exited()).await.is_err() {
                tally.iter_mut().for_each(|tally| tally.gather());
            }
        };
        let waited = tokio::select! {
            waited = timeout(self.benchmark.timeout, exited) => waited,
            _ = self.signals.next() => bail!(INTERRUPTED),
        };
        self.check(started, waited.is_ok())
    }

    fn start<'b>(&self, script: &'b str, environment: &[(OsString, OsString)]) -> Result<Started<'b>> {
        let output = tempfile::tempfile().context("cannot make a file for the command's output. Set TMPDIR")?;
        let running = Running::start(script, &self.benchmark.directory, environment, &output);
        Ok(Started { script, running: running.with_context(|| format!("cannot run `{script}`"))?, output })
    }

    /// A run that failed was not a fast one.
    fn check(&self, Started { script, mut running, mut output }: Started<'_>, has_exited: bool) -> Result<Usage> {
        let what = if has_exited {
            match running.finish() {
                (status, usage) if status.success() => return Ok(usage),
                (status, _) => format!("failed ({status})"),
            }
        } else {
            drop(running);
            format!(
                "was still running after {}; --timeout allows more",
                humantime::format_duration(self.benchmark.timeout)
            )
        };
        let mut end = Vec::new();
        output.seek(SeekFrom::End(-OUTPUT_BYTES_SHOWN)).or_else(|_| output.seek(SeekFrom::Start(0)))?;
        output.take(OUTPUT_BYTES_SHOWN as u64).read_to_end(&mut end)?;
        let end = String::from_utf8_lossy(&end);
        let lines = end.lines().skip(end.lines().count().saturating_sub(OUTPUT_LINES_SHOWN));
        let shown: String = lines.map(|line| format!("\n  | {}", printable(&line.replace('\t', " ")))).collect();
        bail!("`{script}` {what}. {}{shown}", if shown.is_empty() { "It printed nothing" } else { "Its output ends:" })
    }
}
