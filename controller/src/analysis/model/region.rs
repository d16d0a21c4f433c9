//! The totals of a region, which is a named stretch of code that the job has marked.

use perftap_common::recording::frame::MissingStatus;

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
    /// The weights of those two.
    pub weight: u64,
    pub self_weight: u64,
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

/// The instructions that a region retired in each cycle.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ipc {
    pub value: f64,
    /// Whether either count was multiplexed, which makes the value an estimate.
    pub is_scaled: bool,
}

impl RegionSummary {
    /// Returns the region's cycles and instructions, if the window has both with the same modifier.
    pub fn ipc_counters(&self) -> Option<[&CounterTotal; 2]> {
        let find = |name: &str| self.counters.iter().find(|counter| counter.name == name);
        self.counters.iter().find_map(|cycles| {
            let modifier = cycles.name.strip_prefix("cycles")?;
            Some([cycles, find(&format!("instructions{modifier}"))?])
        })
    }

    /// Returns the region's IPC or the kind of reason that it has none, if the window asked for its counters.
    pub fn ipc(&self) -> Option<Result<Ipc, MissingStatus>> {
        let [cycles, instructions] = self.ipc_counters()?;
        let is_scaled = cycles.is_scaled() || instructions.is_scaled();
        Some(match (&cycles.outcome, &instructions.outcome) {
            (Err(missing), _) | (_, Err(missing)) => Err(missing.status),
            (Ok(cycles), _) if cycles.value == 0 => Err(MissingStatus::NotCounted),
            (Ok(cycles), Ok(instructions)) => {
                Ok(Ipc { value: instructions.value as f64 / cycles.value as f64, is_scaled })
            }
        })
    }

    pub fn sample_count(&self) -> SampleCount {
        sample_count(self.samples, self.all_samples, self.unsampled.as_ref())
    }

    pub fn self_sample_count(&self) -> SampleCount {
        sample_count(self.self_samples, self.all_self_samples, self.unsampled.as_ref())
    }
}
