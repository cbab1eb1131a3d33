//! Loads the embedded BPF object, attaches its programs, and reads its maps.

mod btf;
pub mod layout;
mod rings;

use std::collections::BTreeSet;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use aya::maps::{Array, CgroupArray, HashMap, Map, MapData, MapError, RingBuf};
use aya::programs::uprobe::{UProbeLink, UProbeScope};
use aya::programs::{Iter, PerfEvent, ProgramError, RawTracePoint, UProbe};
use aya::{Btf, Ebpf, EbpfLoader, RawTracePointRunOptions, TestRun};
use aya_log::EbpfLogger;
use memprof_common::{
    Block, Count, FIXED_SAMPLERS, KERNEL_NAME_BYTES, Loss, Process, Runtime, SPREAD_SAMPLERS, Sample, Settings, scope,
    signal, widening,
};
pub use rings::{Record, Rings};

use crate::sys::bpf::{Plain, link_to_perf_event};
use crate::sys::privileges::without_files;

/// `cargo xtask bpf` builds it from `memprof-ebpf`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../bpf/memprof.bpf.o");

/// The most processes that a target may have at once. The same holds for its threads with `off-cpu`.
pub const MAX_PROCESSES: u32 = 32_768;
const MAX_COUNTED_STACKS: u32 = 8192;
const MAX_PAGE_SITES: u32 = 8192;
/// A kernel without transparent huge pages lacks these tracepoints.
const OF_HUGE_PAGES: [&str; 2] = ["remove_migration_pmd", "mm_collapse_huge_page_isolate"];

pub struct Plan {
    pub settings: Settings,
    pub ring_bytes: u32,
    pub perf_events: bool,
    pub page_alloc: bool,
    pub page_free: bool,
    pub off_cpu: bool,
    pub heap: bool,
}

impl Plan {
    /// The programs that it needs, with their tracepoints, in the order in which to attach them.
    fn tracepoints(&self) -> Vec<(&'static str, &'static str)> {
        let all = [
            (true, "process_free", "sched_process_free"),
            (true, "process_exit", "sched_process_exit"),
            (true, "process_exec", "sched_process_exec"),
            (true, "process_fork", "sched_process_fork"),
            (true, "process_oom", "mark_victim"),
            (self.settings.follows_pages != 0, "page_remapped", "remove_migration_pte"),
            (self.settings.follows_pages != 0, "page_remapped", OF_HUGE_PAGES[0]),
            (self.settings.follows_pages != 0, "pages_isolated", OF_HUGE_PAGES[1]),
            (self.page_free, "page_free", "mm_page_free"),
            (self.page_alloc, "page_alloc", "mm_page_alloc"),
            (self.off_cpu, "wakeup", "sched_wakeup"),
            (self.off_cpu, "switch", "sched_switch"),
        ];
        all.into_iter().filter(|&(needed, ..)| needed).map(|(_, program, tracepoint)| (program, tracepoint)).collect()
    }
}

pub struct Probes {
    ebpf: Ebpf,
    tracepoints: Vec<(&'static str, &'static str)>,
    attached: Vec<aya::programs::raw_trace_point::RawTracePointLink>,
    heap_probes: Vec<UProbeLink>,
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
    processes: HashMap<MapData, u32, Plain<Process>>,
    /// How many were in that table at the last look.
    seen_processes: std::cell::Cell<u32>,
    listed: HashMap<MapData, u32, u32>,
    gaps: HashMap<MapData, u32, Plain<[u64; 2]>>,
    runtimes: HashMap<MapData, u32, Plain<Runtime>>,
    blocks: HashMap<MapData, u32, Plain<Block>>,
    counts: HashMap<MapData, u64, Plain<Count>>,
    losses: Array<MapData, Plain<Count>>,
    signals: Array<MapData, u64>,
    kernel_name: Array<MapData, Plain<[u8; KERNEL_NAME_BYTES]>>,
}

