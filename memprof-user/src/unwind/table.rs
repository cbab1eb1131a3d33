//! Finds the rule for an address in one file's `.eh_frame`, reading only the parts that it needs.

use gimli::{BaseAddresses, CieOrFde, EhFrame, EhFrameHdr, EhFrameOffset, NativeEndian, UnwindContext, UnwindSection};

use super::arch;
use super::rule::{Reader, Rule};
use crate::process::{Binary, Elf, Section};

/// The most that is read whole: the search table, or an `.eh_frame` that has none.
const MAX_INDEX_BYTES: u64 = 32 << 20;
const MAX_ENTRY_BYTES: u32 = 256 << 10;

/// The tables are there, but make no sense or cannot be read.
#[derive(Debug)]
pub struct Broken;

impl From<gimli::Error> for Broken {
    fn from(_: gimli::Error) -> Self {
        Self
    }
}

fn load_all(section: &mut Section) -> Result<&[u8], Broken> {
    let size = Some(section.extent.size).filter(|&size| size <= MAX_INDEX_BYTES).ok_or(Broken)?;
    section.load(0, size as usize).ok_or(Broken)
}

/// Loads the entry at `offset`, and returns its second word: in an FDE, the distance back to its CIE.
fn load_entry(frames: &mut Section, offset: usize) -> Result<usize, Broken> {
    let [length, back]: [u32; 2] =
        frames.value::<[u32; 2]>(offset).filter(|[length, _]| *length <= MAX_ENTRY_BYTES).ok_or(Broken)?;
    frames.load(offset, length as usize + 4).ok_or(Broken)?;
    Ok(back as usize)
}

fn as_eh_frame(frames: &Section) -> EhFrame<Reader<'_>> {
    let mut section = EhFrame::new(frames.as_loaded(), NativeEndian);
    section.set_vendor(arch::VENDOR);
    section
}

enum Index {
    /// The linker's `.eh_frame_hdr`.
    Linked(Section),
    /// Each function's address and its entry's offset, in order. Static programs often have no table.
    Scanned(Vec<(u64, usize)>),
}

pub struct Table {
    index: Index,
    frames: Section,
    bases: BaseAddresses,
}

/// A function that has an entry.
pub struct Covered {
    pub addresses: std::ops::Range<u64>,
    pub rule: Result<Rule, Broken>,
}

impl Table {
    /// `None` if the file has no unwind data.
    pub fn open(binary: &Binary) -> Result<Option<Self>, Broken> {
        let (Some(file), Some(elf)) = (&binary.file, &binary.elf) else { return Ok(None) };
        match (elf.eh_frame_hdr, elf.eh_frame) {
            (Some(header), _) => Self::with_linked_index(Section::new(file, header), elf).map(Some),
            (None, Some(frames)) => Self::with_scanned_index(Section::new(file, frames)).map(Some),
            (None, None) => Ok(None),
        }
    }

    fn with_linked_index(mut header: Section, elf: &Elf) -> Result<Self, Broken> {
        let bases = BaseAddresses::default().set_eh_frame_hdr(header.extent.address);
        let address =
            EhFrameHdr::new(load_all(&mut header)?, NativeEndian).parse(&bases, 8)?.eh_frame_ptr().direct()?;
        let frames = header.sibling(elf.extent_from(address).ok_or(Broken)?);
        Ok(Self { index: Index::Linked(header), frames, bases: bases.set_eh_frame(address) })
    }

    fn with_scanned_index(mut frames: Section) -> Result<Self, Broken> {
        let bases = BaseAddresses::default().set_eh_frame(frames.extent.address);
        load_all(&mut frames)?;
        let section = as_eh_frame(&frames);
        let (mut entries, mut functions) = (section.entries(&bases), Vec::new());
        while let Ok(Some(entry)) = entries.next() {
            if let CieOrFde::Fde(partial) = entry {
                functions
                    .extend(partial.parse(EhFrame::cie_from_offset).map(|fde| (fde.initial_address(), fde.offset())));
            }
        }
        functions.sort_unstable();
        Ok(Self { index: Index::Scanned(functions), frames, bases })
    }

    pub fn loaded_bytes(&self) -> usize {
        self.frames.loaded_bytes()
            + match &self.index {
                Index::Linked(header) => header.loaded_bytes(),
                Index::Scanned(functions) => size_of_val(functions.as_slice()),
            }
    }

    /// The offset of the last entry that starts at or before `address`.
    fn candidate(&self, address: u64) -> Result<Option<usize>, Broken> {
        match &self.index {
            Index::Scanned(functions) => Ok(functions[..functions.partition_point(|&(start, _)| start <= address)]
                .last()
                .map(|&(_, offset)| offset)),
            Index::Linked(header) => {
                let parsed = EhFrameHdr::new(header.as_loaded(), NativeEndian).parse(&self.bases, 8)?;
                let Some(table) = parsed.table() else { return Ok(None) };
                let entry = table.lookup(address, &self.bases)?.direct()?;
                Ok(Some(entry.checked_sub(self.frames.extent.address).ok_or(Broken)? as usize))
            }
        }
    }

    pub fn look_up(&mut self, address: u64, context: &mut UnwindContext<usize>) -> Result<Option<Covered>, Broken> {
        let Some(offset) = self.candidate(address)? else { return Ok(None) };
        let back = load_entry(&mut self.frames, offset)?;
        load_entry(&mut self.frames, (offset + 4).checked_sub(back).ok_or(Broken)?)?;
        let section = as_eh_frame(&self.frames);
        let fde = section.fde_from_offset(&self.bases, EhFrameOffset(offset), EhFrame::cie_from_offset)?;
        Ok(fde.contains(address).then(|| {
            let row = fde.unwind_info_for_address(&section, &self.bases, context, address);
            let rule = row.ok().and_then(|row| Rule::from_row(row, fde.cie(), &section)).ok_or(Broken);
            Covered { addresses: fde.initial_address()..fde.end_address(), rule }
        }))
    }
}
