//! Sums the readings of counters, for a thread, a process, a CPU or a whole window.
//!
//! A window file has a reading for each counter and scope. A scope is a CPU or a GPU, or else a task that was there
//! at the window's start together with all that it has spawned since.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;
use perftap_common::event::Scale;
use perftap_common::metric::{GPU_COUNTERS, PEAK_RSS, PROCFS_COUNTERS, RSS};
use perftap_common::process::{Pid, Tid};
use perftap_common::recording::frame::{Reading, Scope};
use perftap_common::recording::gpu::PciAddress;
use perftap_common::recording::window_file::WindowFile;

use crate::analysis::model::{Count, CounterTotal, Missing, MissingStatus, Scaling, Source, Unit};
use crate::support::sum::saturating_sum;

/// Some of one file's readings, by the index of their counter.
type ReadingsByCounter = BTreeMap<u32, Vec<Reading>>;

/// What to do with a counter that has no reading in the scope.
#[derive(Clone, Copy, PartialEq)]
enum Unread {
    ReportMissing,
    LeaveOut,
}

/// Returns the totals of the whole window.
pub fn sum_window(files: &[&WindowFile]) -> Vec<CounterTotal> {
    let all_readings = |file: &WindowFile| {
        let mut readings = if file.begin.is_per_cpu {
            readings_between(file, Scope::Cpu(0), Scope::Cpu(u32::MAX))
        } else {
            process_readings(file, Pid(0), Pid(u32::MAX))
        };
        readings.extend(readings_between(file, Scope::Gpu(PciAddress(0)), Scope::Gpu(PciAddress(u32::MAX))));
        readings
    };
    let mut counters = sum_files(files.iter().map(|file| (*file, all_readings(file))), Unread::ReportMissing);
    let has_peak_alone = |file: &&WindowFile| {
        let has = |name| file.begin.counters.iter().any(|counter| counter.name == name);
        has(PEAK_RSS) && !has(RSS)
    };
    if let Some(rss) = counters.iter_mut().find(|counter| counter.name == RSS)
        && files.iter().any(has_peak_alone)
    {
        let why =
            "a process has the agent of an older perftap, which does not record it; launch the job again";
        rss.outcome = Err(Missing { status: MissingStatus::Unsupported, why: why.into() });
    }
    counters
}

/// Returns the totals of each CPU, which has only the counters that were opened on it.
pub fn sum_each_cpu(files: &[&WindowFile]) -> BTreeMap<u32, Vec<CounterTotal>> {
    let mut cpus = BTreeSet::new();
    for (scope, _) in files.iter().flat_map(|file| file.readings.keys()) {
        if let Scope::Cpu(cpu) = scope {
            cpus.insert(*cpu);
        }
    }
    cpus.into_iter().map(|cpu| (cpu, sum_scope(files, Scope::Cpu(cpu)))).collect()
}

/// Returns the totals of a process. One that was forked in the window has only the counters that it has
/// readings of.
pub fn sum_process(files: &[&WindowFile], pid: Pid) -> Vec<CounterTotal> {
    let scope = Scope::Process(pid);
    let was_there_at_start = files.iter().any(|file| !readings_between(file, scope, scope).is_empty());
    let unread = if was_there_at_start { Unread::ReportMissing } else { Unread::LeaveOut };
    let readings = files.iter().map(|file| (*file, process_readings(file, pid, pid)));
    let mut counters = sum_files(readings.filter(|(_, readings)| !readings.is_empty()), unread);
    counters.retain(|counter| !GPU_COUNTERS.contains(&counter.name.as_str()));
    if let Some(missing) = files.iter().find_map(|file| file.incomplete_usage.get(&pid)) {
        for counter in counters.iter_mut().filter(|counter| is_usage(&counter.name)) {
            counter.outcome = Err(missing.clone());
        }
    }
    counters
}

/// Returns the totals of a thread, which has only the counters that it has readings of.
pub fn sum_thread(files: &[&WindowFile], pid: Pid, tid: Tid) -> Vec<CounterTotal> {
    sum_scope(files, Scope::Thread(pid, tid))
}

/// Returns whether a counter is a time or an amount of I/O from `/proc`. The kernel adds a child's to its
/// parent's only when the parent waits for it.
pub fn is_usage(counter: &str) -> bool {
    PROCFS_COUNTERS.contains(&counter) && ![PEAK_RSS, RSS].contains(&counter)
}

