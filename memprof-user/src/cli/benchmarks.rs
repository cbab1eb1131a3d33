//! What the gate runs: one benchmark from the command line, or several from `memprof.toml`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::{CommandFactory, Parser};
use toml::de::{DeTable, DeValue};

use super::capture_args::{duration, percentage, size};
use super::settings;
use crate::analysis::verdict::Limits;
use crate::gate::Benchmark;
use crate::model::Unit;
use crate::model::gate::Metric;
use crate::spelling::did_you_mean;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// What can be set for each benchmark.
#[derive(Clone, Parser)]
#[command(next_help_heading = "How to judge")]
pub struct Settings {
    /// The earlier build's command, for /bin/sh
    #[arg(long, value_name = "CMD", help_heading = "What to compare with")]
    pub against: Option<String>,
    /// The rise that is a regression: 3% for every metric, or METRIC=3% for one [default: 3%]
    ///
    /// The metrics are cpu, instructions, cycles, page-alloc, page-faults, peak-memory, heap-alloc, heap-alloc-objects and wall.
    #[arg(long, value_name = "[METRIC=]PERCENT", value_parser = threshold, value_delimiter = ',')]
    threshold: Vec<(Option<Metric>, f64)>,
    /// The most that a run may take, such as peak-memory=64M or cpu=200ms
    #[arg(long, value_name = "METRIC=AMOUNT", value_parser = budget, value_delimiter = ',')]
    budget: Vec<(Metric, u64)>,
    /// Count the heap's blocks and bytes too
    #[arg(long)]
    heap: bool,
    /// Gate on wall time too
    #[arg(long)]
    wall: bool,
    /// Give up on a benchmark as inconclusive after this long [default: 60s, or ten pairs if they take longer]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    max_time: Option<Duration>,
    /// One run that takes longer is an error [default: 10m]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    timeout: Option<Duration>,
    /// A command to run once, first
    #[arg(long, value_name = "CMD")]
    setup: Option<String>,
    /// A command to run before every run, unmeasured
    #[arg(long, value_name = "CMD")]
    prepare: Option<String>,
}

fn metric(name: &str) -> Result<Metric, String> {
    let (name, names) = (name.trim().replace('_', "-"), Metric::ALL.map(Metric::name));
    let found = Metric::ALL.into_iter().find(|metric| metric.name() == name);
    found
        .ok_or_else(|| format!("unknown metric `{name}`.{} There are {}", did_you_mean(&name, names), names.join(", ")))
}

fn threshold(text: &str) -> Result<(Option<Metric>, f64), String> {
    let (name, value) = text.split_once('=').map_or((None, text), |(name, value)| (Some(name), value));
    Ok((name.map(metric).transpose()?, percentage(value)?))
}

fn budget(text: &str) -> Result<(Metric, u64), String> {
    let (name, value) =
        text.split_once('=').ok_or("give a metric and an amount, such as peak-memory=64M or cpu=200ms")?;
    let (metric, value) = (metric(name)?, value.trim());
    let amount = match metric.traits().unit {
        Unit::Nanoseconds => u64::try_from(duration(value)?.as_nanos()).unwrap_or(u64::MAX),
        Unit::Bytes => size(value)?,
        Unit::Events => parse_size::parse_size(value).map_err(|_| "give a count such as 5000 or 20M")?,
    };
    Ok((metric, amount))
}

impl Settings {
    /// These where they are set, and otherwise those.
    fn over(self, other: &Self) -> Self {
        let other = other.clone();
        Self {
            against: self.against.or(other.against),
            threshold: match self.threshold.iter().any(|(metric, _)| metric.is_none()) {
                true => self.threshold,
                false => [other.threshold, self.threshold].concat(),
            },
            budget: [other.budget, self.budget].concat(),
            heap: self.heap || other.heap,
            wall: self.wall || other.wall,
            max_time: self.max_time.or(other.max_time),
            timeout: self.timeout.or(other.timeout),
            setup: self.setup.or(other.setup),
            prepare: self.prepare.or(other.prepare),
        }
    }

    /// With the command that it is compared with, if any.
    pub fn benchmark(self, name: String, command: String, directory: PathBuf) -> (Benchmark, Option<String>) {
        let general = self.threshold.iter().rev().find(|(metric, _)| metric.is_none());
        let limits = Limits {
            threshold: general.map_or(Limits::default().threshold, |&(_, threshold)| threshold),
            thresholds: self.threshold.iter().filter_map(|&(metric, threshold)| Some((metric?, threshold))).collect(),
            budgets: self.budget.into_iter().collect(),
            gates_wall: self.wall,
        };
        let Self { against, heap, max_time, timeout, setup, prepare, .. } = self;
        let timeout = timeout.unwrap_or(DEFAULT_TIMEOUT);
        (Benchmark { name, command, setup, prepare, directory, heap, limits, max_time, timeout }, against)
    }
}

/// The benchmarks of these names, or all. Their commands run in the file's directory.
pub fn read(path: &Path, names: &[String], flags: &Settings) -> Result<Vec<(Benchmark, Option<String>)>> {
    let file = settings::File::read(path)?;
    let settings = |table: &DeTable<'_>, others: &[&str]| -> Result<Settings> {
        let words = file.flags(table, &Settings::command(), others)?.into_iter().flat_map(|flag| flag.words);
        Ok(Settings::try_parse_from(["".into()].into_iter().chain(words))?)
    };
    let (top, directory) = (file.table()?, std::path::absolute(path)?.with_file_name(""));
    let (shared, mut benchmarks) = (settings(&top, &["benchmark"])?, Vec::<(Benchmark, _)>::new());
    let listed = top.get("benchmark").and_then(|value| value.get_ref().as_array()).filter(|tables| !tables.is_empty());
    let Some(listed) = listed else {
        bail!(
            "{} lists no benchmarks. Start each with [[benchmark]], and give it a name and a command",
            path.display()
        );
    };
    for entry in listed {
        let mistake = |message: String| file.error(entry.span().start, message);
        let table =
            entry.get_ref().as_table().ok_or_else(|| mistake("start each benchmark with [[benchmark]]".to_owned()))?;
        let is_off = |key: &str| table.get(key).and_then(|value| value.get_ref().as_bool()) == Some(false);
        let own = settings(table, &["name", "command"])?.over(&shared);
        let own = Settings { heap: own.heap && !is_off("heap"), wall: own.wall && !is_off("wall"), ..own };
        let [name, command] = ["name", "command"].map(|key| match table.get(key).map(|value| value.get_ref()) {
            Some(DeValue::String(text)) if !text.trim().is_empty() => Ok(text.to_string()),
            _ => Err(mistake(format!("this benchmark needs {key} = \"...\""))),
        });
        let name = name?;
        if benchmarks.iter().any(|(known, _)| known.name == name) {
            return Err(mistake(format!(
                "there is a benchmark `{}` already. Give this one another name",
                name.escape_debug()
            )));
        }
        benchmarks.push(flags.clone().over(&own).benchmark(name, command?, directory.clone()));
    }
    for name in names {
        let known: Vec<_> = benchmarks.iter().map(|(benchmark, _)| benchmark.name.as_str()).collect();
        let hint = did_you_mean(name, &known);
        ensure!(
            known.contains(&name.as_str()),
            "{} has no benchmark `{name}`.{hint} It has {}",
            path.display(),
            known.join(", ")
        );
    }
    benchmarks.retain(|(benchmark, _)| names.is_empty() || names.contains(&benchmark.name));
    Ok(benchmarks)
}
