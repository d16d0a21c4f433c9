//! Counters in the JSON: their totals, and their values over time.

use perftap_common::process::Pid;
use serde::Serialize;

use super::availability::Availability;
use super::by_name::ByName;
use crate::analysis::{CounterSeries, CounterTotal, Source, Unit};
use crate::support::units::{TICK_NS, is_in_ticks};

/// Counters by the names of their events.
pub type CountersJson<'a> = ByName<CounterJson<'a>>;

/// A count, or the reason why there is none.
#[derive(Serialize)]
pub struct CounterJson<'a> {
    pub status: Availability,
    pub value: Option<u64>,
    /// The unit of the value, unless it is a number of events.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unit: Option<&'static str>,
    /// The step in which the value moves, where that is more than 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resolution: Option<u64>,
    /// The value in the unit that sysfs gives for the event.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub converted: Option<ConvertedJson<'a>>,
    #[serde(flatten)]
    pub scaling: Option<ScalingJson>,
    /// Whether the count leaves out what happened in the kernel.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub user_only: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub why: Option<&'a str>,
}

/// A count that has been multiplied by its event's scale.
#[derive(Serialize)]
pub struct ConvertedJson<'a> {
    value: f64,
    /// This is `None` if the result is still a number of events.
    unit: Option<&'a str>,
    scale: f64,
}

/// The readings from which the value of a multiplexed event was estimated.
#[derive(Serialize)]
pub struct ScalingJson {
    raw: u64,
    enabled_ns: u64,
    running_ns: u64,
}

impl<'a> CounterJson<'a> {
    pub fn of(counter: &'a CounterTotal) -> Self {
        let count = counter.outcome.as_ref().ok();
        let scaling = count.and_then(|count| count.scaling);
        Self {
            status: match &counter.outcome {
                Ok(_) if scaling.is_some() => Availability::Scaled,
                Ok(_) => Availability::Ok,
                Err(missing) => Availability::of_missing(missing),
            },
            value: count.map(|count| count.value),
            unit: (counter.unit != Unit::Events).then(|| counter.unit.symbol()),
            resolution: is_in_ticks(&counter.name).then_some(TICK_NS),
            converted: count.zip(counter.scale.as_ref()).map(|(count, scale)| ConvertedJson {
                value: count.value as f64 * scale.factor,
                unit: (!scale.unit.is_empty()).then_some(&scale.unit),
                scale: scale.factor,
            }),
            scaling: scaling.map(|scaling| ScalingJson {
                raw: scaling.raw,
                enabled_ns: scaling.enabled_ns,
                running_ns: scaling.running_ns,
            }),
            user_only: count.is_some_and(|count| count.source == Source::PerfUserOnly),
            why: counter.outcome.as_ref().err().map(|missing| missing.why.as_str()),
        }
    }

    pub fn by_name(counters: &'a [CounterTotal]) -> CountersJson<'a> {
        counters.iter().map(|counter| (counter.name.clone(), Self::of(counter))).collect()
    }

    /// Returns `STATUS: WHY` if there is no count, for a format that has only one text field for both.
    pub fn describe_missing(&self) -> Option<String> {
        self.why.map(|why| format!("{}: {why}", self.status))
    }
}

/// What one agent counted in each interval. The times are relative to the start of the window.
#[derive(Serialize)]
pub struct SeriesJson<'a> {
    host: &'a str,
    pid: Pid,
    /// The start of the first interval. Each later interval starts where the previous one ends.
    start_ns: u64,
    end_ns: &'a [u64],
    counters: ByName<&'a [u64]>,
}

impl<'a> SeriesJson<'a> {
    pub fn of(series: &'a CounterSeries) -> Self {
        Self {
            host: &series.host,
            pid: series.pid,
            start_ns: series.start_ns,
            end_ns: &series.end_ns,
            counters: series.counters.iter().map(|(name, amounts)| (name.clone(), &amounts[..])).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::{Count, Scaling};

    /// The golden recordings were taken without a PMU, so they have no multiplexed event.
    #[test]
    fn a_multiplexed_counter_has_its_readings() {
        let scaling = Some(Scaling { raw: 5, enabled_ns: 40, running_ns: 20 });
        let count = Count { value: 10, source: Source::PerfUserOnly, scaling };
        let counter =
            CounterTotal { name: "cycles".into(), unit: Unit::Events, scale: None, outcome: Ok(count) };
        assert_eq!(
            serde_json::to_string(&CounterJson::of(&counter)).unwrap(),
            r#"{"status":"scaled","value":10,"raw":5,"enabled_ns":40,"running_ns":20,"user_only":true}"#
        );
    }
}
