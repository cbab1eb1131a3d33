//! The events that can be asked for, and what `-e` makes of them.

use anyhow::{Result, bail, ensure};
use memprof_common::slot;

use crate::model::{self, Event, Unit};
use crate::sys::perf::{CPU_CLOCK, Selector, TYPE_CACHE, TYPE_HARDWARE, TYPE_RAW, TYPE_SOFTWARE};

/// The slots of the events that user space works out from others.
pub mod derived {
    use memprof_common::slot::COUNT;

    pub const HEAP_ALLOC_OBJECTS: u32 = COUNT;
    /// Pages, heap bytes and heap objects.
    pub const LIVE: [u32; 3] = [COUNT + 1, COUNT + 2, COUNT + 3];
    pub const PEAK: [u32; 3] = [COUNT + 4, COUNT + 5, COUNT + 6];
}

/// The events that are not perf counters, with the group that also names each.
const OWN: [(&str, &str, Unit, u32); 12] = [
    (model::CPU, "", Unit::Nanoseconds, slot::CPU),
    (model::OFF_CPU, "", Unit::Nanoseconds, slot::OFF_CPU),
    (model::PAGE_ALLOC, "pages", Unit::Bytes, slot::PAGE_ALLOC),
    (model::PAGE_FREE, "pages", Unit::Bytes, slot::PAGE_FREE),
    (model::PAGE_LIVE, "pages", Unit::Bytes, derived::LIVE[0]),
    (model::PAGE_PEAK, "pages", Unit::Bytes, derived::PEAK[0]),
    (model::HEAP_ALLOC, "heap", Unit::Bytes, slot::HEAP_ALLOC),
    (model::HEAP_LIVE, "heap", Unit::Bytes, derived::LIVE[1]),
    (model::HEAP_PEAK, "heap", Unit::Bytes, derived::PEAK[1]),
    (model::HEAP_ALLOC_OBJECTS, "heap", Unit::Events, derived::HEAP_ALLOC_OBJECTS),
    (model::HEAP_LIVE_OBJECTS, "heap", Unit::Events, derived::LIVE[2]),
    (model::HEAP_PEAK_OBJECTS, "heap", Unit::Events, derived::PEAK[2]),
];

const DEFAULTS: [&str; 6] =
    [model::CPU, model::CYCLES, model::INSTRUCTIONS, model::BRANCH_MISSES, model::CACHE_MISSES, "pages"];

/// Whether any of the events needs the heap library.
pub fn needs_heap(events: &[EventSpec]) -> bool {
    events.iter().any(|spec| members("heap").contains(&&*spec.event.name))
}

/// Whether any of the events needs pages followed to their frees.
pub fn needs_owners(events: &[EventSpec]) -> bool {
    events.iter().any(|spec| [derived::LIVE[0], derived::PEAK[0]].contains(&spec.slot))
}

/// The events that a name stands for. A peak over part of a recording comes from the history of what is live.
fn members(name: &str) -> Vec<&str> {
    let group: Vec<_> =
        OWN.iter().filter(|&&(_, group, ..)| group == name && !name.is_empty()).map(|&(name, ..)| name).collect();
    let live = Event::new(name, Unit::Bytes).level().map(|(live, _)| live);
    if group.is_empty() { [canonical(name)].into_iter().chain(live).collect() } else { group }
}

/// perf's other names for an event.
const ALIASES: [(&str, &str); 9] = [
    ("cpu-clock", model::CPU),
    ("task-clock", model::CPU),
    ("cpu-cycles", model::CYCLES),
    ("branch-instructions", "branches"),
    ("idle-cycles-frontend", "stalled-cycles-frontend"),
    ("idle-cycles-backend", "stalled-cycles-backend"),
    ("faults", "page-faults"),
    ("cs", "context-switches"),
    ("migrations", "cpu-migrations"),
];

// In these three tables, an entry's position gives its number in the perf ABI.
const HARDWARE: [&str; 10] = [
    model::CYCLES,
    model::INSTRUCTIONS,
    "cache-references",
    model::CACHE_MISSES,
    "branches",
    model::BRANCH_MISSES,
    "bus-cycles",
    "stalled-cycles-frontend",
    "stalled-cycles-backend",
    "ref-cycles",
];
/// The two clocks come before these.
const SOFTWARE: [&str; 7] = [
    "page-faults",
    "context-switches",
    "cpu-migrations",
    "minor-faults",
    "major-faults",
    "alignment-faults",
    "emulation-faults",
];
const CACHES: [&str; 7] = ["L1-dcache", "L1-icache", "LLC", "dTLB", "iTLB", "branch", "node"];
const CACHE_OPERATIONS: [[&str; 2]; 3] =
    [["loads", "load-misses"], ["stores", "store-misses"], ["prefetches", "prefetch-misses"]];

