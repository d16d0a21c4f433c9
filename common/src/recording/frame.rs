//! Defines the kinds of recording frame, and their payloads.
//!
//! Payloads are encoded with postcard, which identifies fields and variants by position. Released
//! recordings must keep opening, so never reorder or remove a field or a variant here. A new fact gets
//! a new kind of frame, which the compiler then asks for in `window_file.rs` and `replay.rs`.

use serde::{Deserialize, Serialize};

use super::WindowNumber;
use super::codec::{self, Flaw, RawFrame};
pub use super::counts::*;
use super::dump::Dump;
use super::gpu::{GpuActivity, GpuDefinitions, MonitoredGpu};
pub use super::jit_names::*;
pub use super::location::*;
use super::packed_counts::PackedCounts;
use super::packed_profile::PackedProfile;
pub use super::profile::*;
use crate::event::Scale;
use crate::metric::Metric;
use crate::process::{Pid, ProcessId, Tid};
use crate::rank::Rank;
use crate::spec::Rate;

/// Profiles and counts have two kinds of frame each. The plain ones are no longer written.
const PLAIN_PROFILE: u8 = 2;
const PLAIN_COUNTS: u8 = 3;
const PACKED_PROFILE: u8 = 23;
const PACKED_COUNTS: u8 = 24;

macro_rules! frames {
    ($($kind:literal => $name:ident($payload:ty),)*) => {
        /// One recording frame of a window file.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Frame {
            Profile(Profile),
            Counts(Counts),
            $($name($payload),)*
        }

        impl Frame {
            /// Encodes the frame at the end of `file`.
            pub fn append_to(&self, file: &mut Vec<u8>) {
                match self {
                    Self::Profile(profile) => codec::append(file, PACKED_PROFILE, &PackedProfile::of(profile)),
                    Self::Counts(counts) => codec::append(file, PACKED_COUNTS, &PackedCounts::of(counts)),
                    $(Self::$name(payload) => codec::append(file, $kind, payload),)*
                }
            }

            /// Returns `None` for a kind that a later version of perftap added.
            pub fn decode(raw: &RawFrame<'_>) -> Result<Option<Self>, Flaw> {
                let damaged = Flaw::Damaged { offset: raw.offset };
                match raw.kind {
                    PLAIN_PROFILE => raw.decode().map(Self::Profile).map(Some),
                    PACKED_PROFILE => {
                        let profile = raw.decode::<PackedProfile<'_>>()?.unpack();
                        profile.map(Self::Profile).map(Some).ok_or(damaged)
                    }
                    PLAIN_COUNTS => raw.decode().map(Self::Counts).map(Some),
                    PACKED_COUNTS => raw.decode::<PackedCounts>()?.unpack().map(Self::Counts).map(Some).ok_or(damaged),
                    $($kind => raw.decode().map(Self::$name).map(Some),)*
                    _ => Ok(None),
                }
            }
        }
    };
}

frames! {
    1 => Begin(Box<Begin>),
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
    15 => Unsampled(Unsampled),
    16 => Cgroup(CgroupActivity),
    17 => Scales(Vec<(String, Scale)>),
    18 => JitNames(JitNames),
    19 => Dump(Box<Dump>),
    20 => GpuDefinitions(Vec<GpuDefinitions>),
    21 => GpuActivity(Box<GpuActivity>),
    22 => MonitoredGpus(Vec<MonitoredGpu>),
}

/// The first frame of a window file, which says who measured what, and from when.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Begin {
    pub session: String,
    pub window: WindowNumber,
    pub label: Option<String>,
    pub host: String,
    /// The root of the measured tree.
    pub process: ProcessId,
    /// The process that writes this file. It is `process`, unless the agent runs outside the job.
    pub writer: ProcessId,
    pub rank: Option<u32>,
    pub start_unix_ns: u64,
    /// Whether the window was already open when this agent joined the session.
    pub joined_late: bool,
    pub counters: Vec<Counter>,
    pub sampling: Option<Sampling>,
    pub metrics: Vec<Metric>,
    /// Whether whole CPUs were measured, and not the process.
    pub is_per_cpu: bool,
    /// The time from reading the first counter's baseline to reading the last, which bounds their skew.
    pub start_span_ns: u64,
}

