//! Rewrites the `Counts` frames of retained checkpoints so that they count from the start of a replay.

use std::collections::HashSet;

use perftap_common::metric::{GPU_COUNTERS, PEAK_RSS, RSS};
use perftap_common::recording::frame::{Counter, Counts, Row};

use super::checkpoint::{CountTotals, Readings, RetainedCheckpoint, sum_of};

pub struct CountsReplay<'a> {
    expired: &'a CountTotals,
    /// The totals as of the last checkpoint that was added.
    totals: CountTotals,
    /// The index of the counter of resident memory, which is a level and not a total.
    rss_counter: Option<u32>,
    /// The index of the counter of its peak. The measurement's own peak may date from before the replay.
    peak_counter: Option<u32>,
    peak_bytes: u64,
    /// The index of the counter of the GPUs' memory, and each GPU's peak so far.
    gpu_memory_counter: Option<u32>,
    gpu_peaks: Readings,
    is_first: bool,
}

impl<'a> CountsReplay<'a> {
    pub fn new(counters: &[Counter], expired: &'a CountTotals) -> Self {
        let index_of =
            |name| counters.iter().position(|counter| counter.name == name).map(|index| index as u32);
        Self {
            expired,
            totals: expired.clone(),
            rss_counter: index_of(RSS),
            peak_counter: index_of(PEAK_RSS),
            peak_bytes: 0,
            gpu_memory_counter: index_of(GPU_COUNTERS[1]),
            gpu_peaks: Readings::new(),
            is_first: true,
        }
    }

    /// Returns the counts of the next checkpoint. The first has every row, and later ones have the rows
    /// that changed. A peak of memory is written only when it rises, as it is in any window.
    pub fn add(&mut self, checkpoint: &RetainedCheckpoint) -> Counts {
        self.totals.add(checkpoint);
        let (totals, expired) = (&self.totals, self.expired);
        let is_first = std::mem::take(&mut self.is_first);
        let held_bytes = self.rss_counter.map_or(0, |counter| sum_of(&totals.readings, counter));
        let is_peak = held_bytes > self.peak_bytes;
        self.peak_bytes = self.peak_bytes.max(held_bytes);

        let changed: HashSet<_> = checkpoint.counts.rows.iter().map(|row| (row.scope, row.counter)).collect();
        let mut rows = Vec::new();
        for (key @ &(scope, counter), &reading) in &totals.readings {
            if Some(counter) == self.peak_counter {
                continue;
            }
            if Some(counter) == self.rss_counter {
                if let Some(counter) = self.peak_counter.filter(|_| is_peak) {
                    rows.push(Row { scope, counter, reading });
                }
                if is_first || changed.contains(key) {
                    rows.push(Row { scope, counter, reading });
                }
            } else if Some(counter) == self.gpu_memory_counter {
                if self.gpu_peaks.get(key).is_none_or(|peak| reading.value > peak.value) {
                    self.gpu_peaks.insert(*key, reading);
                    rows.push(Row { scope, counter, reading });
                }
            } else if is_first || changed.contains(key) {
                let before = expired.readings.get(key).copied().unwrap_or_default();
                rows.push(Row { scope, counter, reading: reading.since(before) });
            }
        }
        Counts {
            elapsed_ns: totals.elapsed_ns - expired.elapsed_ns,
            span_ns: checkpoint.counts.span_ns,
            lost_samples: totals.lost_samples - expired.lost_samples,
            agent_cpu_ns: totals.agent_cpu_ns.saturating_sub(expired.agent_cpu_ns),
            rows,
            withdrawn: Vec::new(),
        }
    }
}
