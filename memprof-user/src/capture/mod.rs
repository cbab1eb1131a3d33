//! One recording in progress. This file only wires the parts together.

mod blocks;
mod census;
mod closing;
mod collector;
mod command;
mod counted;
mod cpus;
mod events;
mod exact;
mod extents;
mod heap;
mod holdings;
pub mod host;
mod ledger;
mod memory;
mod options;
mod pace;
mod pipeline;
mod places;
mod plan;
mod run;
mod scheduling;
mod stacks;
mod tally;
mod target;
mod tasks;
mod timelines;
mod weave;
mod window;

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use census::Census;
pub use collector::Collector;
pub use command::Launched;
use cpus::Cpus;
pub use cpus::keep_available;
pub use events::{EventSpec, select};
pub use heap::LIBRARY as HEAP_LIBRARY;
use memprof_common::slot;
pub use options::{Frames, Options, Unwind};
use pace::Pace;
use pipeline::Pipeline;
pub use run::{Ending, Finished, Signals, Woken};
use scheduling::SchedulingSums;
pub use tally::{Tally, Totals};
pub use target::Target;
use tokio::time::Instant;
pub use window::Window;

use crate::bpf::{Probes, Rings};
use crate::model::{Run, TICK_NS};
use crate::process::Processes;
use crate::procfs::System;
use crate::runtimes::{self, Policy};
use crate::sys::{clock, launch};

/// Targets' files that are kept open at once, where the limit on descriptors allows.
const MAX_OPEN_FILES: u64 = 2048;
/// Beside those of the perf events: maps, programs, pipes, and the fewest files of targets.
const OWN_DESCRIPTORS: usize = 80;
/// How often to look whether a closed window has its names.
pub const NAMES_POLL: Duration = Duration::from_millis(100);
/// A record can be this late in its ring, behind one that another CPU is still writing.
const IN_FLIGHT_NS: u64 = 20_000_000;
const KERNEL_NAMES_LAST_TIDIES: u64 = 10;

pub struct Capture {
    options: Options,
    system: System,
    rings: Rings,
    pipeline: Pipeline,
    run: Run,
    census: Census,
    /// What a launched command gets in its environment.
    environment: Vec<(OsString, OsString)>,
    command: Option<Launched>,
    pace: Pace,
    tidied_ns: u64,
    /// When the rings and the processes' memory are next read.
    due: [Instant; 2],
    deadline: Option<Instant>,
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
        let (limit, needed) = (
            launch::raise_file_limit(),
            (OWN_DESCRIPTORS + system.online_cpus().len() * (options.events.len() + 1)) as u64,
        );
        ensure!(limit >= needed, "this needs {needed} descriptors, and may open {limit}. Raise `ulimit -n`");
        let max_open_files = ((limit - needed) / 4).clamp(8, MAX_OPEN_FILES) as usize;
        notes.extend(keep_available(&mut options.events, &system, options.frequency_hz)?);

        let follows_all = matches!(options.target, Target::Cgroup(_) | Target::All);
        let mut processes = Processes::new(system.clone(), follows_all, max_open_files);
        if options.is_continuous {
            processes.spare();
        }
        let policy = Policy {
            attaches: options.attaches,
            is_launched: options.target.is_command(),
            is_continuous: options.is_continuous,
        };
        let mut collector = Collector::new(options.events.clone(), processes, &system, policy, options.worker.clone())?;
        let pace = Pace::of(&options);
        (collector.ledger.standing_notes, collector.grain) = (notes, (pace.system_ns / TICK_NS) as u32);
        collector.stacks.kernel_is_hidden = !system.shows_kernel_symbols();
        collector.stacks.drops_kernel_frames = options.frames == Frames::User;

