//! Defines *metrics*, which are named formulas over a window's counters, and the names that those can use.

use serde::{Deserialize, Serialize};

use crate::event::{self, Event};
use crate::formula::{Formula, FormulaError, MAX_FORMULA_BYTES, Operator};

/// The most metrics that can be given at once.
const MAX_METRICS: usize = 16;

const MAX_NAME_BYTES: usize = 40;

/// An error quotes no more of a definition than this.
const MAX_QUOTED_CHARS: usize = 80;

/// The name of the window's length.
pub const SECONDS: &str = "seconds";

/// The suffix that turns a counter's name into that of its rate.
pub const PER_SECOND: &str = "-per-second";

/// The counters that `--off-cpu` adds: the time that threads slept, and the time that they waited for a CPU.
pub const OFF_CPU: [&str; 2] = ["blocked-time", "cpu-wait-time"];

/// The part of `blocked-time` in which a thread waited for Python's global interpreter lock. Only the off-CPU
/// time of a Python job has it.
pub const GIL_WAIT_TIME: &str = "gil-wait-time";

pub const USER_TIME: &str = "user-time";
pub const SYSTEM_TIME: &str = "system-time";

/// The most resident memory that the job has held at any checkpoint so far.
pub const PEAK_RSS: &str = "resident-bytes";

/// The resident memory that the job holds at a checkpoint. A window's figure is that of its last one.
pub const RSS: &str = "rss";

/// The counters that every window has from `/proc`, whatever its events.
pub const PROCFS_COUNTERS: [&str; 8] = [
    USER_TIME,
    SYSTEM_TIME,
    "read-bytes",
    "write-bytes",
    "disk-read-bytes",
    "disk-write-bytes",
    PEAK_RSS,
    RSS,
];

/// The figures of whole GPUs, which every window has on a node with one.
pub const GPU_COUNTERS: [&str; 4] =
    ["gpu-busy-time", "gpu-memory-bytes", "gpu-millijoules", "gpu-throttled-time"];

/// A metric that every report shows if the window has its counters.
#[derive(Clone, Copy)]
pub struct BuiltinMetric {
    pub name: &'static str,
    /// The clocks in a formula count nanoseconds.
    pub formula: &'static str,
    pub description: &'static str,
}

const fn builtin(name: &'static str, formula: &'static str, description: &'static str) -> BuiltinMetric {
    BuiltinMetric { name, formula, description }
}

#[rustfmt::skip]
pub const BUILTIN_METRICS: [BuiltinMetric; 13] = [
    builtin("cpus", "task-clock / 1e9 / seconds", "CPUs kept busy"),
    builtin("ipc", "instructions / cycles", "instructions a cycle"),
    builtin("ghz", "cycles / task-clock", "clock rate while running"),
    builtin("branch-miss-ratio", "branch-misses / branches", "share of branches mispredicted"),
    builtin("cache-miss-ratio", "cache-misses / cache-references", "share of cache accesses missed"),
    builtin("l1d-miss-ratio", "L1-dcache-load-misses / L1-dcache-loads", "share of L1 data loads missed"),
    builtin("llc-miss-ratio", "LLC-load-misses / LLC-loads", "share of last-level loads missed"),
    builtin("frontend-stall-ratio", "stalled-cycles-frontend / cycles", "share of cycles starved"),
    builtin("backend-stall-ratio", "stalled-cycles-backend / cycles", "share of cycles held up"),
    builtin("branch-mpki", "1000 * branch-misses / instructions", "mispredictions in 1,000 instructions"),
    builtin("cache-mpki", "1000 * cache-misses / instructions", "cache misses in 1,000 instructions"),
    builtin("gpus-busy", "gpu-busy-time / 1e9 / seconds", "GPUs kept busy, by any job"),
    builtin("gpu-watts", "gpu-millijoules / 1000 / seconds", "power drawn by the GPUs"),
];

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum MetricError {
    #[error("cannot use the metric {quoted:?}: {why}")]
    Definition { quoted: String, why: DefinitionError },
    #[error("more than {MAX_METRICS} metrics are given; give the others to `perftap report`")]
    TooMany,
}

/// What is wrong with the definition of one metric.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DefinitionError {
    #[error("write NAME=FORMULA, or a name from `perftap list`")]
    NoFormula,
    #[error(
        "its name must begin with a letter, and be up to {MAX_NAME_BYTES} letters, digits, '_', '-' or '.'"
    )]
    BadName,
    #[error("its name is given twice; choose another")]
    DuplicateName,
    #[error("a built-in metric has that name; choose another")]
    BuiltinName,
    #[error("written out, it is longer than {MAX_FORMULA_BYTES} bytes; shorten it")]
    TooLongExpanded,
    #[error(transparent)]
    Formula(#[from] FormulaError),
}

/// A metric that a user has asked for. Recordings hold this struct, so its fields must not change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Metric {
    pub name: String,
    /// The formula, in the names that reports use and with other metrics expanded.
    pub formula: String,
}

impl Metric {
    /// Returns those events in the formula that can be looked up by name.
    pub fn events(&self) -> Vec<Event> {
        let formula = Formula::parse_verbatim(&self.formula);
        let events = formula.iter().flat_map(Formula::names).filter_map(|name| event::parse_event(name).ok());
        // A formula takes raw counts.
        events.map(|event| Event { scale: None, rate: None, ..event }).collect()
    }
}

