//! What renderers and exporters see of a recording.

use perftap_common::metric;
use perftap_common::process::{Pid, Tid};
use perftap_common::recording::WindowNumber;
pub use perftap_common::recording::frame::{Missing, MissingStatus, Source, Unit};
pub use perftap_common::spec::Rate;

pub struct Window {
    pub number: WindowNumber,
    pub session: String,
    pub label: Option<String>,
    /// `None`, like the next two, where no file says.
    pub start_unix_ns: Option<u64>,
    pub duration_ns: Option<u64>,
    pub start_skew_ns: Option<u64>,
    /// Only a per-CPU window has one: between reading its first CPU and its last.
    pub stop_skew_ns: Option<u64>,
    pub is_complete: bool,
    pub is_per_cpu: bool,
    pub own_metrics: Vec<metric::Metric>,
    /// Each CPU of a per-CPU window, and its counters.
    pub cpus: Vec<(u32, Vec<Counter>)>,
    pub series: Vec<Series>,
    pub counters: Vec<Counter>,
    /// `None` for a window of counters only.
    pub sampling: Option<Sampling>,
    pub lost_samples: u64,
    pub profile: Profile,
    pub processes: Vec<Process>,
    pub agent_cpu_ns: u64,
    /// What the window could not see.
    pub warnings: Vec<String>,
    /// Those of the warnings that are about damaged files.
    pub damage: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Counter {
    pub name: String,
    pub unit: Unit,
    pub outcome: Result<Count, Missing>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Count {
    /// An estimate if `scaling` is present.
    pub value: u64,
    pub source: Source,
    pub scaling: Option<Scaling>,
}

/// The event had a slot of the PMU for only part of the time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scaling {
    pub raw: u64,
    pub enabled_ns: u64,
    pub running_ns: u64,
}

pub struct Metric {
    pub name: String,
    pub formula: String,
    /// `None` if something in the formula was not measured, or it divides by zero.
    pub value: Option<f64>,
    pub kind: MetricKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MetricKind {
    Builtin,
    Own,
    Rate,
}

/// One agent's counters by interval. Times are from the window's start.
pub struct Series {
    pub host: String,
    pub pid: Pid,
    pub start_ns: u64,
    pub end_ns: Vec<u64>,
    pub counters: Vec<(String, Vec<u64>)>,
}

pub struct Sampling {
    pub event: String,
    pub rate: Rate,
    pub source: Result<Source, Missing>,
}

/// A process has no counters of its own if it was born in the window: they are in its creator's.
pub struct Process {
    pub host: String,
    pub pid: Pid,
    pub rank: Option<u32>,
    pub command: String,
    pub counters: Vec<Counter>,
    pub threads: Vec<Thread>,
}

pub struct Thread {
    pub tid: Tid,
    pub name: String,
    pub samples: u64,
    pub counters: Vec<Counter>,
}

#[derive(Default)]
pub struct Profile {
    pub functions: Vec<Function>,
    pub stacks: Vec<Stack>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Function {
    pub name: String,
    pub module: String,
    /// Named by a perf map: a function of Python, JavaScript or the like.
    pub is_jit: bool,
}

pub struct Stack {
    /// The name that its thread had then.
    pub thread: String,
    /// Innermost first, and never empty.
    pub frames: Vec<Frame>,
    pub is_whole: bool,
    pub samples: u64,
    /// The events that its samples stand for, or their number where they all weigh the same.
    pub weight: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Frame {
    /// Its place in [`Profile::functions`].
    pub function: usize,
    pub is_inlined: bool,
}

pub fn value(counters: &[Counter], name: &str) -> Option<u64> {
    Some(counters.iter().find(|counter| counter.name == name)?.outcome.as_ref().ok()?.value)
}

/// By the finest clock that was measured.
pub fn cpu_ns(counters: &[Counter]) -> Option<u64> {
    let by_procfs = || value(counters, "user-time")?.checked_add(value(counters, "system-time")?);
    value(counters, "task-clock").or_else(|| value(counters, "cpu-clock")).or_else(by_procfs)
}

impl Window {
    pub fn metrics(&self) -> Vec<Metric> {
        super::metrics::derive(&self.counters, self.duration_ns, self.is_per_cpu, &self.own_metrics)
    }
}

impl Process {
    pub fn samples(&self) -> u64 {
        self.threads.iter().map(|thread| thread.samples).sum()
    }
}

impl Profile {
    pub fn samples(&self) -> u64 {
        self.stacks.iter().map(|stack| stack.samples).sum()
    }

    pub fn whole_samples(&self) -> u64 {
        self.stacks.iter().filter(|stack| stack.is_whole).map(|stack| stack.samples).sum()
    }

    pub fn weight(&self) -> u64 {
        self.stacks.iter().fold(0, |sum, stack| sum.saturating_add(stack.weight))
    }
}
