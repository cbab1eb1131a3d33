//! Remembers, for each place in each file, how to step out of it.

use std::collections::HashSet;
use std::rc::Rc;

use gimli::UnwindContext;
use rustc_hash::FxHashMap;

use super::arch;
use super::rule::{Cfa, Restore, Rule};
use super::table::{Broken, Covered, Table};
use crate::process::{Binary, GoTable};

/// Past either bound, that cache starts again from nothing.
const MAX_SITES: usize = 200_000;
const MAX_TABLE_BYTES: usize = 64 << 20;
/// How far entry code that has no unwind data, such as the dynamic loader's, is taken to reach.
const ENTRY_CODE_BYTES: u64 = 128;
/// Where a goroutine or a thread starts, and where Go's scheduler starts afresh on a thread's own stack.
const GO_STARTS: [&str; 5] =
    ["runtime.goexit", "runtime.mstart", "runtime.rt0_go", "runtime.mcall", "runtime.morestack"];

#[derive(Clone, Debug)]
pub enum Step {
    Rule(Rc<Rule>),
    /// The unwind data says that there is no caller.
    Outermost,
    /// No unwind data, and a function starts at the next byte. `makecontext` plants such a return address.
    BeforeFunction,
    /// Go code, which always keeps frame pointers. With the bytes that its frame has at this point.
    Go {
        frame_bytes: u32,
        calls_c: bool,
    },
    NoData,
    Broken,
}

#[derive(Clone, Debug)]
pub struct Site {
    pub step: Step,
    /// Whether it is in the code at the file's entry point.
    pub is_entry: bool,
    /// The address of its function, as the file's own symbols count.
    pub function: Option<u64>,
}

#[derive(Default)]
pub struct Sites {
    sites: FxHashMap<(u32, u64), Site>,
    /// A few hundred different rules serve all sites, and stay in the CPU's cache.
    rules: HashSet<Rc<Rule>>,
    tables: FxHashMap<u32, Option<Table>>,
    go_tables: FxHashMap<u32, Option<GoTable>>,
    table_bytes: usize,
    context: Box<UnwindContext<usize>>,
}

impl Sites {
    pub fn at(&mut self, binary: &Binary, file_offset: u64) -> Site {
        if let Some(site) = self.sites.get(&(binary.id, file_offset)) {
            return site.clone();
        }
        if self.sites.len() >= MAX_SITES {
            self.sites.clear();
            self.rules.clear();
        }
        let site = self.work_out(binary, file_offset);
        self.sites.insert((binary.id, file_offset), site.clone());
        site
    }

    pub fn forget(&mut self, binary: &Binary) {
        self.go_tables.remove(&binary.id);
        self.table_bytes -= self.tables.remove(&binary.id).flatten().map_or(0, |table| table.loaded_bytes());
    }

    /// Drops the sites of the binaries that have been forgotten.
    pub fn tidy(&mut self) {
        self.sites.retain(|(binary, _), _| self.tables.contains_key(binary) || self.go_tables.contains_key(binary));
        self.rules.retain(|rule| Rc::strong_count(rule) > 1);
    }

