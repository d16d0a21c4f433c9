//! Steps out of frames that have no CFI: by the frame pointer, or by a known position of the return address.
//!
//! These steps assume the frame layout of x86-64. Other architectures sample no registers, so they
//! never take a step.

use super::arch::{FRAME_POINTER, STACK_POINTER};
use super::rule::{Cfa, Rule, Saved};
use super::state::{FrameRegisters, StackCopy};

/// Steps out of a frame whose return address is `offset` bytes above the stack pointer.
pub fn step_by_offset(
    registers: &FrameRegisters,
    stack: &StackCopy<'_>,
    offset: u64,
) -> Option<FrameRegisters> {
    let sp = registers.get(STACK_POINTER)?;
    let mut caller = *registers;
    // In some builds of CPython, a trampoline pushes the frame pointer and then points it at the pushed word.
    if offset > 0 && registers.get(FRAME_POINTER) == Some(sp) {
        caller.set(FRAME_POINTER, stack.read(sp));
    }
    caller.set(STACK_POINTER, sp.checked_add(offset + 8));
    caller.with_pc(stack.read(sp.checked_add(offset)?)?)
}

/// Steps by the frame record, which is the caller's frame pointer with the return address above it.
pub fn step_by_frame_pointer(registers: &FrameRegisters, stack: &StackCopy<'_>) -> Option<FrameRegisters> {
    let fp =
        registers.get(FRAME_POINTER).filter(|fp| fp % 8 == 0 && Some(*fp) >= registers.get(STACK_POINTER))?;
    // Nothing says where such a frame has saved the other registers, so they become unknown.
    let mut caller = FrameRegisters::default();
    caller.set(FRAME_POINTER, stack.read(fp));
    caller.set(STACK_POINTER, fp.checked_add(16));
    caller.with_pc(stack.read(fp.checked_add(8)?)?)
}

/// Whether the rule finds the same caller as [`step_by_frame_pointer`].
pub fn is_frame_pointer_rule(rule: &Rule) -> bool {
    rule.cfa == Cfa::Offset { register: FRAME_POINTER, offset: 16 }
        && rule.saved.contains(&(FRAME_POINTER, Saved::AtCfa(-16)))
}
