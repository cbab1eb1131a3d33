//! Turns a thread's registers and stack bytes into frames, straight from each file's `.eh_frame`.
//!
//! A walk that merely stops proves nothing. A stack is whole only if its last frame is the entry of
//! the program or the loader, or the start of a thread or a coroutine.

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod arch;
mod rule;
mod sites;
mod stack;
mod table;

use memprof_common::{Loss, Sample, context};
use rule::{Cfa, Rule};
use sites::{Sites, Step};
use stack::StackBytes;

use crate::process::{AddressSpace, Binary, Code};

type Registers = [u64; arch::REGISTER_COUNT];

/// The most user frames in one stack.
pub const MAX_FRAMES: usize = 4096;
/// Entry code runs within this many bytes of the top of the first stack.
const ENTRY_STACK_BYTES: u64 = 512;

#[derive(Clone, Debug)]
pub struct Frame {
    /// In the instruction that was running: for a caller, one byte before the return address.
    pub address: u64,
    pub code: Code,
}

/// Where the return address is, in code without unwind data.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(target_arch = "x86_64", expect(dead_code, reason = "only arm64 links"))]
#[cfg_attr(target_arch = "aarch64", expect(dead_code, reason = "only x86-64 pushes"))]
enum Guess {
    /// On the stack, under this many words.
    Pushed(u64),
    /// Still in the link register.
    Linked,
    FramePointer,
}

#[derive(Default)]
pub struct Unwinder {
    sites: Sites,
}

impl Unwinder {
    /// Fills `frames`, innermost first, and says why if they do not reach the root.
    pub fn unwind(
        &mut self,
        sample: &Sample,
        pages: &[u8],
        space: &mut AddressSpace<'_>,
        frames: &mut Vec<Frame>,
    ) -> Result<(), Loss> {
        frames.clear();
        let chain = &sample.chain[..sample.chain.len().min(sample.chain_len.into())];
        if sample.context == context::FRAME_POINTERS {
            return self.follow_frame_pointers(sample, chain, space, frames);
        }
        let stack = StackBytes { base: sample.stack_base, bytes: pages, unread_pages: sample.unread_pages };
        let mut end = Ok(());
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
        if end == Err(Loss::StackTooDeep) {
            return self.continue_on_chain(chain, space, frames).map_err(|_| Loss::StackTooDeep);
        }
        end
    }

    /// The address of the function around a place, as the file's own symbols count, if its unwind data says.
    pub fn function_at(&mut self, binary: &Binary, file_offset: u64) -> Option<u64> {
        self.sites.at(binary, file_offset).function
    }

    pub fn forget(&mut self, binary: &Binary) {
        self.sites.forget(binary);
    }

    fn follow_frame_pointers(
        &mut self,
        sample: &Sample,
        chain: &[u64],
        space: &mut AddressSpace<'_>,
        frames: &mut Vec<Frame>,
    ) -> Result<(), Loss> {
        let registers = arch::registers(&sample.registers);
        let leaf = Frame { address: registers[arch::PC], code: space.code_at(registers[arch::PC]) };
        // Until a function has set up its frame, the chain goes from it straight to its caller's caller.
        let skipped = match &leaf.code {
            Code::File(binary, offset) => match self.sites.at(binary, *offset).step {
                Step::Rule(rule) => unchained_caller(&rule, sample, &registers),
                _ => None,
            },
            _ => None,
        };
        frames.push(leaf);
        self.append_callers(skipped.iter().chain(chain.iter().skip(1)), space, frames)
    }

    /// Goes on from where the copied bytes ran out, if the frame-pointer chain passes through the same call.
    fn continue_on_chain(
        &mut self,
        chain: &[u64],
        space: &mut AddressSpace<'_>,
        frames: &mut Vec<Frame>,
    ) -> Result<(), Loss> {
        let last = frames.last().ok_or(Loss::ChainEnded)?.address;
        let recursions = frames.iter().filter(|frame| frame.address == last).count() - 1;
        let is_last = |&index: &usize| arch::code_address(chain[index]).wrapping_sub(u64::from(index > 0)) == last;
        let joint = (0..chain.len()).filter(is_last).nth(recursions).ok_or(Loss::ChainEnded)?;
        self.append_callers(chain[joint + 1..].iter(), space, frames)
    }

    fn append_callers<'a>(
        &mut self,
        returns: impl Iterator<Item = &'a u64>,
        space: &mut AddressSpace<'_>,
        frames: &mut Vec<Frame>,
    ) -> Result<(), Loss> {
        for &return_address in returns {
            let address = arch::code_address(return_address).wrapping_sub(1);
            match space.code_at(address) {
                Code::Unmapped => break,
                code => frames.push(Frame { address, code }),
            }
        }
        let Some(Frame { code: Code::File(binary, offset), .. }) = frames.last() else { return Err(Loss::ChainEnded) };
        let site = self.sites.at(binary, *offset);
        if site.is_entry || matches!(site.step, Step::Outermost) { Ok(()) } else { Err(Loss::ChainEnded) }
    }
}

