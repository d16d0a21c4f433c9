//! The clocks that agents, controllers and the kernel's records share.
//!
//! The kernel stamps its records in the initial time namespace. So the monotonic and boot times here
//! are those of that namespace, whichever one the process is in.

mod duration;
mod namespace;
mod posix;

use nix::time::ClockId;
use nix::unistd::{SysconfVar, sysconf};

pub use duration::{DurationError, parse_duration};
pub use namespace::parse_offset;
pub use posix::{nanos, read};

/// Returns the nanoseconds on `CLOCK_MONOTONIC`, which are comparable between the processes of one machine.
pub fn monotonic_ns() -> u64 {
    let offset_ns = namespace::monotonic_offset_ns();
    read(ClockId::CLOCK_MONOTONIC).unwrap_or(0).wrapping_sub(offset_ns.cast_unsigned())
}

/// Returns the nanoseconds since boot, including any time for which the machine was suspended.
pub fn boot_ns() -> u64 {
    let offset_ns = namespace::boot_offset_ns();
    read(ClockId::CLOCK_BOOTTIME).unwrap_or(0).wrapping_sub(offset_ns.cast_unsigned())
}

/// Returns the nanoseconds since 1970.
pub fn unix_ns() -> u64 {
    read(ClockId::CLOCK_REALTIME).unwrap_or(0)
}

/// Returns the CPU time that the calling thread has used.
pub fn thread_cpu_ns() -> u64 {
    read(ClockId::CLOCK_THREAD_CPUTIME_ID).unwrap_or(0)
}

/// Converts a process's start time, as `/proc` shows it to this process, to ticks since boot.
pub fn start_ticks(shown_ticks: u64) -> u64 {
    let offset_ns = namespace::start_time_offset_ns();
    if offset_ns == 0 {
        return shown_ticks;
    }
    // The kernel's sum wraps for a start before the namespace's zero. If the offset is not a whole
    // number of ticks, the middle of the tick is the best guess.
    let tick_ns = tick_ns();
    shown_ticks.wrapping_mul(tick_ns).wrapping_add(tick_ns / 2).wrapping_sub(offset_ns.cast_unsigned())
        / tick_ns
}

/// Converts a time since 1970 to the monotonic clock.
pub fn monotonic_at(time_unix_ns: u64) -> u64 {
    let (now_ns, now_unix_ns) = pair_with(unix_ns);
    time_unix_ns.saturating_add(now_ns).saturating_sub(now_unix_ns)
}

/// Returns one moment on the monotonic clock, and on the clock that `read` reads.
pub fn pair_with(read: impl Fn() -> u64) -> (u64, u64) {
    // Of three attempts, the quickest is the one that was least likely preempted between the clocks.
    let (mut shortest_ns, mut best) = (u64::MAX, (0, 0));
    for _ in 0..3 {
        let (before_ns, other, after_ns) = (monotonic_ns(), read(), monotonic_ns());
        if after_ns - before_ns < shortest_ns {
            (shortest_ns, best) = (after_ns - before_ns, (after_ns, other));
        }
    }
    best
}

/// Returns the length of a clock tick, which is the unit of the times in `/proc`.
pub fn tick_ns() -> u64 {
    1_000_000_000 / sysconf(SysconfVar::CLK_TCK).ok().flatten().map_or(100, |ticks| ticks as u64)
}
