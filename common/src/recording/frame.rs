//! What the frames of an agent's file hold.
//!
//! Payloads are postcard, which goes by position. Released recordings must keep opening, so never
//! reorder or remove a field or a variant here: new facts get a new kind of frame.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};

use super::WindowNumber;
use super::codec::{self, Flaw, RawFrame};
use crate::metric::Metric;
use crate::process::{Pid, ProcessId, Tid};
use crate::rank::Rank;
use crate::spec::Rate;

macro_rules! frames {
    ($($kind:literal => $name:ident($payload:ty),)*) => {
        #[derive(Clone, Debug, PartialEq)]
        pub enum Frame {
            $($name($payload),)*
        }

        impl Frame {
            pub fn append_to(&self, file: &mut Vec<u8>) {
                match self {
                    $(Self::$name(payload) => codec::append(file, $kind, payload),)*
                }
            }

            /// `None` for a kind that a later version added.
            pub fn decode(raw: &RawFrame<'_>) -> Result<Option<Self>, Flaw> {
                match raw.kind {
                    $($kind => raw.decode().map(Self::$name).map(Some),)*
                    _ => Ok(None),
                }
            }
        }
    };
}

frames! {
    1 => Begin(Box<Begin>),
    2 => Profile(Profile),
    3 => Counts(Counts),
    4 => Caveat(String),
    5 => End(Ending),
    6 => Regions(Regions),
    7 => Ranks(Vec<(Pid, Rank)>),
    8 => Clock(ClockOffset),
    9 => Waits(Vec<Wait>),
    10 => Cause(String),
    11 => Spans(Spans),
    12 => Births(Births),
    13 => MachineTime(MachineTime),
    14 => Suspensions(Vec<Suspension>),
}

/// The first frame: who measured what, from when.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Begin {
    pub session: String,
    pub window: WindowNumber,
    pub label: Option<String>,
    pub host: String,
    /// The root of the measured tree.
    pub process: ProcessId,
    /// The process that writes this file: the same one, unless the agent is outside.
    pub writer: ProcessId,
    pub rank: Option<u32>,
    pub start_unix_ns: u64,
    /// Whether the window was already open when this agent came.
    pub joined_late: bool,
    pub counters: Vec<Counter>,
    pub sampling: Option<Sampling>,
    pub metrics: Vec<Metric>,
    /// Whether whole CPUs were measured, and not the process.
    pub is_per_cpu: bool,
    /// How long it took to read the first counter and the last, which is how far apart they began.
    pub start_span_ns: u64,
}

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
    /// Bytes held at one time, where the others are amounts that grow through a window.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    Perf,
    /// A perf counter that leaves out the kernel's share, because this user may not see it.
    PerfUserOnly,
    SwitchRecords,
    Procfs,
}

/// Why something was not measured.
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    pub event: String,
    pub rate: Rate,
    pub source: Result<Source, Missing>,
}

/// Additions to the file's tables, and samples that refer to them. A table's entries are numbered
/// from 0 in the order in which the file brings them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub threads: Vec<Thread>,
    pub modules: Vec<Module>,
    pub locations: Vec<Location>,
    pub nodes: Vec<Node>,
    pub samples: Vec<Sample>,
}

impl Profile {
    /// The locations of the stack that `node` stands for, innermost first. The tables must be whole.
    pub fn stack(&self, node: u32) -> impl Iterator<Item = u32> {
        let caller = |&index: &u32| {
            Some(self.nodes[index as usize].caller_distance).filter(|d| *d > 0).map(|d| index - d)
        };
        std::iter::successors(Some(node), caller).map(|index| self.nodes[index as usize].location)
    }
}

/// A thread under one name. A thread that is renamed gets another entry.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Thread {
    pub pid: Pid,
    pub tid: Tid,
    pub name: String,
}

impl Thread {
    /// An agent's thread has an entry only if it was taken for the job's before it had this name.
    pub const AGENT: &str = "perftap-agent";
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Module {
    /// As the kernel showed it; `[vdso]` and `[kernel]` have no file.
    pub path: Vec<u8>,
    pub identity: Identity,
    /// A process that had it mapped, through which a deleted file may still be reached.
    pub seen_in: Pid,
}

impl Module {
    pub const KERNEL: &str = "[kernel]";
    pub const VDSO: &str = "[vdso]";
}

/// How to tell that a file is the one that the job ran.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Identity {
    BuildId(Vec<u8>),
    File {
        inode: u64,
        size: u64,
        changed_unix_ns: u64,
    },
    /// The running kernel, by its boot id.
    Boot(String),
    /// The file was gone or had changed before it could be identified.
    Unknown,
}

impl Identity {
    /// For a file that has no build id.
    pub fn of_file(metadata: &Metadata) -> Self {
        Self::File { inode: metadata.ino(), size: metadata.len(), changed_unix_ns: changed_unix_ns(metadata) }
    }
}

/// When a file last changed in any way. Unlike the time of modification, nobody can set it back.
pub fn changed_unix_ns(metadata: &Metadata) -> u64 {
    (metadata.ctime().max(0) as u64)
        .saturating_mul(1_000_000_000)
        .saturating_add(metadata.ctime_nsec() as u64)
}

/// Where in a module's file an instruction is; for the kernel, its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FileOffset(pub u64);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Location {
    /// For a caller, the offset is that of the call, one byte before the return address.
    Native {
        module: u32,
        offset: FileOffset,
    },
    Jit(String),
    Unknown,
}

