//! What a window measures.

use serde::{Deserialize, Serialize};

use crate::condition::Condition;
use crate::cpus::Cpus;
use crate::event::{self, Event};
use crate::metric::{Metric, OFF_CPU};

const DEFAULT_COUNTERS: &str =
    "task-clock,page-faults,context-switches,cpu-migrations,cycles,instructions,branch-misses,cache-misses";

/// Just off 1000, so that samples do not fall in step with a job's own timers.
pub const DEFAULT_RATE: Rate = Rate::Hertz(999);

const MAX_HERTZ: u64 = 100_000;

const MAX_SAMPLE_RATE: &str = "/proc/sys/kernel/perf_event_max_sample_rate";

/// The most that the kernel copies: a record's length has 16 bits.
const MAX_STACK_BYTES: u64 = 65_528;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spec {
    pub counters: Vec<Event>,
    /// Other counters, that windows take in turn with the first.
    pub later_sets: Vec<Vec<Event>>,
    pub metrics: Vec<Metric>,
    /// Whole CPUs to measure, in place of the job.
    pub cpus: Option<Cpus>,
    pub sample_event: Event,
    /// `None` for counters only.
    pub rate: Option<Rate>,
    pub stack_bytes: u32,
    pub off_cpu: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rate {
    /// Samples for each second that a thread runs.
    Hertz(u64),
    /// Events between two samples.
    Period(u64),
}

impl Default for Spec {
    fn default() -> Self {
        Self {
            counters: event::parse_list(DEFAULT_COUNTERS).expect("the default counters are known"),
            later_sets: Vec::new(),
            metrics: Vec::new(),
            cpus: None,
            sample_event: event::parse_event("cpu-clock").expect("cpu-clock is known"),
            rate: Some(DEFAULT_RATE),
            stack_bytes: 32 * 1024,
            off_cpu: false,
        }
    }
}

/// What a user asked to be different from a spec.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Changes {
    /// One set, or several to take in turn; none leaves the counters as they are.
    pub sets: Vec<Vec<Event>>,
    pub metrics: Vec<Metric>,
    pub cpus: Option<Cpus>,
    pub sample_event: Option<Event>,
    pub hertz: Option<u64>,
    pub period: Option<u64>,
    pub stack_bytes: Option<u32>,
    pub off_cpu: bool,
}

impl Spec {
    pub fn with(&self, changes: &Changes) -> Self {
        let rate = match (changes.period, changes.hertz) {
            (Some(period), _) => Some(Rate::Period(period)),
            (None, Some(0)) => None,
            (None, Some(hertz)) => Some(Rate::Hertz(hertz)),
            // A period belongs to the event that it was given for.
            (None, None) if changes.sample_event.is_some() => {
                self.rate.filter(|rate| matches!(rate, Rate::Hertz(_))).or(Some(DEFAULT_RATE))
            }
            (None, None) => self.rate,
        };
        let (counters, later_sets) = changes.sets.split_first().unwrap_or((&self.counters, &self.later_sets));
        Self {
            counters: counters.clone(),
            later_sets: later_sets.into(),
            metrics: if changes.metrics.is_empty() { &self.metrics } else { &changes.metrics }.clone(),
            cpus: changes.cpus.clone().or_else(|| self.cpus.clone()),
            sample_event: changes.sample_event.clone().unwrap_or_else(|| self.sample_event.clone()),
            rate,
            stack_bytes: changes.stack_bytes.unwrap_or(self.stack_bytes),
            off_cpu: changes.off_cpu || self.off_cpu,
        }
    }

    pub fn sets(&self) -> impl Iterator<Item = &Vec<Event>> {
        [&self.counters].into_iter().chain(&self.later_sets)
    }

    /// The names that a metric may use without their being looked up.
    pub fn counter_names(&self) -> Vec<&str> {
        let events = self.sets().flatten().map(|event| event.name.as_str());
        events.chain(OFF_CPU.into_iter().filter(|_| self.off_cpu)).collect()
    }

    /// What the window with this `turn` measures: one set, and the events that its metrics need.
    pub fn for_window(&self, turn: usize) -> Self {
        let mut counters = self.sets().nth(turn % (1 + self.later_sets.len())).cloned().unwrap_or_default();
        add_missing(&mut counters, self.metrics.iter().flat_map(Metric::events));
        Self { counters, later_sets: Vec::new(), ..self.clone() }
    }

