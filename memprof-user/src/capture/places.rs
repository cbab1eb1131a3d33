//! The places in the code that stacks are made of, and how they come by their names.
//!
//! A place lives for as long as a stack has it, so that a capture that never ends needs no more and more memory.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;

use by_address::ByAddress;
use memprof_common::Loss;
use rustc_hash::FxHashMap;

use super::ledger::Ledger;
use crate::model::{Builder, Frame, Function, Kind, Location, Module};
use crate::process::{Binary, Root, SourceLine, TargetFile};
use crate::runtimes::Ticket;
use crate::symbols::worker::Recipe;
use crate::symbols::{Address, Detail, Namer, Reply, Request};
use crate::sys::target_file::shared_path;

/// Each file that waits for its names is held open.
const MAX_WAITING_FILES: usize = 64;

#[derive(Debug)]
pub enum Spot {
    Named(Box<str>, Kind),
    InFile { module: Rc<Module>, file_offset: u64, address: Option<Address>, names: RefCell<Option<Vec<SourceLine>>> },
    Script(Ticket),
}

pub type Place = ByAddress<Rc<Spot>>;

impl Spot {
    /// Enters it into a recording, with the name that it has by now. Unless it `is_exact`, it stands for its whole function.
    pub fn enter(&self, builder: &mut Builder, is_exact: bool) -> u32 {
        let frames = |builder: &mut Builder, names: &[SourceLine], kind| {
            let frame = |SourceLine { function: name, file, line }| Frame {
                function: builder.function(Function { name, file, kind }),
                line,
            };
            names.iter().cloned().map(frame).collect()
        };
        let location = match self {
            Self::Named(name, kind) => return builder.named_location(name, *kind),
            Self::Script(ticket) => match ticket.name() {
                Some(name) => Location {
                    frames: frames(builder, std::slice::from_ref(name), Kind::Script),
                    ..Location::default()
                },
                None => return builder.named_location("[anonymous code]", Kind::Script),
            },
            Self::InFile { module, file_offset, address, names } => {
                let start = address.map_or(*file_offset, |place| place.function.unwrap_or(place.address));
                // What has no name keeps an address, by which it can be named later.
                let (frames, start) = match names.borrow().as_ref().filter(|names| !names.is_empty()) {
                    Some(names) => (frames(builder, names, Kind::Native), None),
                    None => (vec![builder.unnamed_frame(module.path.as_ref(), start)], address.map(|_| start)),
                };
                let (file_offset, address) =
                    if is_exact { (*file_offset, address.map(|place| place.address)) } else { (0, start) };
                Location { module: Some(builder.module(module)), file_offset, address, frames }
            }
        };
        builder.location(location)
    }

    pub fn is_unchained(&self) -> bool {
        matches!(self, Self::Script(ticket) if ticket.is_unchained())
    }

    fn address(&self) -> Option<Address> {
        if let Self::InFile { address, .. } = self { *address } else { None }
    }
}

/// A binary that has been sampled.
struct Open {
    binary: Rc<Binary>,
    module: Rc<Module>,
    /// The places that lack their final names. The first so many have been named for a checkpoint.
    unnamed: Vec<Place>,
    provisional: usize,
}

/// One file's places, on their way to be named.
struct Batch {
    places: Vec<Place>,
    is_final: bool,
    kept_open: (Option<Arc<TargetFile>>, Option<Arc<Root>>),
}

pub struct Places {
    namer: Namer<Batch>,
    detail: Detail,
    /// By binary.
    open: HashMap<u32, Open>,
    /// Those with a build id, which keep their names from one opening of their file to the next.
    modules: HashSet<Rc<Module>>,
    in_modules: FxHashMap<(ByAddress<Rc<Module>>, u64), Place>,
    /// The same by binary, which saves a look-up for every frame.
    in_binaries: FxHashMap<(u32, u64), Place>,
    named: HashMap<(Box<str>, Kind), Place>,
    by_ticket: FxHashMap<Ticket, Place>,
}

impl Places {
    pub fn new(worker: Recipe, detail: Detail) -> std::io::Result<Self> {
        let (open, modules, in_modules, in_binaries, named, by_ticket) = Default::default();
        Ok(Self { namer: Namer::start(worker)?, detail, open, modules, in_modules, in_binaries, named, by_ticket })
    }

    pub fn named(&mut self, name: &str, kind: Kind) -> Place {
        self.named.entry((name.into(), kind)).or_insert_with(|| Rc::new(Spot::Named(name.into(), kind)).into()).clone()
    }

    pub fn of_ticket(&mut self, ticket: Ticket) -> Place {
        self.by_ticket.entry(ticket).or_insert_with_key(|ticket| Rc::new(Spot::Script(ticket.clone())).into()).clone()
    }

