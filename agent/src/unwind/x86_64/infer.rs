//! Infers the rule for an address, by following the code from there to a return.
//!
//! Whichever path a function takes, it returns with its caller's stack pointer and callee-saved registers.
//! So one path is enough. Along it, each register's value is kept in terms of the registers and the stack at
//! the address, and the values at the return are the rule.
//!
//! A call may never return, and the target of an indirect jump is unknown. A path gets past either by
//! assuming that the next instruction has the same frame. Such paths are tried last, and prove nothing.

use gimli::constants::{DW_OP_breg0, DW_OP_const4s, DW_OP_deref, DW_OP_plus};

use super::decode::{Effect, Instruction, MAX_INSTRUCTION_BYTES, decode};
use crate::runtime::QuickMap;
use crate::unwind::arch::X86_64;
use crate::unwind::rule::{Cfa, Rule, Saved};

/// One search never follows more instructions than this. The largest of MKL's kernels need some thousands.
pub const MAX_INSTRUCTIONS: usize = 30_000;
/// At most this many paths of each kind are remembered for the case that one leads to no return.
const MAX_WAITING_PATHS: usize = 64;
/// A path that stores registers in more places than this is given up.
const MAX_STORES: usize = 128;
const READ_BYTES: u64 = 2048;

const STACK_POINTER: u8 = X86_64.stack_pointer as u8;
const FRAME_POINTER: u8 = X86_64.frame_pointer as u8;
/// The registers that a function preserves for its caller, besides the stack pointer.
pub(super) const PRESERVED: [u8; 6] = [3, FRAME_POINTER, 12, 13, 14, 15];

#[derive(Debug)]
pub struct Inference {
    pub rule: Rule,
    /// Whether the path to the return has made no assumption.
    pub is_proved: bool,
}

/// Something whose value is fixed at the start of the search.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Base {
    Register(u8),
    /// The word at an offset from a register.
    Word {
        register: u8,
        offset: i32,
    },
    /// The word at `second_offset` from such a word. Code that realigns its stack may keep the old stack
    /// pointer in its frame, and reaches its saved registers through that.
    SecondWord {
        register: u8,
        offset: i32,
        second_offset: i32,
    },
    /// The result of an instruction. The number tells these apart, since a realigned stack pointer is one.
    Unknown(u32),
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Value {
    base: Base,
    offset: i32,
}

impl Value {
    fn of(base: Base) -> Self {
        Self { base, offset: 0 }
    }

    fn plus(self, amount: i32) -> Self {
        Self { offset: self.offset.wrapping_add(amount), ..self }
    }

    /// Returns the address that held this value at the start of the search.
    fn address(self) -> Option<Self> {
        match self.base {
            _ if self.offset != 0 => None,
            Base::Word { register, offset } => Some(Self { base: Base::Register(register), offset }),
            Base::SecondWord { register, offset, second_offset } => {
                Some(Self { base: Base::Word { register, offset }, offset: second_offset })
            }
            Base::Register(_) | Base::Unknown(_) => None,
        }
    }

    /// Whether this address is below the stack pointer, where a sample's copy of the stack does not reach.
    fn is_below_stack_pointer(self) -> bool {
        self.base == Base::Register(STACK_POINTER) && self.offset < 0
    }

    /// Returns a DWARF expression that computes the value.
    fn to_expression(self) -> Option<Vec<u8>> {
        let mut bytecode = match self.base {
            Base::Register(register) => vec![DW_OP_breg0.0 + register, 0],
            base => {
                let mut bytecode = Self::of(base).address()?.to_expression()?;
                bytecode.push(DW_OP_deref.0);
                bytecode
            }
        };
        let [a, b, c, d] = self.offset.to_ne_bytes();
        bytecode.extend([DW_OP_const4s.0, a, b, c, d, DW_OP_plus.0]);
        Some(bytecode)
    }
}

#[derive(Clone, Copy)]
struct Store {
    address: Value,
    value: Value,
}

