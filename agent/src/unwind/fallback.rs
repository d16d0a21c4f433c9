//! Steps out of frames that have no CFI: by the frame pointer, or by a known position of the return address.

use super::arch::Arch;
use super::state::{FrameRegisters, StackCopy};

/// Steps out of a frame whose return address is `offset` bytes above the stack pointer.
pub fn step_by_offset(
    arch: Arch,
    registers: &FrameRegisters,
    stack: &StackCopy<'_>,
    offset: u64,
) -> Option<FrameRegisters> {
    let roles = arch.roles();
    let sp = registers.get(roles.stack_pointer)?;
    let mut caller = *registers;
    // The frame may have a record, as Go's do, and the trampolines of some builds of CPython.
    let record = sp.checked_add(offset)?.wrapping_sub(8);
    if offset > 0 && registers.get(roles.frame_pointer) == Some(record) {
        caller.set(roles.frame_pointer, stack.read(record));
    }
    caller.set(roles.stack_pointer, Some(sp.checked_add(offset + 8)?));
    Some(caller.returning_to(arch, stack.read(sp.checked_add(offset)?)?))
}

/// Steps out of a frame that has put nothing on the stack, not even its return address.
pub fn step_by_link_register(arch: Arch, registers: &FrameRegisters) -> Option<FrameRegisters> {
    Some(registers.returning_to(arch, registers.get(arch.roles().link_register?)?))
}

/// Steps by the frame record, which is the caller's frame pointer with the return address above it. The
/// record must not be below `stack_floor`.
pub fn step_by_frame_pointer(
    arch: Arch,
    registers: &FrameRegisters,
    stack: &StackCopy<'_>,
    stack_floor: u64,
) -> Option<FrameRegisters> {
    let roles = arch.roles();
    // On aarch64, Go keeps the first word of the record just below the stack pointer.
    let lowest = if arch == Arch::Aarch64 { stack_floor.saturating_sub(8) } else { stack_floor };
    let fp = registers.get(roles.frame_pointer).filter(|fp| fp % 8 == 0 && *fp >= lowest)?;
    // Nothing says where such a frame has saved the other registers, so they become unknown.
    let mut caller = FrameRegisters::default();
    caller.set(roles.frame_pointer, stack.read(fp));
    // On aarch64 the record can be anywhere in its frame, so the stack pointer is unknown too.
    if arch != Arch::Aarch64 {
        caller.set(roles.stack_pointer, Some(fp.checked_add(16)?));
    }
    Some(caller.returning_to(arch, stack.read(fp.checked_add(8)?)?))
}
