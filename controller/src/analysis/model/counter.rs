//! The totals of counters, for a window or any part of it.

use perftap_common::event::Scale;
use perftap_common::metric::{SYSTEM_TIME, USER_TIME};
use perftap_common::recording::frame::{Missing, Source, Unit};

use crate::recording::stretch::Interpolation;
use crate::support::units::{TICK_NS, is_in_ticks};

/// A stretch's counter is uncertain if interpolation can make it wrong by more than this share of itself.
const MAX_CERTAIN_ERROR: f64 = 0.1;

/// The total of one counter, or the reason why there is none.
#[derive(Clone, Debug, PartialEq)]
pub struct CounterTotal {
    pub name: String,
    pub unit: Unit,
    /// What one count stands for, if sysfs says so.
    pub scale: Option<Scale>,
    pub outcome: Result<Count, Missing>,
}

/// The value of a counter that was measured.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Count {
    /// This is an estimate if `scaling` is present.
    pub value: u64,
    pub source: Source,
    pub scaling: Option<Scaling>,
}

/// How a multiplexed event, which was on the PMU for only part of the time, has been scaled up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scaling {
    /// The count before it was scaled.
    pub raw: u64,
    pub enabled_ns: u64,
    pub running_ns: u64,
}

impl CounterTotal {
    /// Returns whether the counter was multiplexed, so that its value is an estimate.
    pub fn is_scaled(&self) -> bool {
        self.outcome.as_ref().is_ok_and(|count| count.scaling.is_some())
    }

    /// Returns whether the counter was measured, but only in user mode, for lack of permission.
    pub fn is_user_only(&self) -> bool {
        self.outcome.as_ref().is_ok_and(|count| count.source == Source::PerfUserOnly)
    }
}

/// Returns the value of the counter with that name, if it was measured.
pub fn counter_value(counters: &[CounterTotal], name: &str) -> Option<u64> {
    Some(counters.iter().find(|counter| counter.name == name)?.outcome.as_ref().ok()?.value)
}

/// Returns the CPU time by a clock of perf's, or else by the coarser times in `/proc`.
pub fn cpu_ns(counters: &[CounterTotal]) -> Option<u64> {
    clock_ns(counters)
        .or_else(|| counter_value(counters, USER_TIME)?.checked_add(counter_value(counters, SYSTEM_TIME)?))
}

/// Returns the CPU time by a clock of perf's, which is not rounded to ticks.
pub fn clock_ns(counters: &[CounterTotal]) -> Option<u64> {
    counter_value(counters, "task-clock").or_else(|| counter_value(counters, "cpu-clock"))
}

/// Returns the counters of a stretch that the interpolation at its ends can have changed noticeably.
pub fn uncertain_counters<'a>(
    counters: &'a [CounterTotal],
    interpolation: &'a Interpolation,
) -> impl Iterator<Item = &'a CounterTotal> {
    counters.iter().filter(|counter| {
        let resolution = if is_in_ticks(&counter.name) { 3.0 * TICK_NS as f64 } else { 1.0 };
        let margin = interpolation.margin(&counter.name);
        counter
            .outcome
            .as_ref()
            .is_ok_and(|count| margin > resolution.max(MAX_CERTAIN_ERROR * count.value as f64))
    })
}
