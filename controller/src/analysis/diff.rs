//! What differs between two windows, and whether that is more than chance.
//!
//! A function's share is uncertain for two reasons: samples are few, and programs have phases. The
//! first is binomial. The second shows in how the share varies between stretches of one window. The
//! larger of the two counts, and the intervals are widened for the number of functions compared.

use std::collections::BTreeMap;

use super::TickErrors;
use super::model::{self, BLOCKS, Function, Unit, Window};
use super::scripts::{self, ScriptName, Scripts};
use crate::support::units::Estimate;

/// How often two like windows are to show any significant change at all.
pub const FALSE_ALARMS: f64 = 0.01;

pub struct Diff<'a> {
    pub windows: [&'a Window; 2],
    pub counters: Vec<Change>,
    pub metrics: Vec<(String, [Option<Estimate>; 2])>,
    /// The largest change first. Empty unless both windows have samples.
    pub functions: Vec<Shift<'a>>,
    pub warnings: Vec<String>,
}

pub struct Change {
    pub name: String,
    pub unit: Unit,
    pub values: [Option<u64>; 2],
    /// For each second; what is held is as it is.
    pub rates: [Option<Estimate>; 2],
}

impl Change {
    pub fn ratio(&self) -> Option<Estimate> {
        self.rates[1]?.over(self.rates[0]?)
    }
}

pub struct Shift<'a> {
    pub function: &'a Function,
    /// A script function's shares include the native code that it calls, which is also listed itself.
    pub is_script: bool,
    pub shares: [f64; 2],
    /// The change is known to within this much either way.
    pub margin: f64,
}

impl Shift<'_> {
    pub fn change(&self) -> f64 {
        self.shares[1] - self.shares[0]
    }

    pub fn is_significant(&self) -> bool {
        self.change().abs() > self.margin
    }
}

/// Needs windows that were read with their blocks.
pub fn of(windows: [&Window; 2]) -> Diff<'_> {
    let ticks = windows.map(TickErrors::of);
    let mut counters: Vec<Change> = Vec::new();
    for counter in windows.iter().flat_map(|window| &window.counters) {
        let values = windows.map(|window| model::value(&window.counters, &counter.name));
        let rate = |side: usize| {
            let total = Estimate { value: values[side]? as f64, margin: ticks[side].margin(&counter.name) };
            match counter.unit {
                Unit::BytesHeld => Some(total),
                _ => total.times(1e9).over(Estimate::exact(windows[side].duration_ns? as f64)),
            }
        };
        if counters.iter().all(|change| change.name != counter.name) {
            counters.push(Change {
                name: counter.name.clone(),
                unit: counter.unit,
                values,
                rates: [0, 1].map(rate),
            });
        }
    }
    let mut metrics: BTreeMap<String, [Option<Estimate>; 2]> = BTreeMap::new();
    for (side, window) in windows.iter().enumerate() {
        let derived = window.metrics().into_iter().filter(|metric| metric.kind != model::MetricKind::Rate);
        derived.for_each(|metric| metrics.entry(metric.name).or_default()[side] = metric.value);
    }
    let has_samples = windows.iter().all(|window| window.profile.samples() > 0);
    let functions = if has_samples { shifts(windows) } else { Vec::new() };
    Diff { windows, counters, metrics: metrics.into_iter().collect(), functions, warnings: warnings(windows) }
}

fn warnings(windows: [&Window; 2]) -> Vec<String> {
    let mut warnings = Vec::new();
    for (side, window) in ["A", "B"].into_iter().zip(windows) {
        let faults = [
            (!window.is_complete, "is incomplete; `perftap report` says why"),
            (window.profile.samples() == 0, "has no samples, so functions cannot be compared"),
            (
                window.profile.samples() > 0
                    && window.processes.iter().any(|process| process.unsampled.is_some()),
                "has processes that were not sampled, which its shares leave out",
            ),
            (window.lost_samples > 0, "has lost samples, which may bias its shares"),
        ];
        warnings
            .extend(faults.iter().filter(|(holds, _)| *holds).map(|(_, fault)| format!("{side} {fault}")));
    }
    if let [Some(a), Some(b)] = windows.map(|window| window.sampling.as_ref()) {
        warnings
            .extend((a.event != b.event).then(|| format!("A sampled {} and B sampled {}", a.event, b.event)));
        warnings.extend(
            (a.source != b.source)
                .then(|| "only one has sampled the kernel, which shifts every share".into()),
        );
    }
    warnings
}

/// A function's weight in each stretch of a window.
type Blocks = [f64; BLOCKS];

/// What a function is matched by. A script function may have been compiled differently in each window.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Key<'a> {
    Native((&'a str, &'a str)),
    Script(ScriptName<'a>),
}