/// A stack: a location on top of its caller's stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    /// How many nodes back the caller's is, or 0 for the outermost frame that was found.
    pub caller_distance: u32,
    pub location: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sample {
    /// Microseconds after the file's previous sample, or after its start.
    pub after_us: u64,
    pub thread: u32,
    pub cpu: u32,
    pub node: u32,
    /// Whether the stack reaches the thread's root.
    pub whole: bool,
    /// How many events the sample stands for, or 0 where all samples weigh the same.
    pub weight: u64,
}

/// Totals since the start. Only the rows that have changed are written again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    pub elapsed_ns: u64,
    /// As [`Begin::start_span_ns`], for these readings.
    pub span_ns: u64,
    pub lost_samples: u64,
    pub agent_cpu_ns: u64,
    pub rows: Vec<Row>,
    /// Counters that have turned out to be unreliable, by their place in [`Begin::counters`].
    pub withdrawn: Vec<(u32, Missing)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Row {
    pub scope: Scope,
    pub counter: u32,
    pub reading: Reading,
}

/// A task that was there at the start, with all that it spawned since. A process's total is its
/// own row where it has one, and otherwise the sum of its threads' rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Scope {
    Process(Pid),
    Thread(Pid, Tid),
    /// All that ran on one CPU.
    Cpu(u32),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reading {
    pub value: u64,
    /// For how long the event was wanted and for how long it ran, if it is one that may take turns.
    /// They are there even if equal, since sums over threads and differences over time need them.
    pub shared: Option<(u64, u64)>,
}

impl Reading {
    pub const NEVER_SCHEDULED: &str =
        "it never got a slot of the PMU; count fewer events at once, or stop other profilers";

    pub fn exact(value: u64) -> Self {
        Self { value, shared: None }
    }

    /// What it would have counted with a slot of its own.
    pub fn estimate(self) -> u64 {
        match self.shared {
            Some((enabled, running @ 1..)) if running < enabled => {
                (self.value as f64 * enabled as f64 / running as f64).round() as u64
            }
            _ => self.value,
        }
    }
}

/// How many threads and processes the job has started since the window began. A process's first
/// thread counts as both. A file has no such frame if its agent could not follow births.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Births {
    pub threads: u64,
    pub processes: u64,
    /// Those of them that are not in [`Profile::threads`], because they were never sampled.
    pub unlisted_threads: u64,
    pub unlisted_processes: u64,
}

/// Time during the window, on all of the machine's CPUs, that perf's clocks can count for a thread
/// although the scheduler does not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MachineTime {
    /// The time that a virtual machine's host took for itself.
    pub steal_ns: u64,
    /// The time in hard and soft interrupts.
    pub irq_ns: u64,
}

/// How far this host's clock was ahead of the controller's, which is the same for all hosts of a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClockOffset {
    pub ahead_ns: i64,
    /// The most that that can be wrong by.
    pub doubt_ns: u64,
}

/// Time that a thread has spent blocked in one stack, since the last such frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wait {
    pub thread: u32,
    pub node: u32,
    pub whole: bool,
    /// How many waits began there.
    pub times: u64,
    pub blocked_ns: u64,
}

/// Single calls of regions, for a time line.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Spans {
    pub ended: Vec<Span>,
    /// As far as they have got. These take the place of the last such frame's.
    pub open: Vec<Span>,
    /// How many were too short to be kept.
    pub left_out: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub pid: Pid,
    pub tid: Tid,
    /// The spans of one lane nest.
    pub lane: u32,
    pub region: u32,
    pub start_ns: u64,
    pub length_ns: u64,
}

/// Additions to the file's tree of regions, whose entries are numbered from 0, and what has changed in it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Regions {
    pub names: Vec<RegionName>,
    /// What [`RegionTotal::readings`] are of, at first and whenever one is withdrawn.
    pub counters: Option<Vec<Counter>>,
    pub totals: Vec<RegionTotal>,
    /// Samples and a region that each is in. A sample is given by how far it is in the file after
    /// the one before it in this list.
    pub sample_steps: Vec<(u64, u32)>,
}

impl Regions {
    /// Each sample's number in the file, in order, with its region.
    pub fn set_samples(&mut self, samples: impl Iterator<Item = (u64, u32)>) {
        let mut last = 0;
        self.sample_steps =
            samples.map(|(number, region)| (number - std::mem::replace(&mut last, number), region)).collect();
    }

    pub fn samples(&self) -> impl Iterator<Item = (u64, u32)> {
        self.sample_steps.iter().scan(0_u64, |number, (step, region)| {
            *number = number.saturating_add(*step);
            Some((*number, *region))
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RegionName {
    pub parent: Option<u32>,
    pub name: String,
}

/// Since the start, in all threads, and without the region's children.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RegionTotal {
    pub region: u32,
    pub calls: u64,
    pub wall_ns: u64,
    pub readings: Vec<Reading>,
}

/// The wall time that a region's calls have spent on no thread's stack, as in a coroutine that
/// awaits, since the start. It is not part of [`RegionTotal::wall_ns`], nor of the parent's time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Suspension {
    pub region: u32,
    pub wall_ns: u64,
    /// The part of that time in which the region may have run without being counted or sampled.
    pub unobserved_ns: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    Stopped,
    JobEnded,
    /// The agent expects to go on in another file, as after an `exec`. If that does not come to
    /// pass it may go on in this one, so more frames can follow.
    Suspended,
    /// The agent could not go on, for the reason in the caveat before this.
    Aborted,
}
