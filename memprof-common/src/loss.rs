//! Every reason for which a sample is lost, a stack is cut or a name is missing.

macro_rules! losses {
    ($($variant:ident $key:literal $explanation:literal,)*) => {
        #[repr(u32)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum Loss {
            $(#[doc = $explanation] $variant,)*
        }

        impl Loss {
            /// The name under which recordings and `info --json` know it.
            pub const fn key(self) -> &'static str {
                match self { $(Self::$variant => $key,)* }
            }

            pub const fn explanation(self) -> &'static str {
                match self { $(Self::$variant => $explanation,)* }
            }
        }
    };
}

losses! {
    RingFull "ring-full" "lost: samples came faster than memprof could read them",
    Reentered "reentered" "lost: an interrupt sampled while the same probe was already at work",
    ProcessTableFull "process-table-full" "not followed: the target has too many processes at once",
    BlockTableFull "block-table-full" "lost: the target has too many threads for off-cpu",
    BlockMissed "block-missed" "lost: a thread woke before its stack was taken",
    HeapTableFull "heap-table-full" "missing from heap-live: the heap library has too many sampled blocks at once",
    MappingsLost "mappings-lost" "records of new mappings were lost; memprof read /proc again",
    FileGone "file-gone" "no names: a mapped file was gone, or did not answer, when memprof opened it",
    FileUnreadable "file-unreadable" "no names: a mapped file is damaged, was rewritten in place, or takes too much memory to read",
    StackTooDeep "stack-too-deep" "incomplete: the stack is deeper than the limit, or goes on in another stack",
    StackUnreadable "stack-unreadable" "incomplete: a page of the stack could not be read",
    NoUnwindData "no-unwind-data" "incomplete: code with neither unwind tables nor frame pointers",
    BadUnwindData "bad-unwind-data" "incomplete: the unwind tables are wrong",
    UnknownCode "unknown-code" "incomplete: an address outside every known mapping",
    ChainEnded "chain-ended" "incomplete: some code on the stack keeps no frame pointer",
}

impl Loss {
    /// The reasons that the BPF programs count. They come first, so they index a map.
    pub const IN_KERNEL: [Self; 5] =
        [Self::RingFull, Self::Reentered, Self::ProcessTableFull, Self::BlockTableFull, Self::BlockMissed];

    /// Where the map of losses counts this reason for the event in `slot`.
    #[inline(always)]
    pub const fn index(self, slot: u32) -> u32 {
        slot * Self::IN_KERNEL.len() as u32 + self as u32
    }
}
