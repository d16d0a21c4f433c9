//! What is kept of each of the windows that have been merged into one.

use perftap_common::cpus;
use perftap_common::recording::WindowNumber;

use crate::recording::merge::PackedWeights;

pub struct Part {
    pub number: WindowNumber,
    pub label: Option<String>,
    pub start_unix_ns: Option<u64>,
    pub duration_ns: Option<u64>,
    pub is_complete: bool,
    /// The number of samples that the filter selected, or `None` if it was not sampled.
    pub samples: Option<u64>,
    /// Its totals, in the order of the merged window's counters. The list may be shorter than those.
    pub counters: Vec<Option<u64>>,
    /// The weights of its stacks, in the merged window's tables.
    pub weights: PackedWeights,
}

impl Part {
    /// Returns the total of the merged window's counter with that index.
    pub fn counter(&self, index: usize) -> Option<u64> {
        *self.counters.get(index)?
    }
}

/// Spells numbers as `-w` takes them, which is as a list of CPUs is written: `1-3,7`.
pub fn spell_numbers(numbers: impl Iterator<Item = WindowNumber>) -> String {
    cpus::spell(&numbers.map(|number| number.0).collect())
}
