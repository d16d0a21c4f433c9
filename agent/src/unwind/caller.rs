//! Finds a frame's caller, in the way that the frame's step names and then in the ways that remain.

use perftap_common::process::Pid;
use perftap_common::recording::frame::CutCause;

use super::arch::Arch;
use super::frame::Frame;
use super::kernel_chain::KernelChain;
use super::lookup::CodeLookup;
use super::rule::{Cfa, Rule};
use super::state::{FrameRegisters, StackCopy};
use super::step::{FrameRecord, Step};
use super::{fallback, inferences};
use crate::proc::Address;

/// The reason why a frame has no caller in the copy of the stack.
pub enum End {
    Root,
    Cut { cause: CutCause, own_record: OwnRecord },
}

/// Whether the frame pointer points to a frame's own record, and not to that of a frame further out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OwnRecord {
    Yes,
    Assumed,
    No,
}

impl From<bool> for OwnRecord {
    fn from(has_own_record: bool) -> Self {
        if has_own_record { Self::Yes } else { Self::No }
    }
}

/// What the steps of one sample have in common.
pub struct Thread<'a> {
    pub arch: Arch,
    pub pid: Pid,
    pub stack: &'a StackCopy<'a>,
    pub chain: KernelChain<'a>,
    /// Whether the walk has begun with only the registers that `/proc` shows of a blocked thread.
    pub is_blocked: bool,
    /// This is false if a plain walk is known to fail beyond the innermost frame.
    pub may_have_plain_callers: bool,
}

