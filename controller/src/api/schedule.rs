//! When the agents open windows by themselves.

use std::time::{Duration, SystemTime};

use jiff::{Timestamp, Zoned};

use crate::session::options::{RegionEntry, ScheduleOptions, check_condition_syntax, future_unix_ns};
use crate::support::failure::Failure;

/// When the agents open windows by themselves: at a time, repeatedly, or on a trigger.
///
/// Each method is the flag of `perftap start` that has its name, and they combine by the same rules. A
/// schedule is checked by [`Session::schedule`](crate::Session::schedule), where a mistake is an
/// [`Error::Usage`](crate::Error::Usage). The label and the length of the windows are
/// [`Options`](crate::Options).
///
/// ```no_run
/// use std::time::Duration;
/// use perftap::{Options, Schedule, Session};
///
/// let mut session = Session::open("train")?;
///
/// // Five seconds in every ten minutes, of which the latest 100 windows stay on disk.
/// let every_ten_minutes = Schedule::new().every(Duration::from_secs(600)).keep(100);
/// session.schedule(&every_ten_minutes, &Options::new().duration(Duration::from_secs(5)))?;
///
/// // Beside that, a flight recorder, which saves the last 30 seconds if the job stalls, or on request.
/// let on_stall = Schedule::new().last(Duration::from_secs(30)).when("cpus < 0.5 for 2s");
/// session.schedule(&on_stall, &Options::new().label("stall"))?;
/// let window = session.snapshot(Some("now"))?;
/// session.stop()?;
/// # Ok::<(), perftap::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Schedule {
    /// The options that need no conversion.
    options: ScheduleOptions,
    at: Option<SystemTime>,
    /// The name of a region, and the number of the entry into it.
    at_region: Option<(String, u64)>,
}

impl Schedule {
    /// Returns an empty schedule. It needs a time, a trigger or [`last`](Self::last) before it can be used.
    pub fn new() -> Self {
        Self::default()
    }

    /// Fires after this delay. With a trigger, that is watched from then on.
    pub fn after(mut self, delay: Duration) -> Self {
        self.options.after = Some(delay);
        self
    }

    /// Fires at this time, which must be in the future. With a trigger, that is watched from then on.
    pub fn at(mut self, time: SystemTime) -> Self {
        self.at = Some(time);
        self
    }

    /// Fires again and again, this far apart.
    pub fn every(mut self, interval: Duration) -> Self {
        self.options.every = Some(interval);
        self
    }

    /// Fires once a condition on the job's counters holds, such as `cpus < 0.5 for 2s`.
    pub fn when(mut self, condition: &str) -> Self {
        self.options.condition = Some(condition.into());
        self
    }

    /// Fires as the job enters the region `name` for the time that `entry` counts, from 1.
    pub fn at_region(mut self, name: &str, entry: u64) -> Self {
        self.at_region = Some((name.into(), entry));
        self
    }

    /// Fires this many times, or with 0 without end. The default is once, but no end with
    /// [`every`](Self::every).
    pub fn count(mut self, times: u32) -> Self {
        self.options.count = Some(times);
        self
    }

    /// Keeps only this many of the schedule's windows on disk, and removes the oldest.
    pub fn keep(mut self, windows: u32) -> Self {
        self.options.keep = Some(windows);
        self
    }

    /// Runs a flight recorder, which holds this much of the past in memory. Firing then saves that as a
    /// window, and so does [`Session::snapshot`](crate::Session::snapshot).
    pub fn last(mut self, length: Duration) -> Self {
        self.options.last = Some(length);
        self
    }

    /// Checks what the command line's parser would check, and returns the options of the verbs.
    pub(super) fn to_options(&self) -> Result<ScheduleOptions, Failure> {
        let mut options = self.options.clone();
        if let Some(condition) = &options.condition {
            check_condition_syntax(condition)?;
        }
        if let Some(time) = self.at {
            let in_context = |reason: &dyn std::fmt::Display| Failure::Usage(format!("--at: {reason}"));
            let time = Timestamp::try_from(time).map_err(|error| in_context(&error))?;
            options.at_unix_ns =
                Some(future_unix_ns(time, &Zoned::now()).map_err(|error| in_context(&error))?);
        }
        if let Some((name, entry)) = &self.at_region {
            options.at_region = Some(RegionEntry::new(name, *entry)?);
        }
        if !options.is_deferred() {
            return Err(Failure::usage(
                "the schedule waits for nothing; give it a time, a trigger or `last`, or call `start`",
            ));
        }
        Ok(options)
    }
}
