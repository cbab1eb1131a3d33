//! One recording in progress. This file only wires the parts together.

mod blocks;
mod collector;
mod command;
mod counted;
mod cpus;
mod events;
mod exact;
pub mod host;
mod ledger;
mod pipeline;
mod plan;
mod run;
mod scheduling;
mod stacks;
mod target;
mod tasks;
mod weave;

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
pub use collector::Collector;
pub use command::Launched;
use cpus::Cpus;
pub use cpus::keep_available;
pub use events::{EventSpec, select};
use memprof_common::slot;
use pipeline::Pipeline;
pub use run::{Ending, Finished, Signals};
use scheduling::SchedulingSums;
pub use target::Target;

use crate::bpf::{Probes, Rings};
use crate::model::{Recording, Run};
use crate::process::Processes;
use crate::procfs::System;
use crate::runtimes::{Leftovers, Policy};
use crate::symbols::worker;
use crate::sys::{clock, launch};

/// Targets' files that are kept open at once, where the limit on descriptors allows.
const MAX_OPEN_FILES: u64 = 2048;
const TIDY_EVERY_NS: u64 = 1_000_000_000;
const KERNEL_NAMES_LAST_NS: u64 = 10_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Unwind {
    /// Copy the live stack and unwind it from .eh_frame
    Auto,
    /// Follow frame pointers in the kernel, and count repeats there
    Fp,
}

/// Which frames are kept. Totals are the same either way.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Frames {
    Both,
    Kernel,
    User,
}

#[derive(Clone, Debug)]
pub struct Options {
    pub target: Target,
    pub events: Vec<EventSpec>,
    pub frequency_hz: u64,
    /// Without one, the default interval widens under load.
    pub page_interval: Option<u64>,
    pub unwind: Unwind,
    pub frames: Frames,
    /// Whether JVMs are asked for their code maps.
    pub attaches: bool,
    pub duration: Option<Duration>,
}

pub struct Capture {
    options: Options,
    system: System,
    rings: Rings,
    pipeline: Pipeline,
    run: Run,
    tidied_ns: u64,
}

impl Capture {
    /// Does all that can fail before the target is touched. It must be run on the thread that prepared it.
    pub fn prepare(mut options: Options) -> Result<Self> {
        let system = System::default();
        let mut notes = host::require(&system)?;
        let max_hz = plan::max_frequency_hz(&system);
        if options.frequency_hz > max_hz {
            notes.push(format!(
                "sampling at {max_hz} Hz, not {}: kernel.perf_event_max_sample_rate allows no more",
                options.frequency_hz
            ));
            options.frequency_hz = max_hz;
        }
        let max_open_files = (launch::raise_file_limit() / 4).clamp(8, MAX_OPEN_FILES) as usize;
        notes.extend(keep_available(&mut options.events, &system, options.frequency_hz)?);

        let follows_all = matches!(options.target, Target::Cgroup(_) | Target::All);
        let processes = Processes::new(system.clone(), follows_all, max_open_files);
        let policy = Policy { attaches: options.attaches, is_launched: matches!(options.target, Target::Command(..)) };
        let mut collector =
            Collector::new(options.events.clone(), processes, &system, policy, worker::OWN_PROGRAM.into())?;
        (collector.ledger.notes, collector.ledger.kernel_is_hidden) = (notes, !system.shows_kernel_symbols());

        let (mut probes, rings) = Probes::load(&plan::plan(&options, &system)?).map_err(|error| {
            anyhow!("cannot load the BPF programs: {error:#}. `memprof doctor` says what is missing")
        })?;
        if let Target::Cgroup(directory) = &options.target {
            probes
                .set_cgroup(std::fs::File::open(directory)?)
                .with_context(|| format!("cannot use {}", directory.display()))?;
        }
        let cpus = Cpus::open(&system, &options.events, options.frequency_hz, &mut probes)?;
        let pipeline = Pipeline::new(probes, cpus, collector, SchedulingSums::start(&system, &BTreeSet::new()));
        let run = Run {
            memprof_version: env!("CARGO_PKG_VERSION").to_owned(),
            target: options.target.describe(&system),
            host: system.sysctl("kernel.hostname").unwrap_or_default(),
            kernel: system.sysctl("kernel.osrelease").unwrap_or_default(),
            architecture: std::env::consts::ARCH.to_owned(),
            cpus: system.online_cpus().len() as u32,
            frequency_hz: options.frequency_hz,
            ..Run::default()
        };
        Ok(Self { options, system, rings, pipeline, run, tidied_ns: 0 })
    }

