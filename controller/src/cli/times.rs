//! Parses the times that users type: of `--at`, of `--since` and `--until`, and of `--from` and `--to`.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp, ToSpan, Zoned, civil};
use perftap_common::clock::{self, parse_duration};

use crate::recording::period::ClockTime;
use crate::recording::stretch::{Moment, Stretch};
use crate::session::options::future_unix_ns;
use crate::support::failure::Failure;

/// Returns the future time that `text` names, in nanoseconds since 1970.
pub fn parse_future(text: &str) -> Result<u64, Failure> {
    parse_at(text.trim(), &Zoned::now())
}

/// Parses a time at which windows may have begun.
pub fn parse_past(text: &str) -> Result<ClockTime, Failure> {
    parse_past_at(text.trim(), &Zoned::now()).ok_or_else(|| {
        Failure::usage(
            "it is not a time; write it like 14:30, \"2027-01-31 02:00\", yesterday, or 2h for two hours ago",
        )
    })
}

/// Parses one end of a stretch.
pub fn parse_moment(text: &str) -> Result<Moment, Failure> {
    parse_moment_at(text.trim(), &Zoned::now()).ok_or_else(|| {
        Failure::usage(
            "it is not a time; write it like 1.5s from the window's start, -2s from its end, or 14:30:05",
        )
    })
}

/// Parses `FROM..TO`, or `FROM-TO`, either end of which may be left out.
pub fn parse_stretch(text: &str) -> Option<Stretch> {
    let parse_end =
        |end: &str| if end.trim().is_empty() { Some(None) } else { parse_moment(end).ok().map(Some) };
    let (from, to) =
        text.split_once("..").or_else(|| text.split_once('-').filter(|(from, _)| !from.is_empty()))?;
    Some(Stretch { from: parse_end(from)?, to: parse_end(to)? })
}

fn parse_past_at(text: &str, now: &Zoned) -> Option<ClockTime> {
    if let Some(time) = parse_clock(text) {
        return Some(ClockTime::TimeOfDay(time));
    }
    let lower_case = text.to_ascii_lowercase();
    let instant = match lower_case.as_str() {
        "now" => now.timestamp(),
        "today" => now.start_of_day().ok()?.timestamp(),
        "yesterday" => now.yesterday().ok()?.start_of_day().ok()?.timestamp(),
        _ => parse_instant(text, now).or_else(|| parse_time_ago(&lower_case, now))?,
    };
    Some(ClockTime::Instant(instant))
}

/// Parses `2h`, `-2h` or `2 hours ago`.
fn parse_time_ago(text: &str, now: &Zoned) -> Option<Timestamp> {
    let length = text.trim_start_matches('-').trim_end_matches("ago");
    // A bare number could be seconds ago, an hour of the day or a window, so it needs a unit.
    if length.trim().parse::<f64>().is_ok() {
        return None;
    }
    now.timestamp().checked_sub(parse_duration(length).ok()?).ok()
}

fn parse_moment_at(text: &str, now: &Zoned) -> Option<Moment> {
    let parse_length = |text: &str| {
        // `parse_duration` refuses a time of zero.
        let is_zero = text.trim_end_matches(char::is_alphabetic).trim().parse() == Ok(0.0);
        Some(clock::nanos(if is_zero { Duration::ZERO } else { parse_duration(text).ok()? }))
    };
    if let Some(ns) = text.strip_prefix('-').and_then(parse_length) {
        return Some(Moment::BeforeEnd { ns });
    }
    if let Some(ns) = parse_length(text.trim_start_matches('+')) {
        return Some(Moment::AfterStart { ns });
    }
    if let Some(time) = parse_clock(text) {
        return Some(Moment::TimeOfDay(time));
    }
    Some(Moment::Instant { unix_ns: parse_instant(text, now)?.as_nanosecond().try_into().ok()? })
}

fn parse_at(text: &str, now: &Zoned) -> Result<u64, Failure> {
    let time = parse_instant(text, now).or_else(|| parse_time_of_day(text, now));
    let hint = "it is not a time; write it like 14:30, \"2027-01-31 02:00\" or @1800000000, or use --after";
    future_unix_ns(time.ok_or_else(|| Failure::usage(hint))?, now)
}

