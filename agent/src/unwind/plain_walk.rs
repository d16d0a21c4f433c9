//! Walks a stack whose frames are all plain, as those of nearly all compiled code are.
//!
//! This is faster than the general walk, because it tracks only the stack pointer and the frame pointer. It gives
//! up at the first frame that needs more, and the general walk then goes over the same frames.

use super::arch::Arch;
use super::frame::{Frame, MAX_FRAMES, UserFrame};
use super::lookup::CodeLookup;
use super::plain_rule::PlainPoint;
use super::state::StackCopy;
use crate::proc::Address;

/// Appends the callers of `callee` and returns true, if plain steps lead from it to the root. Otherwise it
/// leaves `frames` as they are.
pub fn append_callers(
    arch: Arch,
    callee: &Frame,
    stack: &StackCopy<'_>,
    code: &mut impl CodeLookup,
    frames: &mut Vec<UserFrame>,
) -> bool {
    let length = frames.len();
    let is_whole = walk(arch, callee, stack, code, frames).is_some();
    if !is_whole {
        frames.truncate(length);
    }
    is_whole
}

fn walk(
    arch: Arch,
    callee: &Frame,
    stack: &StackCopy<'_>,
    code: &mut impl CodeLookup,
    frames: &mut Vec<UserFrame>,
) -> Option<()> {
    let mut point = PlainPoint::of(arch, callee.point.location, &callee.point.step)?;
    let mut stack_pointer = callee.registers.get(arch.roles().stack_pointer)?;
    let mut frame_pointer = callee.frame_pointer(arch);
    if frames.last()?.stack_pointer != stack_pointer {
        return None;
    }
    let mut prefetched_to = 0;
    while let Some(rule) = point.rule {
        if frames.len() >= MAX_FRAMES {
            return None;
        }
        prefetched_to = stack.prefetch(stack_pointer, prefetched_to);
        let base = if rule.is_by_frame_pointer { frame_pointer? } else { stack_pointer };
        let cfa = base.checked_add_signed(rule.cfa_offset.into()).filter(|cfa| *cfa > stack_pointer)?;
        let load = |offset: i16| stack.read(cfa.checked_add_signed(offset.into())?);
        if let Some(offset) = rule.frame_pointer_offset {
            frame_pointer = Some(load(offset)?);
        }
        let address = Address(arch.strip_signature(load(rule.return_address_offset)?).wrapping_sub(1));
        (point, stack_pointer) = (code.look_up_plain(arch, address)?, cfa);
        frames.push(UserFrame { location: point.location, address, stack_pointer });
    }
    Some(())
}
