//! Walks a sample's copy of its stack up to the thread's root.
//!
//! A stack that cannot be walked to the root ends in a mark that says why. It is never completed from an
//! earlier sample, which would be wrong about as often as right.

use perftap_common::process::Pid;
use perftap_common::recording::frame::{CutCause, Mark};

use super::arch::Arch;
use super::caller::{End, OwnRecord, Thread};
use super::frame::{Frame, MAX_FRAMES, UserFrame, push_without_stack_pointer};
use super::goroutine::GoroutineStack;
use super::kernel_chain::{self, KernelChain};
use super::lookup::CodeLookup;
use super::state::{FrameRegisters, StackCopy};
use super::step::Step;
use super::{fallback, plain_walk, scan};
use crate::perf::record::PerfSample;
use crate::perf::ring_bytes::Words;
use crate::proc::Address;
use crate::proc::system_call::BlockedRegisters;

/// Appends the sample's user frames, innermost first. Fails if they do not reach the root.
pub fn unwind(
    arch: Arch,
    sample: &PerfSample<'_>,
    code: &mut impl CodeLookup,
    frames: &mut Vec<UserFrame>,
) -> Result<(), CutCause> {
    let result = walk_sample(arch, sample, code, frames);
    mark_if_cut(result, code, frames)
}

/// Does the same for a blocked thread. `stack` is a copy from its stack pointer upwards.
pub fn unwind_blocked(
    arch: Arch,
    pid: Pid,
    blocked: &BlockedRegisters,
    stack: &[u8],
    code: &mut impl CodeLookup,
    frames: &mut Vec<UserFrame>,
) -> Result<(), CutCause> {
    let mut registers = FrameRegisters::default();
    registers.set(arch.roles().stack_pointer, Some(blocked.stack_pointer));
    registers.set(arch.roles().program_counter, Some(blocked.program_counter));
    // On x86-64, `vfork` keeps its return address in `rdi`, which is the first argument's register.
    if let (Arch::X86_64, Some(call)) = (arch, &blocked.call) {
        registers.set(5, Some(call.arguments[0]));
    }
    let first = Frame::new(arch, registers, blocked.stack_pointer, true, code).ok_or(CutCause::NoRule)?;
    let stack = &StackCopy::new(blocked.stack_pointer, stack);
    let chain = KernelChain { arch, addresses: Words::default(), stack, first_record: None };
    let thread = Thread { arch, pid, stack, chain, is_blocked: true, may_have_plain_callers: true };
    let result = walk(&thread, first, code, frames);
    mark_if_cut(result, code, frames)
}

fn mark_if_cut(
    result: Result<(), CutCause>,
    code: &mut impl CodeLookup,
    frames: &mut Vec<UserFrame>,
) -> Result<(), CutCause> {
    if let Err(cause) = result
        && !frames.is_empty()
    {
        push_mark(Mark::Cut(cause), code, frames);
    }
    result
}

fn push_mark(mark: Mark, code: &mut impl CodeLookup, frames: &mut Vec<UserFrame>) {
    push_without_stack_pointer(frames, code.mark(mark), Address(0));
}

fn walk_sample(
    arch: Arch,
    sample: &PerfSample<'_>,
    code: &mut impl CodeLookup,
    frames: &mut Vec<UserFrame>,
) -> Result<(), CutCause> {
    let roles = arch.roles();
    let registers = FrameRegisters::from_sampled(arch, sample.registers.iter());
    let Some(start) = registers.get(roles.stack_pointer) else {
        return kernel_chain::copy(arch, sample.user_chain, code, frames)
            .then_some(())
            .ok_or(CutCause::StackCopy);
    };
    let address = Address(registers.get(roles.program_counter).unwrap_or(0));
    let stack = &StackCopy::new(start, sample.stack);
    let Err(not_plain) = plain_walk::append_frames(arch, address, &registers, stack, code, frames) else {
        return Ok(());
    };
    let Some(first) = Frame::new(arch, registers, start, true, code) else {
        frames.push(UserFrame { location: code.unknown_location(), address, stack_pointer: start });
        return Err(CutCause::NoRule);
    };
    let chain =
        KernelChain { arch, addresses: sample.user_chain, stack, first_record: first.frame_pointer(arch) };
    let may_have_plain_callers = not_plain.is_first_step;
    let thread =
        Thread { arch, pid: sample.task.pid, stack, chain, is_blocked: false, may_have_plain_callers };
    walk(&thread, first, code, frames)
}

