//! A frame that the walk has reached, and the checks that its caller must pass.

use super::arch::Arch;
use super::lookup::{CodeLookup, CodePoint};
use super::state::FrameRegisters;
use super::step::Step;
use crate::proc::Address;

/// The largest copy of a stack holds fewer frames than this, unless a signal frame leads into a loop.
pub const MAX_FRAMES: usize = 4096;

/// One entry of an unwound user stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UserFrame {
    /// The number of the frame's location in the recording.
    pub location: u32,
    /// The instruction that the frame was executing, or 0 for a mark.
    pub address: Address,
    /// The frame's stack pointer, or a lower bound of it. It never falls from one frame to the next.
    pub stack_pointer: u64,
}

pub struct Frame {
    pub registers: FrameRegisters,
    /// The instruction that the frame was executing. For a caller it is the last byte of its call, since a
    /// return address may be past the end of its function.
    pub address: Address,
    pub point: CodePoint,
    /// The stack pointer, or a lower bound where that is unknown.
    pub stack_floor: u64,
    /// Whether the sample or a signal has stopped the frame at an arbitrary instruction.
    pub is_interrupted: bool,
    /// Whether the step to this frame is not proved.
    pub is_guessed: bool,
}

impl Frame {
    /// Returns the frame that has these registers, if they point to known code.
    #[inline]
    pub fn new(
        arch: Arch,
        registers: FrameRegisters,
        stack_floor: u64,
        is_interrupted: bool,
        code: &mut impl CodeLookup,
    ) -> Option<Self> {
        let address =
            Address(registers.get(arch.roles().program_counter)?.wrapping_sub((!is_interrupted).into()));
        let point = code.look_up(address)?;
        Some(Self { registers, address, point, stack_floor, is_interrupted, is_guessed: false })
    }

    /// Whether a caller can have this stack pointer, which must rise. It may stay the same in a frame that was
    /// interrupted, because a leaf function on aarch64, and `vfork` on x86-64, keep their return address in a
    /// register.
    #[inline]
    pub fn can_return_to(&self, stack_floor: u64) -> bool {
        stack_floor > self.stack_floor || (stack_floor == self.stack_floor && self.is_interrupted)
    }

    /// Returns where the frame's function begins, if its CFI says so.
    pub fn function_start(&self) -> Option<u64> {
        let Step::Rule(rule) = &self.point.step else { return None };
        self.address.0.checked_sub(rule.offset_in_function?.into())
    }

    pub fn frame_pointer(&self, arch: Arch) -> Option<u64> {
        self.registers.get(arch.roles().frame_pointer)
    }
}

/// Appends an entry whose own stack pointer is unknown, so that only the previous entry's bounds it.
pub fn push_without_stack_pointer(frames: &mut Vec<UserFrame>, location: u32, address: Address) {
    let stack_pointer = frames.last().map_or(0, |frame| frame.stack_pointer);
    frames.push(UserFrame { location, address, stack_pointer });
}
