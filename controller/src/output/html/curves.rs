//! The page's curves. A curve is one counter over the time of a window, summed over the window's agents.

use serde::Serialize;

use super::steps::Steps;
use crate::analysis::{CounterTotal, Unit, Window};
use crate::output::json::ByName;

#[derive(Serialize)]
pub struct Curve {
    /// Whether the values are levels, such as the resident memory, and not rates per second.
    held: bool,
    /// The approximate error of the counter's total.
    margin: f64,
    /// A value for each of the window's steps. It is null where no agent has a reading. Merged windows have none.
    values: Vec<Option<f32>>,
}

impl Curve {
    /// Returns a curve for each counter that was measured.
    pub fn all(window: &Window, steps: Steps) -> ByName<Self> {
        let mut curves = ByName::default();
        let tick_errors = window.tick_errors();
        for counter in window.counters.iter().filter(|counter| counter.outcome.is_ok()) {
            let curve = Self {
                held: counter.unit == Unit::BytesHeld,
                margin: tick_errors.margin(&counter.name) + window.interpolation.margin(&counter.name),
                values: if window.series.is_empty() { Vec::new() } else { resample(window, counter, steps) },
            };
            curves.insert(&counter.name, curve);
        }
        curves
    }
}

/// Sums a counter's series in common steps. Agents read their counters at different times, so each of
/// their intervals is spread evenly over the steps that it overlaps.
fn resample(window: &Window, counter: &CounterTotal, steps: Steps) -> Vec<Option<f32>> {
    let mut sums = vec![None; steps.count as usize];
    for series in &window.series {
        let Some((_, amounts)) = series.counters.iter().find(|(name, _)| *name == counter.name) else {
            continue;
        };
        for (interval_ns, amount) in series.intervals_ns().zip(amounts) {
            let mut value = *amount as f64;
            if counter.unit != Unit::BytesHeld {
                value *= 1e9 / interval_ns.end.saturating_sub(interval_ns.start).max(1) as f64;
            }
            for (step, overlap_ns) in steps.overlaps(interval_ns) {
                let step_ns = steps.range_ns(step);
                *sums[step as usize].get_or_insert(0.0) +=
                    value * overlap_ns as f64 / (step_ns.end - step_ns.start) as f64;
            }
        }
    }
    // Seven digits are more than a chart shows, and take half the space of sixteen.
    sums.into_iter().map(|sum| sum.map(|sum: f64| sum as f32)).collect()
}