    /// What is measured while a trigger waits: for a flight recorder a window's worth, and in any
    /// case what the condition names.
    pub fn for_watching(&self, condition: Option<&Condition>, is_recorded: bool) -> Self {
        let names = condition.map(Condition::names).unwrap_or_default();
        let mut spec = self.for_window(0);
        if !is_recorded {
            spec = Self { counters: Vec::new(), rate: None, stack_bytes: 0, off_cpu: false, ..spec };
        }
        spec.off_cpu |= names.iter().any(|name| OFF_CPU.contains(&name.as_str()));
        let known = |name: &String| self.sets().flatten().find(|event| event.name == *name).cloned();
        add_missing(
            &mut spec.counters,
            names.iter().filter_map(|name| known(name).or_else(|| event::parse_event(name).ok())),
        );
        spec
    }
}

pub(crate) fn add_missing(events: &mut Vec<Event>, more: impl IntoIterator<Item = Event>) {
    for event in more {
        if events.iter().all(|other| other.name != event.name) {
            events.push(event);
        }
    }
}

/// A number with an optional K, M or G, which are powers of `kilo`, and then an optional unit. It may
/// have a fraction, as in 1.5M, if the result is whole.
fn quantity(text: &str, kilo: u64, units: &[&str]) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase().replace('_', "");
    let text = units.iter().find_map(|unit| text.strip_suffix(unit)).unwrap_or(&text);
    let scaled = |(prefix, power)| Some((text.strip_suffix(prefix)?, kilo.pow(power)));
    let Some((number, scale)) = [('k', 1), ('m', 2), ('g', 3)].into_iter().find_map(scaled) else {
        // A fraction is refused here, since 1.000 is a thousand in many countries.
        return text.trim().parse().ok();
    };
    let (whole, fraction) = number.trim().split_once('.').unwrap_or((number.trim(), ""));
    let amount = format!("{whole}{fraction}").parse::<u64>().ok()?.checked_mul(scale)?;
    let divisor = 10_u64.checked_pow(fraction.len().try_into().ok()?)?;
    amount.is_multiple_of(divisor).then_some(amount / divisor)
}

pub fn parse_hertz(text: &str) -> Result<u64, String> {
    if text.trim().eq_ignore_ascii_case("max") {
        return highest_hertz();
    }
    quantity(text, 1000, &["hz"]).filter(|hertz| *hertz <= MAX_HERTZ).ok_or_else(|| {
        format!(
            "{text:?} is not a frequency; give 1 to {MAX_HERTZ} samples a second, max, or 0 for counters only"
        )
    })
}

fn highest_hertz() -> Result<u64, String> {
    let limit =
        std::fs::read_to_string(MAX_SAMPLE_RATE).ok().and_then(|text| text.trim().parse::<u64>().ok());
    limit.map(|hertz| hertz.clamp(1, MAX_HERTZ)).ok_or_else(|| {
        format!("max needs {MAX_SAMPLE_RATE}, which cannot be read; give a number of samples a second")
    })
}

pub fn parse_period(text: &str) -> Result<u64, String> {
    quantity(text, 1000, &[]).filter(|period| (1..1 << 63).contains(period)).ok_or_else(|| {
        format!(
            "{text:?} is not a period; give the number of events between samples, 1 or more, as in 5000 or 1M"
        )
    })
}

pub fn parse_stack_bytes(text: &str) -> Result<u32, String> {
    quantity(text, 1024, &["ib", "b"])
        .filter(|bytes| *bytes <= 64 * 1024)
        .map(|bytes| bytes.next_multiple_of(8).min(MAX_STACK_BYTES) as u32)
        .ok_or_else(|| format!("{text:?} is not a stack size; give up to 64K, as in 8192 or 32K"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_quantities_as_people_type_them() {
        assert_eq!(["999", "4k", "99 Hz", "2kHz"].map(|t| parse_hertz(t).unwrap()), [999, 4000, 99, 2000]);
        assert_eq!(
            ["32K", "8 KiB", "64k", "13"].map(|t| parse_stack_bytes(t).unwrap()),
            [32768, 8192, 65528, 16]
        );
        assert_eq!(
            ["1M", "2.5m", "10 K", "3G", "0.001k"].map(|t| parse_period(t).unwrap()),
            [1_000_000, 2_500_000, 10_000, 3_000_000_000, 1]
        );
        for text in ["M", ".k", "1.000", "1.0005k", "1.2.3M", "1kM", "-1M", "99999999999G"] {
            assert!(parse_period(text).is_err(), "{text}");
        }
        assert!(parse_hertz("-1").is_err() && parse_hertz("1000000").is_err());
        assert!(parse_period("0").is_err() && parse_stack_bytes("1M").is_err());
    }

    #[test]
    fn naming_a_sample_event_turns_sampling_on() {
        let counters_only = Spec::default().with(&Changes { hertz: Some(0), ..Changes::default() });
        assert_eq!(counters_only.rate, None);
        let changes = Changes { sample_event: event::parse_event("faults").ok(), ..Changes::default() };
        assert_eq!(counters_only.with(&changes).rate, Some(DEFAULT_RATE));
    }
}