/// The return address of an interrupted function, if its rule shows that no frame record holds it.
fn unchained_caller(rule: &Rule, sample: &Sample, registers: &Registers) -> Option<u64> {
    match (arch::LINK, &rule.cfa) {
        (Some(link), _) => rule.return_address().is_none().then_some(registers[link]),
        (None, &Cfa::Offset(register, bytes @ (8 | 16))) if usize::from(register) == arch::SP => {
            Some(sample.leaf_callers[bytes as usize / 8 - 1]).filter(|&address| address != 0)
        }
        _ => None,
    }
}

/// One attempt at one stack.
struct Walk<'a, 'b> {
    sites: &'a mut Sites,
    space: &'a mut AddressSpace<'b>,
    sample: &'a Sample,
    stack: StackBytes<'a>,
    guess: Guess,
    guessed: bool,
}

impl Walk<'_, '_> {
    fn run(&mut self, frames: &mut Vec<Frame>) -> Result<(), Loss> {
        let mut registers = arch::registers(&self.sample.registers);
        let on_main_stack = self.sample.context == context::MAIN_STACK;
        let (mut interrupted, mut sp_is_known) = (true, true);
        for depth in 0..MAX_FRAMES {
            let (address, sp) = (registers[arch::PC].wrapping_sub(u64::from(!interrupted)), registers[arch::SP]);
            let code = self.space.code_at(address);
            let site = match &code {
                Code::File(binary, offset) => Some(self.sites.at(binary, *offset)),
                Code::Unmapped if depth > 0 => {
                    return Err(if sp_is_known { Loss::UnknownCode } else { Loss::NoUnwindData });
                }
                _ => None,
            };
            frames.push(Frame { address, code });
            let near_top = on_main_stack && self.sample.stack_top.wrapping_sub(sp) <= ENTRY_STACK_BYTES;
            let is_entry = site.as_ref().is_some_and(|site| site.is_entry);
            let was_interrupted = std::mem::replace(&mut interrupted, false);
            match site.as_ref().map_or(&Step::NoData, |site| &site.step) {
                _ if is_entry && near_top => return Ok(()),
                // On the first stack only the entry code is outermost, whatever the unwind data claims.
                Step::Outermost if is_entry || !on_main_stack => return Ok(()),
                Step::Outermost | Step::Broken => return Err(Loss::BadUnwindData),
                Step::BeforeFunction if !was_interrupted && !on_main_stack => return Ok(()),
                Step::Rule(rule) if !was_interrupted && rule.return_address().is_none() => {
                    return Err(Loss::BadUnwindData);
                }
                Step::Rule(rule) => {
                    rule.apply(&mut registers, &self.stack, sp_is_known)?;
                    (interrupted, sp_is_known) = (rule.is_signal, true);
                }
                _ if depth == 0 && !on_main_stack && arch::is_newborn(&self.sample.registers) => return Ok(()),
                _ if was_interrupted && site.is_some() => {
                    self.guessed = true;
                    sp_is_known = self.step_by(self.guess, &mut registers)?;
                }
                _ => sp_is_known = self.step_by(Guess::FramePointer, &mut registers)?,
            }
            // Stacks grow down, so only a signal frame, or a leaf that used no stack, may fail to lead up.
            if !interrupted && registers[arch::SP] < sp.saturating_add(u64::from(!was_interrupted)) {
                return Err(Loss::BadUnwindData);
            }
        }
        Err(Loss::StackTooDeep)
    }

    /// Steps out of code that has no unwind data, and says whether the caller's stack pointer is known.
    fn step_by(&mut self, guess: Guess, registers: &mut Registers) -> Result<bool, Loss> {
        let (sp, fp) = (registers[arch::SP], registers[arch::FP]);
        let return_address = match guess {
            Guess::Linked => arch::LINK.map_or(0, |link| registers[link]),
            Guess::Pushed(words) => {
                if words == 1 && fp == sp {
                    registers[arch::FP] = self.stack.word(sp)?;
                }
                registers[arch::SP] = sp.wrapping_add(words * 8 + 8);
                self.stack.word(sp.wrapping_add(words * 8))?
            }
            Guess::FramePointer => {
                // Beyond the copied bytes of a stack that was cut, the frame may be real.
                let is_cut = self.sample.context == context::OTHER_STACK;
                let word = |at| self.stack.word(at).map_err(|loss| if is_cut { loss } else { Loss::NoUnwindData });
                if fp < sp && !is_cut || fp == 0 {
                    return Err(Loss::NoUnwindData);
                }
                (registers[arch::FP], registers[arch::SP]) = (word(fp)?, fp.wrapping_add(16));
                word(fp.wrapping_add(8))?
            }
        };
        registers[arch::PC] = arch::code_address(return_address);
        let is_plausible = match self.space.code_at(registers[arch::PC]) {
            Code::Unmapped => false,
            _ if guess == Guess::FramePointer => true,
            Code::File(binary, offset) => {
                sites::code_bytes(&binary, offset.wrapping_sub(8)).is_some_and(|code| arch::ends_in_call(&code))
            }
            Code::Anonymous => true,
        };
        if is_plausible {
            Ok(guess != Guess::FramePointer || arch::FRAME_RECORD_GIVES_SP)
        } else {
            Err(Loss::NoUnwindData)
        }
    }
}
