//! Replaces `x86_64.rs` on other architectures. It tracks no register, so stacks are the kernel's call chain.

pub const REGISTER_COUNT: usize = 0;
pub const FRAME_POINTER: usize = 0;
pub const STACK_POINTER: usize = 0;
pub const PROGRAM_COUNTER: usize = 0;
pub const SAMPLED_ORDER: [usize; REGISTER_COUNT] = [];
pub const ENTRY_POINT_BYTES: u64 = 64;
pub const INSTRUCTION_BYTES: u64 = 0;

pub fn prefetch(_: &u8) {}

pub fn return_address_offset(_: &[u8]) -> Option<u64> {
    None
}

pub fn return_address_offset_in_trampoline(_: u64, _: u32) -> u64 {
    0
}
