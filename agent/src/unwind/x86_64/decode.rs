//! Reduces an x86-64 instruction to its length, and to what it does to the general registers and the stack.
//!
//! Registers have their DWARF numbers. The implicit results of instructions such as `mul` and `cpuid` are left
//! out, because no function restores its caller's registers that way.

pub const MAX_INSTRUCTION_BYTES: usize = 15;

/// The DWARF number of each register, in the order of their encoding.
const DWARF_NUMBERS: [u8; 16] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];

/// The bits of a REX prefix.
const REX_W: u8 = 8;
const REX_R: u8 = 4;
const REX_X: u8 = 2;
const REX_B: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    pub length: usize,
    pub effect: Effect,
}

/// A distance is counted from the end of its instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    None,
    /// The registers whose bits are set get values that are not tracked.
    Overwrite(u16),
    Add {
        to: u8,
        from: u8,
        amount: i32,
    },
    Load {
        to: u8,
        base: u8,
        offset: i32,
    },
    /// Without `from`, the stored value is not tracked.
    Store {
        from: Option<u8>,
        base: u8,
        offset: i32,
    },
    Push(Option<u8>),
    Pop(Option<u8>),
    Leave,
    Call,
    Return,
    Jump(i32),
    ConditionalJump(i32),
    /// A jump to the address in the word at this distance, as a PLT stub makes.
    StubJump(i32),
    IndirectJump,
}

/// What a ModRM byte names besides a register.
#[derive(Clone, Copy)]
enum Operand {
    /// The number is the encoded one.
    Register(u8),
    Memory {
        base: u8,
        offset: i32,
    },
    /// The memory at this distance.
    Relative(i32),
    OtherMemory,
}

#[derive(Clone, Copy)]
struct ModRm {
    /// The encoded number of a register, or in its low bits an extension of the opcode.
    register: u8,
    operand: Operand,
}

#[derive(Default)]
struct Decoder<'a> {
    bytes: &'a [u8],
    position: usize,
    /// The REX prefix, or its bits from a VEX or EVEX prefix.
    rex: u8,
    has_16_bit_operands: bool,
    /// Whether a prefix changes how addresses are computed.
    has_address_prefix: bool,
    /// This is 0xf2, 0xf3 or 0.
    repeat_prefix: u8,
    /// Whether the instruction has a VEX or EVEX prefix.
    is_vector: bool,
}

/// Decodes the instruction that `bytes` begin with. Returns `None` if it is cut short, if it is unknown, or if
/// no path to an ordinary return leads through it.
pub fn decode(bytes: &[u8]) -> Option<Instruction> {
    let bytes = &bytes[..bytes.len().min(MAX_INSTRUCTION_BYTES)];
    let mut decoder = Decoder { bytes, ..Decoder::default() };
    let effect = loop {
        match decoder.byte()? {
            0x26 | 0x2e | 0x36 | 0x3e | 0xf0 => {}
            0x64 | 0x65 | 0x67 => decoder.has_address_prefix = true,
            0x66 => decoder.has_16_bit_operands = true,
            prefix @ (0xf2 | 0xf3) => decoder.repeat_prefix = prefix,
            prefix @ 0x40..=0x4f => decoder.rex = prefix,
            prefix @ (0x62 | 0xc4 | 0xc5) => break decoder.vector(prefix)?,
            0x0f => break decoder.in_map(1)?,
            // Zeros are padding or data far more often than they are `add %al, (%rax)`.
            0 if bytes.starts_with(&[0, 0]) => return None,
            opcode => break decoder.one_byte_opcode(opcode)?,
        }
    };
    Some(Instruction { length: decoder.position, effect })
}

