//! Opens and reads files that belong to a target, without trusting them.
//!
//! Only regular files are opened. They are read, never mapped, so truncating one cannot raise SIGBUS.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, StatxFlags, StatxTimestamp};
use rustix::io::ReadWriteFlags;
use serde::{Deserialize, Serialize};

use super::errand::{self, Subject};

const FUSE_MAGIC: u32 = 0x6573_5546;
const OVERLAYFS_MAGIC: u32 = 0x794c_7630;

/// Tells one version of one file from every other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Version {
    pub device: u64,
    pub inode: u64,
    pub size: u64,
    pub modified_ns: i64,
}

#[derive(Clone, Copy, Debug)]
pub struct Status {
    pub version: Version,
    pub changed_ns: i64,
    pub mount_id: u64,
    pub owner: u32,
    is_regular: bool,
}

/// Asks the kernel's cache only, so it does not wait for a remote file system.
pub fn status(fd: impl AsFd) -> io::Result<Status> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let stat = fs::statx(fd, "", flags, StatxFlags::BASIC_STATS | StatxFlags::MNT_ID)?;
    let nanoseconds =
        |time: StatxTimestamp| time.tv_sec.saturating_mul(1_000_000_000).saturating_add(time.tv_nsec.into());
    Ok(Status {
        version: Version {
            device: fs::makedev(stat.stx_dev_major, stat.stx_dev_minor),
            inode: stat.stx_ino,
            size: stat.stx_size,
            modified_ns: nanoseconds(stat.stx_mtime),
        },
        changed_ns: nanoseconds(stat.stx_ctime),
        mount_id: stat.stx_mnt_id,
        owner: stat.stx_uid,
        is_regular: FileType::from_raw_mode(stat.stx_mode.into()) == FileType::RegularFile,
    })
}

/// A handle on a path that neither opens nor reads what is there.
pub fn locate(path: &Path) -> io::Result<OwnedFd> {
    Ok(fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}

/// As [`locate`], with `root` as the root directory: no link or `..` leads out of it.
pub fn locate_in(root: impl AsFd, path: &Path) -> io::Result<OwnedFd> {
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    let attempt = || fs::openat2(&root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve);
    // The kernel asks for another try when anything anywhere was renamed while it followed a `..`.
    Ok(attempt().or_else(|error| if error == rustix::io::Errno::AGAIN { attempt() } else { Err(error) })?)
}

/// As [`locate`], for an entry of a directory. A symbolic link is not followed.
pub fn locate_entry(directory: impl AsFd, name: &Path) -> io::Result<OwnedFd> {
    Ok(fs::openat(directory, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?)
}

/// Makes an empty file, and says whether it is new.
pub fn create_entry(directory: impl AsFd, name: &str) -> io::Result<bool> {
    match fs::openat(directory, name, OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR) {
        Err(rustix::io::Errno::EXIST) => Ok(false),
        created => Ok(created.map(|_| true)?),
    }
}

pub fn remove_entry(directory: impl AsFd, name: impl AsRef<Path>) {
    let _ = fs::unlinkat(directory, name.as_ref(), AtFlags::empty());
}

/// The path under which this process can open one of its descriptors again.
pub fn own_path(fd: &impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// The same for its children, where `/proc` is that of their PID namespace.
pub fn shared_path(fd: &impl AsFd) -> PathBuf {
    format!("/proc/{}/fd/{}", std::process::id(), fd.as_fd().as_raw_fd()).into()
}

#[derive(Debug)]
pub struct TargetFile {
    /// `None` only while it is dropped.
    file: Option<File>,
    pub status: Status,
    file_system: u32,
}

impl TargetFile {
    /// Opens what [`locate`] found. This can block, so it belongs in an errand.
    pub fn open(located: impl AsFd) -> io::Result<Self> {
        if !status(&located)?.is_regular {
            return Err(io::Error::other("not a regular file"));
        }
        // Without NONBLOCK, a lease on the file would make this wait.
        let file = fs::open(own_path(&located), OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty())?;
        Ok(Self { status: status(&file)?, file_system: fs::fstatfs(&file)?.f_type as u32, file: Some(file.into()) })
    }

    pub fn file(&self) -> &File {
        self.file.as_ref().expect("the file is there until the drop")
    }

    /// Such a file may report another inode than its mappings do.
    pub fn is_on_overlay(&self) -> bool {
        self.file_system == OVERLAYFS_MAGIC
    }

    /// Whether it has been written to since it was opened.
    pub fn has_changed(&self) -> bool {
        !status(self).is_ok_and(|now| now.version == self.status.version)
    }

    /// Reads from `offset` to the end, or for `limit` bytes. This can block, so it belongs in an errand.
    pub fn read_from(&self, offset: u64, limit: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; status(self)?.version.size.saturating_sub(offset).min(limit) as usize];
        self.file().read_exact_at(&mut bytes, offset).map(|()| bytes)
    }

    /// Fills `buffer` from `offset`, or fails within the errands' deadline.
    pub fn read_at(self: &Arc<Self>, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let length = buffer.len();
        // What is in the page cache needs no errand.
        if rustix::io::preadv2(self.file(), &mut [IoSliceMut::new(buffer)], offset, ReadWriteFlags::NOWAIT)
            == Ok(length)
        {
            return Ok(());
        }
        let (this, version) = (Arc::clone(self), self.status.version);
        let read = errand::run(Subject::File(version.device, version.inode), move || {
            let mut bytes = vec![0; length];
            this.file().read_exact_at(&mut bytes, offset).map(|()| bytes)
        });
        buffer.copy_from_slice(&read.ok_or(io::ErrorKind::TimedOut)??);
        Ok(())
    }
}

impl AsFd for TargetFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file().as_fd()
    }
}

impl Drop for TargetFile {
    fn drop(&mut self) {
        // Closing a FUSE file waits for its server.
        if self.file_system == FUSE_MAGIC {
            let file = self.file.take();
            let _ = std::thread::Builder::new().spawn(move || drop(file));
        }
    }
}
