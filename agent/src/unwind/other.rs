//! Stands in for `x86_64.rs` elsewhere. It asks for no registers, so stacks are the kernel's chain.

use super::rule::Rule;
use super::{Registers, Stack};

pub const REGISTER_COUNT: usize = 0;
pub const FRAME_POINTER: usize = 0;
pub const STACK_POINTER: usize = 0;
pub const PROGRAM_COUNTER: usize = 0;
pub const REGISTER_MASK: u64 = 0;
pub const SAMPLED_ORDER: [usize; REGISTER_COUNT] = [];
pub const ENTRY_BYTES: u64 = 64;
pub const INSTRUCTION_BYTES: u64 = 0;

pub fn prefetch(_: &u8) {}

pub fn unframed_depth(_: &[u8]) -> Option<u64> {
    None
}

pub fn python_stub_depth(_: u64, _: u32) -> u64 {
    0
}

pub fn step_by_depth(_: &Registers, _: &Stack<'_>, _: u64) -> Option<Registers> {
    None
}

pub fn step_by_frame_pointer(_: &Registers, _: &Stack<'_>) -> Option<Registers> {
    None
}

pub fn follows_frame_pointer(_: &Rule) -> bool {
    false
}
