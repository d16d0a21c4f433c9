//! Derives a window's metrics from its counters.

use perftap_common::formula::Formula;
use perftap_common::metric::{self, BUILTIN, SECONDS};

use super::model::{self, Counter, Metric, MetricKind, Source, Unit};

/// The built-in metrics whose events the window has, the user's `own`, and a rate for each counter.
pub fn derive(
    counters: &[Counter],
    duration_ns: Option<u64>,
    is_per_cpu: bool,
    own: &[metric::Metric],
) -> Vec<Metric> {
    let value = |name: &str| match name {
        SECONDS => duration_ns.map(|ns| ns as f64 / 1e9),
        name => model::value(counters, name).map(|value| value as f64),
    };
    let has = |name: &str| name == SECONDS || counters.iter().any(|counter| counter.name == name);
    let evaluate = |name: String, formula: &Formula, kind| Metric {
        name,
        formula: formula.to_string(),
        value: formula.evaluate(&value),
        kind,
    };
    let is_user_only = |name: &str| {
        counters
            .iter()
            .any(|c| c.name == name && c.outcome.as_ref().is_ok_and(|c| c.source == Source::PerfUserOnly))
    };

    let mut metrics = Vec::new();
    for (name, text, _) in BUILTIN {
        // With -a a clock counts idle time too; and cycles that leave the kernel out need a time that does.
        let busy = if is_per_cpu || value("task-clock").is_none() {
            "(user-time + system-time)"
        } else {
            "task-clock"
        };
        let text = text
            .replace("task-clock", if name == "ghz" && is_user_only("cycles") { "user-time" } else { busy });
        // `cycles:u` and `instructions:u` give `ipc:u`.
        for level in ["", ":u", ":k"] {
            let at_level = &mut |name: &str| {
                Ok(Formula::Name(if name == SECONDS { name.into() } else { format!("{name}{level}") }))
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
        let metrics =
            derive(&counts.iter().map(counter).collect::<Vec<_>>(), Some(2_000_000_000), false, &[]);
        metrics.into_iter().map(|metric| (metric.name, metric.value.unwrap())).collect()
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
            ("task-clock", 1000, Source::Perf),
            ("user-time", 500, Source::Procfs),
            ("cycles", 1500, Source::PerfUserOnly),
        ];
        assert!(derived(&counts).contains(&("ghz".into(), 3.0)));
    }
}
