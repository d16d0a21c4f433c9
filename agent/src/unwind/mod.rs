//! Walks a sample's copy of its stack to the thread's root. Pure, but for what [`Code`] looks up.
//!
//! A stack that cannot be walked to the end is reported as cut. It is never completed from an
//! earlier sample, which would be wrong about as often as right.

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(not(target_arch = "x86_64"), path = "other.rs")]
mod arch;
pub mod image;
mod index;
mod rule;

#[cfg(all(test, target_arch = "x86_64"))]
mod tests;

use std::sync::Arc;

use perftap_common::recording::frame::FileOffset;

use crate::code::Address;
use crate::perf::record::Sample;
pub use arch::REGISTER_MASK;
use arch::{FRAME_POINTER, PROGRAM_COUNTER, REGISTER_COUNT, STACK_POINTER};
use image::Image;
pub use index::Index;
use rule::{Finding, Rule};

/// The most that fit the largest copy of a stack, unless a signal frame leads in circles.
const MOST_FRAMES: usize = 4096;

/// Another CPU wrote the stack, and each frame's place depends on the last, so misses would add up.
const FETCH_AHEAD_BYTES: usize = 1024;
const CACHE_LINE_BYTES: usize = 64;

/// The code of the sampled process.
pub trait Code {
    /// `None` where no code is known to be.
    fn place(&mut self, address: Address) -> Option<Place>;
    /// The location that stands for such an address.
    fn unknown(&mut self) -> u32;
}

#[derive(Clone, Debug)]
pub struct Place {
    pub location: u32,
    pub step: Step,
}

/// How to get from a frame at some address to its caller.
#[derive(Clone, Debug)]
pub enum Step {
    Root,
    Rule(Arc<Rule>),
    /// The return address is this far above the stack pointer.
    Depth(u64),
    FramePointer {
        /// What to do instead if the thread was stopped at this very instruction.
        unframed_depth: Option<u64>,
        /// In a module with no unwind entries at all, as Go makes, a null frame pointer is the root.
        null_is_root: bool,
    },
}

impl Step {
    pub fn frame_pointer() -> Self {
        Self::FramePointer { unframed_depth: None, null_is_root: false }
    }

    pub fn python_stub(within: u64, length: u32) -> Self {
        Self::Depth(arch::python_stub_depth(within, length))
    }

    pub fn at(image: &Image, offset: FileOffset) -> Self {
        let Some(address) = image.link_address(offset) else { return Self::frame_pointer() };
        let entry = image.index.as_ref().and_then(|index| index.entry(image, address));
        let is_entry_point =
            image.entry().0 != 0 && address.0.wrapping_sub(image.entry().0) < arch::ENTRY_BYTES;
        match entry.and_then(|entry| Finding::at(&entry, address)) {
            Some(Finding::Rule(rule)) => Self::Rule(Arc::new(rule)),
            Some(Finding::Root) => Self::Root,
            None if is_entry_point => Self::Root,
            None => Self::FramePointer {
                unframed_depth: image
                    .read(address, arch::INSTRUCTION_BYTES)
                    .and_then(|code| arch::unframed_depth(&code)),
                null_is_root: image.index.is_none(),
            },
        }
    }

    fn follows_frame_pointer(&self) -> bool {
        match self {
            Self::FramePointer { .. } => true,
            Self::Rule(rule) => arch::follows_frame_pointer(rule),
            Self::Root | Self::Depth(_) => false,
        }
    }
}

/// By DWARF's numbers; `None` where a value is not known.
#[derive(Clone, Copy, Debug, Default)]
pub struct Registers([Option<u64>; REGISTER_COUNT]);

impl Registers {
    fn get(&self, register: usize) -> Option<u64> {
        *self.0.get(register)?
    }

    fn set(&mut self, register: usize, value: Option<u64>) {
        self.0.get_mut(register).into_iter().for_each(|slot| *slot = value);
    }

    fn with_pc(mut self, pc: u64) -> Option<Self> {
        self.set(PROGRAM_COUNTER, Some(pc));
        self.get(STACK_POINTER).map(|_| self)
    }
}

/// The copy of the stack, from the stack pointer upwards.
pub struct Stack<'a> {
    start: u64,
    bytes: &'a [u8],
}

