//! What unwinding needs to know of arm64. Registers have their DWARF numbers.

use memprof_common::REGISTER_WORDS;

use super::rule::{Cfa, Restore, Rule};
use super::{Guess, Registers};

pub const VENDOR: gimli::Vendor = gimli::Vendor::AArch64;
pub const REGISTER_COUNT: usize = 33;
pub const FP: usize = 29;
pub const SP: usize = 31;
pub const PC: usize = 32;
/// A call puts the return address in this register.
pub const LINK: Option<usize> = Some(30);
/// A frame record sits below its frame's variables, so the caller's stack pointer is somewhere above it.
pub const FRAME_RECORD_GIVES_SP: bool = false;
/// How an interrupted function without unwind data may have been called.
pub const GUESSES: &[Guess] = &[Guess::Linked, Guess::FramePointer];
/// `mov x8, #139; svc #0`, to which a signal handler returns.
pub const SIGNAL_RETURN: &[u8] = &[0x68, 0x11, 0x80, 0xd2, 0x01, 0x00, 0x00, 0xd4];

pub fn registers(pt_regs: &[u64; REGISTER_WORDS]) -> Registers {
    std::array::from_fn(|index| pt_regs[index])
}

/// Whether this is a new thread on its way out of `clone` or `clone3`, with nothing on its stack yet.
pub fn is_newborn(pt_regs: &[u64; REGISTER_WORDS]) -> bool {
    let (result, system_call) = (pt_regs[0], pt_regs[8]);
    result == 0 && matches!(system_call, 220 | 435)
}

/// Drops the signature that pointer authentication puts in the top bits.
pub fn code_address(return_address: u64) -> u64 {
    return_address & ((1 << 48) - 1)
}

/// Whether these bytes, which end at a return address, end in `bl` or `blr`.
pub fn ends_in_call(code: &[u8; 8]) -> bool {
    let instruction = (u64::from_le_bytes(*code) >> 32) as u32;
    instruction & 0xfc00_0000 == 0x9400_0000 || instruction & 0xfeff_f000 == 0xd63f_0000
}

/// Restores the `sigcontext` that the kernel put on the stack, after the `siginfo` and the head of the `ucontext`.
pub fn signal_rule() -> Rule {
    let saved = (0..REGISTER_COUNT as u8).zip((312..).step_by(8)).map(|(register, at)| (register, Restore::At(at)));
    Rule { cfa: Cfa::Offset(SP as u8, 0), saved: saved.collect(), return_register: PC as u8, is_signal: true }
}
