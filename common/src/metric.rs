//! Metrics that are derived from a window's counters.

use serde::{Deserialize, Serialize};

use crate::event::{self, Event};
use crate::formula::{Formula, MAX_FORMULA_BYTES};

pub const MAX_METRICS: usize = 16;

/// The window's length.
pub const SECONDS: &str = "seconds";

/// After a counter's name, this names its rate.
pub const PER_SECOND: &str = "-per-second";

/// What `--off-cpu` adds: the time that threads slept, and that they were ready but had no CPU.
pub const OFF_CPU: [&str; 2] = ["blocked-time", "cpu-wait-time"];

pub const USER_TIME: &str = "user-time";
pub const SYSTEM_TIME: &str = "system-time";

/// What every window has from `/proc`, whatever its events.
pub const FIGURES: [&str; 7] = [
    USER_TIME,
    SYSTEM_TIME,
    "read-bytes",
    "write-bytes",
    "disk-read-bytes",
    "disk-write-bytes",
    "resident-bytes",
];

/// Each one's name, formula and meaning. Clocks count nanoseconds.
#[rustfmt::skip]
pub const BUILTIN: [(&str, &str, &str); 11] = [
    ("cpus", "task-clock / 1e9 / seconds", "CPUs kept busy"),
    ("ipc", "instructions / cycles", "instructions a cycle"),
    ("ghz", "cycles / task-clock", "clock rate while running"),
    ("branch-miss-ratio", "branch-misses / branches", "share of branches mispredicted"),
    ("cache-miss-ratio", "cache-misses / cache-references", "share of cache accesses missed"),
    ("l1d-miss-ratio", "L1-dcache-load-misses / L1-dcache-loads", "share of L1 data loads missed"),
    ("llc-miss-ratio", "LLC-load-misses / LLC-loads", "share of last-level loads missed"),
    ("frontend-stall-ratio", "stalled-cycles-frontend / cycles", "share of cycles starved"),
    ("backend-stall-ratio", "stalled-cycles-backend / cycles", "share of cycles held up"),
    ("branch-mpki", "1000 * branch-misses / instructions", "mispredictions in 1,000 instructions"),
    ("cache-mpki", "1000 * cache-misses / instructions", "cache misses in 1,000 instructions"),
];

/// A user's own metric. Recordings hold these, so its fields stay as they are.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Metric {
    pub name: String,
    /// Over the names that reports use, with other metrics written out.
    pub formula: String,
}

impl Metric {
    /// The events in it that can be looked up by name.
    pub fn events(&self) -> Vec<Event> {
        let formula = Formula::parse_verbatim(&self.formula);
        formula.iter().flat_map(Formula::names).filter_map(|name| event::parse_event(name).ok()).collect()
    }
}

fn builtin(name: &str) -> Option<Metric> {
    let (name, formula, _) =
        BUILTIN.iter().find(|(known, ..)| known.eq_ignore_ascii_case(&name.replace('_', "-")))?;
    Some(Metric { name: (*name).into(), formula: (*formula).into() })
}

pub fn events_of_builtin(name: &str) -> Option<Vec<Event>> {
    builtin(name).map(|metric| metric.events())
}

/// Reads `NAME=FORMULA`s, or names of built-in metrics, separated by semicolons. A formula may use
/// `counters`, any event that has a name, built-in metrics, and those before it.
pub fn parse(text: &str, counters: &[&str]) -> Result<Vec<Metric>, String> {
    let mut metrics: Vec<Metric> = Vec::new();
    for definition in text.split(';').map(str::trim).filter(|definition| !definition.is_empty()) {
        let fault = |why: String| {
            format!("cannot use the metric {:?}: {why}", definition.chars().take(80).collect::<String>())
        };
        let metric = match definition.split_once('=') {
            Some((name, formula)) => define(name.trim(), formula, counters, &metrics).map_err(fault)?,
            None => builtin(definition)
                .ok_or_else(|| fault("write NAME=FORMULA, or a name from `perftap list`".into()))?,
        };
        if metrics.iter().any(|other| other.name == metric.name) {
            return Err(fault("its name is given twice; choose another".into()));
        }
        if metrics.len() == MAX_METRICS {
            return Err(format!(
                "more than {MAX_METRICS} metrics are given; give the others to `perftap report`"
            ));
        }
        metrics.push(metric);
    }
    Ok(metrics)
}

/// What a word of a formula stands for.
pub fn resolve(word: &str, counters: &[&str], metrics: &[Metric]) -> Result<Formula, String> {
    let mut plain = [SECONDS].iter().chain(&FIGURES).chain(counters);
    if let Some(known) = plain
        .find(|known| known.eq_ignore_ascii_case(word) || known.eq_ignore_ascii_case(&word.replace('_', "-")))
    {
        return Ok(Formula::Name((*known).into()));
    }
    if let Some(metric) = metrics.iter().find(|metric| metric.name == word).cloned().or_else(|| builtin(word))
    {
        return Formula::parse_verbatim(&metric.formula);
    }
    match word.strip_suffix(PER_SECOND) {
        Some(amount) => Ok(per_second(resolve(amount, counters, metrics)?)),
        None => {
            event::parse_event(word).map(|event| Formula::Name(event.name)).map_err(|error| error.to_string())
        }
    }
}

pub fn per_second(amount: Formula) -> Formula {
    Formula::Operation(Box::new(amount), '/', Box::new(Formula::Name(SECONDS.into())))
}

fn define(name: &str, text: &str, counters: &[&str], earlier: &[Metric]) -> Result<Metric, String> {
    if !name.starts_with(char::is_alphabetic)
        || name.len() > 40
        || name.contains(|c: char| !c.is_alphanumeric() && !"_-.".contains(c))
    {
        return Err(
            "its name must begin with a letter, and be up to 40 letters, digits, '_', '-' or '.'".into()
        );
    }
    let formula = Formula::parse(text, &mut |word| resolve(word, counters, earlier))?.to_string();
    if formula.len() > MAX_FORMULA_BYTES {
        return Err(format!("written out, it is longer than {MAX_FORMULA_BYTES} bytes; shorten it"));
    }
    if builtin(name).is_some_and(|builtin| builtin.name == name && builtin.formula != formula) {
        return Err("a built-in metric has that name; choose another".into());
    }
    Ok(Metric { name: name.into(), formula })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_out_aliases_and_other_metrics() {
        let metrics = parse("a = faults/User_Time; b=2/a+ipc; cache-mpki", &[]).unwrap();
        assert_eq!(metrics[1].formula, "2 / (page-faults / user-time) + instructions / cycles");
        let events: Vec<String> = metrics[1].events().into_iter().map(|event| event.name).collect();
        assert_eq!(events, ["page-faults", "instructions", "cycles"]);
        assert_eq!(metrics[2].name, "cache-mpki");
    }

    #[test]
    fn every_builtin_is_written_as_it_prints_and_over_known_names() {
        for (name, formula, _) in BUILTIN {
            assert_eq!(parse(&format!("{name}={formula}"), &[]).unwrap()[0].formula, formula);
        }
    }
}
