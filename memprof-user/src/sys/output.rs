//! Writes output files: whole or not at all, private, and owned by whoever ran sudo.
//!
//! A directory is opened once and written through its descriptor, and a file is replaced by renaming,
//! so nothing that another user swaps in later can redirect a write.

use std::ffi::{OsStr, OsString};
use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::{FileType, Mode, OFlags};
use tempfile::NamedTempFile;

use super::privileges::Invoker;
use super::target_file::own_path;
use super::trusted_path::{locate, trusted_users};

/// A recording shows what every profiled process was doing.
pub const PRIVATE: u32 = 0o600;
/// An agent's windows, which its group may read.
pub const FOR_GROUP: u32 = 0o640;
/// Less the umask.
pub const ORDINARY: u32 = 0o666;
/// Code that others load and must not change.
pub const READABLE: u32 = 0o644;

const TEMPORARY: &str = ".memprof-tmp-";

pub struct Directory {
    fd: OwnedFd,
    path: PathBuf,
    is_new: bool,
}

impl Drop for Directory {
    fn drop(&mut self) {
        // This fails unless it is empty: a run that came to nothing leaves nothing.
        if self.is_new {
            let _ = std::fs::remove_dir(&self.path);
        }
    }
}

impl Directory {
    /// Makes the directory if need be, and checks that it can be written.
    pub fn create(path: &Path) -> Result<Self> {
        let is_new = !path.exists();
        let checked = make_directories(path).and_then(|()| Self::open(path, is_new));
        checked.map_err(|error| unwritable(path, &error))
    }

    /// For files that are read back, and so must not be another user's to change. The disk may be full.
    pub fn create_for_state(path: &Path) -> Result<Self> {
        let is_new = !path.exists();
        let opened = make_directories(path).and_then(|()| Self::open_unchecked(path, false));
        let directory =
            opened.map_err(|error| anyhow!("cannot use {}: {error}. Choose another --dir", path.display()))?;
        if is_new {
            rustix::fs::fchmod(
                &directory.fd,
                Mode::from_raw_mode(0o750 | rustix::fs::fstat(&directory.fd)?.st_mode & 0o2000),
            )?;
        }
        let status = rustix::fs::fstat(&directory.fd)?;
        ensure!(
            trusted_users().contains(&status.st_uid) && status.st_mode & 0o022 == 0,
            "another user can change {}. Check its owner and run `chmod go-w` on it, or choose another --dir",
            path.display()
        );
        Ok(directory)
    }

    /// For files that are this user's alone, even under sudo.
    pub fn create_private(path: &Path) -> Result<Self> {
        let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path);
        let directory = made
            .and_then(|()| Self::open_unchecked(path, false))
            .with_context(|| format!("cannot use {}", path.display()))?;
        let status = rustix::fs::fstat(&directory.fd)?;
        let is_private = status.st_uid == rustix::process::geteuid().as_raw() && status.st_mode & 0o077 == 0;
        ensure!(is_private, "{} is open to another user. Remove it", path.display());
        Ok(directory)
    }

    fn open_unchecked(path: &Path, is_new: bool) -> io::Result<Self> {
        let fd = rustix::fs::openat(
            locate(path)?,
            ".",
            OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        Ok(Self { fd, path: path.to_owned(), is_new })
    }

    fn open(path: &Path, is_new: bool) -> io::Result<Self> {
        let directory = Self::open_unchecked(path, is_new)?;
        directory.temporary_file(PRIVATE)?;
        Ok(directory)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A path to an entry that does not depend on the directory's own name.
    pub fn entry(&self, name: impl AsRef<OsStr>) -> PathBuf {
        own_path(&self.fd).join(name.as_ref())
    }

    pub fn write(&self, name: impl AsRef<OsStr>, mode: u32, bytes: &[u8]) -> Result<()> {
        self.replace(name, None, mode, bytes)
    }

    /// The file that has the name now is renamed to `moved_to`, but only once the new one is whole.
    pub fn replace(&self, name: impl AsRef<OsStr>, moved_to: Option<&str>, mode: u32, bytes: &[u8]) -> Result<()> {
        let name = name.as_ref();
        let write = || -> io::Result<()> {
            let mut file = self.temporary_file(mode)?;
            file.as_file_mut().write_all(bytes)?;
            // Graphs can be drawn again, but a recording must survive a crash.
            if mode == PRIVATE || mode == FOR_GROUP {
                file.as_file().sync_data()?;
            }
            moved_to.map(|other| std::fs::rename(self.entry(name), self.entry(other))).transpose()?;
            file.persist(self.entry(name))?;
            if mode == FOR_GROUP {
                rustix::fs::fsync(&self.fd)?;
            }
            Ok(())
        };
        write().map_err(|error| unwritable(&self.path.join(name), &error))
    }

    /// Opens a small file that is changed in place, and makes it if need be.
    pub fn open_state(&self, name: &str) -> Result<File> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = rustix::fs::openat(&self.fd, name, flags, Mode::from_raw_mode(PRIVATE))
            .map(File::from)
            .map_err(io::Error::from);
        let is_plain = |file: &File| file.metadata().is_ok_and(|status| status.is_file() && status.nlink() == 1);
        let file = file.and_then(|file| {
            if is_plain(&file) { Ok(file) } else { Err(io::Error::other("it is not a file of its own")) }
        });
        file.map_err(|error| {
            anyhow!("cannot use {}: {error}. Remove it, or run as its owner", self.path.join(name).display())
        })
    }

    /// Removes what a process that was killed while writing has left.
    pub fn remove_temporary_files(&self) {
        let is_temporary = |name: &OsString| {
            name.len() == TEMPORARY.len() + 6 && name.as_encoded_bytes().starts_with(TEMPORARY.as_bytes())
        };
        let names = std::fs::read_dir(self.entry(".")).into_iter().flatten().flatten().map(|entry| entry.file_name());
        names.filter(is_temporary).for_each(|name| drop(std::fs::remove_file(self.entry(name))));
    }

    fn temporary_file(&self, mode: u32) -> io::Result<NamedTempFile> {
        let create = |path: &Path| {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            Ok(File::from(rustix::fs::open(path, flags, Mode::from_raw_mode(mode))?))
        };
        let file = tempfile::Builder::new().prefix(TEMPORARY).make_in(own_path(&self.fd), create)?;
        hand_over(file.as_file());
        Ok(file)
    }
}

