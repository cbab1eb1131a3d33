//! The options that readers share.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use regex_lite::Regex;

use super::moment::Moment;
use super::print::say;
use super::record::DEFAULT_FILE;
use crate::analysis::change::{Comparison, align_names};
use crate::analysis::filter::Filter;
use crate::model::{self, Event, Recording, Unit};
use crate::render::summary;
use crate::render::text::{duration, utc};
use crate::store::windows::{Reading, Windows, hull};
use crate::sys::clock;
use crate::{store, symbols};

const STEPS: usize = 120;

/// Since, and until.
type Times = [Option<Moment>; 2];

/// How much of an agent's windows a reader needs.
#[derive(Clone, Copy)]
pub struct Part {
    /// They keep their times unless there are more than this many.
    pub steps: usize,
    /// If only what is held matters, nothing that came before the end of these times.
    pub held_after: Option<Times>,
}

#[derive(clap::Args)]
pub struct SourceArgs {
    /// Recordings, agents' or reports' directories, pprof profiles or folded stacks; several are merged
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<PathBuf>,
    /// Name what had no name, from the files below DIR that have the same build ids
    #[arg(long, value_name = "DIR")]
    symbols: Vec<PathBuf>,
    #[command(flatten)]
    filter: FilterArgs,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Filters")]
struct FilterArgs {
    /// From this time on: 2.5s from the start (of an agent's directory: ago), -10s before the end, 03:10, or a date and time
    #[arg(long, value_name = "TIME", value_parser = Moment::parse, allow_hyphen_values = true)]
    since: Option<Moment>,
    /// Up to this time
    #[arg(long, value_name = "TIME", value_parser = Moment::parse, allow_hyphen_values = true)]
    until: Option<Moment>,
    /// Only this named phase
    #[arg(long, value_name = "NAME", conflicts_with_all = ["since", "until"])]
    phase: Option<String>,
    /// Only these processes
    #[arg(long = "pid", value_name = "PID", value_delimiter = ',')]
    pids: Vec<u32>,
    /// Only processes of this name
    #[arg(long = "comm", value_name = "NAME")]
    names: Vec<String>,
    /// Only this cgroup, with those below it
    #[arg(long = "cgroup", value_name = "PATH")]
    cgroups: Vec<String>,
    /// Only the container whose id starts with this
    #[arg(long = "container", value_name = "ID")]
    containers: Vec<String>,
    /// Only stacks with a frame that matches
    #[arg(long, value_name = "REGEX")]
    focus: Option<Regex>,
    /// No stacks with a frame that matches
    #[arg(long, value_name = "REGEX")]
    ignore: Option<Regex>,
}

#[derive(clap::Args)]
pub struct SplitArgs {
    /// Split each process by thread
    #[arg(long)]
    pub threads: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Before and after")]
pub struct BaseArgs {
    /// Show the change from this earlier source
    #[arg(long = "base", value_name = "SOURCE")]
    base: Vec<PathBuf>,
    /// The earlier one's --since; without --base, the earlier one is the source itself
    #[arg(long, value_name = "TIME", value_parser = Moment::parse, allow_hyphen_values = true)]
    base_since: Option<Moment>,
    /// The earlier one's --until
    #[arg(long, value_name = "TIME", value_parser = Moment::parse, allow_hyphen_values = true)]
    base_until: Option<Moment>,
    /// Compare shares: scale the earlier one to the same total
    #[arg(long, alias = "normalise")]
    normalize: bool,
}

/// The earlier side of a comparison.
pub struct Base {
    recording: Recording,
    is_normalised: bool,
    /// Whether it is another stretch of the source itself.
    is_same_source: bool,
}

impl SourceArgs {
    pub fn load(&self) -> Result<Recording> {
        self.load_event(None)
    }

    /// For a reader that shows only this event, if it names one.
    pub fn load_event(&self, event: Option<&str>) -> Result<Recording> {
        self.load_part(self.part(event, [None; 2]))
    }

    pub fn load_part(&self, part: Part) -> Result<Recording> {
        let (recording, times) = self.read(&self.sources, self.times(), part)?;
        self.narrow(recording, times)
    }

    fn times(&self) -> Times {
        [self.filter.since, self.filter.until]
    }

    fn part(&self, event: Option<&str>, times: Times) -> Part {
        let is_live = event.is_some_and(|name| Event::new(name, Unit::Bytes).is_live());
        Part { steps: STEPS, held_after: (is_live && self.filter.phase.is_none()).then_some(times) }
    }

