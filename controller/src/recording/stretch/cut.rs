//! Cuts one window file to a stretch, so that it is as if its agent had measured only then.

use std::collections::HashSet;
use std::mem;
use std::ops::Range;

use perftap_common::recording::frame::{
    Births, CgroupChangeKind, Ending, RegionTotal, Scope, Span, Suspension, ThreadEntry,
};
use perftap_common::recording::window_file::WindowFile;

use super::counters::{self, Interpolation, MemoryReadings};
use super::totals::{Edge, History, Totals, overlap, part_of};
use super::traces;
use crate::recording::heading;

/// Cuts the `file` that was parsed from `bytes`. Returns `None` if it has nothing of the stretch.
pub fn cut(file: &mut WindowFile, bytes: &[u8], stretch_unix_ns: &Range<u64>) -> Option<Interpolation> {
    let (start_unix_ns, elapsed_ns) = (heading::corrected_start_unix_ns(file), file.elapsed_ns?);
    let [from_ns, to_ns] =
        [stretch_unix_ns.start, stretch_unix_ns.end].map(|ns| ns.saturating_sub(start_unix_ns));
    let stretch_ns = from_ns..to_ns.min(elapsed_ns);
    let is_in_order = file.series.is_sorted_by_key(|(elapsed_ns, _)| *elapsed_ns);
    if stretch_ns.is_empty() || !is_in_order {
        return None;
    }
    let ends = [stretch_ns.start, stretch_ns.end].map(|time_ns| Edge::at(file, time_ns));
    let interpolation = Interpolation::of(file, ends);
    let memory = MemoryReadings::of(file, ends);
    let history = History::read(bytes, file, ends, &memory.wanted_snapshots());

    traces::cut(file, &history, &stretch_ns);
    counters::cut(file, &history, &memory, &stretch_ns);
    cut_samples(file, from_ns..to_ns);
    cut_waits(file, &stretch_ns);
    cut_regions(file, &history, &stretch_ns);
    cut_totals(file, &history, from_ns > 0);
    forget_absent_threads(file);

    file.begin.start_unix_ns = file.begin.start_unix_ns.saturating_add(from_ns);
    file.begin.joined_late &= from_ns == 0;
    file.elapsed_ns = Some(stretch_ns.end - stretch_ns.start);
    file.dump = None;
    if to_ns < elapsed_ns {
        file.ending = Some(Ending::Stopped);
    }
    Some(interpolation)
}

fn cut_samples(file: &mut WindowFile, stretch_ns: Range<u64>) {
    let mut time_ns = 0_u64;
    let mut is_kept = Vec::with_capacity(file.profile.samples.len());
    for sample in &file.profile.samples {
        time_ns = time_ns.saturating_add(sample.after_us.saturating_mul(1000));
        is_kept.push(stretch_ns.contains(&time_ns));
    }
    file.retain_samples(&is_kept);
    if let Some(first) = file.profile.samples.first_mut() {
        first.after_us = first.after_us.saturating_sub(stretch_ns.start / 1000);
    }
}

/// Returns the part of `times_ns` that is in the stretch, counted from the stretch's start.
fn clip(times_ns: &Range<u64>, stretch_ns: &Range<u64>) -> Range<u64> {
    let clip = |time_ns: u64| time_ns.clamp(stretch_ns.start, stretch_ns.end) - stretch_ns.start;
    clip(times_ns.start)..clip(times_ns.end)
}

fn cut_waits(file: &mut WindowFile, stretch_ns: &Range<u64>) {
    file.waits.retain_mut(|checkpoint| {
        let share = overlap(&checkpoint.elapsed_ns, stretch_ns);
        checkpoint.elapsed_ns = clip(&checkpoint.elapsed_ns, stretch_ns);
        for wait in &mut checkpoint.waits {
            (wait.times, wait.blocked_ns) = (part_of(wait.times, share), part_of(wait.blocked_ns, share));
        }
        share > 0.0
    });
}

