//! The register numbers and instruction patterns of x86-64.

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};

/// The unwinder tracks the 16 general registers and the instruction pointer, by their DWARF numbers.
pub const REGISTER_COUNT: usize = 17;
pub const FRAME_POINTER: usize = 6;
pub const STACK_POINTER: usize = 7;
pub const PROGRAM_COUNTER: usize = 16;

/// The DWARF number of each register of `perf::registers::REGISTER_MASK`, in the order of a sample.
pub const SAMPLED_ORDER: [usize; REGISTER_COUNT] = [0, 3, 2, 1, 4, 5, 6, 7, 16, 8, 9, 10, 11, 12, 13, 14, 15];

/// The length that the code at a module's entry point is taken to have. The dynamic linker's has no CFI.
pub const ENTRY_POINT_BYTES: u64 = 64;

/// The number of bytes of code that [`return_address_offset`] needs.
pub const INSTRUCTION_BYTES: u64 = 4;

#[inline]
pub fn prefetch(byte: &u8) {
    // SAFETY: every x86-64 has SSE, and a prefetch can neither fault nor change anything.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(byte).cast()) };
}

/// Returns how far above the stack pointer the return address is, if the instruction shows that its
/// function has no frame record at that point.
pub fn return_address_offset(instruction: &[u8]) -> Option<u64> {
    match instruction {
        // These are `endbr64`, `push %rbp`, `ret`, and the jump of a PLT stub.
        [0xf3, 0x0f, 0x1e, 0xfa] | [0x55 | 0xc3, ..] | [0xff, 0x25, ..] => Some(0),
        // This is `mov %rsp, %rbp`, which comes right after the push.
        [0x48, 0x89, 0xe5, ..] => Some(8),
        _ => None,
    }
}

/// Returns how far above the stack pointer the return address is, `offset` bytes into one of CPython's
/// perf trampolines. A trampoline pushes one word, makes one call, pops the word and returns.
pub fn return_address_offset_in_trampoline(offset: u64, length: u32) -> u64 {
    // A trampoline has 11 bytes (3.12) or 8 (later), and 4 more if it begins with `endbr64`.
    let push_offset = if matches!(length, 12 | 15) { 4 } else { 0 };
    if offset <= push_offset || offset + 1 == u64::from(length) { 0 } else { 8 }
}
