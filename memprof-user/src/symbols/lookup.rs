//! Names the addresses of one file, from the best source that has each.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use blazesym::helper::read_elf_build_id_from_mmap;
use blazesym::symbolize::source::{self, Source};
use blazesym::symbolize::{CodeInfo, Input, Sym, Symbolizer};

use super::debuginfod::Client;
use super::exports::Exports;
use super::{Address, Detail, Names, Request, debug_file, plt};
use crate::process::{Elf, GoTable, SourceLine, TargetFile, VDSO};
use crate::sys::target_file::own_path;

/// Longer names are cut. Demangled templates can run to megabytes.
const MAX_NAME_CHARS: usize = 4096;
const MAX_INLINED: usize = 15;

pub fn names(request: &Request, servers: &mut Client) -> Result<Names> {
    let file = File::open(&request.file)?;
    let bytes = debug_file::mapped(&file)?;
    let build_id = read_elf_build_id_from_mmap(&bytes).ok().flatten().unwrap_or_default();
    ensure!(request.build_id.is_empty() || *build_id == request.build_id, "it has been replaced by another build");
    let object = object::File::parse(&*bytes)?;

    let (has_own, wants_lines) = (debug_file::has_usable_dwarf(&object), request.detail == Detail::Lines);
    let separate = (request.detail != Detail::OwnFunctions && !has_own)
        .then(|| debug_file::find(request, &object).or_else(|| servers.fetch(&request.build_id)))
        .flatten();
    let mut sources: Vec<_> =
        separate.iter().map(|debug| source(debug, wants_lines && debug_file::file_has_usable_dwarf(debug))).collect();
    sources.extend((has_own && wants_lines).then(|| source(&file, true)));
    sources.push(source(&file, false));

    let symbolizer =
        Symbolizer::builder().enable_auto_reload(false).set_debug_dirs(Some([debug_file::DEBUG_DIRECTORY])).build();
    let exports = Exports::read(&object, Path::new(&request.path) == Path::new(VDSO));
    let mut is_working = vec![true; sources.len()];
    let mut by_symbol = |place: Address| {
        sources.iter().zip(&mut is_working).filter(|(_, is_working)| **is_working).find_map(|(source, is_working)| {
            let found = symbolizer.symbolize_single(source, Input::VirtOffset(place.address));
            *is_working = found.is_ok();
            let symbol = found.ok()?.into_sym().filter(|symbol| covers(symbol, place))?;
            Some(frames(&symbol, exports.name_at(symbol.addr)))
        })
    };
    let plain = |function: String| vec![SourceLine { function, file: String::new(), line: 0 }];
    let stubs = plt::Stubs::new(&object);
    let mut go = Elf::read(&file).and_then(|elf| GoTable::open(&Arc::new(TargetFile::open(&file).ok()?), &elf));
    let name = |&place: &Address| match stubs.target(place.address) {
        plt::Target::NotAStub => (go.as_mut().and_then(|go| go.source_lines(place.address)))
            .or_else(|| by_symbol(place))
            .or_else(|| Some(plain(exports.name_at(place.function?)?.to_owned()))),
        plt::Target::Symbol(name) => Some(plain(format!("{}@plt", demangled(name)))),
        plt::Target::Resolver(address) => {
            let name = exports.name_at(address).map(str::to_owned);
            let name = name.or_else(|| Some(by_symbol(Address { address, function: None })?.swap_remove(0).function));
            name.map(|name| plain(format!("{name}@plt")))
        }
        plt::Target::Unknown => None,
    };
    let names = request.addresses.iter().map(name).map(Option::unwrap_or_default).collect();
    ensure!(is_working.contains(&true), "its symbols are damaged");
    Ok(names)
}

fn source(file: &File, debug_syms: bool) -> Source<'static> {
    Source::Elf(source::Elf { debug_syms, ..source::Elf::new(own_path(file)) })
}

/// A symbol without a size reaches to the next one, which may be many nameless functions away.
fn covers(symbol: &Sym<'_>, place: Address) -> bool {
    symbol.size.is_some() || place.function.is_none_or(|start| symbol.addr >= start)
}

fn frames(symbol: &Sym<'_>, exported_name: Option<&str>) -> Vec<SourceLine> {
    let name = |function: &str, code: Option<&CodeInfo<'_>>| SourceLine {
        function: function.chars().take(MAX_NAME_CHARS).collect(),
        file: code
            .map(|code| code.to_path().to_string_lossy().chars().take(MAX_NAME_CHARS).collect())
            .unwrap_or_default(),
        line: code.and_then(|code| code.line).unwrap_or(0),
    };
    // Of a very deep nest, the innermost say the most.
    let inlined = symbol.inlined.iter().skip(symbol.inlined.len().saturating_sub(MAX_INLINED));
    let outer = name(exported_name.unwrap_or(&symbol.name), symbol.code_info.as_deref());
    [outer].into_iter().chain(inlined.map(|inlined| name(&inlined.name, inlined.code_info.as_ref()))).collect()
}

fn demangled(name: &str) -> String {
    let rust = || rustc_demangle::try_demangle(name).ok().map(|name| format!("{name:#}"));
    let cpp = || cpp_demangle::Symbol::new(name).ok().filter(|_| name.starts_with("_Z"))?.demangle().ok();
    rust().or_else(cpp).unwrap_or_else(|| name.to_owned())
}