        let (mut probes, rings) = Probes::load(&plan::plan(&options, &system)?).map_err(|error| {
            anyhow!("cannot load the BPF programs: {error:#}. `memprof doctor` says what is missing")
        })?;
        if let Target::Cgroup(directory) = &options.target {
            probes
                .set_cgroup(std::fs::File::open(directory)?)
                .with_context(|| format!("cannot use {}", directory.display()))?;
        }
        let cpus = Cpus::open(&system, &options, &mut probes)?;
        let mut pipeline = Pipeline::new(probes, cpus, collector);
        let mut environment = runtimes::launch_environment();
        pipeline.follows_heap = events::needs_heap(&options.events);
        if pipeline.follows_heap && policy.is_launched {
            environment.extend(pipeline.heap.install(options.heap_interval, &mut pipeline.probes)?);
        }
        let run = Run {
            memprof_version: env!("CARGO_PKG_VERSION").to_owned(),
            target: options.target.describe(&system),
            host: options.host.clone().or_else(|| system.sysctl("kernel.hostname")).unwrap_or_default(),
            kernel: system.sysctl("kernel.osrelease").unwrap_or_default(),
            architecture: std::env::consts::ARCH.to_owned(),
            cpus: system.online_cpus().len() as u32,
            frequency_hz: options.frequency_hz,
            ..Run::default()
        };
        let ((census, command, tidied_ns, deadline), due) = (Default::default(), [Instant::now(); 2]);
        Ok(Self { options, system, rings, pipeline, run, census, environment, command, pace, tidied_ns, due, deadline })
    }

    pub fn target(&self) -> &str {
        &self.run.target
    }

    /// Starts sampling, but launches no command.
    pub fn start(&mut self) -> Result<()> {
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
        pipeline.scheduling = (!self.options.is_continuous).then(|| SchedulingSums::start(&self.system, &members));
        pipeline.collector.start_at(clock::monotonic_ns());
        (self.run.start_monotonic_ns, self.run.start_unix_ns) = (pipeline.collector.start_ns, clock::unix_ns());
        self.tidied_ns = pipeline.collector.start_ns;
        pipeline.cpus.enable().context("cannot enable the perf events")?;
        if self.options.has(slot::OFF_CPU) {
            self.pipeline.sweep();
        }
        self.run.series = if self.options.is_continuous { self.run.start_unix_ns } else { 0 };
        self.read_system(self.tidied_ns, 0, true);
        self.deadline = self.options.duration.and_then(|duration| Instant::now().checked_add(duration));
        Ok(())
    }

    /// Handles all that the kernel has sent so far, and says whether more has come meanwhile.
    fn drain(&mut self) -> bool {
        let now_ns = clock::monotonic_ns();
        self.pipeline.catch_up();
        let more = self.rings.drain(|record| self.pipeline.handle(record));
        self.pipeline.collector.holdings.advance(now_ns.saturating_sub(IN_FLIGHT_NS));
        more
    }

    /// Reads the processes' memory, and returns how long to wait until the next time.
    fn take_census(&mut self) -> Duration {
        let Pipeline { collector, heap, .. } = &mut self.pipeline;
        let (processes, since_start_ns) =
            (self.census.take(&self.system, heap, collector), clock::monotonic_ns() - collector.start_ns);
        Duration::from_nanos(timelines::period_ns(self.pace.census_ns, since_start_ns, processes))
    }

    fn read_system(&mut self, now_ns: u64, period_ns: u64, with_paging: bool) {
        let collector = &mut self.pipeline.collector;
        collector.holdings.timelines.read_system(&self.system, now_ns - collector.start_ns, period_ns);
        if with_paging && self.options.is_continuous {
            collector.holdings.timelines.read_paging(&self.system, now_ns - collector.start_ns);
        }
    }

    /// The periodic work. Says whether the set of descriptors has changed.
    fn tick(&mut self) -> bool {
        let (now_ns, slots) = (clock::monotonic_ns(), self.slots());
        let is_tidying = now_ns - self.tidied_ns + self.tick_ns() / 2 >= self.pace.tidy_ns;
        self.read_system(now_ns, self.pace.system_ns, is_tidying);
        let pipeline = &mut self.pipeline;
        if self.options.has(slot::OFF_CPU) && pipeline.needs_sweep(now_ns) {
            pipeline.sweep();
        }
        let cpus_changed = pipeline.follow_hotplug(is_tidying, self.tidied_ns);
        if is_tidying {
            pipeline.counted.collect(now_ns, &mut pipeline.probes, &mut pipeline.collector);
            pipeline.count_losses(&slots, now_ns);
            pipeline.collector.tidy(now_ns);
            pipeline.scheduling.iter_mut().for_each(|sums| sums.tidy(now_ns));
            pipeline.probes.flush_log();
            let kernel_names_last_ns = KERNEL_NAMES_LAST_TIDIES * self.pace.tidy_ns;
            if now_ns / kernel_names_last_ns != self.tidied_ns / kernel_names_last_ns {
                pipeline.collector.stacks.forget_kernel_addresses();
            }
            self.tidied_ns = now_ns;
        }
        cpus_changed
    }

    fn tick_ns(&self) -> u64 {
        let is_brisk = self.pipeline.collector.stacks.runtimes.follow_a_file();
        if is_brisk { self.pace.tick_ns.min(pace::SECOND) } else { self.pace.tick_ns }
    }

    fn slots(&self) -> Vec<u32> {
        self.options.events.iter().map(|spec| spec.slot).collect()
    }

    /// The target's processes that still run.
    fn survivors(&self) -> impl Iterator<Item = u32> {
        self.pipeline.probes.processes().map(|process| process.pid).filter(|&pid| self.system.is_running(pid))
    }
}
