//! Decides how to get from a frame at some address to its caller.

use std::sync::Arc;

use perftap_common::recording::frame::FileOffset;

use super::aarch64::{self, Inference};
use super::arch::{Arch, X86_64};
use super::go_table::GoFunction;
use super::image::LinkAddress;
use super::index::IndexedImage;
use super::rule::{Cfa, CfiRow, Rule, Saved};
use super::x86_64;

/// The length that the code at a module's entry point is taken to have, if it has no CFI. That is so in
/// the dynamic linker.
const ENTRY_POINT_BYTES: u64 = 64;

/// The way from a frame at one address to its caller. It depends only on the code, so it can be cached.
#[derive(Clone, Debug)]
pub enum Step {
    /// The frame is the outermost of its thread.
    Root,
    /// The module's CFI covers the address, or its instructions have shown the rule.
    Rule(Arc<Rule>),
    /// The return address is this many bytes above the stack pointer.
    ReturnAddressAt(u64),
    /// The return address is in the link register, and the frame is empty.
    InLinkRegister,
    /// The return address is this many bytes above the stack pointer, in a Go function on x86-64.
    GoFrame(u64),
    /// A function of Go's runtime on x86-64 may have moved to another stack, so only the frame pointer leads to
    /// its caller. If the function has made no frame record, that skips a frame.
    GoStackSwitch { has_record: bool },
    /// No table has the address. Unless the instructions of x86-64 give a rule, the code is assumed to keep a
    /// frame pointer.
    FramePointer {
        /// This applies only if the thread was interrupted at this very instruction. A frame that has made
        /// a call has its record.
        if_interrupted: FrameRecord,
        /// Whether a null frame pointer marks the root. It does in a module with no CFI at all, as Go makes.
        null_is_root: bool,
        /// Whether the code is from a file, so that it never changes.
        is_in_module: bool,
    },
}

/// Whether the frame pointer points to the current function's own frame record.
#[derive(Clone, Copy, Debug)]
pub enum FrameRecord {
    InPlace,
    /// It does not, and the return address is this many bytes above the stack pointer.
    Absent(u64),
    Uncertain,
}

impl Step {
    /// Returns the step for code of which nothing is known.
    pub fn frame_pointer() -> Self {
        Self::FramePointer {
            if_interrupted: FrameRecord::Uncertain,
            null_is_root: false,
            is_in_module: false,
        }
    }

    /// Returns the step at `offset` bytes into one of CPython's perf trampolines.
    pub fn in_python_trampoline(arch: Arch, offset: u64, length: u32) -> Self {
        match arch {
            Arch::X86_64 => {
                Self::ReturnAddressAt(x86_64::return_address_offset_in_trampoline(offset, length))
            }
            Arch::Aarch64 if aarch64::has_frame_record_in_trampoline(offset, length) => {
                Self::ReturnAddressAt(8)
            }
            Arch::Aarch64 => Self::InLinkRegister,
            Arch::Other => Self::frame_pointer(),
        }
    }