    fn work_out(&mut self, binary: &Binary, file_offset: u64) -> Site {
        let Some((elf, address)) = binary.elf.as_ref().and_then(|elf| Some((elf, elf.address_of(file_offset)?))) else {
            return Site { step: Step::NoData, is_entry: false, function: None };
        };
        if let Some(site) = elf.go.and_then(|_| self.go_site(binary, address)) {
            return site;
        }
        let covered = self.look_up(binary, address);
        let addresses = covered.as_ref().ok().and_then(|covered| Some(covered.as_ref()?.addresses.clone()));
        let entry_code = elf.entry..elf.entry.saturating_add(ENTRY_CODE_BYTES);
        let is_entry =
            addresses.as_ref().map_or(entry_code.contains(&address), |function| function.contains(&elf.entry));
        let is_first = arch::LINK.is_some() && addresses.as_ref().is_some_and(|function| function.start == address);
        // glibc's resolver for arm64 tells only at its second instruction what was pushed before its first.
        let early = is_first.then(|| self.look_up(binary, address.wrapping_add(4)).ok().flatten()?.rule.ok()).flatten();
        let early =
            early.filter(|rule| rule.restore_of(arch::SP).is_some() && rule.cfa == Cfa::Offset(arch::SP as u8, 0));
        let step = match covered.and_then(|covered| covered.map(|covered| early.map_or(covered.rule, Ok)).transpose()) {
            Err(Broken) => Step::Broken,
            Ok(Some(rule)) if rule.return_address() == Some(&Restore::Undefined) => Step::Outermost,
            // On arm64, what unwind data the signal trampoline has does not restore the interrupted registers.
            Ok(Some(rule)) if !rule.is_signal || arch::LINK.is_none() => self.shared(rule),
            Ok(_) if is_signal_return(binary, file_offset) => self.shared(arch::signal_rule()),
            Ok(_) if matches!(self.look_up(binary, address.wrapping_add(1)), Ok(Some(_))) => Step::BeforeFunction,
            Ok(_) => Step::NoData,
        };
        Site { step, is_entry, function: addresses.map(|addresses| addresses.start) }
    }

    fn go_site(&mut self, binary: &Binary, address: u64) -> Option<Site> {
        if self.go_tables.values().flatten().map(GoTable::loaded_bytes).sum::<usize>() > MAX_TABLE_BYTES {
            self.go_tables.clear();
        }
        let table = self
            .go_tables
            .entry(binary.id)
            .or_insert_with(|| GoTable::open(binary.file.as_ref()?, binary.elf.as_ref()?))
            .as_mut()?;
        let function = table.function_at(address)?;
        let name = table.name(&function).unwrap_or_default();
        let frame_bytes = table.frame_bytes(&function, address).unwrap_or(u32::MAX);
        let is_start = GO_STARTS.contains(&name.as_str());
        let step =
            if is_start { Step::Outermost } else { Step::Go { frame_bytes, calls_c: name == "runtime.asmcgocall" } };
        Some(Site { step, is_entry: is_start, function: Some(function.entry) })
    }

    fn shared(&mut self, rule: Rule) -> Step {
        let rule = self.rules.get(&rule).cloned().unwrap_or_else(|| {
            let rule = Rc::new(rule);
            self.rules.insert(Rc::clone(&rule));
            rule
        });
        Step::Rule(rule)
    }

    fn look_up(&mut self, binary: &Binary, address: u64) -> Result<Option<Covered>, Broken> {
        if self.table_bytes > MAX_TABLE_BYTES {
            self.tables.clear();
            self.table_bytes = 0;
        }
        let (mut table, bytes_before) = match self.tables.remove(&binary.id) {
            Some(table) => {
                let bytes = table.as_ref().map_or(0, Table::loaded_bytes);
                (table, bytes)
            }
            None => (Table::open(binary)?, 0),
        };
        let covered = table.as_mut().map_or(Ok(None), |table| table.look_up(address, &mut self.context));
        self.table_bytes += table.as_ref().map_or(0, Table::loaded_bytes) - bytes_before;
        self.tables.insert(binary.id, table);
        covered
    }
}

/// The `N` bytes of code at an offset.
pub fn code_bytes<const N: usize>(binary: &Binary, file_offset: u64) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    binary.file.as_ref()?.read_at(file_offset, &mut bytes).ok().map(|()| bytes)
}

/// Whether this is the signal trampoline, or the byte before it, at which a return address is looked up.
fn is_signal_return(binary: &Binary, file_offset: u64) -> bool {
    const LENGTH: usize = arch::SIGNAL_RETURN.len();
    let around = code_bytes::<{ 2 * LENGTH }>(binary, file_offset.wrapping_sub(LENGTH as u64 - 1));
    around.is_some_and(|bytes| bytes.windows(LENGTH).any(|window| window == arch::SIGNAL_RETURN))
}
