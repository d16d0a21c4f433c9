//! Walks a sample's copy of its stack up to the thread's root. All I/O is behind [`CodeLookup`].
//!
//! A stack that cannot be walked to the root is reported as truncated. It is never completed from an
//! earlier sample, which would be wrong about as often as right.

use super::arch::{FRAME_POINTER, PROGRAM_COUNTER, STACK_POINTER};
use super::fallback;
use super::state::{FrameRegisters, StackCopy};
use super::step::Step;
use crate::perf::record::PerfSample;
use crate::proc::Address;

/// The largest copy of a stack holds fewer frames than this, unless a signal frame leads into a loop.
const MAX_FRAMES: usize = 4096;

/// Tells the unwinder what code is at an address of the sampled process.
pub trait CodeLookup {
    /// Returns `None` if no code is known to be at `address`.
    fn look_up(&mut self, address: Address) -> Option<CodePoint>;

    /// Returns the number of the location that stands for every such address.
    fn unknown_location(&mut self) -> u32;
}

/// What is known about one address of code.
#[derive(Clone, Debug)]
pub struct CodePoint {
    /// The number of the address's location in the recording.
    pub location: u32,
    pub step: Step,
}

/// Appends the locations of the sample's user frames, innermost first. Returns whether they reach the root.
pub fn unwind(sample: &PerfSample<'_>, code: &mut impl CodeLookup, frames: &mut Vec<u32>) -> bool {
    let mut registers = FrameRegisters::from_sampled(sample.registers.iter());
    let (Some(start), Some(mut pc)) = (registers.get(STACK_POINTER), registers.get(PROGRAM_COUNTER)) else {
        return copy_call_chain(sample, code, frames);
    };
    let stack = StackCopy { start, bytes: sample.stack };
    let first_frame_pointer = registers.get(FRAME_POINTER);
    let mut is_return_address = false;
    let mut prefetched_to = 0;
    for depth in 0..MAX_FRAMES {
        prefetched_to = stack.prefetch(registers.get(STACK_POINTER), prefetched_to);
        // A return address may be past the end of its function, so the call before it is looked up.
        let Some(point) = code.look_up(Address(pc.wrapping_sub(is_return_address.into()))) else {
            if depth == 0 {
                frames.push(code.unknown_location());
            }
            return false;
        };
        frames.push(point.location);
        let caller = match &point.step {
            Step::Root => return true,
            Step::Rule(rule) => rule.apply(&registers, &stack),
            Step::ReturnAddressAt(offset) => fallback::step_by_offset(&registers, &stack, *offset),
            Step::FramePointer { offset_if_interrupted: Some(offset), .. } if !is_return_address => {
                fallback::step_by_offset(&registers, &stack, *offset)
            }
            Step::FramePointer { null_is_root: true, .. }
                if depth > 0 && registers.get(FRAME_POINTER) == Some(0) =>
            {
                return true;
            }
            Step::FramePointer { .. } => fallback::step_by_frame_pointer(&registers, &stack),
        };
        // The stack pointer must rise. It may stay the same in the innermost frame, because `vfork`
        // keeps its return address in a register.
        let is_further_out = |caller: &FrameRegisters| {
            let (from, to) = (registers.get(STACK_POINTER), caller.get(STACK_POINTER));
            to > from || (to == from && depth == 0)
        };
        let Some(caller) = caller.filter(is_further_out) else {
            // The copy may have run out. The kernel's chain goes further, if it passes through this frame.
            return match count_records_before(registers.get(FRAME_POINTER), first_frame_pointer, &stack) {
                Some(records) if point.step.follows_frame_pointer() => {
                    continue_along_chain(sample.user_chain.iter().skip(records + 1), code, frames)
                }
                _ => false,
            };
        };
        is_return_address = !matches!(&point.step, Step::Rule(rule) if rule.is_signal_frame);
        registers = caller;
        pc = registers.get(PROGRAM_COUNTER).unwrap_or(0);
    }
    false
}

/// Returns how many frame records the kernel's walk from `first` passed before it reached `target`.
/// Returns `None` if it did not reach it, or if the record at `target` is not beyond the copy.
fn count_records_before(target: Option<u64>, first: Option<u64>, stack: &StackCopy<'_>) -> Option<usize> {
    let target = target?;
    if target < stack.start || stack.read(target.saturating_add(8)).is_some() {
        return None;
    }
    std::iter::successors(first, |fp| stack.read(*fp).filter(|next| next > fp)).position(|fp| fp == target)
}

/// Appends the kernel's return addresses for as long as each frame is known to keep a frame pointer.
/// Returns whether they reach the root.
fn continue_along_chain(
    return_addresses: impl Iterator<Item = u64>,
    code: &mut impl CodeLookup,
    frames: &mut Vec<u32>,
) -> bool {
    for address in return_addresses {
        let Some(point) = code.look_up(Address(address.wrapping_sub(1))) else { break };
        frames.push(point.location);
        if !point.step.follows_frame_pointer() {
            return matches!(point.step, Step::Root);
        }
    }
    false
}

/// Appends the kernel's walk by frame pointer, which is all that a sample without registers has.
/// Returns whether it reaches the root.
fn copy_call_chain(sample: &PerfSample<'_>, code: &mut impl CodeLookup, frames: &mut Vec<u32>) -> bool {
    for (depth, address) in sample.user_chain.iter().enumerate() {
        let Some(point) = code.look_up(Address(address.wrapping_sub((depth > 0).into()))) else { break };
        frames.push(point.location);
        if matches!(point.step, Step::Root) {
            return true;
        }
    }
    false
}
