//! `memprof gate`

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::benchmarks::{self, Settings};
use super::capture_args::with_signals;
use super::print::{self, say};
use crate::analysis::change::Comparison;
use crate::analysis::sequential::spread;
use crate::analysis::verdict::logarithms;
use crate::gate::{self, Against, Benchmark};
use crate::model::gate::{Baseline, Outcome, Verdict};
use crate::render::text::clipped;
use crate::render::{change, gate as render};
use crate::store::baseline;
use crate::sys::output::{Destination, Directory, ORDINARY};

const DEFAULT_CONFIG: &str = "memprof.toml";
/// What a command from the command line is called in a baseline, whatever its words are.
const UNNAMED: &str = "command";

#[derive(clap::Args)]
#[command(after_help = "Exit codes: 0 pass, 1 regression, 2 error, 3 inconclusive.")]
pub struct Args {
    /// Compare with the runs that --save wrote
    #[arg(long, value_name = "FILE", conflicts_with_all = ["against", "save"], help_heading = "What to compare with")]
    baseline: Option<PathBuf>,
    /// Write a baseline, and judge nothing
    #[arg(long, value_name = "FILE", conflicts_with_all = ["against", "json", "markdown", "junit"], help_heading = "What to compare with")]
    save: Option<PathBuf>,
    /// The file that lists the benchmarks [default: memprof.toml]
    #[arg(long, value_name = "FILE", conflicts_with = "command")]
    config: Option<PathBuf>,
    /// Write the outcome as JSON; - is standard output
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    json: Option<PathBuf>,
    /// Write it as Markdown, for a pull request
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    markdown: Option<PathBuf>,
    /// Write it as JUnit XML
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    junit: Option<PathBuf>,
    /// The directory for the before-and-after graphs of a regression
    #[arg(short, long, value_name = "DIR", default_value = "memprof-gate", help_heading = "Output")]
    output: PathBuf,
    /// Only these benchmarks of the file
    #[arg(value_name = "NAME", conflicts_with = "command")]
    names: Vec<String>,
    /// The later build's command
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<String>,
    #[command(flatten)]
    settings: Settings,
}

impl Args {
    fn benchmarks(&self) -> Result<Vec<(Benchmark, Option<String>)>> {
        let command = match &self.command[..] {
            [] => {
                let path = self.config.as_deref().unwrap_or(Path::new(DEFAULT_CONFIG));
                ensure!(
                    self.config.is_some() || path.exists(),
                    "nothing to run. Give a command after `--`, or list benchmarks in {DEFAULT_CONFIG}"
                );
                return benchmarks::read(path, &self.names, &self.settings);
            }
            // In quotes, as the command of --against is.
            [script] if !Path::new(script).exists() => script.clone(),
            words => shlex::try_join(words.iter().map(String::as_str))?,
        };
        Ok(vec![self.settings.clone().benchmark(command.clone(), command, PathBuf::from("."))])
    }

    fn key<'a>(&self, benchmark: &'a Benchmark) -> &'a str {
        if self.command.is_empty() { &benchmark.name } else { UNNAMED }
    }
}

