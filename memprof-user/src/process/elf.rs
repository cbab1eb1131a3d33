//! The few facts about an ELF file that sampling needs, read without loading the file.

use std::fs::File;

use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym};
use object::{Endianness, FileKind, ReadCache, ReadRef};

const MAX_SEGMENTS: usize = 1024;
const MAX_SECTIONS: usize = 65_536;
const MAX_NOTE_BYTES: u64 = 1 << 16;
const MAX_NAME_BYTES: u64 = 4 << 20;
const LONGEST_WANTED_NAME: usize = 32;
const MAX_SYMBOL_BYTES: u64 = 32 << 20;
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
    pub eh_frame: Option<Extent>,
    /// The thread-local variables: the bytes that have a first value, all the bytes, and their alignment.
    pub thread_locals: Option<[u64; 3]>,
    /// Go's table of functions, and the section that holds its runtime's description of the module.
    pub go: Option<(Extent, Extent)>,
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
                elf::PT_TLS => {
                    this.thread_locals = Some([size, segment.p_memsz(endian).into(), segment.p_align(endian).into()])
                }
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
        if native {
            let sections = sections(header, data).unwrap_or_default();
            let named = |wanted: &&str| Some(sections.iter().find(|(name, _)| *name == wanted.as_bytes())?.1);
            let first_of = |names: &[&str]| names.iter().find_map(named);
            this.eh_frame = first_of(&[".eh_frame"]);
            this.go = first_of(&[".gopclntab", ".data.rel.ro.gopclntab"])
                .and_then(|table| Some((table, first_of(&[".go.module", ".noptrdata"])?)));
        }
        Some(this)
    }

    /// Segments are translated one by one: lld gives each its own distance from the file.
    pub fn address_of(&self, file_offset: u64) -> Option<u64> {
        let holds = |(extent, _): &&(Extent, bool)| file_offset.wrapping_sub(extent.file_offset) < extent.size;
        let (extent, _) = self.segments.iter().filter(holds).max_by_key(|(_, executable)| executable)?;
        Some(extent.address.wrapping_add(file_offset - extent.file_offset))
    }

    /// What to add to the file's own addresses, if its code from `file_offset` on is mapped at `start`.
    pub fn bias(&self, start: u64, file_offset: u64) -> Option<u64> {
        let (code, _) = self
            .segments
            .iter()
            .find(|(extent, executable)| *executable && file_offset < extent.file_offset.saturating_add(extent.size))?;
        Some(start.wrapping_sub(file_offset).wrapping_add(code.file_offset).wrapping_sub(code.address))
    }

    /// From `address` to the end of its segment.
    pub fn extent_from(&self, address: u64) -> Option<Extent> {
        self.segments.iter().find_map(|(extent, _)| {
            let skipped = address.checked_sub(extent.address).filter(|&skipped| skipped < extent.size)?;
            Some(Extent { file_offset: extent.file_offset.checked_add(skipped)?, size: extent.size - skipped, address })
        })
    }
}

/// Which of `names` a 64-bit file exports, with their addresses. This can block, so it belongs in an errand.
pub fn exports(file: &File, names: &[&'static str]) -> Option<Vec<(&'static str, u64)>> {
    let data = &ReadCache::new(file);
    let header = FileHeader64::<Endianness>::parse(data).ok()?;
    let endian = header.endian().ok()?;
    (header.shnum(endian, data).ok()? <= MAX_SECTIONS).then_some(())?;
    let sections = header.sections(endian, data).ok()?;
    let is_table = |kind| matches!(kind, elf::SHT_DYNSYM | elf::SHT_GNU_HASH | elf::SHT_SYMTAB_SHNDX);
    sections
        .iter()
        .all(|section| !is_table(section.sh_type(endian)) || section.sh_size(endian) <= MAX_SYMBOL_BYTES)
        .then_some(())?;
    let (symbols, versions) = (sections.symbols(endian, data, elf::SHT_DYNSYM).ok()?, Default::default());
    let (hashes, _) = sections.gnu_hash(endian, data).ok()??;
    let find = |&name: &&'static str| {
        let (_, symbol) =
            hashes.find(endian, name.as_bytes(), elf::gnu_hash(name.as_bytes()), None, &symbols, &versions)?;
        (!symbol.is_undefined(endian)).then(|| (name, symbol.st_value(endian)))
    };
    Some(names.iter().filter_map(find).collect())
}

/// Each section that has bytes, with its name. The names are read at once, where `object` would read each on its own.
fn sections<'a, H: FileHeader>(header: &H, data: &'a ReadCache<&File>) -> Option<Vec<(&'a [u8], Extent)>> {
    let endian = header.endian().ok()?;
    (header.shnum(endian, data).ok()? <= MAX_SECTIONS).then_some(())?;
    let all = header.section_headers(endian, data).ok()?;
    let (start, size) = all.get(header.shstrndx(endian, data).ok()? as usize)?.file_range(endian)?;
    let names = data.read_bytes_at(start, size.min(MAX_NAME_BYTES)).ok()?;
    let named = |section: &H::SectionHeader| {
        let rest = names.get(section.sh_name(endian) as usize..)?;
        let name = rest[..rest.len().min(LONGEST_WANTED_NAME + 1)].split(|&byte| byte == 0).next()?;
        let (file_offset, size) = section.file_range(endian)?;
        Some((name, Extent { file_offset, size, address: section.sh_addr(endian).into() }))
    };
    Some(all.iter().filter_map(named).collect())
}