fn take_map<M: TryFrom<Map, Error = MapError>>(ebpf: &mut Ebpf, name: &str) -> Result<M> {
    Ok(ebpf.take_map(name).with_context(|| format!("the BPF object has no map {name}"))?.try_into()?)
}

fn program<'a, P>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut P>
where
    &'a mut P: TryFrom<&'a mut aya::programs::Program, Error = ProgramError>,
{
    Ok(ebpf.program_mut(name).with_context(|| format!("the BPF object has no program {name}"))?.try_into()?)
}

/// The verifier's log is long, and ends with the reason and some lines of statistics.
fn rejected(name: &str, error: ProgramError) -> anyhow::Error {
    let ProgramError::LoadError { io_error, verifier_log } = error else { return error.into() };
    log::debug!("{verifier_log}");
    let log = verifier_log.to_string();
    let is_statistics = |line: &&str| {
        ["processed ", "stack depth", "subprog ", "verification time"].iter().any(|start| line.starts_with(start))
    };
    let reason = log.lines().rfind(|line| !is_statistics(line)).map(|line| format!(", {line}")).unwrap_or_default();
    anyhow!("program {name}: {io_error}{reason}")
}

impl Probes {
    /// Loads the programs that the plan needs. None of them runs yet.
    pub fn load(plan: &Plan) -> Result<(Self, Rings)> {
        let settings = Plain(plan.settings);
        let ring_names: Vec<_> = (0..=plan.settings.ring_mask).map(|index| format!("RING{index}")).collect();
        let sized = |needed: bool, entries: u32| if needed { entries } else { 1 };
        // Nothing in the object is relocated against the kernel's types. A new loader parses them all the same, if it
        // can find them, which takes 25 ms and 22 MB.
        let mut loader = without_files(EbpfLoader::new);
        loader.btf(None).override_global("SETTINGS", &settings, true);
        let lists = matches!(plan.settings.scope, scope::LISTED | scope::CGROUP);
        loader.map_max_entries("PROCESSES", MAX_PROCESSES);
        loader.map_max_entries("LISTED", sized(lists, MAX_PROCESSES));
        loader.map_max_entries("BLOCKS", sized(plan.off_cpu, MAX_PROCESSES));
        let has_sites = plan.settings.page_widening == widening::BY_SITE;
        loader.map_max_entries("SITE_SAMPLERS", sized(has_sites, MAX_PAGE_SITES));
        loader.map_max_entries("PAGE_SAMPLERS", FIXED_SAMPLERS + sized(has_sites, SPREAD_SAMPLERS));
        loader.map_max_entries("COUNTS", MAX_COUNTED_STACKS);
        loader.map_max_entries("SAMPLED_PAGES", plan.settings.page_words);
        for name in &ring_names {
            loader.map_max_entries(name, plan.ring_bytes);
        }
        let mut ebpf = loader.load(OBJECT)?;

        let tracepoints = plan.tracepoints();
        for name in tracepoints.iter().map(|&(name, _)| name).chain(["kernel_name"]).collect::<BTreeSet<_>>() {
            program::<RawTracePoint>(&mut ebpf, name)?.load().map_err(|error| rejected(name, error))?;
        }
        if plan.perf_events {
            program::<PerfEvent>(&mut ebpf, "sample")?.load().map_err(|error| rejected("sample", error))?;
        }
        if plan.heap {
            program::<UProbe>(&mut ebpf, "heap_call")?.load().map_err(|error| rejected("heap_call", error))?;
        }
        if plan.off_cpu {
            program::<Iter>(&mut ebpf, "sweep")?
                .load("task", &Btf::from_sys_fs()?)
                .map_err(|error| rejected("sweep", error))?;
        }

        let rings = ring_names.iter().map(|name| take_map::<RingBuf<_>>(&mut ebpf, name)).collect::<Result<_>>()?;
        let probes = Self {
            tracepoints,
            attached: Vec::new(),
            heap_probes: Vec::new(),
            logger: (plan.settings.logs != 0).then(|| EbpfLogger::init(&mut ebpf)).transpose()?,
            processes: take_map(&mut ebpf, "PROCESSES")?,
            seen_processes: 0.into(),
            listed: take_map(&mut ebpf, "LISTED")?,
            gaps: take_map(&mut ebpf, "GAPS")?,
            runtimes: take_map(&mut ebpf, "RUNTIMES")?,
            blocks: take_map(&mut ebpf, "BLOCKS")?,
            counts: take_map(&mut ebpf, "COUNTS")?,
            losses: take_map(&mut ebpf, "LOSSES")?,
            signals: take_map(&mut ebpf, "SIGNALS")?,
            kernel_name: take_map(&mut ebpf, "KERNEL_NAME")?,
            ebpf,
        };
        Ok((probes, Rings { rings, ring_bytes: plan.ring_bytes as usize }))
    }

