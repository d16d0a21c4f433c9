//! Follows each counter, metric and hot function over the windows that have been merged into one.

pub mod shares;
mod step;

use std::collections::BTreeSet;

use perftap_common::formula::Formula;
use perftap_common::metric::SECONDS;
use perftap_common::recording::WindowNumber;

use self::shares::PartShares;
pub use self::step::Step;
use super::model::{DerivedMetric, Function, MetricKind, Part, Unit, Window};
use crate::support::units::{TICK_NS, is_in_ticks};

/// This many functions are followed for their mean shares, and as many again for their highest.
const MAX_CANDIDATES: usize = 24;

/// A share of fewer samples does not count as a function's highest.
const MIN_SAMPLES_FOR_PEAK: u64 = 50;

/// A shorter window has no rate for a time that `/proc` gives in ticks.
const MIN_TICKS: u64 = 10;

/// A smaller step is not worth telling of, however certain it is.
const MIN_RELATIVE_STEP: f64 = 0.1;
const MIN_SHARE_STEP: f64 = 0.03;

pub struct Trend<'a> {
    pub subject: Subject<'a>,
    /// There is an entry for each part. It is `None` where that has not measured the subject.
    pub values: Vec<Option<f64>>,
    pub step: Option<Step>,
}

pub enum Subject<'a> {
    /// The values are for each second, unless they are bytes that are held.
    Counter {
        name: &'a str,
        unit: Unit,
    },
    Metric {
        name: String,
    },
    /// The values are the function's own shares, from 0 to 1. A script function's include the native code that it calls.
    Function {
        function: &'a Function,
        is_script: bool,
    },
}

impl Trend<'_> {
    /// Returns the index of the highest value and that value, given the parts that the values are of.
    pub fn highest(&self, parts: &[Part]) -> Option<(usize, f64)> {
        let is_share = matches!(self.subject, Subject::Function { .. });
        let values = self.values.iter().enumerate().filter_map(|(index, value)| Some((index, (*value)?)));
        values
            .filter(|(index, _)| !is_share || has_samples_for_peak(&parts[*index]))
            .max_by(|one, other| one.1.total_cmp(&other.1))
    }

    pub fn mean(&self) -> Option<f64> {
        let count = self.values.iter().flatten().count();
        (count > 0).then(|| self.values.iter().flatten().sum::<f64>() / count as f64)
    }
}

fn has_samples_for_peak(part: &Part) -> bool {
    part.samples.is_some_and(|samples| samples >= MIN_SAMPLES_FOR_PEAK)
}

/// Returns the trends of the metrics, of the counters, and of at most `max_functions` functions.
pub fn find(window: &Window, max_functions: usize) -> Vec<Trend<'_>> {
    let mut trends = Vec::new();
    let relative = |[before, after]: [f64; 2]| {
        (after - before).abs() >= MIN_RELATIVE_STEP * before.abs().max(after.abs())
    };
    for metric in window.metrics().into_iter().filter(|metric| metric.kind != MetricKind::Rate) {
        let values = metric_values(window, &metric);
        let step = step::find(&values).filter(|step| relative(step.levels));
        trends.push(Trend { subject: Subject::Metric { name: metric.name }, values, step });
    }
    let mean_seconds = window.duration_ns.unwrap_or(0) as f64 / 1e9 / window.parts.len().max(1) as f64;
    for (index, counter) in window.counters.iter().enumerate() {
        let mut values = counter_rates(window, index);
        for (value, part) in values.iter_mut().zip(&window.parts) {
            value.take_if(|_| is_in_ticks(&counter.name) && part.duration_ns < Some(MIN_TICKS * TICK_NS));
        }
        // A step of a tick, or of one event, in each window can come from rounding.
        let resolution = if is_in_ticks(&counter.name) { TICK_NS as f64 } else { 1.0 } / mean_seconds;
        let step = step::find(&values)
            .filter(|step| relative(step.levels) && (step.levels[1] - step.levels[0]).abs() > resolution);
        trends.push(Trend {
            subject: Subject::Counter { name: &counter.name, unit: counter.unit },
            values,
            step,
        });
    }
    trends.retain(|trend| trend.values.iter().any(Option::is_some));
    trends.extend(function_trends(window, max_functions));
    trends
}

