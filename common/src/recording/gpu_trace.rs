//! Defines what a tracer records, in the same terms for every vendor.
//!
//! *Work* is a kernel or a copy on a device. A *call* is a call of the runtime on one of the job's threads, which may
//! launch work or wait for it. A *site* is what many calls or many pieces of work have in common, so that each piece
//! takes about ten bytes. Times are on the monotonic clock.
//!
//! As in `frame.rs`, a field or a variant that has been released is never reordered or removed.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::gpu::PciAddress;
use crate::process::Tid;

pub fn encode(payload: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(payload).expect("a vector takes any payload")
}

/// Trailing bytes are ignored, because a later version may have added fields.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::from_bytes(bytes).ok()
}

/// Additions to a trace's four tables, whose entries are numbered from 0.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Definitions {
    pub names: Vec<String>,
    pub devices: Vec<Device>,
    pub call_sites: Vec<CallSite>,
    pub work_sites: Vec<WorkSite>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Device {
    /// The interface through which the process uses the device: `CUDA`, `ROCm` or `OpenCL`.
    pub api: String,
    pub name: String,
    /// A text that is the same in all processes of a host that use this device, and for no other device.
    pub identity: String,
    pub address: Option<PciAddress>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CallSite {
    /// The name of the runtime's function.
    pub name: u32,
    pub tid: Tid,
    /// The names of the thread's open regions, with slashes between them.
    pub region: Option<u32>,
    /// Whether the thread waited for the device or for a copy.
    pub is_wait: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct WorkSite {
    pub kind: WorkKind,
    pub device: u32,
    /// The number of the stream or the command queue, which counts from 0 in each trace.
    pub queue: u32,
    /// The site of the launch, unless that came before the trace began.
    pub call: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum WorkKind {
    /// The name may be mangled.
    Kernel { name: u32 },
    /// A pageable copy is to or from host memory that is not pinned.
    Copy { kind: CopyKind, is_pageable: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum CopyKind {
    HostToDevice,
    DeviceToHost,
    DeviceToDevice,
    HostToHost,
    PeerToPeer,
    Fill,
    /// OpenCL maps or unmaps a buffer, for which it may or may not copy.
    Map,
    Other,
}

impl CopyKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::HostToDevice => "host-to-device",
            Self::DeviceToHost => "device-to-host",
            Self::DeviceToDevice => "device-to-device",
            Self::HostToHost => "host-to-host",
            Self::PeerToPeer => "peer-to-peer",
            Self::Fill => "fill",
            Self::Map => "map",
            Self::Other => "other",
        }
    }
}

/// What a tracer has learned since its previous batch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    /// This may lie partly or wholly outside the window.
    pub work: Vec<Work>,
    /// Indexes in `work`, each with the serial of the stack that launched it.
    pub work_stacks: Vec<(u32, u32)>,
    /// The parts of calls that lie in the window.
    pub calls: Vec<CallTotal>,
    pub samples: Vec<CallSample>,
    pub unseen: Vec<Unseen>,
    pub counters: Vec<KernelCounter>,
    /// For each device, the time until which work from before the trace may have run, or `None` if it still may.
    /// This and the next replace those of the previous batch.
    pub known_from_ns: Vec<Option<u64>>,
    /// All work that began before this time has been reported, or lies in `unseen`.
    pub known_until_ns: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Work {
    pub site: u32,
    /// The time from the start of the batch's previous work, or from 0, to this one's start.
    pub after_ns: i64,
    pub length_ns: u64,
    /// The time from the end of its launch to its start. It is 0 if the launch is not known, or returned later.
    pub delay_ns: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallTotal {
    pub site: u32,
    pub calls: u64,
    pub time_ns: u64,
    /// The bytes of the copies that the calls have waited for.
    pub bytes: u64,
}

/// A call whose stack has been sent.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CallSample {
    pub serial: u32,
    pub site: u32,
    pub length_ns: u64,
    /// The number of calls that it stands for, which is the inverse of the chance that it had.
    pub scale: f32,
}

/// A stretch in which work may have run that has no record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unseen {
    /// This is `None` if it may have run on any of the trace's devices.
    pub device: Option<u32>,
    pub start_ns: u64,
    pub end_ns: u64,
}

/// The sum of one of the GPU's counters over some calls of a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct KernelCounter {
    pub kernel: u32,
    pub counter: u32,
    pub calls: u64,
    pub sum: f64,
}
