//! Turns the stretch that the user has asked for into the times of one window.

use std::ops::Range;
use std::path::{Path, PathBuf};

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, ToSpan, civil};
use perftap_common::recording::window_file::WindowFile;
use rayon::prelude::*;

use crate::recording::{container, heading};

/// A time of day is taken to be the first such time after this long before the window's start.
const TIME_OF_DAY_LEAD: SignedDuration = SignedDuration::from_hours(1);

/// One end of a stretch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    AfterStart { ns: u64 },
    BeforeEnd { ns: u64 },
    TimeOfDay(civil::Time),
    Instant { unix_ns: u64 },
}

/// An end that is `None` is that of the window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stretch {
    pub from: Option<Moment>,
    pub to: Option<Moment>,
}

/// A stretch in one window, on the controller's clock.
#[derive(Clone)]
pub struct Bounds {
    pub window_start_unix_ns: u64,
    pub unix_ns: Range<u64>,
}

impl Stretch {
    /// Returns the stretch of the window that has these files, or `None` if none of them can be read.
    pub fn bounds_in(self, paths: &[PathBuf]) -> Option<Bounds> {
        let starts =
            paths.par_iter().filter_map(|path| Some(heading::corrected_start_unix_ns(&heading::read(path)?)));
        let start_unix_ns = starts.min()?;
        let end_unix_ns =
            || paths.par_iter().filter_map(|path| read_end(path)).max().unwrap_or(start_unix_ns);
        Some(self.bounds(start_unix_ns, end_unix_ns))
    }

    /// Only a whole file tells its end, so `end_unix_ns` is called only if that is needed.
    pub fn bounds(self, start_unix_ns: u64, end_unix_ns: impl Fn() -> u64) -> Bounds {
        let resolve = |moment| match moment {
            Moment::AfterStart { ns } => start_unix_ns.saturating_add(ns),
            Moment::BeforeEnd { ns } => end_unix_ns().saturating_sub(ns),
            Moment::TimeOfDay(time) => on_day_of(time, start_unix_ns, &TimeZone::system()).unwrap_or(0),
            Moment::Instant { unix_ns } => unix_ns,
        };
        let unix_ns = self.from.map_or(0, resolve)..self.to.map_or(u64::MAX, resolve);
        Bounds { window_start_unix_ns: start_unix_ns, unix_ns }
    }
}

fn read_end(path: &Path) -> Option<u64> {
    let file = WindowFile::read(&container::read(path).ok()?.bytes).ok()?;
    Some(heading::corrected_start_unix_ns(&file).saturating_add(file.elapsed_ns?))
}

/// Returns the instant at which a window that has begun at `start_unix_ns` had that time of day.
fn on_day_of(time: civil::Time, start_unix_ns: u64, zone: &TimeZone) -> Option<u64> {
    let start = Timestamp::from_nanosecond(start_unix_ns.into()).ok()?;
    let earliest = start.checked_sub(TIME_OF_DAY_LEAD).ok()?.to_zoned(zone.clone());
    let same_day = earliest.with().time(time).build().ok()?;
    let found = if same_day < earliest { same_day.checked_add(1.day()).ok()? } else { same_day };
    found.timestamp().as_nanosecond().try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_of_day_is_near_the_start_even_across_midnight() {
        let unix_ns = |text: &str| text.parse::<Timestamp>().unwrap().as_nanosecond() as u64;
        for (start, time, expected) in [
            ("2027-01-31T23:59:00Z", "00:01", "2027-02-01T00:01:00Z"),
            ("2027-01-31T23:59:00Z", "23:59:30", "2027-01-31T23:59:30Z"),
            ("2027-02-01T00:00:10Z", "23:59", "2027-01-31T23:59:00Z"),
        ] {
            let found = on_day_of(time.parse().unwrap(), unix_ns(start), &TimeZone::UTC);
            assert_eq!(found, Some(unix_ns(expected)), "{time}");
        }
    }
}
