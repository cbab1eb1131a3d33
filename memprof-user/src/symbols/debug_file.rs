//! Finds a stripped file's separate debug file, inside the target's root and on the host.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use blazesym::Mmap;
use blazesym::helper::read_elf_build_id_from_mmap;
use object::Object;

use super::{Request, build_id_path};
use crate::sys::target_file::{TargetFile, locate, locate_in, own_path};

pub const DEBUG_DIRECTORY: &str = "/usr/lib/debug";

pub fn find(request: &Request, object: &object::File<'_>) -> Option<File> {
    let debug_directory = Path::new(DEBUG_DIRECTORY);
    let mut candidates: Vec<PathBuf> =
        build_id_path(&request.build_id).map(|path| debug_directory.join(path)).into_iter().collect();
    let link = object.gnu_debuglink().ok().flatten().filter(|(name, _)| is_plain_name(name));
    if let (Some((name, _)), Some(directory)) = (link, Path::new(&request.path).parent()) {
        let mirrored = debug_directory.join(directory.strip_prefix("/").unwrap_or(directory));
        candidates.extend(
            [directory.to_owned(), directory.join(".debug"), mirrored].map(|place| place.join(OsStr::from_bytes(name))),
        );
    }
    // A file of the right name may be left over from another build.
    let belongs = |file: &File| match link {
        Some((_, checksum)) if request.build_id.is_empty() => {
            mapped(file).is_ok_and(|bytes| crc32fast::hash(&bytes) == checksum)
        }
        _ => has_build_id(file, &request.build_id),
    };
    let roots = request.root.iter().map(Path::new).chain([Path::new("/")]).filter_map(|root| locate(root).ok());
    roots.into_iter().find_map(|root| {
        let open = |path: &PathBuf| TargetFile::open(locate_in(&root, path).ok()?).ok()?.file().try_clone().ok();
        candidates.iter().filter_map(open).find(belongs)
    })
}

pub fn has_build_id(file: &File, build_id: &[u8]) -> bool {
    let matches = |bytes: Mmap| read_elf_build_id_from_mmap(&bytes).ok().flatten().is_some_and(|id| *id == *build_id);
    mapped(file).is_ok_and(matches)
}

/// Whether the file has DWARF that is safe to read. blazesym opens whatever path a file links to,
/// which must not be a device of the target's choosing.
pub fn has_usable_dwarf(object: &object::File<'_>) -> bool {
    let in_debug_directory = |path: &[u8]| {
        let path = Path::new(OsStr::from_bytes(path));
        path.starts_with(DEBUG_DIRECTORY) && !path.components().any(|part| part == std::path::Component::ParentDir)
    };
    [".debug_info", ".zdebug_info"].iter().any(|name| object.section_by_name(name).is_some())
        && object.section_by_name(".debug_sup").is_none()
        && object.gnu_debuglink().is_ok_and(|link| link.is_none_or(|(name, _)| is_plain_name(name)))
        && object.gnu_debugaltlink().is_ok_and(|link| link.is_none_or(|(path, _)| in_debug_directory(path)))
}

pub fn file_has_usable_dwarf(file: &File) -> bool {
    mapped(file).is_ok_and(|bytes| object::File::parse(&*bytes).is_ok_and(|object| has_usable_dwarf(&object)))
}

pub fn mapped(file: &File) -> blazesym::Result<Mmap> {
    Mmap::builder().open(own_path(file))
}

fn is_plain_name(name: &[u8]) -> bool {
    !name.contains(&b'/')
}
