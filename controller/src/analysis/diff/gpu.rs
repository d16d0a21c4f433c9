//! Compares the GPU work of two windows. Its times are exact, so the changes have no margins. Only the places of
//! idle time and of waits are sampled.

use std::collections::BTreeMap;

use crate::analysis::gpu::places::{self, Place, PlaceTime};
use crate::analysis::model::{FrameView, Gpu, Window};

/// The names of the parts of a device's time.
pub const PARTS: [&str; 5] = ["compute", "communication", "copy", "idle", "unseen"];

pub struct GpuDiff<'a> {
    /// For each of [`PARTS`], its share of the time of all devices in both windows.
    pub shares: [[f64; 2]; 5],
    /// These shares are of the time of all devices too. In each list, the largest change of share comes first.
    pub kernels: Vec<TimeChange<&'a str>>,
    /// Where the launching threads were while the devices were idle, as shares of the time of all devices. `None`
    /// stands for work that was launched, but had not begun.
    pub idle_causes: Vec<TimeChange<Option<Place<'a>>>>,
    /// The runtime's functions. These shares and the next are of the window's length, summed over threads.
    pub calls: Vec<TimeChange<&'a str>>,
    pub waits: Vec<TimeChange<Place<'a>>>,
}

/// The time of one kernel, function or place in both windows.
pub struct TimeChange<Subject> {
    pub subject: Subject,
    pub calls: [u64; 2],
    pub time_ns: [u64; 2],
    pub shares: [f64; 2],
}

/// Collects the changes of one table.
struct TimeChanges<Subject>(BTreeMap<Subject, TimeChange<Subject>>);

impl<Subject: Ord + Clone> TimeChanges<Subject> {
    fn new() -> Self {
        Self(BTreeMap::new())
    }

    fn add(&mut self, side: usize, subject: Subject, calls: u64, time_ns: u64, whole_ns: f64) {
        let unseen =
            TimeChange { subject: subject.clone(), calls: [0; 2], time_ns: [0; 2], shares: [0.0; 2] };
        let change = self.0.entry(subject).or_insert(unseen);
        change.calls[side] = change.calls[side].saturating_add(calls);
        change.time_ns[side] = change.time_ns[side].saturating_add(time_ns);
        change.shares[side] = change.time_ns[side] as f64 / whole_ns;
    }

    fn largest_first(self) -> Vec<TimeChange<Subject>> {
        let size = |change: &TimeChange<Subject>| (change.shares[1] - change.shares[0]).abs();
        let mut changes = Vec::from_iter(self.0.into_values().filter(|change| change.time_ns != [0; 2]));
        changes.sort_by(|one, other| size(other).total_cmp(&size(one)));
        changes
    }
}

/// Leaves out of a place what can differ between two builds of one program.
fn comparable(place: Place<'_>) -> Place<'_> {
    Place { caller: FrameView { name: place.caller.name, ..FrameView::default() }, ..place }
}

/// Returns `None` unless both windows have traced some device.
pub fn compare(windows: [&Window; 2]) -> Option<GpuDiff<'_>> {
    let traced = windows.map(|window| window.gpu.as_ref().filter(|gpu| !gpu.sums.devices.is_empty()));
    let gpus: [&Gpu; 2] = [traced[0]?, traced[1]?];
    let mut part_shares = [[0.0; 2]; 5];
    let (mut kernels, mut idle_causes) = (TimeChanges::new(), TimeChanges::new());
    let (mut calls, mut waits) = (TimeChanges::new(), TimeChanges::new());
    for (side, gpu) in gpus.into_iter().enumerate() {
        let total_ns =
            gpu.sums.devices.iter().map(|device| device.time.total_ns() as f64).sum::<f64>().max(1.0);
        for device in &gpu.sums.devices {
            for (shares, part_ns) in part_shares.iter_mut().zip(device.time.parts_ns()) {
                shares[side] += part_ns as f64 / total_ns;
            }
            idle_causes.add(side, None, 0, device.queued_ns, total_ns);
        }
        for PlaceTime { place, time_ns, .. } in places::idle(gpu, &gpu.sums.devices) {
            idle_causes.add(side, Some(comparable(place)), 0, time_ns, total_ns);
        }
        let duration_ns = windows[side].duration_ns?.max(1) as f64;
        for call in &gpu.sums.calls {
            calls.add(side, &*call.name, call.calls, call.time_ns, duration_ns);
        }
        for wait in places::waits(gpu) {
            waits.add(side, comparable(wait.place), wait.calls, wait.time_ns, duration_ns);
        }
        for kernel in &gpu.sums.kernels {
            kernels.add(side, &*kernel.name, kernel.calls, kernel.time_ns, total_ns);
        }
    }
    Some(GpuDiff {
        shares: part_shares,
        kernels: kernels.largest_first(),
        idle_causes: idle_causes.largest_first(),
        calls: calls.largest_first(),
        waits: waits.largest_first(),
    })
}
