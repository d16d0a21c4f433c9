//! Compares the GPU work of two windows. Its times are exact, so the changes have no margins.

use std::collections::BTreeMap;

use crate::analysis::model::{Gpu, Window};

/// The names of the parts of a device's time.
pub const PARTS: [&str; 5] = ["compute", "communication", "copy", "idle", "unseen"];

pub struct GpuDiff<'a> {
    /// For each of [`PARTS`], its share of the time of all devices in both windows.
    pub shares: [[f64; 2]; 5],
    /// The largest change of share comes first.
    pub kernels: Vec<KernelChange<'a>>,
}

#[derive(Default)]
pub struct KernelChange<'a> {
    pub name: &'a str,
    pub calls: [u64; 2],
    pub time_ns: [u64; 2],
    /// Its share of the time of all devices.
    pub shares: [f64; 2],
}

/// Returns `None` unless both windows have traced some device.
pub fn compare(windows: [&Window; 2]) -> Option<GpuDiff<'_>> {
    let traced = windows.map(|window| window.gpu.as_ref().filter(|gpu| !gpu.sums.devices.is_empty()));
    let gpus: [&Gpu; 2] = [traced[0]?, traced[1]?];
    let mut diff = GpuDiff { shares: Default::default(), kernels: Vec::new() };
    let mut kernels: BTreeMap<&str, KernelChange<'_>> = BTreeMap::new();
    for (side, gpu) in gpus.into_iter().enumerate() {
        let total_ns =
            gpu.sums.devices.iter().map(|device| device.time.total_ns() as f64).sum::<f64>().max(1.0);
        for device in &gpu.sums.devices {
            for (shares, part_ns) in diff.shares.iter_mut().zip(device.time.parts_ns()) {
                shares[side] += part_ns as f64 / total_ns;
            }
        }
        for kernel in &gpu.sums.kernels {
            let change = kernels
                .entry(&kernel.name)
                .or_insert_with(|| KernelChange { name: &kernel.name, ..Default::default() });
            (change.calls[side], change.time_ns[side]) = (kernel.calls, kernel.time_ns);
            change.shares[side] = kernel.time_ns as f64 / total_ns;
        }
    }
    let size = |change: &KernelChange<'_>| (change.shares[1] - change.shares[0]).abs();
    diff.kernels = kernels.into_values().collect();
    diff.kernels.sort_by(|one, other| size(other).total_cmp(&size(one)));
    Some(diff)
}
