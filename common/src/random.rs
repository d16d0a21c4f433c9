//! Random numbers, which keep sampling out of step with the job's loops.

use crate::clock;

/// This is Marsaglia's xorshift.
pub struct Random(u64);

impl Random {
    pub fn seeded_by_clock() -> Self {
        Self::with_seed(clock::monotonic_ns())
    }

    pub fn with_seed(seed: u64) -> Self {
        Self(seed | 1)
    }

    pub fn below(&mut self, limit: u64) -> u64 {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        self.0 % limit.max(1)
    }
}
