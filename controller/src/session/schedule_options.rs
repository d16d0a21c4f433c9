//! The options that say when to measure. All of them are checked before anything starts.

use std::time::Duration;

use clap::Args;
use jiff::{Timestamp, ToSpan, Zoned, civil};
use perftap_common::clock::{self, parse_duration};
use perftap_common::condition::Condition;
use perftap_common::control::{MAX_KEPT, Request, Timing, Trigger, parse_label};
use perftap_common::formula::Formula;
use perftap_common::metric;
use perftap_common::spec::{Changes, Spec};
use serde::{Deserialize, Serialize};

use crate::support::failure::Failure;

#[derive(Args, Clone, Debug, Default, Serialize, Deserialize)]
#[command(next_help_heading = "When to measure")]
pub struct When {
    /// A name for the window
    #[arg(short, long, value_parser = parse_label)]
    pub label: Option<String>,
    /// Have the agents close the window after this long, as in 10s
    #[arg(long = "for", value_name = "TIME", value_parser = parse_duration)]
    pub duration: Option<Duration>,
    /// Open it after this long
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    after: Option<Duration>,
    /// Open it at a time, as in 14:30, "2027-01-31 02:00" or @UNIX-SECONDS
    #[arg(long, value_name = "TIME", value_parser = parse_time, conflicts_with = "after")]
    at: Option<u64>,
    /// Open one again and again, this far apart
    #[arg(long, value_name = "TIME", value_parser = parse_duration, conflicts_with_all = ["condition", "at_region"])]
    every: Option<Duration>,
    /// Open it once this holds, as in 'cpus < 0.5 for 2s'
    #[arg(long = "when", value_name = "EXPR", value_parser = check_syntax)]
    condition: Option<String>,
    /// Open it as a region is entered for the Nth time, as in step:100
    #[arg(long, value_name = "NAME[:N]", value_parser = parse_entry, conflicts_with = "condition")]
    at_region: Option<(String, u64)>,
    /// How many times to fire; 0 for no end [default: 1, and no end with --every]
    #[arg(long, value_name = "N")]
    count: Option<u32>,
    /// Keep only the latest N of these windows on disk
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_KEPT)))]
    keep: Option<u32>,
    /// Hold the latest stretch in memory, for `snapshot` or a trigger to save
    #[arg(long, value_name = "TIME", value_parser = parse_duration, conflicts_with = "duration")]
    pub last: Option<Duration>,
}

impl When {
    /// Whether the window waits for something.
    pub fn is_pending(&self) -> bool {
        self.fires() || self.last.is_some()
    }

    fn fires(&self) -> bool {
        self.after.is_some()
            || self.at.is_some()
            || self.every.is_some()
            || self.condition.is_some()
            || self.at_region.is_some()
    }

    /// Makes its time the same instant for whoever reads it later. That is no sooner than `earliest_unix_ns`.
    pub fn pinned(&self, earliest_unix_ns: u64) -> Self {
        let at = self.first_unix_ns().map(|first_ns| first_ns.max(earliest_unix_ns));
        Self { at, after: None, ..self.clone() }
    }

    fn first_unix_ns(&self) -> Option<u64> {
        let after = self.after.or(self.every.map(|_| Duration::ZERO));
        self.at.or(after.map(|after| clock::unix_ns() + clock::nanos(after)))
    }

    /// What can be checked with no session.
    pub fn check(&self) -> Result<(), Failure> {
        let repeats = self.every.is_some() || self.count.is_some_and(|count| count != 1);
        let can_repeat = self.every.is_some() || self.condition.is_some() || self.at_region.is_some();
        let faults = [
            (
                repeats && !can_repeat,
                "--count needs something that fires again; add --every, --when or --at-region",
            ),
            (
                self.count.is_some() && !self.fires(),
                "--count needs something that fires; add --every, --when or --at-region",
            ),
            (
                repeats && self.duration.is_none() && self.last.is_none(),
                "each window must close before the next opens; add --for TIME",
            ),
            (
                self.every.zip(self.duration).is_some_and(|(every, length)| length >= every),
                "--for must be shorter than --every",
            ),
            (
                self.every.is_some_and(|every| every < Duration::from_millis(10)),
                "--every is too short; give 10ms or more",
            ),
            (
                self.keep.is_some() && !repeats && self.last.is_none(),
                "--keep needs several windows; add --every, --count or --last",
            ),
        ];
        faults.iter().find(|(holds, _)| *holds).map_or(Ok(()), |(_, why)| Err(Failure::Usage((*why).into())))
    }