impl Stack<'_> {
    fn read(&self, address: u64) -> Option<u64> {
        let at = usize::try_from(address.checked_sub(self.start)?).ok()?;
        self.bytes.get(at..)?.first_chunk().copied().map(u64::from_ne_bytes)
    }

    /// Asks for the bytes above `address`, but not for the first `fetched`. Returns where they end.
    fn fetch_ahead(&self, address: Option<u64>, fetched: usize) -> usize {
        let from = address.map_or(0, |address| address.wrapping_sub(self.start) as usize);
        let to = from.saturating_add(FETCH_AHEAD_BYTES).min(self.bytes.len());
        let wanted = self.bytes.get(from.max(fetched)..to).unwrap_or_default();
        wanted.iter().step_by(CACHE_LINE_BYTES).for_each(arch::prefetch);
        to
    }
}

/// Appends the sample's user frames, innermost first. Returns whether they reach the root.
pub fn unwind(sample: &Sample<'_>, code: &mut impl Code, frames: &mut Vec<u32>) -> bool {
    let mut registers = Registers::default();
    arch::SAMPLED_ORDER
        .into_iter()
        .zip(sample.registers.iter())
        .for_each(|(at, value)| registers.set(at, Some(value)));
    let (Some(start), Some(mut pc)) = (registers.get(STACK_POINTER), registers.get(PROGRAM_COUNTER)) else {
        return follow_chain(sample, code, frames);
    };
    let stack = Stack { start, bytes: sample.stack };
    let first_frame_pointer = registers.get(FRAME_POINTER);
    let (mut is_after_call, mut fetched) = (false, 0);
    for depth in 0..MOST_FRAMES {
        fetched = stack.fetch_ahead(registers.get(STACK_POINTER), fetched);
        let Some(place) = code.place(Address(pc.wrapping_sub(is_after_call.into()))) else {
            frames.extend((depth == 0).then(|| code.unknown()));
            return false;
        };
        frames.push(place.location);
        let caller = match &place.step {
            Step::Root => return true,
            Step::Rule(rule) => rule.apply(&registers, &stack),
            Step::Depth(depth) => arch::step_by_depth(&registers, &stack, *depth),
            Step::FramePointer { unframed_depth: Some(depth), .. } if !is_after_call => {
                arch::step_by_depth(&registers, &stack, *depth)
            }
            Step::FramePointer { null_is_root: true, .. }
                if depth > 0 && registers.get(FRAME_POINTER) == Some(0) =>
            {
                return true;
            }
            Step::FramePointer { .. } => arch::step_by_frame_pointer(&registers, &stack),
        };
        // Equal pointers are allowed once: vfork holds its return address in a register.
        let has_climbed = |caller: &Registers| {
            let (from, to) = (registers.get(STACK_POINTER), caller.get(STACK_POINTER));
            to > from || (to == from && depth == 0)
        };
        let Some(caller) = caller.filter(has_climbed) else {
            let passed = links_to(registers.get(FRAME_POINTER), first_frame_pointer, &stack);
            let rest = passed
                .filter(|_| place.step.follows_frame_pointer())
                .map(|n| sample.user_chain.iter().skip(n + 1));
            return rest.is_some_and(|rest| splice(rest, code, frames));
        };
        is_after_call = !matches!(&place.step, Step::Rule(rule) if rule.is_signal_frame);
        registers = caller;
        pc = registers.get(PROGRAM_COUNTER).unwrap_or(0);
    }
    false
}

/// How many frame records the kernel's walk passed before it came to `target`, if it came there
/// and our copy does not hold that record.
fn links_to(target: Option<u64>, first: Option<u64>, stack: &Stack<'_>) -> Option<usize> {
    let target =
        target.filter(|target| *target >= stack.start && stack.read(target.saturating_add(8)).is_none())?;
    std::iter::successors(first, |fp| stack.read(*fp).filter(|next| next > fp)).position(|fp| fp == target)
}

/// Goes on along the kernel's chain for as long as each frame is known to keep a frame pointer.
fn splice(returns: impl Iterator<Item = u64>, code: &mut impl Code, frames: &mut Vec<u32>) -> bool {
    for address in returns {
        let Some(place) = code.place(Address(address.wrapping_sub(1))) else { break };
        frames.push(place.location);
        if !place.step.follows_frame_pointer() {
            return matches!(place.step, Step::Root);
        }
    }
    false
}

/// With no registers there is only the kernel's walk by frame pointer.
fn follow_chain(sample: &Sample<'_>, code: &mut impl Code, frames: &mut Vec<u32>) -> bool {
    for (depth, address) in sample.user_chain.iter().enumerate() {
        let Some(place) = code.place(Address(address.wrapping_sub((depth > 0).into()))) else { break };
        frames.push(place.location);
        if matches!(place.step, Step::Root) {
            return true;
        }
    }
    false
}
