//! Reads the table of functions that every Go program carries, stripped or not. It knows Go 1.18 and later.

use std::ops::Range;
use std::sync::Arc;

use super::{Elf, Section, SourceLine, TargetFile};

const MAGIC_1_18: u32 = 0xffff_fff0;
const MAGIC_1_20: u32 = 0xffff_fff1;
const MAX_TEXT_BYTES: usize = 4096;
/// The longest table of one value over one function.
const MAX_VALUE_BYTES: usize = 32 << 10;
const MAX_MODULE_SECTION_BYTES: usize = 16 << 20;
const MAX_RUNTIME_FUNCTIONS: usize = 8192;
const MAX_INLINED: usize = 64;
/// Which of a function's extra tables give its inlined calls.
const INLINE_INDEX_TABLE: u32 = 2;
const INLINE_TREE_DATA: usize = 3;

pub struct GoTable {
    table: Section,
    /// Where functions' extra data starts.
    data: Option<Section>,
    is_before_1_20: bool,
    /// The size of the smallest instruction.
    quantum: u64,
    functions: usize,
    pub text: Range<u64>,
    /// Offsets in `table`.
    names_at: usize,
    units_at: usize,
    files_at: usize,
    values_at: usize,
    functions_at: usize,
}

pub struct GoFunction {
    pub entry: u64,
    /// The offset of its record.
    at: usize,
    name: u32,
    frame_sizes: u32,
    files: u32,
    lines: u32,
    extra_tables: u32,
    unit: u32,
}

impl GoTable {
    pub fn open(file: &Arc<TargetFile>, elf: &Elf) -> Option<Self> {
        let (extent, module_extent) = elf.go?;
        let mut table = Section::new(file, extent);
        let [head, functions, _, text_start, names_at, units_at, files_at, values_at, functions_at]: [u64; 9] =
            table.value(0)?;
        let is_before_1_20 = head as u32 == MAGIC_1_18;
        (is_before_1_20 || head as u32 == MAGIC_1_20).then_some(())?;

        // The runtime's `moduledata` starts with the addresses of the table and of its names.
        let mut around = table.sibling(module_extent);
        let start = [extent.address, extent.address.wrapping_add(names_at)].map(u64::to_ne_bytes).concat();
        let at =
            around.load_up_to(0, MAX_MODULE_SECTION_BYTES)?.windows(16).step_by(8).position(|window| window == start);
        let module: [u64; 64] = at.and_then(|at| around.load_up_to(at * 8, 512)).map_or([0; 64], |bytes| {
            std::array::from_fn(|index| {
                bytes.get(index * 8..).and_then(|rest| rest.first_chunk()).map_or(0, |word| u64::from_ne_bytes(*word))
            })
        });
        // From 1.26 on the header has no start of the text, and the end of the table follows the address of the data.
        let text_start = Some(if text_start == 0 { module[22] } else { text_start }).filter(|&start| start != 0)?;
        let before_end = (39..48).find(|&index| module[index + 1] == extent.address.wrapping_add(extent.size));
        let data = module[before_end.unwrap_or(if is_before_1_20 { 38 } else { 40 })];

        // Offsets are cut to 32 bits, as those inside the table are, so that no sum of them overflows.
        let [functions, names_at, units_at, files_at, values_at, functions_at] =
            [functions, names_at, units_at, files_at, values_at, functions_at].map(|offset| offset as u32 as usize);
        let text = text_start..text_start.checked_add(table.value::<u32>(functions_at + functions * 8)?.into())?;
        let data = elf.extent_from(data).filter(|_| data != 0).map(|extent| table.sibling(extent));
        Some(Self {
            table,
            data,
            is_before_1_20,
            quantum: head >> 48 & 0xff,
            functions,
            text,
            names_at,
            units_at,
            files_at,
            values_at,
            functions_at,
        })
    }

    pub fn loaded_bytes(&self) -> usize {
        self.table.loaded_bytes()
    }

    pub fn function_at(&mut self, address: u64) -> Option<GoFunction> {
        self.text.contains(&address).then_some(())?;
        let (mut low, mut high) = (0, self.functions);
        while high - low > 1 {
            let middle = low.midpoint(high);
            let entry: u32 = self.table.value(self.functions_at + middle * 8)?;
            (low, high) = if u64::from(entry) <= address - self.text.start { (middle, high) } else { (low, middle) };
        }
        self.function(low)
    }

