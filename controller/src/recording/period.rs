//! The clock times between which windows are chosen, for `--since` and `--until`.

use std::ops::Range;

use jiff::{Timestamp, ToSpan, Zoned, civil};

/// Reports show whole seconds, so the second that ends a period belongs to it.
const LAST_SECOND_NS: u64 = 1_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClockTime {
    Instant(Timestamp),
    /// Its day depends on the recording.
    TimeOfDay(civil::Time),
}

#[derive(Clone, Copy, Default)]
pub struct Period {
    pub since: Option<ClockTime>,
    pub until: Option<ClockTime>,
}

impl Period {
    pub fn is_unbounded(self) -> bool {
        self.since.is_none() && self.until.is_none()
    }

    /// Returns the period in nanoseconds since 1970, in a recording whose latest window began at `latest_unix_ns`.
    pub fn resolve(self, latest_unix_ns: u64) -> Range<u64> {
        self.resolve_at(latest_unix_ns, &Zoned::now()).unwrap_or(0..0)
    }

    /// A time of day is on the day of the latest window, or on the day before if it has not come yet. One that ends a
    /// period is the first such time after its beginning.
    fn resolve_at(self, latest_unix_ns: u64, now: &Zoned) -> Option<Range<u64>> {
        let in_zone = |instant: Timestamp| instant.to_zoned(now.time_zone().clone());
        let latest = in_zone(Timestamp::from_nanosecond(latest_unix_ns.into()).ok()?);
        let since = match self.since {
            None => None,
            Some(ClockTime::Instant(instant)) => Some(in_zone(instant)),
            Some(ClockTime::TimeOfDay(time)) => {
                let same_day = latest.with().time(time).build().ok()?;
                Some(if same_day > *now { same_day.checked_sub(1.day()).ok()? } else { same_day })
            }
        };
        let until = match self.until {
            None => None,
            Some(ClockTime::Instant(instant)) => Some(in_zone(instant)),
            Some(ClockTime::TimeOfDay(time)) => {
                let same_day = since.as_ref().unwrap_or(&latest).with().time(time).build().ok()?;
                let is_before = since.as_ref().is_some_and(|since| same_day < *since);
                Some(if is_before { same_day.checked_add(1.day()).ok()? } else { same_day })
            }
        };
        let unix_ns = |time: Zoned| time.timestamp().as_nanosecond().clamp(0, u64::MAX.into()) as u64;
        Some(since.map_or(0, unix_ns)..until.map_or(u64::MAX, unix_ns).saturating_add(LAST_SECOND_NS))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_of_day_is_on_the_day_of_the_latest_window() {
        let instant = |day_and_time: &str| format!("2027-01-{day_and_time}Z").parse::<Timestamp>().unwrap();
        let unix_ns = |text: &str| instant(text).as_nanosecond() as u64;
        let time_of_day = |text: &str| Some(ClockTime::TimeOfDay(text.parse().unwrap()));
        for (latest, now, since, until, expected) in [
            ("10T14:30", "10T14:31", "14:00", "15:00", ["10T14:00", "10T15:00:01"]),
            ("10T16:00", "20T09:00", "14:00", "15:00", ["10T14:00", "10T15:00:01"]),
            ("10T01:00", "10T01:05", "23:00", "00:30", ["09T23:00", "10T00:30:01"]),
        ] {
            let period = Period { since: time_of_day(since), until: time_of_day(until) };
            let resolved =
                period.resolve_at(unix_ns(latest), &instant(now).to_zoned(jiff::tz::TimeZone::UTC));
            assert_eq!(resolved, Some(unix_ns(expected[0])..unix_ns(expected[1])), "{since}");
        }
    }
}
