//! Builds each window file's series of counters, and its timeline of samples and calls of regions.

use std::mem;

use perftap_common::recording::window_file::WindowFile;

use crate::analysis::model::{CounterSeries, Timeline, Unit};
use crate::recording::read::MergedFile;

/// Returns the file's counters by interval. Agents read at different moments, so the series of different
/// files are kept apart and are not resampled.
pub fn build_series(file: &WindowFile, window_start_unix_ns: u64) -> CounterSeries {
    let begin = &file.begin;
    let start_ns = begin.start_unix_ns.saturating_sub(window_start_unix_ns);
    let mut counters = Vec::new();
    for (index, counter) in begin.counters.iter().enumerate() {
        if counter.source.is_err() || !file.readings.keys().any(|(_, read)| *read as usize == index) {
            continue;
        }
        let totals = file.series.iter().map(|(_, totals)| totals[index]);
        let amounts = if counter.unit == Unit::BytesHeld { totals.collect() } else { increments(totals) };
        counters.push((counter.name.clone(), amounts));
    }
    CounterSeries {
        host: begin.host.clone(),
        pid: begin.process.pid,
        start_ns,
        end_ns: file.series.iter().map(|(elapsed_ns, _)| start_ns.saturating_add(*elapsed_ns)).collect(),
        counters,
    }
}

/// Returns by how much each total exceeds the largest before it. The scaled total of a multiplexed event
/// can fall from one reading to the next.
fn increments(totals: impl Iterator<Item = u64>) -> Vec<u64> {
    let mut increments = Vec::new();
    let mut largest = 0;
    for total in totals {
        increments.push(total.saturating_sub(largest));
        largest = largest.max(total);
    }
    increments
}

/// Moves the single samples, waits and calls of regions out of the file.
pub fn take_timeline(MergedFile { contents, samples, .. }: &mut MergedFile) -> Timeline {
    let regions = &mut contents.regions;
    let mut spans = mem::take(&mut regions.spans.ended);
    spans.append(&mut regions.spans.open);
    let region_names = if spans.is_empty() {
        Vec::new()
    } else {
        regions.names.iter().map(|region| region.name.clone()).collect()
    };
    Timeline {
        host: contents.begin.host.clone(),
        start_unix_ns: contents.begin.start_unix_ns,
        threads: contents.profile.threads.iter().map(|thread| (thread.pid, thread.tid)).collect(),
        samples: mem::take(&mut samples.timeline),
        waits: mem::take(&mut samples.timed_waits),
        region_names,
        spans,
    }
}
