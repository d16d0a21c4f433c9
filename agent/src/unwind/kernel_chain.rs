//! Uses the kernel's walk by frame pointer, which is not limited to the copy of the stack.

use super::arch::Arch;
use super::frame::{UserFrame, push_without_stack_pointer};
use super::lookup::CodeLookup;
use super::state::StackCopy;
use super::step::Step;
use crate::perf::ring_bytes::Words;
use crate::proc::Address;

pub struct KernelChain<'a> {
    pub arch: Arch,
    /// The sampled instruction, followed by the return addresses.
    pub addresses: Words<'a>,
    pub stack: &'a StackCopy<'a>,
    /// The address of the frame record at which the walk began.
    pub first_record: Option<u64>,
}

impl KernelChain<'_> {
    /// Returns the position in the chain of the return address in the frame record at `record`. Returns `None`
    /// if the kernel's walk did not pass that record, or if the copy holds it.
    pub fn position_of(&self, record: u64) -> Option<usize> {
        if self.stack.read(record.saturating_add(8)).is_some() {
            return None;
        }
        let mut passed = self.first_record?;
        for position in 1..self.addresses.0.len() {
            if passed == record {
                return Some(position);
            }
            passed = self.stack.read(passed)?;
        }
        None
    }

    /// Returns the return address in the frame record at `record`.
    pub fn return_address_in(&self, record: Option<u64>) -> Option<u64> {
        let record = record?;
        let in_chain = || self.addresses.get(self.position_of(record)?);
        let address = self.stack.read(record.checked_add(8)?).or_else(in_chain)?;
        Some(self.arch.strip_signature(address))
    }

    /// Returns the step of the caller whose return address is at `position`.
    pub fn step_at(&self, position: usize, code: &mut impl CodeLookup) -> Option<Step> {
        let address = self.arch.strip_signature(self.addresses.get(position)?);
        Some(code.look_up(Address(address.wrapping_sub(1)))?.step)
    }

    /// Appends the return addresses from `position` on, for as long as each frame is known to keep a frame
    /// pointer. None of those frames is below `stack_floor`. Returns whether they reach the root.
    pub fn continue_from(
        &self,
        position: usize,
        stack_floor: u64,
        code: &mut impl CodeLookup,
        frames: &mut Vec<UserFrame>,
    ) -> bool {
        for address in self.addresses.iter().skip(position) {
            let address = Address(self.arch.strip_signature(address).wrapping_sub(1));
            let Some(point) = code.look_up(address) else { break };
            frames.push(UserFrame { location: point.location, address, stack_pointer: stack_floor });
            if !point.step.follows_frame_pointer(self.arch) {
                return matches!(point.step, Step::Root);
            }
        }
        false
    }
}

/// Appends the whole chain, which is all that a sample without registers has. Returns whether it reaches the
/// root with no frame missing.
pub fn copy(
    arch: Arch,
    addresses: Words<'_>,
    code: &mut impl CodeLookup,
    frames: &mut Vec<UserFrame>,
) -> bool {
    let mut has_skipped_a_caller = false;
    for (depth, address) in addresses.iter().enumerate() {
        let address = Address(arch.strip_signature(address).wrapping_sub((depth > 0).into()));
        let Some(point) = code.look_up(address) else { break };
        push_without_stack_pointer(frames, point.location, address);
        if matches!(point.step, Step::Root) {
            return !has_skipped_a_caller;
        }
        has_skipped_a_caller |= !point.step.follows_frame_pointer(arch);
    }
    false
}
