//! Reduces an A64 instruction to what it does to the flow of control, the stack and the general registers.
//!
//! Some rare ways to write a register are not decoded. A function that uses one has saved the register
//! first and restores it later, if its caller needs the value.

pub const INSTRUCTION_BYTES: u64 = 4;

/// In some operands this number is the stack pointer, as in DWARF. In the others it is the zero register.
const SP_OR_ZERO: usize = 31;
pub const LINK_REGISTER: usize = 30;

/// What an instruction does. Each distance is in bytes from the instruction, and each register is named by
/// its DWARF number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    None,
    Jump(i64),
    ConditionalJump(i64),
    IndirectJump(usize),
    Call,
    Return(usize),
    /// The instruction never completes, as `brk` and `udf`.
    Trap,
    /// The register `to` becomes `from + amount`.
    Add {
        to: usize,
        from: usize,
        amount: i64,
    },
    /// The register gets a value that is not followed.
    Overwrite(usize),
    Access(Access),
}

/// A load or a store at a fixed offset from a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub is_load: bool,
    /// The 64-bit general registers that are moved, to or from consecutive words.
    pub registers: [Option<usize>; 2],
    pub base: usize,
    pub offset: i64,
    /// The amount that is then added to the base register.
    pub writeback: i64,
}

#[derive(Clone, Copy)]
struct Encoding(u32);

impl Encoding {
    fn is(self, mask: u32, pattern: u32) -> bool {
        self.0 & mask == pattern
    }

    fn field(self, lowest_bit: u32, bits: u32) -> u32 {
        (self.0 >> lowest_bit) & ((1 << bits) - 1)
    }

    fn signed_field(self, lowest_bit: u32, bits: u32) -> i64 {
        i64::from((self.0 << (32 - lowest_bit - bits)).cast_signed() >> (32 - bits))
    }

    fn has_bit(self, bit: u32) -> bool {
        self.field(bit, 1) == 1
    }

    fn register(self, lowest_bit: u32) -> usize {
        self.field(lowest_bit, 5) as usize
    }

    /// Returns an operand in which 31 is the zero register, unless it is that register.
    fn general_register(self, lowest_bit: u32) -> Option<usize> {
        Some(self.register(lowest_bit)).filter(|register| *register != SP_OR_ZERO)
    }
}

pub fn decode(instruction: u32) -> Effect {
    let encoding = Encoding(instruction);
    decode_branch(encoding)
        .or_else(|| decode_access(encoding).map(Effect::Access))
        .or_else(|| decode_register_write(encoding))
        .unwrap_or(Effect::None)
}

fn decode_branch(encoding: Encoding) -> Option<Effect> {
    let distance = |lowest_bit, bits| encoding.signed_field(lowest_bit, bits) * INSTRUCTION_BYTES as i64;
    if encoding.is(0xfc00_0000, 0x1400_0000) {
        Some(Effect::Jump(distance(0, 26)))
    } else if encoding.is(0xfc00_0000, 0x9400_0000) {
        Some(Effect::Call)
    } else if encoding.is(0xff00_0000, 0x5400_0000) || encoding.is(0x7e00_0000, 0x3400_0000) {
        // These are `b.cond`, `cbz` and `cbnz`.
        Some(Effect::ConditionalJump(distance(5, 19)))
    } else if encoding.is(0x7e00_0000, 0x3600_0000) {
        // These are `tbz` and `tbnz`.
        Some(Effect::ConditionalJump(distance(5, 14)))
    } else if encoding.is(0xfe00_0000, 0xd600_0000) {
        // These are `br`, `blr` and `ret`, with their authenticating forms. `retaa` names no register.
        Some(match encoding.field(21, 3) {
            0 => Effect::IndirectJump(encoding.register(5)),
            1 => Effect::Call,
            2 => Effect::Return(encoding.general_register(5).unwrap_or(LINK_REGISTER)),
            _ => Effect::Trap,
        })
    } else {
        let is_exception = encoding.is(0xff00_0000, 0xd400_0000);
        let is_system_call = encoding.is(0xffe0_001f, 0xd400_0001);
        let is_undefined = encoding.is(0xffff_0000, 0);
        (is_undefined || (is_exception && !is_system_call)).then_some(Effect::Trap)
    }
}

fn decode_access(encoding: Encoding) -> Option<Access> {
    const POST_INDEXED: u32 = 1;
    const PRE_INDEXED: u32 = 3;
    let (size, is_vector) = (encoding.field(30, 2), encoding.has_bit(26));
    let moves_one_word = !is_vector && size == 3 && !encoding.has_bit(23);
    let one_word = [encoding.general_register(0).filter(|_| moves_one_word), None];
    let (registers, immediate, indexing) = if encoding.is(0x3a00_0000, 0x2800_0000) {
        // These are `ldp` and `stp`.
        let pair = [0, 10].map(|at| encoding.general_register(at).filter(|_| !is_vector && size == 2));
        let scale = if is_vector { 2 + size } else { 2 + size / 2 };
        (pair, encoding.signed_field(15, 7) << scale, encoding.field(23, 2))
    } else if encoding.is(0x3b20_0000, 0x3800_0000) {
        // These are `ldur` and `stur`, and `ldr` and `str` with writeback.
        (one_word, encoding.signed_field(12, 9), encoding.field(10, 2))
    } else if encoding.is(0x3b00_0000, 0x3900_0000) && moves_one_word {
        // These are `ldr` and `str` with an unsigned offset.
        (one_word, i64::from(encoding.field(10, 12)) * 8, 0)
    } else {
        return None;
    };
    Some(Access {
        is_load: encoding.has_bit(22),
        registers,
        base: encoding.register(5),
        offset: if indexing == POST_INDEXED { 0 } else { immediate },
        writeback: if matches!(indexing, POST_INDEXED | PRE_INDEXED) { immediate } else { 0 },
    })
}

fn decode_register_write(encoding: Encoding) -> Option<Effect> {
    if encoding.is(0xbf80_0000, 0x9100_0000) {
        // These are `add` and `sub` of an immediate, and `mov` to or from the stack pointer.
        let magnitude = i64::from(encoding.field(10, 12)) << (12 * encoding.field(22, 1));
        let amount = if encoding.has_bit(30) { -magnitude } else { magnitude };
        return Some(Effect::Add { to: encoding.register(0), from: encoding.register(5), amount });
    }
    let is_move = encoding.is(0xffe0_ffe0, 0xaa00_03e0);
    if is_move && let Some(from) = encoding.general_register(16) {
        return Some(Effect::Add { to: encoding.general_register(0)?, from, amount: 0 });
    }
    let is_vector_access_with_writeback = encoding.is(0xbe80_0000, 0x0c80_0000);
    if is_vector_access_with_writeback {
        return Some(Effect::Overwrite(encoding.register(5)));
    }
    // Of the other instructions, only these three kinds can write the stack pointer.
    let is_logical_immediate = encoding.is(0x1f80_0000, 0x1200_0000) && encoding.field(29, 2) != 3;
    let is_extended_add = encoding.is(0x3fe0_0000, 0x0b20_0000);
    let is_add_of_vector_length = encoding.is(0xffa0_f800, 0x0420_5000);
    if is_logical_immediate || is_extended_add || is_add_of_vector_length {
        return Some(Effect::Overwrite(encoding.register(0)));
    }
    let is_data_processing = encoding.is(0x1c00_0000, 0x1000_0000) || encoding.is(0x0e00_0000, 0x0a00_0000);
    encoding.general_register(0).filter(|_| is_data_processing).map(Effect::Overwrite)
}