/// Returns at most `max_windows` of the merged windows, in order: those beside a step, those in which something was
/// highest, the latest, and others at equal distances.
pub fn choose_windows(window: &Window, trends: &[Trend<'_>], max_windows: usize) -> Vec<WindowNumber> {
    let count = window.parts.len();
    let mut notable = Vec::from_iter((0..count).rev().take(max_windows / 4));
    for step in trends.iter().filter_map(|trend| trend.step) {
        notable.extend([step.index - 1, step.index].into_iter().chain(step.back_at));
    }
    notable.extend(trends.iter().filter_map(|trend| Some(trend.highest(&window.parts)?.0)));
    let mut chosen = BTreeSet::from_iter(notable.into_iter().take(max_windows * 3 / 4));
    let spaced = if count <= max_windows { count } else { max_windows - chosen.len() };
    chosen.extend((0..spaced).map(|index| index * count / spaced));
    chosen.into_iter().map(|index| window.parts[index].number).collect()
}

/// Returns each part's value of the counter with that index: for each second, unless it is memory that is held.
pub fn counter_rates(window: &Window, counter: usize) -> Vec<Option<f64>> {
    let rate_in = |part: &Part| match window.counters[counter].unit {
        Unit::BytesHeld => Some(part.counter(counter)? as f64),
        _ => Some(part.counter(counter)? as f64 * 1e9 / part.duration_ns.filter(|ns| *ns > 0)? as f64),
    };
    window.parts.iter().map(rate_in).collect()
}

pub fn metric_values(window: &Window, metric: &DerivedMetric) -> Vec<Option<f64>> {
    let formula = Formula::parse_verbatim(&metric.formula).ok();
    let value_in = |part: &Part| {
        let value_of = |name: &str| match name {
            SECONDS => Some(part.duration_ns? as f64 / 1e9),
            _ => Some(part.counter(window.counters.iter().position(|counter| counter.name == name)?)? as f64),
        };
        formula.as_ref()?.evaluate(&value_of).filter(|value| value.is_finite())
    };
    window.parts.iter().map(value_in).collect()
}

/// Returns the hottest functions, and then those whose shares have the largest steps.
fn function_trends(window: &Window, max_functions: usize) -> Vec<Trend<'_>> {
    let shares = PartShares::new(window);
    let (mut sums, mut peaks) = (vec![0.0; shares.functions.len()], vec![0.0_f64; shares.functions.len()]);
    for part in &window.parts {
        for (function, share) in shares.of(part) {
            sums[function] += share;
            if has_samples_for_peak(part) {
                peaks[function] = peaks[function].max(share);
            }
        }
    }
    let (mut trends, mut indices) = (Vec::new(), vec![None; sums.len()]);
    for scores in [&sums, &peaks] {
        let mut ranking: Vec<usize> = (0..scores.len()).filter(|function| scores[*function] > 0.0).collect();
        ranking.sort_by(|one, other| scores[*other].total_cmp(&scores[*one]));
        for index in ranking.into_iter().take(MAX_CANDIDATES.max(max_functions)) {
            if indices[index].is_none() {
                indices[index] = Some(trends.len());
                let (function, is_script) = shares.functions[index];
                trends.push(Trend {
                    subject: Subject::Function { function, is_script },
                    values: Vec::new(),
                    step: None,
                });
            }
        }
    }
    for (position, part) in window.parts.iter().enumerate() {
        let of_part = shares.of(part);
        for trend in &mut trends {
            trend.values.push((!of_part.is_empty()).then_some(0.0));
        }
        for (function, share) in of_part {
            if let Some(index) = indices[function] {
                trends[index].values[position] = Some(share);
            }
        }
    }
    for trend in &mut trends {
        trend.step = step::find(&trend.values)
            .filter(|step| (step.levels[1] - step.levels[0]).abs() >= MIN_SHARE_STEP);
    }
    // Half of the rows are kept for the hottest functions, however many others have a step.
    let size_of_step =
        |trend: &Trend<'_>| trend.step.map_or(0.0, |step| (step.levels[1] - step.levels[0]).abs());
    let mut others = trends.split_off((max_functions / 2).min(trends.len()));
    others.sort_by(|one, other| size_of_step(other).total_cmp(&size_of_step(one)));
    trends.extend(others);
    trends.truncate(max_functions);
    if window.is_python_job {
        trends.sort_by_key(|trend| !matches!(trend.subject, Subject::Function { is_script: true, .. }));
    }
    trends
}