/// The state after one sequence of instructions.
#[derive(Clone)]
struct Path {
    address: u64,
    registers: [Value; 16],
    stores: Vec<Store>,
    unknown_count: u32,
    /// The highest stack pointer at which the path has made a call.
    highest_call: Option<Value>,
    is_proved: bool,
}

/// Returns the rule for the instruction at `address`, or for the call that returns there.
///
/// `read` gives up to a number of bytes from an address. Each instruction uses up one of `instructions_left`.
pub fn infer(
    read: &mut dyn FnMut(u64, u64) -> Option<Vec<u8>>,
    address: u64,
    is_return_address: bool,
    instructions_left: &mut usize,
) -> Option<Inference> {
    let mut code = CodeReader { read, start: 0, bytes: Vec::new() };
    let mut first = Path {
        address,
        registers: std::array::from_fn(|register| Value::of(Base::Register(register as u8))),
        stores: Vec::new(),
        unknown_count: 0,
        highest_call: None,
        is_proved: true,
    };
    if is_return_address {
        first.call();
    }
    let (mut waiting, mut postponed) = (vec![first], Vec::new());
    let mut seen_jumps = QuickMap::default();
    while let Some(mut path) = waiting.pop().or_else(|| postponed.pop()) {
        while path.stores.len() <= MAX_STORES
            && let Some(Instruction { length, effect }) = code.decode(path.address)
        {
            *instructions_left = instructions_left.checked_sub(1)?;
            let is_jump = matches!(effect, Effect::Jump(_) | Effect::ConditionalJump(_));
            if is_jump && seen_jumps.insert((path.address, path.is_proved), ()).is_some() {
                break;
            }
            path.advance(length as i32);
            match effect {
                Effect::Jump(distance) => path.advance(distance),
                Effect::ConditionalJump(distance) => {
                    // The way further ahead is tried first, because it skips loops.
                    if waiting.len() < MAX_WAITING_PATHS {
                        let mut other = path.clone();
                        other.advance(distance.min(0));
                        waiting.push(other);
                    }
                    path.advance(distance.max(0));
                }
                Effect::Return | Effect::StubJump(_) => match path.rule_at_return() {
                    Some(rule) => return Some(Inference { rule, is_proved: path.is_proved }),
                    None => break,
                },
                Effect::Call | Effect::IndirectJump => {
                    let was_proved = std::mem::replace(&mut path.is_proved, false);
                    if effect == Effect::Call {
                        path.call();
                    }
                    if was_proved || effect == Effect::IndirectJump {
                        if postponed.len() < MAX_WAITING_PATHS {
                            postponed.push(path);
                        }
                        break;
                    }
                }
                _ => path.apply(effect),
            }
        }
    }
    None
}

impl Path {
    fn advance(&mut self, distance: i32) {
        self.address = self.address.wrapping_add_signed(distance.into());
    }

    fn get(&self, register: u8) -> Value {
        self.registers[usize::from(register)]
    }

    fn set(&mut self, register: u8, value: Value) {
        self.registers[usize::from(register)] = value;
    }

    fn new_unknown(&mut self) -> Value {
        self.unknown_count += 1;
        Value::of(Base::Unknown(self.unknown_count))
    }

    fn apply(&mut self, effect: Effect) {
        match effect {
            Effect::Overwrite(mut bits) => {
                while bits != 0 {
                    self.registers[bits.trailing_zeros() as usize] = self.new_unknown();
                    bits &= bits - 1;
                }
            }
            Effect::Add { to, from, amount } => self.set(to, self.get(from).plus(amount)),
            Effect::Load { to, base, offset } => {
                let value = self.load(self.get(base).plus(offset));
                self.set(to, value);
            }
            Effect::Store { from, base, offset } => self.store(self.get(base).plus(offset), from),
            Effect::Push(from) => {
                let top = self.get(STACK_POINTER).plus(-8);
                self.store(top, from);
                self.set(STACK_POINTER, top);
            }
            Effect::Pop(to) => {
                let top = self.get(STACK_POINTER);
                let value = self.load(top);
                self.set(STACK_POINTER, top.plus(8));
                if let Some(to) = to {
                    self.set(to, value);
                }
            }
            Effect::Leave => {
                self.set(STACK_POINTER, self.get(FRAME_POINTER));
                self.apply(Effect::Pop(Some(FRAME_POINTER)));
            }
            _ => {}
        }
    }

