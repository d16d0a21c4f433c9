//! The instruction patterns of x86-64 that say where the return address is, in code that has no CFI.

use super::decode::{Effect, decode};
use crate::unwind::image::{Image, LinkAddress};

/// Returns how far above the stack pointer the return address is, if the instruction at `address` shows
/// that its function has no frame record at that point.
pub fn return_address_offset(image: &Image, address: LinkAddress) -> Option<u64> {
    match image.read(address, 4)?[..] {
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

/// Whether the last bytes of `code` can be read as a call, as those before a return address can.
pub fn ends_with_call(code: &[u8]) -> bool {
    (0..code.len()).any(|start| {
        decode(&code[start..])
            .is_some_and(|call| call.effect == Effect::Call && start + call.length == code.len())
    })
}
