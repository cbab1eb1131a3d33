//! Follows the code map of each process that runs compiled code, and names its addresses.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::code_map::{self, CodeMap, Owner};
use super::jvm::Attachment;
use super::{Policy, Ticket};
use crate::process::{Root, SourceLine};
use crate::procfs::System;
use crate::sys::clock;
use crate::sys::errand::{self, Subject};
use crate::sys::target_file::{self, TargetFile};

/// Samples arrive no later than this.
const HISTORY_NS: u64 = 2_000_000_000;
/// How often to look again for a map that is not there.
const LOOK_AGAIN_NS: u64 = 500_000_000;
/// For all JVMs together, at the end.
const LAST_ANSWERS: Duration = Duration::from_secs(3);
/// A file's time lags the clock by a tick, and `/proc` rounds a process's start.
const CLOCK_SLACK_NS: u64 = 50_000_000;

/// What is particular to one JIT compiler.
pub trait Compiler {
    /// Makes sense of a name in its map.
    fn source_line(&self, name: &str) -> SourceLine;

    /// Whether it writes its map only when it is asked to.
    fn needs_asking(&self) -> bool {
        false
    }

    /// Whether the launch flags make the process with this id write this file in its working directory.
    fn is_launch_file(&self, _name: &str, _own_pid: u32) -> bool {
        false
    }

    /// What to say if it has left no map.
    fn without_map(&self) -> Option<&'static str> {
        None
    }
}

struct Unknown;

impl Compiler for Unknown {
    fn source_line(&self, name: &str) -> SourceLine {
        SourceLine { function: name.to_owned(), file: String::new(), line: 0 }
    }
}

struct Jit {
    owner: Owner,
    compiler: &'static dyn Compiler,
    map: CodeMap,
    /// The map file, and how much of it has been read.
    file: Option<(Arc<TargetFile>, u64)>,
    look_again_ns: u64,
    attachment: Option<Attachment>,
    keeps_frame_pointers: bool,
    named: HashMap<Rc<str>, Ticket>,
    /// Addresses that the map does not cover yet.
    waiting: HashMap<u64, Ticket>,
    has_samples: bool,
    /// The working directory of a launched process.
    directory: Option<OwnedFd>,
    is_launched: bool,
    max_map_bytes: u64,
}

/// The files that memprof's launch flags had processes make. They are removed when this is dropped.
#[derive(Default)]
pub struct Leftovers(Vec<Jit>);

impl Drop for Leftovers {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(Jit::remove_launch_files);
    }
}

pub struct Jits {
    system: System,
    policy: Policy,
    /// `None` for a process that was gone before anything could be learnt of it.
    by_pid: HashMap<u32, Option<Jit>>,
    nameless: Ticket,
}

impl Jits {
    pub fn new(system: System, policy: Policy) -> Self {
        Self { system, policy, by_pid: HashMap::new(), nameless: Ticket::default() }
    }

    fn start(system: &System, policy: Policy, pid: u32, root: Option<Arc<Root>>) -> Option<Jit> {
        let age_ns = clock::boot_ns().saturating_sub(system.start_ns(pid)?);
        let start_unix_ns = clock::unix_ns().saturating_sub(age_ns + CLOCK_SLACK_NS) as i64;
        let owner = Owner { pid, identity: system.identity(pid)?, root: root?, start_unix_ns };
        let (map, file, look_again_ns, attachment, named, waiting, has_samples, directory, is_launched) =
            Default::default();
        Some(Jit {
            owner,
            compiler: &Unknown,
            max_map_bytes: if policy.is_continuous { code_map::MAX_BYTES_ALWAYS_ON } else { code_map::MAX_BYTES },
            map,
            file,
            look_again_ns,
            attachment,
            keeps_frame_pointers: true,
            named,
            waiting,
            has_samples,
            directory,
            is_launched,
        })
    }

