//! Formats counts, times, sizes, rates and shares for people to read.

use std::fmt::Display;

use perftap_common::metric::{SYSTEM_TIME, USER_TIME};
use perftap_common::recording::frame::Unit;

/// The length of a tick, in which `/proc` gives times. Linux fixes `USER_HZ` at 100, whatever its timer's rate.
pub const TICK_NS: u64 = 10_000_000;

/// A share of this many samples or fewer is shown in whole percents, since those tell each count from the next.
pub const MAX_SAMPLES_FOR_WHOLE_PERCENTS: u64 = 100;

/// Formats a value in its unit.
pub fn amount(value: u64, unit: Unit) -> String {
    match unit {
        Unit::Events => count(value),
        Unit::Nanoseconds => time(value),
        Unit::Bytes | Unit::BytesHeld => bytes(value),
    }
}

/// Returns whether the counter with that name is a time that `/proc` gives in ticks.
pub fn is_in_ticks(counter: &str) -> bool {
    [USER_TIME, SYSTEM_TIME].contains(&counter)
}

/// Formats a time from `/proc`, with no digit below a tick.
pub fn ticks(nanoseconds: u64) -> String {
    match nanoseconds.saturating_add(TICK_NS / 2) / TICK_NS {
        0 => "<10 ms".into(),
        ticks @ ..100 => format!("{} ms", ticks * TICK_NS / 1_000_000),
        _ => time(nanoseconds),
    }
}

/// Formats the value of the counter with that name, with no more digits than that counter has.
pub fn reading(counter: &str, value: u64, unit: Unit) -> String {
    if is_in_ticks(counter) { ticks(value) } else { amount(value, unit) }
}

/// Formats a value in at most 8 columns.
pub fn brief(value: u64, unit: Unit) -> String {
    if unit == Unit::Events && value >= 1_000_000 {
        scaled(value as f64, 1000.0, &["", "k", "M", "G", "T", "P", "E"])
    } else {
        amount(value, unit)
    }
}

/// Formats a rate in its unit. Bytes that are held, such as resident memory, are a level and have no `/s`.
pub fn per_second(value: f64, unit: Unit) -> String {
    match unit {
        Unit::Events => rate(value),
        Unit::Nanoseconds | Unit::Bytes => amount(value as u64, unit) + "/s",
        Unit::BytesHeld => bytes(value as u64),
    }
}

/// Formats a count exactly, with separators, as in `1,234,567`.
pub fn count(value: u64) -> String {
    let digits = value.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// Formats a number of things with the right form of their noun, as in `1 rank` or `2 ranks`.
pub fn plural(number: usize, one: &str, many: &str) -> String {
    format!("{} {}", count(number as u64), if number == 1 { one } else { many })
}

/// Lists the first `max_named` of some names and counts the others, as in `a, b and 3 more`.
pub fn list_first(names: impl ExactSizeIterator<Item = impl Display>, max_named: usize) -> String {
    let others = names.len().saturating_sub(max_named);
    let listed = Vec::from_iter(names.take(max_named).map(|name| name.to_string())).join(", ");
    if others > 0 { format!("{listed} and {others} more") } else { listed }
}

/// Formats a duration, as in `1.25 ms` or `1h 02m`.
pub fn time(nanoseconds: u64) -> String {
    match nanoseconds / 1_000_000_000 {
        seconds @ 3600.. => format!("{}h {:02}m", seconds / 3600, seconds / 60 % 60),
        seconds @ 600.. => format!("{}m {:02}s", seconds / 60, seconds % 60),
        _ => scaled(nanoseconds as f64, 1000.0, &[" ns", " µs", " ms", " s"]),
    }
}

/// Formats a size in binary units, as in `1.50 KiB`.
pub fn bytes(value: u64) -> String {
    scaled(value as f64, 1024.0, &[" B", " KiB", " MiB", " GiB", " TiB"])
}

/// Formats a metric's value, which may be of any magnitude.
pub fn number(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        1e9.. | ..0.001 => format!("{value:.2e}"),
        100.0.. => format!("{value:.0}"),
        1.0.. => format!("{value:.2}"),
        _ => format!("{value:.4}"),
    }
}

/// Formats a rate of events, as in `1.25M/s`.
pub fn rate(per_second: f64) -> String {
    scaled(per_second, 1000.0, &["/s", "k/s", "M/s", "G/s"])
}

/// Formats a share with one decimal. It is `0.0%` only for nothing, and `100.0%` only for the whole.
pub fn percent(part: u64, whole: u64) -> String {
    match 100.0 * part as f64 / whole.max(1) as f64 {
        share if part > 0 && share < 0.05 => "<0.1%".into(),
        share if part < whole && share > 99.9 => "99.9%".into(),
        share => format!("{share:.1}%"),
    }
}

/// Formats a share that rests on that many `samples` or ticks, with no more digits than they justify.
pub fn share(part: u64, whole: u64, samples: u64) -> String {
    if samples > MAX_SAMPLES_FOR_WHOLE_PERCENTS {
        return percent(part, whole);
    }
    match 100.0 * part as f64 / whole.max(1) as f64 {
        share if part > 0 && share <= 0.5 => "<1%".into(),
        share if part < whole && share > 99.0 => "99%".into(),
        share => format!("{share:.0}%"),
    }
}

/// Formats a value with three significant digits, in the largest unit that leaves a digit before the point.
fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value.round() >= step && unit + 1 < units.len() {
        value /= step;
        unit += 1;
    }
    let decimals = match value {
        _ if unit == 0 && value.fract() == 0.0 => 0,
        99.95.. => 0,
        9.995.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$}{}", units[unit])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formats_each_kind_of_number() {
        assert_eq!([0, 999, 1_234_567].map(count), ["0", "999", "1,234,567"]);
        assert_eq!(
            [12, 999_700, 5_004_000_000, 3_725_000_000_000].map(time),
            ["12 ns", "1.00 ms", "5.00 s", "1h 02m"]
        );
        assert_eq!([2, 3].map(|most| list_first(1..4, most)), ["1, 2 and 1 more", "1, 2, 3"]);
        assert_eq!([0, 1536, 300 << 20].map(bytes), ["0 B", "1.50 KiB", "300 MiB"]);
        assert_eq!([percent(1, 10_000), percent(9_999, 10_000), percent(0, 5)], ["<0.1%", "99.9%", "0.0%"]);
        assert_eq!([share(1, 3, 3), share(1, 5000, 40), share(100, 300, 300)], ["33%", "<1%", "33.3%"]);
        assert_eq!([0, 30_000_000, 5_490_000_000].map(ticks), ["<10 ms", "30 ms", "5.49 s"]);
    }
}