    fn load(&mut self, address: Value) -> Value {
        if let Some(store) = self.stores.iter().find(|store| store.address == address) {
            return store.value;
        }
        match address.base {
            Base::Register(register) => Value::of(Base::Word { register, offset: address.offset }),
            Base::Word { register, offset } => {
                Value::of(Base::SecondWord { register, offset, second_offset: address.offset })
            }
            Base::SecondWord { .. } | Base::Unknown(_) => self.new_unknown(),
        }
    }

    /// A kernel stores many results, so an unknown value is noted only where it replaces a known one.
    fn store(&mut self, address: Value, from: Option<u8>) {
        let value = from.map_or_else(|| Value::of(Base::Unknown(0)), |register| self.get(register));
        if let Some(store) = self.stores.iter_mut().find(|store| store.address == address) {
            store.value = value;
        } else if !matches!(value.base, Base::Unknown(_)) {
            self.stores.push(Store { address, value });
        }
    }

    fn call(&mut self) {
        let now = self.get(STACK_POINTER);
        let is_highest = self.highest_call.is_none_or(|highest| match highest.base {
            base if base == now.base => now.offset > highest.offset,
            _ => !matches!(now.base, Base::Unknown(_)),
        });
        if is_highest {
            self.highest_call = Some(now);
        }
        self.is_proved = false;
        let kept = PRESERVED.iter().fold(1 << STACK_POINTER, |bits: u16, register| bits | 1 << register);
        self.apply(Effect::Overwrite(!kept));
    }

    /// Returns the rule if the path now returns, or `None` if this cannot be the function's return.
    fn rule_at_return(&self) -> Option<Rule> {
        let top = self.get(STACK_POINTER);
        // After a call that never returns comes the next function, which returns at the call's stack pointer.
        let is_in_next_function =
            self.highest_call.is_some_and(|call| call.base == top.base && call.offset >= top.offset);
        let is_own_word =
            top.is_below_stack_pointer() || self.stores.iter().any(|store| store.address == top);
        if is_in_next_function || is_own_word {
            return None;
        }
        let cfa = top.plus(8);
        let mut saved = vec![(X86_64.program_counter, Saved::AtCfa(-8))];
        for register in PRESERVED {
            let value = self.get(register);
            let location = match (value, value.address()) {
                _ if value == Value::of(Base::Register(register)) => continue,
                (Value { base: Base::Register(other), offset: 0 }, _) => Saved::InRegister(other.into()),
                (_, Some(address)) if address.is_below_stack_pointer() => Saved::Unknown,
                (_, Some(address)) if address.base == cfa.base => {
                    Saved::AtCfa(i64::from(address.offset) - i64::from(cfa.offset))
                }
                _ => value.to_expression().map_or(Saved::Unknown, Saved::IsExpression),
            };
            saved.push((register.into(), location));
        }
        let cfa = match cfa.base {
            Base::Register(register) => Cfa::Offset { register: register.into(), offset: cfa.offset.into() },
            _ => Cfa::Expression(cfa.to_expression()?),
        };
        Some(Rule::new(cfa, saved, X86_64.program_counter))
    }
}

/// Reads instructions, many at a time.
struct CodeReader<'a> {
    read: &'a mut dyn FnMut(u64, u64) -> Option<Vec<u8>>,
    /// The address of `bytes`.
    start: u64,
    bytes: Vec<u8>,
}

impl CodeReader<'_> {
    fn decode(&mut self, address: u64) -> Option<Instruction> {
        let buffered = self.bytes.get(address.wrapping_sub(self.start) as usize..).unwrap_or_default();
        let is_at_end = (self.bytes.len() as u64) < READ_BYTES && !buffered.is_empty();
        if buffered.len() >= MAX_INSTRUCTION_BYTES || is_at_end {
            return decode(buffered);
        }
        (self.start, self.bytes) = (address, (self.read)(address, READ_BYTES)?);
        decode(&self.bytes)
    }
}