    /// The addresses of one of the runtime's functions, which come first.
    pub fn runtime_function(&mut self, name: &str) -> Option<Range<u64>> {
        let mut candidates = 0..self.functions.min(MAX_RUNTIME_FUNCTIONS);
        let is_it = |&index: &usize| {
            self.function(index).and_then(|function| self.name(&function)).is_some_and(|other| other == name)
        };
        let index = candidates.find(is_it)?;
        Some(self.function(index)?.entry..self.function(index + 1)?.entry)
    }

    fn function(&mut self, index: usize) -> Option<GoFunction> {
        let at = self.functions_at + self.table.value::<u32>(self.functions_at + index * 8 + 4)? as usize;
        let [entry, name, _, _, frame_sizes, files, lines, extra_tables, unit]: [u32; 9] = self.table.value(at)?;
        Some(GoFunction {
            entry: self.text.start.checked_add(entry.into())?,
            at,
            name,
            frame_sizes,
            files,
            lines,
            extra_tables,
            unit,
        })
    }

    pub fn name(&mut self, function: &GoFunction) -> Option<String> {
        self.text_at(self.names_at + function.name as usize)
    }

    /// How far the function has moved the stack pointer at `address`.
    pub fn frame_bytes(&mut self, function: &GoFunction, address: u64) -> Option<u32> {
        self.value_at(function, function.frame_sizes, address)
    }

    /// The function at `address`, then those inlined into it there.
    pub fn source_lines(&mut self, mut address: u64) -> Option<Vec<SourceLine>> {
        let function = self.function_at(address)?;
        let mut lines = Vec::new();
        while lines.len() < MAX_INLINED
            && let Some((name, call_offset)) = self.inlined_at(&function, address)
        {
            lines.push(self.source_line(&function, name, address)?);
            address = function.entry.wrapping_add(call_offset.into());
        }
        lines.push(self.source_line(&function, function.name, address)?);
        lines.reverse();
        Some(lines)
    }

    fn source_line(&mut self, function: &GoFunction, name: u32, address: u64) -> Option<SourceLine> {
        let file = self.value_at(function, function.files, address).and_then(|index| {
            let offset: u32 = self.table.value(self.units_at + (function.unit as usize + index as usize) * 4)?;
            self.text_at(self.files_at + offset as usize)
        });
        let line = self.value_at(function, function.lines, address).unwrap_or(0);
        Some(SourceLine {
            function: self.text_at(self.names_at + name as usize)?,
            file: file.unwrap_or_default(),
            line,
        })
    }

    /// The name of the innermost function inlined at `address`, and where in `function` its call is.
    fn inlined_at(&mut self, function: &GoFunction, address: u64) -> Option<(u32, u32)> {
        let tables_at = function.at + if self.is_before_1_20 { 40 } else { 44 };
        let data_count: u8 = self.table.value(tables_at - 1)?;
        (function.extra_tables > INLINE_INDEX_TABLE && usize::from(data_count) > INLINE_TREE_DATA).then_some(())?;
        let indices = self.table.value(tables_at + INLINE_INDEX_TABLE as usize * 4)?;
        let index = self.value_at(function, indices, address)? as usize;
        let tree =
            self.table.value::<u32>(tables_at + (function.extra_tables as usize + INLINE_TREE_DATA) * 4)? as usize;
        let at = if self.is_before_1_20 { tree + index * 20 + 12 } else { tree + index * 16 + 4 };
        self.data.as_mut()?.value::<[u32; 2]>(at).map(<(u32, u32)>::from)
    }

    /// Decodes pairs of a change of the value and a length of code, until they cover `address`. `None` if it is negative there.
    fn value_at(&mut self, function: &GoFunction, table: u32, address: u64) -> Option<u32> {
        (table != 0).then_some(())?;
        let mut bytes = gimli::EndianSlice::new(
            self.table.load_up_to(self.values_at + table as usize, MAX_VALUE_BYTES)?,
            gimli::NativeEndian,
        );
        let mut next = || gimli::leb128::read::unsigned(&mut bytes).ok().map(|number| number as u32);
        let (mut value, mut end) = (-1i32, function.entry);
        loop {
            let change = next().filter(|&change| change != 0 || end == function.entry)?;
            value = value.wrapping_add((change >> 1) as i32 ^ -((change & 1) as i32));
            end = end.checked_add(u64::from(next()?) * self.quantum)?;
            if address < end {
                return value.try_into().ok();
            }
        }
    }

    fn text_at(&mut self, offset: usize) -> Option<String> {
        let text = self.table.load_up_to(offset, MAX_TEXT_BYTES)?.split(|&byte| byte == 0).next()?;
        (!text.is_empty()).then(|| String::from_utf8_lossy(text).into_owned())
    }
}