pub fn run(args: &Args) -> Result<u8> {
    let benchmarks = args.benchmarks()?;
    if let Some(path) = &args.save {
        return save(args, &benchmarks, path).map(|()| 0);
    }
    let baselines = args.baseline.as_deref().map(baseline::read).transpose()?;
    let mut jobs = Vec::new();
    for (benchmark, command) in &benchmarks {
        let against = match (&baselines, command) {
            (Some(baselines), _) => Against::Baseline(baselines.get(args.key(benchmark)).with_context(|| {
                let known = baselines.keys().cloned().collect::<Vec<_>>().join(", ");
                format!("the baseline has no `{}`, only {known}. Save a new one with --save", args.key(benchmark))
            })?),
            (None, Some(command)) => Against::Command(command),
            (None, None) => {
                bail!("nothing to compare `{}` with. Add --against 'CMD' or --baseline FILE", benchmark.name)
            }
        };
        jobs.push((benchmark, against));
    }
    let files = [&args.json, &args.markdown, &args.junit].map(Option::as_deref);
    files
        .iter()
        .flatten()
        .filter(|path| !print::is_standard_output(path))
        .try_for_each(|path| Destination::prepare(path).map(drop))?;
    let mut outcomes = Vec::new();
    let ended = with_signals(async |signals| {
        for (number, (benchmark, against)) in (1..).zip(jobs) {
            let spinner = print::spinner();
            let progress = |step| spinner.set_message(format!("{}: {step}", clipped(&benchmark.name, 40)));
            let mut outcome = gate::judge(benchmark, against, signals, &progress).await?;
            spinner.finish_and_clear();
            let plain = |c: char| if c.is_alphanumeric() { c } else { '-' };
            let name: String = benchmark.name.chars().take(40).map(plain).collect();
            let prefix = if args.command.is_empty() { format!("{number}-{name}-") } else { String::new() };
            // A verdict is worth more than its graphs.
            let graphs = draw(&outcome, &args.output, &prefix).unwrap_or_else(|error| vec![format!("{error:#}")]);
            outcome.notes.extend(graphs);
            outcome.profiles = None;
            say(&format!("{}\n", render::text(&outcome)));
            outcomes.push(outcome);
        }
        Ok(())
    });
    // What has been judged is written even so, but is no verdict on the whole.
    let verdict = if ended.is_ok() { Verdict::Pass } else { Verdict::Inconclusive };
    let verdict = outcomes.iter().map(|outcome| outcome.verdict).fold(verdict, Verdict::max);
    let json = serde_json::to_string_pretty(&render::json(verdict, &outcomes))? + "\n";
    for (file, text) in files.into_iter().zip([json, render::markdown(verdict, &outcomes), render::junit(&outcomes)]) {
        file.filter(|_| !outcomes.is_empty()).map(|path| print::text(Some(path), &text)).transpose()?;
    }
    ended.map(|()| match verdict {
        Verdict::Pass => 0,
        Verdict::Regression => 1,
        Verdict::Inconclusive => 3,
    })
}

/// Returns a line for each graph.
fn draw(outcome: &Outcome, directory: &Path, prefix: &str) -> Result<Vec<String>> {
    let Some([after, before]) = &outcome.profiles else { return Ok(Vec::new()) };
    let regressed = outcome.metrics.iter().filter(|judged| judged.is_gated && judged.verdict == Verdict::Regression);
    let (directory, mut lines) = (Directory::create(directory)?, Vec::new());
    for event in regressed.map(|judged| judged.metric.traits().event).collect::<BTreeSet<_>>() {
        if let Some((new, old)) = after.sampled_event(event).zip(before.event_index(event)) {
            let (name, comparison) =
                (format!("{prefix}{event}-change.svg"), Comparison::new((after, new), (before, old), false));
            directory.write(&name, ORDINARY, change::graph(&comparison, false)?.as_bytes())?;
            lines.push(format!("before and after: {}", directory.path().join(name).display()));
        }
    }
    Ok(lines)
}

fn save(args: &Args, benchmarks: &[(Benchmark, Option<String>)], path: &Path) -> Result<()> {
    let destination = Destination::prepare(path)?;
    // Saving some of a file's benchmarks again leaves the others as they are.
    let mut baselines: BTreeMap<String, Baseline> =
        if args.names.is_empty() || !path.exists() { BTreeMap::new() } else { baseline::read(path)? };
    with_signals(async |signals| {
        for (benchmark, _) in benchmarks {
            let (spinner, name) = (print::spinner(), clipped(&benchmark.name, 40));
            let (baseline, notes) =
                gate::save(benchmark, signals, &|step| spinner.set_message(format!("{name}: {step}"))).await?;
            spinner.finish_and_clear();
            say(&format!("{name}: {} runs\n", baseline.runs.len()));
            notes.iter().for_each(|note| say(&format!("  * {note}\n")));
            baselines.insert(args.key(benchmark).to_owned(), baseline);
        }
        Ok(())
    })?;
    destination.write(
        ORDINARY,
        baseline::encode(baselines, |runs, metric| spread(&logarithms(runs, metric)).exp_m1())?.as_bytes(),
    )?;
    say(&format!("Wrote {}. Compare a later build with --baseline.\n", path.display()));
    Ok(())
}