    pub fn recognised(
        &mut self,
        pid: u32,
        compiler: &'static dyn Compiler,
        root: Option<Arc<Root>>,
        notes: &mut BTreeSet<String>,
    ) {
        let Some(jit) = self.by_pid.entry(pid).or_insert_with(|| Self::start(&self.system, self.policy, pid, root))
        else {
            return;
        };
        (jit.compiler, jit.is_launched) = (compiler, self.policy.is_launched);
        jit.directory =
            target_file::locate(&self.system.live_directory(pid).join("cwd")).ok().filter(|_| jit.is_launched);
        if compiler.needs_asking() && self.policy.attaches {
            jit.attachment.get_or_insert_with(|| Attachment::new(self.system.clone(), jit.owner.clone()));
        } else if compiler.needs_asking() && !jit.is_launched {
            notes.insert("the target has a JVM: add --attach to name its Java methods".to_owned());
        }
    }

    pub fn ticket(
        &mut self,
        pid: u32,
        address: u64,
        time_ns: u64,
        root: impl FnOnce() -> Option<Arc<Root>>,
        notes: &mut BTreeSet<String>,
    ) -> Ticket {
        let Some(jit) = self.by_pid.entry(pid).or_insert_with(|| Self::start(&self.system, self.policy, pid, root()))
        else {
            return self.nameless.clone();
        };
        if time_ns > jit.map.complete_ns && !jit.compiler.needs_asking() {
            jit.refresh(false, notes);
        }
        jit.ticket(address, time_ns)
    }

    pub fn tidy(&mut self, now_ns: u64, notes: &mut BTreeSet<String>) {
        for jit in self.by_pid.values_mut().flatten() {
            if !jit.waiting.is_empty() {
                jit.refresh(false, notes);
            }
            // Only if there are samples to name: a JVM pauses its compilers to answer.
            if let Some(attachment) = jit.attachment.as_mut().filter(|_| !jit.waiting.is_empty()) {
                attachment.ask_if_due();
            }
            jit.map.forget_before(now_ns.saturating_sub(HISTORY_NS));
        }
    }

    pub fn follow_a_file(&self) -> bool {
        self.by_pid.values().flatten().any(|jit| jit.file.is_some() && jit.has_samples)
    }

    /// For a process that is gone.
    pub fn retire(&mut self, pid: u32, notes: &mut BTreeSet<String>) {
        if let Some(mut jit) = self.by_pid.remove(&pid).flatten() {
            jit.conclude(notes);
            jit.remove_launch_files();
        }
    }

    /// Names what can be named without waiting.
    pub fn name_tickets(&mut self, notes: &mut BTreeSet<String>) {
        for jit in self.by_pid.values_mut().flatten().filter(|jit| jit.has_samples) {
            jit.refresh(jit.is_launched && !self.system.is_running(jit.owner.pid), notes);
            jit.explain(notes);
        }
    }

    pub fn shrink(&mut self) {
        for jit in self.by_pid.values_mut().flatten() {
            jit.named.retain(|_, ticket| ticket.is_in_use());
            jit.waiting.retain(|_, ticket| ticket.is_in_use());
            jit.has_samples = false;
        }
    }

    pub fn finish(&mut self, notes: &mut BTreeSet<String>) -> Leftovers {
        let mut jits: Vec<_> = self.by_pid.drain().filter_map(|(_, jit)| jit).collect();
        for jit in jits.iter_mut().filter(|jit| !jit.waiting.is_empty()) {
            jit.attachment.as_mut().map(Attachment::ask);
        }
        let deadline = Instant::now() + LAST_ANSWERS;
        for jit in &mut jits {
            jit.attachment.iter_mut().for_each(|attachment| attachment.wait_until(deadline));
            jit.conclude(notes);
        }
        Leftovers(jits)
    }
}

impl Jit {
    fn ticket(&mut self, address: u64, time_ns: u64) -> Ticket {
        let name = self.map.name_at(address, time_ns).filter(|_| time_ns <= self.map.complete_ns);
        let ticket = match name {
            Some(name) => self.named.entry(Rc::clone(name)).or_default(),
            None => self.waiting.entry(address).or_default(),
        };
        name.filter(|_| ticket.name().is_none()).inspect(|name| ticket.set_name(self.compiler.source_line(name)));
        ticket.set_unchained(!self.keeps_frame_pointers);
        self.has_samples = true;
        ticket.clone()
    }

