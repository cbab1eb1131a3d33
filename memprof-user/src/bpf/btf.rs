//! Finds members of kernel structures in BTF.
//!
//! The general parsers build every one of some 130,000 types, which takes 70 ms and 60 MB. This
//! only notes where each type starts.

use anyhow::{Context, Result, ensure};

const MAGIC: u32 = 0xeb9f;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
/// Typedef, volatile, const and restrict.
const ALIASES: std::ops::RangeInclusive<u32> = 8..=11;

pub struct Btf<'a> {
    types: &'a [u8],
    strings: &'a [u8],
    /// By type id less one, the index of the type's first word.
    starts: Vec<u32>,
    /// The ids of the structures.
    structures: Vec<u32>,
}

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    bytes.get(index * 4..)?.first_chunk().copied().map(u32::from_ne_bytes)
}

impl<'a> Btf<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        ensure!(word(bytes, 0).is_some_and(|word| word & 0xffff == MAGIC), "it is not BTF");
        let section = |field| {
            let start = word(bytes, 1)? as usize + word(bytes, field)? as usize;
            bytes.get(start..start + word(bytes, field + 1)? as usize)
        };
        let (types, strings) = section(2).zip(section(4)).context("it is cut short")?;
        let (mut starts, mut structures, mut at) = (Vec::new(), Vec::new(), 0);
        while let Some(info) = word(types, at + 1) {
            starts.push(at as u32);
            structures.extend((kind(info) == STRUCT).then_some(starts.len() as u32));
            let items = info as usize & 0xffff;
            at += 3 + match kind(info) {
                1 | 14 | 17 => 1,
                3 => 3,
                STRUCT | UNION | 15 | 19 => 3 * items,
                6 | 13 => 2 * items,
                2 | 7..=12 | 16 | 18 => 0,
                // The size of a newer kind is unknown. What is wanted comes early, so stop here.
                _ => break,
            };
        }
        Ok(Self { types, strings, starts, structures })
    }

    fn structure(&self, name: &str) -> Option<u32> {
        self.structures.iter().copied().find(|&id| self.is_named(self.starts[id as usize - 1] as usize, name))
    }

    pub fn size_of(&self, structure: &str) -> Option<u32> {
        word(self.types, self.starts[self.structure(structure)? as usize - 1] as usize + 2)
    }

    /// The offset in bits of `path`, such as `se.sum_exec_runtime`, within a structure.
    pub fn bit_offset(&self, structure: &str, path: &str) -> Option<u32> {
        let descend = |(id, offset): (u32, u32), name| self.member(id, name).map(|(id, more)| (id, offset + more));
        path.split('.').try_fold((self.structure(structure)?, 0), descend).map(|(_, offset)| offset)
    }

    /// Whether the word at `index` refers to this name.
    fn is_named(&self, index: usize, name: &str) -> bool {
        let text = word(self.types, index).and_then(|offset| self.strings.get(offset as usize..));
        text.and_then(|text| text.strip_prefix(name.as_bytes())).is_some_and(|rest| rest.first() == Some(&0))
    }

    /// A member's type and bit offset, looking inside anonymous structures and unions.
    fn member(&self, id: u32, name: &str) -> Option<(u32, u32)> {
        let start = *self.starts.get((id as usize).checked_sub(1)?)? as usize;
        let info = word(self.types, start + 1)?;
        if ALIASES.contains(&kind(info)) {
            return self.member(word(self.types, start + 2)?, name);
        }
        if !matches!(kind(info), STRUCT | UNION) {
            return None;
        }
        // With this flag, an offset's top byte is a bit field's width.
        let offset_mask = if info >> 31 == 1 { 0xff_ffff } else { u32::MAX };
        (0..info as usize & 0xffff).map(|index| start + 3 + 3 * index).find_map(|at| {
            let (id, offset) = (word(self.types, at + 1)?, word(self.types, at + 2)? & offset_mask);
            if self.is_named(at, "") {
                self.member(id, name).map(|(id, more)| (id, offset + more))
            } else {
                self.is_named(at, name).then_some((id, offset))
            }
        })
    }
}

fn kind(info: u32) -> u32 {
    info >> 24 & 0x1f
}
