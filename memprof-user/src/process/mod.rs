//! Who ran when, with which files mapped where.
//!
//! Changes are applied in time order, and kept for a while after they are outdated. A sample can
//! therefore be looked up at its own time, however far the changes have run ahead of it.

mod cgroups;
mod elf;
mod files;
mod go;
mod image;
mod section;

use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

pub use cgroups::{CgroupNames, container_id};
pub use elf::{Elf, Extent, exports};
use files::Source;
pub use files::{Binary, Files, Root, VDSO};
pub use go::{GoFunction, GoTable};
pub use image::{Image, Mapping};
use rustc_hash::FxHashMap;
pub use section::Section;

use crate::procfs::{MapsLine, System};
use crate::sys::clock;
use crate::sys::errand::{self, Subject};
pub use crate::sys::perf::{Change, Mapped};
pub use crate::sys::target_file::TargetFile;

/// What is at an address.
#[derive(Clone, Debug)]
pub enum Code {
    /// With the offset in the file.
    File(Rc<Binary>, u64),
    /// Code that no file describes, such as a JIT compiler's.
    Anonymous,
    Unmapped,
}

/// A place in a program, as its author knows it.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct SourceLine {
    pub function: String,
    /// Empty if unknown.
    pub file: String,
    /// 0 if unknown.
    pub line: u32,
}

/// What has happened to a process of the target, for those who follow its runtime.
pub enum News {
    /// With what to add to the file's own addresses, and whether it was mapped before memprof knew the process.
    Mapped {
        binary: Rc<Binary>,
        bias: u64,
        is_older: bool,
    },
    ForkedFrom(u32),
    Exec,
    /// It has exited, and all its samples have been seen.
    Gone,
}

/// `None` for anonymous code.
type Backing = Option<Rc<Source>>;

/// One program run under one process id.
struct Program {
    since_ns: u64,
    /// Records lost after this moment may have been about it.
    complete_at_ns: u64,
    root: Option<Arc<Root>>,
    image: Image<Backing>,
}

/// All that has run under one process id.
#[derive(Default)]
struct Lineage {
    /// Oldest first.
    programs: Vec<Program>,
    /// Whether it is known to be in the target, so that its files are opened as soon as they are mapped.
    is_target: bool,
    /// Whether all that it has mapped has been opened, and is in the news.
    is_announced: bool,
    /// 0 if it was there before the recording.
    forked_ns: u64,
    exited_ns: Option<u64>,
    /// It was found running after its first thread had exited, or may have.
    has_outlived_exit: bool,
    /// It has been freed, or its id has gone to a process that is not followed.
    is_over: bool,
}

pub struct Processes {
    system: System,
    pub files: Files,
    /// By process id, in order.
    pub news: Vec<(u32, News)>,
    lineages: FxHashMap<u32, Lineage>,
    /// Whether any process may turn out to be in the target, and not only descendants of known ones.
    follows_all: bool,
    /// Whether a program's files are opened only once it is sampled, and not at first sight.
    is_lazy: bool,
    /// The latest period in which records were lost.
    gap_ns: Option<(u64, u64)>,
    /// By process id, the exits that are among the changes about to be applied.
    coming_exits: FxHashMap<u32, u64>,
}

impl Processes {
    pub fn new(system: System, follows_all: bool, max_open_files: usize) -> Self {
        let files = Files::new(system.clone(), max_open_files);
        let (news, lineages, is_lazy, gap_ns, coming_exits) = Default::default();
        Self { system, files, news, lineages, follows_all, is_lazy, gap_ns, coming_exits }
    }

    /// For a capture that never ends: opens a program's files only once it is sampled, and keeps common ones open.
    pub fn spare(&mut self) {
        self.is_lazy = true;
        self.files.keep_those_of(&self.system.directory(1));
    }

    /// Follows a process whose exec is among the changes to come.
    pub fn expect(&mut self, pid: u32) {
        let root = self.files.root_at(&self.system.directory(std::process::id()));
        let before_exec = Program { since_ns: 0, complete_at_ns: u64::MAX, root, image: Image::default() };
        self.lineages.insert(
            pid,
            Lineage {
                programs: vec![before_exec],
                is_target: true,
                forked_ns: clock::monotonic_ns(),
                ..Lineage::default()
            },
        );
    }

    /// Follows a running process of the target, and opens its files now if `open_files` says so.
    pub fn adopt(&mut self, pid: u32, open_files: bool) {
        self.read_from_proc(pid, 0);
        self.lineages.entry(pid).or_default().is_target = true;
        if open_files {
            self.announce(pid);
        }
    }

    fn announce(&mut self, pid: u32) {
        let lineage = self.lineages.entry(pid).or_default();
        lineage.is_target = true;
        if !std::mem::replace(&mut lineage.is_announced, true) {
            for mapping in lineage.programs.last().iter().flat_map(|program| program.image.current()) {
                self.news.extend(open(&mut self.files, pid, mapping));
            }
        }
    }

