//! Turns samples into stacks of places.

use std::rc::Rc;

use by_address::ByAddress;
use memprof_common::{Loss, MAX_CHAIN, MAX_SCRIPT_FRAMES, Sample, context, slot};
use rustc_hash::{FxHashMap, FxHashSet};

use super::ledger::Ledger;
use super::places::{Place, Places};
use super::weave::{Woven, weave};
use crate::model::{Kind, Memory, Root};
use crate::process::{Binary, Code, Processes};
use crate::runtimes::Runtimes;
use crate::unwind::{self, Frame, Snapshot, Unwinder};

/// The kernel's way from a tracepoint to memprof's program, which is not part of what is measured.
const PROBE_FUNCTIONS: [&str; 5] = ["bpf_prog_", "bpf_get_stack", "bpf_trace_run", "__bpf_trace_", "__traceiter_"];
/// What allocates below one of these, it does for the page cache.
const CACHE_FUNCTIONS: [&str; 6] = ["filemap_", "__filemap_", "page_cache_", "__page_cache_", "pagecache_", "shmem_"];
/// What allocates below one of these takes the place of pages that have a holder already.
const MOVING_FUNCTIONS: [&str; 2] = ["migrate_pages", "khugepaged"];
/// What is kept from one window to the next although nothing uses it, unless memory is short.
const CACHED_PLACES: usize = 30_000;
const CACHED_SCRIPT_FUNCTIONS: usize = 8192;

/// Names a kernel address, and after a space its module. `None` if there is no symbol.
pub type KernelNames<'a> = &'a mut dyn FnMut(u64) -> Option<String>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Walked {
    pub root: Root,
    pub memory: Option<Memory>,
    pub cut: Option<Loss>,
    /// Innermost first.
    pub places: Vec<Place>,
}

pub type Stack = ByAddress<Rc<Walked>>;

/// What a function allocates pages for. Of a stack's functions, the last in this order counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Purpose {
    Other,
    Cache,
    Move,
}

struct KernelPlace {
    place: Place,
    is_probe: bool,
    purpose: Purpose,
    /// Whether it is in the kernel's own image, where nothing else can take its address.
    is_lasting: bool,
}

pub struct Stacks {
    pub runtimes: Runtimes,
    pub places: Places,
    /// By thread, a part of the stack that has turned out to need no copying, or `None` where that no longer holds.
    pub gaps: Vec<(u32, Option<[u64; 2]>)>,
    /// Whether kernel frames go without names, so that one stands for a run of them.
    pub kernel_is_hidden: bool,
    pub drops_kernel_frames: bool,
    unwinder: Unwinder,
    walked: FxHashSet<Rc<Walked>>,
    in_kernel: FxHashMap<u64, KernelPlace>,
    frames: Vec<Frame>,
    scratch: Walked,
}

impl Stacks {
    pub fn new(places: Places, runtimes: Runtimes) -> Self {
        let (gaps, kernel_is_hidden, drops_kernel_frames, unwinder, walked, in_kernel, frames, scratch) =
            Default::default();
        Self {
            runtimes,
            places,
            gaps,
            kernel_is_hidden,
            drops_kernel_frames,
            unwinder,
            walked,
            in_kernel,
            frames,
            scratch,
        }
    }

    fn intern(&mut self, walked: &Walked) -> Stack {
        self.walked.get(walked).cloned().map_or_else(
            || {
                let new = Rc::new(walked.clone());
                self.walked.insert(Rc::clone(&new));
                new.into()
            },
            Stack::from,
        )
    }

    /// A stack with no frames, such as that of lost samples.
    pub fn bare(&mut self, root: Root, memory: Option<Memory>) -> Stack {
        self.intern(&Walked { root, memory, ..Walked::default() })
    }

    /// The sample's stack and, if it took pages that are followed, the same as their holder.
    pub fn of(
        &mut self,
        snapshot: Snapshot<'_>,
        processes: &mut Processes,
        kernel_names: KernelNames<'_>,
    ) -> (Stack, Option<Stack>) {
        let sample = snapshot.sample;
        let mut walked = std::mem::take(&mut self.scratch);
        let purpose = self.add_kernel_frames(sample, &mut walked.places, kernel_names);
        walked.cut = (usize::from(sample.kernel_len) >= MAX_CHAIN).then_some(Loss::StackTooDeep);
        walked.root = match sample.context {
            context::EXEC => Root::Exec,
            context::EXIT => Root::Exit,
            context::NOT_TAKEN if walked.places.is_empty() => Root::User,
            context::NOT_TAKEN | context::KERNEL_THREAD => Root::Reached,
            _ => {
                walked.cut = self.add_user_frames(snapshot, &mut walked.places, processes).or(walked.cut);
                Root::Reached
            }
        };
        walked.memory = None;
        let stack = self.intern(&walked);
        walked.memory = Some(match (sample.is_movable != 0, purpose == Purpose::Cache) {
            (false, _) => Memory::Kernel,
            (true, true) => Memory::PageCache,
            (true, false) => Memory::Anonymous,
        });
        let is_followed = sample.slot == slot::PAGE_ALLOC && sample.block != 0 && purpose != Purpose::Move;
        let holding = is_followed.then(|| self.intern(&walked));
        walked.places.clear();
        self.scratch = walked;
        (stack, holding)
    }

