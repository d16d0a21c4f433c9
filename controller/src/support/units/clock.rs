//! Formats instants in the reader's time zone.

use jiff::Timestamp;
use jiff::tz::{Offset, TimeZone};

/// Formats an instant as in `2027-01-31 14:30:05`, which `--since` and `--until` accept.
pub fn clock_time(unix_ns: u64) -> String {
    format_instant(unix_ns, "%F %T")
}

/// Formats an instant with a pattern of `strftime`.
pub fn format_instant(unix_ns: u64, pattern: &str) -> String {
    let instant = Timestamp::from_nanosecond(unix_ns.into()).unwrap_or_default();
    instant.to_zoned(TimeZone::fixed(local_offset(instant))).strftime(pattern).to_string()
}

/// Asks libc, which reads one file. `TimeZone::system` would first list every zone, which takes a tenth of a `stop`.
fn local_offset(instant: Timestamp) -> Offset {
    let seconds = instant.as_second() as libc::time_t;
    // SAFETY: `tm` is plain data, for which zeros are valid, and both arguments outlive the call.
    let local = unsafe {
        let mut local: libc::tm = std::mem::zeroed();
        libc::localtime_r(&raw const seconds, &raw mut local);
        local
    };
    Offset::from_seconds(local.tm_gmtoff as i32).unwrap_or(Offset::UTC)
}

/// Formats the end of a period, without its day if that is the day of its start.
pub fn clock_time_after(start_unix_ns: u64, unix_ns: u64) -> String {
    let is_same_day = format_instant(start_unix_ns, "%F") == format_instant(unix_ns, "%F");
    if is_same_day { format_instant(unix_ns, "%T") } else { clock_time(unix_ns) }
}
