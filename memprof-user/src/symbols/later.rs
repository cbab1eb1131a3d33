//! Names what had no name when it was recorded, from files that have turned up since.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::{Address, Detail, Namer, Request};
use crate::model::{Frame, Function, Kind, Recording};
use crate::process::Elf;

/// Looks for each module's build id among all the files below `directories`. Returns how many locations gained a name.
pub fn name_from_directories(recording: &mut Recording, directories: &[PathBuf]) -> Result<usize> {
    let mut unnamed = BTreeMap::<&str, Vec<(usize, Address)>>::new();
    for (index, location) in recording.locations.iter().enumerate() {
        let is_unnamed = recording.functions[location.frames[0].function as usize].kind == Kind::Unnamed;
        if let (true, Some(module), Some(address)) = (is_unnamed, location.module, location.address) {
            let build_id = &recording.modules[module as usize].build_id;
            unnamed.entry(build_id).or_default().push((index, Address { address, function: None }));
        }
    }
    let mut namer = Namer::start(Default::default())?;
    for directory in directories {
        ensure!(
            directory.exists(),
            "--symbols {}: no such directory. Name one that holds the unstripped files",
            directory.display()
        );
        for (path, build_id) in files_with_build_ids(directory) {
            let Some(places) = unnamed.get(hex::encode(&build_id).as_str()) else { continue };
            let (locations, addresses): (Vec<_>, _) = places.iter().copied().unzip();
            let path = std::path::absolute(path)?.into_os_string();
            namer.submit(
                Request { file: path.clone(), path, root: None, build_id, addresses, detail: Detail::Lines },
                locations,
            );
        }
    }
    // A stripped copy may lie beside the debug file, so the fullest answer wins.
    let mut best = BTreeMap::<usize, Vec<super::SourceLine>>::new();
    while let Some((reply, locations)) = namer.reply(0) {
        for (location, names) in
            locations.into_iter().zip(reply.names.unwrap_or_default()).filter(|(_, names)| !names.is_empty())
        {
            let known = best.entry(location).or_default();
            if known.first().is_none_or(|name| name.line == 0) {
                *known = names;
            }
        }
    }
    let mut functions: HashMap<Function, u32> = recording.functions.iter().cloned().zip(0..).collect();
    let named = best.len();
    for (location, names) in best {
        let frame = |name: super::SourceLine| {
            let function = Function { name: name.function, file: name.file, kind: Kind::Native };
            let function = *functions.entry(function).or_insert_with_key(|function| {
                recording.functions.push(function.clone());
                recording.functions.len() as u32 - 1
            });
            Frame { function, line: name.line }
        };
        recording.locations[location].frames = names.into_iter().map(frame).collect();
    }
    Ok(named)
}

fn files_with_build_ids(directory: &Path) -> impl Iterator<Item = (PathBuf, Vec<u8>)> {
    let entries = walkdir::WalkDir::new(directory).follow_links(true).sort_by_file_name().into_iter().flatten();
    entries.filter(|entry| entry.file_type().is_file()).filter_map(|entry| {
        let build_id = Elf::read(&std::fs::File::open(entry.path()).ok()?)?.build_id;
        (!build_id.is_empty()).then(|| (entry.into_path(), build_id))
    })
}
