//! Recognises a leaf function that has no frame, so that its empty unwind entry is right at every address.

use super::decode::{Effect, Instruction, decode};
use super::infer::PRESERVED;
use crate::unwind::arch::X86_64;

/// Whether the function, of which `code` must be all, leaves the stack pointer and its caller's registers alone.
pub fn is_frameless_leaf(code: &[u8]) -> bool {
    let mut kept = 1_u16 << X86_64.stack_pointer;
    for register in PRESERVED {
        kept |= 1 << register;
    }
    let (mut position, mut falls_through) = (0, true);
    while let Some(Instruction { length, effect }) = decode(&code[position..]) {
        position += length;
        let is_harmless = match effect {
            Effect::None | Effect::Store { .. } | Effect::Return | Effect::StubJump(_) => true,
            Effect::Overwrite(registers) => registers & kept == 0,
            Effect::Add { to, .. } | Effect::Load { to, .. } => kept & 1 << to == 0,
            // Code that jumps elsewhere may be a piece of a function that has a frame.
            Effect::Jump(distance) | Effect::ConditionalJump(distance) => {
                position.checked_add_signed(distance as isize).is_some_and(|target| target < code.len())
            }
            Effect::Push(_) | Effect::Pop(_) | Effect::Leave | Effect::Call | Effect::IndirectJump => false,
        };
        if !is_harmless {
            return false;
        }
        falls_through = !matches!(effect, Effect::Return | Effect::Jump(_) | Effect::StubJump(_));
    }
    position == code.len() && !falls_through
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Judges a function that has `body` between `xor %eax, %eax` and `ret`.
    fn is_frameless_with(body: &[u8]) -> bool {
        is_frameless_leaf(&[&[0x31, 0xc0], body, &[0xc3]].concat())
    }

    #[test]
    fn only_code_that_keeps_to_itself_and_to_its_own_registers_has_no_frame() {
        let count_down = [0x48, 0xff, 0xcf, 0x75, 0xfb];
        assert!(is_frameless_with(&count_down));
        assert!(!is_frameless_leaf(&count_down));
        for (name, body) in [
            ("push %rbx", &[0x53][..]),
            ("sub $32, %rsp", &[0x48, 0x83, 0xec, 32]),
            ("and $-64, %rsp", &[0x48, 0x83, 0xe4, 0xc0]),
            ("mov %rdi, %rbp", &[0x48, 0x89, 0xfd]),
            ("call", &[0xe8, 0, 1, 0, 0]),
            ("a jump past the end", &[0xeb, 1]),
            ("a jump before the start", &[0xeb, 0xf0]),
            ("jmp *%rax", &[0xff, 0xe0]),
            ("data", &[0, 0]),
        ] {
            assert!(!is_frameless_with(body), "{name}");
        }
    }
}
