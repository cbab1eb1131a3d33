//! Finds the file behind a mapping, keeps it open while anyone maps it, and lets it go afterwards.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};
use std::sync::{self, Arc};

use rustix::fs::{MemfdFlags, memfd_create};

use super::elf::Elf;
use super::image::Mapping;
use crate::procfs::System;
use crate::sys::errand::{self, Subject};
use crate::sys::target_file::{self, TargetFile, Version};
use crate::sys::{clock, memory};

pub const VDSO: &str = "[vdso]";
/// A command that is run again within this time need not be opened and read again.
const KEPT_NS: u64 = 60_000_000_000;
/// A younger file may well be rewritten or deleted soon, and is not worth holding on to.
const SETTLED_NS: u64 = 10 * KEPT_NS;

/// A process's root directory. It outlives the process, whose files can then still be found.
#[derive(Debug)]
pub struct Root {
    pub fd: OwnedFd,
    /// Without it, the mounts below the root would go when the namespace's last process does.
    _mount_namespace: Option<OwnedFd>,
    /// Mount and inode.
    key: (u64, u64),
}

/// A file of code, as far as it could be opened and understood.
#[derive(Debug)]
pub struct Binary {
    /// Never used twice.
    pub id: u32,
    pub path: PathBuf,
    pub root: Option<Arc<Root>>,
    pub file: Option<Arc<TargetFile>>,
    pub elf: Option<Elf>,
    last_use: Cell<u64>,
}

impl Binary {
    /// Which of `names` it exports, with their addresses.
    pub fn exports(&self, names: &'static [&'static str]) -> Vec<(&'static str, u64)> {
        let Some(file) = self.file.clone().filter(|_| self.elf.is_some()) else { return Vec::new() };
        let subject = Subject::File(file.status.version.device, file.status.version.inode);
        errand::run(subject, move || super::elf::exports(file.file(), names)).flatten().unwrap_or_default()
    }

    /// The value that the file gives a variable.
    pub fn initial_value<T: bytemuck::Pod>(&self, address: u64) -> Option<T> {
        let (mut value, extent) = (T::zeroed(), self.elf.as_ref()?.extent_from(address)?);
        self.file.as_ref()?.read_at(extent.file_offset, bytemuck::bytes_of_mut(&mut value)).ok().map(|()| value)
    }
}

/// All that a mapping says of its file. Inode numbers repeat across btrfs subvolumes, and a path
/// means different files under different roots, so every part counts.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Key {
    root: Option<(u64, u64)>,
    device: u64,
    inode: u64,
    path: PathBuf,
}

/// A file as mappings refer to it. It is opened on demand, and again if it had to be closed.
#[derive(Debug)]
pub struct Source {
    key: Key,
    root: Option<Arc<Root>>,
    /// A moment at which the file had the contents that were mapped.
    seen_ns: u64,
    /// The latest moment at which it was found to have them still.
    checked_ns: Cell<u64>,
    binary: RefCell<Weak<Binary>>,
}

pub struct Files {
    system: System,
    max_open: usize,
    roots: HashMap<(u64, u64), sync::Weak<Root>>,
    sources: HashMap<Key, Weak<Source>>,
    by_version: HashMap<Version, Weak<Binary>>,
    binaries: Vec<Rc<Binary>>,
    /// Binaries that were let go to stay within `max_open`.
    evicted: Vec<Rc<Binary>>,
    /// The host's root. Nobody waits to unmount that, so its own files may stay open after their last user.
    lasting_root: Option<Arc<Root>>,
    kept: Vec<Rc<Source>>,
    uses: u64,
    next_id: u32,
}

impl Files {
    pub fn new(system: System, max_open: usize) -> Self {
        let (roots, sources, by_version, binaries, evicted, lasting_root, kept, uses, next_id) = Default::default();
        Self { system, max_open, roots, sources, by_version, binaries, evicted, lasting_root, kept, uses, next_id }
    }

    /// Keeps the files on the root file system of the first process open for a while. `directory` is its, in `/proc`.
    pub fn keep_those_of(&mut self, directory: &Path) {
        self.lasting_root = self.root_at(directory);
    }