    /// The target's processes that have not been seen to end, each with the time of its fork.
    pub fn running_targets(&self) -> Vec<(u32, u64)> {
        let is_running = |lineage: &Lineage| {
            lineage.is_target && !lineage.is_over && (lineage.exited_ns.is_none() || lineage.has_outlived_exit)
        };
        self.lineages
            .iter()
            .filter(|(_, lineage)| is_running(lineage))
            .map(|(&pid, lineage)| (pid, lineage.forked_ns))
            .collect()
    }

    /// The root directory that a process has, or had.
    pub fn root_of(&self, pid: u32) -> Option<Arc<Root>> {
        self.lineages.get(&pid)?.programs.last()?.root.clone()
    }

    /// Looks over the changes that are next, so that `/proc` is not searched for processes that have exited since.
    pub fn foresee(&mut self, changes: &[(u64, Change)]) {
        let exit = |(time_ns, change): &(u64, Change)| {
            if let Change::Exit { pid } = change { Some((*pid, *time_ns)) } else { None }
        };
        self.coming_exits.clear();
        self.coming_exits.extend(changes.iter().filter_map(exit));
    }

    /// Notes that the kernel has freed the last thread of a process.
    pub fn freed(&mut self, pid: u32, time_ns: u64) {
        if let Some(lineage) = self.followed(pid) {
            lineage.is_over = lineage.exited_ns.is_some_and(|exited_ns| exited_ns <= time_ns);
        }
    }

    /// Applies the next change, and says whether it gave addresses of the target a new meaning.
    pub fn apply(&mut self, time_ns: u64, change: Change) -> bool {
        match change {
            Change::Fork { pid, parent } if pid != 0 => self.fork(pid, parent, time_ns),
            Change::Exec { pid } if pid != 0 => self.exec(pid, time_ns),
            Change::Map { pid, mapped } => return self.map(pid, mapped, time_ns).unwrap_or(false),
            Change::Exit { pid } => drop(self.followed(pid).map(|lineage| lineage.exited_ns = Some(time_ns))),
            _ => {}
        }
        false
    }

    /// Notes that changes between two moments may be missing. Each process is read again when it is next needed.
    pub fn gap(&mut self, from_ns: u64, to_ns: u64) {
        self.gap_ns = Some((from_ns, to_ns));
        // Exits may be among them. Whoever still runs is kept all the same.
        self.lineages.values_mut().for_each(|lineage| lineage.exited_ns = lineage.exited_ns.or(Some(to_ns)));
    }

