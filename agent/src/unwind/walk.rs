//! Walks a sample's copy of its stack up to the thread's root. All I/O is behind [`CodeLookup`].
//!
//! A stack that cannot be walked to the root is reported as truncated. It is never completed from an
//! earlier sample, which would be wrong about as often as right.

use perftap_common::recording::frame::Mark;

use super::arch::Arch;
use super::fallback;
use super::state::{FrameRegisters, StackCopy};
use super::step::{FrameRecord, Step};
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

    /// Returns the number of a mark's location.
    #[allow(dead_code, reason = "the unwinder makes no marks yet")]
    fn mark(&mut self, mark: Mark) -> u32;
}

/// What is known about one address of code.
#[derive(Clone, Debug)]
pub struct CodePoint {
    /// The number of the address's location in the recording.
    pub location: u32,
    pub step: Step,
}

/// One entry of an unwound user stack.
#[derive(Clone, Copy, Debug)]
pub struct UserFrame {
    /// The number of the frame's location in the recording.
    pub location: u32,
    /// The instruction that the frame was executing, or 0 for a mark.
    pub address: Address,
    /// The frame's stack pointer, or a lower bound of it. It never falls from one frame to the next.
    pub stack_pointer: u64,
}

/// Appends the sample's user frames, innermost first. Returns whether they reach the root.
pub fn unwind(
    arch: Arch,
    sample: &PerfSample<'_>,
    code: &mut impl CodeLookup,
    frames: &mut Vec<UserFrame>,
) -> bool {
    let roles = arch.roles();
    let mut registers = FrameRegisters::from_sampled(arch, sample.registers.iter());
    let Some(start) = registers.get(roles.stack_pointer) else {
        return copy_call_chain(arch, sample, code, frames);
    };
    let stack = StackCopy { start, bytes: sample.stack };
    let chain = KernelChain { arch, sample, stack: &stack, first_record: registers.get(roles.frame_pointer) };
    // This is the stack pointer, or a lower bound where that is unknown.
    let mut stack_floor = start;
    let mut is_interrupted = true;
    let mut prefetched_to = 0;
    for depth in 0..MAX_FRAMES {
        prefetched_to = stack.prefetch(stack_floor, prefetched_to);
        let pc = registers.get(roles.program_counter).unwrap_or(0);
        // A return address may be past the end of its function, so the call before it is looked up.
        let address = Address(pc.wrapping_sub((!is_interrupted).into()));
        let Some(point) = code.look_up(address) else {
            if depth == 0 {
                frames.push(UserFrame { location: code.unknown_location(), address, stack_pointer: start });
            }
            return false;
        };
        frames.push(UserFrame { location: point.location, address, stack_pointer: stack_floor });
        let fp = registers.get(roles.frame_pointer);
        // This is the caller's lower bound, for the steps that leave its stack pointer unknown.
        let mut caller_floor = stack_floor;
        let caller = match &point.step {
            Step::Root => return true,
            Step::Rule(rule) => rule.apply(arch, &registers, &stack),
            Step::ReturnAddressAt(offset) => fallback::step_by_offset(arch, &registers, &stack, *offset),
            Step::InLinkRegister => fallback::step_by_link_register(arch, &registers),
            Step::FramePointer { if_interrupted: FrameRecord::Absent(offset), .. } if is_interrupted => {
                fallback::step_by_offset(arch, &registers, &stack, *offset)
            }
            Step::FramePointer { if_interrupted: FrameRecord::Uncertain, .. }
                if is_interrupted && is_caller_in_link_register(&point, &registers, &chain, code) =>
            {
                // The function may have moved the stack pointer all the same.
                registers.set(roles.stack_pointer, None);
                fallback::step_by_link_register(arch, &registers)
            }
            Step::FramePointer { null_is_root: true, .. } if depth > 0 && fp == Some(0) => return true,
            Step::FramePointer { .. } => {
                caller_floor = fp.unwrap_or(0).saturating_add(16);
                fallback::step_by_frame_pointer(arch, &registers, &stack, stack_floor)
            }
        };
        let caller_floor = caller.and_then(|caller| caller.get(roles.stack_pointer)).unwrap_or(caller_floor);
        // The stack pointer must rise. It may stay the same in a frame that was interrupted, because a leaf
        // function on aarch64, and `vfork` on x86-64, keep their return address in a register.
        let is_further_out = caller_floor > stack_floor || (caller_floor == stack_floor && is_interrupted);
        let Some(caller) = caller.filter(|_| is_further_out) else {
            // The copy may have run out. The kernel's chain goes further, if it passes through this frame.
            return has_own_record(arch, &point.step, &registers) && chain.continue_from(fp, code, frames);
        };
        is_interrupted = matches!(&point.step, Step::Rule(rule) if rule.is_signal_frame);
        (registers, stack_floor) = (caller, caller_floor);
    }
    false
}