    /// Says why they do not reach the root, if they do not.
    fn add_user_frames(
        &mut self,
        snapshot: Snapshot<'_>,
        places: &mut Vec<Place>,
        processes: &mut Processes,
    ) -> Option<Loss> {
        let (sample, mut frames) = (snapshot.sample, std::mem::take(&mut self.frames));
        let end = self.unwinder.unwind(snapshot, &mut processes.at(sample.pid, sample.time_ns), &mut frames);
        if sample.gap_bytes != 0 && end.is_ok() != (sample.gap_is_known != 0) {
            self.gaps.push((sample.kernel_tid, end.ok().and_then(|()| unwind::largest_gap(&frames))));
        }
        // The heap library's own frames end at the function that the program called.
        if sample.slot == slot::HEAP_ALLOC {
            let file = |frame: &Frame| if let Code::File(binary, _) = &frame.code { Some(binary.id) } else { None };
            let inside =
                frames.iter().take_while(|frame| file(frame).is_some() && file(frame) == file(&frames[0])).count();
            frames.drain(..inside.saturating_sub(1));
        }
        weave(&frames, snapshot.script, |frame| {
            places.push(match frame {
                Woven::Script(frame) => self.places.of_ticket(self.runtimes.python_frame(frame)),
                Woven::Native(frame) => self.native_place(frame, sample, processes),
            });
        });
        frames.clear();
        self.frames = frames;
        end.err().or((snapshot.script.len() >= MAX_SCRIPT_FRAMES).then_some(Loss::StackTooDeep))
    }

    fn add_kernel_frames(
        &mut self,
        sample: &Sample,
        places: &mut Vec<Place>,
        kernel_names: KernelNames<'_>,
    ) -> Purpose {
        let (mut is_in_probe, mut purpose) =
            ((slot::PAGE_ALLOC..slot::FIRST_COUNTER).contains(&sample.slot), Purpose::Other);
        for (depth, &address) in sample.kernel.iter().take(sample.kernel_len.into()).enumerate() {
            // A return address may already belong to the next function.
            let address = address.wrapping_sub(u64::from(depth > 0));
            let known = self.in_kernel.entry(address).or_insert_with(|| {
                let symbol = kernel_names(address);
                let name = symbol.as_deref().and_then(|symbol| symbol.split(' ').next());
                let starts_as =
                    |starts: &[&str]| starts.iter().any(|start| name.is_some_and(|name| name.starts_with(start)));
                let shown = name.filter(|_| !self.kernel_is_hidden).unwrap_or("[kernel]");
                KernelPlace {
                    place: self.places.named(shown, Kind::Kernel),
                    is_probe: starts_as(&PROBE_FUNCTIONS),
                    purpose: match () {
                        () if starts_as(&MOVING_FUNCTIONS) => Purpose::Move,
                        () if starts_as(&CACHE_FUNCTIONS) => Purpose::Cache,
                        () => Purpose::Other,
                    },
                    is_lasting: name.is_some() && name == symbol.as_deref() && !starts_as(&["bpf_"]),
                }
            });
            (is_in_probe, purpose) = (is_in_probe && known.is_probe, purpose.max(known.purpose));
            let is_hidden_again = self.kernel_is_hidden && places.last() == Some(&known.place);
            if !(is_in_probe || is_hidden_again || self.drops_kernel_frames) {
                places.push(known.place.clone());
            }
        }
        purpose
    }

    /// Modules and BPF programs come and go, and others take their addresses.
    pub fn forget_kernel_addresses(&mut self) {
        let has_room = self.in_kernel.len() <= CACHED_PLACES;
        self.in_kernel.retain(|_, known| known.is_lasting && has_room);
    }

    fn native_place(&mut self, frame: &Frame, sample: &Sample, processes: &Processes) -> Place {
        match &frame.code {
            Code::File(binary, offset) => {
                self.places.in_file(binary, *offset, || self.unwinder.function_at(binary, *offset))
            }
            Code::Anonymous => {
                self.places.of_ticket(self.runtimes.compiled_code(sample.pid, frame.address, sample.time_ns, processes))
            }
            Code::Unmapped => self.places.named("[unknown]", Kind::Unnamed),
        }
    }

    /// Has the places in these binaries named, and lets the binaries go.
    pub fn release(&mut self, binaries: &[Rc<Binary>], ledger: &mut Ledger) {
        for binary in binaries {
            self.unwinder.forget(binary);
            self.runtimes.forget(binary);
        }
        self.places.release(binaries, ledger);
    }

    /// Drops what nothing refers to, and with `sheds` every cache. Says whether Python's functions have to be described again.
    pub fn shrink(&mut self, sheds: bool) -> bool {
        self.walked.retain(|walked| Rc::strong_count(walked) > 1);
        if sheds {
            (self.unwinder, self.in_kernel) = Default::default();
            self.walked.shrink_to_fit();
        }
        self.unwinder.tidy();
        self.places.shrink(if sheds { 0 } else { CACHED_PLACES });
        self.runtimes.shrink(if sheds { 0 } else { CACHED_SCRIPT_FUNCTIONS })
    }
}
