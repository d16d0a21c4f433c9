//! The options that say when to measure.

use std::str::FromStr;
use std::time::Duration;

use jiff::{Timestamp, Zoned};
use perftap_common::clock;
use perftap_common::condition::Condition;
use perftap_common::control::{MAX_KEPT, ScheduleKind, StartRequest, Timing, Trigger};
use perftap_common::formula::Formula;
use perftap_common::metric;
use perftap_common::spec::{Spec, SpecChanges};
use serde::{Deserialize, Serialize};

use crate::support::failure::Failure;

const MIN_REPEAT_INTERVAL: Duration = Duration::from_millis(10);
const MAX_REGION_NAME_BYTES: usize = 255;

/// When windows open and close. By default, one window opens at once and stays open until it is stopped.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ScheduleOptions {
    pub label: Option<String>,
    /// The length of each window, from `--for`.
    pub duration: Option<Duration>,
    /// The delay before the first window opens, or before the trigger is watched.
    pub after: Option<Duration>,
    /// The same as `after`, but as a time on the controller's clock.
    #[serde(rename = "at")]
    pub at_unix_ns: Option<u64>,
    pub every: Option<Duration>,
    /// The text of `--when`. Its names are resolved on the node that has the session.
    pub condition: Option<String>,
    pub at_region: Option<RegionEntry>,
    /// The number of times to fire, where 0 means no end.
    pub count: Option<u32>,
    /// The number of the latest windows to keep on disk.
    pub keep: Option<u32>,
    /// The length of time that a flight recorder holds. Firing then saves that, and opens no window.
    pub last: Option<Duration>,
}

impl ScheduleOptions {
    /// Returns whether the start waits for a time, a trigger or a snapshot, instead of opening a window now.
    pub fn is_deferred(&self) -> bool {
        self.fires() || self.last.is_some()
    }

    /// Returns the kind of the schedule, if the start is deferred.
    pub fn kind(&self) -> Option<ScheduleKind> {
        match self.last {
            Some(_) => Some(ScheduleKind::FlightRecorder),
            None => self.fires().then_some(ScheduleKind::Windows),
        }
    }

    fn fires(&self) -> bool {
        self.after.is_some() || self.at_unix_ns.is_some() || self.repeatable_causes() > 0
    }

    /// Returns how many of the options that can fire more than once are given.
    fn repeatable_causes(&self) -> usize {
        usize::from(self.every.is_some())
            + usize::from(self.condition.is_some())
            + usize::from(self.at_region.is_some())
    }

    /// Returns a copy whose first time is absolute, and so the same for every node whenever it reads it.
    /// That time is no earlier than `earliest_unix_ns`.
    pub fn with_absolute_time(&self, earliest_unix_ns: u64) -> Self {
        let at_unix_ns = self.first_unix_ns().map(|first_ns| first_ns.max(earliest_unix_ns));
        Self { at_unix_ns, after: None, ..self.clone() }
    }

    fn first_unix_ns(&self) -> Option<u64> {
        let delay = self.after.or(self.every.map(|_| Duration::ZERO));
        self.at_unix_ns.or(delay.map(|delay| clock::unix_ns() + clock::nanos(delay)))
    }

    /// Checks all that can be checked without a session.
    pub fn check(&self) -> Result<(), Failure> {
        self.check_conflicts()?;
        let repeats = self.every.is_some() || self.count.is_some_and(|count| count != 1);
        let mistake = if repeats && self.repeatable_causes() == 0 {
            "--count needs something that fires again; add --every, --when or --at-region"
        } else if self.count.is_some() && !self.fires() {
            "--count needs something that fires; add --every, --when or --at-region"
        } else if repeats && self.duration.is_none() && self.last.is_none() {
            "each window must close before the next opens; add --for TIME"
        } else if self.every.zip(self.duration).is_some_and(|(every, duration)| duration >= every) {
            "--for must be shorter than --every"
        } else if self.every.is_some_and(|every| every < MIN_REPEAT_INTERVAL) {
            "--every is too short; give 10ms or more"
        } else if self.keep.is_some() && !repeats && self.last.is_none() {
            "--keep needs several windows; add --every, --count or --last"
        } else {
            return Ok(());
        };
        Err(Failure::usage(mistake))
    }

    /// Refuses for the library what the command line's parser has refused already.
    fn check_conflicts(&self) -> Result<(), Failure> {
        let mistake = if self.after.is_some() && self.at_unix_ns.is_some() {
            "--after and --at both say when to begin; choose one"
        } else if self.repeatable_causes() > 1 {
            "--every, --when and --at-region exclude each other; choose one"
        } else if self.last.is_some() && self.duration.is_some() {
            "a flight recorder's windows are as long as --last says; leave out --for"
        } else if self.last.is_some_and(|last| last.is_zero()) {
            "--last would hold nothing; give a time above zero"
        } else if self.is_deferred() && self.duration.is_some_and(|duration| duration.is_zero()) {
            "--for would measure nothing; give a time above zero"
        } else if self.keep.is_some_and(|keep| !(1..=MAX_KEPT).contains(&keep)) {
            &format!("--keep is out of range; give 1 to {MAX_KEPT}")
        } else {
            return Ok(());
        };
        Err(Failure::usage(mistake))
    }