/// One output file, checked before the work that fills it.
pub enum Destination {
    File(Directory, OsString),
    /// A pipe or a device, which is written as it is.
    Stream(File, PathBuf),
}

impl Destination {
    pub fn prepare(path: &Path) -> Result<Self> {
        Self::open(path).map_err(|error| unwritable(path, &error))
    }

    fn open(path: &Path) -> io::Result<Self> {
        let not_a_file = || io::Error::other("it is not a file");
        let path = match locate(path) {
            Ok(found) => {
                let status = rustix::fs::fstat(&found)?;
                match FileType::from_raw_mode(status.st_mode) {
                    FileType::Fifo | FileType::CharacterDevice => {
                        return Ok(Self::Stream(
                            OpenOptions::new().write(true).open(own_path(&found))?,
                            path.to_owned(),
                        ));
                    }
                    FileType::RegularFile if is_descriptor(path) => {
                        return Ok(Self::Stream(
                            OpenOptions::new().append(true).open(own_path(&found))?,
                            path.to_owned(),
                        ));
                    }
                    FileType::RegularFile if path.is_symlink() => own_path(&found).read_link()?,
                    FileType::RegularFile => path.to_owned(),
                    _ => return Err(not_a_file()),
                }
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => path.to_owned(),
            Err(error) => return Err(error),
        };
        let name =
            path.file_name().filter(|_| !path.as_os_str().as_encoded_bytes().ends_with(b"/")).ok_or_else(not_a_file)?;
        let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        Ok(Self::File(Directory::open(parent, false)?, name.to_owned()))
    }

    /// A new, empty file that is written as things happen.
    pub fn into_log(self) -> Result<File> {
        match self {
            Self::File(directory, name) => Ok(directory.temporary_file(PRIVATE)?.persist(directory.entry(name))?),
            Self::Stream(file, _) => Ok(file),
        }
    }

    pub fn write(self, mode: u32, bytes: &[u8]) -> Result<()> {
        match self {
            Self::File(directory, name) => directory.write(name, mode, bytes),
            Self::Stream(mut file, path) => file.write_all(bytes).map_err(|error| unwritable(&path, &error)),
        }
    }
}

/// Whether it names a file that the shell has opened already.
pub fn is_descriptor(path: &Path) -> bool {
    ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"].iter().any(|start| path.starts_with(start))
}

fn unwritable(path: &Path, error: &io::Error) -> anyhow::Error {
    let remedy = if error.kind() == io::ErrorKind::StorageFull {
        "Make room on that disk"
    } else {
        "Choose another place with -o"
    };
    anyhow!("cannot write {}: {error}. {remedy}", path.display())
}

/// Gives a file that memprof made to the user who ran sudo. Some file systems have no owners.
fn hand_over(file: impl std::os::fd::AsFd) {
    if let Some(invoker) = Invoker::find() {
        let _ = fchown(file, Some(invoker.uid), Some(invoker.gid));
    }
}

fn make_directories(path: &Path) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|path| !path.as_os_str().is_empty() && !path.exists()).collect();
    for (parent, name) in missing.into_iter().rev().filter_map(|path| path.parent().zip(path.file_name())) {
        let parent = locate(parent)?;
        rustix::fs::mkdirat(&parent, name, Mode::from_raw_mode(0o777))?;
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        hand_over(rustix::fs::openat(&parent, name, flags, Mode::empty())?);
    }
    Ok(())
}
