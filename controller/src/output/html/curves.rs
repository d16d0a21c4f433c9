//! The page's curves. A curve is one counter over the time of a window, summed over the window's agents.

use std::ops::Range;

use serde::Serialize;

use crate::analysis::{CounterTotal, Unit, Window};
use crate::output::json::ByName;

const MAX_STEPS: usize = 240;

#[derive(Serialize)]
pub struct Curve {
    /// Whether the values are levels, such as the resident memory, and not rates per second.
    held: bool,
    /// The approximate error of the counter's total.
    margin: f64,
    /// A value for each of the equal steps into which the window is divided. It is null where no agent
    /// has a reading.
    values: Vec<Option<f64>>,
}

impl Curve {
    /// Returns a curve for each counter that was measured.
    pub fn all(window: &Window) -> ByName<Self> {
        let mut curves = ByName::default();
        let steps = window.series.iter().map(|series| series.end_ns.len()).max().unwrap_or(0).min(MAX_STEPS);
        let duration_ns = window.duration_ns.unwrap_or(0);
        if steps == 0 || duration_ns == 0 {
            return curves;
        }
        let tick_errors = window.tick_errors();
        for counter in window.counters.iter().filter(|counter| counter.outcome.is_ok()) {
            let curve = Self {
                held: counter.unit == Unit::BytesHeld,
                margin: tick_errors.margin(&counter.name),
                values: resample(window, counter, steps, duration_ns as f64 / steps as f64),
            };
            curves.insert(&counter.name, curve);
        }
        curves
    }
}

/// Sums a counter's series in common steps. Agents read their counters at different times, so each of
/// their intervals is spread evenly over the steps that it overlaps.
fn resample(window: &Window, counter: &CounterTotal, steps: usize, step_ns: f64) -> Vec<Option<f64>> {
    let mut sums = vec![None; steps];
    for series in &window.series {
        let Some((_, amounts)) = series.counters.iter().find(|(name, _)| *name == counter.name) else {
            continue;
        };
        for (Range { start: start_ns, end: end_ns }, amount) in series.intervals_ns().zip(amounts) {
            let mut value = *amount as f64;
            if counter.unit != Unit::BytesHeld {
                value *= 1e9 / end_ns.saturating_sub(start_ns).max(1) as f64;
            }
            // These two are in steps, with a fraction.
            let (start, end) = (start_ns as f64 / step_ns, end_ns as f64 / step_ns);
            for (step, sum) in sums.iter_mut().enumerate().take(end.ceil() as usize).skip(start as usize) {
                let overlap = end.min(step as f64 + 1.0) - start.max(step as f64);
                *sum.get_or_insert(0.0) += value * overlap;
            }
        }
    }
    sums
}
