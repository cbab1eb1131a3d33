//! Chooses among a function's exported aliases: `malloc`, not `__GI___libc_malloc`.

use std::collections::HashMap;

use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};

pub struct Exports<'a>(HashMap<u64, &'a str>);

impl<'a> Exports<'a> {
    /// With `follow_jumps`, an export that only jumps elsewhere names that place too. The vDSO's do.
    pub fn read(object: &object::File<'a>, follow_jumps: bool) -> Self {
        let rank = |name: &str| (name.bytes().take_while(|&byte| byte == b'_').count(), name.len());
        let mut best = HashMap::<u64, &str>::new();
        for symbol in
            object.dynamic_symbols().filter(|symbol| symbol.kind() == SymbolKind::Text && !symbol.is_undefined())
        {
            // Aliases of mangled names demangle alike.
            let Some(name) = symbol.name().ok().filter(|name| !name.starts_with("_Z") && !name.starts_with("_R"))
            else {
                continue;
            };
            let target = follow_jumps.then(|| jump_target(object, symbol.address(), symbol.size())).flatten();
            for address in [Some(symbol.address()), target].into_iter().flatten() {
                let known = best.entry(address).or_insert(name);
                *known = std::cmp::min_by_key(*known, name, |name| (rank(name), *name));
            }
        }
        Self(best)
    }

    pub fn name_at(&self, address: u64) -> Option<&'a str> {
        self.0.get(&address).copied()
    }
}

/// Where a function goes that is nothing but a jump, perhaps after a landing pad.
fn jump_target(object: &object::File<'_>, address: u64, size: u64) -> Option<u64> {
    let code = object
        .sections()
        .find_map(|section| section.data_range(address, size).ok().flatten().filter(|code| !code.is_empty()))?;
    let last = i32::from_le_bytes(*code.last_chunk()?);
    match (object.architecture(), code) {
        (object::Architecture::X86_64, [0xe9, _, _, _, _] | [0xf3, 0x0f, 0x1e, 0xfa, 0xe9, _, _, _, _]) => {
            address.checked_add(size)?.checked_add_signed(last.into())
        }
        (object::Architecture::Aarch64, _) if size <= 8 && last >> 26 == 0b101 => {
            address.checked_add(size - 4)?.checked_add_signed(((last << 6) >> 4).into())
        }
        _ => None,
    }
}
