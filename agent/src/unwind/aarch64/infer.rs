//! Infers the rule for an address that has no CFI, by following the code from there to a return.
//!
//! Whichever path a function takes, it returns with its caller's stack pointer and callee-saved registers.
//! So one path is enough. Along it, each register's value is kept in terms of the registers and the stack at
//! the address, and the values at the return are the rule.

use std::ops::RangeInclusive;

use super::decode::{Access, Effect, INSTRUCTION_BYTES, LINK_REGISTER, decode};
use crate::runtime::QuickMap;
use crate::unwind::arch::AARCH64;
use crate::unwind::image::{Image, LinkAddress};
use crate::unwind::rule::{Cfa, Rule, Saved};

/// The search gives up after this many instructions. A BLAS kernel has some thousands.
const MAX_INSTRUCTIONS: usize = 20_000;
/// At most this many branches are remembered for the case that a path leads to no return.
const MAX_WAITING_PATHS: usize = 64;
/// A path that stores registers in more places than this has run through several functions.
const MAX_STORES: usize = 32;
const READ_BYTES: u64 = 1024;

/// The registers that a function preserves for its caller, and the link register.
const PRESERVED: RangeInclusive<usize> = 19..=LINK_REGISTER;
/// The linker's PLT stubs and veneers jump through these. A jump through another register may be a `switch`.
const STUB_REGISTERS: RangeInclusive<usize> = 16..=17;

#[derive(Debug, PartialEq, Eq)]
pub enum Inference {
    Rule(Rule),
    /// No return was found, but the function makes calls. So it has already saved its return address.
    MakesCalls,
    Unknown,
}

/// A register's value at the start of the search, plus a constant.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Sum {
    register: usize,
    offset: i64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Value {
    Unknown,
    Is(Sum),
    /// The word that was at this address at the start of the search.
    At(Sum),
}

impl Value {
    fn initial(register: usize) -> Self {
        Self::Is(Sum { register, offset: 0 })
    }

    fn plus(self, amount: i64) -> Self {
        match self {
            Self::Is(sum) => Self::Is(Sum { offset: sum.offset + amount, ..sum }),
            _ if amount == 0 => self,
            _ => Self::Unknown,
        }
    }
}

#[derive(Clone, Copy)]
struct Store {
    address: Sum,
    value: Value,
}

/// The state after one sequence of instructions.
#[derive(Clone)]
struct Path {
    address: LinkAddress,
    /// The general registers and the stack pointer.
    registers: [Value; 32],
    stores: Vec<Store>,
    /// Whether a call has overwritten the link register's initial value before the path stored it.
    has_lost_link: bool,
}

/// Returns the rule for the instruction that contains `address`.
pub fn infer(image: &Image, address: LinkAddress) -> Inference {
    let mut code = CodeReader { image, start: 0, bytes: Vec::new() };
    let mut waiting = vec![Path {
        address: LinkAddress(address.0 - address.0 % INSTRUCTION_BYTES),
        registers: std::array::from_fn(Value::initial),
        stores: Vec::new(),
        has_lost_link: false,
    }];
    let mut seen_jumps = QuickMap::default();
    let mut instructions_left = MAX_INSTRUCTIONS;
    let mut makes_calls = false;
    while let Some(mut path) = waiting.pop() {
        while instructions_left > 0
            && let Some(instruction) = code.read(path.address)
        {
            instructions_left -= 1;
            let effect = decode(instruction);
            let is_jump = matches!(effect, Effect::Jump(_) | Effect::ConditionalJump(_));
            // A path that has lost the link register must not bar the way for one that has not.
            if is_jump && seen_jumps.insert((path.address.0, path.has_lost_link), ()).is_some() {
                break;
            }
            let mut distance = INSTRUCTION_BYTES as i64;
            match effect {
                Effect::Jump(target) => distance = target,
                Effect::ConditionalJump(target) => {
                    // The way further ahead is tried first, because it skips loops.
                    if waiting.len() < MAX_WAITING_PATHS {
                        let mut other = path.clone();
                        other.advance(distance.min(target));
                        waiting.push(other);
                    }
                    distance = distance.max(target);
                }
                Effect::Return(register) => match path.rule_at_return(register) {
                    Some(rule) => return Inference::Rule(rule),
                    None => break,
                },
                Effect::IndirectJump(register) => match path.rule_at_return(LINK_REGISTER) {
                    Some(rule) if STUB_REGISTERS.contains(&register) => return Inference::Rule(rule),
                    _ => break,
                },
                Effect::Trap => break,
                Effect::Call => path.call(),
                Effect::Add { to, from, amount } => path.registers[to] = path.registers[from].plus(amount),
                Effect::Overwrite(register) => path.registers[register] = Value::Unknown,
                Effect::Access(access) => path.access(access),
                Effect::None => {}
            }
            if path.stores.len() > MAX_STORES {
                break;
            }
            path.advance(distance);
        }
        makes_calls |= path.has_lost_link;
    }
    if makes_calls { Inference::MakesCalls } else { Inference::Unknown }
}

