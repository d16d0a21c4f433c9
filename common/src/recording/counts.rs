//! Defines a recording's counters and their readings.
//!
//! As in `frame.rs`, a field or a variant that has been released is never reordered or removed.

use serde::{Deserialize, Serialize};

use super::gpu::PciAddress;
use crate::process::{Pid, Tid};

/// The description of a counter: its name, its unit, and how it is measured or why it is not.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Counter {
    pub name: String,
    pub unit: Unit,
    pub source: Result<Source, Missing>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unit {
    Events,
    Nanoseconds,
    Bytes,
    /// Bytes held at one instant. The other units are amounts that grow through a window.
    BytesHeld,
}

impl Unit {
    pub fn symbol(self) -> &'static str {
        match self {
            Self::Events => "",
            Self::Nanoseconds => "ns",
            Self::Bytes | Self::BytesHeld => "bytes",
        }
    }
}

/// The kernel interface that a counter or a sample comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    Perf,
    /// A perf counter that leaves out the kernel's share, because this user may not see it.
    PerfUserOnly,
    /// The agent derives the counter from `PERF_RECORD_SWITCH` records.
    SwitchRecords,
    Procfs,
    /// The figure is of a whole GPU, and comes from its vendor's library or from sysfs.
    Gpu,
}

/// The reason why something was not measured.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Missing {
    pub status: MissingStatus,
    pub why: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MissingStatus {
    NotCounted,
    Unsupported,
    Denied,
}

/// The counters' totals since the start. Only the rows that have changed are written again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    pub elapsed_ns: u64,
    /// The time from the first of these readings to the last, like `Begin::start_span_ns`.
    pub span_ns: u64,
    pub lost_samples: u64,
    pub agent_cpu_ns: u64,
    pub rows: Vec<Row>,
    /// Counters that have turned out to be unreliable, by their index in `Begin::counters`.
    pub withdrawn: Vec<(u32, Missing)>,
}

/// The reading of one counter in one scope.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Row {
    pub scope: Scope,
    /// An index in `Begin::counters`.
    pub counter: u32,
    pub reading: Reading,
}

/// What a row counts: a CPU, a GPU, or a task that existed at the start together with all that it has spawned
/// since. A process's total is its own row where it has one, and otherwise the sum of its threads' rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Scope {
    Process(Pid),
    Thread(Pid, Tid),
    /// All that ran on one CPU.
    Cpu(u32),
    /// All that ran on one GPU.
    Gpu(PciAddress),
}

/// A counter's raw value, with the times that are needed to scale it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reading {
    pub value: u64,
    /// The event's time enabled and time running, if it may be multiplexed. They are present even when
    /// equal, since sums over threads and differences over time need them.
    pub shared: Option<(u64, u64)>,
}

impl Reading {
    pub const NEVER_SCHEDULED: &str =
        "it never got a slot of the PMU; count fewer events at once, or stop other profilers";

    pub fn exact(value: u64) -> Self {
        Self { value, shared: None }
    }

    /// Returns the growth since the `earlier` reading of the same counter.
    pub fn since(self, earlier: Self) -> Self {
        let (enabled_then, running_then) = earlier.shared.unwrap_or_default();
        let shared = self.shared.map(|(enabled, running)| {
            (enabled.saturating_sub(enabled_then), running.saturating_sub(running_then))
        });
        Self { value: self.value.saturating_sub(earlier.value), shared }
    }

    /// Returns the value scaled to what the event would have counted without multiplexing.
    pub fn estimate(self) -> u64 {
        match self.shared {
            Some((enabled, running @ 1..)) if running < enabled => {
                (self.value as f64 * enabled as f64 / running as f64).round() as u64
            }
            _ => self.value,
        }
    }
}
