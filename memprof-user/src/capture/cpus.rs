//! Keeps the perf events open on every online CPU.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use anyhow::{Result, anyhow, bail};

use super::{EventSpec, Options};
use crate::bpf::Probes;
use crate::procfs::{Pmu, System};
use crate::sys::perf::{Change, Counter, Selector, SideBand, TYPE_RAW, TYPE_SOFTWARE};

/// Room for some 500 execs between two reads.
const SIDE_BAND_BYTES: usize = 256 << 10;
const MIN_SIDE_BAND_BYTES: usize = 4 << 10;

struct Cpu {
    side_band: SideBand,
    /// With each counter's slot and its link to the BPF program.
    counters: Vec<(u32, Counter, OwnedFd)>,
}

pub struct Cpus {
    system: System,
    frequency_hz: u64,
    selectors: Vec<(u32, Selector)>,
    side_band_bytes: usize,
    /// Whether every change wakes memprof, and not only a side band that is filling up.
    is_prompt: bool,
    online: BTreeMap<u32, Cpu>,
    /// By slot, the time enabled and the time running of the counters that have been closed.
    times_ns: BTreeMap<u32, (u64, u64)>,
}

/// The event as the unit that serves `cpu` wants it named, on machines with more than one kind of core.
fn on_pmu(selector: Selector, cpu: u32, pmus: &[Pmu]) -> Selector {
    match pmus.iter().find(|pmu| pmus.len() > 1 && pmu.cpus.contains(&cpu)) {
        Some(pmu) if selector.kind == TYPE_RAW => Selector { kind: pmu.kind, ..selector },
        // Intel's units are told by the top half of the number. Arm's drivers go by the CPU.
        Some(pmu) if selector.kind != TYPE_SOFTWARE && pmu.name.starts_with("cpu_") => {
            Selector { config: selector.config | u64::from(pmu.kind) << 32, ..selector }
        }
        _ => selector,
    }
}

fn why_not(error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(libc::ENOENT | libc::ENODEV) => "this machine has no such hardware counters".to_owned(),
        Some(libc::EOPNOTSUPP) => "this machine's counters cannot interrupt, so they cannot sample".to_owned(),
        Some(libc::EACCES | libc::EPERM) => "the kernel refuses perf events".to_owned(),
        _ => format!("the kernel says: {error}"),
    }
}

/// Drops the defaults that no CPU can sample, with one line for each cause. One asked for by name is an error.
pub fn keep_available(events: &mut Vec<EventSpec>, system: &System, frequency_hz: u64) -> Result<Vec<String>> {
    let (pmus, online) = (system.core_pmus(), system.online_cpus());
    // One CPU of each kind.
    let of_each = pmus.iter().filter_map(|pmu| pmu.cpus.iter().find(|cpu| online.contains(cpu)));
    let cpus: Vec<u32> = online.first().into_iter().chain(of_each).copied().collect();
    sort_out(events, |selector| {
        let attempts = cpus.iter().map(|&cpu| Counter::open(on_pmu(selector, cpu, &pmus), cpu, frequency_hz).map(drop));
        attempts.reduce(Result::or).unwrap_or(Ok(()))
    })
}

fn sort_out(events: &mut Vec<EventSpec>, try_open: impl Fn(Selector) -> io::Result<()>) -> Result<Vec<String>> {
    let mut skipped = BTreeMap::<String, Vec<String>>::new();
    for spec in std::mem::take(events) {
        let is_software = spec.selector.is_some_and(|selector| selector.kind == TYPE_SOFTWARE);
        // Opening a software event twice would cost more than it could tell.
        match spec.selector.filter(|_| !is_software).map_or(Ok(()), &try_open) {
            Ok(()) => events.push(spec),
            Err(error) if spec.required => {
                bail!(
                    "cannot sample {}: {}. Leave it out of -e; `memprof doctor` says what works here",
                    spec.event.name,
                    why_not(&error)
                )
            }
            Err(error) => skipped.entry(why_not(&error)).or_default().push(spec.event.name),
        }
    }
    let line = |(cause, names): (String, Vec<String>)| {
        let needed_for_cpi = |name: &String| name == crate::model::CYCLES || name == crate::model::INSTRUCTIONS;
        let cpi = if names.iter().any(needed_for_cpi) { ", and so the CPI graph" } else { "" };
        format!("skipped {}{cpi}: {cause}", names.join(", "))
    };
    Ok(skipped.into_iter().map(line).collect())
}

