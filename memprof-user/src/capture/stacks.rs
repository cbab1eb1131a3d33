//! Turns samples into stacks of places, and in the end gives the places their names.

use std::collections::HashMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use indexmap::IndexSet;
use memprof_common::{Loss, MAX_CHAIN, MAX_SCRIPT_FRAMES, Sample, context, slot};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::ledger::Ledger;
use super::weave::{Woven, weave};
use crate::model::{Kind, Location, Memory, Module, Root, Stack};
use crate::process::{self, Binary, Code, Processes, SourceLine, TargetFile};
use crate::runtimes::{Leftovers, Outcome, Runtimes, Ticket};
use crate::symbols::{self, Address, Namer, Reply, Request};
use crate::sys::target_file::shared_path;
use crate::unwind::{self, Frame, Snapshot, Unwinder};

/// Functions that start a thread or a coroutine, for when their unwind data does not say so.
const START_FUNCTIONS: [&str; 7] =
    ["_start", "clone", "__clone", "clone3", "__clone3", "__start_context", "make_fcontext"];
/// The kernel's way from a tracepoint to memprof's program, which is not part of what is measured.
const PROBE_FUNCTIONS: [&str; 5] = ["bpf_prog_", "bpf_get_stack", "bpf_trace_run", "__bpf_trace_", "__traceiter_"];

/// What allocates below one of these, it does for the page cache.
const CACHE_FUNCTIONS: [&str; 6] = ["filemap_", "__filemap_", "page_cache_", "__page_cache_", "pagecache_", "shmem_"];

/// Names a kernel address. `None` if there is no symbol.
pub type KernelNames<'a> = &'a mut dyn FnMut(u64) -> Option<String>;

#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Walked {
    root: Root,
    memory: Option<Memory>,
    cut: Option<Loss>,
    /// Innermost first.
    places: Vec<u32>,
}

#[derive(Clone, Copy)]
struct KernelPlace {
    place: u32,
    is_probe: bool,
    fills_cache: bool,
}

/// A place in a file that is waiting for its name.
struct Waiting {
    place: u32,
    file_offset: u64,
    address: Option<Address>,
}

/// One file's places, on their way to be named.
pub struct Batch {
    module: Module,
    path: PathBuf,
    waiting: Vec<Waiting>,
    kept_open: (Option<Arc<TargetFile>>, Option<Arc<process::Root>>),
}

pub struct Stacks {
    pub runtimes: Runtimes,
    /// By thread, a part of the stack that has turned out to need no copying, or `None` where that no longer holds.
    pub gaps: Vec<(u32, Option<[u64; 2]>)>,
    unwinder: Unwinder,
    namer: Namer<Batch>,
    walked: IndexSet<Walked, FxBuildHasher>,
    /// Each place's location in the recording, once it has one.
    locations: Vec<u32>,
    in_files: FxHashMap<(u32, u64), u32>,
    in_kernel: FxHashMap<u64, KernelPlace>,
    by_location: FxHashMap<u32, u32>,
    by_ticket: FxHashMap<Ticket, u32>,
    holding: FxHashMap<(u32, Memory), u32>,
    /// By binary.
    waiting: HashMap<u32, Vec<Waiting>>,
    frames: Vec<Frame>,
    scratch: Walked,
}

impl Stacks {
    pub fn new(namer: Namer<Batch>, runtimes: Runtimes) -> Self {
        Self {
            runtimes,
            gaps: Vec::new(),
            unwinder: Default::default(),
            namer,
            walked: Default::default(),
            locations: Default::default(),
            in_files: Default::default(),
            in_kernel: Default::default(),
            by_location: Default::default(),
            by_ticket: Default::default(),
            holding: Default::default(),
            waiting: Default::default(),
            frames: Default::default(),
            scratch: Default::default(),
        }
    }

    /// A stack with no frames, such as that of lost samples.
    pub fn bare(&mut self, root: Root) -> u32 {
        self.walked.insert_full(Walked { root, ..Walked::default() }).0 as u32
    }