    pub fn set_cgroup(&mut self, directory: impl AsFd) -> Result<()> {
        let map = self.ebpf.map_mut("CGROUP").context("the BPF object has no map CGROUP")?;
        Ok(CgroupArray::try_from(map)?.set(0, directory.as_fd(), 0)?)
    }

    /// Adds a running process to the target.
    pub fn list(&mut self, pid: u32) -> Result<()> {
        self.listed.insert(pid, 1, 0).with_context(|| format!("the target has more than {MAX_PROCESSES} processes"))
    }

    /// Says how to read a process's stacks, or that there is nothing special about them. False if there is no room.
    pub fn set_runtime(&mut self, pid: u32, runtime: Option<Runtime>) -> bool {
        match runtime {
            Some(runtime) => self.runtimes.insert(pid, Plain(runtime), 0).is_ok(),
            None => {
                // An exec has often removed it already.
                let _ = self.runtimes.remove(&pid);
                true
            }
        }
    }

    /// Says which part of a thread's stack needs no copying. Without room for that, it is merely copied.
    pub fn set_gap(&mut self, kernel_tid: u32, gap: Option<[u64; 2]>) {
        let _ = match gap {
            Some(gap) => self.gaps.insert(kernel_tid, Plain(gap), 0),
            None => self.gaps.remove(&kernel_tid),
        };
    }

    pub fn attach_tracepoints(&mut self) -> Result<()> {
        for &(name, tracepoint) in &self.tracepoints {
            let program = program::<RawTracePoint>(&mut self.ebpf, name)?;
            let link = match program.attach(tracepoint) {
                Err(_) if OF_HUGE_PAGES.contains(&tracepoint) => continue,
                link => link.with_context(|| format!("tracepoint {tracepoint}"))?,
            };
            self.attached.push(program.take_link(link)?);
        }
        Ok(())
    }

    pub fn detach_tracepoints(&mut self) {
        while self.attached.pop().is_some() {}
        self.heap_probes.clear();
    }

    /// Probes the heap library, in every process that maps this file.
    pub fn attach_heap_probe(&mut self, library: &Path, file_offset: u64) -> Result<()> {
        let program = program::<UProbe>(&mut self.ebpf, "heap_call")?;
        let link = program.attach(file_offset, library, UProbeScope::AllProcesses)?;
        self.heap_probes.push(program.take_link(link)?);
        Ok(())
    }

    /// Samples into `slot` at each overflow of the event, until the returned link is dropped.
    pub fn attach_perf_event(&mut self, event: RawFd, slot: u32) -> Result<OwnedFd> {
        let program = program::<PerfEvent>(&mut self.ebpf, "sample")?;
        Ok(link_to_perf_event(program.fd()?.as_fd(), event, slot.into())?)
    }

