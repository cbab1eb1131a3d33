//! One closed stretch of a capture, and how it becomes a recording once its places have their names.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;
use memprof_common::{Count, Loss, slot};
use rustc_hash::FxHashMap;

use super::collector::Key;
use super::events::EventSpec;
use super::exact;
use super::ledger::Ledger;
use super::places::Place;
use super::stacks::Stack;
use super::tasks::{ProcessId, Task};
use super::timelines::Timelines;
use crate::model::{self, Builder, Mark, Recording, Root, Run, TICK_NS};

/// Functions that start a thread or a coroutine, for when their unwind data does not say so.
const START_FUNCTIONS: [&str; 7] =
    ["_start", "clone", "__clone", "clone3", "__clone3", "__start_context", "make_fcontext"];

/// Each with its tick.
pub type Rows = Vec<((Key, u32), Count)>;

pub struct Window {
    pub run: Run,
    pub(super) events: Vec<EventSpec>,
    pub(super) sums: Rows,
    /// What each holder had at the end of each tick in which that changed, in time order.
    pub(super) history: Rows,
    pub(super) processes: IndexMap<ProcessId, model::Process>,
    pub(super) timelines: Timelines,
    pub(super) marks: Vec<(Mark, Option<ProcessId>)>,
    /// The CPU time that the scheduler has charged to each process.
    pub(super) charged_ns: HashMap<ProcessId, u64>,
    /// Whether places are kept only as functions, and processes without samples only as a total for each name.
    pub(super) is_sparing: bool,
}

/// Numbers the tasks, processes, stacks and places that a window refers to.
#[derive(Default)]
struct Tables {
    builder: Builder,
    is_sparing: bool,
    /// Those that stand for several go by their name.
    processes: IndexMap<(ProcessId, String), model::Process>,
    tasks: FxHashMap<Task, u32>,
    stacks: FxHashMap<Stack, (u32, Option<Loss>)>,
    places: FxHashMap<Place, u32>,
}

impl Tables {
    fn process(&mut self, id: ProcessId, name: &str) -> usize {
        let entry = self.processes.entry((id, if id == ProcessId::default() { name } else { "" }.to_owned()));
        let index = entry.index();
        let process = entry.or_insert_with(|| id.described(name));
        if process.name.is_empty() {
            name.clone_into(&mut process.name);
        }
        index
    }

    fn task(&mut self, who: &Task) -> u32 {
        self.tasks.get(who).copied().unwrap_or_else(|| {
            let process = who.process.map(|id| self.process(id, &who.task.process_name) as u32);
            *self.tasks.entry(who.clone()).or_insert(self.builder.task(model::Task { process, ..who.task.clone() }))
        })
    }

    /// With why it was cut, if it was.
    fn stack(&mut self, walked: &Stack) -> (u32, Option<Loss>) {
        let enter = || {
            let location = |place: &Place| {
                *self.places.entry(place.clone()).or_insert_with(|| place.enter(&mut self.builder, !self.is_sparing))
            };
            let locations: Vec<_> = walked.places.iter().rev().map(location).collect();
            let is_start = |&first| START_FUNCTIONS.contains(&self.builder.function_of(first).name.as_str());
            let cut = walked.cut.filter(|&cut| {
                matches!(cut, Loss::StackTooDeep | Loss::ChainEnded)
                    || locations.len() < 2
                    || !locations.first().is_some_and(is_start)
            });
            let cut = walked.places.iter().any(|place| place.is_unchained()).then_some(Loss::ChainEnded).or(cut);
            let root = if cut.is_some() { Root::Incomplete } else { walked.root };
            (self.builder.stack(model::Stack { root, memory: walked.memory, locations }), cut)
        };
        *self.stacks.entry(walked.clone()).or_insert_with(enter)
    }

    fn add_processes(&mut self, window: &mut Window) {
        let keys = window.sums.iter().chain(&window.history).filter_map(|((key, _), _)| key.task.process);
        let marked = window.marks.iter().filter_map(|&(_, process)| process);
        let sampled: HashSet<_> = keys.chain(marked).filter(|_| window.is_sparing).collect();
        for (id, mut process) in std::mem::take(&mut window.processes) {
            process.timeline = window.timelines.by_process.remove(&id).unwrap_or_default();
            if !window.is_sparing || sampled.contains(&id) || !process.timeline.is_empty() {
                self.processes.insert((id, String::new()), process);
                continue;
            }
            for (event, total) in process.exact.into_iter().filter(|&(_, total)| total > 0) {
                let pool = self.process(ProcessId::default(), &process.name);
                *self.processes[pool].exact.entry(event).or_default() += total;
            }
        }
    }
}

impl Window {
    pub(super) fn into_recording(mut self, ledger: &mut Ledger) -> Recording {
        let mut tables = Tables { is_sparing: self.is_sparing, ..Tables::default() };
        tables.add_processes(&mut self);
        // What arrived while the window was being closed is part of its last tick.
        let last_tick = self.run.duration_ns.checked_sub(1).map_or(u32::MAX, |end_ns| (end_ns / TICK_NS) as u32);
        let sample = |tables: &mut Tables, key: &Key, tick: u32, Count { samples: count, value }| {
            let event = self.events.iter().position(|spec| spec.slot == key.slot)? as u32;
            let (task, (stack, cut)) = (tables.task(&key.task), tables.stack(&key.stack));
            Some((model::Sample { event, task, stack, tick: tick.min(last_tick), value, count }, cut))
        };
        for ((key, tick), count) in &self.sums {
            let Some((sample, cut)) = sample(&mut tables, key, *tick, *count) else { continue };
            tables.builder.add(sample);
            // What is derived from a sample is not cut a second time.
            cut.filter(|_| key.slot < slot::COUNT).inspect(|&loss| ledger.lose(loss, sample.count));
        }
        // Holders that differed may have come by the same names, and then hold their sum.
        let (mut by_holder, mut by_name) = (FxHashMap::<&Key, Count>::default(), FxHashMap::<_, Count>::default());
        let mut history = IndexMap::new();
        for ((key, tick), now) in &self.history {
            let Some((sample, _)) = sample(&mut tables, key, *tick, *now) else { continue };
            let (before, name) =
                (by_holder.insert(key, *now).unwrap_or_default(), (sample.event, sample.task, sample.stack));
            let sum = by_name.entry(name).or_default();
            *sum = Count {
                samples: sum.samples - before.samples + now.samples,
                value: sum.value - before.value + now.value,
            };
            history.insert((sample.tick, name), model::Sample { value: sum.value, count: sum.samples, ..sample });
        }
        let mark = |(mark, process): (Mark, Option<ProcessId>)| Mark {
            process: process.map(|id| tables.process(id, "") as u32),
            ..mark
        };
        let marks = self.marks.into_iter().map(mark).collect();
        let charged = |(id, ran_ns)| Some((tables.processes.get_index_of(&(id, String::new()))?, ran_ns));
        let charged_ns = self.charged_ns.into_iter().filter_map(charged).collect();
        let mut recording = tables.builder.finish(Recording {
            run: self.run,
            events: self.events.into_iter().map(|spec| spec.event).collect(),
            processes: tables.processes.into_values().collect(),
            history: history.into_values().collect(),
            system: self.timelines.system,
            paging: self.timelines.paging,
            marks,
            ..Recording::default()
        });
        exact::make_up_cpu(&mut recording, &charged_ns);
        exact::reconcile(&mut recording);
        ledger.settle(&mut recording);
        recording
    }
}