fn cut_regions(file: &mut WindowFile, history: &History, stretch_ns: &Range<u64>) {
    let tree = &mut file.regions;
    // A snapshot of the first release has these totals only at its end.
    let has_totals = file.version > 1 || history.has_early_regions;
    if !has_totals && !tree.names.is_empty() {
        file.caveats.push("the totals of regions were recorded only for the whole window".into());
        tree.totals.fill(RegionTotal::default());
    }
    for (region, total) in (0..).zip(&mut tree.totals).filter(|_| has_totals) {
        let growth = |field: fn(&RegionTotal) -> u64| {
            history.growth(|totals| totals.regions.get(&region).map_or(0, field))
        };
        (total.calls, total.wall_ns) = (growth(|total| total.calls), growth(|total| total.wall_ns));
        // A region that was open throughout counts as one call, as it does in any window.
        total.calls = total.calls.max((total.wall_ns > 0).into());
        for (counter, reading) in total.readings.iter_mut().enumerate() {
            *reading = history
                .growth_of_reading(|totals| totals.regions.get(&region)?.readings.get(counter).copied());
        }
    }
    for (region, suspension) in &mut tree.suspensions {
        let growth = |field: fn(&Suspension) -> u64| {
            history.growth(|totals| totals.suspensions.get(region).map_or(0, field))
        };
        (suspension.wall_ns, suspension.unobserved_ns) =
            (growth(|suspension| suspension.wall_ns), growth(|suspension| suspension.unobserved_ns));
    }
    for spans in [&mut tree.spans.ended, &mut tree.spans.open] {
        spans.retain_mut(|Span { start_ns, length_ns, .. }| {
            let part_ns = clip(&(*start_ns..start_ns.saturating_add(*length_ns)), stretch_ns);
            (*start_ns, *length_ns) = (part_ns.start, part_ns.end - part_ns.start);
            !part_ns.is_empty()
        });
    }
}

fn cut_totals(file: &mut WindowFile, history: &History, lacks_start: bool) {
    let growth = |total: fn(&Totals) -> u64| history.growth(total);
    file.lost_samples = growth(|totals| totals.lost_samples);
    file.agent_cpu_ns = growth(|totals| totals.agent_cpu_ns);
    if let Some(cgroup) = &mut file.cgroup {
        cgroup.cpu_ns = growth(|totals| totals.cgroup_cpu_ns);
        if lacks_start {
            // What these processes did unmeasured was before the file's start.
            cgroup.changes.retain(|change| {
                !matches!(change.kind, CgroupChangeKind::Entered { .. } | CgroupChangeKind::Left { .. })
            });
        }
    }
    if let Some(births) = &mut file.births {
        *births = Births {
            threads: growth(|totals| totals.births.threads),
            processes: growth(|totals| totals.births.processes),
            unlisted_threads: growth(|totals| totals.births.unlisted_threads),
            unlisted_processes: growth(|totals| totals.births.unlisted_processes),
        };
    }
}

/// Removes the threads that were created during the window and have left no trace in the stretch, since they may have
/// lived only before it or after it.
fn forget_absent_threads(file: &mut WindowFile) {
    let mut references: Vec<&mut u32> =
        file.profile.samples.iter_mut().map(|sample| &mut sample.thread).collect();
    let waits = file.waits.iter_mut().flat_map(|checkpoint| &mut checkpoint.waits);
    references.extend(waits.map(|wait| &mut wait.thread));
    if let Some(gpu) = &mut file.gpu {
        references.extend(gpu.activity.stacks.iter_mut().map(|stack| &mut stack.thread));
        references.extend(gpu.activity.probes.iter_mut().map(|probe| &mut probe.thread));
    }
    let threads = mem::take(&mut file.profile.threads);
    let mut present_tids: HashSet<_> = references.iter().map(|index| threads[**index as usize].tid).collect();
    present_tids.extend(file.regions.spans.ended.iter().chain(&file.regions.spans.open).map(|span| span.tid));
    for (scope, _) in file.readings.keys() {
        match scope {
            Scope::Thread(_, tid) => present_tids.insert(*tid),
            Scope::Process(pid) => present_tids.insert(pid.main_thread()),
            Scope::Cpu(_) | Scope::Gpu(_) => continue,
        };
    }
    // A process is named after its main thread.
    let present = threads.iter().filter(|thread| present_tids.contains(&thread.tid));
    let main_threads: HashSet<_> = present.map(|thread| thread.pid.main_thread()).collect();
    let is_kept =
        |thread: &ThreadEntry| present_tids.contains(&thread.tid) || main_threads.contains(&thread.tid);

    let mut new_indices = Vec::with_capacity(threads.len());
    for thread in threads {
        new_indices.push(file.profile.threads.len() as u32);
        if is_kept(&thread) {
            file.profile.threads.push(thread);
        }
    }
    for index in references {
        *index = new_indices[*index as usize];
    }
}