    /// The address space that a process of the target had at a moment.
    pub fn at(&mut self, pid: u32, time_ns: u64) -> AddressSpace<'_> {
        match (self.lineages.get(&pid).and_then(|lineage| lineage.programs.last()), self.gap_ns) {
            (None, _) => self.read_from_proc(pid, 0),
            (Some(latest), Some((from_ns, to_ns))) if latest.complete_at_ns < to_ns && time_ns >= from_ns => {
                self.read_from_proc(pid, from_ns.max(latest.since_ns));
            }
            _ => {}
        }
        self.announce(pid);
        let program = self
            .lineages
            .get(&pid)
            .and_then(|lineage| lineage.programs.iter().rfind(|program| program.since_ns <= time_ns));
        AddressSpace { files: &mut self.files, image: program.map(|program| &program.image), pid, time_ns }
    }

    /// Forgets what no sample from `time_ns` on can need.
    pub fn forget_before(&mut self, time_ns: u64) {
        self.lineages.retain(|&pid, lineage| {
            let outdated = lineage.programs.iter().rposition(|program| program.since_ns <= time_ns).unwrap_or(0);
            lineage.programs.drain(..outdated);
            lineage.programs.iter_mut().for_each(|program| program.image.forget_before(time_ns));
            if lineage.exited_ns.is_none_or(|exited_ns| exited_ns > time_ns) {
                return true;
            }
            // Other threads may have outlived the first. If so, look again later.
            lineage.exited_ns = Some(clock::monotonic_ns());
            let is_running = !lineage.is_over && self.system.is_running(pid);
            lineage.has_outlived_exit = is_running;
            self.news.extend((lineage.is_target && !is_running).then_some((pid, News::Gone)));
            is_running
        });
    }

    fn followed(&mut self, pid: u32) -> Option<&mut Lineage> {
        self.lineages.get_mut(&pid).filter(|lineage| !lineage.is_over)
    }

    fn fork(&mut self, pid: u32, parent: u32, time_ns: u64) {
        if self.follows_all && self.followed(parent).is_none() {
            self.read_from_proc(parent, 0);
        }
        let inherited = self.followed(parent).and_then(|parent| {
            let latest = parent.programs.last()?;
            let (root, image) = (latest.root.clone(), latest.image.forked());
            Some((
                Program { since_ns: time_ns, complete_at_ns: latest.complete_at_ns, root, image },
                parent.is_target,
                parent.is_announced,
            ))
        });
        if let Some((program, is_target, is_announced)) = inherited {
            let lineage = self.lineages.entry(pid).or_default();
            lineage.programs.push(program);
            lineage.forked_ns = time_ns;
            (lineage.is_target, lineage.is_announced, lineage.exited_ns, lineage.is_over) =
                (is_target, is_announced, None, false);
            self.news.extend(is_target.then_some((pid, News::ForkedFrom(parent))));
        } else if let Some(lineage) = self.followed(pid) {
            lineage.is_over = lineage.exited_ns.is_some();
        }
    }

    fn exec(&mut self, pid: u32, time_ns: u64) {
        if self.follows_all || self.followed(pid).is_some() {
            let lineage = self.lineages.entry(pid).or_default();
            lineage.is_announced = lineage.is_target && !self.is_lazy;
            self.news.extend(lineage.is_target.then_some((pid, News::Exec)));
            // A process that is gone already most likely kept the root that it had.
            let is_there = self.coming_exits.get(&pid).is_none_or(|&exit_ns| exit_ns < time_ns);
            let root = is_there.then(|| self.files.root_at(&self.system.directory(pid))).flatten();
            let root = root.or_else(|| lineage.programs.last()?.root.clone());
            lineage.programs.push(Program {
                since_ns: time_ns,
                complete_at_ns: time_ns,
                root,
                image: Image::default(),
            });
        }
    }

    fn map(&mut self, pid: u32, mapped: Mapped, time_ns: u64) -> Option<bool> {
        let lineage = self.lineages.get_mut(&pid).filter(|lineage| !lineage.is_over)?;
        let program = lineage.programs.last_mut()?;
        let mapping = backed(&mut self.files, program.root.as_ref(), mapped, time_ns, time_ns);
        // At first sight, since a short-lived process's file may be deleted before its samples are read.
        let is_targets_file = lineage.is_target && mapping.source.is_some();
        if is_targets_file && (lineage.is_announced || !self.is_lazy) {
            self.news.extend(open(&mut self.files, pid, &mapping));
        }
        Some(program.image.map(mapping) && is_targets_file)
    }

    fn read_from_proc(&mut self, pid: u32, since_ns: u64) {
        let (system, now_ns) = (self.system.clone(), clock::monotonic_ns());
        let lines = errand::run(Subject::Process(pid), move || system.executable_mappings(pid)).unwrap_or_default();
        let root = self.files.root_at(&self.system.live_directory(pid));
        let mut program = Program { since_ns, complete_at_ns: now_ns, root, image: Image::default() };
        let lineage = self.lineages.entry(pid).or_default();
        // No exit will be reported of a process that is gone already.
        lineage.exited_ns = lineage.exited_ns.or(lines.is_empty().then_some(now_ns));
        (lineage.is_over, lineage.is_announced) = (false, false);
        for line in lines {
            program.image.map(backed(&mut self.files, program.root.as_ref(), mapped(line), 0, now_ns));
        }
        lineage.programs.push(program);
    }
}

fn open(files: &mut Files, pid: u32, mapping: &Mapping<Backing>) -> Option<(u32, News)> {
    let binary = files.binary(mapping.source.as_ref()?, pid, mapping);
    let bias = binary.elf.as_ref()?.bias(mapping.start, mapping.file_offset)?;
    Some((pid, News::Mapped { binary, bias, is_older: mapping.since_ns == 0 }))
}

/// A mapping from `/proc`, as the side band would have reported it.
pub fn mapped(line: MapsLine) -> Mapped {
    let MapsLine { start, end, file_offset, device: (major, minor), inode, path } = line;
    Mapped { start, end, file_offset, device: rustix::fs::makedev(major, minor), inode, path }
}

fn backed(
    files: &mut Files,
    root: Option<&Arc<Root>>,
    mapped: Mapped,
    since_ns: u64,
    seen_ns: u64,
) -> Mapping<Backing> {
    let Mapped { start, end, mut file_offset, device, inode, path } = mapped;
    // A 32-bit process has another vDSO than memprof's own.
    let source = if inode == 0 && path == Path::new(VDSO) && start > u32::MAX.into() {
        file_offset = 0;
        Some(files.source(None, 0, 0, path, seen_ns))
    } else {
        (inode != 0).then(|| files.source(root, device, inode, path, seen_ns))
    };
    Mapping { start, end, file_offset, since_ns, source }
}

/// One process's code at one moment.
pub struct AddressSpace<'a> {
    files: &'a mut Files,
    image: Option<&'a Image<Backing>>,
    pid: u32,
    time_ns: u64,
}

impl AddressSpace<'_> {
    pub fn code_at(&mut self, address: u64) -> Code {
        let Some(mapping) = self.image.and_then(|image| image.at(address, self.time_ns)) else { return Code::Unmapped };
        let Some(source) = &mapping.source else { return Code::Anonymous };
        let binary = self.files.binary(source, self.pid, mapping);
        // JIT compilers map shared memory twice, to write through one mapping and run the other.
        let is_shared_memory = |path: &Path| {
            ["/memfd:", "/dev/zero", "/SYSV"].iter().any(|start| path.to_string_lossy().starts_with(start))
        };
        if binary.elf.is_none() && is_shared_memory(&binary.path) {
            return Code::Anonymous;
        }
        Code::File(binary, mapping.offset_of(address))
    }
}