    /// Checks the options, and returns the request to measure `defaults` with `changes` on this schedule.
    ///
    /// `clock_ahead_ns` is how far this node's clock is ahead of the controller's.
    pub fn request(
        &self,
        defaults: &Spec,
        changes: SpecChanges,
        clock_ahead_ns: i64,
    ) -> Result<StartRequest, Failure> {
        self.check()?;
        let due_unix_ns = self.first_unix_ns().map(|unix_ns| unix_ns.saturating_add_signed(clock_ahead_ns));
        let default_count = if self.every.is_some() { 0 } else { 1 };
        let timing = Timing {
            due_ns: due_unix_ns.map(clock::monotonic_at),
            every_ns: self.every.map(clock::nanos),
            trigger: self.trigger(&defaults.with(&changes))?,
            count: Some(self.count.unwrap_or(default_count)).filter(|count| *count > 0),
            keep: self.keep,
            last_ns: self.last.map(clock::nanos),
        };
        Ok(StartRequest {
            label: self.label.clone(),
            changes,
            duration_ns: self.duration.map(clock::nanos),
            timing: self.is_deferred().then_some(timing),
            ..StartRequest::default()
        })
    }

    /// Returns the trigger that the options ask for, and checks that it can fire while `spec` is measured.
    fn trigger(&self, spec: &Spec) -> Result<Option<Trigger>, Failure> {
        let trigger = if let Some(text) = &self.condition {
            let counters = [spec.counter_names(), metric::OFF_CPU.into()].concat();
            let resolve = &mut |name: &str| metric::resolve(name, &counters, &spec.metrics);
            Trigger::Condition(Condition::parse(text, resolve).map_err(Failure::usage)?)
        } else if let Some(RegionEntry { name, number }) = self.at_region.clone() {
            Trigger::Region { name, entries: number }
        } else {
            return Ok(None);
        };
        // There is no wildcard here, so that a new kind of trigger does not compile until it has an option.
        match trigger {
            Trigger::Region { .. } if spec.cpus.is_some() && self.last.is_some() => {
                Err(Failure::usage("a flight recorder of whole CPUs has no regions; leave out -a and -C"))
            }
            Trigger::Condition(_) | Trigger::Region { .. } => Ok(Some(trigger)),
        }
    }
}

/// Checks the syntax of a condition, but not its names, which depend on the session.
pub fn check_condition_syntax(text: &str) -> Result<(), Failure> {
    Condition::parse(text, &mut |name| Ok(Formula::Name(name.into()))).map_err(Failure::usage)?;
    Ok(())
}

/// Returns `time` in nanoseconds since 1970, and fails if it is before `now`.
pub fn future_unix_ns(time: Timestamp, now: &Zoned) -> Result<u64, Failure> {
    if time < now.timestamp() {
        return Err(Failure::Usage(format!("that has passed, as it is now {}", now.strftime("%F %T %Z"))));
    }
    u64::try_from(time.as_nanosecond()).map_err(|_| Failure::usage("that is too far ahead"))
}

/// The Nth entry into a region, written `NAME:N`. It is sent to other nodes as a pair.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "(String, u64)", into = "(String, u64)")]
pub struct RegionEntry {
    name: String,
    /// The number of the entry, counted from 1.
    number: u64,
}

impl RegionEntry {
    pub fn new(name: &str, number: u64) -> Result<Self, Failure> {
        if number == 0 {
            return Err(Failure::usage("entries count from 1; write it like step:100"));
        }
        if name.is_empty() || name.len() > MAX_REGION_NAME_BYTES {
            return Err(Failure::usage("a region's name has 1 to 255 bytes; write it like step:100"));
        }
        Ok(Self { name: name.into(), number })
    }
}

impl FromStr for RegionEntry {
    type Err = Failure;

    fn from_str(text: &str) -> Result<Self, Failure> {
        let is_numeric = |text: &str| text.trim().trim_start_matches('-').bytes().all(|b| b.is_ascii_digit());
        // A name may itself contain colons, so only a numeric ending is the number of the entry.
        match text.rsplit_once(':') {
            Some((name, number)) if is_numeric(number) => Self::new(name, number.trim().parse().unwrap_or(0)),
            _ => Self::new(text, 1),
        }
    }
}

impl From<(String, u64)> for RegionEntry {
    fn from((name, number): (String, u64)) -> Self {
        Self { name, number }
    }
}

impl From<RegionEntry> for (String, u64) {
    fn from(entry: RegionEntry) -> Self {
        (entry.name, entry.number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_regions_name_may_have_colons() {
        let parse = |text: &str| text.parse::<RegionEntry>().ok();
        assert_eq!(parse("ns::step:100"), Some(RegionEntry { name: "ns::step".into(), number: 100 }));
        assert_eq!(parse("ns::step"), Some(RegionEntry { name: "ns::step".into(), number: 1 }));
        assert!(["step:0", "step:-1", "step:", ":3"].iter().all(|text| parse(text).is_none()));
    }
}