impl Decoder<'_> {
    fn byte(&mut self) -> Option<u8> {
        self.position += 1;
        self.bytes.get(self.position - 1).copied()
    }

    /// Reads a signed number of 0, 1, 2 or 4 bytes.
    fn number(&mut self, length: usize) -> Option<i32> {
        self.position += length;
        Some(match *self.bytes.get(self.position - length..self.position)? {
            [a] => (a as i8).into(),
            [a, b] => i16::from_le_bytes([a, b]).into(),
            [a, b, c, d] => i32::from_le_bytes([a, b, c, d]),
            _ => 0,
        })
    }

    /// Returns `effect` after skipping an immediate value of `length` bytes.
    fn after(&mut self, length: usize, effect: Effect) -> Option<Effect> {
        self.number(length).map(|_| effect)
    }

    /// Returns the number of a register from its three low bits and from a bit of the REX prefix.
    fn extend(&self, bits: u8, rex_bit: u8) -> u8 {
        bits & 7 | if self.rex & rex_bit == 0 { 0 } else { 8 }
    }

    fn mod_rm(&mut self) -> Option<ModRm> {
        let byte = self.byte()?;
        let (mode, register) = (byte >> 6, self.extend(byte >> 3, REX_R));
        if mode == 3 {
            return Some(ModRm { register, operand: Operand::Register(self.extend(byte, REX_B)) });
        }
        let has_sib = byte & 7 == 4;
        let base = if has_sib { self.byte()? } else { byte };
        let has_index = has_sib && self.extend(base >> 3, REX_X) != 4;
        let has_base = mode != 0 || base & 7 != 5;
        let offset = self.number(if mode == 2 || !has_base { 4 } else { mode.into() })?;
        let operand = if has_index || self.has_address_prefix || (has_sib && !has_base) {
            Operand::OtherMemory
        } else if has_base {
            Operand::Memory { base: dwarf(self.extend(base, REX_B)), offset }
        } else {
            Operand::Relative(offset)
        };
        Some(ModRm { register, operand })
    }

    /// Returns the bit of an encoded register. Without a REX prefix, the byte registers from 4 on are `ah`
    /// to `bh`.
    fn bit_of(&self, register: u8, is_byte: bool) -> u16 {
        1 << dwarf(if is_byte && self.rex == 0 { register & 3 } else { register })
    }

    fn write(&self, operand: Operand, is_byte: bool) -> Effect {
        match operand {
            Operand::Register(register) => Effect::Overwrite(self.bit_of(register, is_byte)),
            Operand::Memory { base, offset } => Effect::Store { from: None, base, offset },
            Operand::Relative(_) | Operand::OtherMemory => Effect::None,
        }
    }

    fn one_byte_opcode(&mut self, opcode: u8) -> Option<Effect> {
        let is_wide = self.rex & REX_W != 0;
        let full_length = if self.has_16_bit_operands && !is_wide { 2 } else { 4 };
        let own_register = self.extend(opcode, REX_B);
        match opcode {
            0x00..=0x3f => match opcode & 7 {
                0..=3 => self.with_mod_rm(opcode, full_length),
                4 => self.after(1, Effect::Overwrite(1)),
                5 => self.after(full_length, Effect::Overwrite(1)),
                _ => None,
            },
            0x50..=0x57 => Some(Effect::Push(Some(dwarf(own_register)))),
            0x58..=0x5f => Some(Effect::Pop(Some(dwarf(own_register)))),
            0x68 => self.after(full_length, Effect::Push(None)),
            0x6a => self.after(1, Effect::Push(None)),
            0x70..=0x7f | 0xe0..=0xe3 => self.number(1).map(Effect::ConditionalJump),
            0x90..=0x97 if own_register != 0 => Some(Effect::Overwrite(1 | self.bit_of(own_register, false))),
            0x90 | 0x98 | 0x99 | 0x9b | 0x9e | 0x9f | 0xa4..=0xa7 | 0xaa..=0xaf => Some(Effect::None),
            0xd7 | 0xf5 | 0xf8 | 0xf9 | 0xfc | 0xfd => Some(Effect::None),
            0x9c => Some(Effect::Push(None)),
            0x9d => Some(Effect::Pop(None)),
            0xa0..=0xa3 => self.number(4).and_then(|_| self.after(4, Effect::Overwrite(1))),
            0xa8 => self.after(1, Effect::None),
            0xa9 => self.after(full_length, Effect::None),
            0xb0..=0xb7 => self.after(1, Effect::Overwrite(self.bit_of(own_register, true))),
            0xb8..=0xbf => {
                self.number(if is_wide { 4 } else { 0 })?;
                self.after(full_length, Effect::Overwrite(self.bit_of(own_register, false)))
            }
            0xc3 => Some(Effect::Return),
            0xc9 => Some(Effect::Leave),
            // A call of the next instruction only pushes its address.
            0xe8 => {
                self.number(4).map(|distance| if distance == 0 { Effect::Push(None) } else { Effect::Call })
            }
            0xe9 => self.number(4).map(Effect::Jump),
            0xeb => self.number(1).map(Effect::Jump),
            0x63 | 0x69 | 0x6b | 0x80 | 0x81 | 0x83..=0x8f | 0xc0 | 0xc1 | 0xc6 | 0xc7 => {
                self.with_mod_rm(opcode, full_length)
            }
            0xd0..=0xd3 | 0xd8..=0xdf | 0xf6 | 0xf7 | 0xfe | 0xff => self.with_mod_rm(opcode, full_length),
            _ => None,
        }
    }

    /// Decodes an opcode of one byte that a ModRM byte follows. An immediate value of the operands' size has
    /// `full_length` bytes.
    fn with_mod_rm(&mut self, opcode: u8, full_length: usize) -> Option<Effect> {
        let ModRm { register, operand } = self.mod_rm()?;
        let (extension, is_byte) = (register & 7, opcode & 1 == 0);
        let immediate = self.number(match (opcode, extension) {
            (0x6b | 0x80 | 0x83 | 0xc0 | 0xc1 | 0xc6, _) | (0xf6, 0 | 1) => 1,
            (0x69 | 0x81 | 0xc7, _) | (0xf7, 0 | 1) => full_length,
            _ => 0,
        })?;
        if self.rex & REX_W != 0
            && let Some(effect) = tracked_move(opcode, ModRm { register, operand }, immediate)
        {
            return Some(effect);
        }
        Some(match (opcode, extension, operand) {
            // These compare, test, multiply, divide, or belong to the x87.
            (0x38..=0x3b | 0x84 | 0x85 | 0x8e | 0xd8..=0xdf, ..) | (0x80..=0x83, 7, _) => Effect::None,
            (0xf6 | 0xf7, 0 | 1 | 4..=7, _) => Effect::None,
            (0x86 | 0x87, _, Operand::Register(other)) => {
                Effect::Overwrite(self.bit_of(register, is_byte) | self.bit_of(other, is_byte))
            }
            (0x00..=0x3f, ..) if opcode & 2 == 0 => self.write(operand, is_byte),
            (0x00..=0x6b | 0x86 | 0x87 | 0x8a | 0x8b | 0x8d, ..) => {
                Effect::Overwrite(self.bit_of(register, is_byte))
            }
            (0x8f, 0, Operand::Register(target)) => Effect::Pop(Some(dwarf(target))),
            (0x8f, 0, _) => Effect::Pop(None),
            (0xff, 2, _) => Effect::Call,
            (0xff, 4, Operand::Relative(distance)) => Effect::StubJump(distance),
            (0xff, 4, _) => Effect::IndirectJump,
            (0xff, 6, _) => Effect::Push(None),
            (0x8f, ..) | (0xfe | 0xff, 2.., _) => return None,
            _ => self.write(operand, is_byte),
        })
    }

    /// Decodes an instruction after the first byte of its VEX or EVEX prefix.
    fn vector(&mut self, prefix: u8) -> Option<Effect> {
        let first = self.byte()?;
        let (map, with_prefix) = match prefix {
            0xc5 => (1, first),
            0xc4 => (first & 0x1f, self.byte()?),
            _ => {
                // The third byte of an EVEX prefix concerns only vectors and masks.
                let (second, _third) = (self.byte()?, self.byte()?);
                (first & 7, second)
            }
        };
        self.rex = 0x40 | !first >> 5 & if prefix == 0xc5 { REX_R } else { REX_R | REX_X | REX_B };
        self.repeat_prefix = [0, 0, 0xf3, 0xf2][usize::from(with_prefix & 3)];
        self.is_vector = true;
        self.in_map(map)
    }

    /// Decodes an opcode of another map than the first. Map 1 follows 0x0f, and escapes to maps 2 and 3.
    fn in_map(&mut self, map: u8) -> Option<Effect> {
        let opcode = self.byte()?;
        match (map, opcode, self.is_vector) {
            (1, 0x38, false) => return self.in_map(2),
            (1, 0x3a, false) => return self.in_map(3),
            (1, 0x77, _) | (1, 0x05 | 0x0e | 0x31 | 0xa2, false) => return Some(Effect::None),
            (1, 0x80..=0x8f, false) => return self.number(4).map(Effect::ConditionalJump),
            (1, 0xc8..=0xcf, false) => {
                return Some(Effect::Overwrite(self.bit_of(self.extend(opcode, REX_B), false)));
            }
            (1, 0x04..=0x0c | 0x0f | 0x20..=0x27 | 0x30..=0x3f, false) => return None,
            (1, 0xa0 | 0xa1 | 0xa6..=0xaa | 0xb9 | 0xff, false) => return None,
            (1..=3 | 5 | 6, ..) => {}
            _ => return None,
        }
        let ModRm { register, operand } = self.mod_rm()?;
        let register = Operand::Register(register);
        let is_scalar = self.repeat_prefix != 0;
        let effect = match (map, opcode, self.is_vector) {
            (1, 0x2c | 0x2d | 0x78 | 0x79, _) if is_scalar => self.write(register, false),
            (1, 0x50 | 0xc5 | 0xd7, _) | (1, 0x93, true) | (2 | 3, 0xf0.., _) => self.write(register, false),
            (1, 0x40..=0x4f | 0xaf | 0xb6..=0xb8 | 0xbc..=0xbf, false) => self.write(register, false),
            (1, 0x7e, _) if !is_scalar => self.write(operand, false),
            (1, 0x90..=0x9f | 0xb0 | 0xc0, false) => self.write(operand, true),
            (1, 0xa4 | 0xa5 | 0xab..=0xad | 0xb1 | 0xb3 | 0xba | 0xbb | 0xc1, false)
            | (3, 0x14..=0x17, _) => self.write(operand, false),
            _ => Effect::None,
        };
        let has_immediate =
            matches!((map, opcode), (1, 0x70..=0x73 | 0xa4 | 0xac | 0xba | 0xc2 | 0xc4..=0xc6) | (3, _));
        self.after(has_immediate.into(), effect)
    }
}