    /// `directory` is a process's, in `/proc`.
    pub fn root_at(&mut self, directory: &Path) -> Option<Arc<Root>> {
        let fd = target_file::locate(&directory.join("root")).ok()?;
        let status = target_file::status(&fd).ok()?;
        let key = (status.mount_id, status.version.inode);
        let known = self.roots.entry(key).or_default();
        let root = known.upgrade().unwrap_or_else(|| {
            Arc::new(Root { fd, _mount_namespace: target_file::locate(&directory.join("ns/mnt")).ok(), key })
        });
        *known = Arc::downgrade(&root);
        Some(root)
    }

    pub fn source(
        &mut self,
        root: Option<&Arc<Root>>,
        device: u64,
        inode: u64,
        path: PathBuf,
        seen_ns: u64,
    ) -> Rc<Source> {
        let key = Key { root: root.map(|root| root.key), device, inode, path };
        // While the file is open its inode cannot go to another, but it can be rewritten in place.
        let is_current = |source: &Rc<Source>| {
            let Some(file) = source.binary.borrow().upgrade().and_then(|binary| binary.file.clone()) else {
                return false;
            };
            if seen_ns > source.checked_ns.get() {
                let now_ns = clock::monotonic_ns();
                source.checked_ns.set(if file.has_changed() { 0 } else { now_ns });
            }
            source.checked_ns.get() != 0
        };
        self.sources.get(&key).and_then(Weak::upgrade).filter(is_current).unwrap_or_else(|| {
            let (checked_ns, binary) = (Cell::new(seen_ns), RefCell::default());
            let source = Rc::new(Source { key: key.clone(), root: root.cloned(), seen_ns, checked_ns, binary });
            self.sources.insert(key, Rc::downgrade(&source));
            source
        })
    }

    /// The binary of `source`, which process `pid` has at `mapping`.
    pub fn binary<S>(&mut self, source: &Rc<Source>, pid: u32, mapping: &Mapping<S>) -> Rc<Binary> {
        let open = source.binary.borrow().upgrade();
        let binary = open.unwrap_or_else(|| {
            let binary = self.of_twin(source).unwrap_or_else(|| self.open(source, pid, mapping.start, mapping.end));
            source.binary.replace(Rc::downgrade(&binary));
            self.sources.insert(source.key.clone(), Rc::downgrade(source));
            self.kept.extend(self.is_worth_keeping(source, &binary).then(|| Rc::clone(source)));
            binary
        });
        self.uses += 1;
        binary.last_use.set(self.uses);
        binary
    }

    fn is_worth_keeping(&self, source: &Source, binary: &Binary) -> bool {
        let Some((root, file)) = self.lasting_root.as_ref().zip(binary.file.as_ref()) else { return false };
        let is_settled = file.status.changed_ns < clock::unix_ns().saturating_sub(SETTLED_NS) as i64;
        let is_it = |other: &Option<Arc<Root>>| other.as_ref().is_some_and(|other| other.key == root.key);
        is_it(&source.root) && is_it(&binary.root) && file.status.mount_id == root.key.0 && is_settled
    }

    /// Mappings that were seen before their file was opened have a source each. One opening serves them all.
    fn of_twin(&self, source: &Source) -> Option<Rc<Binary>> {
        let binary = self.sources.get(&source.key)?.upgrade()?.binary.borrow().upgrade()?;
        let file = binary.file.as_ref()?;
        let is_same = file.status.changed_ns <= clock::to_unix_ns(source.seen_ns) as i64 && !file.has_changed();
        (source.key.inode == 0 || is_same).then_some(binary)
    }

    fn open(&mut self, source: &Source, pid: u32, start: u64, end: u64) -> Rc<Binary> {
        let search = Search {
            system: self.system.clone(),
            key: source.key.clone(),
            root: source.root.clone(),
            seen_unix_ns: clock::to_unix_ns(source.seen_ns) as i64,
            pid,
            range: format!("{start:x}-{end:x}"),
        };
        let found = errand::run(Subject::File(source.key.device, source.key.inode), move || {
            let file = search.find()?;
            let elf = Elf::read(file.file());
            Some((Arc::new(file), elf))
        });
        let (file, elf) = found.flatten().unzip();
        let version = file.as_ref().map(|file| file.status.version);
        if let Some(binary) = version.and_then(|version| self.by_version.get(&version)?.upgrade()) {
            return binary;
        }
        if self.binaries.len() >= self.max_open {
            self.binaries.sort_unstable_by_key(|binary| std::cmp::Reverse(binary.last_use.get()));
            self.evicted.extend(self.binaries.drain(self.max_open * 3 / 4..));
        }
        self.next_id += 1;
        let (path, root) = (without_deleted_mark(&source.key.path), source.root.clone());
        let binary = Rc::new(Binary { id: self.next_id, path, root, file, elf: elf.flatten(), last_use: Cell::new(0) });
        self.by_version.extend(version.map(|version| (version, Rc::downgrade(&binary))));
        self.binaries.push(Rc::clone(&binary));
        binary
    }

