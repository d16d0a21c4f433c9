//! What a window knows of GPUs: the work that its job has run on them, and the figures of the whole devices.

use perftap_common::metric::GPU_COUNTERS;
use perftap_common::recording::gpu::MonitoredGpu;

use super::counter::{self, CounterTotal};
use super::profile::Profile;
pub use crate::recording::gpu::{
    DeviceTime, GpuSums, IdleGap, KernelTotal, QueueTimeline, RegionPath, TimedWork, TracedDevice,
};

/// The traces of a window whose session has `--gpu`.
pub struct Gpu {
    /// Its stacks refer to the tables of `launches`.
    pub sums: GpuSums,
    /// The nanoseconds and the calls of each kernel or copy, on top of each stack that has launched it.
    pub launches: Profile,
    /// For each device, its number on its host. Devices are numbered by their PCI addresses, as `nvidia-smi` does.
    pub numbers: Vec<usize>,
}

impl Gpu {
    /// Returns a name such as `GPU 0`, with the host if the devices have several.
    pub fn title(&self, device: usize) -> String {
        let (devices, number) = (&self.sums.devices, self.numbers[device]);
        if devices[0].host == devices[devices.len() - 1].host {
            format!("GPU {number}")
        } else {
            format!("GPU {number} of {}", devices[device].host)
        }
    }
}

/// The figures of one whole GPU, whichever jobs have used it.
pub struct GpuFigures {
    pub host: String,
    pub number: usize,
    pub gpu: MonitoredGpu,
    pub counters: Vec<CounterTotal>,
}

impl GpuFigures {
    /// Returns the busy nanoseconds, the peak of memory in bytes, the millijoules and the throttled nanoseconds.
    pub fn values(&self) -> [Option<u64>; 4] {
        GPU_COUNTERS.map(|name| counter::counter_value(&self.counters, name))
    }
}
