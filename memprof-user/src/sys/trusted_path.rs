//! Follows a path one step at a time, through no link that another user has planted, however they time it.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, FileType, Mode, OFlags};

use super::privileges::{Invoker, capabilities};
use super::target_file::own_path;

const MAX_LINKS: u32 = 40;
const LOCATE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

pub fn trusted_users() -> [u32; 3] {
    let own = rustix::process::geteuid().as_raw();
    [0, own, Invoker::find().map_or(own, |invoker| invoker.uid)]
}

/// A descriptor that only names what is there. That is never another user's pipe.
pub fn locate(path: &Path) -> io::Result<OwnedFd> {
    let found = walk(fs::open(".", LOCATE, Mode::empty())?, path, &mut 0)?;
    let status = fs::fstat(&found)?;
    let is_foreign_pipe =
        FileType::from_raw_mode(status.st_mode) == FileType::Fifo && !trusted_users().contains(&status.st_uid);
    // A pipe that no directory holds was handed to this process.
    if is_foreign_pipe && own_path(&found).read_link()?.is_absolute() {
        return Err(io::Error::other("it is another user's pipe"));
    }
    Ok(found)
}

/// For reading. An ordinary user has no rights to lend, and so may follow a colleague's links.
pub fn open(path: &Path) -> io::Result<File> {
    let is_privileged = !capabilities().is_empty();
    if is_privileged { File::open(own_path(&locate(path)?)) } else { File::open(path) }
}

fn walk(mut here: OwnedFd, path: &Path, links: &mut u32) -> io::Result<OwnedFd> {
    for step in path {
        let next = fs::openat(&here, step, LOCATE | OFlags::NOFOLLOW, Mode::empty())?;
        let status = fs::fstat(&next)?;
        if FileType::from_raw_mode(status.st_mode) != FileType::Symlink {
            here = next;
            continue;
        }
        *links += 1;
        here = match () {
            () if *links > MAX_LINKS => return Err(rustix::io::Errno::LOOP.into()),
            () if !trusted_users().contains(&status.st_uid) => {
                return Err(io::Error::other(format!("{} is another user's symbolic link", step.display())));
            }
            // What a descriptor's link says need not be a path.
            () if fs::fstatfs(here.as_fd())?.f_type == fs::PROC_SUPER_MAGIC => {
                fs::openat(&here, step, LOCATE, Mode::empty())?
            }
            () => walk(here, Path::new(OsStr::from_bytes(fs::readlinkat(&next, "", [])?.as_bytes())), links)?,
        };
    }
    Ok(here)
}
