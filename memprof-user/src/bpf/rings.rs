//! Reads the records that the BPF programs send, in place.

use std::os::fd::{AsFd, BorrowedFd};

use aya::maps::{MapData, RingBuf};
use memprof_common::{Code, Notice, STACK_PAGE, Sample, ScriptFrame, ScriptStack, ThreadEnd, Woke, kind};

pub enum Record<'a> {
    /// With the pages of the user stack that were copied.
    Sample(&'a Sample, &'a [u8]),
    ThreadEnd(&'a ThreadEnd),
    Woke(&'a Woke),
    /// The frames that go with the coming sample of this thread and time.
    ScriptStack((u32, u64), &'a [ScriptFrame]),
    Code(Box<Code>),
    Notice(&'a Notice),
}

impl<'a> Record<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        fn head<T: bytemuck::Pod>(bytes: &[u8]) -> Option<&T> {
            bytemuck::try_from_bytes(bytes.get(..size_of::<T>())?).ok()
        }
        match *head::<u32>(bytes)? {
            kind::SAMPLE => {
                let sample: &Sample = head(bytes)?;
                let pages = bytes[size_of::<Sample>()..].get(..usize::from(sample.copied_pages) * STACK_PAGE)?;
                Some(Self::Sample(sample, pages))
            }
            kind::THREAD_END => head(bytes).map(Self::ThreadEnd),
            kind::WOKE => head(bytes).map(Self::Woke),
            kind::SCRIPT_STACK => {
                let (&[_, kernel_tid], &[_, time_ns]) = (head::<[u32; 2]>(bytes)?, head::<[u64; 2]>(bytes)?);
                Some(Self::ScriptStack(
                    (kernel_tid, time_ns),
                    bytemuck::try_cast_slice(bytes.get(ScriptStack::HEADER_BYTES..)?).ok()?,
                ))
            }
            kind::CODE => {
                let mut code = Box::new(<Code as bytemuck::Zeroable>::zeroed());
                bytemuck::bytes_of_mut(&mut *code).get_mut(..bytes.len())?.copy_from_slice(bytes);
                Some(Self::Code(code))
            }
            _ => head(bytes).map(Self::Notice),
        }
    }
}

pub struct Rings {
    pub(super) rings: Vec<RingBuf<MapData>>,
    pub(super) ring_bytes: usize,
}

impl Rings {
    /// They become readable when a ring has filled to its watermark.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.rings.iter().map(AsFd::as_fd)
    }

    /// Hands over all that was waiting. Returns true if it stopped, for the sake of fairness, with more on the way.
    pub fn drain(&mut self, mut handle: impl FnMut(Record<'_>)) -> bool {
        let mut more = false;
        for ring in &mut self.rings {
            let mut bytes = 0;
            while bytes < self.ring_bytes {
                let Some(item) = ring.next() else { break };
                bytes += item.len();
                Record::parse(&item).map(&mut handle);
            }
            more |= bytes >= self.ring_bytes;
        }
        more
    }
}
