//! One row of a call frame table, and how it takes the registers from a function to its caller.

use gimli::{CfaRule, EndianSlice, EvaluationResult, NativeEndian, RegisterRule, UnwindExpression, UnwindTableRow};
use memprof_common::Loss;

use super::stack::StackBytes;
use super::{Registers, arch};

pub type Reader<'a> = EndianSlice<'a, NativeEndian>;

/// Real expressions have about ten operations. One that loops must not hang the recording.
const MAX_OPERATIONS: u32 = 64;
const MAX_EXPRESSION_BYTES: usize = 128;

/// How to find the canonical frame address: the caller's stack pointer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Cfa {
    Offset(u8, i64),
    Expression(Box<[u8]>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Restore {
    Undefined,
    /// From the stack, at this distance from the CFA.
    At(i64),
    Offset(i64),
    Register(u8),
    AtExpression(Box<[u8]>),
    Expression(Box<[u8]>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Rule {
    pub cfa: Cfa,
    /// Registers that are not listed keep their values.
    pub saved: Box<[(u8, Restore)]>,
    pub return_register: u8,
    /// The "caller" was interrupted, so its address is exact and not a return address.
    pub is_signal: bool,
}

fn general(register: gimli::Register) -> Option<u8> {
    (usize::from(register.0) < arch::REGISTER_COUNT).then_some(register.0 as u8)
}

impl Rule {
    pub fn from_row(
        row: &UnwindTableRow<usize>,
        cie: &gimli::CommonInformationEntry<Reader<'_>>,
        section: &gimli::EhFrame<Reader<'_>>,
    ) -> Option<Self> {
        let bytes = |expression: &UnwindExpression<usize>| {
            expression
                .get(section)
                .ok()
                .filter(|code| code.0.len() <= MAX_EXPRESSION_BYTES)
                .map(|code| code.0.slice().into())
        };
        let cfa = match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => Cfa::Offset(general(*register)?, *offset),
            CfaRule::Expression(expression) => Cfa::Expression(bytes(expression)?),
        };
        let mut saved = Vec::new();
        for (register, rule) in row.registers() {
            let Some(register) = general(*register) else { continue };
            let restore = match rule {
                RegisterRule::Undefined => Restore::Undefined,
                RegisterRule::Offset(offset) => Restore::At(*offset),
                RegisterRule::ValOffset(offset) => Restore::Offset(*offset),
                RegisterRule::Register(other) => Restore::Register(general(*other)?),
                RegisterRule::Expression(expression) => Restore::AtExpression(bytes(expression)?),
                RegisterRule::ValExpression(expression) => Restore::Expression(bytes(expression)?),
                _ => continue,
            };
            saved.push((register, restore));
        }
        let return_register = general(cie.return_address_register())?;
        // A return address above the CFA was pushed before the function began, which the CFA leaves out.
        // arm64's PLT does that on the way to glibc's lazy-binding resolver.
        if let Some(RegisterRule::Offset(above @ 0..)) =
            row.register(cie.return_address_register()).filter(|_| !cie.is_signal_trampoline())
        {
            saved.push((arch::SP as u8, Restore::Offset(above.saturating_add(8))));
        }
        Some(Self { cfa, saved: saved.into(), return_register, is_signal: cie.is_signal_trampoline() })
    }

    pub fn restore_of(&self, register: usize) -> Option<&Restore> {
        self.saved.iter().find(|(number, _)| usize::from(*number) == register).map(|(_, restore)| restore)
    }

    /// How the return address is restored; `None` if it is still in its register.
    pub fn return_address(&self) -> Option<&Restore> {
        self.restore_of(self.return_register.into())
    }

    /// Turns `registers` into the caller's. Without `sp_is_known`, the frame is found from its frame pointer.
    pub fn apply(&self, registers: &mut Registers, stack: &StackBytes<'_>, sp_is_known: bool) -> Result<(), Loss> {
        let old = *registers;
        let cfa = match &self.cfa {
            Cfa::Offset(register, _) if usize::from(*register) == arch::SP && !sp_is_known => {
                match self.restore_of(arch::FP) {
                    Some(Restore::At(offset)) => old[arch::FP].wrapping_sub(*offset as u64),
                    _ => return Err(Loss::NoUnwindData),
                }
            }
            Cfa::Offset(register, offset) => old[usize::from(*register)].wrapping_add_signed(*offset),
            Cfa::Expression(code) => evaluate(code, None, &old, stack)?,
        };
        registers[arch::SP] = cfa;
        for (register, restore) in &self.saved {
            let value = match restore {
                Restore::Undefined => continue,
                Restore::At(offset) => stack.word(cfa.wrapping_add_signed(*offset)),
                Restore::Offset(offset) => Ok(cfa.wrapping_add_signed(*offset)),
                Restore::Register(other) => Ok(old[usize::from(*other)]),
                Restore::AtExpression(code) => evaluate(code, Some(cfa), &old, stack).and_then(|at| stack.word(at)),
                Restore::Expression(code) => evaluate(code, Some(cfa), &old, stack),
            };
            match value {
                Ok(value) => registers[usize::from(*register)] = value,
                Err(loss) if *register == self.return_register => return Err(loss),
                // An epilogue has already popped it, from what is now below the copied bytes.
                Err(_) => {}
            }
        }
        registers[arch::PC] = arch::code_address(registers[usize::from(self.return_register)]);
        Ok(())
    }
}

fn evaluate(code: &[u8], cfa: Option<u64>, registers: &Registers, stack: &StackBytes<'_>) -> Result<u64, Loss> {
    let encoding = gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 4 };
    let mut evaluation = gimli::Evaluation::new(Reader::new(code, NativeEndian), encoding);
    evaluation.set_max_iterations(MAX_OPERATIONS);
    if let Some(cfa) = cfa {
        evaluation.set_initial_value(cfa);
    }
    let mut state = evaluation.evaluate();
    loop {
        state = match state.map_err(|_| Loss::BadUnwindData)? {
            EvaluationResult::Complete => break,
            EvaluationResult::RequiresRegister { register, .. } => {
                let value = registers.get(usize::from(register.0)).ok_or(Loss::BadUnwindData)?;
                evaluation.resume_with_register(gimli::Value::Generic(*value))
            }
            EvaluationResult::RequiresMemory { address, size: 8, .. } => {
                evaluation.resume_with_memory(gimli::Value::Generic(stack.word(address)?))
            }
            _ => return Err(Loss::BadUnwindData),
        };
    }
    match evaluation.as_result() {
        [gimli::Piece { location: gimli::Location::Address { address }, .. }] => Ok(*address),
        _ => Err(Loss::BadUnwindData),
    }
}