    /// Returns the step at `offset` in a module's file.
    pub fn in_module(arch: Arch, module: &IndexedImage, offset: FileOffset) -> Self {
        let Some(address) = module.image.link_address(offset) else { return Self::frame_pointer() };
        if arch == Arch::Aarch64
            && let Some(rule) = aarch64::known_rule(&module.image, address)
        {
            return Self::Rule(Arc::new(rule));
        }
        let in_eh_frame = |address| CfiRow::find(arch, &module.find_in_eh_frame(address)?, address);
        let in_debug_frame = || CfiRow::find(arch, &module.find_in_debug_frame(address)?, address);
        let entry_point = module.image.entry_point();
        let is_near_entry_point =
            entry_point.0 != 0 && address.0.wrapping_sub(entry_point.0) < ENTRY_POINT_BYTES;
        match in_eh_frame(address).or_else(in_debug_frame) {
            Some(CfiRow::Rule(mut rule)) => {
                rule.is_from_empty_entry = rule.is_from_empty_entry && !module.is_in_frameless_leaf(address);
                if arch == Arch::Aarch64 {
                    aarch64::correct_resolver_rule(&mut rule);
                }
                Self::Rule(Arc::new(rule))
            }
            Some(CfiRow::Root) => Self::Root,
            // If the entry point has CFI, then code without any belongs to the next function.
            None if is_near_entry_point && in_eh_frame(entry_point).is_none() => Self::Root,
            None => match (module.find_go_function(address), arch) {
                (Some(GoFunction::Outermost), _) => Self::Root,
                (Some(GoFunction::Ordinary { frame_bytes }), Arch::X86_64) => Self::GoFrame(frame_bytes),
                (Some(GoFunction::Callback { frame_bytes }), Arch::X86_64) => {
                    // The frame pointer leads to the other stack.
                    Self::to_suspended_go_frame(frame_bytes, Saved::Unknown)
                }
                (Some(GoFunction::Preemption { frame_bytes }), Arch::X86_64) => {
                    let frame_pointer = if frame_bytes > 0 {
                        Saved::AtCfa(-16)
                    } else {
                        Saved::InRegister(X86_64.frame_pointer)
                    };
                    Self::to_suspended_go_frame(frame_bytes, frame_pointer)
                }
                (Some(GoFunction::SwitchesStack { frame_bytes }), Arch::X86_64) => {
                    Self::GoStackSwitch { has_record: frame_bytes > 0 }
                }
                _ => Self::from_instructions(arch, module, address),
            },
        }
    }

    /// The caller's address follows no call, as after a signal.
    fn to_suspended_go_frame(frame_bytes: u64, frame_pointer: Saved) -> Self {
        let cfa = Cfa::Offset { register: X86_64.stack_pointer, offset: frame_bytes as i64 + 8 };
        let saved = vec![(X86_64.program_counter, Saved::AtCfa(-8)), (X86_64.frame_pointer, frame_pointer)];
        Self::Rule(Arc::new(Rule { is_signal_frame: true, ..Rule::new(cfa, saved, X86_64.program_counter) }))
    }

    fn from_instructions(arch: Arch, module: &IndexedImage, address: LinkAddress) -> Self {
        let if_interrupted = match arch {
            Arch::X86_64 => x86_64::return_address_offset(&module.image, address)
                .map_or(FrameRecord::Uncertain, FrameRecord::Absent),
            Arch::Aarch64 => match aarch64::infer(&module.image, address) {
                Inference::Rule(rule) => return Self::Rule(Arc::new(rule)),
                Inference::MakesCalls => FrameRecord::InPlace,
                Inference::Unknown => FrameRecord::Uncertain,
            },
            Arch::Other => FrameRecord::Uncertain,
        };
        Self::FramePointer { if_interrupted, null_is_root: !module.has_eh_frame(), is_in_module: true }
    }

    /// Whether the step is for a module's code, and not for generated code.
    pub(super) fn is_in_module(&self) -> bool {
        !matches!(
            self,
            Self::FramePointer { is_in_module: false, .. } | Self::ReturnAddressAt(_) | Self::InLinkRegister
        )
    }

    /// Whether a frame pointer that is only assumed may have skipped frames on its way to this step's frame.
    ///
    /// Runtimes keep frame pointers among their own frames. But code that C has called on x86-64 need not have
    /// made a record.
    pub(super) fn may_be_skipped_to(&self, arch: Arch) -> bool {
        arch == Arch::X86_64 && matches!(self, Self::Rule(_))
    }

    /// Whether the kernel's walk by frame pointer takes this same step.
    pub(super) fn follows_frame_pointer(&self, arch: Arch) -> bool {
        match self {
            Self::FramePointer { .. } => true,
            Self::Rule(rule) => rule.frame_record_offset(arch).is_some(),
            // On aarch64 this is one of CPython's trampolines, all of which make a frame record.
            Self::ReturnAddressAt(_) => arch == Arch::Aarch64,
            Self::GoFrame(frame_bytes) => *frame_bytes > 0,
            Self::GoStackSwitch { has_record } => *has_record,
            Self::Root | Self::InLinkRegister => false,
        }
    }
}
