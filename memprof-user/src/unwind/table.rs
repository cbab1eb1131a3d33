//! Finds the rule for an address in one file's `.eh_frame`, reading only the parts that it needs.

use std::sync::Arc;

use gimli::{BaseAddresses, CieOrFde, EhFrame, EhFrameHdr, EhFrameOffset, NativeEndian, UnwindContext, UnwindSection};

use super::arch;
use super::rule::{Reader, Rule};
use crate::process::{Binary, Elf, Extent, TargetFile};

const BLOCK_BYTES: usize = 16 << 10;
const MAX_SECTION_BYTES: u64 = 256 << 20;
/// The most that is read whole: the search table, or an `.eh_frame` that has none.
const MAX_INDEX_BYTES: u64 = 32 << 20;
const MAX_ENTRY_BYTES: usize = 256 << 10;

/// The tables are there, but make no sense or cannot be read.
#[derive(Debug)]
pub struct Broken;

impl From<gimli::Error> for Broken {
    fn from(_: gimli::Error) -> Self {
        Self
    }
}

/// A section whose blocks are read on first use. The allocator's zero pages cost nothing until then.
struct Section {
    file: Arc<TargetFile>,
    extent: Extent,
    bytes: Vec<u8>,
    loaded: Vec<bool>,
    loaded_bytes: usize,
}

impl Section {
    fn new(file: &Arc<TargetFile>, extent: Extent) -> Self {
        let size = extent.size.min(MAX_SECTION_BYTES).min(file.status.version.size.saturating_sub(extent.file_offset))
            as usize;
        Self {
            file: Arc::clone(file),
            extent,
            bytes: vec![0; size],
            loaded: vec![false; size.div_ceil(BLOCK_BYTES)],
            loaded_bytes: 0,
        }
    }

    fn load(&mut self, offset: usize, length: usize) -> Result<&[u8], Broken> {
        let end = offset.checked_add(length).filter(|&end| end <= self.bytes.len()).ok_or(Broken)?;
        for block in offset / BLOCK_BYTES..end.div_ceil(BLOCK_BYTES) {
            if !self.loaded[block] {
                let range = block * BLOCK_BYTES..self.bytes.len().min((block + 1) * BLOCK_BYTES);
                self.loaded_bytes += range.len();
                self.file
                    .read_at(self.extent.file_offset + range.start as u64, &mut self.bytes[range])
                    .map_err(|_| Broken)?;
                self.loaded[block] = true;
            }
        }
        Ok(&self.bytes[offset..end])
    }

    fn load_all(&mut self) -> Result<&[u8], Broken> {
        if self.extent.size > MAX_INDEX_BYTES { Err(Broken) } else { self.load(0, self.bytes.len()) }
    }

    /// Loads the entry at `offset`, and returns its second word: in an FDE, the distance back to its CIE.
    fn load_entry(&mut self, offset: usize) -> Result<usize, Broken> {
        let [length, back]: [u32; 2] = bytemuck::pod_read_unaligned(self.load(offset, 8)?);
        if length as usize > MAX_ENTRY_BYTES {
            return Err(Broken);
        }
        self.load(offset, length as usize + 4)?;
        Ok(back as usize)
    }

    fn as_eh_frame(&self) -> EhFrame<Reader<'_>> {
        let mut section = EhFrame::new(&self.bytes, NativeEndian);
        section.set_vendor(arch::VENDOR);
        section
    }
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
        let address = EhFrameHdr::new(header.load_all()?, NativeEndian).parse(&bases, 8)?.eh_frame_ptr().direct()?;
        let frames = Section::new(&header.file, elf.extent_from(address).ok_or(Broken)?);
        Ok(Self { index: Index::Linked(header), frames, bases: bases.set_eh_frame(address) })
    }

    fn with_scanned_index(mut frames: Section) -> Result<Self, Broken> {
        let bases = BaseAddresses::default().set_eh_frame(frames.extent.address);
        frames.load_all()?;
        let section = frames.as_eh_frame();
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
        self.frames.loaded_bytes
            + match &self.index {
                Index::Linked(header) => header.loaded_bytes,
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
                let parsed = EhFrameHdr::new(&header.bytes, NativeEndian).parse(&self.bases, 8)?;
                let Some(table) = parsed.table() else { return Ok(None) };
                let entry = table.lookup(address, &self.bases)?.direct()?;
                Ok(Some(entry.checked_sub(self.frames.extent.address).ok_or(Broken)? as usize))
            }
        }
    }

    pub fn look_up(&mut self, address: u64, context: &mut UnwindContext<usize>) -> Result<Option<Covered>, Broken> {
        let Some(offset) = self.candidate(address)? else { return Ok(None) };
        let back = self.frames.load_entry(offset)?;
        self.frames.load_entry((offset + 4).checked_sub(back).ok_or(Broken)?)?;
        let section = self.frames.as_eh_frame();
        let fde = section.fde_from_offset(&self.bases, EhFrameOffset(offset), EhFrame::cie_from_offset)?;
        Ok(fde.contains(address).then(|| {
            let row = fde.unwind_info_for_address(&section, &self.bases, context, address);
            let rule = row.ok().and_then(|row| Rule::from_row(row, fde.cie(), &section)).ok_or(Broken);
            Covered { addresses: fde.initial_address()..fde.end_address(), rule }
        }))
    }
}
