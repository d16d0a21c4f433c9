//! The short form of a *plain* step, which finds the caller from the stack pointer or the frame pointer alone.

use super::arch::Arch;
use super::rule::{Cfa, Rule, Saved};
use super::step::Step;

/// An address of code whose step is plain.
#[derive(Clone, Copy)]
pub struct PlainPoint {
    pub(super) location: u32,
    /// This is `None` at the root.
    pub(super) rule: Option<PlainRule>,
}

#[derive(Clone, Copy)]
pub(super) struct PlainRule {
    /// Whether the CFA is relative to the frame pointer, and not to the stack pointer.
    pub is_by_frame_pointer: bool,
    pub cfa_offset: i32,
    /// These two are relative to the CFA. The frame pointer keeps its value unless it is saved.
    pub return_address_offset: i16,
    pub frame_pointer_offset: Option<i16>,
}

impl PlainPoint {
    /// Returns `None` unless the step is plain.
    pub fn of(arch: Arch, location: u32, step: &Step) -> Option<Self> {
        let rule = match step {
            Step::Root => None,
            Step::Rule(rule) => Some(PlainRule::of(arch, rule)?),
            _ => return None,
        };
        Some(Self { location, rule })
    }
}

impl PlainRule {
    fn of(arch: Arch, rule: &Rule) -> Option<Self> {
        let roles = arch.roles();
        let Cfa::Offset { register: base, offset } = rule.cfa else { return None };
        let is_by_frame_pointer = base == roles.frame_pointer;
        if rule.is_signal_frame
            || rule.is_from_empty_entry
            || rule.return_address != roles.link_register.unwrap_or(roles.program_counter)
            || (!is_by_frame_pointer && base != roles.stack_pointer)
        {
            return None;
        }
        let (mut return_address_offset, mut frame_pointer_offset) = (None, None);
        for (register, saved) in &rule.saved {
            let offset = if let Saved::AtCfa(offset) = saved { i16::try_from(*offset).ok() } else { None };
            if *register == rule.return_address {
                return_address_offset = Some(offset?);
            } else if *register == roles.frame_pointer {
                frame_pointer_offset = Some(offset?);
            } else if *register == roles.stack_pointer {
                return None;
            }
        }
        Some(Self {
            is_by_frame_pointer,
            cfa_offset: offset.try_into().ok()?,
            return_address_offset: return_address_offset?,
            frame_pointer_offset,
        })
    }
}