impl Cpus {
    /// Opens the events. The side band runs from here on; the counters wait for [`Self::enable`].
    pub fn open(system: &System, options: &Options, probes: &mut Probes) -> Result<Self> {
        let selectors = options.events.iter().filter_map(|spec| Some((spec.slot, spec.selector?))).collect();
        let (online, times_ns) = Default::default();
        let mut cpus = Self {
            system: system.clone(),
            frequency_hz: options.frequency_hz,
            is_prompt: !options.is_continuous,
            selectors,
            side_band_bytes: SIDE_BAND_BYTES,
            online,
            times_ns,
        };
        loop {
            match system.online_cpus().into_iter().try_for_each(|cpu| cpus.add(cpu, probes)) {
                Ok(()) => return Ok(cpus),
                // The limit on locked memory is shared by all CPUs.
                Err(error) if error.is::<LockedMemory>() && cpus.side_band_bytes > MIN_SIDE_BAND_BYTES => {
                    cpus.online.clear();
                    cpus.side_band_bytes /= 4;
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn add(&mut self, cpu: u32, probes: &mut Probes) -> Result<()> {
        let refused = |error: io::Error| match error.raw_os_error() {
            Some(libc::EMFILE) => anyhow!("cannot open a perf event on CPU {cpu}: {error}. Raise `ulimit -n`"),
            _ => anyhow!("cannot open a perf event on CPU {cpu}: {error}. `memprof doctor` says what is missing"),
        };
        let wake_bytes = if self.is_prompt { 1 } else { self.side_band_bytes as u32 / 4 };
        let side_band =
            SideBand::open(cpu, wake_bytes).map_err(refused)?.start(self.side_band_bytes).map_err(|_| LockedMemory)?;
        let (pmus, mut counters) = (self.system.core_pmus(), Vec::new());
        for &(slot, selector) in &self.selectors {
            match Counter::open(on_pmu(selector, cpu, &pmus), cpu, self.frequency_hz) {
                Ok(counter) => {
                    let link = probes.attach_perf_event(counter.as_raw_fd(), slot)?;
                    counters.push((slot, counter, link));
                }
                // Not every kind of core has every event.
                Err(error) if pmus.len() > 1 && error.raw_os_error() == Some(libc::ENOENT) => {}
                Err(error) => return Err(refused(error)),
            }
        }
        self.online.insert(cpu, Cpu { side_band, counters });
        Ok(())
    }

    pub fn enable(&mut self) -> io::Result<()> {
        self.online.values_mut().flat_map(|cpu| &mut cpu.counters).try_for_each(|(_, counter, _)| counter.enable())
    }

    /// Opens the events on CPUs that have come online, and returns those CPUs. With `thoroughly`, that
    /// includes any that went away and came back unseen, which takes an interrupt on each to find out.
    pub fn follow_hotplug(
        &mut self,
        probes: &mut Probes,
        thoroughly: bool,
        changes: &mut Vec<(u64, Change)>,
    ) -> Vec<u32> {
        let online = self.system.online_cpus();
        let is_gone =
            |number: &u32, cpu: &mut Cpu| !online.contains(number) || thoroughly && cpu.side_band.has_stopped();
        for (_, mut cpu) in self.online.extract_if(.., is_gone) {
            cpu.side_band.drain(changes);
            cpu.stop(&mut self.times_ns);
        }
        let mut added: Vec<_> = online.into_iter().filter(|cpu| !self.online.contains_key(cpu)).collect();
        added.retain(|&cpu| self.add(cpu, probes).and_then(|()| Ok(self.enable()?)).is_ok());
        added
    }

    pub fn drain_changes(&mut self, changes: &mut Vec<(u64, Change)>) {
        self.online.values_mut().for_each(|cpu| cpu.side_band.drain(changes));
    }

    /// They become readable with each change.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.online.values().map(|cpu| cpu.side_band.as_fd())
    }

    pub fn stop(&mut self) {
        self.online.values_mut().for_each(|cpu| cpu.stop(&mut self.times_ns));
    }

    /// Once stopped: the share of the time for which the event in `slot` was on the hardware, if not all of it.
    pub fn ran_share(&self, slot: u32) -> Option<f64> {
        self.times_ns
            .get(&slot)
            .filter(|(enabled, running)| running < enabled)
            .map(|&(enabled, running)| running as f64 / enabled as f64)
    }
}

impl Cpu {
    fn stop(&mut self, times_ns: &mut BTreeMap<u32, (u64, u64)>) {
        for (slot, counter, _) in &mut self.counters {
            let _ = counter.disable();
            let ((enabled, running), total) = (counter.enabled_and_running_ns(), times_ns.entry(*slot).or_default());
            *total = (total.0 + enabled, total.1 + running);
        }
    }
}

#[derive(Debug)]
struct LockedMemory;

impl std::fmt::Display for LockedMemory {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(
            "too little locked memory for a perf buffer on each CPU. Raise `ulimit -l` or kernel.perf_event_mlock_kb",
        )
    }
}

impl std::error::Error for LockedMemory {}

#[cfg(test)]
mod tests {
    use super::super::events::select;
    use super::*;
    use crate::sys::perf::{CPU_CLOCK, TYPE_HARDWARE};

    /// The part of sysfs that matters, for performance and efficiency cores with CPU 2 offline.
    fn hybrid_machine() -> (tempfile::TempDir, System) {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("devices/system/cpu/online", "0-1,3-5\n"),
            ("bus/event_source/devices/cpu_core/type", "4\n"),
            ("bus/event_source/devices/cpu_core/cpus", "0-3\n"),
            ("bus/event_source/devices/cpu_atom/type", "10\n"),
            ("bus/event_source/devices/cpu_atom/cpus", "4-5\n"),
            ("bus/event_source/devices/software/type", "1\n"),
        ] {
            let path = root.path().join("sys").join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        let system = System::under(root.path());
        (root, system)
    }

    #[test]
    fn each_kind_of_core_gets_the_event_on_its_own_pmu() {
        let (_root, system) = hybrid_machine();
        let (pmus, instructions) = (system.core_pmus(), Selector { kind: TYPE_HARDWARE, config: 1 });
        let configs: Vec<_> =
            system.online_cpus().into_iter().map(|cpu| on_pmu(instructions, cpu, &pmus).config).collect();
        assert_eq!(configs, [4 << 32 | 1, 4 << 32 | 1, 4 << 32 | 1, 10 << 32 | 1, 10 << 32 | 1]);
        assert_eq!(on_pmu(Selector { kind: TYPE_RAW, config: 0xc0 }, 5, &pmus), Selector { kind: 10, config: 0xc0 });
        assert_eq!(on_pmu(CPU_CLOCK, 5, &pmus), CPU_CLOCK);
        assert_eq!(on_pmu(instructions, 0, &pmus[..1]), instructions);
    }

    #[test]
    fn counters_that_cannot_sample_are_skipped_unless_asked_for() {
        let cannot_sample = |_| Err(io::Error::from_raw_os_error(libc::EOPNOTSUPP));
        let mut defaults = select(&[]).unwrap();
        let notes = sort_out(&mut defaults, cannot_sample).unwrap();
        assert!(
            notes.len() == 1 && notes[0].contains("cycles, instructions") && notes[0].contains("cannot sample"),
            "{notes:?}"
        );
        assert!(defaults.iter().all(|spec| spec.selector.is_none_or(|selector| selector == CPU_CLOCK)));
        assert!(sort_out(&mut select(&["+cycles".into()]).unwrap(), cannot_sample).is_err());
    }
}
