//! A window's counters over time, summed over its agents.

use serde_json::{Value, json};

use crate::analysis::{TickErrors, Unit, Window};

const MOST_STEPS: usize = 240;

/// Agents read at different moments, so each interval is spread evenly over the steps that it overlaps.
/// A step that none overlaps is null.
pub fn of(window: &Window) -> Value {
    let steps = window.series.iter().map(|series| series.end_ns.len()).max().unwrap_or(0).min(MOST_STEPS);
    let Some(step_ns) =
        window.duration_ns.filter(|ns| *ns > 0 && steps > 0).map(|ns| ns as f64 / steps as f64)
    else {
        return json!({});
    };
    let ticks = TickErrors::of(window);
    let measured = window.counters.iter().filter(|counter| counter.outcome.is_ok());
    let curves = measured.map(|counter| {
        let mut rates = vec![None::<f64>; steps];
        for series in &window.series {
            let amounts = series
                .counters
                .iter()
                .find(|(name, _)| *name == counter.name)
                .map_or(&[][..], |(_, amounts)| amounts);
            for ((from_ns, to_ns), amount) in series.intervals().zip(amounts) {
                let (from, to) = (from_ns as f64 / step_ns, to_ns as f64 / step_ns);
                let rate = *amount as f64
                    * if counter.unit == Unit::BytesHeld {
                        1.0
                    } else {
                        1e9 / to_ns.saturating_sub(from_ns).max(1) as f64
                    };
                for (step, sum) in rates.iter_mut().enumerate().take(to.ceil() as usize).skip(from as usize) {
                    *sum.get_or_insert(0.0) += rate * (to.min(step as f64 + 1.0) - from.max(step as f64));
                }
            }
        }
        (counter.name.clone(), json!({"held": counter.unit == Unit::BytesHeld, "margin": ticks.margin(&counter.name), "values": rates}))
    });
    Value::Object(curves.collect())
}
