//! Parses and evaluates the condition of `diff --fail-if`.
//!
//! A name in the condition is either about both windows, as `significant` is, or has the prefix of its
//! window, as in `a.cycles`, `b.ipc` or `b.share:solve`.

use anyhow::{Result, bail};
use perftap_common::condition::{Comparison, Condition};
use perftap_common::formula::{Formula, FormulaError};
use perftap_common::metric::{self, SECONDS};

use super::diff::{Diff, MIN_WINDOWS_FOR_SCATTER};
use super::hotness;
use super::model::{self, DerivedMetric, Unit, Window};
use crate::support::failure::Failure;
use crate::support::units::number;

/// The name for the number of functions whose shares have changed by more than chance.
const SIGNIFICANT: &str = "significant";

/// The name for the number of counters and metrics that have changed by more than the scatter between windows.
const SIGNIFICANT_COUNTERS: &str = "significant-counters";

/// The name for the largest significant gain of a function's share, in percentage points.
const LARGEST_GAIN: &str = "largest-gain";

/// Before a function's name, this stands for its share of the samples with what it calls, from 0 to 1.
const SHARE_PREFIX: &str = "share:";

/// Parses a condition, and checks that the two windows know each of its names.
pub fn parse(text: &str, diff: &Diff<'_>) -> Result<Condition, Failure> {
    let condition = Condition::parse(text, &mut |name| resolve(diff, name)).map_err(Failure::usage)?;
    if condition.lasting_ns > 0 {
        return Err(Failure::usage("a gate has no time in it; leave out the `for`"));
    }
    Ok(condition)
}

/// Fails if the condition holds. It also fails if the condition cannot be evaluated, so that a broken
/// measurement does not pass for a good one.
pub fn check(condition: &Condition, diff: &Diff<'_>) -> Result<()> {
    match condition.compare(&|name| value_of(diff, name)) {
        Some(Comparison { holds: false, .. }) => Ok(()),
        Some(Comparison { left, right, .. }) => {
            bail!("failed: {condition} (it is {} against {})", number(left), number(right))
        }
        None => bail!("cannot judge {condition}: {}", explain_missing_value(condition, diff)),
    }
}

/// Splits a name such as `a.cycles` into its window and the rest.
fn split_window<'a, 'n>(diff: &Diff<'a>, name: &'n str) -> Option<(&'a Window, &'n str)> {
    match name.split_once('.')? {
        ("a" | "A", rest) => Some((diff.windows[0], rest)),
        ("b" | "B", rest) => Some((diff.windows[1], rest)),
        _ => None,
    }
}

/// Returns the formula that a name stands for, in terms of the names that [`value_of`] knows.
fn resolve(diff: &Diff<'_>, name: &str) -> Result<Formula, FormulaError> {
    let unchanged = Formula::Name(name.into());
    if [SIGNIFICANT, SIGNIFICANT_COUNTERS, LARGEST_GAIN].contains(&name) {
        return Ok(unchanged);
    }
    let Some((window, unprefixed)) = split_window(diff, name) else {
        return Err(FormulaError::Unresolved(format!(
            "say which window's {name} is meant, as a.{name} or b.{name}; or use {SIGNIFICANT} or {LARGEST_GAIN}"
        )));
    };
    if let Some(wanted) = unprefixed.strip_prefix(SHARE_PREFIX) {
        let mut functions =
            diff.windows.iter().flat_map(|window| &window.script_profile_or_all().tables.functions);
        if !functions.any(|function| function.is_called(wanted)) {
            return Err(FormulaError::Unresolved(format!(
                "neither window has a function {wanted:?}; check its spelling"
            )));
        }
        return Ok(unchanged);
    }
    // A metric keeps its name, so that it has the same value as in the window's own report.
    if find_metric(window, unprefixed).is_some() {
        return Ok(unchanged);
    }
    let counters: Vec<&str> = window.counters.iter().map(|counter| &*counter.name).collect();
    let formula = metric::resolve(unprefixed, &counters, &[])?.to_string();
    let prefix = &name[..name.len() - unprefixed.len()];
    Formula::parse(&formula, &mut |term| Ok(Formula::Name(format!("{prefix}{term}"))))
}

/// Returns the value of a resolved name, or `None` if it was not measured.
fn value_of(diff: &Diff<'_>, name: &str) -> Option<f64> {
    match split_window(diff, name) {
        Some((window, unprefixed)) => value_in_window(window, unprefixed),
        None if name == SIGNIFICANT_COUNTERS => {
            let significant = diff.chances.values().filter(|chance| chance.is_significant());
            (!diff.chances.is_empty()).then(|| significant.count() as f64)
        }
        None if diff.functions.is_empty() => None,
        None => {
            let significant = diff.functions.iter().filter(|function| function.is_significant());
            Some(match name {
                SIGNIFICANT => significant.count() as f64,
                _ => significant.map(|function| 100.0 * function.change()).fold(0.0, f64::max),
            })
        }
    }
}

fn value_in_window(window: &Window, name: &str) -> Option<f64> {
    if let Some(wanted) = name.strip_prefix(SHARE_PREFIX) {
        // Functions of several modules or classes can have the name, and then the heaviest is meant.
        let functions =
            [&window.profile].into_iter().chain(&window.script_profile).flat_map(hotness::by_function);
        let matching = functions.filter(|hotness| hotness.function.is_called(wanted));
        let weight = matching.map(|hotness| hotness.total.weight).max().unwrap_or(0);
        return Some(weight as f64 / window.profile.weight() as f64);
    }
    // A baseline of many stands for its mean window, so that a condition on totals means what it does for one.
    let windows = if window.unit_of(name) == Unit::BytesHeld { 1 } else { window.parts.len().max(1) } as f64;
    match find_metric(window, name) {
        Some(metric) => metric.value.map(|estimate| estimate.value),
        None if name == SECONDS => window.duration_ns.map(|ns| ns as f64 / 1e9 / windows),
        None => model::counter_value(&window.counters, name).map(|value| value as f64 / windows),
    }
}

fn find_metric(window: &Window, name: &str) -> Option<DerivedMetric> {
    window.metrics().into_iter().find(|metric| metric.name == name)
}

/// Says why the condition has no value.
fn explain_missing_value(condition: &Condition, diff: &Diff<'_>) -> String {
    let mut unmeasured = condition.names();
    unmeasured.retain(|name| value_of(diff, name).is_none_or(f64::is_nan));
    let lacks_ticks = |name: &&String| {
        let metric =
            split_window(diff, name).and_then(|(window, unprefixed)| find_metric(window, unprefixed));
        metric.is_some_and(|metric| metric.lacks_ticks)
    };
    if unmeasured.is_empty() {
        "it divides by zero".into()
    } else if unmeasured.iter().any(|name| name == SIGNIFICANT_COUNTERS) {
        format!("that needs at least {MIN_WINDOWS_FOR_SCATTER} windows in all, as in `perftap diff 1-20 21`")
    } else if let Some(name) = unmeasured.iter().find(lacks_ticks) {
        format!("{name} rests on too few of /proc's 10 ms ticks; take a longer window")
    } else {
        format!("{} was not measured", unmeasured.join(", "))
    }
}