    /// How many binaries have been opened so far.
    pub fn opened(&self) -> u32 {
        self.next_id
    }

    /// Gives up the binaries that were pushed out by newer ones.
    pub fn take_evicted(&mut self) -> Vec<Rc<Binary>> {
        std::mem::take(&mut self.evicted)
    }

    /// The binaries that are open only because they are kept.
    pub fn idle(&self) -> impl Iterator<Item = u32> {
        let unmapped = self.kept.iter().filter(|source| Rc::strong_count(source) == 1);
        let binaries = unmapped.filter_map(|source| source.binary.borrow().upgrade());
        // Its source, and `by_version`.
        binaries.filter(|binary| Rc::weak_count(binary) == 2).map(|binary| binary.id)
    }

    /// Gives up the binaries that no mapping refers to any more.
    pub fn take_unused(&mut self, now_ns: u64) -> Vec<Rc<Binary>> {
        self.kept.retain(|source| source.checked_ns.get() + KEPT_NS > now_ns);
        // `by_version` holds one weak reference to each that has a file, and every source another.
        let is_unused = |binary: &mut Rc<Binary>| Rc::weak_count(binary) <= usize::from(binary.file.is_some());
        self.sources.retain(|_, source| source.strong_count() > 0);
        self.by_version.retain(|_, binary| binary.strong_count() > 0);
        self.roots.retain(|_, root| root.strong_count() > 0);
        self.binaries.extract_if(.., is_unused).collect()
    }

    pub fn take_all(&mut self) -> Vec<Rc<Binary>> {
        self.binaries.drain(..).chain(self.evicted.drain(..)).collect()
    }
}

fn without_deleted_mark(path: &Path) -> PathBuf {
    path.to_str().and_then(|text| text.strip_suffix(" (deleted)")).map_or(path, Path::new).to_owned()
}

/// The search for one mapping's file, which runs as an errand.
struct Search {
    system: System,
    key: Key,
    root: Option<Arc<Root>>,
    seen_unix_ns: i64,
    pid: u32,
    range: String,
}

impl Search {
    fn find(&self) -> Option<TargetFile> {
        if self.key.inode == 0 {
            return self.own_vdso();
        }
        // The process's own link leads to the file even if it is deleted. Its path still does once the process is gone.
        let directory = self.system.live_directory(self.pid);
        let through_link = || target_file::locate(&directory.join("map_files").join(&self.range)).ok();
        let through_path = || target_file::locate_in(&self.root.as_ref()?.fd, &self.key.path).ok();
        let as_program = || target_file::locate(&directory.join("exe")).ok();
        let open = |located: OwnedFd| TargetFile::open(located).ok();
        let has_inode = |file: &TargetFile| file.status.version.inode as u32 == self.key.inode as u32;
        let could_be_it = |file: &TargetFile| has_inode(file) || file.is_on_overlay();
        let is_unchanged =
            |file: &TargetFile| file.status.version.modified_ns.min(file.status.changed_ns) <= self.seen_unix_ns;
        let is_older = |file: &TargetFile| file.status.changed_ns <= self.seen_unix_ns;
        (through_link().and_then(open).filter(could_be_it))
            .or_else(|| {
                through_path().and_then(open).filter(|file| has_inode(file) || could_be_it(file) && is_older(file))
            })
            .or_else(|| as_program().and_then(open).filter(has_inode))
            .filter(is_unchanged)
    }

    /// Every 64-bit process has the same vDSO, and this process's copy is one that no target can alter.
    fn own_vdso(&self) -> Option<TargetFile> {
        let own = std::process::id();
        let vdso = System::default().executable_mappings(own).into_iter().find(|line| line.path == Path::new(VDSO))?;
        let mut file = std::fs::File::from(memfd_create("vdso", MemfdFlags::CLOEXEC).ok()?);
        file.write_all(&memory::read(own, vdso.start, (vdso.end - vdso.start) as usize)).ok()?;
        TargetFile::open(file).ok()
    }
}
