//! Defines the recording frames about GPUs.
//!
//! An agent copies what its tracers have encoded without decoding it, and `gpu_trace.rs` defines that. All times are
//! on the monotonic clock. As in `frame.rs`, a field that has been released is never reordered or removed.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::process::Pid;

/// Additions to the tables of one trace. A file that traces GPUs has a frame of these even if it has no trace.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuDefinitions {
    pub trace: u32,
    pub pid: Pid,
    /// An encoded [`Definitions`](super::gpu_trace::Definitions).
    pub encoded: Vec<u8>,
}

/// What the tracers and the agent have seen since the previous such frame.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuActivity {
    /// The time at which the file starts.
    pub origin_ns: u64,
    /// Each is a trace, and an encoded [`Batch`](super::gpu_trace::Batch).
    pub batches: Vec<(u32, Vec<u8>)>,
    pub stacks: Vec<CallStack>,
    pub probes: Vec<Probe>,
    /// The traces whose processes have gone, each with the time by which they had.
    pub ended: Vec<(u32, u64)>,
}

/// The stack of a sampled call of a GPU runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallStack {
    pub trace: u32,
    /// The number by which the trace's batches refer to the stack.
    pub serial: u32,
    pub thread: u32,
    pub node: u32,
    pub whole: bool,
}

/// The state, at a random moment, of a thread that calls a GPU runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Probe {
    pub time_ns: u64,
    pub thread: u32,
    pub state: ProbedState,
}

impl Probe {
    /// The mean time between two probes of a thread. No two are more than half as far again apart.
    pub const INTERVAL_NS: u64 = 10_000_000;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProbedState {
    /// The thread had a CPU, or was waiting for one.
    Runnable,
    Blocked {
        node: u32,
        whole: bool,
    },
    /// The thread was blocked, but its stack could not be read.
    Unread,
}

/// A device whose figures are the rows of [`Scope::Gpu`](super::frame::Scope::Gpu).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MonitoredGpu {
    pub address: PciAddress,
    pub name: String,
}

/// A device's domain, bus, slot and function, in 16, 8, 5 and 3 bits. Unlike its index, it is the same to every process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PciAddress(pub u32);

impl PciAddress {
    pub fn new(domain: u32, bus: u32, slot: u32, function: u32) -> Self {
        Self(domain << 16 | (bus & 0xff) << 8 | (slot & 0x1f) << 3 | function & 7)
    }

    /// Parses an address such as `0000:3b:00.0`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut fields = text.split([':', '.']).map(|field| u32::from_str_radix(field, 16).ok());
        Some(Self::new(fields.next()??, fields.next()??, fields.next()??, fields.next()??))
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(bits) = self;
        write!(out, "{:04x}:{:02x}:{:02x}.{}", bits >> 16, bits >> 8 & 0xff, bits >> 3 & 0x1f, bits & 7)
    }
}
