//! The reports that a monitor sends to each agent that is connected to its socket, about ten times a second.

use serde::{Deserialize, Serialize};

use crate::recording::frame::Unit;
use crate::recording::gpu::MonitoredGpu;

/// No report is longer than this.
pub const MAX_REPORT_BYTES: usize = 16 << 10;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// The interval that the figures describe, on the monotonic clock.
    pub from_ns: u64,
    pub until_ns: u64,
    pub gpus: Vec<(MonitoredGpu, Figures)>,
    /// Why there are no GPUs, if there are none.
    pub why_none: String,
}

/// For each of [`GPU_COUNTERS`](crate::metric::GPU_COUNTERS), its growth per second, or for memory what is held.
/// A figure that the device does not have is `None`.
pub type Figures = [Option<u64>; 4];

/// The units of those counters.
pub const UNITS: [Unit; 4] = [Unit::Nanoseconds, Unit::BytesHeld, Unit::Events, Unit::Nanoseconds];

impl Report {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a vector takes any report")
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}
