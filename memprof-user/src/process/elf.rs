//! The few facts about an ELF file that sampling needs, read without loading the file.

use std::fs::File;

use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use object::{Endianness, FileKind, ReadCache};

const MAX_SEGMENTS: usize = 1024;
const MAX_SECTIONS: usize = 65_536;
const MAX_NOTE_BYTES: u64 = 1 << 16;
const NATIVE_MACHINE: u16 = if cfg!(target_arch = "aarch64") { elf::EM_AARCH64 } else { elf::EM_X86_64 };

/// A stretch of the file, and the address at which the file's own symbols place it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Extent {
    pub file_offset: u64,
    pub size: u64,
    pub address: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Elf {
    /// Each loaded segment, and whether it is executable.
    segments: Vec<(Extent, bool)>,
    pub entry: u64,
    pub build_id: Vec<u8>,
    /// Both are `None` for code of another architecture.
    pub eh_frame_hdr: Option<Extent>,
    /// Only looked for where there is no `eh_frame_hdr` to point to it.
    pub eh_frame: Option<Extent>,
}

impl Elf {
    /// This can block, so it belongs in an errand.
    pub fn read(file: &File) -> Option<Self> {
        let data = ReadCache::new(file);
        match FileKind::parse(&data).ok()? {
            FileKind::Elf64 => Self::parse::<FileHeader64<Endianness>>(&data),
            FileKind::Elf32 => Self::parse::<FileHeader32<Endianness>>(&data),
            _ => None,
        }
    }

    fn parse<H: FileHeader>(data: &ReadCache<&File>) -> Option<Self> {
        let header = H::parse(data).ok()?;
        let endian = header.endian().ok()?;
        let native = header.is_type_64() && header.e_machine(endian) == NATIVE_MACHINE;
        let mut this = Self { entry: header.e_entry(endian).into(), ..Self::default() };
        (header.phnum(endian, data).ok()? <= MAX_SEGMENTS).then_some(())?;
        for segment in header.program_headers(endian, data).ok()? {
            let (file_offset, size) = segment.file_range(endian);
            let extent = Extent { file_offset, size, address: segment.p_vaddr(endian).into() };
            match segment.p_type(endian) {
                elf::PT_LOAD => this.segments.push((extent, segment.p_flags(endian) & elf::PF_X != 0)),
                elf::PT_GNU_EH_FRAME if native => this.eh_frame_hdr = Some(extent),
                elf::PT_NOTE if size <= MAX_NOTE_BYTES => {
                    for note in segment.notes(endian, data).ok().flatten().into_iter().flatten().map_while(Result::ok) {
                        if note.name() == elf::ELF_NOTE_GNU && note.n_type(endian) == elf::NT_GNU_BUILD_ID {
                            this.build_id = note.desc().iter().copied().take(64).collect();
                        }
                    }
                }
                _ => {}
            }
        }
        if native && this.eh_frame_hdr.is_none() {
            this.eh_frame = section(header, data, b".eh_frame");
        }
        Some(this)
    }

    /// Segments are translated one by one: lld gives each its own distance from the file.
    pub fn address_of(&self, file_offset: u64) -> Option<u64> {
        let holds = |(extent, _): &&(Extent, bool)| file_offset.wrapping_sub(extent.file_offset) < extent.size;
        let (extent, _) = self.segments.iter().filter(holds).max_by_key(|(_, executable)| executable)?;
        Some(extent.address.wrapping_add(file_offset - extent.file_offset))
    }

    /// From `address` to the end of its segment.
    pub fn extent_from(&self, address: u64) -> Option<Extent> {
        self.segments.iter().find_map(|(extent, _)| {
            let skipped = address.checked_sub(extent.address).filter(|&skipped| skipped < extent.size)?;
            Some(Extent { file_offset: extent.file_offset.checked_add(skipped)?, size: extent.size - skipped, address })
        })
    }
}

fn section<H: FileHeader>(header: &H, data: &ReadCache<&File>, name: &[u8]) -> Option<Extent> {
    let endian = header.endian().ok()?;
    (header.shnum(endian, data).ok()? <= MAX_SECTIONS).then_some(())?;
    let (_, section) = header.sections(endian, data).ok()?.section_by_name(endian, name)?;
    let (file_offset, size) = section.file_range(endian)?;
    Some(Extent { file_offset, size, address: section.sh_addr(endian).into() })
}
