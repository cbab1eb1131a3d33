//! Holds the unwinder to framehop, an independent one, on a stack that framehop can walk.

use framehop::{ExplicitModuleSectionInfo, Module, Unwinder as _, UnwinderNative};
use memprof::process::Mapped;
use memprof::unwind::{Snapshot, Unwinder};
use object::{Object, ObjectSection};

use crate::capture::{Captured, PID, Replay};

fn module(mapped: &Mapped) -> Option<Module<Vec<u8>>> {
    let bytes = std::fs::read(&mapped.path).ok()?;
    let file = object::File::parse(&*bytes).unwrap();
    let range = |name| file.section_by_name(name).map(|section| section.address()..section.address() + section.size());
    let data = |name| file.section_by_name(name).map(|section| section.data().unwrap().to_vec());
    let sections = ExplicitModuleSectionInfo {
        eh_frame_svma: range(".eh_frame"),
        eh_frame: data(".eh_frame"),
        eh_frame_hdr_svma: range(".eh_frame_hdr"),
        eh_frame_hdr: data(".eh_frame_hdr"),
        ..ExplicitModuleSectionInfo::default()
    };
    Some(Module::new(String::new(), mapped.start..mapped.end, mapped.start - mapped.file_offset, sections))
}

#[test]
fn framehop_finds_the_same_frames() {
    let captured = Captured::new();
    let (sample, pages) = (captured.stalled.sample, &captured.stalled.pages);
    let mut framehop = UnwinderNative::<_, framehop::MayAllocateDuringUnwind>::new();
    captured.mappings.iter().filter_map(module).for_each(|module| framehop.add_module(module));
    let at = sample.registers;
    #[cfg(target_arch = "x86_64")]
    let (pc, registers) = (at[16], framehop::UnwindRegsNative::new(at[16], at[19], at[4]));
    #[cfg(target_arch = "aarch64")]
    let (pc, registers) = (at[32], framehop::UnwindRegsNative::new(at[30], at[31], at[29]));
    let mut read = |address: u64| {
        let word = pages.get(address.wrapping_sub(sample.stack_base) as usize..).and_then(|rest| rest.first_chunk());
        word.map(|word| u64::from_ne_bytes(*word)).ok_or(())
    };
    let mut cache = framehop::CacheNative::new();
    let mut walk = framehop.iter_frames(pc, registers, &mut cache, &mut read);
    let expected: Vec<_> =
        std::iter::from_fn(|| walk.next().unwrap()).map(|frame| frame.address_for_lookup()).collect();

    let (mut replay, mut frames) = (Replay::new(&captured, "cpu"), Vec::new());
    let mut space = replay.collector.processes.at(PID, u64::MAX);
    assert_eq!(
        Unwinder::default().unwind(Snapshot { sample: &sample, pages, script: &[] }, &mut space, &mut frames),
        Ok(())
    );
    assert_eq!(frames.iter().map(|frame| frame.address).collect::<Vec<_>>(), expected);
    assert!(expected.len() >= 5);
}