/// Appends `frame` and its callers.
fn walk(
    thread: &Thread<'_>,
    mut frame: Frame,
    code: &mut impl CodeLookup,
    frames: &mut Vec<UserFrame>,
) -> Result<(), CutCause> {
    let mut prefetched_to = 0;
    for depth in 0..MAX_FRAMES {
        prefetched_to = thread.stack.prefetch(frame.stack_floor, prefetched_to);
        // A goroutine's stack can lie below the stack on which its thread runs C.
        let stack_pointer = frames.last().map_or(0, |callee| callee.stack_pointer).max(frame.stack_floor);
        if frame.is_guessed {
            frames.push(UserFrame { location: code.mark(Mark::Guessed), address: Address(0), stack_pointer });
        }
        // The innermost frame is often the only one that is not plain, since it may be a leaf or be in its prologue.
        if depth == 1
            && thread.may_have_plain_callers
            && plain_walk::append_frames(
                thread.arch,
                frame.address,
                &frame.registers,
                thread.stack,
                code,
                frames,
            )
            .is_ok()
        {
            return Ok(());
        }
        frames.push(UserFrame { location: frame.point.location, address: frame.address, stack_pointer });
        frame = match thread.caller_of(&frame, depth == 0, code) {
            Ok(caller) => caller,
            Err(End::Root) => return Ok(()),
            Err(End::Cut { cause: CutCause::NoRule, .. })
                if thread.is_blocked && frame.frame_pointer(thread.arch).is_none() =>
            {
                return continue_by_scan(thread, &frame, code, frames);
            }
            Err(End::Cut { cause, own_record }) => {
                return continue_beyond_copy(thread, &frame, cause, own_record, code, frames);
            }
        };
    }
    Err(CutCause::BadRule)
}

/// Appends the first of the possible callers of `last` that leads to the root, and its own callers.
fn continue_by_scan(
    thread: &Thread<'_>,
    last: &Frame,
    code: &mut impl CodeLookup,
    frames: &mut Vec<UserFrame>,
) -> Result<(), CutCause> {
    let callers = scan::possible_callers(thread, last, code);
    let mut cause = if thread.stack.was_exceeded.get() { CutCause::StackCopy } else { CutCause::NoRule };
    // Every candidate has a frame pointer, so no second scan is needed.
    let thread = Thread { is_blocked: false, chain: KernelChain { ..thread.chain }, ..*thread };
    let length = frames.len();
    for caller in callers {
        match walk(&thread, caller, code, frames) {
            Ok(()) => return Ok(()),
            Err(CutCause::StackCopy) => cause = CutCause::StackCopy,
            Err(_) => {}
        }
        frames.truncate(length);
    }
    Err(cause)
}

/// Appends the callers of the last frame that the copy has given, if its frame pointer leads to them.
fn continue_beyond_copy(
    thread: &Thread<'_>,
    last: &Frame,
    cause: CutCause,
    own_record: OwnRecord,
    code: &mut impl CodeLookup,
    frames: &mut Vec<UserFrame>,
) -> Result<(), CutCause> {
    let is_stack_switch = matches!(last.point.step, Step::GoStackSwitch { .. });
    let is_usable =
        |record: &u64| is_stack_switch || (own_record != OwnRecord::No && *record >= thread.stack.start);
    let record = last.frame_pointer(thread.arch).filter(is_usable).ok_or(cause)?;
    let length = frames.len();
    let cause = if let Some(position) = thread.chain.position_of(record) {
        let is_guessed = match own_record {
            OwnRecord::Yes => false,
            OwnRecord::Assumed => thread
                .chain
                .step_at(position, code)
                .is_some_and(|caller| caller.may_be_skipped_to(thread.arch)),
            OwnRecord::No => true,
        };
        if is_guessed {
            push_mark(Mark::Guessed, code, frames);
        }
        let first_caller = frames.len();
        let stack_floor = frames.last().map_or(0, |callee| callee.stack_pointer).max(record);
        if thread.chain.continue_from(position, stack_floor, code, frames) {
            return Ok(());
        }
        if frames.len() > first_caller {
            return Err(CutCause::StackCopy);
        }
        cause
    } else if is_stack_switch && walk_goroutine(thread, record, code, frames).is_some() {
        return Ok(());
    } else {
        cause
    };
    frames.truncate(length);
    Err(cause)
}

/// Appends the Go callers of C code, from the goroutine's stack as it is now. Returns `None` unless they reach
/// the root.
fn walk_goroutine(
    thread: &Thread<'_>,
    record: u64,
    code: &mut impl CodeLookup,
    frames: &mut Vec<UserFrame>,
) -> Option<()> {
    let (arch, pid) = (thread.arch, thread.pid);
    // The walk of a stack that was read late has no chain, and must not read a third stack.
    thread.chain.first_record?;
    let [.., outermost_in_c, _stack_switch] = frames[..] else { return None };
    let goroutine = GoroutineStack::read(record, outermost_in_c.address, code)?;
    let stack = &StackCopy::new(goroutine.start, &goroutine.bytes);
    let mut registers = FrameRegisters::default();
    registers.set(arch.roles().frame_pointer, Some(record));
    let registers = fallback::step_by_frame_pointer(arch, &registers, stack, record)?;
    let first = Frame::new(arch, registers, record.checked_add(16)?, false, code)?;
    let chain = KernelChain { arch, addresses: Words::default(), stack, first_record: None };
    let thread = Thread { arch, pid, stack, chain, is_blocked: false, may_have_plain_callers: false };
    walk(&thread, Frame { is_guessed: true, ..first }, code, frames).ok()
}
