//! Compares the counters and the metrics of two windows, and warns of what makes them hard to compare.

use std::collections::BTreeMap;

use super::gpu::{self, GpuDiff};
use super::moved_functions;
use super::scatter::{self, Judge, Scatter};
use super::shares::{self, FALSE_ALARM_RATE, ShareChange};
use crate::analysis::model::{self, MetricKind, TimeKind, Unit, Window};
use crate::analysis::trends;
use crate::support::units::{Estimate, time};

/// There is a warning if the windows' shares of samples without their Python frames differ by more than this.
const MAX_UNREAD_DIFFERENCE: f64 = 0.05;

/// The warnings name this many directories of Python's source that have moved, at most.
const MAX_NAMED_MOVES: usize = 5;

/// A difference of up to this many events in a window, or of up to this share, is never significant.
const MAX_CHANCE_EVENTS: f64 = 10.0;
const MAX_CHANCE_SHARE: f64 = 0.01;

/// The differences between two windows.
pub struct Diff<'a> {
    pub windows: [&'a Window; 2],
    /// Every counter that either window has.
    pub counters: Vec<CounterChange>,
    /// The name and the values of every metric but the rates, which are in `counters`.
    pub metrics: Vec<(String, [Option<Estimate>; 2])>,
    /// What the scatter between windows says of each counter's rate and of each metric, by its name. This is empty
    /// unless enough windows have been merged.
    pub chances: BTreeMap<String, Chance>,
    /// The largest change comes first. This is empty unless both windows have samples.
    pub functions: Vec<ShareChange<'a>>,
    pub gpu: Option<GpuDiff<'a>>,
    pub warnings: Vec<String>,
}

/// B's figure minus A's, and the most by which chance can make them differ.
#[derive(Clone, Copy)]
pub struct Chance {
    pub change: f64,
    pub margin: f64,
}

impl Chance {
    pub fn is_significant(self) -> bool {
        self.change.abs() > self.margin
    }
}

/// One counter in both windows.
pub struct CounterChange {
    pub name: String,
    pub unit: Unit,
    pub values: [Option<u64>; 2],
    /// The values for each second, since the windows may differ in length. Bytes that are held are not divided.
    pub rates: [Option<Estimate>; 2],
}

impl CounterChange {
    /// Returns B's rate divided by A's.
    pub fn ratio(&self) -> Option<Estimate> {
        self.rates[1]?.divided_by(self.rates[0]?)
    }
}

/// Compares two windows, which must have been read with their time slices.
pub fn compare_windows(windows: [&Window; 2]) -> Diff<'_> {
    let have_samples = windows.iter().all(|window| window.profile.samples() > 0);
    let moves = moved_functions::find(windows);
    let mut warnings = describe_obstacles(windows);
    for [in_a, in_b] in moves.directories.iter().take(MAX_NAMED_MOVES) {
        let [in_a, in_b] = [in_a, in_b].map(|directory| if directory.is_empty() { "./" } else { directory });
        warnings
            .push(format!("Python's files in {in_a} of A are compared with their namesakes in {in_b} of B"));
    }
    let (counters, metrics) = (compare_counters(windows), compare_metrics(windows));
    Diff {
        windows,
        chances: judge_by_scatter(windows, &counters, &metrics),
        counters,
        metrics,
        functions: if have_samples { shares::compare_functions(windows, &moves) } else { Vec::new() },
        gpu: gpu::compare(windows),
        warnings,
    }
}

fn compare_counters(windows: [&Window; 2]) -> Vec<CounterChange> {
    let tick_errors = windows.map(Window::tick_errors);
    let mut changes: Vec<CounterChange> = Vec::new();
    for counter in windows.iter().flat_map(|window| &window.counters) {
        if changes.iter().any(|change| change.name == counter.name) {
            continue;
        }
        let values = windows.map(|window| model::counter_value(&window.counters, &counter.name));
        let rate_in = |side: usize| {
            let margin =
                tick_errors[side].margin(&counter.name) + windows[side].interpolation.margin(&counter.name);
            let total = Estimate { value: values[side]? as f64, margin };
            match counter.unit {
                Unit::BytesHeld => Some(total),
                _ => total.multiplied_by(1e9).divided_by(Estimate::exact(windows[side].duration_ns? as f64)),
            }
        };
        changes.push(CounterChange {
            name: counter.name.clone(),
            unit: counter.unit,
            values,
            rates: [0, 1].map(rate_in),
        });
    }
    changes
}

fn compare_metrics(windows: [&Window; 2]) -> Vec<(String, [Option<Estimate>; 2])> {
    let mut values_by_name: BTreeMap<String, [Option<Estimate>; 2]> = BTreeMap::new();
    for (side, window) in windows.iter().enumerate() {
        for metric in window.metrics().into_iter().filter(|metric| metric.kind != MetricKind::Rate) {
            values_by_name.entry(metric.name).or_default()[side] = metric.value;
        }
    }
    values_by_name.into_iter().collect()
}