    pub fn load_with(&self, base: &BaseArgs, event: Option<&str>) -> Result<(Recording, Option<Base>)> {
        let base_times = [base.base_since, base.base_until];
        if base.base.is_empty() && base_times.iter().all(Option::is_none) {
            ensure!(!base.normalize, "--normalize needs something to compare with. Add --base SOURCE");
            return Ok((self.load_event(event)?, None));
        }
        let (is_same_source, end) = (base.base.is_empty(), self.part(event, [None; 2]));
        let part = if is_same_source { self.part(event, base_times) } else { end };
        let (whole, times) = self.read(&self.sources, self.times(), part)?;
        let before = match &base.base[..] {
            // A pipe can be read only once, and of an agent's directory only a part has been.
            [] if !self.sources.iter().any(|source| source.is_dir()) => Ok((whole.clone(), base_times)),
            [] => self.read(&self.sources, base_times, end),
            sources => self.read(sources, base_times, end),
        };
        let mut recording = self.narrow(whole, times)?;
        let before = before.and_then(|(before, times)| self.narrow(before, times));
        let has_samples = |before: Recording| {
            // To have held nothing yet is an answer too.
            ensure!(
                is_same_source && end.held_after.is_some() || summary::main_event(&before).is_some(),
                summary::why_no_samples(&before)
            );
            Ok(before)
        };
        let mut before = before.and_then(has_samples).context("the base")?;
        align_names(&mut recording, &mut before);
        Ok((recording, Some(Base { recording: before, is_normalised: base.normalize, is_same_source })))
    }

    pub fn reads(&self, file: &Path) -> bool {
        is_among(file, &self.sources)
    }

    /// Refuses an output that would take the place of a source.
    pub fn check_output(&self, base: Option<&BaseArgs>, output: Option<&Path>) -> Result<()> {
        match output.filter(|file| self.reads(file) || base.is_some_and(|base| is_among(file, &base.base))) {
            Some(file) => bail!("{} is a source, and would be lost. Choose another place with -o", file.display()),
            None => Ok(()),
        }
    }

    /// With the times as they are to be taken, which is otherwise where an agent's directory is among the sources.
    fn read(&self, sources: &[PathBuf], mut times: Times, part: Part) -> Result<(Recording, Times)> {
        let agents: Vec<_> = sources.iter().map(|source| Windows::open(source)).collect::<Result<_>>()?;
        let span_ns = hull(agents.iter().flatten().filter_map(Windows::span_ns));
        let ([first_ns, last_ns], mut wanted, mut held_since_ns) = (span_ns.unwrap_or_default(), [0, u64::MAX], 0);
        if span_ns.is_some() {
            let resolve = |times| Moment::in_history(times, last_ns, clock::unix_ns());
            // Of several sources, those that overlap in time are added up.
            held_since_ns = part
                .held_after
                .filter(|_| sources.len() == 1)
                .map(resolve)
                .transpose()?
                .map_or(0, |[_, until_ns]| until_ns.unwrap_or(u64::MAX));
            let [since_ns, until_ns] = resolve(times)?;
            (times, wanted) = (
                [since_ns, until_ns].map(|time| time.map(Moment::exact)),
                [since_ns.unwrap_or(0), until_ns.unwrap_or(u64::MAX)],
            );
        }
        // Each on its own, since a peak is exact only within its window.
        let narrow = |window: &mut Recording| {
            let [since_ns, until_ns] = wanted.map(|time_ns| time_ns.saturating_sub(window.run.start_unix_ns));
            self.filter([
                Some(since_ns).filter(|&since_ns| since_ns > 0),
                Some(until_ns).filter(|&until_ns| until_ns < window.run.duration_ns),
            ])
            .apply(window);
        };
        let needs_pids = !self.filter.pids.is_empty();
        let reading = Reading { stretch_ns: wanted, steps: part.steps, narrow: &narrow, held_since_ns, needs_pids };
        let read = |(source, agent): (&PathBuf, &Option<Windows>)| match agent {
            Some(windows) => windows.read(&reading, |problem| say(&format!("memprof: {problem}\n"))).transpose(),
            None => Some(store::read(&file_of(source))),
        };
        let recordings: Vec<_> = sources.iter().zip(&agents).filter_map(read).collect::<Result<_>>()?;
        ensure!(
            !recordings.is_empty(),
            "no window lies in that stretch of time. They run from {} to {}",
            utc(first_ns),
            utc(last_ns)
        );
        let merged = model::merge(recordings);
        let mut recording =
            merged.map_err(|why| anyhow!("these sources cannot be merged: {why}. Read them one at a time"))?;
        if !self.symbols.is_empty() && symbols::name_from_directories(&mut recording, &self.symbols)? == 0 {
            say("memprof: --symbols named nothing new; `memprof info --json` lists the build ids to look for\n");
        }
        Ok((recording, times))
    }

