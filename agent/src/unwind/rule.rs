//! One row of DWARF call frame information: how to get from a frame to its caller's.
//!
//! All registers are followed, not just three. Signal frames, the dynamic linker's resolver and
//! hand-written numerical code all keep their frame's address in some other one.

use gimli::{CfaRule, EvaluationResult, Expression, NativeEndian, RegisterRule, UnwindContext, Value};

use super::arch::{REGISTER_COUNT, STACK_POINTER};
use super::image::LinkAddress;
use super::index::Entry;
use super::{Registers, Stack};

#[derive(Debug, PartialEq, Eq)]
pub struct Rule {
    /// The canonical frame address: the caller's stack pointer.
    pub cfa: Cfa,
    /// Registers that are not named keep their values.
    pub saved: Vec<(usize, Saved)>,
    pub return_address: usize,
    /// The "caller" was interrupted, so its address is not one after a call.
    pub is_signal_frame: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Cfa {
    Offset { register: usize, by: i64 },
    Expression(Vec<u8>),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Saved {
    Nowhere,
    AtCfa(i64),
    IsCfa(i64),
    InRegister(usize),
    AtExpression(Vec<u8>),
    IsExpression(Vec<u8>),
}

/// What an entry says of an address.
pub enum Finding {
    Rule(Rule),
    /// There is no caller.
    Root,
}

impl Finding {
    /// `None` if the entry does not cover the address.
    pub fn at(entry: &Entry, address: LinkAddress) -> Option<Self> {
        let (section, bases, description) = entry.parse()?;
        let mut context = UnwindContext::new();
        let row = description.unwind_info_for_address(&section, &bases, &mut context, address.0).ok()?;
        let return_address = description.cie().return_address_register();
        if row.register(return_address) == Some(RegisterRule::Undefined) {
            return Some(Self::Root);
        }
        let code =
            |expression: &gimli::UnwindExpression<usize>| Some(expression.get(&section).ok()?.0.to_vec());
        let cfa = match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => {
                Cfa::Offset { register: register.0.into(), by: *offset }
            }
            CfaRule::Expression(expression) => Cfa::Expression(code(expression)?),
        };
        let saved = row.registers().filter(|(register, _)| usize::from(register.0) < REGISTER_COUNT);
        let saved = saved.filter_map(|(register, rule)| {
            let saved = match rule {
                RegisterRule::SameValue => return None,
                RegisterRule::Offset(offset) => Saved::AtCfa(*offset),
                RegisterRule::ValOffset(offset) => Saved::IsCfa(*offset),
                RegisterRule::Register(other) => Saved::InRegister(other.0.into()),
                RegisterRule::Expression(expression) => {
                    code(expression).map_or(Saved::Nowhere, Saved::AtExpression)
                }
                RegisterRule::ValExpression(expression) => {
                    code(expression).map_or(Saved::Nowhere, Saved::IsExpression)
                }
                _ => Saved::Nowhere,
            };
            Some((register.0.into(), saved))
        });
        Some(Self::Rule(Rule {
            cfa,
            saved: saved.collect(),
            return_address: return_address.0.into(),
            is_signal_frame: description.is_signal_trampoline(),
        }))
    }
}

impl Rule {
    /// The caller's registers, if its stack pointer and address can be found.
    pub fn apply(&self, registers: &Registers, stack: &Stack<'_>) -> Option<Registers> {
        let cfa = match &self.cfa {
            Cfa::Offset { register, by } => registers.get(*register)?.checked_add_signed(*by)?,
            Cfa::Expression(code) => evaluate(code, None, registers, stack)?,
        };
        let mut caller = *registers;
        caller.set(STACK_POINTER, Some(cfa));
        caller.set(self.return_address, None);
        for (register, saved) in &self.saved {
            let load = |address: u64| match stack.read(address) {
                // In an epilogue the row still names the slot that has just been popped.
                None if address < stack.start && *register != self.return_address => registers.get(*register),
                value => value,
            };
            let value = match saved {
                Saved::Nowhere => None,
                Saved::AtCfa(offset) => cfa.checked_add_signed(*offset).and_then(load),
                Saved::IsCfa(offset) => cfa.checked_add_signed(*offset),
                Saved::InRegister(other) => registers.get(*other),
                Saved::AtExpression(code) => evaluate(code, Some(cfa), registers, stack).and_then(load),
                Saved::IsExpression(code) => evaluate(code, Some(cfa), registers, stack),
            };
            caller.set(*register, value);
        }
        caller.with_pc(caller.get(self.return_address)?)
    }
}

fn evaluate(code: &[u8], cfa: Option<u64>, registers: &Registers, stack: &Stack<'_>) -> Option<u64> {
    let encoding = gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 4 };
    let mut evaluation = Expression(gimli::EndianSlice::new(code, NativeEndian)).evaluation(encoding);
    // An expression can loop.
    evaluation.set_max_iterations(100);
    cfa.into_iter().for_each(|cfa| evaluation.set_initial_value(cfa));
    let mut need = evaluation.evaluate().ok()?;
    loop {
        need = match need {
            EvaluationResult::Complete => break,
            EvaluationResult::RequiresRegister { register, .. } => {
                evaluation.resume_with_register(Value::Generic(registers.get(register.0.into())?))
            }
            EvaluationResult::RequiresMemory { address, size: 8, .. } => {
                evaluation.resume_with_memory(Value::Generic(stack.read(address)?))
            }
            _ => return None,
        }
        .ok()?;
    }
    match evaluation.as_result().first()?.location {
        gimli::Location::Address { address } => Some(address),
        _ => None,
    }
}