/// Returns the effect of a 64-bit `mov`, `lea`, `add` or `sub` whose result can be tracked.
fn tracked_move(opcode: u8, ModRm { register, operand }: ModRm, immediate: i32) -> Option<Effect> {
    let (extension, register) = (register & 7, dwarf(register));
    Some(match (opcode, operand) {
        (0x89, Operand::Register(other)) => Effect::Add { to: dwarf(other), from: register, amount: 0 },
        (0x8b, Operand::Register(other)) => Effect::Add { to: register, from: dwarf(other), amount: 0 },
        (0x89, Operand::Memory { base, offset }) => Effect::Store { from: Some(register), base, offset },
        (0x8b, Operand::Memory { base, offset }) => Effect::Load { to: register, base, offset },
        (0x8d, Operand::Memory { base, offset }) => Effect::Add { to: register, from: base, amount: offset },
        (0x81 | 0x83, Operand::Register(other)) if extension == 0 || extension == 5 => {
            let amount = if extension == 0 { immediate } else { immediate.checked_neg()? };
            Effect::Add { to: dwarf(other), from: dwarf(other), amount }
        }
        _ => return None,
    })
}

fn dwarf(encoded: u8) -> u8 {
    DWARF_NUMBERS[usize::from(encoded & 15)]
}