fn judge_by_scatter(
    windows: [&Window; 2],
    counters: &[CounterChange],
    metrics: &[(String, [Option<Estimate>; 2])],
) -> BTreeMap<String, Chance> {
    let mut chances = BTreeMap::new();
    if !scatter::has_enough_windows(windows) {
        return chances;
    }
    let mut judge = Judge::new(FALSE_ALARM_RATE / (counters.len() + metrics.len()) as f64);
    let rates = counters.iter().map(|change| (&change.name, change.rates));
    for (name, figures) in rates.chain(metrics.iter().map(|(name, values)| (name, *values))) {
        let [Some(a), Some(b)] = figures else { continue };
        let sides =
            [(windows[0], a), (windows[1], b)].map(|(window, figure)| values_of_parts(window, name, figure));
        let Some(margin) = judge.margin(sides.each_ref().map(|values| Scatter::of(values.iter().copied())))
        else {
            continue;
        };
        // The figure of merged windows is their highest or their latest for memory, and so is not their mean.
        let [mean_a, mean_b] = sides.map(|values| values.iter().sum::<f64>() / values.len() as f64);
        // A counter that was always 0 has no scatter, but a few events can still be chance.
        let is_rare = |change: &&CounterChange| change.name == *name && change.unit == Unit::Events;
        let shortest_ns = windows.iter().filter_map(|window| window.duration_ns).min().unwrap_or(0).max(1);
        let least =
            counters.iter().find(is_rare).map_or(0.0, |_| MAX_CHANCE_EVENTS * 1e9 / shortest_ns as f64);
        let margin = margin.max(a.margin + b.margin).max(least).max(MAX_CHANCE_SHARE * mean_a.abs());
        chances.insert(name.clone(), Chance { change: mean_b - mean_a, margin });
    }
    chances
}

/// Returns a counter's rate or a metric's value in each of a side's windows. `whole` is the side's own figure.
fn values_of_parts(window: &Window, name: &str, whole: Estimate) -> Vec<f64> {
    let values = if window.parts.is_empty() {
        vec![Some(whole.value)]
    } else if let Some(index) = window.counters.iter().position(|counter| counter.name == name) {
        trends::counter_rates(window, index)
    } else {
        let metric = window.metrics().into_iter().find(|metric| metric.name == name);
        metric.map(|metric| trends::metric_values(window, &metric)).unwrap_or_default()
    };
    values.into_iter().flatten().collect()
}

/// Returns a warning for each thing that can make the comparison misleading.
fn describe_obstacles(windows: [&Window; 2]) -> Vec<String> {
    let mut warnings = Vec::new();
    for (side, window) in ["A", "B"].into_iter().zip(windows) {
        if !window.is_complete {
            warnings.push(format!("{side} is incomplete; `perftap report` says why"));
        }
        if window.profile.samples() == 0 {
            warnings.push(format!("{side} has no samples, so functions cannot be compared"));
        } else if window.processes.iter().any(|process| process.unsampled.is_some()) {
            warnings.push(format!("{side} has processes that were not sampled, which its shares leave out"));
        }
        if let Some(TimeKind::Wall { idle_ns: idle_ns @ 1.. }) = window.time_kind() {
            warnings.push(format!("{side}'s wall time leaves out {} of idle threads", time(idle_ns)));
        }
        if window.lost_samples > 0 {
            warnings.push(format!("{side} has lost samples, which may bias its shares"));
        }
    }
    if windows.iter().any(|window| !window.parts.is_empty()) && !scatter::has_enough_windows(windows) {
        warnings.push(format!(
            "the margins do not allow for the scatter between windows, which needs at least {} of them in all",
            scatter::MIN_WINDOWS
        ));
    }
    let [unread_a, unread_b] =
        windows.map(|window| window.profile.unread_python_samples() as f64 / window.profile.samples() as f64);
    if (unread_a - unread_b).abs() > MAX_UNREAD_DIFFERENCE {
        warnings.push(format!(
            "Python frames were not read in {:.0}% of A's samples and in {:.0}% of B's, which widens the margins",
            100.0 * unread_a,
            100.0 * unread_b
        ));
    }
    if windows[0].gpu.is_some() != windows[1].gpu.is_some() {
        warnings.push("only one has traced the GPU, so its work is not compared".into());
    }
    if shares::has_python_in_only_one(windows) {
        warnings.push("only one has Python's frames, so Python's functions are not compared".into());
    }
    if let [Some(a), Some(b)] = windows.map(|window| window.sampling.as_ref()) {
        if a.event != b.event {
            warnings.push(format!("A sampled {} and B sampled {}", a.event, b.event));
        }
        if a.source != b.source {
            warnings.push("only one has sampled the kernel, which shifts every share".into());
        }
    }
    warnings
}