    /// The target's processes that have not been reported as freed.
    pub fn processes(&self) -> impl Iterator<Item = Process> {
        self.seen_processes.set(0);
        self.processes
            .iter()
            .flatten()
            .inspect(|_| self.seen_processes.update(|seen| seen + 1))
            .map(|(_, process)| process.0)
    }

    /// A process whose end found no room in a ring stays in the table. Takes those out once that is half full.
    pub fn remove_ended_if_crowded(&mut self, has_ended: impl Fn(&Process) -> bool) -> Vec<Process> {
        let mut all: Vec<_> = if self.seen_processes.get() > MAX_PROCESSES / 2 {
            self.processes.iter().flatten().collect()
        } else {
            Vec::new()
        };
        all.retain(|(key, process)| has_ended(&process.0) && self.processes.remove(key).is_ok());
        all.into_iter().map(|(_, process)| process.0).collect()
    }

    /// The threads that are blocked now, by their ids in the initial PID namespace.
    pub fn open_blocks(&self) -> impl Iterator<Item = (u32, Block)> {
        self.blocks.iter().flatten().map(|(tid, block)| (tid, block.0)).filter(|(_, block)| block.since_ns != 0)
    }

    /// Describes the threads whose blocks are long and have no stack yet. No stack bytes come with them.
    pub fn sweep(&mut self) -> Result<Vec<Sample>> {
        let program = program::<Iter>(&mut self.ebpf, "sweep")?;
        let link = program.attach()?;
        let mut bytes = Vec::new();
        match program.take_link(link)?.into_file()?.read_to_end(&mut bytes) {
            // The kernel says this after a million threads with nothing to write.
            Err(error) if error.kind() != std::io::ErrorKind::WouldBlock => return Err(error.into()),
            _ => {}
        }
        Ok(bytes.chunks_exact(size_of::<Sample>()).map(bytemuck::pod_read_unaligned).collect())
    }

    pub fn block_skipped_ns(&self) -> u64 {
        self.signals.get(&signal::BLOCK_SKIPPED_NS, 0).unwrap_or(0)
    }

    /// Removes the repeats counted under a key whose period is over.
    pub fn take_count(&mut self, key: u64) -> Count {
        let count = self.counts.get(&key, 0).map(|count| count.0).unwrap_or_default();
        let _ = self.counts.remove(&key);
        count
    }

    /// Keeps stacks from being counted together with earlier ones that had the same addresses.
    pub fn start_generation(&mut self, now_ns: u64) {
        let _ = self.signals.set(signal::GENERATION, now_ns, 0);
    }

    pub fn set_halvings(&mut self, halvings: u32) {
        let _ = self.signals.set(signal::HALVINGS, u64::from(halvings), 0);
    }

    /// Has every Python function described again, the next time that it is sampled.
    pub fn start_script_epoch(&mut self, now_ns: u64) {
        let _ = self.signals.set(signal::SCRIPT_EPOCH, now_ns, 0);
    }

    /// What the event in `slot` has lost so far for one reason.
    pub fn lost(&self, loss: Loss, slot: u32) -> Count {
        self.losses.get(&loss.index(slot), 0).map(|count| count.0).unwrap_or_default()
    }

    /// The function that holds a kernel address right now. If it is in a module, that one's name follows after a space.
    pub fn kernel_name(&mut self, address: u64) -> Option<String> {
        let mut options = RawTracePointRunOptions::default();
        options.args[0] = address;
        program::<RawTracePoint>(&mut self.ebpf, "kernel_name").ok()?.test_run(options).ok()?;
        let text = self.kernel_name.get(&0, 0).ok()?.0;
        // Without a symbol, the kernel gives the address back.
        let name = text.split(|&byte| byte == 0).next()?;
        (!name.is_empty() && !name.starts_with(b"0x")).then(|| String::from_utf8_lossy(name).into_owned())
    }

    /// Passes the programs' diagnostics on to the log.
    pub fn flush_log(&mut self) {
        self.logger.as_mut().map(EbpfLogger::flush);
    }
}
