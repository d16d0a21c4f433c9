//! Reads a POSIX clock as this process sees it, with no correction for its time namespace.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

/// Returns a clock's reading in nanoseconds, or `None` if there is no such clock.
pub fn read(clock: ClockId) -> Option<u64> {
    clock_gettime(clock).ok().map(|time| nanos(time.into()))
}

/// Converts a duration to nanoseconds. The result is capped, so that adding a clock reading cannot overflow.
pub fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().min(u128::from(u64::MAX / 4)) as u64
}
