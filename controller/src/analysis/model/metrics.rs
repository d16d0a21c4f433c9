//! Derives metrics, such as instructions per cycle, from a window's counters.

use perftap_common::formula::Formula;
use perftap_common::metric::{self, BUILTIN_METRICS, BuiltinMetric, SECONDS, SYSTEM_TIME, USER_TIME};
use perftap_common::recording::frame::Unit;

use super::counter::{self, CounterTotal};
use super::tick_errors::TickErrors;
use crate::support::units::Estimate;

/// A clock rate is not shown if it can be wrong by more than this share of itself.
const MAX_GHZ_ERROR: f64 = 0.1;

/// This takes the place of `task-clock` in a formula where that is missing or counts idle time.
const CPU_TIME_BY_PROCFS: &str = "(user-time + system-time)";

/// The value of a formula over a window's counters.
pub struct DerivedMetric {
    pub name: String,
    pub formula: String,
    /// This is `None` if something in the formula was not measured, or if it divides by what could be zero.
    pub value: Option<Estimate>,
    /// Whether it has no value only because `/proc`'s ticks are too coarse for it.
    pub lacks_ticks: bool,
    /// Whether some counter in the formula was multiplexed, which makes the value an estimate.
    pub is_scaled: bool,
    pub kind: MetricKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MetricKind {
    Builtin,
    /// The user has given its formula.
    UserDefined,
    /// It is a counter divided by the window's duration.
    Rate,
}

/// What the metrics of a window depend on.
pub struct MetricInputs<'a> {
    pub counters: &'a [CounterTotal],
    pub tick_errors: TickErrors,
    pub duration_ns: Option<u64>,
    pub is_per_cpu: bool,
}

