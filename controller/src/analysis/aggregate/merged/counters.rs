//! Lists the counters of many windows, and keeps track of the windows in which each was measured.
//!
//! Windows can take sets of events in turn, and a check can withdraw a counter from one window. Such a counter is
//! scaled to the length of all windows, as one that the kernel has multiplexed is.

use indexmap::IndexMap;
use perftap_common::metric::RSS;
use perftap_common::recording::frame::{Counter, Reading, Unit};

use crate::analysis::aggregate::counters::weaken_source;
use crate::analysis::model::CounterTotal;
use crate::support::units::count;

#[derive(Default)]
pub struct CounterList {
    counters: IndexMap<String, ListedCounter, foldhash::fast::RandomState>,
    windows: usize,
    duration_ns: u64,
}

struct ListedCounter {
    description: Counter,
    /// The number of the windows that have measured it, their length, and the index of the latest.
    windows: usize,
    measured_ns: u64,
    latest_window: Option<usize>,
    /// For memory, the index of the one window whose readings count, and its total.
    level: Option<(usize, u64)>,
}

/// What to do with a reading of the window that was added last.
pub enum Treatment {
    Add,
    /// It takes the place of those from earlier windows, since memory does not add up over time.
    Replace {
        window: usize,
        is_peak: bool,
    },
    Ignore,
}

impl CounterList {
    /// Adds the totals of a window, and returns their values in the order of this list.
    pub fn add(&mut self, totals: &[CounterTotal], duration_ns: u64) -> Vec<Option<u64>> {
        let window = self.windows;
        self.windows += 1;
        self.duration_ns = self.duration_ns.saturating_add(duration_ns);
        let mut values = Vec::with_capacity(totals.len());
        for CounterTotal { name, unit, outcome, .. } in totals {
            let source = || outcome.as_ref().map(|count| count.source).map_err(Clone::clone);
            let index = self.counters.get_index_of(name).unwrap_or_else(|| {
                let description = Counter { name: name.clone(), unit: *unit, source: source() };
                let listed = ListedCounter {
                    description,
                    windows: 0,
                    measured_ns: 0,
                    latest_window: None,
                    level: None,
                };
                self.counters.insert_full(name.clone(), listed).0
            });
            let (Ok(count), listed) = (outcome, &mut self.counters[index]) else { continue };
            match listed.windows {
                0 => listed.description.source = source(),
                _ => weaken_source(&mut listed.description.source, &source()),
            }
            listed.windows += 1;
            listed.measured_ns = listed.measured_ns.saturating_add(duration_ns);
            listed.latest_window = Some(window);
            if name == RSS || listed.level.is_none_or(|(_, peak)| count.value > peak) {
                listed.level = Some((window, count.value));
            }
            values.resize(values.len().max(index + 1), None);
            values[index] = Some(count.value);
        }
        values
    }

    /// Returns the index in this list of one of the last window's counters, and what to do with its readings.
    pub fn treatment(&self, name: &str) -> (u32, Treatment) {
        let Some((index, _, listed)) = self.counters.get_full(name) else { return (0, Treatment::Ignore) };
        let last = self.windows - 1;
        let treatment = match listed.description.unit {
            _ if listed.latest_window != Some(last) => Treatment::Ignore,
            Unit::BytesHeld if self.level_window(index as u32) == Some(last) => {
                Treatment::Replace { window: last, is_peak: name != RSS }
            }
            Unit::BytesHeld => Treatment::Ignore,
            _ => Treatment::Add,
        };
        (index as u32, treatment)
    }

    /// Returns the window whose readings of a counter of memory count.
    pub fn level_window(&self, counter: u32) -> Option<usize> {
        self.counters[counter as usize].level.map(|(window, _)| window)
    }

    pub fn descriptions(&self) -> Vec<Counter> {
        self.counters.values().map(|listed| listed.description.clone()).collect()
    }

    /// Returns the reading that stands for a sum over all windows.
    pub fn scaled(&self, counter: u32, sum: ReadingSum) -> Reading {
        let listed = &self.counters[counter as usize];
        if listed.windows == self.windows {
            return sum.to_reading(1.0, 0);
        }
        sum.to_reading(self.duration_ns as f64 / listed.measured_ns.max(1) as f64, listed.measured_ns)
    }

    /// Returns a warning for the counters that only some of the windows have.
    pub fn describe_partial(&self, all_windows: usize) -> Vec<String> {
        let mut names_by_count: IndexMap<usize, Vec<&str>> = IndexMap::new();
        for (name, listed) in &self.counters {
            if (1..all_windows).contains(&listed.windows) && listed.description.unit != Unit::BytesHeld {
                names_by_count.entry(listed.windows).or_default().push(name);
            }
        }
        let describe = |(windows, names): (usize, Vec<&str>)| {
            let [windows, all] = [windows, all_windows].map(|number| count(number as u64));
            format!(
                "{}: measured in {windows} of the {all} windows, and scaled to the length of all",
                names.join(", ")
            )
        };
        names_by_count.into_iter().map(describe).collect()
    }
}

/// A sum of one counter's readings over windows, each of which is scaled for multiplexing by itself.
#[derive(Clone, Copy, Default)]
pub struct ReadingSum {
    raw: u64,
    estimate: u64,
    /// The times enabled and running.
    shared: Option<(u64, u64)>,
}

impl ReadingSum {
    pub fn add(&mut self, reading: Reading) {
        self.raw = self.raw.saturating_add(reading.value);
        self.estimate = self.estimate.saturating_add(reading.estimate());
        if let Some((enabled_ns, running_ns)) = reading.shared {
            let sums = self.shared.get_or_insert_default();
            *sums = (sums.0.saturating_add(enabled_ns), sums.1.saturating_add(running_ns));
        }
    }

    /// Returns a reading whose estimate is `factor` times the sum's. One that has no times of its own is taken to have
    /// run for `measured_ns`.
    pub fn to_reading(self, factor: f64, measured_ns: u64) -> Reading {
        if self.raw == 0 || (factor == 1.0 && self.estimate == self.raw) {
            return Reading { value: self.raw, shared: self.shared };
        }
        let running_ns = self.shared.map_or(measured_ns, |(_, running_ns)| running_ns);
        let enabled_ns = running_ns as f64 * factor * self.estimate as f64 / self.raw as f64;
        Reading { value: self.raw, shared: Some((enabled_ns.round() as u64, running_ns)) }
    }
}
