//! A stretch of a target's file whose blocks are read on first use.

use std::sync::Arc;

use super::{Extent, TargetFile};

const BLOCK_BYTES: usize = 16 << 10;
/// No more than this of a section can be read.
const MAX_BYTES: u64 = 256 << 20;

pub struct Section {
    file: Arc<TargetFile>,
    pub extent: Extent,
    /// The allocator's zero pages cost nothing until they are written.
    bytes: Vec<u8>,
    is_loaded: Vec<bool>,
    loaded_bytes: usize,
}

impl Section {
    pub fn new(file: &Arc<TargetFile>, extent: Extent) -> Self {
        let size = extent.size.min(MAX_BYTES).min(file.status.version.size.saturating_sub(extent.file_offset)) as usize;
        Self {
            file: Arc::clone(file),
            extent,
            bytes: vec![0; size],
            is_loaded: vec![false; size.div_ceil(BLOCK_BYTES)],
            loaded_bytes: 0,
        }
    }

    /// Another section of the same file.
    pub fn sibling(&self, extent: Extent) -> Self {
        Self::new(&self.file, extent)
    }

    /// `None` if the bytes lie outside it, or cannot be read.
    pub fn load(&mut self, offset: usize, length: usize) -> Option<&[u8]> {
        let end = offset.checked_add(length).filter(|&end| end <= self.bytes.len())?;
        for block in offset / BLOCK_BYTES..end.div_ceil(BLOCK_BYTES) {
            if !self.is_loaded[block] {
                let range = block * BLOCK_BYTES..self.bytes.len().min((block + 1) * BLOCK_BYTES);
                self.file.read_at(self.extent.file_offset + range.start as u64, &mut self.bytes[range.clone()]).ok()?;
                (self.is_loaded[block], self.loaded_bytes) = (true, self.loaded_bytes + range.len());
            }
        }
        Some(&self.bytes[offset..end])
    }

    /// As many of the `length` bytes at `offset` as lie inside it.
    pub fn load_up_to(&mut self, offset: usize, length: usize) -> Option<&[u8]> {
        self.load(offset, length.min(self.bytes.len().checked_sub(offset)?))
    }

    pub fn value<T: bytemuck::Pod>(&mut self, offset: usize) -> Option<T> {
        self.load(offset, size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    /// All of it, with zeros where nothing has been loaded.
    pub fn as_loaded(&self) -> &[u8] {
        &self.bytes
    }

    pub fn loaded_bytes(&self) -> usize {
        self.loaded_bytes
    }
}