    pub fn of(
        &mut self,
        snapshot: Snapshot<'_>,
        processes: &mut Processes,
        kernel_names: KernelNames<'_>,
        ledger: &mut Ledger,
    ) -> (u32, Option<Memory>) {
        let sample = snapshot.sample;
        let mut walked = std::mem::take(&mut self.scratch);
        walked.places.clear();
        let is_for_cache = self.add_kernel_frames(sample, &mut walked.places, kernel_names, ledger);
        walked.cut = (usize::from(sample.kernel_len) >= MAX_CHAIN).then_some(Loss::StackTooDeep);
        walked.root = match sample.context {
            context::EXEC => Root::Exec,
            context::EXIT => Root::Exit,
            context::NOT_TAKEN if walked.places.is_empty() => Root::User,
            context::NOT_TAKEN | context::KERNEL_THREAD => Root::Reached,
            _ => {
                let mut frames = std::mem::take(&mut self.frames);
                let end = self.unwinder.unwind(snapshot, &mut processes.at(sample.pid, sample.time_ns), &mut frames);
                walked.cut = end
                    .err()
                    .or(walked.cut)
                    .or((snapshot.script.len() >= MAX_SCRIPT_FRAMES).then_some(Loss::StackTooDeep));
                if sample.gap_bytes != 0 && end.is_ok() != (sample.gap_is_known != 0) {
                    self.gaps.push((sample.kernel_tid, end.ok().and_then(|()| unwind::largest_gap(&frames))));
                }
                // The heap library's own frames end at the function that the program called.
                if sample.slot == slot::HEAP_ALLOC {
                    let file =
                        |frame: &Frame| if let Code::File(binary, _) = &frame.code { Some(binary.id) } else { None };
                    let inside = frames
                        .iter()
                        .take_while(|frame| file(frame).is_some() && file(frame) == file(&frames[0]))
                        .count();
                    frames.drain(..inside.saturating_sub(1));
                }
                weave(&frames, snapshot.script, |frame| {
                    walked.places.push(match frame {
                        Woven::Script(frame) => {
                            let ticket = self.runtimes.python_frame(frame);
                            self.ticket_place(ticket)
                        }
                        Woven::Native(frame) => self.native_place(frame, sample, processes, ledger),
                    });
                });
                frames.clear();
                self.frames = frames;
                Root::Reached
            }
        };
        let index = self.walked.get_index_of(&walked).unwrap_or_else(|| self.walked.insert_full(walked.clone()).0);
        self.scratch = walked;
        let memory = match (sample.is_movable != 0, is_for_cache) {
            (false, _) => Memory::Kernel,
            (true, true) => Memory::PageCache,
            (true, false) => Memory::Anonymous,
        };
        (index as u32, (sample.slot == slot::PAGE_ALLOC && sample.block != 0).then_some(memory))
    }

    /// The same stack, as the holder of one kind of memory.
    pub fn of_memory(&mut self, stack: u32, memory: Memory) -> u32 {
        *self.holding.entry((stack, memory)).or_insert_with(|| {
            self.walked.insert_full(Walked { memory: Some(memory), ..self.walked[stack as usize].clone() }).0 as u32
        })
    }

    /// Says whether any of them fills the page cache.
    fn add_kernel_frames(
        &mut self,
        sample: &Sample,
        places: &mut Vec<u32>,
        kernel_names: KernelNames<'_>,
        ledger: &mut Ledger,
    ) -> bool {
        let (mut is_in_probe, mut fills_cache) =
            ((slot::PAGE_ALLOC..slot::FIRST_COUNTER).contains(&sample.slot), false);
        for (depth, &address) in sample.kernel.iter().take(sample.kernel_len.into()).enumerate() {
            // A return address may already belong to the next function.
            let address = address.wrapping_sub(u64::from(depth > 0));
            let known = self.in_kernel.get(&address).copied().unwrap_or_else(|| {
                let name = kernel_names(address);
                let starts_as = |starts: &[&str]| {
                    starts.iter().any(|start| name.as_ref().is_some_and(|name| name.starts_with(start)))
                };
                let shown = name.as_deref().filter(|_| !ledger.kernel_is_hidden).unwrap_or("[kernel]");
                let place = self.named_place(ledger.builder.named_location(shown, Kind::Kernel));
                *self.in_kernel.entry(address).or_insert(KernelPlace {
                    place,
                    is_probe: starts_as(&PROBE_FUNCTIONS),
                    fills_cache: starts_as(&CACHE_FUNCTIONS),
                })
            });
            (is_in_probe, fills_cache) = (is_in_probe && known.is_probe, fills_cache || known.fills_cache);
            let is_hidden_again = ledger.kernel_is_hidden && places.last() == Some(&known.place);
            if !(is_in_probe || is_hidden_again || ledger.drops_kernel_frames) {
                places.push(known.place);
            }
        }
        fills_cache
    }

    /// Modules come and go, and others take their addresses.
    pub fn forget_kernel_addresses(&mut self) {
        self.in_kernel.clear();
    }

    fn named_place(&mut self, location: u32) -> u32 {
        *self.by_location.entry(location).or_insert_with(|| {
            self.locations.push(location);
            self.locations.len() as u32 - 1
        })
    }

    fn ticket_place(&mut self, ticket: Ticket) -> u32 {
        *self.by_ticket.entry(ticket).or_insert_with(|| {
            self.locations.push(u32::MAX);
            self.locations.len() as u32 - 1
        })
    }

    fn native_place(&mut self, frame: &Frame, sample: &Sample, processes: &Processes, ledger: &mut Ledger) -> u32 {
        let (binary, file_offset) = match &frame.code {
            Code::File(binary, file_offset) => (binary, *file_offset),
            Code::Anonymous => {
                let ticket = self.runtimes.compiled_code(sample.pid, frame.address, sample.time_ns, processes);
                return self.ticket_place(ticket);
            }
            Code::Unmapped => return self.named_place(ledger.builder.named_location("[unknown]", Kind::Unnamed)),
        };
        *self.in_files.entry((binary.id, file_offset)).or_insert_with(|| {
            let place = self.locations.len() as u32;
            self.locations.push(u32::MAX);
            let address = binary.elf.as_ref().and_then(|elf| elf.address_of(file_offset));
            let address =
                address.map(|address| Address { address, function: self.unwinder.function_at(binary, file_offset) });
            self.waiting.entry(binary.id).or_default().push(Waiting { place, file_offset, address });
            place
        })
    }

