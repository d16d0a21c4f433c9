//! Replaces the measurement of a cgroup with one of the processes that the cgroup has now.
//!
//! The new events are opened while the old ones still count. The old measurement is then read a last time,
//! and the new one starts. So nothing is counted twice, and the gap is only as long as one checkpoint.

use perftap_common::recording::frame::Frame;

use super::measurement::{ArmedMeasurement, Measurement, Owner};
use crate::sources::source::CheckpointKind;

/// The outcome of a renewal.
pub(super) struct Renewed {
    pub measurement: Measurement,
    /// The old measurement, unless it is closed already. Closing takes time, so the caller does it last.
    pub old: Option<Measurement>,
}

/// Arms the replacement of `old`, or returns `None` if that is not of a cgroup.
pub(super) fn arm(old: &Measurement, owner: &Owner<'_>) -> Option<ArmedMeasurement> {
    let cgroup = old.cgroup()?;
    Some(ArmedMeasurement::arm_cgroup(owner, cgroup.watch.renewed(), &cgroup.spec, false))
}

/// Ends `old` and starts `armed`. `retire` gets the old measurement and its last checkpoint, of that `kind`.
pub(super) fn switch(
    mut old: Measurement,
    armed: ArmedMeasurement,
    owner: &Owner<'_>,
    kind: CheckpointKind,
    retire: impl FnOnce(&Measurement, Vec<Frame>),
) -> Renewed {
    let last_frames = old.last_checkpoint_before_renewal(kind);
    let charge = old.cgroup().and_then(|cgroup| cgroup.watch.charge());
    let shortcomings = old.cgroup().map_or(0, |cgroup| cgroup.shortcomings);
    let start = |armed: ArmedMeasurement| {
        let mut measurement = armed.start(None);
        measurement.finish_start();
        if let Some(watch) = measurement.cgroup_watch() {
            watch.count_cpu_from(charge);
        }
        measurement
    };
    if armed.shortcomings() <= shortcomings {
        let measurement = start(armed);
        retire(&old, last_frames);
        return Renewed { measurement, old: Some(old) };
    }
    // The old events may hold the breakpoints or the lockable memory that the new ones lack. A longer gap
    // is better than doing without those for the rest of the window.
    retire(&old, last_frames);
    drop(old);
    Renewed { measurement: start(armed.arm_again(owner)), old: None }
}
