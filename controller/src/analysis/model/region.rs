//! The totals of a region, which is a named stretch of code that the job has marked.

use super::counter::CounterTotal;
use super::sample_count::{NoSamples, SampleCount, sample_count};

/// One node of a window's tree of regions, summed over all threads. A field with `self_` in its name
/// leaves out the region's children, and the others include them.
pub struct RegionSummary {
    pub name: String,
    /// The index of its parent in the window's regions.
    pub parent: Option<usize>,
    /// The number of regions that it is inside.
    pub depth: usize,
    pub calls: u64,
    pub wall_ns: u64,
    pub self_wall_ns: u64,
    pub samples: u64,
    pub self_samples: u64,
    pub all_samples: u64,
    pub all_self_samples: u64,
    /// Why it was not sampled, or `None` if some agent that saw it took samples.
    pub unsampled: Option<NoSamples>,
    pub counters: Vec<CounterTotal>,
    pub self_counters: Vec<CounterTotal>,
    /// This is false if the region may have run unobserved, as a `with` block that awaits does. Its
    /// samples are then only those of the regions inside it.
    pub is_fully_observed: bool,
}

impl RegionSummary {
    pub fn sample_count(&self) -> SampleCount {
        sample_count(self.samples, self.all_samples, self.unsampled.as_ref())
    }

    pub fn self_sample_count(&self) -> SampleCount {
        sample_count(self.self_samples, self.all_self_samples, self.unsampled.as_ref())
    }
}
