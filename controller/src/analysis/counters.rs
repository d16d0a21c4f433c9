//! Adds readings up, for a thread, a process or a window.

use std::collections::{BTreeMap, BTreeSet};

use perftap_common::metric::FIGURES;
use perftap_common::process::{Pid, Tid};
use perftap_common::recording::frame::{Reading, Scope};
use perftap_common::recording::part::Part;

use super::model::{Count, Counter, Missing, MissingStatus, Scaling, Source, Unit};

/// One file's readings of each counter, by the counter's place.
type Readings = BTreeMap<u32, Vec<Reading>>;

fn readings(part: &Part, first: Scope, last: Scope) -> Readings {
    let mut found = Readings::new();
    for ((_, counter), reading) in part.readings.range((first, 0)..=(last, u32::MAX)) {
        found.entry(*counter).or_default().push(*reading);
    }
    found
}

/// A process's own row of a counter, where it has one, stands for its threads' rows.
fn of_processes(part: &Part, first: Pid, last: Pid) -> Readings {
    let mut found = readings(part, Scope::Thread(first, Tid(0)), Scope::Thread(last, Tid(u32::MAX)));
    found.extend(readings(part, Scope::Process(first), Scope::Process(last)));
    found
}

pub fn of_window(parts: &[&Part]) -> Vec<Counter> {
    let all = |part: &Part| match part.begin.is_per_cpu {
        true => readings(part, Scope::Cpu(0), Scope::Cpu(u32::MAX)),
        false => of_processes(part, Pid(0), Pid(u32::MAX)),
    };
    sum(parts.iter().map(|part| (*part, all(part))), true)
}

/// Each CPU has only the counters that were opened on it.
pub fn of_cpus(parts: &[&Part]) -> Vec<(u32, Vec<Counter>)> {
    let scopes = parts.iter().flat_map(|part| part.readings.keys());
    let cpus: BTreeSet<u32> =
        scopes.filter_map(|(scope, _)| if let Scope::Cpu(cpu) = scope { Some(*cpu) } else { None }).collect();
    cpus.into_iter().map(|cpu| (cpu, of_scope(parts, Scope::Cpu(cpu)))).collect()
}

/// One that was born in the window has only the counters that it has readings of.
pub fn of_process(parts: &[&Part], pid: Pid) -> Vec<Counter> {
    let was_there =
        parts.iter().any(|part| !readings(part, Scope::Process(pid), Scope::Process(pid)).is_empty());
    let mut counters = sum(
        parts.iter().map(|part| (*part, of_processes(part, pid, pid))).filter(|(_, found)| !found.is_empty()),
        was_there,
    );
    if let Some(missing) = parts.iter().find_map(|part| part.incomplete_usage.get(&pid)) {
        for counter in counters.iter_mut().filter(|counter| is_usage(&counter.name)) {
            counter.outcome = Err(missing.clone());
        }
    }
    counters
}

/// Whether it is a time or an amount of I/O from `/proc`, which a child hands to the parent that waits for it.
pub fn is_usage(counter: &str) -> bool {
    FIGURES.contains(&counter) && counter != "resident-bytes"
}

/// Only the counters that the thread has readings of.
pub fn of_thread(parts: &[&Part], pid: Pid, tid: Tid) -> Vec<Counter> {
    of_scope(parts, Scope::Thread(pid, tid))
}

fn of_scope(parts: &[&Part], scope: Scope) -> Vec<Counter> {
    sum(parts.iter().map(|part| (*part, readings(part, scope, scope))), false)
}

struct Sum {
    unit: Unit,
    source: Result<Source, Missing>,
    readings: Vec<Reading>,
    /// For what is held and not used up: the most that each agent's tree held in any of its files.
    held: BTreeMap<(String, Pid), u64>,
}

