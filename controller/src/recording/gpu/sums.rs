//! The sums into which a window's GPU traces are merged. Every time is clipped to the window.

use std::collections::BTreeMap;
use std::sync::Arc;

use perftap_common::process::Pid;
use perftap_common::recording::gpu_trace::{CopyKind, Device};

use crate::recording::sums::{Amount, StackInSlice, ThreadStack};

/// The names of a thread's open regions, with slashes between them.
pub type RegionPath = Option<Arc<str>>;

#[derive(Default)]
pub struct GpuSums {
    pub devices: Vec<TracedDevice>,
    /// These four have only what the filter selects. The longest of each comes first.
    pub kernels: Vec<KernelTotal>,
    pub copies: Vec<CopyTotal>,
    pub calls: Vec<CallTotal>,
    pub waits: Vec<WaitTotal>,
    /// The nanoseconds and the calls of each kernel or copy, on top of each stack that has launched it.
    pub launches: Vec<(ThreadStack, Amount)>,
    /// The same nanoseconds by time slice, if the window is read with those.
    pub launches_by_slice: Vec<(StackInSlice, u64)>,
    /// The number of calls whose stacks were sampled.
    pub sampled_calls: u64,
    /// This is empty unless the window is read with its timeline.
    pub queues: Vec<QueueTimeline>,
    pub warnings: Vec<String>,
}

pub struct TracedDevice {
    pub host: String,
    pub device: Device,
    /// The processes that use it, and those of them that are ranks.
    pub pids: Vec<Pid>,
    pub ranks: Vec<u32>,
    pub time: DeviceTime,
    /// The part of its idle time in which the next work had been launched already.
    pub queued_ns: u64,
    /// The rest of its idle time, by what the thread that launched the next work was doing.
    pub idle_in: Vec<(ThreadStack, RegionPath, u64)>,
    /// The single stretches of that time in which the thread was sampled or probed, in the order of time. This is
    /// empty unless the window is read with its timeline.
    pub gaps: Vec<IdleGap>,
}

/// A stretch in which a device waited for a thread to launch its next work.
pub struct IdleGap {
    pub pid: Pid,
    pub start_unix_ns: u64,
    pub length_ns: u64,
    pub idle_in: Vec<(ThreadStack, RegionPath, u64)>,
}

/// The first five add up to the time for which a device was traced. Where work overlaps, the earlier field gets it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeviceTime {
    pub compute_ns: u64,
    pub communication_ns: u64,
    pub copy_ns: u64,
    /// The time in which work may have run that has no record.
    pub unseen_ns: u64,
    pub idle_ns: u64,
    /// The part of `compute_ns` in which the device also communicated.
    pub overlapped_communication_ns: u64,
}

impl DeviceTime {
    /// Returns the five parts in the order in which they are shown.
    pub fn parts_ns(&self) -> [u64; 5] {
        [self.compute_ns, self.communication_ns, self.copy_ns, self.idle_ns, self.unseen_ns]
    }

    pub fn total_ns(&self) -> u64 {
        self.parts_ns().iter().sum()
    }
}

#[derive(Default)]
pub struct KernelTotal {
    pub name: Arc<str>,
    pub is_communication: bool,
    pub calls: u64,
    pub time_ns: u64,
    pub time_by_region: BTreeMap<RegionPath, u64>,
    /// This is an estimate from the sampled launches. The stacks do not have the kernel on top.
    pub time_by_stack: BTreeMap<ThreadStack, u64>,
    /// The calls in which each of the GPU's counters was collected, and its sum over those.
    pub counters: BTreeMap<String, (u64, f64)>,
}

pub struct CopyTotal {
    pub kind: CopyKind,
    pub calls: u64,
    pub bytes: u64,
    /// The part of the bytes that is to or from host memory that is not pinned.
    pub pageable_bytes: u64,
    pub time_ns: u64,
}

#[derive(Default)]
pub struct CallTotal {
    pub name: String,
    pub calls: u64,
    pub time_ns: u64,
}

/// The waits in one of the runtime's functions, for the device or for a copy. A function's totals in a region are
/// exact, and are shared out between its sampled stacks there.
pub struct WaitTotal {
    pub function: String,
    pub region: RegionPath,
    pub stack: ThreadStack,
    pub calls: u64,
    pub time_ns: u64,
    pub bytes: u64,
}

/// The work on one stream or command queue of one process.
pub struct QueueTimeline {
    /// An index into the window's devices.
    pub device: usize,
    pub pid: Pid,
    pub queue: u32,
    pub work: Vec<TimedWork>,
}

pub struct TimedWork {
    pub start_unix_ns: u64,
    pub length_ns: u64,
    pub name: Arc<str>,
    pub region: RegionPath,
    pub bytes: u64,
}