#[derive(Clone, Debug, PartialEq)]
pub struct EventSpec {
    pub event: Event,
    pub slot: u32,
    /// `None` for the events that come from tracepoints.
    pub selector: Option<Selector>,
    /// Whether it was asked for by name, so that going without it is an error.
    pub required: bool,
}

/// The events for a list such as `cpu,page-faults`. A leading `+` keeps the defaults.
pub fn select(lists: &[String]) -> Result<Vec<EventSpec>> {
    let keeps_defaults = lists.iter().all(|list| list.starts_with('+'));
    let defaults = DEFAULTS.into_iter().filter(|_| keeps_defaults).flat_map(members).map(|name| (name, false));
    let asked =
        lists.iter().flat_map(|list| list.split(',')).flat_map(|name| members(name.trim().trim_start_matches('+')));

    let (mut specs, mut next_slot) = (Vec::<EventSpec>::new(), slot::FIRST_COUNTER);
    for (name, required) in defaults.chain(asked.map(|name| (name, true))) {
        if let Some(known) = specs.iter_mut().find(|spec| spec.event.name == name) {
            known.required |= required;
            continue;
        }
        let (unit, slot, selector) = match OWN.iter().find(|&&(own, ..)| own == name) {
            Some(&(_, _, unit, slot)) => (unit, slot, (slot == slot::CPU).then_some(CPU_CLOCK)),
            None => {
                ensure!(
                    next_slot < slot::COUNT,
                    "too many events: at most {} counters at once",
                    slot::COUNT - slot::FIRST_COUNTER
                );
                next_slot += 1;
                (Unit::Events, next_slot - 1, Some(counter(name)?))
            }
        };
        specs.push(EventSpec { event: Event::new(name, unit), slot, selector, required });
    }
    Ok(specs)
}

fn canonical(name: &str) -> &str {
    ALIASES.into_iter().find(|&(alias, _)| alias == name).map_or(name, |(_, name)| name)
}

fn counters() -> impl Iterator<Item = (String, Selector)> {
    let numbered = |kind, first, names: &'static [&str]| {
        names.iter().zip(first..).map(move |(name, config)| (name.to_string(), Selector { kind, config }))
    };
    let caches = CACHES.iter().zip(0..).flat_map(|(cache, id)| {
        CACHE_OPERATIONS.as_flattened().iter().zip(0..).map(move |(operation, index)| {
            (
                format!("{cache}-{operation}"),
                Selector { kind: TYPE_CACHE, config: id | (index / 2) << 8 | (index % 2) << 16 },
            )
        })
    });
    numbered(TYPE_HARDWARE, 0, &HARDWARE).chain(numbered(TYPE_SOFTWARE, 2, &SOFTWARE)).chain(caches)
}

fn counter(name: &str) -> Result<Selector> {
    if let Some((_, selector)) = counters().find(|(known, _)| known == name) {
        return Ok(selector);
    }
    let digits = name.strip_prefix('r').filter(|digits| digits.len() <= 16 && !digits.starts_with('+'));
    if let Some(config) = digits.and_then(|digits| u64::from_str_radix(digits, 16).ok()) {
        return Ok(Selector { kind: TYPE_RAW, config });
    }
    let known = OWN
        .into_iter()
        .flat_map(|(name, group, ..)| [name, group])
        .filter(|name| !name.is_empty())
        .map(str::to_owned)
        .chain(counters().map(|(name, _)| name));
    let hint = crate::spelling::did_you_mean(name, known);
    bail!(
        "unknown event `{name}`.{hint} Use {}, heap, off-cpu, one of perf's generic names such as page-faults, or rNNNN for a raw one",
        DEFAULTS.join(", ")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(lists: &[&str]) -> Vec<String> {
        let lists: Vec<_> = lists.iter().map(|list| list.to_string()).collect();
        select(&lists).unwrap().into_iter().map(|spec| spec.event.name).collect()
    }

    #[test]
    fn a_list_replaces_the_defaults_and_a_plus_adds_to_them() {
        assert_eq!(names(&[])[4..], ["cache-misses", "page-alloc", "page-free", "page-live", "page-peak"]);
        assert_eq!(names(&["faults, cpu", "cpu-clock"]), ["page-faults", "cpu"]);
        assert_eq!(names(&["+off-cpu,cs"])[9..], ["off-cpu", "context-switches"]);
    }

    #[test]
    fn counters_have_perfs_numbers() {
        assert_eq!(counter("branch-misses").unwrap(), Selector { kind: TYPE_HARDWARE, config: 5 });
        assert_eq!(counter("major-faults").unwrap(), Selector { kind: TYPE_SOFTWARE, config: 6 });
        assert_eq!(counter("dTLB-store-misses").unwrap(), Selector { kind: TYPE_CACHE, config: 0x1_0103 });
        assert_eq!(counter("r01c2").unwrap(), Selector { kind: TYPE_RAW, config: 0x1c2 });
    }
}
