//! Turns a thread's registers and stack bytes into frames, straight from each file's `.eh_frame`.
//!
//! A walk that merely stops proves nothing. A stack is whole only if its last frame is the entry of
//! the program or the loader, or the start of a thread or a coroutine.

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod arch;
mod chain;
mod rule;
mod sites;
mod stack;
mod table;
mod walk;

use chain::Chain;
use memprof_common::{Loss, STACK_PAGE, Sample, ScriptFrame, context, frame_kind};
use sites::Sites;
use stack::StackBytes;
use walk::{Guess, Reached, Walk};

use crate::process::{AddressSpace, Binary, Code};

type Registers = [u64; arch::REGISTER_COUNT];

#[derive(Clone, Debug)]
pub struct Frame {
    /// In the instruction that was running: for a caller, one byte before the return address.
    pub address: u64,
    /// Its stack pointer; 0 if it was found on a chain of frame pointers.
    pub sp: u64,
    pub code: Code,
}

/// What was taken of one thread's user stack.
#[derive(Clone, Copy)]
pub struct Snapshot<'a> {
    pub sample: &'a Sample,
    pub pages: &'a [u8],
    pub script: &'a [ScriptFrame],
}

/// The whole pages inside the largest of the frames, short of those at its ends that hold saved registers.
pub fn largest_gap(frames: &[Frame]) -> Option<[u64; 2]> {
    const PAGE: u64 = STACK_PAGE as u64;
    let largest =
        frames.windows(2).filter(|pair| pair[0].sp != 0).max_by_key(|pair| pair[1].sp.saturating_sub(pair[0].sp))?;
    let (start, end) = ((largest[0].sp / PAGE + 2) * PAGE, (largest[1].sp / PAGE).checked_sub(1)? * PAGE);
    (start < end).then_some([start, end])
}

#[derive(Default)]
pub struct Unwinder {
    sites: Sites,
}

impl Unwinder {
    /// Fills `frames`, innermost first, and says why if they do not reach the root.
    pub fn unwind(
        &mut self,
        snapshot: Snapshot<'_>,
        space: &mut AddressSpace<'_>,
        frames: &mut Vec<Frame>,
    ) -> Result<(), Loss> {
        frames.clear();
        let sample = snapshot.sample;
        if sample.context == context::FRAME_POINTERS {
            return Chain { sites: &mut self.sites, space, sample }.follow(sample.leaf_callers, frames);
        }
        let stack = StackBytes { sample, bytes: snapshot.pages };
        let mut end = Ok(Reached::Root);
        // A guess stands if the walk goes on from it to the root. Failing that, the longest walk does.
        for &guess in arch::GUESSES {
            let kept = frames.len();
            let mut walk = Walk { sites: &mut self.sites, space, sample, stack, guess, guessed: false };
            let result = walk.run(frames);
            if result.is_ok() || frames.len() - kept > kept {
                frames.drain(..kept);
                end = result;
            } else {
                frames.truncate(kept);
            }
            if result.is_ok() || !walk.guessed {
                break;
            }
        }
        let mut chain = Chain { sites: &mut self.sites, space, sample };
        match end {
            Ok(Reached::Root) => Ok(()),
            Ok(Reached::Go { .. }) if frames.len() == 1 => {
                let sp = frames.pop().map_or(0, |leaf| leaf.sp);
                chain.follow([0, 8].map(|above| stack.word(sp.wrapping_add(above)).unwrap_or(0)), frames)
            }
            Ok(Reached::Go { calls_c: true, .. }) => {
                let on_goroutine = snapshot.script.iter().filter(|frame| frame.kind == frame_kind::GOROUTINE);
                chain.append(on_goroutine.map(|frame| frame.key), frames)
            }
            Ok(Reached::Go { fp, .. }) => chain.carry_on(fp, frames),
            Err(Loss::StackTooDeep) => chain.carry_on(0, frames).map_err(|_| Loss::StackTooDeep),
            Err(loss) => Err(loss),
        }
    }

    /// The address of the function around a place, as the file's own symbols count, if its unwind data says.
    pub fn function_at(&mut self, binary: &Binary, file_offset: u64) -> Option<u64> {
        self.sites.at(binary, file_offset).function
    }

    pub fn forget(&mut self, binary: &Binary) {
        self.sites.forget(binary);
    }

    pub fn tidy(&mut self) {
        self.sites.tidy();
    }
}
