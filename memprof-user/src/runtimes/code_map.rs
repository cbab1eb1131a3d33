//! Perf map files, in which a JIT compiler says what it has put where: `START SIZE NAME`, a line each.

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use crate::process::{Image, Mapping, Root};
use crate::procfs::Identity;
use crate::sys::target_file::{self, TargetFile};

/// No more than this of one process's map is read.
pub const MAX_BYTES: u64 = 256 << 20;
pub const MAX_BYTES_ALWAYS_ON: u64 = 16 << 20;
const MAX_NAME_BYTES: usize = 1024;

/// A process, as far as finding its files goes.
#[derive(Clone)]
pub struct Owner {
    pub pid: u32,
    pub identity: Identity,
    pub root: Arc<Root>,
    pub start_unix_ns: i64,
}

impl Owner {
    pub fn map_name(&self) -> String {
        format!("perf-{}.map", self.identity.own_pid)
    }

    pub fn tmp(&self) -> Option<std::os::fd::OwnedFd> {
        target_file::locate_in(&self.root.fd, "/tmp".as_ref()).ok()
    }

    /// Its map, unless that is another user's, or is left over from an earlier process with its id. This belongs in an errand.
    pub fn open_map(&self) -> Option<TargetFile> {
        let located = target_file::locate_entry(self.tmp()?, &PathBuf::from(self.map_name())).ok()?;
        let is_its_own = |file: &TargetFile| {
            [self.identity.uid, 0].contains(&file.status.owner) && file.status.version.modified_ns >= self.start_unix_ns
        };
        TargetFile::open(located).ok().filter(is_its_own)
    }
}

/// What has been at each address, and when.
#[derive(Default)]
pub struct CodeMap {
    image: Image<Rc<str>>,
    /// All that was compiled before this moment is in it.
    pub complete_ns: u64,
}

impl CodeMap {
    /// Takes in the lines that were written up to `until_ns`. They have no times, so they count from the last call on.
    pub fn add(&mut self, text: &[u8], until_ns: u64) {
        for (start, size, name) in text.split(|&byte| byte == b'\n').filter_map(parse) {
            let end = start.saturating_add(size);
            // A JVM lists all its code every time.
            if self
                .image
                .at(start, u64::MAX)
                .is_none_or(|known| (known.start, known.end, &*known.source) != (start, end, &*name))
            {
                self.image.map(Mapping { start, end, file_offset: 0, since_ns: self.complete_ns, source: name.into() });
            }
        }
        self.complete_ns = until_ns;
    }

    pub fn name_at(&self, address: u64, time_ns: u64) -> Option<&Rc<str>> {
        self.image.at(address, time_ns).map(|mapping| &mapping.source)
    }

    pub fn forget_before(&mut self, time_ns: u64) {
        self.image.forget_before(time_ns);
    }
}

fn parse(line: &[u8]) -> Option<(u64, u64, std::borrow::Cow<'_, str>)> {
    let mut fields = line.trim_ascii().splitn(3, |&byte| byte == b' ');
    let mut number = || u64::from_str_radix(str::from_utf8(fields.next()?).ok()?.trim_start_matches("0x"), 16).ok();
    let (start, size) = (number()?, number()?);
    let name = fields.next()?;
    Some((start, size, String::from_utf8_lossy(&name[..name.len().min(MAX_NAME_BYTES)])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_address_has_the_code_of_its_moment() {
        let mut map = CodeMap::default();
        map.add(b"1000 100 first\nnonsense\n0x2000 0x10 two words\r\n", 10);
        map.add(b"1080 100 second\n", 20);
        let name = |address, time_ns| map.name_at(address, time_ns).map(|name| &**name);
        assert_eq!(
            [name(0x1090, 5), name(0x1090, 15), name(0x1010, 15)],
            [Some("first"), Some("second"), Some("first")]
        );
        assert_eq!([name(0x200f, 5), name(0x2010, 5), name(0x1170, 5)], [Some("two words"), None, None]);
    }
}
