//! Parses the argument of `--at`.

use jiff::{SignedDuration, Timestamp, ToSpan, Zoned, civil};

use crate::session::options::future_unix_ns;
use crate::support::failure::Failure;

/// Returns the future time that `text` names, in nanoseconds since 1970.
pub fn parse(text: &str) -> Result<u64, Failure> {
    parse_at(text.trim(), &Zoned::now())
}

fn parse_at(text: &str, now: &Zoned) -> Result<u64, Failure> {
    let time = parse_unix_seconds(text)
        .or_else(|| text.parse().ok())
        .or_else(|| parse_local_date(text, now))
        .or_else(|| parse_time_of_day(text, now));
    let hint = "it is not a time; write it like 14:30, \"2027-01-31 02:00\" or @1800000000, or use --after";
    future_unix_ns(time.ok_or_else(|| Failure::usage(hint))?, now)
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

/// Parses `14:30` or `9:00`, as the first such time after `now`.
fn parse_time_of_day(text: &str, now: &Zoned) -> Option<Timestamp> {
    let padding = if text.find(':')? == 1 { "0" } else { "" };
    let today = now.with().time(format!("{padding}{text}").parse().ok()?).build().ok()?;
    let next = if today > *now { today } else { today.checked_add(1.day()).ok()? };
    Some(next.timestamp())
}

#[cfg(test)]
mod tests {
    use super::*;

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
