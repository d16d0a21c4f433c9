//! What windows and sessions consist of, as plain data.
//!
//! The fields are a subset of those in the command's JSON, and each type can be deserialised from that JSON.
//! `docs/reports.md` says more about what they mean.

// These types are public, so they are kept apart from the model in `output::json` and converted from it.
// A field can then be added to the JSON without becoming a part of the Rust API.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize};

pub use super::dump_records::{Awaited, Dump, DumpedThread, StackFrame};
use super::json::{
    CounterJson, CountersJson, FunctionJson, ProcessJson, RegionJson, ScriptFunctionJson, ScriptLineJson,
    ThreadJson, WindowJson,
};
use crate::analysis;

/// Counters by perf's names for their events.
pub type Counters = BTreeMap<String, Counter>;

/// One window, summed over its agents.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Window {
    /// The window's number in its recording, counted from 1.
    pub index: u32,
    /// The label that the window was given.
    pub label: Option<String>,
    /// When the first agent started, in nanoseconds since the Unix epoch. It is `None` if no file says.
    pub start_unix_ns: Option<u64>,
    /// The length of the window. It is `None` if no file says.
    pub duration_ns: Option<u64>,
    /// The time between the starts of the first agent and the last.
    pub start_skew_ns: Option<u64>,
    /// False if the window is still open, or if a part of it is missing or damaged.
    pub complete: bool,
    /// The totals of the window.
    pub counters: Counters,
    /// The derived metrics by name. A value is `None` if it could not be derived.
    pub metrics: BTreeMap<String, Option<f64>>,
    /// The approximate error of each metric that depends on the clock ticks of `/proc`.
    #[serde(default)]
    pub metric_margins: BTreeMap<String, f64>,
    /// The number of samples.
    pub samples: Samples,
    /// Every function that is on some stack, hottest first.
    pub functions: Vec<Function>,
    /// The script functions, hottest first. They count the same samples as `functions`, in another way.
    #[serde(default)]
    pub script_functions: Vec<ScriptFunction>,
    /// The lines of Python that have samples, hottest first.
    #[serde(default)]
    pub script_lines: Vec<ScriptLine>,
    /// The processes that existed when the window opened, or that were sampled in it.
    pub processes: Vec<Process>,
    /// The number of processes, including those that were created in the window and never sampled.
    #[serde(default)]
    pub process_count: u64,
    /// The number of threads, including those that were created in the window and never sampled.
    #[serde(default)]
    pub thread_count: u64,
    /// The CPUs of a per-CPU window. Any other window has none.
    pub cpus: Vec<Cpu>,
    /// The regions, each of which comes after its parent.
    pub regions: Vec<Region>,
    /// Where the threads were when the window's trigger fired, or its snapshot was taken.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dump: Option<Dump>,
    /// What the window could not see.
    pub warnings: Vec<String>,
}

impl Window {
    pub(crate) fn of(window: &analysis::Window) -> Self {
        let json = WindowJson::of(window);
        let summary = json.summary;
        // The JSON has null in place of a number that is not finite.
        let metrics = summary
            .metrics
            .0
            .into_iter()
            .map(|(name, value)| (name, value.filter(|value| value.is_finite())));
        let cpus = json.cpus.into_iter().map(|cpu| Cpu { cpu: cpu.cpu, counters: counters_of(cpu.counters) });
        Self {
            index: summary.index.0,
            dump: json.dump.as_ref().map(Dump::of),
            label: summary.label.map(String::from),
            start_unix_ns: summary.start_unix_ns,
            duration_ns: summary.duration_ns,
            start_skew_ns: summary.start_skew_ns,
            complete: summary.complete,
            counters: counters_of(summary.counters),
            metrics: metrics.collect(),
            metric_margins: summary.metric_margins.0.into_iter().collect(),
            samples: Samples {
                status: summary.samples.status.to_string(),
                count: summary.samples.count,
                whole: summary.samples.whole,
                lost: summary.samples.lost,
            },
            functions: json.functions.into_iter().map(Function::of).collect(),
            script_functions: json.script_functions.into_iter().map(ScriptFunction::of).collect(),
            script_lines: json.script_lines.into_iter().map(ScriptLine::of).collect(),
            processes: json.processes.into_iter().map(Process::of).collect(),
            process_count: summary.process_count,
            thread_count: summary.thread_count,
            cpus: cpus.collect(),
            regions: json.regions.into_iter().map(Region::of).collect(),
            warnings: summary.warnings.to_vec(),
        }
    }
}

/// A count, or the reason why there is none.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Counter {
    /// One of `ok`, `scaled`, `not-counted`, `unsupported` and `denied`.
    pub status: String,
    /// The count. It is an estimate if the event was multiplexed, which the status `scaled` shows.
    pub value: Option<u64>,
    /// `ns` or `bytes`, or `None` for a number of events.
    pub unit: Option<String>,
    /// The reason why there is no value.
    pub why: Option<String>,
    /// Whether the count leaves out what happened in the kernel.
    #[serde(default)]
    pub user_only: bool,
    /// The step in which the value moves, where that is more than 1.
    pub resolution: Option<u64>,
}

