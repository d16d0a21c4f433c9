//! Compares the counters and the metrics of two windows, and warns of what makes them hard to compare.

use std::collections::BTreeMap;

use super::gpu::{self, GpuDiff};
use super::moved_functions;
use super::shares::{self, ShareChange};
use crate::analysis::model::{self, MetricKind, TimeKind, Unit, Window};
use crate::support::units::{Estimate, time};

/// There is a warning if the windows' shares of samples without their Python frames differ by more than this.
const MAX_UNREAD_DIFFERENCE: f64 = 0.05;

/// The warnings name this many directories of Python's source that have moved, at most.
const MAX_NAMED_MOVES: usize = 5;

/// The differences between two windows.
pub struct Diff<'a> {
    pub windows: [&'a Window; 2],
    /// Every counter that either window has.
    pub counters: Vec<CounterChange>,
    /// The name and the values of every metric but the rates, which are in `counters`.
    pub metrics: Vec<(String, [Option<Estimate>; 2])>,
    /// The largest change comes first. This is empty unless both windows have samples.
    pub functions: Vec<ShareChange<'a>>,
    pub gpu: Option<GpuDiff<'a>>,
    pub warnings: Vec<String>,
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
    Diff {
        windows,
        counters: compare_counters(windows),
        metrics: compare_metrics(windows),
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
            let total =
                Estimate { value: values[side]? as f64, margin: tick_errors[side].margin(&counter.name) };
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
