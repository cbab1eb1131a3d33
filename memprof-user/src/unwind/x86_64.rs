//! What unwinding needs to know of x86-64. Registers have their DWARF numbers.

use memprof_common::REGISTER_WORDS;

use super::rule::{Cfa, Restore, Rule};
use super::{Guess, Registers};

pub const VENDOR: gimli::Vendor = gimli::Vendor::Default;
pub const REGISTER_COUNT: usize = 17;
pub const FP: usize = 6;
pub const SP: usize = 7;
pub const PC: usize = 16;
/// A call puts the return address on the stack, not in a register.
pub const LINK: Option<usize> = None;
/// A frame record sits at the top of its frame, so it also gives the caller's stack pointer.
pub const FRAME_RECORD_GIVES_SP: bool = true;
/// How an interrupted function without unwind data may have been called.
pub const GUESSES: &[Guess] = &[Guess::Pushed(0), Guess::Pushed(1), Guess::FramePointer];
/// `mov $15, %rax; syscall`, to which a signal handler returns.
pub const SIGNAL_RETURN: &[u8] = &[0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05];

pub fn registers(pt_regs: &[u64; REGISTER_WORDS]) -> Registers {
    const IN_PT_REGS: [usize; REGISTER_COUNT] = [10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16];
    IN_PT_REGS.map(|index| pt_regs[index])
}

/// Whether this is a new thread on its way out of `clone` or `clone3`, with nothing on its stack yet.
pub fn is_newborn(pt_regs: &[u64; REGISTER_WORDS]) -> bool {
    let (result, system_call) = (pt_regs[10], pt_regs[15]);
    result == 0 && matches!(system_call, 56 | 435)
}

pub fn code_address(return_address: u64) -> u64 {
    return_address
}

/// Whether these bytes, which end at a return address, end in a call.
pub fn ends_in_call(code: &[u8; 8]) -> bool {
    let is_indirect = |length: usize| code[8 - length] == 0xff && code[9 - length] & 0x38 == 0x10;
    code[3] == 0xe8 || [2, 3, 4, 6, 7].into_iter().any(is_indirect)
}

/// Restores the `sigcontext` that the kernel put on the stack.
pub fn signal_rule() -> Rule {
    const IN_SIGCONTEXT: [u8; REGISTER_COUNT] = [8, 9, 10, 11, 12, 13, 14, 15, 5, 4, 6, 3, 1, 0, 2, 7, 16];
    let saved = IN_SIGCONTEXT.into_iter().zip((40..).step_by(8)).map(|(register, at)| (register, Restore::At(at)));
    Rule { cfa: Cfa::Offset(SP as u8, 0), saved: saved.collect(), return_register: PC as u8, is_signal: true }
}