fn shifts(windows: [&Window; 2]) -> Vec<Shift<'_>> {
    let mut functions: BTreeMap<Key<'_>, (&Function, [Blocks; 2])> = BTreeMap::new();
    let mut totals = [[0.0; BLOCKS]; 2];
    for (side, window) in windows.iter().enumerate() {
        let code = &*window.profile.code;
        let scripts = Scripts::of(code);
        let mut weights = vec![[0.0; BLOCKS]; code.functions.len()];
        for ((node, block), weight) in &window.blocks {
            let own = code.own_function(code.nodes[*node as usize].location);
            // A script's function runs in its interpreter's code, so it has what it calls.
            let script = scripts.on_stack(*node).next().map(|(_, function)| function);
            for function in [own].into_iter().chain(script.filter(|script| *script != own)) {
                weights[function][usize::from(*block)] += *weight as f64;
            }
            totals[side][usize::from(*block)] += *weight as f64;
        }
        for ((function, script), weights) in code.functions.iter().zip(&scripts.places).zip(weights) {
            if weights.iter().all(|weight| *weight == 0.0) {
                continue;
            }
            let key =
                script.map_or(Key::Native(function.identity()), |script| Key::Script(scripts.names[script]));
            let (shown, sums) = functions.entry(key).or_insert((function, [[0.0; BLOCKS]; 2]));
            *shown = function;
            sums[side].iter_mut().zip(weights).for_each(|(sum, weight)| *sum += weight);
        }
        for script in scripts::functions(&window.profile) {
            if let Some((shown, _)) = functions.get_mut(&Key::Script(script.name)) {
                *shown = script.symbol;
            }
        }
    }
    let z = normal_quantile(FALSE_ALARMS / functions.len() as f64);
    let shift = |(key, (function, weights)): (_, (_, [Blocks; 2]))| {
        let [a, b] = [0, 1]
            .map(|side| estimate(&weights[side], &totals[side], windows[side].profile.samples() as f64, z));
        Shift {
            function,
            is_script: matches!(key, Key::Script(_)),
            shares: [a.0, b.0],
            margin: a.1.hypot(b.1),
        }
    };
    let mut shifts: Vec<Shift<'_>> = functions.into_iter().map(shift).collect();
    shifts.sort_by(|a, b| b.change().abs().total_cmp(&a.change().abs()));
    shifts
}

/// A share, and its margin at `z` standard deviations.
fn estimate(weights: &Blocks, totals: &Blocks, samples: f64, z: f64) -> (f64, f64) {
    let total: f64 = totals.iter().sum();
    let share = weights.iter().sum::<f64>() / total;
    // Agresti and Coull's, which holds for a share of 0 too.
    let (adjusted, count) = ((share * samples + z * z / 2.0) / (samples + z * z), samples + z * z);
    let by_chance = z * (adjusted * (1.0 - adjusted) / count).sqrt();
    let freedom = totals.iter().filter(|total| **total > 0.0).count().max(2) as f64 - 1.0;
    let scatter: f64 =
        weights.iter().zip(totals).map(|(weight, total)| (weight - share * total).powi(2)).sum();
    // Student's t, to first order, for two windows' stretches.
    let t = z * (1.0 + (z * z + 1.0) / (8.0 * freedom));
    (share, by_chance.max(t * (scatter * (freedom + 1.0) / freedom).sqrt() / total))
}

/// How many standard deviations leave `tails` outside, on both sides together.
fn normal_quantile(tails: f64) -> f64 {
    let narrow = |(low, high): (f64, f64), _| {
        let middle = low.midpoint(high);
        if libm::erfc(middle / std::f64::consts::SQRT_2) > tails { (middle, high) } else { (low, middle) }
    };
    (0..50).fold((0.0, 40.0), narrow).1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn knows_the_normal_distribution() {
        assert!(
            (normal_quantile(0.05) - 1.95996).abs() < 1e-4 && (normal_quantile(1e-4) - 3.89059).abs() < 1e-4
        );
    }

    #[test]
    fn a_function_that_comes_in_bursts_is_less_certain() {
        let totals = [1000.0; BLOCKS];
        let bursts = std::array::from_fn(|block| if block < BLOCKS / 4 { 1000.0 } else { 0.0 });
        let (steady, bursty) =
            (estimate(&[250.0; BLOCKS], &totals, 32_000.0, 3.0), estimate(&bursts, &totals, 32_000.0, 3.0));
        assert_eq!((steady.0, bursty.0), (0.25, 0.25));
        assert!((steady.1 - 3.0 * (0.25 * 0.75 / 32_000.0_f64).sqrt()).abs() < 1e-4 && bursty.1 > 0.2);
    }
}