    fn filter(&self, [since_ns, until_ns]: [Option<u64>; 2]) -> Filter {
        let FilterArgs { pids, names, cgroups, containers, focus, ignore, .. } = self.filter.clone();
        Filter { since_ns, until_ns, pids, names, cgroups, containers, focus, ignore }
    }

    fn narrow(&self, mut recording: Recording, times: Times) -> Result<Recording> {
        self.filter(self.stretch(&recording, times)?).apply(&mut recording);
        Ok(recording)
    }

    /// From the recording's start.
    fn stretch(&self, recording: &Recording, times: Times) -> Result<[Option<u64>; 2]> {
        let run = &recording.run;
        if let Some(wanted) = self.filter.phase.as_ref().filter(|_| times.iter().all(Option::is_none)) {
            let names: Vec<_> = recording.phases().map(|(name, _)| name).collect();
            let known =
                if names.is_empty() { "It has none".to_owned() } else { format!("It has {}", names.join(", ")) };
            ensure!(
                names.iter().filter(|&name| name == wanted).count() < 2,
                "the recording has several phases `{wanted}`. `memprof info --json` has their times, for --since and --until"
            );
            let (_, time_ns) = recording
                .phases()
                .find(|(name, _)| name == wanted)
                .with_context(|| format!("the recording has no phase `{wanted}`. {known}"))?;
            return Ok([Some(time_ns.start), Some(time_ns.end)]);
        }
        ensure!(
            !run.is_imported || times.iter().all(Option::is_none),
            "pprof and folded files have no times in them. Leave --since and --until out"
        );
        let [since, until] = times.map(|time| {
            time.map(|time| time.unix_ns(run).map(|unix_ns| unix_ns.saturating_sub(run.start_unix_ns))).transpose()
        });
        let (since, until) = (since?, until?);
        ensure!(
            times.iter().all(Option::is_none) || since.unwrap_or(0) < until.unwrap_or(u64::MAX).min(run.duration_ns),
            "none of the recording lies in that stretch of time. It starts at {} and lasts {}",
            utc(run.start_unix_ns),
            duration(run.duration_ns)
        );
        Ok([since, until])
    }
}

fn file_of(source: &Path) -> PathBuf {
    match source {
        _ if source == Path::new("-") => "/dev/stdin".into(),
        _ if source.is_dir() => source.join(DEFAULT_FILE),
        _ => source.to_owned(),
    }
}

fn is_among(file: &Path, sources: &[PathBuf]) -> bool {
    let identity =
        |path: &Path| path.metadata().ok().filter(|file| file.is_file()).map(|file| (file.dev(), file.ino()));
    identity(file).is_some_and(|file| sources.iter().any(|source| identity(&file_of(source)) == Some(file)))
}

impl Base {
    /// `None` if it has no such event. Folded stacks do not name theirs, so they stand for any.
    pub fn try_compare<'a>(&'a self, recording: &'a Recording, event: u32) -> Option<Comparison<'a>> {
        let is_unnamed =
            |recording: &Recording| matches!(&recording.events[..], [only] if only.name == store::UNNAMED_EVENT);
        let any =
            || summary::main_event(&self.recording).filter(|_| is_unnamed(recording) || is_unnamed(&self.recording));
        let before = self.recording.event_index(&recording.events[event as usize].name).or_else(any)?;
        let comparison = Comparison::new((recording, event), (&self.recording, before), self.is_normalised);
        Some(if self.is_same_source { comparison.of_one_source() } else { comparison })
    }

    pub fn compare<'a>(&'a self, recording: &'a Recording, event: u32) -> Result<Comparison<'a>> {
        let name = &recording.events[event as usize].name;
        self.try_compare(recording, event)
            .with_context(|| format!("the base has no event `{name}`. Choose one that both have with -e"))
    }
}
