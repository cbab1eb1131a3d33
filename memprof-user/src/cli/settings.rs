//! Settings in TOML files and in the environment. They are the verb's own flags under their long names, so that one
//! parser checks all three.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use clap::{Arg, Command};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::spelling::did_you_mean;

const MAX_BYTES: usize = 1 << 20;

pub struct File {
    path: PathBuf,
    text: String,
}

/// A flag that a setting stands for, with its words on a command line.
pub struct Flag {
    pub id: clap::Id,
    pub words: Vec<OsString>,
}

impl File {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = crate::store::bytes_of(path)?;
        ensure!(
            bytes.len() <= MAX_BYTES,
            "{} is larger than 1 MiB, which no settings are. Check its name",
            path.display()
        );
        let (text, _, has_errors) = encoding_rs::UTF_8.decode(&bytes);
        let file = Self { path: path.to_owned(), text: text.replace("\r\n", "\n").replace('\r', "\n") };
        match file.text.find(char::REPLACEMENT_CHARACTER).filter(|_| has_errors) {
            Some(at) => Err(file.error(at, "this is not UTF-8. Save the file as UTF-8")),
            None => Ok(file),
        }
    }

    pub fn error(&self, at: usize, message: impl std::fmt::Display) -> anyhow::Error {
        anyhow!("{}, line {}: {message}", self.path.display(), self.lines_before(at) + 1)
    }

    fn lines_before(&self, at: usize) -> usize {
        self.text.bytes().take(at).filter(|&byte| byte == b'\n').count()
    }

    pub fn table(&self) -> Result<DeTable<'_>> {
        DeTable::parse(&self.text).map(Spanned::into_inner).map_err(|error| {
            let at = error.span().map_or(0, |span| span.start);
            let line = self.text.lines().nth(self.lines_before(at));
            let shown = crate::render::text::clipped(line.unwrap_or_default().trim(), 60);
            let remedy = if shown.contains('\u{a0}') {
                "It has a non-breaking space; type a plain one"
            } else {
                "TOML wants key = \"value\", in plain quotes"
            };
            self.error(at, format!("{}, in `{shown}`. {remedy}", error.message().replace('\n', ", ")))
        })
    }

    /// The flags of `parser` that a table stands for. The keys among `others` are the caller's.
    pub fn flags(&self, table: &DeTable<'_>, parser: &Command, others: &[&str]) -> Result<Vec<Flag>> {
        let settable = || {
            parser.get_arguments().filter(|arg| arg.get_long().is_some_and(|long| !["config", "help"].contains(&long)))
        };
        let flag = |(key, value): (&Spanned<std::borrow::Cow<'_, str>>, &Spanned<DeValue<'_>>)| {
            let (name, at) = (key.get_ref().replace('_', "-"), key.span().start);
            let Some(arg) = settable().find(|arg| arg.get_long() == Some(&name)) else {
                let known: Vec<_> = settable().filter_map(Arg::get_long).chain(others.iter().copied()).collect();
                let hint = Some(did_you_mean(&name, &known)).filter(|hint| !hint.is_empty());
                let hint = hint.unwrap_or_else(|| format!(" The keys here are {}", known.join(", ")));
                return Err(self.error(at, format!("unknown key `{}`.{hint}", key.get_ref().escape_debug())));
            };
            flag(arg, &texts(value.get_ref())).map_err(|error| self.error(at, format!("`{name}`: {error}")))
        };
        table.iter().filter(|(key, _)| !others.contains(&key.get_ref().as_ref())).map(flag).collect()
    }
}

/// An array repeats its flag, and a table gives it `KEY=VALUE` for each entry.
fn texts(value: &DeValue<'_>) -> Vec<String> {
    match value {
        DeValue::String(text) => vec![text.to_string()],
        DeValue::Integer(number) => vec![number.to_string()],
        DeValue::Float(number) => vec![number.to_string()],
        DeValue::Boolean(truth) => vec![truth.to_string()],
        DeValue::Datetime(time) => vec![time.to_string()],
        DeValue::Array(values) => values.iter().flat_map(|value| texts(value.get_ref())).collect(),
        DeValue::Table(table) => table
            .iter()
            .flat_map(|(key, value)| {
                texts(value.get_ref()).into_iter().map(move |text| format!("{}={text}", key.get_ref()))
            })
            .collect(),
    }
}

/// Checks the values on their own, so that an error can say where they came from.
fn flag(arg: &Arg, values: &[String]) -> Result<Flag> {
    let (long, id) = (arg.get_long().unwrap_or_default(), arg.get_id().clone());
    if !arg.get_action().takes_values() {
        return match values.concat().to_lowercase().as_str() {
            "true" | "1" | "yes" => Ok(Flag { id, words: vec![format!("--{long}").into()] }),
            "false" | "0" | "no" => Ok(Flag { id, words: Vec::new() }),
            _ => bail!("give true or false"),
        };
    }
    ensure!(values.len() <= 1 || matches!(arg.get_action(), clap::ArgAction::Append), "give one value, not several");
    let words: Vec<OsString> = values.iter().map(|value| format!("--{long}={value}").into()).collect();
    let alone = Arg::new("value").long(long.to_owned()).action(arg.get_action().clone());
    let alone = alone.value_parser(arg.get_value_parser().clone()).value_delimiter(arg.get_value_delimiter());
    if let Err(error) = Command::new("").no_binary_name(true).arg(alone).try_get_matches_from(&words) {
        let reason = std::error::Error::source(&error).map(ToString::to_string);
        let choices = || arg.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect::<Vec<_>>();
        bail!(reason.unwrap_or_else(|| if choices().is_empty() {
            "give a value".to_owned()
        } else {
            format!("give one of {}", choices().join(", "))
        }));
    }
    Ok(Flag { id, words })
}

/// The flags that are set as `MEMPROF_NAME`. Commas separate the values of one that can be repeated.
pub fn from_environment(parser: &Command) -> Result<Vec<Flag>> {
    let set = |arg: &Arg| {
        let variable = format!("MEMPROF_{}", arg.get_long()?.to_uppercase().replace('-', "_"));
        let value = std::env::var(&variable).ok().filter(|value| !value.is_empty())?;
        let is_list = matches!(arg.get_action(), clap::ArgAction::Append) && arg.get_id() != "events";
        let values: Vec<_> = if is_list { value.split(',').map(str::to_owned).collect() } else { vec![value] };
        Some(flag(arg, &values).map_err(|error| anyhow!("{variable}: {error}")))
    };
    parser.get_arguments().filter_map(set).collect()
}