    /// Takes in what is new, from the JVM's answers or from the file.
    fn refresh(&mut self, is_last: bool, notes: &mut BTreeSet<String>) {
        let mut is_news = false;
        for answer in self.attachment.iter_mut().flat_map(Attachment::answers) {
            match answer {
                Ok(answer) => {
                    self.map.add(&answer.map, answer.time_ns);
                    (self.keeps_frame_pointers, is_news) = (answer.keeps_frame_pointers, true);
                }
                Err(why) => {
                    notes.insert(format!("Java methods of process {} may have no names: {why}", self.owner.pid));
                }
            }
        }
        let now_ns = clock::monotonic_ns();
        // A JVM's file is whole only once it has exited.
        if is_last && !is_news || !self.compiler.needs_asking() && now_ns >= self.look_again_ns {
            is_news |= self.read_file(now_ns);
        }
        if is_news || is_last {
            self.waiting.retain(|&address, ticket| {
                ticket.set_unchained(!self.keeps_frame_pointers);
                let name = self.map.name_at(address, u64::MAX);
                name.inspect(|name| ticket.set_name(self.compiler.source_line(name))).is_none()
            });
        }
    }

    /// Says whether the file had more in it.
    fn read_file(&mut self, now_ns: u64) -> bool {
        let (owner, known, max_bytes) = (self.owner.clone(), self.file.clone(), self.max_map_bytes);
        let read = errand::run(Subject::Process(owner.pid), move || {
            let (file, offset) = known.or_else(|| Some((Arc::new(owner.open_map()?), 0)))?;
            let text = file.read_from(offset, max_bytes - offset).ok()?;
            Some((file, offset, text))
        });
        let Some((file, offset, text)) = read.flatten() else {
            self.look_again_ns = now_ns + LOOK_AGAIN_NS;
            return false;
        };
        // The last line may be half written.
        let whole = text.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        self.map.add(&text[..whole], now_ns);
        self.file = Some((file, offset + whole as u64));
        whole > 0
    }

    fn conclude(&mut self, notes: &mut BTreeSet<String>) {
        if self.has_samples {
            self.refresh(true, notes);
            self.explain(notes);
        }
    }

    fn explain(&self, notes: &mut BTreeSet<String>) {
        notes.extend(self.compiler.without_map().filter(|_| self.map.complete_ns == 0).map(str::to_owned));
        if self.file.as_ref().is_some_and(|&(_, read)| read > self.max_map_bytes - (1 << 20)) {
            notes.insert(format!(
                "only the first {} MiB of a perf map are read, so newer code has no names, or old ones",
                self.max_map_bytes >> 20
            ));
        }
        if !self.keeps_frame_pointers {
            notes.insert("Java stacks are incomplete: start the JVM with -XX:+PreserveFramePointer".to_owned());
        }
    }

    fn remove_launch_files(&mut self) {
        if !self.is_launched {
            return;
        }
        let (owner, directory) = (self.owner.clone(), self.directory.take());
        let listing = directory
            .iter()
            .flat_map(|directory| std::fs::read_dir(target_file::own_path(directory)).into_iter().flatten().flatten());
        let is_launch_file = |name: &OsString| {
            name.to_str().is_some_and(|name| self.compiler.is_launch_file(name, owner.identity.own_pid))
        };
        let logs: Vec<_> = listing.map(|entry| entry.file_name()).filter(is_launch_file).collect();
        errand::run(Subject::Process(owner.pid), move || {
            if let (Some(tmp), Some(_)) = (owner.tmp(), owner.open_map()) {
                target_file::remove_entry(tmp, owner.map_name());
            }
            directory
                .iter()
                .for_each(|directory| logs.iter().for_each(|name| target_file::remove_entry(directory, name)));
        });
    }
}