/// Lowers the `source` of a sum to that of another of its terms, if that one is missing or leaves out the kernel.
///
/// A sum without one of its terms would be a wrong number, so it is missing too, for the first reason found.
pub fn weaken_source(source: &mut Result<Source, Missing>, other: &Result<Source, Missing>) {
    if source.is_ok() && matches!(other, Err(_) | Ok(Source::PerfUserOnly)) {
        source.clone_from(other);
    }
}

/// Returns the readings of the scopes from `first` to `last`, both included.
fn readings_between(file: &WindowFile, first: Scope, last: Scope) -> ReadingsByCounter {
    let mut readings = ReadingsByCounter::new();
    for ((_, counter), reading) in file.readings.range((first, 0)..=(last, u32::MAX)) {
        readings.entry(*counter).or_default().push(*reading);
    }
    readings
}

/// Returns the readings of a range of processes. A counter's readings for whole processes, if it has any,
/// take the place of those for their threads.
fn process_readings(file: &WindowFile, first: Pid, last: Pid) -> ReadingsByCounter {
    let mut readings =
        readings_between(file, Scope::Thread(first, Tid(0)), Scope::Thread(last, Tid(u32::MAX)));
    readings.extend(readings_between(file, Scope::Process(first), Scope::Process(last)));
    readings
}

pub fn sum_scope(files: &[&WindowFile], scope: Scope) -> Vec<CounterTotal> {
    sum_files(files.iter().map(|file| (*file, readings_between(file, scope, scope))), Unread::LeaveOut)
}

/// Sums the given readings of each file. Counters are matched by name, since files can order them differently.
fn sum_files<'a>(
    files: impl Iterator<Item = (&'a WindowFile, ReadingsByCounter)>,
    unread: Unread,
) -> Vec<CounterTotal> {
    let mut counters: IndexMap<&str, CollectedCounter<'_>, foldhash::fast::RandomState> = IndexMap::default();
    for (file, mut readings_by_counter) in files {
        for (index, counter) in (0..).zip(&file.begin.counters) {
            let readings = readings_by_counter.remove(&index).unwrap_or_default();
            if readings.is_empty() && unread == Unread::LeaveOut {
                continue;
            }
            let collected = counters.entry(&counter.name).or_insert_with(|| CollectedCounter {
                unit: counter.unit,
                scale: file.scales.get(&counter.name),
                source: counter.source.clone(),
                readings: Vec::new(),
                held_by_agent: BTreeMap::new(),
            });
            // Nodes with different CPUs can have different scales, and then none fits the sum.
            collected.scale.take_if(|scale| Some(*scale) != file.scales.get(&counter.name));
            weaken_source(&mut collected.source, &counter.source);
            if counter.unit == Unit::BytesHeld && !readings.is_empty() {
                let bytes = saturating_sum(readings.iter().map(|reading| reading.value));
                collected.add_held(file, bytes, counter.name == RSS);
            }
            collected.readings.extend(readings);
        }
    }
    counters
        .into_iter()
        .map(|(name, collected)| CounterTotal {
            name: name.into(),
            unit: collected.unit,
            scale: collected.scale.cloned(),
            outcome: collected.sum(),
        })
        .collect()
}

/// The readings of one counter, from all files.
struct CollectedCounter<'a> {
    unit: Unit,
    scale: Option<&'a Scale>,
    source: Result<Source, Missing>,
    readings: Vec<Reading>,
    /// The memory of each agent's processes, by its host and pid. Memory that is held before and after an `exec`
    /// is in two files, but must not be counted twice.
    held_by_agent: BTreeMap<(&'a str, Pid), u64>,
}

impl<'a> CollectedCounter<'a> {
    /// Adds a file's last reading of memory, which is a peak unless it `is_current`. Files come in the order of
    /// their starts.
    fn add_held(&mut self, file: &'a WindowFile, bytes: u64, is_current: bool) {
        let held = self.held_by_agent.entry((&file.begin.host, file.begin.process.pid)).or_default();
        *held = if is_current { bytes } else { bytes.max(*held) };
    }

    fn sum(self) -> Result<Count, Missing> {
        let source = self.source?;
        if self.readings.is_empty() {
            return Err(not_counted("it was not read before the recording ended"));
        }
        match self.unit {
            Unit::BytesHeld => {
                Ok(Count { value: saturating_sum(self.held_by_agent.into_values()), source, scaling: None })
            }
            _ => sum_readings(&self.readings, source),
        }
    }
}