fn sum<'a>(parts: impl Iterator<Item = (&'a Part, Readings)>, with_unread: bool) -> Vec<Counter> {
    let mut sums: Vec<(&str, Sum)> = Vec::new();
    for (part, mut found) in parts {
        for (place, counter) in (0..).zip(&part.begin.counters) {
            let Some(readings) = found.remove(&place).or_else(|| with_unread.then(Vec::new)) else {
                continue;
            };
            let at = sums.iter().position(|(name, _)| *name == counter.name).unwrap_or_else(|| {
                let sum = Sum {
                    unit: counter.unit,
                    source: counter.source.clone(),
                    readings: vec![],
                    held: BTreeMap::new(),
                };
                sums.push((&counter.name, sum));
                sums.len() - 1
            });
            let sum = &mut sums[at].1;
            weaker(&mut sum.source, &counter.source);
            let held = sum.held.entry((part.begin.host.clone(), part.begin.process.pid)).or_default();
            *held = total(readings.iter().map(|reading| reading.value)).max(*held);
            sum.readings.extend(readings);
        }
    }
    sums.into_iter()
        .map(|(name, sum)| Counter { name: name.into(), unit: sum.unit, outcome: sum.count() })
        .collect()
}

impl Sum {
    fn count(self) -> Result<Count, Missing> {
        let source = self.source?;
        if self.readings.is_empty() {
            return Err(not_counted("it was not read before the recording ended"));
        }
        match self.unit {
            Unit::BytesHeld => Ok(Count { value: total(self.held.into_values()), source, scaling: None }),
            _ => scale(&self.readings, source),
        }
    }
}

/// Keeps the first reason why a share is missing, since a sum without it would be a wrong number.
pub fn weaker(source: &mut Result<Source, Missing>, other: &Result<Source, Missing>) {
    if source.is_ok() && matches!(other, Err(_) | Ok(Source::PerfUserOnly)) {
        source.clone_from(other);
    }
}

/// A sum of readings. Each is scaled by its own share of time, since threads differ in both.
#[derive(Clone, Copy, Default)]
pub struct Total {
    estimate: u64,
    raw: u64,
    enabled_ns: u64,
    running_ns: u64,
}

impl Total {
    pub fn of(reading: Reading) -> Self {
        let (enabled_ns, running_ns) = reading.shared.unwrap_or_default();
        Self { estimate: reading.estimate(), raw: reading.value, enabled_ns, running_ns }
    }

    pub fn add(&mut self, other: &Self) {
        self.estimate = self.estimate.saturating_add(other.estimate);
        self.raw = self.raw.saturating_add(other.raw);
        self.enabled_ns = self.enabled_ns.saturating_add(other.enabled_ns);
        self.running_ns = self.running_ns.saturating_add(other.running_ns);
    }

    pub fn count(&self, source: Source) -> Result<Count, Missing> {
        let Self { estimate, raw, enabled_ns, running_ns } = *self;
        if enabled_ns > 0 && running_ns == 0 && raw == 0 {
            return Err(not_counted(Reading::NEVER_SCHEDULED));
        }
        Ok(Count {
            value: estimate,
            source,
            scaling: (running_ns < enabled_ns).then_some(Scaling { raw, enabled_ns, running_ns }),
        })
    }
}

fn scale(readings: &[Reading], source: Source) -> Result<Count, Missing> {
    let mut total = Total::default();
    readings.iter().for_each(|reading| total.add(&Total::of(*reading)));
    total.count(source)
}

fn not_counted(why: &str) -> Missing {
    Missing { status: MissingStatus::NotCounted, why: why.into() }
}

fn total(values: impl Iterator<Item = u64>) -> u64 {
    values.fold(0, u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_thread_is_scaled_by_its_own_share() {
        let readings =
            [Reading { value: 100, shared: Some((40, 10)) }, Reading { value: 100, shared: Some((40, 20)) }];
        let count = scale(&readings, Source::Perf).unwrap();
        assert_eq!(count.value, 400 + 200);
        assert_eq!(count.scaling, Some(Scaling { raw: 200, enabled_ns: 80, running_ns: 30 }));
    }

    #[test]
    fn an_event_that_never_ran_is_not_zero() {
        let readings = [Reading { value: 0, shared: Some((40, 0)) }, Reading::exact(0)];
        assert_eq!(scale(&readings, Source::Perf).unwrap_err().status, MissingStatus::NotCounted);
    }

    #[test]
    fn a_thread_that_took_no_turns_is_in_the_share_and_alone_is_exact() {
        let whole = Reading { value: 100, shared: Some((40, 40)) };
        assert_eq!(scale(&[whole], Source::Perf).unwrap().scaling, None);
        let count = scale(&[whole, Reading { value: 25, shared: Some((40, 10)) }], Source::Perf).unwrap();
        assert_eq!(count.value, 200);
        assert_eq!(count.scaling, Some(Scaling { raw: 125, enabled_ns: 80, running_ns: 50 }));
    }
}