/// Whether an interrupted function of which nothing is known has made no frame record, as a leaf need not.
///
/// With a record, the link register would either equal the record's return address, or be left over from a
/// call that the function has made itself.
fn is_caller_in_link_register(
    point: &CodePoint,
    registers: &FrameRegisters,
    chain: &KernelChain<'_>,
    code: &mut impl CodeLookup,
) -> bool {
    let (arch, roles) = (chain.arch, chain.arch.roles());
    let Some(link) = roles.link_register.and_then(|register| registers.get(register)) else { return false };
    let link = arch.strip_signature(link);
    chain.return_address_in(registers.get(roles.frame_pointer)) != Some(link)
        && code.look_up(Address(link.wrapping_sub(1))).is_some_and(|other| other.location != point.location)
}

/// Whether the frame pointer points to this frame's record, and not to that of a frame further out.
fn has_own_record(arch: Arch, step: &Step, registers: &FrameRegisters) -> bool {
    match step {
        Step::Rule(rule) => rule.has_frame_record(arch, registers),
        _ => step.follows_frame_pointer(arch),
    }
}

/// The kernel's walk by frame pointer, which is not limited to the copy of the stack.
struct KernelChain<'a> {
    arch: Arch,
    sample: &'a PerfSample<'a>,
    stack: &'a StackCopy<'a>,
    /// The address of the frame record at which the walk began.
    first_record: Option<u64>,
}

impl KernelChain<'_> {
    /// Returns the return addresses that the kernel found from the frame record at `record` on. Returns
    /// `None` if its walk did not pass that record, or if the record is not beyond the copy.
    fn beyond_copy(&self, record: u64) -> Option<impl Iterator<Item = u64>> {
        if record < self.stack.start || self.stack.read(record.saturating_add(8)).is_some() {
            return None;
        }
        let next_record = |fp: &u64| self.stack.read(*fp).filter(|next| next > fp);
        let passed = std::iter::successors(self.first_record, next_record).position(|fp| fp == record)?;
        Some(self.sample.user_chain.iter().skip(passed + 1))
    }

    /// Returns the return address in the frame record at `record`.
    fn return_address_in(&self, record: Option<u64>) -> Option<u64> {
        let record = record?;
        let address = self.stack.read(record.checked_add(8)?).or_else(|| self.beyond_copy(record)?.next())?;
        Some(self.arch.strip_signature(address))
    }

    /// Appends the kernel's return addresses from the frame record at `record` on, for as long as each
    /// frame is known to keep a frame pointer. Returns whether they reach the root.
    fn continue_from(
        &self,
        record: Option<u64>,
        code: &mut impl CodeLookup,
        frames: &mut Vec<UserFrame>,
    ) -> bool {
        let Some(return_addresses) = record.and_then(|record| self.beyond_copy(record)) else { return false };
        for address in return_addresses {
            let call = Address(self.arch.strip_signature(address).wrapping_sub(1));
            let Some(point) = code.look_up(call) else { break };
            frames.push(UserFrame {
                location: point.location,
                address: call,
                stack_pointer: record.unwrap_or(0),
            });
            if !point.step.follows_frame_pointer(self.arch) {
                return matches!(point.step, Step::Root);
            }
        }
        false
    }
}

/// Appends the kernel's walk by frame pointer, which is all that a sample without registers has.
/// Returns whether it reaches the root with no frame missing.
fn copy_call_chain(
    arch: Arch,
    sample: &PerfSample<'_>,
    code: &mut impl CodeLookup,
    frames: &mut Vec<UserFrame>,
) -> bool {
    let mut has_skipped_a_caller = false;
    for (depth, address) in sample.user_chain.iter().enumerate() {
        let address = Address(arch.strip_signature(address).wrapping_sub((depth > 0).into()));
        let Some(point) = code.look_up(address) else { break };
        frames.push(UserFrame { location: point.location, address, stack_pointer: 0 });
        if matches!(point.step, Step::Root) {
            return !has_skipped_a_caller;
        }
        has_skipped_a_caller |= !point.step.follows_frame_pointer(arch);
    }
    false
}
