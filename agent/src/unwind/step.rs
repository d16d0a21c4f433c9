//! Decides how to get from a frame at some address to its caller.

use std::sync::Arc;

use perftap_common::recording::frame::FileOffset;

use super::index::IndexedImage;
use super::rule::{CfiRow, Rule};
use super::{arch, fallback};

/// The way from a frame at one address to its caller. It depends only on the code, so it can be cached.
#[derive(Clone, Debug)]
pub enum Step {
    /// The frame is the outermost of its thread.
    Root,
    /// The module's CFI covers the address.
    Rule(Arc<Rule>),
    /// The return address is this many bytes above the stack pointer.
    ReturnAddressAt(u64),
    /// No CFI covers the address, so the code is assumed to keep a frame pointer.
    FramePointer {
        /// The offset of the return address, if the instruction shows that the frame record is not in
        /// place. It applies only if the thread was interrupted at this very instruction.
        offset_if_interrupted: Option<u64>,
        /// Whether a null frame pointer marks the root. It does in a module with no CFI at all, as Go makes.
        null_is_root: bool,
    },
}

impl Step {
    /// Returns the step for code of which nothing is known.
    pub fn frame_pointer() -> Self {
        Self::FramePointer { offset_if_interrupted: None, null_is_root: false }
    }

    /// Returns the step at `offset` bytes into one of CPython's perf trampolines.
    pub fn in_python_trampoline(offset: u64, length: u32) -> Self {
        Self::ReturnAddressAt(arch::return_address_offset_in_trampoline(offset, length))
    }

    /// Returns the step at `offset` in a module's file.
    pub fn in_module(module: &IndexedImage, offset: FileOffset) -> Self {
        let image = &module.image;
        let Some(address) = image.link_address(offset) else { return Self::frame_pointer() };
        let entry_point = image.entry_point().0;
        let is_entry_point =
            entry_point != 0 && address.0.wrapping_sub(entry_point) < arch::ENTRY_POINT_BYTES;
        match module.find_entry(address).and_then(|entry| CfiRow::find(&entry, address)) {
            Some(CfiRow::Rule(rule)) => Self::Rule(Arc::new(rule)),
            Some(CfiRow::Root) => Self::Root,
            None if is_entry_point => Self::Root,
            None => {
                let instruction = image.read(address, arch::INSTRUCTION_BYTES);
                Self::FramePointer {
                    offset_if_interrupted: instruction.and_then(|bytes| arch::return_address_offset(&bytes)),
                    null_is_root: !module.has_cfi(),
                }
            }
        }
    }

    /// Whether the kernel's walk by frame pointer takes this same step.
    pub(super) fn follows_frame_pointer(&self) -> bool {
        match self {
            Self::FramePointer { .. } => true,
            Self::Rule(rule) => fallback::is_frame_pointer_rule(rule),
            Self::Root | Self::ReturnAddressAt(_) => false,
        }
    }
}