    pub fn target(&self) -> &str {
        &self.run.target
    }

    fn has(&self, slot: u32) -> bool {
        self.options.events.iter().any(|spec| spec.slot == slot)
    }

    fn start(&mut self) -> Result<()> {
        let (pipeline, target) = (&mut self.pipeline, &self.options.target);
        let mut members = target.members(&self.system);
        for &pid in &members {
            pipeline.collector.processes.adopt(pid, matches!(target, Target::Processes(_)));
        }
        pipeline.follow_runtimes();
        pipeline.probes.attach_tracepoints()?;
        if matches!(target, Target::Processes(_) | Target::Cgroup(_)) {
            members.iter().try_for_each(|&pid| pipeline.probes.list(pid))?;
            // Children of listed processes are followed from here on, which leaves those forked just before.
            for pid in target.members(&self.system).into_iter().filter(|&pid| members.insert(pid)) {
                pipeline.probes.list(pid)?;
            }
        }
        pipeline.scheduling = SchedulingSums::start(&self.system, &members);
        (pipeline.collector.start_ns, self.run.start_unix_ns) = (clock::monotonic_ns(), clock::unix_ns());
        self.tidied_ns = pipeline.collector.start_ns;
        pipeline.cpus.enable().context("cannot enable the perf events")?;
        if self.has(slot::OFF_CPU) {
            self.pipeline.sweep();
        }
        Ok(())
    }

    /// Handles what the kernel has sent, and says whether more is waiting.
    fn drain(&mut self) -> bool {
        self.pipeline.catch_up();
        self.rings.drain(|record| self.pipeline.handle(record))
    }

    /// The periodic work. Says whether the set of descriptors has changed.
    fn tick(&mut self) -> bool {
        let (now_ns, slots) = (clock::monotonic_ns(), self.slots());
        let (sweeps, pipeline) = (self.has(slot::OFF_CPU), &mut self.pipeline);
        if sweeps && pipeline.needs_sweep(now_ns) {
            pipeline.sweep();
        }
        let is_tidying = now_ns - self.tidied_ns >= TIDY_EVERY_NS;
        let cpus_changed = pipeline.follow_hotplug(is_tidying, self.tidied_ns);
        if is_tidying {
            pipeline.counted.collect(now_ns, &mut pipeline.probes, &mut pipeline.collector);
            pipeline.count_losses(&slots, now_ns);
            pipeline.collector.tidy(now_ns);
            pipeline.scheduling.tidy(now_ns);
            pipeline.probes.flush_log();
            if now_ns / KERNEL_NAMES_LAST_NS != self.tidied_ns / KERNEL_NAMES_LAST_NS {
                pipeline.collector.forget_kernel_addresses();
            }
            self.tidied_ns = now_ns;
        }
        cpus_changed
    }

    fn slots(&self) -> Vec<u32> {
        self.options.events.iter().map(|spec| spec.slot).collect()
    }

    /// The target's processes that still run.
    fn survivors(&self) -> impl Iterator<Item = u32> {
        self.pipeline.probes.processes().map(|process| process.pid).filter(|&pid| self.system.is_running(pid))
    }

    fn stop(&mut self) -> u64 {
        self.pipeline.cpus.stop();
        let end_ns = clock::monotonic_ns();
        self.pipeline.probes.detach_tracepoints();
        while self.drain() {}
        end_ns
    }

    fn finish(mut self, end_ns: u64) -> (Recording, Leftovers) {
        let members = self.options.target.members(&self.system).into_iter().chain(self.survivors()).collect();
        self.pipeline.count_losses(&self.slots(), end_ns);
        let Pipeline { mut probes, cpus, mut collector, scheduling, mut counted, blocks, .. } = self.pipeline;
        self.run.scheduling = scheduling.finish(&members, end_ns);
        self.run.duration_ns = end_ns - collector.start_ns;
        counted.collect(u64::MAX, &mut probes, &mut collector);
        blocks.finish(end_ns, &probes, &mut collector);
        probes.processes().for_each(|process| collector.process_ended(&process));
        probes.flush_log();
        collector.events_mut().iter_mut().for_each(|spec| spec.event.ran_share = cpus.ran_share(spec.slot));
        // Closing a perf event waits for the kernel, and nothing else has to wait for that.
        let _ = std::thread::Builder::new().spawn(move || drop(cpus));
        collector.finish(self.run)
    }
}
