//! Cuts a window file's GPU traces to a stretch.
//!
//! Work is clipped to the file's times when the traces are merged. Calls of the runtime have only their totals in each
//! batch, which count as far as the checkpoint that brought the batch lies in the stretch.

use std::collections::HashSet;
use std::ops::Range;

use perftap_common::recording::gpu_trace::{self, Batch};
use perftap_common::recording::window_file::WindowFile;

use super::totals::{History, interval_ns, overlap, part_of};

/// This must come before the file's series is cut.
pub fn cut(file: &mut WindowFile, history: &History, stretch_ns: &Range<u64>) {
    let share_of = |checkpoint: &usize| {
        interval_ns(file, *checkpoint).map_or(0.0, |interval_ns| overlap(&interval_ns, stretch_ns))
    };
    let shares: Vec<f64> = history.batch_checkpoints.iter().map(share_of).collect();
    let Some(activity) = file.gpu.as_mut().map(|gpu| &mut gpu.activity) else { return };
    let [from_ns, to_ns] = [stretch_ns.start, stretch_ns.end].map(|ns| activity.origin_ns.saturating_add(ns));
    activity.origin_ns = from_ns;
    activity.probes.retain(|probe| (from_ns..to_ns).contains(&probe.time_ns));

    // The batches are taken from the last, since work can come later than the sample of its launch.
    let mut needed_samples = HashSet::new();
    for ((trace, bytes), share) in activity.batches.iter_mut().zip(shares).rev() {
        let Some(mut batch) = gpu_trace::decode::<Batch>(bytes) else { continue };
        let mut start_ns = 0_u64;
        let mut is_in_stretch = Vec::new();
        for work in &batch.work {
            start_ns = start_ns.wrapping_add_signed(work.after_ns);
            is_in_stretch.push(start_ns < to_ns && start_ns.saturating_add(work.length_ns) >= from_ns);
        }
        for (work, serial) in &batch.work_stacks {
            if is_in_stretch.get(*work as usize) == Some(&true) {
                needed_samples.insert((*trace, *serial));
            }
        }
        batch.samples.retain(|sample| share > 0.0 || needed_samples.contains(&(*trace, sample.serial)));
        for total in &mut batch.calls {
            [total.calls, total.time_ns, total.bytes] =
                [total.calls, total.time_ns, total.bytes].map(|amount| part_of(amount, share));
        }
        batch.calls.retain(|total| total.calls > 0 || total.time_ns > 0);
        // A kernel's counters are shown for each call, so a batch counts wholly or not at all.
        batch.counters.retain(|_| share > 0.0);
        *bytes = gpu_trace::encode(&batch);
    }
}
