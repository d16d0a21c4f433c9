//! The ranks of a parallel job, and how they differ.
//!
//! A rank's "work" is its time outside the waits of MPI, OpenMP, Gloo and NCCL. A rank that waits for another spins
//! in those, so its CPU time alone says nothing about the balance of the load.

use perftap_common::recording::frame::Unit;

use super::sample_count::{NoSamples, SampleCount, sample_count};

/// A window's ranks. The spread and the outliers are those of the whole window, whatever the filter.
#[derive(Default)]
pub struct Ranks {
    /// These are sorted by number.
    pub each: Vec<RankSummary>,
    /// The number of ranks according to the launcher.
    pub expected: Option<u32>,
    pub spread: Vec<Spread>,
    /// The one with the most work comes first.
    pub outliers: Vec<Outlier>,
    /// The longest comes first.
    pub waits: Vec<WaitingCall>,
}

/// The time that the ranks have spent in one call of a parallel library.
pub struct WaitingCall {
    pub name: String,
    /// The call's share of the weight of all ranks' samples.
    pub share: f64,
    /// The least and the most that one rank has in it, in thousandths of its own samples.
    pub min: RankValue,
    pub max: RankValue,
    /// The time for which the ranks' main threads were blocked in it, if that was measured.
    pub blocked_ns: Option<u64>,
}

/// The sums over the processes of one rank.
#[derive(Default)]
pub struct RankSummary {
    pub number: u32,
    pub host: String,
    pub cpu_ns: Option<u64>,
    /// The part of `cpu_ns` that was in the kernel, if the samples leave the kernel out, and otherwise 0.
    pub unsampled_kernel_ns: u64,
    /// Whether some of `cpu_ns` comes from `/proc`, and not from a clock.
    pub is_in_ticks: bool,
    /// The rank's value of each of the window's counters.
    pub values: Vec<Option<u64>>,
    /// Why it was not sampled, or `None` if one of its processes was.
    pub unsampled: Option<NoSamples>,
    /// The samples that the filter selected.
    pub selected: RankProfile,
    /// All samples, whatever the filter.
    pub all: RankProfile,
    /// The weight of all samples in the calls that wait for other ranks, which those of OpenMP do not.
    pub waiting_weight: u64,
    /// The time for which its main thread was blocked in those calls.
    pub waiting_blocked_ns: u64,
    /// The rest of that thread's blocked time, by the caller that matters. The weights are nanoseconds.
    pub blocked: Vec<FunctionWeight>,
}

/// The sums of some of a rank's samples.
#[derive(Default)]
pub struct RankProfile {
    pub samples: u64,
    pub weight: u64,
    /// The weight outside waits, sorted by function. A sample counts for its innermost Python function,
    /// or else for the function whose machine code it is in.
    pub work: Vec<FunctionWeight>,
}

#[derive(Clone, Copy)]
pub struct FunctionWeight {
    /// An index into the window's functions.
    pub function: usize,
    pub weight: u64,
}

/// How the value of one counter is spread over the ranks.
pub struct Spread {
    pub name: String,
    pub unit: Unit,
    pub min: RankValue,
    pub median: u64,
    pub max: RankValue,
}

/// A value, and the rank that has it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RankValue {
    pub value: u64,
    pub rank: u32,
}

/// A rank that did much more or much less than the others.
pub struct Outlier {
    pub rank: u32,
    pub host: String,
    /// Its time divided by the median rank's. Of two ranks, it is divided by the other's.
    pub ratio: f64,
    pub measure: OutlierMeasure,
    /// The functions that account for most of the difference, largest first.
    pub functions: Vec<FunctionShare>,
}

/// The time in which an outlier differs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutlierMeasure {
    Cpu,
    CpuOutsideMpi,
    /// The CPU time outside the waits of any parallel library.
    CpuOutsideWaits,
    /// The wall time outside those waits, of a rank that has done no more work than the others.
    OffCpu,
}

/// A function's share of the difference between an outlier and the other ranks.
#[derive(Clone, Copy)]
pub struct FunctionShare {
    /// An index into the window's functions.
    pub function: usize,
    pub share: f64,
}

impl RankSummary {
    pub fn sample_count(&self) -> SampleCount {
        sample_count(self.selected.samples, self.all.samples, self.unsampled.as_ref())
    }

    /// Returns the CPU time that the samples can divide. A rank that waits in MPI may spend much of its
    /// time in the kernel, yielding or polling, and that must not pass for work.
    pub fn sampled_ns(&self) -> Option<u64> {
        Some(self.cpu_ns?.saturating_sub(self.unsampled_kernel_ns))
    }
}

impl RankProfile {
    /// Returns the share of the weight that is outside waits, or 1 if there are no samples.
    pub fn work_share(&self) -> f64 {
        if self.weight == 0 {
            return 1.0;
        }
        self.work.iter().map(|work| work.weight as f64).sum::<f64>() / self.weight as f64
    }
}
