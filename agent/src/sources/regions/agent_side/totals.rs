//! Sums each region's calls and amounts over all threads. The numbers come from the job's memory, so
//! every sum saturates.

use std::collections::BTreeMap;

use super::tree::ResolvedPath;
use crate::sources::regions::shared::suspension::SuspendedTime;

#[derive(Clone, Default, PartialEq)]
pub struct RegionSums {
    pub calls: u64,
    /// This can be shorter than a reading, and the missing amounts are then zero.
    pub amounts: Vec<u64>,
    pub suspended: SuspendedTime,
}

/// The sums of each region, by its number.
#[derive(Clone, Default)]
pub struct MergedTotals(pub BTreeMap<u32, RegionSums>);

impl MergedTotals {
    /// Adds to the region of `path`. A folded path adds its amounts to its ancestor, but not its calls.
    pub fn add(&mut self, path: ResolvedPath, calls: u64, amounts: impl IntoIterator<Item = u64>) {
        let Some(region) = path.region else { return };
        let sums = self.0.entry(region).or_default();
        if !path.is_folded {
            sums.calls = sums.calls.saturating_add(calls);
        }
        for (index, amount) in amounts.into_iter().enumerate() {
            match sums.amounts.get_mut(index) {
                Some(sum) => *sum = sum.saturating_add(amount),
                None => sums.amounts.push(amount),
            }
        }
    }

    /// Adds suspended calls to the region of `path`, unless that is folded.
    pub fn add_suspended(&mut self, path: ResolvedPath, calls: u64, time: SuspendedTime) {
        let Some(region) = path.region else { return };
        if path.is_folded || (calls == 0 && time == SuspendedTime::default()) {
            return;
        }
        let sums = self.0.entry(region).or_default();
        sums.calls = sums.calls.saturating_add(calls);
        sums.suspended.wall_ns = sums.suspended.wall_ns.saturating_add(time.wall_ns);
        sums.suspended.unobserved_ns = sums.suspended.unobserved_ns.saturating_add(time.unobserved_ns);
    }
}
