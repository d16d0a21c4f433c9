//! Decodes and applies one row of DWARF call frame information (CFI).
//!
//! A row says how to compute the canonical frame address (CFA), which is the caller's stack pointer,
//! and where the caller's other registers are. All general registers are tracked, and not only the
//! stack and frame pointers. Signal frames, the dynamic linker's resolver and hand-written numerical
//! code all keep their frame's address in some other register.

use gimli::{CfaRule, EvaluationResult, Expression, NativeEndian, RegisterRule, UnwindContext, Value};

use super::arch::Arch;
use super::entry::{CfiEntry, ParsedEntry};
use super::image::LinkAddress;
use super::state::{FrameRegisters, StackCopy};

/// A DWARF expression can loop, so its evaluation stops after this many operations.
const MAX_EXPRESSION_STEPS: u32 = 100;

/// A row of CFI in a form that owns its data, so that it can be cached.
#[derive(Debug, PartialEq, Eq)]
pub struct Rule {
    pub cfa: Cfa,
    /// Where each register is saved, by its DWARF number. A register that is not listed keeps its value.
    pub saved: Vec<(usize, Saved)>,
    /// The DWARF number of the register that holds the return address.
    pub return_address: usize,
    /// Whether the next frame was interrupted by a signal, so that its address is not a return address.
    pub is_signal_frame: bool,
    /// The distance of the rule's address from the start of its CFI entry, if it is from one.
    pub offset_in_function: Option<u32>,
    /// The length of the code that that entry covers, or 0.
    pub function_bytes: u32,
    /// Whether the entry says that its function never moves the stack pointer, on x86-64. Assemblers also make
    /// such an entry for a function whose author has described nothing. It is cleared if the code confirms the entry.
    pub is_from_empty_entry: bool,
}

/// How to compute the canonical frame address.
#[derive(Debug, PartialEq, Eq)]
pub enum Cfa {
    Offset { register: usize, offset: i64 },
    Expression(Vec<u8>),
}

/// Where the caller's value of a register is. `At` gives the value's address, and `Is` the value itself.
#[derive(Debug, PartialEq, Eq)]
pub enum Saved {
    Unknown,
    AtCfa(i64),
    IsCfa(i64),
    InRegister(usize),
    AtExpression(Vec<u8>),
    IsExpression(Vec<u8>),
}

/// What a CFI entry says about one address.
pub enum CfiRow {
    Rule(Rule),
    /// The return address is undefined, which means that there is no caller.
    Root,
}

impl CfiRow {
    /// Returns `None` if the entry does not cover the address.
    pub fn find(arch: Arch, entry: &CfiEntry, address: LinkAddress) -> Option<Self> {
        let ParsedEntry { mut section, bases, fde } = entry.parse()?;
        if arch == Arch::Aarch64 {
            // Otherwise gimli refuses `DW_CFA_AARCH64_negate_ra_state`, which marks a signed return address.
            section.set_vendor(gimli::Vendor::AArch64);
        }
        let mut context = UnwindContext::new();
        let row = fde.unwind_info_for_address(&section, &bases, &mut context, address.0).ok()?;
        let return_address = fde.cie().return_address_register();
        if row.register(return_address) == Some(RegisterRule::Undefined) {
            return Some(Self::Root);
        }
        let bytecode_of =
            |expression: &gimli::UnwindExpression<usize>| Some(expression.get(&section).ok()?.0.to_vec());
        let cfa = match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => {
                Cfa::Offset { register: register.0.into(), offset: *offset }
            }
            CfaRule::Expression(expression) => Cfa::Expression(bytecode_of(expression)?),
        };
        let mut saved = Vec::new();
        for (register, rule) in row.registers() {
            let register = usize::from(register.0);
            if register >= arch.sampled_order().len() {
                continue;
            }
            let location = match rule {
                RegisterRule::SameValue => continue,
                RegisterRule::Offset(offset) => Saved::AtCfa(*offset),
                RegisterRule::ValOffset(offset) => Saved::IsCfa(*offset),
                RegisterRule::Register(other) => Saved::InRegister(other.0.into()),
                RegisterRule::Expression(expression) => {
                    bytecode_of(expression).map_or(Saved::Unknown, Saved::AtExpression)
                }
                RegisterRule::ValExpression(expression) => {
                    bytecode_of(expression).map_or(Saved::Unknown, Saved::IsExpression)
                }
                _ => Saved::Unknown,
            };
            saved.push((register, location));
        }
        let is_only_row =
            row.start_address() == fde.initial_address() && row.end_address() == fde.end_address();
        let is_without_frame = cfa == Cfa::Offset { register: arch.roles().stack_pointer, offset: 8 };
        let rule = Rule {
            is_from_empty_entry: arch == Arch::X86_64 && is_only_row && is_without_frame,
            is_signal_frame: fde.is_signal_trampoline(),
            offset_in_function: address.0.wrapping_sub(fde.initial_address()).try_into().ok(),
            function_bytes: fde.len().try_into().unwrap_or(0),
            ..Rule::new(cfa, saved, return_address.0.into())
        };
        Some(Self::Rule(rule))
    }
}

