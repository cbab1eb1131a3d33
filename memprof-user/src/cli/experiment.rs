//! `memprof experiment`

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::capture_args::{self, duration, size};
use super::print::{self, say};
use super::{report, timeline};
use crate::experiment::{BUILT_IN, Experiment, HEAP_FILL_HUGE, Place, SIZES};
use crate::model::Unit;
use crate::render::text::{amount, table};
use crate::sys::output::Directory;

#[derive(clap::Args)]
pub struct Args {
    /// Built-in experiments [default: all], or the name of your own
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// List the built-in experiments
    #[arg(long)]
    list: bool,
    /// Say what would run, and run nothing
    #[arg(long)]
    dry_run: bool,
    /// The directory to write NAME/ in
    #[arg(short, long, value_name = "DIR", default_value = "results")]
    output: PathBuf,
    #[command(flatten)]
    own: Option<Own>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "An experiment of your own")]
struct Own {
    /// Where the blocks come from [default: heap]
    #[arg(long = "where", value_enum, value_name = "PLACE")]
    place: Option<Place>,
    /// byte, word, page, huge (1 MiB), or a size such as 64K [default: huge]
    #[arg(long, value_name = "SIZE", value_parser = block_size)]
    block_size: Option<u64>,
    /// How many blocks [default: 100]
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Write to every block [default]
    #[arg(long, conflicts_with = "no_fill")]
    fill: bool,
    /// Leave the blocks untouched
    #[arg(long)]
    no_fill: bool,
    /// glibc's M_TRIM_THRESHOLD
    #[arg(long, value_name = "SIZE", value_parser = size)]
    trim_threshold: Option<u64>,
    /// The pause after each block [default: half a second over all of them]
    #[arg(long, value_parser = duration)]
    delay: Option<Duration>,
}

fn block_size(text: &str) -> Result<u64, String> {
    SIZES.into_iter().find(|&(name, _)| name == text).map_or_else(|| size(text), |(_, bytes)| Ok(bytes))
}

fn chosen(args: &Args) -> Result<Vec<(&str, Experiment)>> {
    let built_in =
        |name: &str| BUILT_IN.iter().find(|(known, ..)| *known == name).map(|&(_, _, experiment)| experiment);
    if let Some(own) = &args.own {
        let name = args.names.first().map_or("custom", String::as_str);
        ensure!(args.names.len() <= 1, "these flags define one experiment. Give it one name, or none");
        ensure!(
            name.chars().all(|c| c.is_alphanumeric() || "-_".contains(c)),
            "`{name}` cannot name a directory. Use letters, digits, - and _"
        );
        let base = built_in(name).unwrap_or(HEAP_FILL_HUGE);
        let experiment = Experiment {
            place: own.place.unwrap_or(base.place),
            block_bytes: own.block_size.unwrap_or(base.block_bytes),
            count: own.count.unwrap_or(base.count),
            fills: own.fill || base.fills && !own.no_fill,
            trim_threshold: own.trim_threshold.or(base.trim_threshold),
            delay: own.delay,
        };
        return Ok(vec![(name, experiment)]);
    }
    if let Some(unknown) = args.names.iter().find(|name| built_in(name).is_none()) {
        bail!(
            "there is no experiment `{unknown}`. `memprof experiment --list` names them, and --where defines your own"
        );
    }
    let names = if args.names.is_empty() {
        BUILT_IN.map(|(name, ..)| name).to_vec()
    } else {
        args.names.iter().map(String::as_str).collect()
    };
    Ok(names.into_iter().filter_map(|name| Some((name, built_in(name)?))).collect())
}

fn describe(experiment: &Experiment) -> String {
    let place = match experiment.place {
        Place::Heap => "from malloc",
        Place::Stack => "of stack",
        Place::Mmap => "from mmap",
    };
    let fill = if experiment.fills || experiment.place == Place::Stack { "filled" } else { "untouched" };
    let trim = experiment
        .trim_threshold
        .map(|bytes| format!(", trim threshold {}", amount(bytes, Unit::Bytes)))
        .unwrap_or_default();
    format!("{} x {} {place}, {fill}{trim}", experiment.count, amount(experiment.block_bytes, Unit::Bytes))
}

pub fn run(args: &Args) -> Result<u8> {
    if args.list {
        let rows =
            BUILT_IN.map(|(name, shows, experiment)| vec![name.to_owned(), describe(&experiment), shows.to_owned()]);
        return print::text(None, &table(&rows, &[0, 1, 2])).map(|()| 0);
    }
    let experiments = chosen(args)?;
    experiments.iter().try_for_each(|(_, experiment)| experiment.check())?;
    if args.dry_run {
        let line = |(name, experiment): &(&str, Experiment)| {
            format!("{}: {}\n", args.output.join(name).display(), describe(experiment))
        };
        return print::text(None, &experiments.iter().map(line).collect::<String>()).map(|()| 0);
    }
    capture_args::with_signals(async |signals| {
        for (name, experiment) in experiments {
            let directory = Directory::create(&args.output.join(name))?;
            say(&format!("{name}: {}\n", describe(&experiment)));
            let file = directory.path().join(super::record::DEFAULT_FILE);
            let code = capture_args::record(experiment.options()?, &file, signals, |recording| {
                let mut recording = recording.clone();
                recording.run.target = name.to_owned();
                recording.processes.iter_mut().for_each(|process| process.name = name.to_owned());
                report::write(&directory, &recording, &[], false, false)?;
                timeline::remove_earlier(&directory);
                timeline::write(&recording, &directory)
            });
            match code.await? {
                0 => {}
                code => return Ok(code),
            }
        }
        Ok(0)
    })
}