    /// `changes` go over `defaults`. This clock is `ahead_ns` of the one that the times were given by.
    pub fn request(&self, defaults: &Spec, changes: Changes, ahead_ns: i64) -> Result<Request, Failure> {
        self.check()?;
        let spec = defaults.with(&changes);
        let names = [spec.counter_names(), metric::OFF_CPU.into()].concat();
        let resolve = &mut |name: &str| metric::resolve(name, &names, &spec.metrics);
        let condition = self
            .condition
            .as_ref()
            .map(|text| Condition::parse(text, resolve))
            .transpose()
            .map_err(Failure::Usage)?;
        if spec.cpus.is_some() && self.at_region.is_some() && self.last.is_some() {
            return Err(Failure::Usage(
                "a flight recorder of whole CPUs has no regions; leave out -a and -C".into(),
            ));
        }
        let region = self.at_region.clone().map(|(name, entries)| Trigger::Region { name, entries });
        let timing = Timing {
            due_ns: self
                .first_unix_ns()
                .map(|unix_ns| clock::monotonic_at(unix_ns.saturating_add_signed(ahead_ns))),
            every_ns: self.every.map(clock::nanos),
            trigger: condition.map(Trigger::When).or(region),
            count: self.count.or(self.every.is_none().then_some(1)).filter(|count| *count > 0),
            keep: self.keep,
            last_ns: self.last.map(clock::nanos),
        };
        Ok(Request {
            label: self.label.clone(),
            changes,
            duration_ns: self.duration.map(clock::nanos),
            timing: self.is_pending().then_some(timing),
            ..Request::default()
        })
    }
}

/// Its names are looked up where the session is.
fn check_syntax(text: &str) -> Result<String, String> {
    Condition::parse(text, &mut |name| Ok(Formula::Name(name.into()))).map(|_| text.into())
}

/// A name may itself have colons.
fn parse_entry(text: &str) -> Result<(String, u64), String> {
    let is_number = |(_, number): &(&str, &str)| {
        number.trim().trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit())
    };
    let (name, entry) = text.rsplit_once(':').filter(is_number).unwrap_or((text, "1"));
    let entry = entry
        .trim()
        .parse()
        .ok()
        .filter(|entry| *entry > 0)
        .ok_or("entries count from 1; write it like step:100")?;
    if name.is_empty() || name.len() > 255 {
        return Err("a region's name has 1 to 255 bytes; write it like step:100".into());
    }
    Ok((name.into(), entry))
}

/// In nanoseconds since 1970.
fn parse_time(text: &str) -> Result<u64, String> {
    time_after(text.trim(), &Zoned::now())
}

/// A time of day is the next one.
fn time_after(text: &str, now: &Zoned) -> Result<u64, String> {
    let padded = if text.find(':') == Some(1) { format!("0{text}") } else { text.into() };
    let of_unix = || {
        Timestamp::from_duration(
            text.strip_prefix('@')?
                .parse()
                .ok()
                .and_then(|s| jiff::SignedDuration::try_from_secs_f64(s).ok())?,
        )
        .ok()
    };
    let of_date =
        || Some(text.parse::<civil::DateTime>().ok()?.to_zoned(now.time_zone().clone()).ok()?.timestamp());
    let of_day = || {
        let today = now.with().time(padded.parse().ok().filter(|_| text.contains(':'))?).build().ok()?;
        Some(if today > *now { today } else { today.checked_add(1.day()).ok()? }.timestamp())
    };
    let time = of_unix().or_else(|| text.parse().ok()).or_else(of_date).or_else(of_day);
    match time
        .ok_or("it is not a time; write it like 14:30, \"2027-01-31 02:00\" or @1800000000, or use --after")?
    {
        time if time < now.timestamp() => {
            Err(format!("that has passed, as it is now {}", now.strftime("%F %T %Z")))
        }
        time => u64::try_from(time.as_nanosecond()).map_err(|_| "that is too far ahead".into()),
    }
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
            time_after(text, &now)
                .map(|ns| (ns as i128 - now.timestamp().as_nanosecond()) / 3_600_000_000_000)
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

    #[test]
    fn a_regions_name_may_have_colons() {
        assert_eq!(parse_entry("ns::step:100"), Ok(("ns::step".into(), 100)));
        assert_eq!(parse_entry("ns::step"), Ok(("ns::step".into(), 1)));
        assert!(["step:0", "step:-1", "step:", ":3"].iter().all(|text| parse_entry(text).is_err()));
    }
}