impl Counter {
    fn of(json: CounterJson<'_>) -> Self {
        Self {
            status: json.status.to_string(),
            value: json.value,
            unit: json.unit.map(String::from),
            why: json.why.map(String::from),
            user_only: json.user_only,
            resolution: json.resolution,
        }
    }
}

fn counters_of(json: CountersJson<'_>) -> Counters {
    json.0.into_iter().map(|(name, counter)| (name, Counter::of(counter))).collect()
}

/// How many samples a window has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Samples {
    /// `ok`, `off` if no samples were asked for, or else the status of an event that could not be sampled.
    pub status: String,
    /// The number of samples.
    pub count: u64,
    /// The number of samples whose stack is not truncated.
    pub whole: u64,
    /// The number of samples that were lost.
    pub lost: u64,
}

/// A function, and the samples in it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Function {
    /// The demangled name.
    pub name: String,
    /// The name of the executable or library that holds the function.
    pub module: String,
    /// The samples in which this is the innermost function, whether it was inlined or not.
    #[serde(rename = "self")]
    pub self_samples: u64,
    /// The samples in which the function is anywhere on the stack.
    #[serde(rename = "total")]
    pub total_samples: u64,
    /// The share of `self_samples` in the weight of all samples, from 0 to 1.
    pub self_share: f64,
    /// The share of `total_samples` in the weight of all samples, from 0 to 1.
    pub total_share: f64,
}

impl Function {
    fn of(json: FunctionJson<'_>) -> Self {
        Self {
            name: json.name.into(),
            module: json.module.into(),
            self_samples: json.self_samples,
            total_samples: json.total_samples,
            self_share: json.self_share,
            total_share: json.total_share,
        }
    }
}

/// A function of Python, JavaScript or a similar runtime.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ScriptFunction {
    /// The qualified name.
    pub name: String,
    /// The source file, if the runtime gives it.
    pub file: Option<String>,
    /// The line on which the function begins, if the runtime gives it.
    pub line: Option<u32>,
    /// The name that the function has in [`Window::functions`].
    pub symbol: String,
    /// The samples in which this is the innermost script function, including the native code that it calls.
    #[serde(rename = "self")]
    pub self_samples: u64,
    /// The samples in which the function is anywhere on the stack.
    #[serde(rename = "total")]
    pub total_samples: u64,
    /// The share of `self_samples` in the weight of all samples, from 0 to 1.
    pub self_share: f64,
    /// The share of `total_samples` in the weight of all samples, from 0 to 1.
    pub total_share: f64,
}

impl ScriptFunction {
    fn of(json: ScriptFunctionJson<'_>) -> Self {
        Self {
            name: json.name.into(),
            file: json.file.map(String::from),
            line: json.line,
            symbol: json.symbol.into(),
            self_samples: json.self_samples,
            total_samples: json.total_samples,
            self_share: json.self_share,
            total_share: json.total_share,
        }
    }
}

/// A line of Python.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ScriptLine {
    /// The source file.
    pub file: String,
    /// The number of the line.
    pub line: u32,
    /// The qualified name of its function.
    pub function: String,
    /// The samples in which this is the innermost line of Python, including the native code that it calls.
    #[serde(rename = "self")]
    pub self_samples: u64,
    /// The share of `self_samples` in the weight of all samples, from 0 to 1.
    pub self_share: f64,
}

impl ScriptLine {
    fn of(json: ScriptLineJson<'_>) -> Self {
        Self {
            file: json.file.into(),
            line: json.line,
            function: json.function.into(),
            self_samples: json.self_samples,
            self_share: json.self_share,
        }
    }
}

/// A process of the job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Process {
    /// The name of the host that the process ran on.
    pub host: String,
    /// The process id.
    pub pid: u32,
    /// The rank of the process in a parallel job.
    pub rank: Option<u32>,
    /// The name of the program.
    pub command: String,
    /// The number of samples. It says nothing about the job unless `samples_status` is `ok`.
    #[serde(deserialize_with = "zero_if_null")]
    pub samples: u64,
    /// `ok`, or the reason why there is no count of samples.
    #[serde(default)]
    pub samples_status: String,
    /// The counters. A process that was created in the window has none, and counts towards its creator.
    pub counters: Counters,
    /// The threads of the process.
    pub threads: Vec<Thread>,
}

impl Process {
    fn of(json: ProcessJson<'_>) -> Self {
        Self {
            host: json.host.into(),
            pid: json.pid.0,
            rank: json.rank,
            command: json.command.into(),
            samples: json.samples.unwrap_or(0),
            samples_status: json.samples_status.to_string(),
            counters: counters_of(json.counters),
            threads: json.threads.into_iter().map(Thread::of).collect(),
        }
    }
}

