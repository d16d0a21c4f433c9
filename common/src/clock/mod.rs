//! The two clocks that agents, controllers and the kernel's records share.
//!
//! The kernel stamps its records in the initial time namespace, so all times are in that one's terms.

mod namespace;

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use nix::unistd::{SysconfVar, sysconf};

/// Nanoseconds on `CLOCK_MONOTONIC`: comparable between the processes of one machine.
pub fn monotonic_ns() -> u64 {
    let offset_ns = namespace::monotonic_offset_ns();
    read(ClockId::CLOCK_MONOTONIC).unwrap_or(0).wrapping_sub(offset_ns.cast_unsigned())
}

/// Nanoseconds since boot, with the time that the machine was suspended.
pub fn boot_ns() -> u64 {
    let offset_ns = namespace::boot_offset_ns();
    read(ClockId::CLOCK_BOOTTIME).unwrap_or(0).wrapping_sub(offset_ns.cast_unsigned())
}

/// The start time of a process in ticks since boot, from what `/proc` shows to this process.
pub fn start_ticks(shown_ticks: u64) -> u64 {
    let offset_ns = namespace::start_time_offset_ns();
    if offset_ns == 0 {
        return shown_ticks;
    }
    // The kernel's sum wraps for a start before the namespace's zero. The middle of the tick is the
    // best guess where the shift is no whole number of ticks.
    let tick_ns = tick_ns();
    shown_ticks.wrapping_mul(tick_ns).wrapping_add(tick_ns / 2).wrapping_sub(offset_ns.cast_unsigned())
        / tick_ns
}

/// Nanoseconds since 1970.
pub fn unix_ns() -> u64 {
    read(ClockId::CLOCK_REALTIME).unwrap_or(0)
}

/// What the monotonic clock reads at a time since 1970.
pub fn monotonic_at(time_unix_ns: u64) -> u64 {
    // The reading between the two closest is the one that no preemption has come between.
    let reading = |_| {
        let (before_ns, now_unix_ns, after_ns) = (monotonic_ns(), unix_ns(), monotonic_ns());
        (after_ns - before_ns, time_unix_ns.saturating_add(after_ns).saturating_sub(now_unix_ns))
    };
    (0..3).map(reading).min().unwrap_or_default().1
}

pub fn read(clock: ClockId) -> Option<u64> {
    clock_gettime(clock).ok().map(|time| nanos(time.into()))
}

/// The unit of the times in `/proc`.
pub fn tick_ns() -> u64 {
    1_000_000_000 / sysconf(SysconfVar::CLK_TCK).ok().flatten().map_or(100, |ticks| ticks as u64)
}

/// A duration in nanoseconds, capped so that adding a clock reading cannot overflow.
pub fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().min(u128::from(u64::MAX / 4)) as u64
}

/// Reads a time as people type it: `10s`, `0.5s`, `1m 30s`, or a bare number of seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let duration = match text.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        // To humantime "M" is months, which nobody means here.
        Err(_) => {
            let zero = if text.starts_with('.') { "0" } else { "" };
            humantime::parse_duration(&format!("{zero}{}", text.to_ascii_lowercase())).ok()
        }
    };
    duration
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| format!("{text:?} is not a time above zero; write it like 250ms, 10s or 1m30s"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_times_as_people_type_them() {
        for (text, ms) in [
            ("10s", 10_000),
            ("0.5s", 500),
            (".5s", 500),
            ("2", 2000),
            (" 250 MS ", 250),
            ("1m30s", 90_000),
            ("5M", 300_000),
        ] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(ms)), "{text}");
        }
        for text in ["", "0", "-1", "soon", "nan", "1e99"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
