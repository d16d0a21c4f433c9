//! The state of a thread that unwinding reads: its registers, and the copy of its stack.

use std::cell::Cell;

use super::arch::{Arch, MAX_REGISTERS};
use crate::runtime::prefetch::prefetch;

/// How far above the current frame the stack is prefetched. Each frame's position depends on the one before,
/// so cache misses would otherwise come one after another.
const PREFETCH_BYTES: usize = 1024;

/// An address that is further than this above the stack pointer is taken not to be on the stack.
const USUAL_STACK_BYTES: usize = 8 << 20;

/// The registers in one frame, by their DWARF numbers.
#[derive(Clone, Copy, Debug)]
pub struct FrameRegisters {
    values: [u64; MAX_REGISTERS],
    /// This has a bit for each register whose value is known.
    known: u64,
}

impl Default for FrameRegisters {
    fn default() -> Self {
        Self { values: [0; MAX_REGISTERS], known: 0 }
    }
}

impl FrameRegisters {
    /// Takes the values in the order in which a sample has them.
    #[inline]
    pub fn from_sampled(arch: Arch, values: impl Iterator<Item = u64>) -> Self {
        let mut registers = Self::default();
        for (register, value) in arch.sampled_order().iter().zip(values) {
            registers.set(*register, Some(value));
        }
        registers
    }

    #[inline]
    pub fn get(&self, register: usize) -> Option<u64> {
        self.values.get(register).copied().filter(|_| self.known & (1 << register) != 0)
    }

    /// Sets a register, unless it is one that is not tracked.
    #[inline]
    pub fn set(&mut self, register: usize, value: Option<u64>) {
        if let Some(tracked) = self.values.get_mut(register) {
            *tracked = value.unwrap_or(0);
            self.known = self.known & !(1 << register) | u64::from(value.is_some()) << register;
        }
    }

    /// Completes a caller's registers with its program counter. Its call has overwritten the link register.
    #[inline]
    pub fn returning_to(mut self, arch: Arch, return_address: u64) -> Self {
        let roles = arch.roles();
        self.set(roles.program_counter, Some(arch.strip_signature(return_address)));
        if let Some(link_register) = roles.link_register {
            self.set(link_register, None);
        }
        self
    }
}

/// A sample's copy of the stack, from the stack pointer upwards.
pub struct StackCopy<'a> {
    /// The address that the first byte had.
    pub start: u64,
    pub bytes: &'a [u8],
    /// Whether a read has failed that a longer copy would have answered.
    pub was_exceeded: Cell<bool>,
}

impl<'a> StackCopy<'a> {
    pub fn new(start: u64, bytes: &'a [u8]) -> Self {
        Self { start, bytes, was_exceeded: Cell::new(false) }
    }

    /// Returns the word at `address`, or `None` if the copy does not hold it.
    #[inline]
    pub fn read(&self, address: u64) -> Option<u64> {
        let offset = usize::try_from(address.checked_sub(self.start)?).ok()?;
        let word = self.bytes.get(offset..).and_then(<[u8]>::first_chunk);
        if word.is_none() && offset < USUAL_STACK_BYTES {
            self.was_exceeded.set(true);
        }
        word.copied().map(u64::from_ne_bytes)
    }

    /// Prefetches the bytes above `address`, except those before the offset `prefetched_to`.
    /// Returns the offset for the next call.
    #[inline]
    pub fn prefetch(&self, address: u64, prefetched_to: usize) -> usize {
        let from = address.wrapping_sub(self.start) as usize;
        let to = from.saturating_add(PREFETCH_BYTES).min(self.bytes.len());
        prefetch(self.bytes.get(from.max(prefetched_to)..to).unwrap_or_default());
        to
    }
}