/// A thread of a process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Thread {
    /// The thread id.
    pub tid: u32,
    /// The last name that the thread had.
    pub name: String,
    /// The names under which the thread was sampled.
    #[serde(default)]
    pub names: Vec<ThreadName>,
    /// The number of samples. It says nothing about the job unless `samples_status` is `ok`.
    #[serde(deserialize_with = "zero_if_null")]
    pub samples: u64,
    /// `ok`, or the reason why there is no count of samples.
    #[serde(default)]
    pub samples_status: String,
    /// The counters, which include the threads and processes that this thread created in the window.
    pub counters: Counters,
}

impl Thread {
    fn of(json: ThreadJson<'_>) -> Self {
        let names =
            json.names.iter().map(|name| ThreadName { name: name.name.into(), samples: name.samples });
        Self {
            tid: json.tid.0,
            name: json.name.into(),
            names: names.collect(),
            samples: json.samples.unwrap_or(0),
            samples_status: json.samples_status.to_string(),
            counters: counters_of(json.counters),
        }
    }
}

/// The samples that a thread had under one of its names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ThreadName {
    /// The name.
    pub name: String,
    /// The number of samples, or `None` if a filter left all of them out.
    pub samples: Option<u64>,
}

/// One CPU of a per-CPU window.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cpu {
    /// The kernel's number for the CPU.
    pub cpu: u32,
    /// What was counted on the CPU.
    pub counters: Counters,
}

/// The totals of a region over all threads. The fields without `self_` include the region's children.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Region {
    /// The names of the enclosing regions, outermost first, and last the region's own.
    pub path: Vec<String>,
    /// The number of times that the region was entered.
    pub calls: u64,
    /// The wall time in the region.
    pub wall_ns: u64,
    /// The wall time outside the region's children.
    pub self_wall_ns: u64,
    /// The number of samples. It says nothing about the job unless `samples_status` is `ok`.
    #[serde(deserialize_with = "zero_if_null")]
    pub samples: u64,
    /// `ok`, or the reason why there is no count of samples.
    #[serde(default)]
    pub samples_status: String,
    /// The number of samples outside the region's children.
    #[serde(deserialize_with = "zero_if_null")]
    pub self_samples: u64,
    /// What was counted in the region.
    pub counters: Counters,
    /// What was counted outside the region's children.
    pub self_counters: Counters,
    /// False for a Python `with` block that awaits or yields, whose samples are only those of its children.
    #[serde(default = "default_true")]
    pub has_all_samples: bool,
}

impl Region {
    fn of(json: RegionJson<'_>) -> Self {
        Self {
            path: json.path.into_iter().map(String::from).collect(),
            calls: json.calls,
            wall_ns: json.wall_ns,
            self_wall_ns: json.self_wall_ns,
            samples: json.samples.unwrap_or(0),
            samples_status: json.samples_status.to_string(),
            self_samples: json.self_samples.unwrap_or(0),
            counters: counters_of(json.counters),
            self_counters: counters_of(json.self_counters),
            has_all_samples: json.has_all_samples,
        }
    }
}

/// What a session is doing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// The name of the session.
    pub session: String,
    /// The number of the last window that has begun.
    pub last_window: Option<u32>,
    /// The agents of the session.
    pub agents: Vec<Agent>,
    /// Problems that the user should know of, such as an agent that has failed.
    pub warnings: Vec<String>,
    /// The schedule that opens windows, or else the flight recorder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pending: Option<Pending>,
    /// The flight recorder, which can run beside a schedule.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flight_recorder: Option<Pending>,
}

/// A schedule, a trigger or a flight recorder that a session waits on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pending {
    /// What will happen and when, in words for people.
    pub description: String,
    /// The label that its windows will get.
    pub label: Option<String>,
    /// When it is next due, in nanoseconds since the Unix epoch, if it waits for a time.
    pub next_unix_ns: Option<u64>,
    /// The number of times that it has fired.
    pub fired: u32,
    /// The number of times that it will fire in all, if that is limited.
    pub count: Option<u32>,
    /// The length of time that a flight recorder keeps in memory.
    pub last_ns: Option<u64>,
}

/// One agent of a session.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Agent {
    /// The name of the host that the agent runs on.
    pub host: String,
    /// The id of the process that the agent measures.
    pub pid: u32,
    /// The rank of that process in a parallel job.
    pub rank: Option<u32>,
    /// One of `idle`, `waiting`, `armed` and `measuring`.
    pub state: String,
}

/// Reads a count of samples, which is null in the JSON where `samples_status` says why there is none.
fn zero_if_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or(0))
}

fn default_true() -> bool {
    true
}