/// The event and the rate at which stacks are sampled.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    pub event: String,
    pub rate: Rate,
    pub source: Result<Source, Missing>,
}

/// How many threads and processes the job has started since the window began. A process's first
/// thread counts as both. A file has no such frame if its agent could not track every fork.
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

/// What has happened in a measured cgroup since the previous such frame. Each checkpoint of a cgroup has one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CgroupActivity {
    /// The CPU time that the kernel has charged to the cgroup, as far as that could be read.
    pub cpu_ns: u64,
    pub changes: Vec<CgroupChange>,
}

/// A process that has come into a cgroup or has gone from it, other than as the child of a measured one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CgroupChange {
    pub pid: Pid,
    pub name: String,
    pub kind: CgroupChangeKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CgroupChangeKind {
    /// The process is measured from this file's start, which is at most `delay_ns` after it appeared. It had
    /// used this much CPU time and had this many page faults by then.
    Entered { delay_ns: u64, cpu_ns: u64, faults: u64 },
    /// The process was measured until this file's start, which is at most `delay_ns` after it left.
    Left { delay_ns: u64 },
    /// The process came and went before it could be measured.
    Missed,
    /// The process has ended, so its totals in `/proc` may have been read last at the previous checkpoint.
    Ended,
}

/// How far this host's clock was ahead of the controller's, which is the same for all hosts of a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClockOffset {
    pub ahead_ns: i64,
    /// The largest possible error of `ahead_ns`.
    pub doubt_ns: u64,
}

/// Time that a thread has spent blocked in one stack, since the last such frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wait {
    pub thread: u32,
    pub node: u32,
    pub whole: bool,
    /// The number of waits that began in this stack.
    pub times: u64,
    pub blocked_ns: u64,
}

/// Single calls of regions, for a time line.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Spans {
    pub ended: Vec<Span>,
    /// The calls that are still open, with their lengths so far. They replace the previous frame's.
    pub open: Vec<Span>,
    /// The number of calls that were too short to be kept.
    pub left_out: u64,
}

/// One call of a region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub pid: Pid,
    pub tid: Tid,
    /// The number of the region stack that the call was on. Spans with the same number nest.
    pub stack_id: u32,
    pub region: u32,
    pub start_ns: u64,
    pub length_ns: u64,
}

/// Additions to the file's tree of regions, whose entries are numbered from 0, and what has changed in it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Regions {
    pub names: Vec<RegionName>,
    /// The counters of [`RegionTotal::readings`]. They are given once, and again whenever one is withdrawn.
    pub counters: Option<Vec<Counter>>,
    pub totals: Vec<RegionTotal>,
    /// Samples, each with a region that it is in. A sample's number is given as the difference from the
    /// previous one in this list.
    pub sample_steps: Vec<(u64, u32)>,
}

impl Regions {
    /// Stores samples, each given as its number in the file and its region. They must be in order.
    pub fn set_samples(&mut self, samples: impl Iterator<Item = (u64, u32)>) {
        let mut last = 0;
        self.sample_steps =
            samples.map(|(number, region)| (number - std::mem::replace(&mut last, number), region)).collect();
    }

    /// Returns each sample's number in the file, with its region.
    pub fn samples(&self) -> impl Iterator<Item = (u64, u32)> {
        self.sample_steps.iter().scan(0_u64, |number, (step, region)| {
            *number = number.saturating_add(*step);
            Some((*number, *region))
        })
    }
}

/// An entry of the tree of regions.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RegionName {
    pub parent: Option<u32>,
    pub name: String,
}

/// What a region has used since the start, in all threads, not counting its children.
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

/// The threads that go without samples although the window samples. The latest such frame counts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unsampled {
    pub threads: u32,
    /// The number of all threads that the agent measures.
    pub of: u32,
    /// The cause and the remedy.
    pub why: String,
    /// The processes that have such threads.
    pub processes: Vec<Pid>,
}

/// The reason why a window file ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    Stopped,
    JobEnded,
    /// The agent expects to continue in another file, as after an `exec`. If the `exec` fails it
    /// continues in this one, so more frames can follow.
    Suspended,
    /// The agent could not continue. The preceding caveat gives the reason.
    Aborted,
}
