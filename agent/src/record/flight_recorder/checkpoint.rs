//! One checkpoint as the flight recorder retains it, and the totals that checkpoints add up to.

use std::collections::BTreeMap;

use perftap_common::recording::frame::{Counts, Reading, Sample, Scope};
use perftap_common::recording::replay::Replayable;

/// The size of an empty checkpoint, in items.
const OVERHEAD_ITEMS: usize = 8;

/// The latest reading of each counter, by scope and counter index.
pub type Readings = BTreeMap<(Scope, u32), Reading>;

/// The parts of one checkpoint's frames that expire together.
#[derive(Default)]
pub struct RetainedCheckpoint {
    /// The generation of stack tables that the samples and payloads refer to.
    pub generation: usize,
    pub samples: Vec<Sample>,
    pub counts: Counts,
    pub payloads: Vec<Box<dyn Replayable>>,
}

impl RetainedCheckpoint {
    /// Returns the checkpoint's size in items of about 32 bytes.
    pub fn items(&self) -> usize {
        let in_payloads: usize = self.payloads.iter().map(|payload| payload.items()).sum();
        OVERHEAD_ITEMS + self.samples.len() + 2 * self.counts.rows.len() + in_payloads
    }
}

/// The totals of samples and counters since the start of the measurement, as of some checkpoint.
#[derive(Clone, Default)]
pub struct CountTotals {
    pub elapsed_ns: u64,
    pub lost_samples: u64,
    pub agent_cpu_ns: u64,
    pub samples: u64,
    pub last_sample_us: u64,
    pub readings: Readings,
}

impl CountTotals {
    /// Advances the totals to the end of the next checkpoint.
    pub fn add(&mut self, checkpoint: &RetainedCheckpoint) {
        let RetainedCheckpoint { samples, counts, .. } = checkpoint;
        self.elapsed_ns = counts.elapsed_ns;
        self.lost_samples = counts.lost_samples;
        self.agent_cpu_ns = counts.agent_cpu_ns;
        self.samples += samples.len() as u64;
        self.last_sample_us += samples.iter().map(|sample| sample.after_us).sum::<u64>();
        self.readings.extend(counts.rows.iter().map(|row| ((row.scope, row.counter), row.reading)));
    }
}

/// Returns the sum of one counter's values over all scopes.
pub fn sum_of(readings: &Readings, counter: u32) -> u64 {
    readings.iter().filter(|((_, other), _)| *other == counter).map(|(_, reading)| reading.value).sum()
}
