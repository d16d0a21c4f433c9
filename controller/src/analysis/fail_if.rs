//! `diff --fail-if`: a condition over two windows.

use anyhow::{Result, bail};
use perftap_common::condition::Condition;
use perftap_common::formula::Formula;
use perftap_common::metric::{self, SECONDS};

use super::diff::Diff;
use super::hotness;
use crate::analysis;
use crate::support::failure::Failure;
use crate::support::units::number;

/// How many functions' shares have changed by more than chance.
const CHANGED: &str = "significant";

/// The largest such gain, in points.
const LARGEST_GAIN: &str = "largest-gain";

/// Before a function's name: its share of samples, with what it calls, from 0 to 1.
const SHARE: &str = "share:";

fn side_of(name: &str) -> Option<(usize, &str)> {
    let (side, rest) = name.split_once('.')?;
    Some((["a", "b"].iter().position(|known| known.eq_ignore_ascii_case(side))?, rest))
}

fn resolve(diff: &Diff<'_>, name: &str) -> Result<Formula, String> {
    if [CHANGED, LARGEST_GAIN].contains(&name) {
        return Ok(Formula::Name(name.into()));
    }
    let (side, rest) = side_of(name).ok_or_else(|| {
        format!(
            "say which window's {name} is meant, as a.{name} or b.{name}; or use {CHANGED} or {LARGEST_GAIN}"
        )
    })?;
    if let Some(function) = rest.strip_prefix(SHARE) {
        let is_known = diff
            .windows
            .iter()
            .flat_map(|window| &window.profile.code.functions)
            .any(|known| known.name == function);
        return if is_known {
            Ok(Formula::Name(name.into()))
        } else {
            Err(format!("neither window has a function {function:?}; check its spelling"))
        };
    }
    let window = diff.windows[side];
    // A metric is taken as the window's own report has it.
    if window.metrics().iter().any(|metric| metric.name == rest) {
        return Ok(Formula::Name(name.into()));
    }
    let counters: Vec<&str> = window.counters.iter().map(|counter| &*counter.name).collect();
    let formula = metric::resolve(rest, &counters, &[])?.to_string();
    Formula::parse(&formula, &mut |plain| Ok(Formula::Name(format!("{}.{plain}", &name[..1]))))
}

fn value(diff: &Diff<'_>, name: &str) -> Option<f64> {
    let significant = diff.functions.iter().filter(|shift| shift.is_significant());
    let Some((side, name)) = side_of(name) else {
        let value = if name == CHANGED {
            significant.count() as f64
        } else {
            significant.map(|shift| 100.0 * shift.change()).fold(0.0, f64::max)
        };
        return (!diff.functions.is_empty()).then_some(value);
    };
    let window = diff.windows[side];
    if let Some(function) = name.strip_prefix(SHARE) {
        let weights = hotness::of(&window.profile)
            .into_iter()
            .filter(|hotness| hotness.function.name == function)
            .map(|hotness| hotness.total.weight);
        return Some(weights.max().unwrap_or(0) as f64 / window.profile.weight() as f64);
    }
    match window.metrics().into_iter().find(|metric| metric.name == name) {
        Some(metric) => metric.value.map(|estimate| estimate.value),
        None if name == SECONDS => window.duration_ns.map(|ns| ns as f64 / 1e9),
        None => analysis::value(&window.counters, name).map(|value| value as f64),
    }
}

pub fn parse(text: &str, diff: &Diff<'_>) -> Result<Condition, Failure> {
    match Condition::parse(text, &mut |name| resolve(diff, name)).map_err(Failure::Usage)? {
        condition if condition.lasting_ns > 0 => {
            Err(Failure::Usage("a gate has no time in it; leave out the `for`".into()))
        }
        condition => Ok(condition),
    }
}

/// A gate that cannot be judged does not let anything through either.
pub fn check(condition: &Condition, diff: &Diff<'_>) -> Result<()> {
    match condition.evaluate(&|name| value(diff, name)) {
        Some((false, _)) => Ok(()),
        Some((true, [left, right])) => {
            bail!("failed: {condition} (it is {} against {})", number(left), number(right))
        }
        None => {
            let lacking: Vec<String> = condition
                .names()
                .into_iter()
                .filter(|name| value(diff, name).is_none_or(f64::is_nan))
                .collect();
            let lacks_ticks = |name: &&String| {
                side_of(name).is_some_and(|(side, name)| {
                    diff.windows[side]
                        .metrics()
                        .iter()
                        .any(|metric| metric.name == name && metric.lacks_ticks)
                })
            };
            let why = if lacking.is_empty() {
                "it divides by zero".into()
            } else if let Some(name) = lacking.iter().find(lacks_ticks) {
                format!("{name} rests on too few of /proc's 10 ms ticks; take a longer window")
            } else {
                format!("{} was not measured", lacking.join(", "))
            };
            bail!("cannot judge {condition}: {why}")
        }
    }
}