impl Path {
    fn advance(&mut self, distance: i64) {
        self.address = LinkAddress(self.address.0.wrapping_add_signed(distance));
    }

    /// If the callee never returns, the path runs on into the next function. That one returns to an unknown
    /// link register, and so gives no rule.
    fn call(&mut self) {
        self.has_lost_link |= !self.stores.iter().any(|store| store.value == Value::initial(LINK_REGISTER));
        self.registers[..*PRESERVED.start()].fill(Value::Unknown);
        self.registers[LINK_REGISTER] = Value::Unknown;
    }

    fn access(&mut self, access: Access) {
        let base = self.registers[access.base];
        for (register, offset) in access.registers.into_iter().zip([access.offset, access.offset + 8]) {
            let Some(register) = register else { continue };
            match (base.plus(offset), access.is_load) {
                (Value::Is(address), true) => {
                    let stored = self.stores.iter().find(|store| store.address == address);
                    self.registers[register] = stored.map_or(Value::At(address), |store| store.value);
                }
                (_, true) => self.registers[register] = Value::Unknown,
                (Value::Is(address), false) if PRESERVED.contains(&register) => {
                    self.stores.retain(|store| store.address != address);
                    self.stores.push(Store { address, value: self.registers[register] });
                }
                (_, false) => {}
            }
        }
        if access.writeback != 0 {
            self.registers[access.base] = base.plus(access.writeback);
        }
    }

    /// Returns the rule if the path now returns to the address in `target`. Returns `None` if that address
    /// or the stack pointer is unknown.
    fn rule_at_return(&self, target: usize) -> Option<Rule> {
        let Value::Is(cfa) = self.registers[AARCH64.stack_pointer] else { return None };
        if cfa.register == AARCH64.stack_pointer && cfa.offset < 0 {
            return None;
        }
        let mut saved = Vec::new();
        for register in PRESERVED {
            let value = self.registers[if register == LINK_REGISTER { target } else { register }];
            let location = match value {
                _ if value == Value::initial(register) => continue,
                Value::Is(Sum { register, offset: 0 }) => Saved::InRegister(register),
                Value::At(address) if address.register == cfa.register => {
                    Saved::AtCfa(address.offset - cfa.offset)
                }
                _ if register == LINK_REGISTER => return None,
                _ => Saved::Unknown,
            };
            saved.push((register, location));
        }
        let cfa = Cfa::Offset { register: cfa.register, offset: cfa.offset };
        Some(Rule::new(cfa, saved, LINK_REGISTER))
    }
}

/// Reads instructions from a file, many at a time.
struct CodeReader<'a> {
    image: &'a Image,
    /// The address of `bytes`.
    start: u64,
    bytes: Vec<u8>,
}

impl CodeReader<'_> {
    fn read(&mut self, address: LinkAddress) -> Option<u32> {
        if address.0.wrapping_sub(self.start) >= self.bytes.len() as u64 {
            self.bytes = self.image.read(address, READ_BYTES)?;
            self.start = address.0;
        }
        self.bytes[(address.0 - self.start) as usize..].first_chunk().copied().map(u32::from_le_bytes)
    }
}
