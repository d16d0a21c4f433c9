//! One window, as `top` shows it.

use crate::analysis::{Counter, Series, TickErrors, Unit, Window, hotness};
use crate::support::units::{Estimate, estimated_per_second, plural, reading, time};

const FUNCTIONS: usize = 100;

#[derive(Clone)]
pub struct Panel {
    pub title: String,
    /// Name, total, and the latest rate.
    pub counters: Vec<[String; 3]>,
    /// Each with its share of samples: self, total, name and module.
    pub functions: Vec<(f64, [String; 4])>,
}

pub fn of(window: &Window) -> Panel {
    let label = window.label.as_ref().map(|label| format!(" \"{label}\"")).unwrap_or_default();
    let state = if window.is_being_written {
        "open"
    } else if window.is_complete {
        "closed"
    } else {
        "incomplete"
    };
    let length = window.duration_ns.map(|ns| format!(", {}", time(ns))).unwrap_or_default();
    let last_intervals = window.series.iter().filter_map(|series| series.intervals().last());
    let latest_ns = last_intervals.map(|(from_ns, to_ns)| to_ns.saturating_sub(from_ns)).min();
    let rated_ns = if window.is_being_written { latest_ns } else { window.duration_ns };
    let tick_errors = TickErrors::of(window);
    let margin = |name: &str| tick_errors.margin(name) * 1e9 / rated_ns.unwrap_or(1).max(1) as f64;
    let counter = |counter: &Counter| {
        let latest = |series: &Series| {
            let ((from_ns, to_ns), (_, amounts)) =
                (series.intervals().last()?, series.counters.iter().find(|(name, _)| *name == counter.name)?);
            Some(*amounts.last()? as f64 * 1e9 / to_ns.saturating_sub(from_ns).max(1) as f64)
        };
        let total = counter.outcome.as_ref().ok().map(|count| count.value);
        // An open window has its latest rate, and a closed one its mean.
        let mean = || Some(total? as f64 * 1e9 / window.duration_ns?.max(1) as f64);
        let rate = if window.is_being_written {
            window.series.iter().filter_map(latest).reduce(|a, b| a + b)
        } else {
            mean()
        };
        let rate = rate
            .filter(|_| counter.unit != Unit::BytesHeld)
            .map(|rate| {
                estimated_per_second(Estimate { value: rate, margin: margin(&counter.name) }, counter.unit)
            })
            .unwrap_or_default();
        [
            counter.name.clone(),
            total.map_or("-".into(), |total| reading(&counter.name, total, counter.unit)),
            rate,
        ]
    };
    let (whole, mut hottest) = (window.profile.weight(), hotness::of(&window.profile));
    let share = window.profile.shares();
    hottest.retain(|hotness| hotness.own_code.samples > 0);
    hottest.sort_by_key(|hotness| std::cmp::Reverse(hotness.own_code.weight));
    let function = |hotness: &hotness::Hotness<'_>| {
        let cells = [
            share(hotness.own_code.weight),
            share(hotness.total.weight),
            hotness.function.name.clone(),
            hotness.function.module.clone(),
        ];
        (hotness.own_code.weight as f64 / whole as f64, cells)
    };
    let mut counters: Vec<_> = window.counters.iter().collect();
    counters.sort_by_key(|counter| counter.outcome.is_err());
    let damage = window.damage.first().map(|fault| format!("; {fault}")).unwrap_or_default();
    Panel {
        title: format!(
            "Window {}{label}: {state}{length}, {}{damage}",
            window.number,
            window.sample_count().map_or("not sampled".into(), |samples| plural(
                samples as usize,
                "sample",
                "samples"
            ))
        ),
        counters: counters.into_iter().map(counter).collect(),
        functions: hottest.iter().take(FUNCTIONS).map(function).collect(),
    }
}
