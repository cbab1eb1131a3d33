//! Language runtimes, whose functions the native stack does not name. Each is one file behind [`Runtime`].

mod code_map;
mod go;
mod jit;
mod jvm;
mod names;
mod python;
mod python_names;
mod v8;

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::rc::Rc;

pub use code_map::CodeMap;
use jit::Jits;
pub use jit::Leftovers;
use memprof_common::{Code, GoLayout, ScriptFrame};
pub use names::Ticket;
pub use python::frames_of_blocked_thread;

use crate::process::{Binary, News, Processes};
use crate::procfs::System;

/// What a binary turned out to be.
#[derive(Clone)]
enum Found {
    /// The BPF programs can read its stacks, given this with the file's own addresses in it.
    Readable(Box<memprof_common::Runtime>),
    /// It compiles code, and can say what is where.
    Jit(&'static dyn jit::Compiler),
    /// With a line that says why its functions go unnamed.
    Unsupported(String),
}

/// The addresses of those of [`SYMBOLS`] that a binary exports.
type Exports = HashMap<&'static str, u64>;

trait Runtime {
    fn recognise(&self, binary: &Binary, exports: &Exports) -> Option<Found>;

    /// An environment variable, and the flags to put in it for a launched command.
    fn launch_flags(&self) -> Option<(&'static str, &'static str)> {
        None
    }
}

const RUNTIMES: [&dyn Runtime; 4] = [&go::Go, &python::Python, &jvm::Jvm, &v8::V8];
const SYMBOLS: [&str; 5] = [python::STATE, python::VERSION, python::SINCE_3_10, jvm::SYMBOL, v8::SYMBOL];

/// The variables to set for a launched command. The user's own flags come last, and so win.
pub fn launch_environment() -> Vec<(OsString, OsString)> {
    let with_own = |(variable, flags): (&'static str, &str)| {
        let own = std::env::var_os(variable).map(|own| [" ".into(), own]);
        (variable.into(), [OsString::from(flags)].into_iter().chain(own.into_iter().flatten()).collect())
    };
    RUNTIMES.iter().filter_map(|runtime| runtime.launch_flags()).map(with_own).collect()
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Policy {
    /// Whether JVMs are asked for their code maps.
    pub attaches: bool,
    /// Whether the target runs with [`launch_environment`], so that the files which that makes are memprof's.
    pub is_launched: bool,
    /// Whether memory is to be spared, for a capture that never ends.
    pub is_continuous: bool,
}

pub struct Runtimes {
    /// By binary.
    recognised: HashMap<u32, Option<Found>>,
    /// What the BPF programs have been told, by process.
    told: HashMap<u32, memprof_common::Runtime>,
    python: python_names::Functions,
    jits: Jits,
    notes: BTreeSet<String>,
}

impl Runtimes {
    pub fn new(system: System, policy: Policy) -> Self {
        let (recognised, told, python, notes) = Default::default();
        Self { recognised, told, python, jits: Jits::new(system, policy), notes }
    }

    /// Takes in the news of the processes, and passes what the BPF programs need to know to `tell`.
    pub fn follow(
        &mut self,
        news: Vec<(u32, News)>,
        processes: &Processes,
        mut tell: impl FnMut(u32, Option<memprof_common::Runtime>) -> bool,
    ) {
        for (pid, news) in news {
            let runtime = match news {
                News::Mapped { binary, bias, .. } => match self.recognise(&binary) {
                    Some(Found::Readable(runtime)) => Some(moved(*runtime, bias)),
                    Some(Found::Jit(compiler)) => {
                        self.jits.recognised(pid, compiler, processes.root_of(pid), &mut self.notes);
                        continue;
                    }
                    Some(Found::Unsupported(why)) => {
                        self.notes.insert(why);
                        continue;
                    }
                    None => continue,
                },
                News::Exec => None,
                News::ForkedFrom(parent) => {
                    self.jits.retire(pid, &mut self.notes);
                    self.told.get(&parent).copied()
                }
                News::Gone => {
                    self.jits.retire(pid, &mut self.notes);
                    None
                }
            };
            let was_told = self.told.remove(&pid).is_some();
            self.told.extend(runtime.map(|runtime| (pid, runtime)));
            if (was_told || runtime.is_some()) && !tell(pid, runtime) {
                self.notes
                    .insert("too many Python and Go processes at once: some have only their native frames".to_owned());
            }
        }
    }

    fn recognise(&mut self, binary: &Rc<Binary>) -> Option<Found> {
        let recognise = || {
            let exports = binary.exports(&SYMBOLS).into_iter().collect();
            RUNTIMES.iter().find_map(|runtime| runtime.recognise(binary, &exports))
        };
        self.recognised.entry(binary.id).or_insert_with(recognise).clone()
    }

    pub fn forget(&mut self, binary: &Binary) {
        self.recognised.remove(&binary.id);
    }

    pub fn runtime_of(&self, pid: u32) -> Option<&memprof_common::Runtime> {
        self.told.get(&pid)
    }

    pub fn python_function(&mut self, code: &Code, processes: &Processes) {
        self.python.add(code, processes.root_of(code.pid));
    }

    pub fn python_frame(&mut self, frame: &ScriptFrame) -> Ticket {
        self.python.ticket(frame)
    }

    /// For an address in code that no file describes.
    pub fn compiled_code(&mut self, pid: u32, address: u64, time_ns: u64, processes: &Processes) -> Ticket {
        self.jits.ticket(pid, address, time_ns, || processes.root_of(pid), &mut self.notes)
    }

    /// Whether some process's names come from a file whose lines have no times, and which is best read often.
    pub fn follow_a_file(&self) -> bool {
        self.jits.follow_a_file()
    }

    pub fn tidy(&mut self, now_ns: u64) {
        self.jits.tidy(now_ns, &mut self.notes);
    }

    /// Waits for the JVMs' last answers. No samples may follow.
    pub fn finish(&mut self) -> Leftovers {
        self.jits.finish(&mut self.notes)
    }

    /// Names every ticket that can be named now, and returns what there is to say since the last time.
    pub fn name_tickets(&mut self) -> BTreeSet<String> {
        self.python.name_tickets();
        self.jits.name_tickets(&mut self.notes);
        std::mem::take(&mut self.notes)
    }

    /// Drops the tickets that nobody has. Says whether Python's functions have to be described again.
    pub fn shrink(&mut self, max_functions: usize) -> bool {
        self.jits.shrink();
        self.python.shrink(max_functions)
    }
}

/// Turns the file's own addresses into those of a process.
fn moved(mut runtime: memprof_common::Runtime, bias: u64) -> memprof_common::Runtime {
    let GoLayout { text_start, text_end, callback_start, callback_end, .. } = &mut runtime.go;
    for address in [&mut runtime.python.interpreters, text_start, text_end, callback_start, callback_end] {
        *address = if *address == 0 { 0 } else { address.wrapping_add(bias) };
    }
    runtime
}
