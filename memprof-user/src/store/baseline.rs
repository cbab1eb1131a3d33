//! The gate's baselines: JSON, with each benchmark under its name, and its sampled runs as recordings in Base64.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use crate::model::gate::{Baseline, Machine, Measured, Metric, Reference};

const VERSION: u32 = 1;
const MAX_RUNS: usize = 10_000;
const MAX_PROFILES: usize = 64;

#[derive(Deserialize)]
struct Head {
    memprof_baseline: u32,
}

#[derive(Serialize, Deserialize)]
struct File {
    memprof_baseline: u32,
    benchmarks: BTreeMap<String, Stored>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    command: String,
    machine: Machine,
    /// For people: the width of the middle half of the runs, as a fraction. Verdicts come from the runs themselves.
    spread: BTreeMap<Metric, f64>,
    runs: Vec<Measured>,
    references: Vec<Reference>,
    profiles: Vec<String>,
}

pub fn encode(baselines: BTreeMap<String, Baseline>, spread: impl Fn(&[Measured], Metric) -> f64) -> Result<String> {
    let stored = |(name, Baseline { command, machine, runs, references, profiles })| {
        let spread =
            runs.iter().take(1).flat_map(Measured::keys).map(|&metric| (metric, spread(&runs, metric))).collect();
        let profiles = profiles.iter().map(|profile| BASE64_STANDARD.encode(profile)).collect();
        (name, Stored { command, machine, spread, runs, references, profiles })
    };
    let benchmarks = baselines.into_iter().map(stored).collect();
    Ok(serde_json::to_string_pretty(&File { memprof_baseline: VERSION, benchmarks })? + "\n")
}

pub fn read(path: &Path) -> Result<BTreeMap<String, Baseline>> {
    let bytes = super::bytes_of(path)?;
    decode(&encoding_rs::UTF_8.decode(&bytes).0).with_context(|| format!("cannot read {}", path.display()))
}

fn decode(text: &str) -> Result<BTreeMap<String, Baseline>> {
    let damaged = |error| anyhow::anyhow!("it is not a whole baseline ({error}). `memprof gate --save` makes one");
    let version = serde_json::from_str::<Head>(text).map_err(damaged)?.memprof_baseline;
    ensure!(
        version <= VERSION,
        "it has format {version}, from a newer memprof; this one reads up to {VERSION}. Upgrade"
    );
    let baseline = |(name, Stored { command, machine, runs, references, profiles, .. }): (String, Stored)| {
        let is_sound =
            (1..=MAX_RUNS).contains(&runs.len()) && references.len() == runs.len() && profiles.len() <= MAX_PROFILES;
        ensure!(is_sound, "`{name}` has too few runs in it, or too many. `memprof gate --save` makes a new one");
        let profiles = profiles.iter().map(|profile| BASE64_STANDARD.decode(profile)).collect::<Result<_, _>>();
        Ok((name, Baseline { command, machine, runs, references, profiles: profiles.context("a profile in it")? }))
    };
    serde_json::from_str::<File>(text).map_err(damaged)?.benchmarks.into_iter().map(baseline).collect()
}