/// A sum of readings. Each is scaled for multiplexing by itself, since threads differ both in their counts
/// and in their shares of time on the PMU.
#[derive(Clone, Copy, Default)]
pub struct ScaledSum {
    estimate: u64,
    raw: u64,
    enabled_ns: u64,
    running_ns: u64,
    /// The time enabled of the readings that never ran, and so have no estimate of their own.
    unscheduled_ns: u64,
}

impl ScaledSum {
    pub fn add_reading(&mut self, reading: Reading) {
        let (enabled_ns, running_ns) = reading.shared.unwrap_or_default();
        let unscheduled_ns = if running_ns == 0 { enabled_ns } else { 0 };
        self.add(&Self {
            estimate: reading.estimate(),
            raw: reading.value,
            enabled_ns,
            running_ns,
            unscheduled_ns,
        });
    }

    pub fn add(&mut self, other: &Self) {
        self.estimate = self.estimate.saturating_add(other.estimate);
        self.raw = self.raw.saturating_add(other.raw);
        self.enabled_ns = self.enabled_ns.saturating_add(other.enabled_ns);
        self.running_ns = self.running_ns.saturating_add(other.running_ns);
        self.unscheduled_ns = self.unscheduled_ns.saturating_add(other.unscheduled_ns);
    }

    /// Takes the readings that never ran to have counted at the rate of the others. A region's children
    /// can all be shorter than a turn on the PMU, and most of its time is then in such readings.
    pub fn extrapolated(self) -> Self {
        let estimated_ns = self.enabled_ns.saturating_sub(self.unscheduled_ns);
        let whole = Reading { value: self.estimate, shared: Some((self.enabled_ns, estimated_ns)) };
        Self { estimate: whole.estimate(), unscheduled_ns: 0, ..self }
    }

    /// Returns the count, which is missing if the event was enabled but never ran on the PMU.
    pub fn to_count(self, source: Source) -> Result<Count, Missing> {
        let Self { estimate, raw, enabled_ns, running_ns, .. } = self;
        if enabled_ns > 0 && running_ns == 0 && raw == 0 {
            return Err(not_counted(Reading::NEVER_SCHEDULED));
        }
        let scaling = (running_ns < enabled_ns).then_some(Scaling { raw, enabled_ns, running_ns });
        Ok(Count { value: estimate, source, scaling })
    }
}

fn sum_readings(readings: &[Reading], source: Source) -> Result<Count, Missing> {
    let mut sum = ScaledSum::default();
    for reading in readings {
        sum.add_reading(*reading);
    }
    sum.to_count(source)
}

/// Returns the reason for a counter that could be opened, but has no value that can be trusted.
pub fn not_counted(why: &str) -> Missing {
    Missing { status: MissingStatus::NotCounted, why: why.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_thread_is_scaled_by_its_own_share() {
        let readings =
            [Reading { value: 100, shared: Some((40, 10)) }, Reading { value: 100, shared: Some((40, 20)) }];
        let count = sum_readings(&readings, Source::Perf).unwrap();
        assert_eq!(count.value, 400 + 200);
        assert_eq!(count.scaling, Some(Scaling { raw: 200, enabled_ns: 80, running_ns: 30 }));
    }

    #[test]
    fn an_event_that_never_ran_is_not_zero() {
        let readings = [Reading { value: 0, shared: Some((40, 0)) }, Reading::exact(0)];
        assert_eq!(sum_readings(&readings, Source::Perf).unwrap_err().status, MissingStatus::NotCounted);
    }

    #[test]
    fn readings_that_never_ran_can_be_estimated_from_the_others() {
        let mut sum = ScaledSum::default();
        sum.add_reading(Reading { value: 100, shared: Some((10, 5)) });
        sum.add_reading(Reading { value: 0, shared: Some((30, 0)) });
        assert_eq!(sum.extrapolated().to_count(Source::Perf).unwrap().value, 800);
    }

    #[test]
    fn a_thread_that_was_not_multiplexed_is_in_the_share_and_alone_is_exact() {
        let whole = Reading { value: 100, shared: Some((40, 40)) };
        assert_eq!(sum_readings(&[whole], Source::Perf).unwrap().scaling, None);
        let count =
            sum_readings(&[whole, Reading { value: 25, shared: Some((40, 10)) }], Source::Perf).unwrap();
        assert_eq!(count.value, 200);
        assert_eq!(count.scaling, Some(Scaling { raw: 125, enabled_ns: 80, running_ns: 50 }));
    }
}
