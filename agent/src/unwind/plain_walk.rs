//! Walks a stack whose frames are all plain, as those of nearly all compiled code are.
//!
//! This is faster than the general walk, because it tracks only the stack pointer and the frame pointer. It gives
//! up at the first frame that needs more, and the general walk then goes over the same frames.

use super::arch::Arch;
use super::frame::{MAX_FRAMES, UserFrame};
use super::lookup::CodeLookup;
use super::state::{FrameRegisters, StackCopy};
use crate::proc::Address;

/// Plain steps do not lead to the root.
pub struct NotPlain {
    /// Whether the very first step has failed, so that the rest of the stack may still be plain.
    pub is_first_step: bool,
}

/// Appends the frame that is executing `address` and its callers, if plain steps lead from it to the root.
/// Otherwise it leaves `frames` as they are.
pub fn append_frames(
    arch: Arch,
    address: Address,
    registers: &FrameRegisters,
    stack: &StackCopy<'_>,
    code: &mut impl CodeLookup,
    frames: &mut Vec<UserFrame>,
) -> Result<(), NotPlain> {
    let length = frames.len();
    walk(arch, address, registers, stack, code, frames).ok_or_else(|| {
        let is_first_step = frames.len() <= length + 1;
        frames.truncate(length);
        NotPlain { is_first_step }
    })
}

fn walk(
    arch: Arch,
    mut address: Address,
    registers: &FrameRegisters,
    stack: &StackCopy<'_>,
    code: &mut impl CodeLookup,
    frames: &mut Vec<UserFrame>,
) -> Option<()> {
    let mut stack_pointer = registers.get(arch.roles().stack_pointer)?;
    let mut frame_pointer = registers.get(arch.roles().frame_pointer);
    if frames.last().is_some_and(|callee| callee.stack_pointer > stack_pointer) {
        return None;
    }
    let mut prefetched_to = 0;
    while frames.len() < MAX_FRAMES {
        prefetched_to = stack.prefetch(stack_pointer, prefetched_to);
        let point = code.look_up_plain(arch, address)?;
        frames.push(UserFrame { location: point.location, address, stack_pointer });
        let Some(rule) = point.rule else { return Some(()) };
        let base = if rule.is_by_frame_pointer { frame_pointer? } else { stack_pointer };
        let cfa = base.checked_add_signed(rule.cfa_offset.into()).filter(|cfa| *cfa > stack_pointer)?;
        let load = |offset: i16| stack.read(cfa.checked_add_signed(offset.into())?);
        if let Some(offset) = rule.frame_pointer_offset {
            frame_pointer = Some(load(offset)?);
        }
        address = Address(arch.strip_signature(load(rule.return_address_offset)?).wrapping_sub(1));
        stack_pointer = cfa;
    }
    None
}