    /// Has the places in these binaries named, and lets the binaries go.
    pub fn release(&mut self, binaries: Vec<Rc<Binary>>, ledger: &mut Ledger) {
        for binary in binaries {
            self.unwinder.forget(&binary);
            self.runtimes.forget(&binary);
            let Some(waiting) = self.waiting.remove(&binary.id) else { continue };
            for place in &waiting {
                self.in_files.remove(&(binary.id, place.file_offset));
            }
            let build_id = binary.elf.as_ref().map(|elf| elf.build_id.clone()).unwrap_or_default();
            let module = Module { path: binary.path.to_string_lossy().into_owned(), build_id: hex::encode(&build_id) };
            let root = binary.root.clone();
            // With a build id, the worker can tell a file that was only touched from one that was rewritten.
            let readable = binary
                .file
                .as_ref()
                .filter(|file| binary.elf.is_some() && !(build_id.is_empty() && file.has_changed()));
            let request = readable.map(|file| Request {
                file: shared_path(file).into(),
                path: binary.path.clone().into(),
                root: root.as_ref().map(|root| shared_path(&root.fd).into()),
                build_id,
                addresses: waiting.iter().filter_map(|place| place.address).collect(),
                use_debug_info: true,
            });
            let batch = Batch { module, path: binary.path.clone(), waiting, kept_open: (binary.file.clone(), root) };
            match request {
                Some(request) => self.namer.submit(request, batch),
                None => batch.enter(Reply::default(), &mut self.locations, ledger),
            }
        }
        for (reply, batch) in self.namer.ready() {
            batch.enter(reply, &mut self.locations, ledger);
        }
    }

    /// Once every binary is released: enters each stack into the recording, and says why it was cut, if it was.
    pub fn finish(mut self, ledger: &mut Ledger) -> (Vec<(u32, Option<Loss>)>, Leftovers) {
        let Outcome { mut names, notes, unchained, leftovers } = self.runtimes.finish();
        ledger.notes.extend(notes);
        let unchained: FxHashSet<u32> =
            unchained.iter().filter_map(|ticket| self.by_ticket.get(ticket).copied()).collect();
        for (ticket, place) in self.by_ticket {
            let unknown = || SourceLine { function: "[anonymous code]".to_owned(), file: String::new(), line: 0 };
            let frames =
                symbols::frames(&mut ledger.builder, vec![names.take(ticket).unwrap_or_else(unknown)], Kind::Script);
            self.locations[place as usize] = ledger.builder.location(Location { frames, ..Location::default() });
        }
        for (reply, batch) in self.namer.finish() {
            batch.enter(reply, &mut self.locations, ledger);
        }
        let enter = |walked: Walked| {
            let locations: Vec<_> = walked.places.iter().rev().map(|&place| self.locations[place as usize]).collect();
            let is_start = |&first| START_FUNCTIONS.contains(&ledger.builder.function_of(first).name.as_str());
            let cut = walked.cut.filter(|&cut| {
                matches!(cut, Loss::StackTooDeep | Loss::ChainEnded)
                    || walked.places.len() < 2
                    || !locations.first().is_some_and(is_start)
            });
            let cut = walked.places.iter().any(|place| unchained.contains(place)).then_some(Loss::ChainEnded).or(cut);
            let root = if cut.is_some() { Root::Incomplete } else { walked.root };
            (ledger.builder.stack(Stack { root, memory: walked.memory, locations }), cut)
        };
        (self.walked.into_iter().map(enter).collect(), leftovers)
    }
}

impl Batch {
    fn enter(self, mut reply: Reply, locations: &mut [u32], ledger: &mut Ledger) {
        ledger.charge_worker(reply.cpu_ns, reply.peak_rss_bytes);
        ledger.notes.append(&mut reply.notes);
        if reply.names.is_none() {
            ledger.lose(if self.kept_open.0.is_some() { Loss::FileUnreadable } else { Loss::FileGone }, 1);
        }
        let builder = &mut ledger.builder;
        let module = Some(builder.module(self.module));
        let mut names = reply.names.unwrap_or_default().into_iter();
        for Waiting { place, file_offset, address } in self.waiting {
            let frames = match address.and_then(|_| names.next()).filter(|names| !names.is_empty()) {
                Some(names) => symbols::frames(builder, names, Kind::Native),
                None => {
                    let start = address.map_or(file_offset, |place| place.function.unwrap_or(place.address));
                    vec![builder.unnamed_frame(&self.path, start)]
                }
            };
            let address = address.map(|place| place.address);
            locations[place as usize] = builder.location(Location { module, file_offset, address, frames });
        }
    }
}
