//! Cuts a capture into phases and windows, and ends it.

use std::time::Duration;

use memprof_common::slot;

use super::collector::Recent;
use super::ledger::Ledger;
use super::pipeline::Pipeline;
use super::{Capture, Ending, Finished, Target, Window};
use crate::model::{Mark, Recording, Run, TICK_NS};
use crate::sys::clock;

/// The wall clock has been set if it has moved this far against the monotonic one.
const CLOCK_STEP_NS: u64 = 100_000_000;
/// Past this many followed blocks of memory, each stands for two.
const MAX_BLOCKS: usize = 200_000;
const MAX_BLOCKS_WHEN_SHORT: usize = 20_000;

impl Capture {
    /// Times are kept in ticks, so a phase that holds nothing of its neighbours starts with one. This long from now.
    pub fn until_next_tick(&self) -> Duration {
        Duration::from_nanos(TICK_NS - (clock::monotonic_ns() - self.pipeline.collector.start_ns) % TICK_NS)
    }

    /// Starts a phase with the present tick.
    pub fn mark(&mut self, name: String) {
        let (now_ns, Pipeline { probes, collector, .. }) = (clock::monotonic_ns(), &mut self.pipeline);
        probes.start_generation(now_ns);
        let time_ns = (now_ns - collector.start_ns) / TICK_NS * TICK_NS;
        collector.marks.push((Mark { name, time_ns, process: None }, None));
    }

    /// How many different tasks, stacks and times the window has so far.
    pub fn window_rows(&self) -> usize {
        self.pipeline.collector.rows()
    }

    /// Ends the window now, and starts the next at the same moment with the rate halved this often.
    pub fn close_window(&mut self, halvings: u32) -> Window {
        self.take_census();
        self.pipeline.count_processes();
        let end_ns = clock::monotonic_ns();
        self.pipeline.probes.set_halvings(halvings);
        self.pipeline.probes.start_generation(end_ns);
        self.read_system(end_ns, 0, true);
        self.drain();
        self.pipeline.collector.holdings.advance(end_ns);
        let run = self.wind_up(end_ns, false);
        (self.run.start_monotonic_ns, self.run.halvings) = (end_ns, halvings);
        let (counted_ns, read_ns) = (run.start_unix_ns + run.duration_ns, clock::to_unix_ns(end_ns));
        self.run.start_unix_ns = if counted_ns.abs_diff(read_ns) > CLOCK_STEP_NS { read_ns } else { counted_ns };
        if self.options.is_continuous {
            self.due[1] = tokio::time::Instant::now() + Duration::from_nanos(self.pace.census_ns);
        }
        self.pipeline.collector.close_window(run)
    }

    /// Has the places of the closed windows named, in the background.
    pub fn ask_for_names(&mut self) {
        let collector = &mut self.pipeline.collector;
        collector.stacks.places.ask_for_names(true, &mut collector.ledger);
    }

    pub fn has_names(&mut self) -> bool {
        let collector = &mut self.pipeline.collector;
        collector.stacks.places.take_names(usize::MAX, &mut collector.ledger)
    }

    pub fn wait_for_names(&mut self) {
        let collector = &mut self.pipeline.collector;
        collector.stacks.places.take_names(0, &mut collector.ledger);
    }

    /// With the names that there are by now.
    pub fn conclude(&mut self, window: Window) -> Recording {
        self.pipeline.collector.conclude(window)
    }

    pub fn keep_checkpoints(&mut self) {
        self.pipeline.collector.recent = Some(Recent::default());
    }

    /// Whether its time is up by then.
    pub fn ends_by(&self, moment: tokio::time::Instant) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= moment)
    }

    /// A copy of what has been added since the last one, as a window. Its places are named in the background.
    pub fn checkpoint(&mut self) -> Window {
        self.drain();
        let collector = &mut self.pipeline.collector;
        collector.stacks.places.ask_for_names(false, &mut collector.ledger);
        collector.checkpoint(&self.run, clock::monotonic_ns())
    }

    pub fn conclude_checkpoint(&mut self, window: Window) -> Recording {
        let collector = &mut self.pipeline.collector;
        collector.name_tickets();
        let mut recording = window.into_recording(&mut Ledger::default());
        recording.run.cost = None;
        recording.notes.extend_from_slice(&collector.ledger.standing_notes);
        recording.notes.push(
            "this was saved on the way by a recorder that did not finish: it has no exact totals, timelines or count of all losses"
                .to_owned(),
        );
        recording
    }

    /// Frees what no window needs any more. With `sheds`, that includes caches, and some detail of what is held.
    pub fn shrink(&mut self, sheds: bool) {
        let Pipeline { probes, collector, .. } = &mut self.pipeline;
        probes
            .remove_ended_if_crowded(|process| !self.system.is_running(process.pid))
            .iter()
            .for_each(|process| collector.process_ended(process));
        collector.tasks.shrink();
        if collector.stacks.shrink(sheds) {
            probes.start_script_epoch(clock::monotonic_ns());
        }
        if collector.holdings.blocks() > if sheds { MAX_BLOCKS_WHEN_SHORT } else { MAX_BLOCKS } {
            collector.holdings.thin();
        }
    }

    /// Enters what the kernel has only counted, and describes the window.
    fn wind_up(&mut self, end_ns: u64, is_final: bool) -> Run {
        self.pipeline.count_losses(&self.slots(), end_ns);
        let Pipeline { probes, collector, counted, blocks, .. } = &mut self.pipeline;
        counted.collect(u64::MAX, probes, collector);
        if self.options.has(slot::OFF_CPU) {
            blocks.close_window(end_ns, is_final, probes, collector);
        }
        probes.flush_log();
        Run { duration_ns: end_ns - collector.start_ns, ..self.run.clone() }
    }

    /// Stops sampling, and returns the last window.
    pub fn end(mut self, ending: Ending) -> Finished {
        self.pipeline.cpus.stop();
        let end_ns = clock::monotonic_ns();
        self.take_census();
        self.read_system(end_ns, self.pace.system_ns, true);
        self.pipeline.probes.detach_tracepoints();
        while self.drain() {}
        self.pipeline.count_processes();
        let survivors: Vec<_> = self.survivors().collect();
        self.command.iter_mut().for_each(|command| command.note_descendants(&self.system, survivors.iter().copied()));

        let mut run = self.wind_up(end_ns, true);
        let Pipeline { cpus, mut collector, scheduling, heap, blocks, .. } = self.pipeline;
        let members = || self.options.target.members(&self.system).into_iter().chain(survivors).collect();
        // A process may have spent part of its time outside a cgroup, so there its samples and its sums differ.
        let is_comparable = !matches!(self.options.target, Target::Cgroup(_));
        let seen_blocked_ns = if is_comparable { blocks.long_ns } else { 0 };
        let (sums, charged_ns) = scheduling.and_then(|sums| sums.finish(&members(), end_ns, seen_blocked_ns)).unzip();
        run.scheduling = sums;
        collector.charged_ns = charged_ns.filter(|_| is_comparable).unwrap_or_default();
        collector.events_mut().iter_mut().for_each(|spec| spec.event.ran_share = cpus.ran_share(spec.slot));
        // Closing a perf event waits for the kernel, and nothing else has to wait for that.
        let _ = std::thread::Builder::new().spawn(move || drop(cpus));
        let (recording, leftovers) = collector.finish(run);
        Finished { recording, ending, command: self.command, _leftovers: (leftovers, heap) }
    }
}