impl Thread<'_> {
    #[inline]
    pub fn caller_of(&self, frame: &Frame, is_first: bool, code: &mut impl CodeLookup) -> Result<Frame, End> {
        let (arch, registers) = (self.arch, &frame.registers);
        self.stack.was_exceeded.set(false);
        let caller = match &frame.point.step {
            Step::Root => return Err(End::Root),
            Step::Rule(rule) => return self.by_rule(frame, rule, code),
            Step::FramePointer { .. } => return self.without_rule(frame, is_first, code),
            Step::ReturnAddressAt(offset) | Step::GoFrame(offset) => {
                fallback::step_by_offset(arch, registers, self.stack, *offset)
            }
            Step::InLinkRegister => fallback::step_by_link_register(arch, registers),
            Step::GoStackSwitch { has_record } => {
                let caller = self
                    .by_frame_pointer(frame, code)
                    .map(|caller| Frame { is_guessed: !has_record, ..caller });
                return caller
                    .ok_or(End::Cut { cause: CutCause::OtherStack, own_record: (*has_record).into() });
            }
        };
        self.check(frame, caller, false, code).ok_or_else(|| {
            let has_own_record = match frame.point.step {
                Step::GoFrame(bytes) => {
                    frame.frame_pointer(arch) == frame.stack_floor.wrapping_add(bytes).checked_sub(8)
                }
                _ => frame.point.step.follows_frame_pointer(arch),
            };
            End::Cut {
                cause: self.cause_unless_beyond_copy(CutCause::BadRule),
                own_record: has_own_record.into(),
            }
        })
    }

    /// Returns the frame that a step has led to, if it is further out and in known code.
    #[inline]
    fn check(
        &self,
        frame: &Frame,
        caller: Option<FrameRegisters>,
        is_interrupted: bool,
        code: &mut impl CodeLookup,
    ) -> Option<Frame> {
        let caller = caller?;
        let stack_floor = caller.get(self.arch.roles().stack_pointer).unwrap_or(frame.stack_floor);
        frame
            .can_return_to(stack_floor)
            .then(|| Frame::new(self.arch, caller, stack_floor, is_interrupted, code))?
    }

    fn cause_unless_beyond_copy(&self, cause: CutCause) -> CutCause {
        if self.stack.was_exceeded.get() { CutCause::StackCopy } else { cause }
    }

    #[inline]
    fn by_rule(&self, frame: &Frame, rule: &Rule, code: &mut impl CodeLookup) -> Result<Frame, End> {
        // A function that never moves the stack pointer makes no call, so for a caller even a guess is better.
        if rule.is_from_empty_entry
            && let Some(outcome) = self.by_instructions(frame, code)
            && !outcome.as_ref().is_ok_and(|caller| caller.is_guessed && frame.is_interrupted)
        {
            return outcome;
        }
        let registers = rule.apply(self.arch, &frame.registers, self.stack);
        if registers.is_none()
            && let Some(caller) = self.by_prologue(frame, code)
        {
            return Ok(caller);
        }
        // A rule that gives nothing needs a register that an earlier step has lost.
        let cause = if registers.is_some() { CutCause::BadRule } else { CutCause::NoRule };
        if let Some(caller) = self.check(frame, registers, rule.is_signal_frame, code) {
            return Ok(caller);
        }
        let cause = self.cause_unless_beyond_copy(cause);
        // Inline assembly can move the stack pointer without telling the compiler.
        if cause != CutCause::StackCopy
            && let Some(Ok(caller)) = self.by_instructions(frame, code)
        {
            return Ok(caller);
        }
        Err(End::Cut { cause, own_record: rule.has_frame_record(self.arch, &frame.registers).into() })
    }

    /// Steps out of a blocked thread's frame of a fixed size, whose frame pointer no callee has saved.
    fn by_prologue(&self, frame: &Frame, code: &mut impl CodeLookup) -> Option<Frame> {
        if !self.is_blocked
            || self.arch != Arch::X86_64
            || frame.is_interrupted
            || frame.frame_pointer(self.arch).is_some()
        {
            return None;
        }
        let size = inferences::frame_size(self.pid, frame, code).filter(|size| size.is_fixed)?;
        let caller = self.by_record_at(frame, frame.stack_floor.checked_add(size.bytes)?, code)?;
        inferences::is_return_address(self.pid, &caller, code).then_some(caller)
    }

    /// Returns the caller that a frame has if its frame pointer is `record`.
    pub fn by_record_at(&self, frame: &Frame, record: u64, code: &mut impl CodeLookup) -> Option<Frame> {
        let mut registers = frame.registers;
        registers.set(self.arch.roles().frame_pointer, Some(record));
        match &frame.point.step {
            Step::Rule(rule) if self.arch == Arch::X86_64 => {
                self.check(frame, rule.apply(self.arch, &registers, self.stack), false, code)
            }
            _ => self.by_frame_pointer(&Frame { registers, point: frame.point.clone(), ..*frame }, code),
        }
    }

    fn without_rule(&self, frame: &Frame, is_first: bool, code: &mut impl CodeLookup) -> Result<Frame, End> {
        if let Some(result) = self.by_instructions(frame, code) {
            return result;
        }
        let (arch, mut registers) = (self.arch, frame.registers);
        self.stack.was_exceeded.set(false);
        let (caller, own_record) = match frame.point.step {
            Step::FramePointer { if_interrupted: FrameRecord::Absent(offset), .. }
                if frame.is_interrupted =>
            {
                let caller = fallback::step_by_offset(arch, &registers, self.stack, offset);
                (self.check(frame, caller, false, code), OwnRecord::No)
            }
            Step::FramePointer { if_interrupted: FrameRecord::Uncertain, .. }
                if frame.is_interrupted && self.is_caller_in_link_register(frame, code) =>
            {
                // The function may have moved the stack pointer all the same.
                registers.set(arch.roles().stack_pointer, None);
                (
                    self.check(frame, fallback::step_by_link_register(arch, &registers), false, code),
                    OwnRecord::No,
                )
            }
            Step::FramePointer { null_is_root: true, .. }
                if !is_first && frame.frame_pointer(arch) == Some(0) =>
            {
                return Err(End::Root);
            }
            _ => (self.by_assumed_frame_pointer(frame, code), OwnRecord::Assumed),
        };
        caller.ok_or_else(|| End::Cut { cause: self.cause_unless_beyond_copy(CutCause::NoRule), own_record })
    }

    /// Steps by the rule that the instructions of x86-64 give. Returns `None` if they give none that holds.
    fn by_instructions(&self, frame: &Frame, code: &mut impl CodeLookup) -> Option<Result<Frame, End>> {
        if self.arch != Arch::X86_64 {
            return None;
        }
        let inference = inferences::infer(self.pid, frame, code)?;
        let has_own_record = match inference.rule.cfa {
            Cfa::Offset { register, offset } => {
                let record = frame.registers.get(register)?.wrapping_add_signed(offset - 16);
                frame.frame_pointer(self.arch) == Some(record)
            }
            Cfa::Expression(_) => false,
        };
        let registers = inference.rule.apply(self.arch, &frame.registers, self.stack);
        let Some(mut caller) = self.check(frame, registers, false, code) else {
            if !self.stack.was_exceeded.get() {
                return None;
            }
            // A rule that is not proved may be another function's, so it must not outweigh a frame record.
            let caller = if inference.is_proved { None } else { self.by_assumed_frame_pointer(frame, code) };
            return Some(
                caller.ok_or(End::Cut { cause: CutCause::StackCopy, own_record: has_own_record.into() }),
            );
        };
        // A frame pointer that leads to the same caller confirms the rule.
        caller.is_guessed = !inference.is_proved && !has_own_record;
        (has_own_record || inferences::is_return_address(self.pid, &caller, code)).then_some(Ok(caller))
    }

    fn by_frame_pointer(&self, frame: &Frame, code: &mut impl CodeLookup) -> Option<Frame> {
        let registers =
            fallback::step_by_frame_pointer(self.arch, &frame.registers, self.stack, frame.stack_floor)?;
        // On aarch64 the record can be anywhere in its frame, so this is only a lower bound there.
        let stack_floor = frame.frame_pointer(self.arch)?.saturating_add(16);
        frame
            .can_return_to(stack_floor)
            .then(|| Frame::new(self.arch, registers, stack_floor, false, code))?
    }

    fn by_assumed_frame_pointer(&self, frame: &Frame, code: &mut impl CodeLookup) -> Option<Frame> {
        let mut caller = self.by_frame_pointer(frame, code)?;
        caller.is_guessed = caller.point.step.may_be_skipped_to(self.arch);
        (!caller.is_guessed || inferences::is_return_address(self.pid, &caller, code)).then_some(caller)
    }

    /// Whether an interrupted function of which nothing is known has made no frame record, as a leaf need not.
    ///
    /// With a record, the link register would either equal the record's return address, or be left over from a
    /// call that the function has made itself.
    fn is_caller_in_link_register(&self, frame: &Frame, code: &mut impl CodeLookup) -> bool {
        let link = self.arch.roles().link_register.and_then(|register| frame.registers.get(register));
        let Some(link) = link.map(|link| self.arch.strip_signature(link)) else { return false };
        self.chain.return_address_in(frame.frame_pointer(self.arch)) != Some(link)
            && code
                .look_up(Address(link.wrapping_sub(1)))
                .is_some_and(|other| other.location != frame.point.location)
    }
}
