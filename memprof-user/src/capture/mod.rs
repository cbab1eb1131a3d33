//! One recording in progress. This file only wires the parts together.

mod blocks;
mod census;
mod collector;
mod command;
mod counted;
mod cpus;
mod events;
mod exact;
mod heap;
mod holdings;
pub mod host;
mod ledger;
mod memory;
mod pipeline;
mod plan;
mod run;
mod scheduling;
mod stacks;
mod target;
mod tasks;
mod timelines;
mod weave;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use census::Census;
pub use collector::Collector;
pub use command::Launched;
use cpus::Cpus;
pub use cpus::keep_available;
pub use events::{EventSpec, select};
pub use heap::LIBRARY as HEAP_LIBRARY;
use memprof_common::slot;
use pipeline::Pipeline;
pub use run::{Ending, Finished, Signals};
use scheduling::SchedulingSums;
pub use target::Target;

use crate::bpf::{Probes, Rings};
use crate::model::{Recording, Run};
use crate::process::Processes;
use crate::procfs::System;
use crate::runtimes::{self, Leftovers, Policy};
use crate::symbols::worker;
use crate::sys::{clock, launch};

/// Targets' files that are kept open at once, where the limit on descriptors allows.
const MAX_OPEN_FILES: u64 = 2048;
/// A record can be this late in its ring, behind one that another CPU is still writing.
const IN_FLIGHT_NS: u64 = 20_000_000;
const FINEST_CENSUS_NS: u64 = 10_000_000;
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
    /// For a launched command. Without one, the library's own default holds.
    pub heap_interval: Option<u64>,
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
    census: Census,
    /// What a launched command gets in its environment.
    environment: Vec<(OsString, OsString)>,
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
        collector.ledger.drops_kernel_frames = options.frames == Frames::User;

        let (mut probes, rings) = Probes::load(&plan::plan(&options, &system)?).map_err(|error| {
            anyhow!("cannot load the BPF programs: {error:#}. `memprof doctor` says what is missing")
        })?;
        if let Target::Cgroup(directory) = &options.target {
            probes
                .set_cgroup(std::fs::File::open(directory)?)
                .with_context(|| format!("cannot use {}", directory.display()))?;
        }
        let cpus = Cpus::open(&system, &options.events, options.frequency_hz, &mut probes)?;
        let mut pipeline = Pipeline::new(probes, cpus, collector, SchedulingSums::start(&system, &BTreeSet::new()));
        let mut environment = runtimes::launch_environment();
        pipeline.follows_heap = events::needs_heap(&options.events);
        if pipeline.follows_heap && policy.is_launched {
            environment.extend(pipeline.heap.install(options.heap_interval, &mut pipeline.probes)?);
        }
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
        Ok(Self { options, system, rings, pipeline, run, census: Census::default(), environment, tidied_ns: 0 })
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
        pipeline.follow_news();
        if pipeline.follows_heap && matches!(target, Target::Processes(_)) && !pipeline.heap.is_anywhere() {
            bail!(pipeline.heap.failure.take().unwrap_or_else(|| {
                "--heap needs the process to have started with the heap library. Write it with `memprof heap-library -o FILE` \
                 and restart the process with LD_PRELOAD=FILE, or leave --heap out: page-live needs no library"
                    .to_owned()
            }));
        }
        pipeline.probes.attach_tracepoints()?;
        if matches!(target, Target::Processes(_) | Target::Cgroup(_)) {
            members.iter().try_for_each(|&pid| pipeline.probes.list(pid))?;
            // Children of listed processes are followed from here on, which leaves those forked just before.
            for pid in target.members(&self.system).into_iter().filter(|&pid| members.insert(pid)) {
                pipeline.probes.list(pid)?;
            }
        }
        pipeline.scheduling = SchedulingSums::start(&self.system, &members);
        pipeline.collector.start_at(clock::monotonic_ns());
        (self.run.start_monotonic_ns, self.run.start_unix_ns) = (pipeline.collector.start_ns, clock::unix_ns());
        self.tidied_ns = pipeline.collector.start_ns;
        pipeline.cpus.enable().context("cannot enable the perf events")?;
        if self.has(slot::OFF_CPU) {
            self.pipeline.sweep();
        }
        Ok(())
    }

    /// Handles what the kernel has sent, and says whether more is waiting.
    fn drain(&mut self) -> bool {
        let now_ns = clock::monotonic_ns();
        self.pipeline.catch_up();
        let more = self.rings.drain(|record| self.pipeline.handle(record));
        if !more {
            self.pipeline.collector.holdings.advance(now_ns.saturating_sub(IN_FLIGHT_NS));
        }
        more
    }

    /// Reads the processes' memory, and returns how long to wait until the next time.
    fn take_census(&mut self) -> Duration {
        let Pipeline { collector, heap, .. } = &mut self.pipeline;
        let (processes, since_start_ns) =
            (self.census.take(&self.system, heap, collector), clock::monotonic_ns() - collector.start_ns);
        let finest_ns = if matches!(self.options.target, Target::Command(..)) {
            FINEST_CENSUS_NS
        } else {
            timelines::SYSTEM_PERIOD_NS
        };
        Duration::from_nanos(timelines::period_ns(finest_ns, since_start_ns, processes))
    }

    /// The periodic work. Says whether the set of descriptors has changed.
    fn tick(&mut self) -> bool {
        let (now_ns, slots) = (clock::monotonic_ns(), self.slots());
        let (sweeps, pipeline) = (self.has(slot::OFF_CPU), &mut self.pipeline);
        if sweeps && pipeline.needs_sweep(now_ns) {
            pipeline.sweep();
        }
        pipeline.collector.holdings.timelines.read_system(&self.system, now_ns - pipeline.collector.start_ns);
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
        self.take_census();
        let Pipeline { probes, heap, collector, .. } = &mut self.pipeline;
        for process in probes.processes() {
            let totals = heap.totals_now(process.pid).map(|totals| heap.since_start(process.pid, totals));
            totals.inspect(|&totals| collector.heap_totals(process.pid, process.start_ns, totals));
        }
        collector.ledger.notes.extend(heap.failure.take());
        collector.holdings.timelines.read_system(&self.system, end_ns - collector.start_ns);
        probes.detach_tracepoints();
        while self.drain() {}
        end_ns
    }

    fn finish(mut self, end_ns: u64) -> (Recording, Leftovers) {
        let members = self.options.target.members(&self.system).into_iter().chain(self.survivors()).collect();
        self.pipeline.count_losses(&self.slots(), end_ns);
        let Pipeline { mut probes, cpus, mut collector, scheduling, mut counted, blocks, .. } = self.pipeline;
        let (sums, charged) = scheduling.finish(&members, end_ns).unzip();
        self.run.scheduling = sums;
        // A process may have spent part of its time outside a cgroup.
        for ((pid, start_ns), ran_ns) in
            charged.into_iter().flatten().filter(|_| !matches!(self.options.target, Target::Cgroup(_)))
        {
            collector.charge(pid, start_ns, ran_ns);
        }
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
