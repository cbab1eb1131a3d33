//! Walks the copied bytes of a stack, a frame at a time.

use memprof_common::{Loss, Sample, context};

use super::sites::{self, Sites, Step};
use super::stack::StackBytes;
use super::{Frame, Registers, arch};
use crate::process::{AddressSpace, Code};

/// The most native user frames in one stack.
const MAX_FRAMES: usize = 4096;
/// Entry code runs within this many bytes of the top of the first stack.
const ENTRY_STACK_BYTES: u64 = 512;

/// Where the return address is, in code without unwind data.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(target_arch = "x86_64", expect(dead_code, reason = "only arm64 links"))]
#[cfg_attr(target_arch = "aarch64", expect(dead_code, reason = "only x86-64 pushes"))]
pub enum Guess {
    /// On the stack, under this many words.
    Pushed(u64),
    /// Still in the link register.
    Linked,
    FramePointer,
}

#[derive(Clone, Copy)]
pub enum Reached {
    Root,
    /// Go code, whose callers are on a goroutine's stack.
    Go {
        fp: u64,
        calls_c: bool,
    },
}

/// One attempt at one stack.
pub struct Walk<'a, 'b> {
    pub sites: &'a mut Sites,
    pub space: &'a mut AddressSpace<'b>,
    pub sample: &'a Sample,
    pub stack: StackBytes<'a>,
    pub guess: Guess,
    pub guessed: bool,
}

impl Walk<'_, '_> {
    pub fn run(&mut self, frames: &mut Vec<Frame>) -> Result<Reached, Loss> {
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
            frames.push(Frame { address, sp, code });
            let near_top = on_main_stack && self.sample.stack_top.wrapping_sub(sp) <= ENTRY_STACK_BYTES;
            let is_entry = site.as_ref().is_some_and(|site| site.is_entry);
            let was_interrupted = std::mem::replace(&mut interrupted, false);
            match site.as_ref().map_or(&Step::NoData, |site| &site.step) {
                _ if is_entry && near_top => return Ok(Reached::Root),
                // On the first stack only the entry code is outermost, whatever the unwind data claims.
                Step::Outermost if is_entry || !on_main_stack => return Ok(Reached::Root),
                &Step::Go { calls_c, .. } => return Ok(Reached::Go { fp: registers[arch::FP], calls_c }),
                Step::Outermost | Step::Broken => return Err(Loss::BadUnwindData),
                Step::BeforeFunction if !was_interrupted && !on_main_stack => return Ok(Reached::Root),
                Step::Rule(rule) if !was_interrupted && rule.return_address().is_none() => {
                    return Err(Loss::BadUnwindData);
                }
                Step::Rule(rule) => {
                    rule.apply(&mut registers, &self.stack, sp_is_known)?;
                    (interrupted, sp_is_known) = (rule.is_signal, true);
                }
                _ if depth == 0 && !on_main_stack && arch::is_newborn(&self.sample.registers) => {
                    return Ok(Reached::Root);
                }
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
                let is_cut = self.sample.context == context::OTHER_STACK || self.sample.gap_bytes != 0;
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
