//! All that is particular to x86-64.

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};

use super::rule::{Cfa, Rule, Saved};
use super::{Registers, Stack};

/// The 16 general registers and the instruction pointer, in DWARF's numbering.
pub const REGISTER_COUNT: usize = 17;
pub const FRAME_POINTER: usize = 6;
pub const STACK_POINTER: usize = 7;
pub const PROGRAM_COUNTER: usize = 16;

/// perf's bits for those registers; the gap is the flags and the segment registers.
pub const REGISTER_MASK: u64 = 0x00ff_01ff;

/// DWARF's number for each register in the order that perf gives them.
pub const SAMPLED_ORDER: [usize; REGISTER_COUNT] = [0, 3, 2, 1, 4, 5, 6, 7, 16, 8, 9, 10, 11, 12, 13, 14, 15];

/// How far into a module's entry point its code runs. The dynamic linker's has no unwind entry.
pub const ENTRY_BYTES: u64 = 64;

/// How many bytes of code [`unframed_depth`] wants.
pub const INSTRUCTION_BYTES: u64 = 4;

pub fn prefetch(byte: &u8) {
    // SAFETY: every x86-64 has SSE, and a hint can neither fault nor change anything.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(byte).cast()) };
}

/// For an instruction that shows its function to have no frame at that point: how far above the
/// stack pointer the return address is.
pub fn unframed_depth(instruction: &[u8]) -> Option<u64> {
    match instruction {
        // endbr64, push %rbp, ret, and the jump of a PLT stub.
        [0xf3, 0x0f, 0x1e, 0xfa] | [0x55 | 0xc3, ..] | [0xff, 0x25, ..] => Some(0),
        // mov %rsp, %rbp, right after the push.
        [0x48, 0x89, 0xe5, ..] => Some(8),
        _ => None,
    }
}

/// The same for one of CPython's stubs, which push one word around their one call.
pub fn python_stub_depth(within: u64, length: u32) -> u64 {
    // The stubs are 11 bytes (3.12) or 8 (later), and 4 more when they begin with endbr64.
    let push_at = if matches!(length, 12 | 15) { 4 } else { 0 };
    if within <= push_at || within + 1 == u64::from(length) { 0 } else { 8 }
}

/// Steps out of a frame whose return address is `depth` above the stack pointer.
pub fn step_by_depth(registers: &Registers, stack: &Stack<'_>, depth: u64) -> Option<Registers> {
    let sp = registers.get(STACK_POINTER)?;
    let mut caller = *registers;
    // Some builds' stubs push the frame pointer and then point it at the pushed word.
    if depth > 0 && registers.get(FRAME_POINTER) == Some(sp) {
        caller.set(FRAME_POINTER, stack.read(sp));
    }
    caller.set(STACK_POINTER, sp.checked_add(depth + 8));
    caller.with_pc(stack.read(sp.checked_add(depth)?)?)
}

/// Steps by the frame record: the caller's frame pointer, and the return address above it.
pub fn step_by_frame_pointer(registers: &Registers, stack: &Stack<'_>) -> Option<Registers> {
    let fp =
        registers.get(FRAME_POINTER).filter(|fp| fp % 8 == 0 && Some(*fp) >= registers.get(STACK_POINTER))?;
    // Nothing says where such a frame saved the other registers.
    let mut caller = Registers::default();
    caller.set(FRAME_POINTER, stack.read(fp));
    caller.set(STACK_POINTER, fp.checked_add(16));
    caller.with_pc(stack.read(fp.checked_add(8)?)?)
}

/// Whether the rule comes to the same as [`step_by_frame_pointer`].
pub fn follows_frame_pointer(rule: &Rule) -> bool {
    rule.cfa == Cfa::Offset { register: FRAME_POINTER, by: 16 }
        && rule.saved.contains(&(FRAME_POINTER, Saved::AtCfa(-16)))
}
