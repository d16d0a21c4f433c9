//! Decodes machine code of x86-64 and aarch64 into text. It does no I/O.

use std::fmt::Write;

use iced_x86::{Decoder, DecoderOptions, Formatter, GasFormatter, Mnemonic};
use yaxpeax_arch::{Decoder as _, U8Reader};
use yaxpeax_arm::armv8::a64::{self, Opcode, Operand};

const AARCH64_INSTRUCTION_BYTES: usize = 4;
const AARCH64_PAGE_MASK: u64 = !0xfff;

/// A stub of the PLT reads its slot within this many instructions, of which the first may be a landing pad.
const MAX_STUB_INSTRUCTIONS: usize = 3;

#[derive(Clone, Copy)]
pub enum InstructionSet {
    X86_64,
    Aarch64,
}

/// One instruction, or bytes that are no known instruction.
pub struct Decoded {
    pub address: u64,
    pub length: u64,
    pub text: String,
    pub target: Option<Target>,
}

/// Where a call or a jump leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Code(u64),
    /// The address of a pointer to the code, which is usually a slot of the GOT.
    Slot(u64),
}

impl InstructionSet {
    pub fn of(architecture: object::Architecture) -> Option<Self> {
        match architecture {
            object::Architecture::X86_64 => Some(Self::X86_64),
            object::Architecture::Aarch64 => Some(Self::Aarch64),
            _ => None,
        }
    }

    /// Decodes `code`, which begins at `address`.
    pub fn decode(self, code: &[u8], address: u64) -> Vec<Decoded> {
        match self {
            Self::X86_64 => decode_x86_64(code, address),
            Self::Aarch64 => decode_aarch64(code, address),
        }
    }

    /// Returns the slot of the GOT through which the stub of the PLT at `address` jumps.
    pub fn slot_of_stub(self, code: &[u8], address: u64) -> Option<u64> {
        match self {
            Self::X86_64 => {
                let decoder = Decoder::with_ip(64, code, address, DecoderOptions::NONE);
                let mut instructions = decoder.into_iter().take(MAX_STUB_INSTRUCTIONS);
                let jump = instructions.find(|instruction| instruction.mnemonic() == Mnemonic::Jmp)?;
                jump.is_ip_rel_memory_operand().then(|| jump.ip_rel_memory_address())
            }
            Self::Aarch64 => {
                let mut page = None;
                for (address, word) in words(code, address).take(MAX_STUB_INSTRUCTIONS) {
                    let instruction = decode_word(word)?;
                    match (instruction.opcode, instruction.operands[1]) {
                        (Opcode::ADRP, _) => page = relative_address(&instruction, address),
                        (Opcode::LDR, Operand::RegPreIndex(_, offset, _)) => {
                            return page?.checked_add_signed(offset.into());
                        }
                        _ => {}
                    }
                }
                None
            }
        }
    }
}

/// The syntax is AT&T's, which perf, gdb and objdump show by default.
fn decode_x86_64(code: &[u8], address: u64) -> Vec<Decoded> {
    let mut formatter = GasFormatter::new();
    let options = formatter.options_mut();
    options.set_uppercase_hex(false);
    options.set_branch_leading_zeros(false);
    options.set_rip_relative_addresses(true);
    let mut instructions = Vec::new();
    for instruction in Decoder::with_ip(64, code, address, DecoderOptions::NONE) {
        let mut text = String::new();
        formatter.format(&instruction, &mut text);
        let is_branch = matches!(instruction.mnemonic(), Mnemonic::Call | Mnemonic::Jmp);
        let target = match instruction.near_branch_target() {
            0 if is_branch && instruction.is_ip_rel_memory_operand() => {
                Some(Target::Slot(instruction.ip_rel_memory_address()))
            }
            0 => None,
            target => Some(Target::Code(target)),
        };
        instructions.push(Decoded {
            address: instruction.ip(),
            length: instruction.len() as u64,
            text,
            target,
        });
    }
    instructions
}

fn decode_aarch64(code: &[u8], address: u64) -> Vec<Decoded> {
    let mut instructions = Vec::new();
    for (address, word) in words(code, address) {
        let (mut text, mut target) = (String::new(), None);
        let instruction = decode_word(word).filter(|instruction| write!(text, "{instruction}").is_ok());
        match instruction {
            None => text = format!(".inst {:#010x}", u32::from_le_bytes(word)),
            Some(instruction) => {
                // The library writes a relative operand last, as `$+0x10`, which a reader cannot look up.
                if let (Some(absolute), Some(start)) =
                    (relative_address(&instruction, address), text.rfind('$'))
                {
                    text.replace_range(start.., &format!("{absolute:#x}"));
                    target = is_aarch64_branch(instruction.opcode).then_some(Target::Code(absolute));
                }
            }
        }
        instructions.push(Decoded { address, length: AARCH64_INSTRUCTION_BYTES as u64, text, target });
    }
    instructions
}