fn find_builtin(name: &str) -> Option<Metric> {
    let name = name.replace('_', "-");
    let metric = BUILTIN_METRICS.iter().find(|metric| metric.name.eq_ignore_ascii_case(&name))?;
    Some(Metric { name: metric.name.into(), formula: metric.formula.into() })
}

/// Returns the events that a built-in metric needs, or `None` if there is no such metric.
pub fn events_of_builtin(name: &str) -> Option<Vec<Event>> {
    find_builtin(name).map(|metric| metric.events())
}

/// Parses definitions that are separated by semicolons. Each is `NAME=FORMULA`, or the name of a
/// built-in metric.
///
/// A formula may use `counters`, any event that has a name, the built-in metrics, and the metrics before it.
pub fn parse(text: &str, counters: &[&str]) -> Result<Vec<Metric>, MetricError> {
    let mut metrics: Vec<Metric> = Vec::new();
    for definition in text.split(';').map(str::trim).filter(|definition| !definition.is_empty()) {
        let metric = parse_definition(definition, counters, &metrics).map_err(|why| {
            MetricError::Definition { quoted: definition.chars().take(MAX_QUOTED_CHARS).collect(), why }
        })?;
        if metrics.len() == MAX_METRICS {
            return Err(MetricError::TooMany);
        }
        metrics.push(metric);
    }
    Ok(metrics)
}

fn parse_definition(
    definition: &str,
    counters: &[&str],
    earlier: &[Metric],
) -> Result<Metric, DefinitionError> {
    let metric = match definition.split_once('=') {
        Some((name, formula)) => define(name.trim(), formula, counters, earlier)?,
        None => find_builtin(definition).ok_or(DefinitionError::NoFormula)?,
    };
    if earlier.iter().any(|other| other.name == metric.name) {
        return Err(DefinitionError::DuplicateName);
    }
    Ok(metric)
}

fn define(
    name: &str,
    formula: &str,
    counters: &[&str],
    earlier: &[Metric],
) -> Result<Metric, DefinitionError> {
    if !name.starts_with(char::is_alphabetic)
        || name.len() > MAX_NAME_BYTES
        || name.contains(|c: char| !c.is_alphanumeric() && !"_-.".contains(c))
    {
        return Err(DefinitionError::BadName);
    }
    let formula = Formula::parse(formula, &mut |word| resolve(word, counters, earlier))?.to_string();
    if formula.len() > MAX_FORMULA_BYTES {
        return Err(DefinitionError::TooLongExpanded);
    }
    if find_builtin(name).is_some_and(|builtin| builtin.name == name && builtin.formula != formula) {
        return Err(DefinitionError::BuiltinName);
    }
    Ok(Metric { name: name.into(), formula })
}

/// Returns what a name in a formula stands for. It is tried as a counter, a metric, a rate and an event,
/// in that order.
pub fn resolve(word: &str, counters: &[&str], metrics: &[Metric]) -> Result<Formula, FormulaError> {
    let with_hyphens = word.replace('_', "-");
    let is_word = |name: &&&str| name.eq_ignore_ascii_case(word) || name.eq_ignore_ascii_case(&with_hyphens);
    let users_metric = metrics.iter().find(|metric| metric.name == word);
    if let Some(name) =
        [SECONDS].iter().chain(&PROCFS_COUNTERS).chain(counters).chain(&GPU_COUNTERS).find(is_word)
        // A script for an earlier release, which had no such counter, may have a metric of this name.
        && (*name != RSS || users_metric.is_none())
    {
        return Ok(Formula::Name((*name).into()));
    }
    if let Some(metric) = users_metric.cloned().or_else(|| find_builtin(word)) {
        return Formula::parse_verbatim(&metric.formula);
    }
    match word.strip_suffix(PER_SECOND) {
        Some(amount) => Ok(per_second(resolve(amount, counters, metrics)?)),
        None => Ok(Formula::Name(event::parse_event(word)?.name)),
    }
}

/// Divides a formula by the window's length.
pub fn per_second(amount: Formula) -> Formula {
    Formula::operation(amount, Operator::Divide, Formula::Name(SECONDS.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expands_aliases_and_other_metrics() {
        let metrics = parse("a = faults/User_Time; b=2/a+ipc; cache-mpki", &[]).unwrap();
        assert_eq!(metrics[1].formula, "2 / (page-faults / user-time) + instructions / cycles");
        let events: Vec<String> = metrics[1].events().into_iter().map(|event| event.name).collect();
        assert_eq!(events, ["page-faults", "instructions", "cycles"]);
        assert_eq!(metrics[2].name, "cache-mpki");
    }

    #[test]
    fn a_metric_that_is_named_rss_hides_the_counter() {
        let metrics = parse("held=RSS; rss=resident-bytes/1024; twice=2*rss", &[]).unwrap();
        assert_eq!([&metrics[0].formula, &metrics[2].formula], ["rss", "2 * (resident-bytes / 1024)"]);
    }

    #[test]
    fn every_builtin_is_written_as_it_prints_and_over_known_names() {
        for BuiltinMetric { name, formula, .. } in BUILTIN_METRICS {
            assert_eq!(parse(&format!("{name}={formula}"), &[]).unwrap()[0].formula, formula);
        }
    }
}
