//! Makes frames of the return addresses that the kernel found by following frame pointers.

use memprof_common::{Loss, Sample};

use super::rule::Cfa;
use super::sites::{Site, Sites, Step};
use super::{Frame, arch};
use crate::process::{AddressSpace, Code};

pub struct Chain<'a, 'b> {
    pub sites: &'a mut Sites,
    pub space: &'a mut AddressSpace<'b>,
    pub sample: &'a Sample,
}

impl<'a> Chain<'a, '_> {
    /// The interrupted address, then the return addresses.
    fn addresses(&self) -> &'a [u64] {
        &self.sample.chain[..self.sample.chain.len().min(self.sample.chain_len.into())]
    }

    fn site(&mut self, code: &Code) -> Option<Site> {
        let Code::File(binary, offset) = code else { return None };
        Some(self.sites.at(binary, *offset))
    }

    /// Makes the whole stack. `at_sp` are the two words at the stack pointer, or 0.
    pub fn follow(&mut self, at_sp: [u64; 2], frames: &mut Vec<Frame>) -> Result<(), Loss> {
        let registers = arch::registers(&self.sample.registers);
        let (pc, sp, fp) = (registers[arch::PC], registers[arch::SP], registers[arch::FP]);
        let code = self.space.code_at(pc);
        // Until a function has set up its frame, the chain goes from it straight to its caller's caller.
        let pushed = |bytes: i64| at_sp.get(usize::try_from(bytes / 8).ok()?).copied().filter(|&address| address != 0);
        let (is_chained, skipped) = match (self.site(&code).map(|site| site.step), arch::LINK) {
            (Some(Step::Rule(rule)), Some(link)) if rule.return_address().is_none() => (false, Some(registers[link])),
            (Some(Step::Go { frame_bytes: 0, .. }), Some(link)) => (false, Some(registers[link])),
            (Some(Step::Rule(rule)), None) => match rule.cfa {
                Cfa::Offset(register, bytes) if usize::from(register) == arch::SP => {
                    (false, pushed(bytes.saturating_sub(8)))
                }
                _ => (true, None),
            },
            (Some(Step::Go { frame_bytes: bytes @ (0 | 8), .. }), None) if bytes == 0 || fp != sp => {
                (false, pushed(bytes.into()))
            }
            (Some(Step::Rule(rule)), Some(_)) => (rule.restore_of(arch::FP).is_some(), None),
            _ => (true, None),
        };
        frames.push(Frame { address: pc, sp: 0, code });
        self.append(skipped.iter().chain(self.addresses().iter().skip(1)).copied(), frames)?;
        if is_chained || skipped.is_some() { Ok(()) } else { Err(Loss::ChainEnded) }
    }

    /// Goes on from the last of `frames`, whose frame pointer is `fp`, if the chain passes through it.
    pub fn carry_on(&mut self, fp: u64, frames: &mut Vec<Frame>) -> Result<(), Loss> {
        let (chain, last) = (self.addresses(), frames.last().ok_or(Loss::ChainEnded)?.address);
        let recursions = frames.iter().filter(|frame| frame.address == last).count() - 1;
        let is_last = |&index: &usize| arch::code_address(chain[index]).wrapping_sub(u64::from(index > 0)) == last;
        // If none of its callees touched the frame pointer, the chain starts at its caller.
        let is_first_record = fp != 0 && fp == arch::registers(&self.sample.registers)[arch::FP];
        let joint = (0..chain.len())
            .filter(is_last)
            .nth(recursions)
            .or(is_first_record.then_some(0))
            .ok_or(Loss::ChainEnded)?;
        self.append(chain.iter().skip(joint + 1).copied(), frames)
    }

    /// Adds callers up to the root. A function that keeps no frame record hides its caller, which leaves a hole.
    pub fn append(&mut self, return_addresses: impl Iterator<Item = u64>, frames: &mut Vec<Frame>) -> Result<(), Loss> {
        let is_root = |site: &Site| site.is_entry || matches!(site.step, Step::Outermost);
        let (mut site, mut has_hole) = (frames.last().and_then(|last| self.site(&last.code)), false);
        for address in return_addresses.map(|address| arch::code_address(address).wrapping_sub(1)) {
            let code = self.space.code_at(address);
            if matches!(code, Code::Unmapped) || site.as_ref().is_some_and(|site| matches!(site.step, Step::Outermost))
            {
                break;
            }
            site = self.site(&code);
            has_hole |=
                matches!(&site, Some(Site { step: Step::Rule(rule), .. }) if rule.restore_of(arch::FP).is_none());
            frames.push(Frame { address, sp: 0, code });
        }
        if site.as_ref().is_some_and(is_root) && !has_hole { Ok(()) } else { Err(Loss::ChainEnded) }
    }
}