    /// `function` says where the function around it starts.
    pub fn in_file(&mut self, binary: &Rc<Binary>, file_offset: u64, function: impl FnOnce() -> Option<u64>) -> Place {
        let meet = || {
            let open = self.open.entry(binary.id).or_insert_with(|| {
                let build_id = binary.elf.as_ref().map(|elf| hex::encode(&elf.build_id)).unwrap_or_default();
                let module = Module { path: binary.path.to_string_lossy().into_owned(), build_id };
                let module = self.modules.get(&module).cloned().unwrap_or_else(|| Rc::new(module));
                self.modules.extend((!module.build_id.is_empty()).then(|| Rc::clone(&module)));
                Open { binary: Rc::clone(binary), module, unnamed: Vec::new(), provisional: 0 }
            });
            let new = || {
                let address = binary.elf.as_ref().and_then(|elf| elf.address_of(file_offset));
                let address = address.map(|address| Address { address, function: function() });
                let spot =
                    Spot::InFile { module: Rc::clone(&open.module), file_offset, address, names: RefCell::default() };
                Place::from(Rc::new(spot))
            };
            let place =
                self.in_modules.entry((Rc::clone(&open.module).into(), file_offset)).or_insert_with(new).clone();
            let is_unnamed = matches!(&**place, Spot::InFile { names, .. } if names.borrow().is_none());
            open.unnamed.extend(is_unnamed.then(|| place.clone()));
            place
        };
        self.in_binaries.entry((binary.id, file_offset)).or_insert_with(meet).clone()
    }

    /// Has the places in these binaries named, and lets the binaries go.
    pub fn release(&mut self, binaries: &[Rc<Binary>], ledger: &mut Ledger) {
        for mut open in binaries.iter().filter_map(|binary| self.open.remove(&binary.id)) {
            open.ask(&mut self.namer, self.detail, true, ledger);
        }
        self.take_names(if binaries.is_empty() { usize::MAX } else { MAX_WAITING_FILES }, ledger);
    }

    /// Has the places in one binary named, in the background.
    pub fn ask_for_names_in(&mut self, binary: u32, ledger: &mut Ledger) {
        self.open.entry(binary).and_modify(|open| open.ask(&mut self.namer, self.detail, true, ledger));
    }

    /// Has every place named, in the background. Unless that `is_final`, they get cheap names for now.
    pub fn ask_for_names(&mut self, is_final: bool, ledger: &mut Ledger) {
        let detail = if is_final { self.detail } else { Detail::Functions };
        self.open.values_mut().for_each(|open| open.ask(&mut self.namer, detail, is_final, ledger));
    }

    /// Takes the names that are ready, and waits until at most `outstanding` files lack theirs. Says whether none does.
    pub fn take_names(&mut self, outstanding: usize, ledger: &mut Ledger) -> bool {
        while let Some((reply, batch)) = self.namer.reply(outstanding) {
            batch.enter(reply, ledger);
        }
        self.namer.is_idle()
    }

    /// Drops the places that no stack has, except that up to `kept` in files stay for the sake of their names.
    pub fn shrink(&mut self, kept: usize) {
        let is_in_use = |place: &Place| Rc::strong_count(place) > 1;
        self.in_binaries.retain(|(binary, _), _| self.open.contains_key(binary));
        if self.in_modules.len() > kept {
            self.in_binaries = FxHashMap::default();
            self.in_modules.retain(|_, place| is_in_use(place));
            self.in_modules.shrink_to_fit();
        }
        self.modules.retain(|module| Rc::strong_count(module) > 1);
        self.named.retain(|_, place| is_in_use(place));
        self.by_ticket.retain(|_, place| is_in_use(place));
    }
}

impl Open {
    fn ask(&mut self, namer: &mut Namer<Batch>, detail: Detail, is_final: bool, ledger: &mut Ledger) {
        let places =
            if is_final { std::mem::take(&mut self.unnamed) } else { self.unnamed[self.provisional..].to_vec() };
        self.provisional = self.unnamed.len();
        if places.is_empty() {
            return;
        }
        let binary = &self.binary;
        let batch = Batch { places, is_final, kept_open: (binary.file.clone(), binary.root.clone()) };
        // With a build id, the worker can tell a file that was only touched from one that was rewritten.
        match binary
            .file
            .as_ref()
            .zip(binary.elf.as_ref())
            .filter(|(file, elf)| !(elf.build_id.is_empty() && file.has_changed()))
        {
            Some((file, elf)) => {
                let request = Request {
                    file: shared_path(file).into(),
                    path: binary.path.clone().into(),
                    root: binary.root.as_ref().map(|root| shared_path(&root.fd).into()),
                    build_id: elf.build_id.clone(),
                    addresses: batch.places.iter().filter_map(|place| place.address()).collect(),
                    detail,
                };
                namer.submit(request, batch);
            }
            None => batch.enter(Reply::default(), ledger),
        }
    }
}

impl Batch {
    fn enter(self, mut reply: Reply, ledger: &mut Ledger) {
        ledger.charge_worker(reply.cpu_ns, reply.peak_rss_bytes);
        ledger.notes.append(&mut reply.notes);
        if reply.names.is_none() && self.is_final {
            ledger.lose(if self.kept_open.0.is_some() { Loss::FileUnreadable } else { Loss::FileGone }, 1);
        }
        for (place, found) in
            self.places.iter().filter(|place| place.address().is_some()).zip(reply.names.unwrap_or_default())
        {
            if let Spot::InFile { names, .. } = &***place {
                names.replace(Some(found));
            }
        }
    }
}
