//! The little of BPF that aya does not offer.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

/// Lets any plain data be a map's key or value.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Plain<T>(pub T);

// SAFETY: `bytemuck::Pod` promises what `aya::Pod` asks: no padding, and every bit pattern is valid.
unsafe impl<T: bytemuck::Pod> aya::Pod for Plain<T> {}

/// Runs `program` at each overflow of a perf event, with `cookie`, until the link is dropped.
pub fn link_to_perf_event(program: BorrowedFd<'_>, event: RawFd, cookie: u64) -> io::Result<OwnedFd> {
    const BPF_LINK_CREATE: libc::c_int = 28;
    const BPF_PERF_EVENT: u32 = 41;

    #[repr(C)]
    struct LinkCreate {
        program: RawFd,
        target: RawFd,
        attach_type: u32,
        flags: u32,
        cookie: u64,
    }

    let attr =
        LinkCreate { program: program.as_raw_fd(), target: event, attach_type: BPF_PERF_EVENT, flags: 0, cookie };
    // SAFETY: the kernel reads only the stated size, which is the start of `union bpf_attr` for this command.
    let link = unsafe { libc::syscall(libc::SYS_bpf, BPF_LINK_CREATE, &raw const attr, size_of::<LinkCreate>()) };
    if link < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the call returned a new descriptor, which nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(link as RawFd) })
}

/// The start and the length of each mapping of a ring. Its data is mapped twice over, and all of that counts as resident.
pub fn mapped_rings() -> io::Result<Vec<(usize, usize)>> {
    let range = |line: &str| {
        let mut addresses = line.split(['-', ' ']).map(|address| usize::from_str_radix(address, 16).ok());
        addresses.next()?.zip(addresses.next()?).map(|(start, end)| (start, end - start))
    };
    let maps = std::fs::read_to_string("/proc/self/maps")?;
    Ok(maps.lines().filter(|line| line.ends_with(" anon_inode:bpf-map")).filter_map(range).collect())
}

/// Leaves the mapped rings out of every child, which would count them in its peak resident size.
pub fn keep_rings_from_children() -> io::Result<()> {
    for (start, length) in mapped_rings()? {
        // SAFETY: the advice changes nothing in this process, and a child touches no ring before its exec.
        unsafe { rustix::mm::madvise(start as *mut _, length, rustix::mm::Advice::LinuxDontFork) }?;
    }
    Ok(())
}
