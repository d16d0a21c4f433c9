//! Reads from a function's prologue how far its frame pointer is above its stack pointer.

use super::decode::{Effect, Instruction, decode};
use crate::unwind::arch::X86_64;

const STACK_POINTER: u8 = X86_64.stack_pointer as u8;
const FRAME_POINTER: u8 = X86_64.frame_pointer as u8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FrameSize {
    /// What the prologue takes from the stack after it has set the frame pointer.
    pub bytes: u64,
    /// Whether the frame has that size at every call. It has not with `alloca`, with a realigned stack, or with
    /// arguments that are pushed.
    pub is_fixed: bool,
}

/// `code` must be all of one function.
pub fn frame_size(mut code: &[u8]) -> FrameSize {
    let mut size = FrameSize { bytes: 0, is_fixed: true };
    let (mut has_frame_pointer, mut is_in_prologue, mut has_released) = (false, true, false);
    while let Some(Instruction { length, effect }) = decode(code) {
        code = &code[length..];
        let mut taken_bytes = 0;
        match effect {
            Effect::Add { to: FRAME_POINTER, from: STACK_POINTER, amount: 0 } => has_frame_pointer = true,
            _ if !has_frame_pointer => {}
            Effect::Push(_) => taken_bytes = 8,
            Effect::Add { to: STACK_POINTER, from: STACK_POINTER, amount: amount @ ..0 } => {
                taken_bytes = amount.unsigned_abs();
            }
            Effect::Add { to: STACK_POINTER, from: STACK_POINTER | FRAME_POINTER, .. } | Effect::Pop(_) => {
                has_released = true;
            }
            Effect::Add { to: STACK_POINTER, .. } | Effect::Load { to: STACK_POINTER, .. } => {
                size.is_fixed = false
            }
            Effect::Overwrite(registers) if registers & 1 << STACK_POINTER != 0 => size.is_fixed = false,
            // Only an epilogue may give stack back, and that ends in a return or a tail call.
            Effect::Call | Effect::ConditionalJump(_) => {
                size.is_fixed &= !has_released;
                is_in_prologue = false;
            }
            Effect::Return | Effect::Jump(_) | Effect::StubJump(_) | Effect::IndirectJump => {
                (is_in_prologue, has_released) = (false, false);
            }
            _ => {}
        }
        if is_in_prologue {
            size.bytes += u64::from(taken_bytes);
        } else if taken_bytes > 0 {
            size.is_fixed = false;
        }
    }
    size.is_fixed &= has_frame_pointer && code.is_empty();
    size
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the size of a function that has `body` between `push %rbp; mov %rsp, %rbp` and `leave; ret`.
    fn size_with(body: &[&[u8]]) -> (u64, bool) {
        let size = frame_size(&[&[0x55, 0x48, 0x89, 0xe5], &body.concat()[..], &[0xc9, 0xc3]].concat());
        (size.bytes, size.is_fixed)
    }

    #[test]
    fn only_a_frame_that_never_changes_is_fixed() {
        let (push, call): (&[u8], &[u8]) = (&[0x53], &[0xe8, 0, 1, 0, 0]);
        let (take_32, give_8): (&[u8], &[u8]) = (&[0x48, 0x83, 0xec, 32], &[0x48, 0x83, 0xc4, 8]);
        let (alloca, realign): (&[u8], &[u8]) = (&[0x48, 0x29, 0xc4], &[0x48, 0x83, 0xe4, 0xc0]);
        assert_eq!(size_with(&[push, take_32, call, call]), (40, true));
        assert_eq!(size_with(&[take_32, call, alloca]), (32, false));
        assert_eq!(size_with(&[realign, take_32, call]), (32, false));
        assert_eq!(size_with(&[take_32, call, push, call]), (32, false));
        assert_eq!(size_with(&[take_32, push, call, give_8, call]), (40, false));
        assert!(!frame_size(&[0x53, 0xc3]).is_fixed);
    }
}
