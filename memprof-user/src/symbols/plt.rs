//! Finds out which function a PLT stub calls, from the slot that it jumps through.

use std::cell::OnceCell;
use std::collections::HashMap;

use object::{Architecture, Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationTarget};

const SECTIONS: [&str; 4] = [".plt", ".plt.sec", ".plt.got", ".iplt"];

#[derive(Clone, Copy)]
pub enum Target<'a> {
    NotAStub,
    Symbol(&'a str),
    /// The function that the resolver at this address picks for the CPU.
    Resolver(u64),
    /// In a PLT, but not in a stub that says: its header, for one.
    Unknown,
}

pub struct Stubs<'a, 'b> {
    object: &'b object::File<'a>,
    /// Each section's address, bytes, and the size of its stubs.
    sections: Vec<(u64, &'a [u8], usize)>,
    slots: OnceCell<HashMap<u64, Target<'a>>>,
}

impl<'a, 'b> Stubs<'a, 'b> {
    pub fn new(object: &'b object::File<'a>) -> Self {
        let section = |name| {
            let section = object.section_by_name(name)?;
            let code = section.data().ok()?;
            // Stubs that are a jump and two bytes of padding.
            let is_short = matches!(code, [0xff, 0x25, _, _, _, _, 0x66, 0x90, ..]);
            Some((section.address(), code, if is_short { 8 } else { 16 }))
        };
        Self { object, sections: SECTIONS.into_iter().filter_map(section).collect(), slots: OnceCell::new() }
    }

    pub fn target(&self, address: u64) -> Target<'a> {
        let holds = |&&(start, code, _): &&(u64, &[u8], usize)| address.wrapping_sub(start) < code.len() as u64;
        let Some(&(start, code, stub_size)) = self.sections.iter().find(holds) else { return Target::NotAStub };
        let offset = (address - start) as usize;
        let slot = match self.object.architecture() {
            Architecture::X86_64 => x86_64_slot(start, code, offset - offset % stub_size, stub_size),
            Architecture::Aarch64 => aarch64_slot(start, code, offset & !3),
            _ => None,
        };
        slot.and_then(|slot| self.slots.get_or_init(|| self.read_slots()).get(&slot).copied())
            .unwrap_or(Target::Unknown)
    }

    fn read_slots(&self) -> HashMap<u64, Target<'a>> {
        let symbols = self.object.dynamic_symbol_table();
        let target = |(slot, relocation): (u64, object::Relocation)| match relocation.target() {
            RelocationTarget::Symbol(index) => {
                Some((slot, Target::Symbol(symbols.as_ref()?.symbol_by_index(index).ok()?.name().ok()?)))
            }
            _ => Some((slot, Target::Resolver(relocation.addend() as u64))),
        };
        self.object.dynamic_relocations().into_iter().flatten().filter_map(target).collect()
    }
}

/// Decodes `jmp *slot(%rip)`, which may follow `endbr64` and a `bnd` prefix.
fn x86_64_slot(start: u64, code: &[u8], offset: usize, stub_size: usize) -> Option<u64> {
    let stub = code.get(offset..offset + stub_size)?;
    let jump = stub.strip_prefix(&[0xf3, 0x0f, 0x1e, 0xfa]).unwrap_or(stub);
    let operand = jump.strip_prefix(&[0xf2]).unwrap_or(jump).strip_prefix(&[0xff, 0x25])?;
    let next_instruction = start.wrapping_add((offset + stub_size - operand.len() + 4) as u64);
    next_instruction.checked_add_signed(i32::from_le_bytes(*operand.first_chunk()?).into())
}

/// Decodes the `adrp x16, page; ldr x17, [x16, #slot]` that starts the stub around `offset`.
fn aarch64_slot(start: u64, code: &[u8], offset: usize) -> Option<u64> {
    const BTI_C: u32 = 0xd503_245f;
    let word = |at: usize| code.get(at..)?.first_chunk().copied().map(u32::from_le_bytes);
    let offset = if word(offset)? == BTI_C { offset + 4 } else { offset };
    let is_adrp = |&at: &usize| word(at).is_some_and(|word| word & 0x9f00_001f == 0x9000_0010);
    let at = (0..5).filter_map(|back| offset.checked_sub(back * 4)).find(is_adrp)?;
    let (adrp, load) = (word(at)?, word(at + 4)?);
    let pages = ((adrp << 8) as i32 >> 13 << 2) | (adrp >> 29 & 3) as i32;
    let page = (start.wrapping_add(at as u64) & !0xfff).checked_add_signed(i64::from(pages) << 12)?;
    page.checked_add(u64::from(load >> 10 & 0xfff) * 8)
}