fn is_aarch64_branch(opcode: Opcode) -> bool {
    use Opcode::{B, BL, Bcc, CBNZ, CBZ, TBNZ, TBZ};
    matches!(opcode, B | BL | Bcc(_) | CBZ | CBNZ | TBZ | TBNZ)
}

/// Returns the instructions of aarch64 in `code`, each with its address.
fn words(code: &[u8], address: u64) -> impl Iterator<Item = (u64, [u8; AARCH64_INSTRUCTION_BYTES])> {
    let offsets = (0..).step_by(AARCH64_INSTRUCTION_BYTES);
    offsets.zip(code.as_chunks().0).map(move |(offset, word)| (address.wrapping_add(offset), *word))
}

fn decode_word(word: [u8; AARCH64_INSTRUCTION_BYTES]) -> Option<a64::Instruction> {
    let mut instruction = a64::InstDecoder::default().decode(&mut U8Reader::new(&word)).ok()?;
    // yaxpeax-arm 0.5 reads only four of the five bits of this register's number.
    if let (Opcode::MSR, Operand::Register(_, number)) = (instruction.opcode, &mut instruction.operands[1]) {
        *number = u16::from(word[0] & 0x1f);
    }
    Some(instruction)
}

/// Returns the address that an instruction of aarch64 gives relative to its own.
fn relative_address(instruction: &a64::Instruction, address: u64) -> Option<u64> {
    let base = if instruction.opcode == Opcode::ADRP { address & AARCH64_PAGE_MASK } else { address };
    instruction.operands.iter().find_map(|operand| match operand {
        Operand::PCOffset(offset) => Some(base.wrapping_add_signed(*offset)),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listing(set: InstructionSet, code: &[u8]) -> Vec<(String, Option<Target>)> {
        set.decode(code, 0x1010).into_iter().map(|decoded| (decoded.text, decoded.target)).collect()
    }

    fn bytes_of(words: &[u32]) -> Vec<u8> {
        words.iter().flat_map(|word| word.to_le_bytes()).collect()
    }

    #[test]
    fn x86_64_is_shown_with_the_targets_of_its_branches() {
        let code = [0x48, 0x0f, 0xaf, 0xc7, 0x75, 0xfa, 0xff, 0x15, 0x00, 0x20, 0x00, 0x00, 0x48];
        let expected = [
            ("imul %rdi,%rax".into(), None),
            ("jne 0x1010".into(), Some(Target::Code(0x1010))),
            ("callq *0x2000(%rip)".into(), Some(Target::Slot(0x301c))),
            ("(bad)".into(), None),
        ];
        assert_eq!(listing(InstructionSet::X86_64, &code), expected);
    }

    #[test]
    fn aarch64_is_shown_with_absolute_addresses_and_an_unknown_word_as_a_number() {
        let code = bytes_of(&[0x9b01_7c00, 0x54ff_ffe1, 0xb000_0000, 0xd51b_4415, 0x2518_e3e0]);
        let expected = [
            ("mul x0, x0, x1".into(), None),
            ("b.ne 0x1010".into(), Some(Target::Code(0x1010))),
            ("adrp x0, 0x2000".into(), None),
            ("msr s3_3_c4_c4_0, x21".into(), None),
            (".inst 0x2518e3e0".into(), None),
        ];
        assert_eq!(listing(InstructionSet::Aarch64, &code), expected);
    }

    #[test]
    fn a_stub_of_the_plt_leads_to_its_slot() {
        let x86_64 = [0xf3, 0x0f, 0x1e, 0xfa, 0xff, 0x25, 0x06, 0x20, 0x00, 0x00];
        assert_eq!(InstructionSet::X86_64.slot_of_stub(&x86_64, 0x1000), Some(0x3010));
        let aarch64 = bytes_of(&[0xb000_0010, 0xf940_0611, 0x9100_2210, 0xd61f_0220]);
        assert_eq!(InstructionSet::Aarch64.slot_of_stub(&aarch64, 0x1010), Some(0x2008));
    }
}