impl MetricInputs<'_> {
    /// Returns the built-in metrics whose events are among the counters, the user's, and a rate for each counter.
    pub fn derive_all(&self, user_metrics: &[metric::Metric]) -> Vec<DerivedMetric> {
        let mut other_modifiers = Vec::new();
        for CounterTotal { name, .. } in self.counters {
            if let Some(modifier) = name.rfind(':').map(|colon| &name[colon..])
                && ![":u", ":k"].contains(&modifier)
                && !other_modifiers.contains(&modifier)
            {
                other_modifiers.push(modifier);
            }
        }
        let mut metrics = Vec::new();
        for BuiltinMetric { name, formula: text, .. } in BUILTIN_METRICS {
            // `cycles:u` and `instructions:u` give `ipc:u`, and likewise for other modifiers. `/proc` has the
            // times that `ghz` needs only for the first three.
            let others = if name == "ghz" { &[][..] } else { &other_modifiers };
            for &modifier in ["", ":u", ":k"].iter().chain(others) {
                if let Some(formula) = self.builtin_formula(name, text, modifier) {
                    metrics.push(self.evaluate(format!("{name}{modifier}"), &formula, MetricKind::Builtin));
                }
            }
        }
        for metric in user_metrics {
            if BUILTIN_METRICS.iter().any(|builtin| builtin.name == metric.name) {
                continue;
            }
            metrics.retain(|earlier| earlier.name != metric.name);
            if let Ok(formula) = Formula::parse_verbatim(&metric.formula) {
                metrics.push(self.evaluate(metric.name.clone(), &formula, MetricKind::UserDefined));
            }
        }
        for counter in
            self.counters.iter().filter(|counter| matches!(counter.unit, Unit::Events | Unit::Bytes))
        {
            let name = format!("{}{}", counter.name, metric::PER_SECOND);
            if user_metrics.iter().all(|metric| metric.name != name) {
                let formula = metric::per_second(Formula::Name(counter.name.clone()));
                metrics.push(self.evaluate(name, &formula, MetricKind::Rate));
            }
        }
        metrics
    }

    /// Returns a built-in metric's formula with `modifier` on its events, or `None` if one of them is absent.
    fn builtin_formula(&self, name: &str, text: &str, modifier: &str) -> Option<Formula> {
        // In a per-CPU window a clock counts idle time too.
        let has_clock = !self.is_per_cpu && self.value_of("task-clock").is_some();
        let has_user_only_cycles =
            || self.counters.iter().any(|counter| counter.name == "cycles" && counter.is_user_only());
        let text = match (name, modifier) {
            ("ghz", "") if has_user_only_cycles() => ghz_formula(USER_TIME, SYSTEM_TIME, has_clock),
            ("ghz", ":u") => ghz_formula(USER_TIME, SYSTEM_TIME, has_clock),
            ("ghz", ":k") => ghz_formula(SYSTEM_TIME, USER_TIME, has_clock),
            _ if has_clock => text.into(),
            _ => text.replace("task-clock", CPU_TIME_BY_PROCFS),
        };
        // A clock ignores a modifier, so `ghz` has one only on its cycles.
        let takes_modifier = |term: &str| term != SECONDS && (name != "ghz" || term == "cycles");
        let add_modifier = &mut |term: &str| {
            Ok(Formula::Name(if takes_modifier(term) { format!("{term}{modifier}") } else { term.into() }))
        };
        let formula = Formula::parse(&text, add_modifier).ok()?;
        let is_present =
            |term: &str| term == SECONDS || self.counters.iter().any(|counter| counter.name == term);
        formula.names().into_iter().all(is_present).then_some(formula)
    }

    fn evaluate(&self, name: String, formula: &Formula, kind: MetricKind) -> DerivedMetric {
        let is_ghz = kind == MetricKind::Builtin && name.starts_with("ghz");
        let estimate = self
            .tick_errors
            .evaluate(formula, &|term| self.value_of(term))
            .filter(|estimate| !is_ghz || estimate.margin <= MAX_GHZ_ERROR * estimate.value);
        // The times could be larger by their margin, so a formula that would then have a value lacks only ticks.
        let upper_bound_of = |term: &str| Some(self.value_of(term)? + self.tick_errors.margin(term));
        let lacks_ticks = estimate.is_none() && formula.evaluate(&upper_bound_of).is_some();
        let terms = formula.names();
        let is_scaled =
            self.counters.iter().any(|counter| counter.is_scaled() && terms.contains(&&*counter.name));
        DerivedMetric {
            is_scaled: is_scaled && estimate.is_some(),
            name,
            formula: formula.to_string(),
            value: estimate.map(Estimate::rounded),
            lacks_ticks,
            kind,
        }
    }

    /// Returns the value of a name in a formula.
    fn value_of(&self, term: &str) -> Option<f64> {
        match term {
            SECONDS => self.duration_ns.map(|ns| ns as f64 / 1e9),
            name => counter::counter_value(self.counters, name).map(|value| value as f64),
        }
    }
}

/// Returns the formula of the clock rate for cycles that were counted only during the time `counted`.
///
/// Where there is a clock, the times from `/proc` give only the proportion of the two. The result is then
/// exact for a job that has no `uncounted` time.
fn ghz_formula(counted: &str, uncounted: &str, has_clock: bool) -> String {
    if has_clock {
        format!("cycles / task-clock * (1 + {uncounted} / {counted})")
    } else {
        format!("cycles / {counted}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::{Count, Source};

    fn derived(counts: &[(&str, u64, Source)]) -> Vec<(String, f64)> {
        let counter = |&(name, value, source): &(&str, u64, Source)| CounterTotal {
            name: name.into(),
            unit: Unit::Nanoseconds,
            scale: None,
            outcome: Ok(Count { value, source, scaling: None }),
        };
        let counters: Vec<_> = counts.iter().map(counter).collect();
        let inputs = MetricInputs {
            counters: &counters,
            tick_errors: TickErrors::new(&counters, 1),
            duration_ns: Some(2_000_000_000),
            is_per_cpu: false,
        };
        let metrics = inputs.derive_all(&[]);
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
    fn user_cycles_are_divided_by_user_time() {
        let counts = [
            ("task-clock", 10_000_000_000, Source::Perf),
            ("user-time", 5_000_000_000, Source::Procfs),
            ("system-time", 5_000_000_000, Source::Procfs),
            ("cycles", 15_000_000_000, Source::PerfUserOnly),
        ];
        assert!(derived(&counts).contains(&("ghz".into(), 3.0)));
    }
}
