//! The state of a thread that unwinding reads: its registers, and the copy of its stack.

use super::arch::{self, PROGRAM_COUNTER, REGISTER_COUNT, STACK_POINTER};

/// How far above the current frame the stack is prefetched. Another CPU wrote it, and each frame's
/// position depends on the one before, so cache misses would otherwise come one after another.
const PREFETCH_BYTES: usize = 1024;
const CACHE_LINE_BYTES: usize = 64;

/// The registers in one frame, by their DWARF numbers. A value is `None` where it is not known.
#[derive(Clone, Copy, Debug, Default)]
pub struct FrameRegisters([Option<u64>; REGISTER_COUNT]);

impl FrameRegisters {
    /// Takes the values in the order in which a sample has them.
    #[inline]
    pub fn from_sampled(values: impl Iterator<Item = u64>) -> Self {
        let mut registers = Self::default();
        for (register, value) in arch::SAMPLED_ORDER.into_iter().zip(values) {
            registers.set(register, Some(value));
        }
        registers
    }

    #[inline]
    pub fn get(&self, register: usize) -> Option<u64> {
        *self.0.get(register)?
    }

    /// Sets a register, unless it is one that is not tracked.
    #[inline]
    pub fn set(&mut self, register: usize, value: Option<u64>) {
        if let Some(tracked) = self.0.get_mut(register) {
            *tracked = value;
        }
    }

    /// Completes a caller's registers with its program counter. Returns `None` if its stack pointer is
    /// unknown.
    #[inline]
    pub fn with_pc(mut self, pc: u64) -> Option<Self> {
        self.set(PROGRAM_COUNTER, Some(pc));
        self.get(STACK_POINTER).map(|_| self)
    }
}

/// A sample's copy of the stack, from the stack pointer upwards.
pub struct StackCopy<'a> {
    /// The address that the first byte had.
    pub start: u64,
    pub bytes: &'a [u8],
}

impl StackCopy<'_> {
    /// Returns the word at `address`, or `None` if the copy does not hold it.
    #[inline]
    pub fn read(&self, address: u64) -> Option<u64> {
        let offset = usize::try_from(address.checked_sub(self.start)?).ok()?;
        self.bytes.get(offset..)?.first_chunk().copied().map(u64::from_ne_bytes)
    }

    /// Prefetches the bytes above `address`, except those before the offset `prefetched_to`.
    /// Returns the offset for the next call.
    #[inline]
    pub fn prefetch(&self, address: Option<u64>, prefetched_to: usize) -> usize {
        let from = address.map_or(0, |address| address.wrapping_sub(self.start) as usize);
        let to = from.saturating_add(PREFETCH_BYTES).min(self.bytes.len());
        let wanted = self.bytes.get(from.max(prefetched_to)..to).unwrap_or_default();
        for byte in wanted.iter().step_by(CACHE_LINE_BYTES) {
            arch::prefetch(byte);
        }
        to
    }
}