fn parse_instant(text: &str, now: &Zoned) -> Option<Timestamp> {
    parse_unix_seconds(text).or_else(|| text.parse().ok()).or_else(|| parse_local_date(text, now))
}

/// Parses `@1800000000`.
fn parse_unix_seconds(text: &str) -> Option<Timestamp> {
    let seconds = text.strip_prefix('@')?.parse().ok()?;
    Timestamp::from_duration(SignedDuration::try_from_secs_f64(seconds).ok()?).ok()
}

/// Parses `2027-01-31 02:00`, in the time zone of `now`.
fn parse_local_date(text: &str, now: &Zoned) -> Option<Timestamp> {
    let date: civil::DateTime = text.parse().ok()?;
    Some(date.to_zoned(now.time_zone().clone()).ok()?.timestamp())
}

/// Parses `14:30` or `9:00:05`.
fn parse_clock(text: &str) -> Option<civil::Time> {
    let (hour, rest) = text.split_once(':')?;
    if !matches!(hour.len(), 1 | 2) {
        return None;
    }
    format!("{hour:0>2}:{rest}").parse().ok()
}

/// Parses a time of day as the first such time after `now`.
fn parse_time_of_day(text: &str, now: &Zoned) -> Option<Timestamp> {
    let today = now.with().time(parse_clock(text)?).build().ok()?;
    let next = if today > *now { today } else { today.checked_add(1.day()).ok()? };
    Some(next.timestamp())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_past_times_as_people_type_them() {
        let now = "2027-01-31T12:00Z".parse::<Timestamp>().unwrap().to_zoned(jiff::tz::TimeZone::UTC);
        let hours_ago = [
            ("2h", 2),
            ("-2h", 2),
            ("2 hours ago", 2),
            ("Yesterday", 36),
            ("2027-01-31", 12),
            ("2027-01-31 09:00:00", 3),
        ];
        for (text, hours) in hours_ago {
            let expected = ClockTime::Instant(now.timestamp() - SignedDuration::from_hours(hours));
            assert_eq!(parse_past_at(text, &now), Some(expected), "{text}");
        }
        assert_eq!(parse_past_at("9:05", &now), Some(ClockTime::TimeOfDay(civil::time(9, 5, 0, 0))));
        assert!(["14", "25:00", "soon", ""].iter().all(|text| parse_past_at(text, &now).is_none()));
    }

    #[test]
    fn reads_stretches_as_people_type_them() {
        let after = |ms: u64| Some(Moment::AfterStart { ns: ms * 1_000_000 });
        for (text, from, to) in [
            ("0..1.5s", after(0), after(1500)),
            ("0s-250ms", after(0), after(250)),
            ("2..", after(2000), None),
            ("..1m", None, after(60_000)),
            ("-2s..", Some(Moment::BeforeEnd { ns: 2_000_000_000 }), None),
            ("14:30:05-", Some(Moment::TimeOfDay(civil::time(14, 30, 5, 0))), None),
        ] {
            assert_eq!(parse_stretch(text), Some(Stretch { from, to }), "{text}");
        }
        assert!(["2s", "-2s", "a..b", ""].iter().all(|text| parse_stretch(text).is_none()));
    }

    #[test]
    fn reads_times_as_people_type_them() {
        let now = "2027-01-31T12:00Z"
            .parse::<Timestamp>()
            .unwrap()
            .to_zoned(jiff::tz::TimeZone::fixed(jiff::tz::offset(2)));
        let hours = |text| {
            parse_at(text, &now)
                .map(|ns| (ns as i128 - now.timestamp().as_nanosecond()) / 3_600_000_000_000)
                .map_err(|error| error.to_string())
        };
        for (text, ahead) in [
            ("15:00", 1),
            ("9:00:00", 19),
            ("2027-02-01 14:00", 24),
            ("2027-01-31T15:00:00Z", 3),
            ("@1801400400.0", 1),
        ] {
            assert_eq!(hours(text), Ok(ahead), "{text}");
        }
        assert!(hours("2027-01-31 13:00").unwrap_err().contains("has passed"));
        assert!(
            ["25:00", "10", "soon", "@"].iter().all(|text| hours(text).unwrap_err().contains("not a time"))
        );
    }
}
