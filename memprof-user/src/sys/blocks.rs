//! Raw memory for experiments, from `malloc` or from `mmap`.

use std::io;
use std::ptr::{NonNull, null_mut};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

/// Turns huge pages off, which would round every touch up to 2 MiB, and sets glibc's trim threshold.
pub fn prepare(trim_threshold: Option<u64>) -> io::Result<()> {
    rustix::thread::disable_transparent_huge_pages(true)?;
    if let Some(bytes) = trim_threshold {
        // SAFETY: the call only sets a parameter of the allocator.
        unsafe { libc::mallopt(libc::M_TRIM_THRESHOLD, bytes.try_into().unwrap_or(libc::c_int::MAX)) };
    }
    Ok(())
}

pub struct Block {
    start: NonNull<libc::c_void>,
    bytes: usize,
    is_mapped: bool,
}

impl Block {
    pub fn from_heap(bytes: usize) -> io::Result<Self> {
        // SAFETY: `malloc` has no preconditions.
        let start = NonNull::new(unsafe { libc::malloc(bytes) }).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { start, bytes, is_mapped: false })
    }

    pub fn mapped(bytes: usize) -> io::Result<Self> {
        // SAFETY: a new mapping at an address of the kernel's choosing disturbs nothing.
        let start =
            unsafe { mmap_anonymous(null_mut(), bytes, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE) }?;
        Ok(Self { start: NonNull::new(start).ok_or(io::ErrorKind::OutOfMemory)?, bytes, is_mapped: true })
    }

    pub fn fill(&mut self) {
        // SAFETY: the block is this long, and ours.
        unsafe { std::hint::black_box(self.start).cast::<u8>().write_bytes(1, self.bytes) };
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the block is ours, and goes back to where it came from.
        unsafe {
            if self.is_mapped { _ = munmap(self.start.as_ptr(), self.bytes) } else { libc::free(self.start.as_ptr()) }
        }
    }
}

/// A stack of blocks that is kept outside the heap. Those that are not popped are never freed.
pub struct List {
    room: Block,
    len: usize,
}

impl List {
    pub fn new(capacity: usize) -> io::Result<Self> {
        Ok(Self { room: Block::mapped(capacity * size_of::<Block>())?, len: 0 })
    }

    /// Drops the block if the list is full.
    pub fn push(&mut self, block: Block) {
        if (self.len + 1) * size_of::<Block>() <= self.room.bytes {
            // SAFETY: the slot lies inside the mapping, which is aligned to a page.
            unsafe { self.room.start.cast::<Block>().add(self.len).write(block) };
            self.len += 1;
        }
    }

    pub fn pop(&mut self) -> Option<Block> {
        self.len = self.len.checked_sub(1)?;
        // SAFETY: the slot was written by `push`, and is not read again.
        Some(unsafe { self.room.start.cast::<Block>().add(self.len).read() })
    }
}