impl Rule {
    /// Returns the rule of an ordinary frame.
    pub fn new(cfa: Cfa, saved: Vec<(usize, Saved)>, return_address: usize) -> Self {
        Self {
            cfa,
            saved,
            return_address,
            is_signal_frame: false,
            offset_in_function: None,
            function_bytes: 0,
            is_from_empty_entry: false,
        }
    }

    /// Returns the caller's registers, if its stack pointer and its program counter can be found.
    pub fn apply(
        &self,
        arch: Arch,
        registers: &FrameRegisters,
        stack: &StackCopy<'_>,
    ) -> Option<FrameRegisters> {
        let roles = arch.roles();
        let cfa = match &self.cfa {
            // A step by frame pointer has lost the stack pointer, but this frame's record gives the CFA too.
            Cfa::Offset { register, .. }
                if *register == roles.stack_pointer && registers.get(*register).is_none() =>
            {
                let record_offset = self.frame_record_offset(arch)?;
                registers.get(roles.frame_pointer)?.checked_add_signed(record_offset.checked_neg()?)?
            }
            Cfa::Offset { register, offset } => registers.get(*register)?.checked_add_signed(*offset)?,
            Cfa::Expression(bytecode) => evaluate(bytecode, None, registers, stack)?,
        };
        let mut caller = *registers;
        caller.set(roles.stack_pointer, Some(cfa));
        caller.set(roles.program_counter, None);
        for (register, saved) in &self.saved {
            let load = |address: u64| match stack.read(address) {
                // In an epilogue the row still names a word that has just been popped into the register.
                None if address < stack.start && *register != self.return_address => registers.get(*register),
                value => value,
            };
            let value = match saved {
                Saved::Unknown => None,
                Saved::AtCfa(offset) => cfa.checked_add_signed(*offset).and_then(load),
                Saved::IsCfa(offset) => cfa.checked_add_signed(*offset),
                Saved::InRegister(other) => registers.get(*other),
                Saved::AtExpression(bytecode) => {
                    evaluate(bytecode, Some(cfa), registers, stack).and_then(load)
                }
                Saved::IsExpression(bytecode) => evaluate(bytecode, Some(cfa), registers, stack),
            };
            caller.set(*register, value);
        }
        caller.get(roles.stack_pointer)?;
        let pc = caller.get(self.return_address)?;
        if self.is_signal_frame {
            // The interrupted function may be a leaf, which still needs its link register.
            caller.set(roles.program_counter, Some(arch.strip_signature(pc)));
            return Some(caller);
        }
        Some(caller.returning_to(arch, pc))
    }

    /// Returns the offset from the CFA of the function's frame record, if it has one.
    ///
    /// On aarch64, GCC's CFA stays relative to the stack pointer even in a function with a frame pointer. So
    /// there the sign of a record is that the frame pointer is saved just below the return address.
    pub fn frame_record_offset(&self, arch: Arch) -> Option<i64> {
        let frame_pointer = arch.roles().frame_pointer;
        let saved_at = |wanted| match self.saved.iter().find(|(register, _)| *register == wanted)? {
            (_, Saved::AtCfa(offset)) => Some(*offset),
            _ => None,
        };
        let offset = saved_at(frame_pointer)?;
        let is_record = match arch {
            Arch::Aarch64 => {
                !self.is_signal_frame && saved_at(self.return_address)? == offset.checked_add(8)?
            }
            Arch::X86_64 | Arch::Other => {
                offset == -16 && self.cfa == Cfa::Offset { register: frame_pointer, offset: 16 }
            }
        };
        is_record.then_some(offset)
    }

    /// Whether the function has a frame record, and the registers do not show that the frame pointer
    /// points elsewhere.
    pub fn has_frame_record(&self, arch: Arch, registers: &FrameRegisters) -> bool {
        let Some(record_offset) = self.frame_record_offset(arch) else { return false };
        let Cfa::Offset { register, offset } = self.cfa else { return false };
        registers.get(register).is_none_or(|base| {
            let record = base.wrapping_add_signed(offset).wrapping_add_signed(record_offset);
            registers.get(arch.roles().frame_pointer) == Some(record)
        })
    }
}

/// Evaluates a DWARF expression, with `cfa` on its stack at first if that is given.
fn evaluate(
    bytecode: &[u8],
    cfa: Option<u64>,
    registers: &FrameRegisters,
    stack: &StackCopy<'_>,
) -> Option<u64> {
    let encoding = gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 4 };
    let mut evaluation = Expression(gimli::EndianSlice::new(bytecode, NativeEndian)).evaluation(encoding);
    evaluation.set_max_iterations(MAX_EXPRESSION_STEPS);
    if let Some(cfa) = cfa {
        evaluation.set_initial_value(cfa);
    }
    let mut progress = evaluation.evaluate().ok()?;
    loop {
        progress = match progress {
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
