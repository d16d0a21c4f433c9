//! Derives a window's metrics from its counters.

use perftap_common::formula::Formula;
use perftap_common::metric::{self, BUILTIN, SECONDS};

use super::TickErrors;
use super::model::{self, Counter, Metric, MetricKind, Source, Unit};
use crate::support::units::Estimate;

/// A clock rate is of no use if it can be wrong by more than this share of itself.
const MAX_GHZ_ERROR: f64 = 0.1;

const BUSY_BY_TICKS: &str = "(user-time + system-time)";

/// The built-in metrics whose events the window has, the user's `own`, and a rate for each counter.
pub fn derive(
    counters: &[Counter],
    ticks: TickErrors,
    duration_ns: Option<u64>,
    is_per_cpu: bool,
    own: &[metric::Metric],
) -> Vec<Metric> {
    let value = |name: &str| match name {
        SECONDS => duration_ns.map(|ns| ns as f64 / 1e9),
        name => model::value(counters, name).map(|value| value as f64),
    };
    let has = |name: &str| name == SECONDS || counters.iter().any(|counter| counter.name == name);
    let evaluate = |name: String, formula: &Formula, kind| {
        let is_ghz = kind == MetricKind::Builtin && name.starts_with("ghz");
        let estimate = ticks
            .evaluate(formula, &value)
            .filter(|estimate| !is_ghz || estimate.margin <= MAX_GHZ_ERROR * estimate.value);
        // The counters could be larger by a tick, so a formula that would then have a value lacks only ticks.
        let lacks_ticks =
            estimate.is_none() && formula.evaluate(&|name| Some(value(name)? + ticks.margin(name))).is_some();
        Metric {
            name,
            formula: formula.to_string(),
            value: estimate.map(Estimate::rounded),
            lacks_ticks,
            kind,
        }
    };
    let is_user_only = |name: &str| {
        counters
            .iter()
            .any(|c| c.name == name && c.outcome.as_ref().is_ok_and(|c| c.source == Source::PerfUserOnly))
    };

    let mut metrics = Vec::new();
    // With -a a clock counts idle time too.
    let has_clock = !is_per_cpu && value("task-clock").is_some();
    for (name, text, _) in BUILTIN {
        // `cycles:u` and `instructions:u` give `ipc:u`.
        for level in ["", ":u", ":k"] {
            let text = match (name, level) {
                ("ghz", "") if is_user_only("cycles") => ghz_in("user-time", "system-time", has_clock),
                ("ghz", ":u") => ghz_in("user-time", "system-time", has_clock),
                ("ghz", ":k") => ghz_in("system-time", "user-time", has_clock),
                _ if has_clock => text.into(),
                _ => text.replace("task-clock", BUSY_BY_TICKS),
            };
            // A clock takes no notice of a level, so `ghz` has the same times at each.
            let is_plain = |word: &str| word == SECONDS || (name == "ghz" && word != "cycles");
            let at_level = &mut |word: &str| {
                Ok(Formula::Name(if is_plain(word) { word.into() } else { format!("{word}{level}") }))
            };
            let formula =
                Formula::parse(&text, at_level).ok().filter(|formula| formula.names().into_iter().all(has));
            metrics.extend(
                formula.map(|formula| evaluate(format!("{name}{level}"), &formula, MetricKind::Builtin)),
            );
        }
    }
    for metric in own.iter().filter(|metric| BUILTIN.iter().all(|(name, ..)| *name != metric.name)) {
        metrics.retain(|earlier| earlier.name != metric.name);
        metrics.extend(
            Formula::parse_verbatim(&metric.formula)
                .map(|formula| evaluate(metric.name.clone(), &formula, MetricKind::Own)),
        );
    }
    for counter in counters.iter().filter(|counter| matches!(counter.unit, Unit::Events | Unit::Bytes)) {
        let formula = metric::per_second(Formula::Name(counter.name.clone()));
        let rate = evaluate(format!("{}{}", counter.name, metric::PER_SECOND), &formula, MetricKind::Rate);
        metrics.extend(Some(rate).filter(|rate| own.iter().all(|metric| metric.name != rate.name)));
    }
    metrics
}

/// Cycles that leave out the time `outside` need a time that does. Ticks give only the proportion of
/// the two where there is a clock, so the result is exact for a job that is all `inside`.
fn ghz_in(inside: &str, outside: &str, has_clock: bool) -> String {
    if has_clock {
        format!("cycles / task-clock * (1 + {outside} / {inside})")
    } else {
        format!("cycles / {inside}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::Count;

    fn derived(counts: &[(&str, u64, Source)]) -> Vec<(String, f64)> {
        let counter = |&(name, value, source): &(&str, u64, Source)| Counter {
            name: name.into(),
            unit: Unit::Nanoseconds,
            outcome: Ok(Count { value, source, scaling: None }),
        };
        let counters: Vec<_> = counts.iter().map(counter).collect();
        let metrics = derive(&counters, TickErrors::new(&counters, 1), Some(2_000_000_000), false, &[]);
        metrics.into_iter().map(|metric| (metric.name, metric.value.unwrap().value)).collect()
    }

    #[test]
    fn derives_what_the_counters_allow() {
        let counts = [
            ("task-clock", 1_000_000_000),
            ("cycles", 3_000_000_000),
            ("instructions", 6_000_000_000),
            ("branches:u", 200),
            ("branch-misses:u", 50),
        ];
        let expected = [("cpus", 0.5), ("ipc", 2.0), ("ghz", 3.0), ("branch-miss-ratio:u", 0.25)];
        assert_eq!(
            derived(&counts.map(|(name, value)| (name, value, Source::Perf))),
            expected.map(|(name, value)| (name.to_owned(), value))
        );
    }

    #[test]
    fn user_cycles_are_set_against_user_time() {
        let counts = [
            ("task-clock", 10_000_000_000, Source::Perf),
            ("user-time", 5_000_000_000, Source::Procfs),
            ("system-time", 5_000_000_000, Source::Procfs),
            ("cycles", 15_000_000_000, Source::PerfUserOnly),
        ];
        assert!(derived(&counts).contains(&("ghz".into(), 3.0)));
    }
}
