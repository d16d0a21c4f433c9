//! One reading of a GPU, and the figures that two readings give.

use perftap_common::gpu::monitor::Figures;
use perftap_common::recording::gpu::MonitoredGpu;

const NS_PER_SECOND: u64 = 1_000_000_000;

/// A figure that the device does not give is `None`.
pub struct GpuReading {
    pub gpu: MonitoredGpu,
    /// The share of the latest moments in which any kernel ran.
    pub busy_percent: Option<u64>,
    pub memory_bytes: Option<u64>,
    /// The energy since the driver was loaded. It is more exact than the power, which is a recent mean.
    pub millijoules: Option<u64>,
    pub milliwatts: Option<u64>,
    /// The time for which the clocks have been lowered, for the limit on power and for that on heat.
    pub throttled_ns: Option<[u64; 2]>,
}

impl GpuReading {
    pub fn figures_since(&self, earlier: &Self, interval_ns: u64) -> Figures {
        let rate =
            |now: u64, then: u64| (now.saturating_sub(then) as f64 * 1e9 / interval_ns.max(1) as f64) as u64;
        let throttled = self.throttled_ns.zip(earlier.throttled_ns);
        [
            self.busy_percent.map(|percent| percent.min(100) * (NS_PER_SECOND / 100)),
            self.memory_bytes,
            self.millijoules.zip(earlier.millijoules).map(|(now, then)| rate(now, then)).or(self.milliwatts),
            // Both limits can hold at once.
            throttled.map(|(now, then)| rate(now[0], then[0]).max(rate(now[1], then[1]))),
        ]
    }
}
