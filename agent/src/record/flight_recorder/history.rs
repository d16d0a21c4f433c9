//! Retains a measurement's latest checkpoints in bounded memory, and replays them. It does no I/O.
//!
//! Counts are totals since the start. The totals of *expired* checkpoints are therefore kept, and are
//! subtracted when the remaining ones are replayed as a window of their own.
//!
//! Stack tables only grow. When they are full the collector starts a new *generation* of them, and an
//! old generation is dropped with the last checkpoint that refers to it.

use std::collections::{BTreeMap, VecDeque};

use perftap_common::metric::{PEAK_RSS, RSS, SECONDS};
use perftap_common::process::{Pid, Tid};
use perftap_common::recording::frame::{
    Counter, Counts, Frame, Module, Profile, Sample, Scope, Source, ThreadEntry, Unit,
};
use perftap_common::recording::replay::{Expired, Permanent, Renumber, Replay, Retention, Totals};

use super::checkpoint::{CountTotals, Readings, RetainedCheckpoint, sum_of};
use super::counts_replay::CountsReplay;
use super::table_copier::TableCopier;
use crate::code::interner::Interner;

/// The most samples, rows and table entries that are retained. Each takes about 32 bytes. Beyond this,
/// checkpoints expire before their time.
pub const MAX_ITEMS: usize = 1_000_000;

/// A generation of stack tables is full when it has more entries than this.
const MAX_TABLE_ENTRIES: usize = MAX_ITEMS / 4;

pub struct History {
    /// The measurement's counters, with those that have been withdrawn marked as missing.
    counters: Vec<Counter>,
    /// How long a time the checkpoints should cover.
    length_ns: u64,
    checkpoints: VecDeque<RetainedCheckpoint>,
    checkpoint_items: usize,
    /// The stack tables of each generation that is still in use.
    tables: BTreeMap<usize, Profile>,
    generation: usize,
    /// The latest name of each thread. A thread with counter rows needs one even if it has no samples.
    thread_names: BTreeMap<(Pid, Tid), String>,
    permanent: Permanent,
    expired_counts: CountTotals,
    expired_totals: Totals,
    latest: LatestInterval,
    /// The checkpoint whose frames are being added.
    next: RetainedCheckpoint,
    /// Whether the last checkpoint to expire did so for lack of memory.
    is_cut_short: bool,
}

/// The counters between the last two checkpoints, on which a trigger's condition is tested.
#[derive(Default)]
struct LatestInterval {
    length_ns: u64,
    /// The readings at the interval's end.
    readings: Readings,
    /// How much each counter grew. A scaled estimate can also shrink.
    growth: Vec<i128>,
}

impl LatestInterval {
    fn has_rows(&self, pid: Pid, tid: Tid) -> bool {
        let scope = Scope::Thread(pid, tid);
        self.readings.range((scope, 0)..=(scope, u32::MAX)).next().is_some()
    }
}

/// The retained checkpoints, as the contents of a window file.
pub struct Replayed {
    /// How long after the measurement's start the window begins.
    pub skipped_ns: u64,
    /// The frames that go between the file's heading and its end.
    pub frames: Vec<Frame>,
}

impl History {
    pub fn new(counters: Vec<Counter>, length_ns: u64) -> Self {
        Self {
            counters,
            length_ns,
            checkpoints: VecDeque::new(),
            checkpoint_items: 0,
            tables: BTreeMap::new(),
            generation: 0,
            thread_names: BTreeMap::new(),
            permanent: Permanent::default(),
            expired_counts: CountTotals::default(),
            expired_totals: Totals::default(),
            latest: LatestInterval::default(),
            next: RetainedCheckpoint::default(),
            is_cut_short: false,
        }
    }

    pub fn counters(&self) -> &[Counter] {
        &self.counters
    }

    /// Returns the size of the checkpoints and tables that are retained.
    pub fn items(&self) -> usize {
        self.checkpoint_items + self.tables.values().map(count_entries).sum::<usize>()
    }

    #[cfg(test)]
    pub fn generation(&self) -> usize {
        self.generation
    }

    /// Returns whether the collector should start a new generation of stack tables.
    pub fn are_tables_full(&self) -> bool {
        self.tables.get(&self.generation).is_some_and(|tables| count_entries(tables) > MAX_TABLE_ENTRIES)
    }

    /// Adds frames to the next checkpoint.
    pub fn add_frames(&mut self, frames: Vec<Frame>) {
        for frame in frames {
            match Retention::of(frame, &mut self.permanent) {
                Retention::Nothing => {}
                Retention::Profile(profile) => self.add_profile(profile),
                Retention::Counts(mut counts) => {
                    for (counter, missing) in counts.withdrawn.drain(..) {
                        self.counters[counter as usize].source = Err(missing);
                    }
                    // A window reads its threads' own times only at its end, so they cannot be cut to a part of it.
                    counts.rows.retain(|row| {
                        !matches!(row.scope, Scope::Thread(..))
                            || self.counters[row.counter as usize].source != Ok(Source::Procfs)
                    });
                    self.next.counts = counts;
                }
                Retention::JitNames(names) => {
                    for tables in self.tables.values_mut() {
                        names.apply(&mut tables.locations);
                    }
                }
                Retention::Payload(payload) => self.next.payloads.push(payload),
            }
        }
    }

    /// Retains the frames of one checkpoint. With `ends_generation`, later ones refer to new tables.
    pub fn push(&mut self, frames: Vec<Frame>, ends_generation: bool) {
        self.add_frames(frames);
        let mut checkpoint = std::mem::take(&mut self.next);
        checkpoint.generation = self.generation;
        checkpoint.samples.shrink_to_fit();
        self.update_latest(&checkpoint.counts);
        self.checkpoint_items += checkpoint.items();
        self.checkpoints.push_back(checkpoint);
        if ends_generation {
            self.generation += 1;
            self.thread_names.retain(|(pid, tid), _| self.latest.has_rows(*pid, *tid));
        }
        self.expire();
    }

    /// Adds a profile's entries to the current tables, and its samples to the next checkpoint.
    fn add_profile(&mut self, new: Profile) {
        for thread in &new.threads {
            self.thread_names.insert((thread.pid, thread.tid), thread.name.clone());
        }
        let tables = self.tables.entry(self.generation).or_default();
        tables.threads.extend(new.threads);
        tables.modules.extend(new.modules);
        tables.locations.extend(new.locations);
        tables.nodes.extend(new.nodes);
        self.next.samples.extend(new.samples);
    }

    fn update_latest(&mut self, counts: &Counts) {
        self.latest.length_ns = counts.elapsed_ns - self.elapsed_ns();
        self.latest.growth = vec![0; self.counters.len()];
        for row in &counts.rows {
            let before =
                self.latest.readings.insert((row.scope, row.counter), row.reading).unwrap_or_default();
            self.latest.growth[row.counter as usize] +=
                i128::from(row.reading.estimate()) - i128::from(before.estimate());
        }
    }

    /// Returns the time of the last checkpoint, counted from the measurement's start.
    pub fn elapsed_ns(&self) -> u64 {
        self.checkpoints.back().map_or(0, |last| last.counts.elapsed_ns)
    }

    /// Returns the modules that the retained checkpoints may refer to.
    pub fn modules(&self) -> impl Iterator<Item = &Module> {
        self.tables.values().flat_map(|tables| &tables.modules)
    }

    /// Lets checkpoints expire as those of a later measurement take their place.
    pub fn shorten_to(&mut self, length_ns: u64) {
        self.length_ns = length_ns;
        self.expire();
    }

    /// Keeps the fewest checkpoints that cover the length and fit in memory, and always the latest.
    fn expire(&mut self) {
        while self.checkpoints.len() > 1 {
            let oldest = &self.checkpoints[0];
            let is_old = self.elapsed_ns() - oldest.counts.elapsed_ns >= self.length_ns;
            if !is_old && self.items() <= MAX_ITEMS {
                break;
            }
            self.is_cut_short = !is_old;
            self.expired_counts.add(oldest);
            for payload in &oldest.payloads {
                payload.update_totals(&mut self.expired_totals);
            }
            self.checkpoint_items -= oldest.items();
            self.checkpoints.pop_front();
            let oldest_in_use = self.checkpoints[0].generation;
            self.tables.retain(|generation, _| *generation >= oldest_in_use);
        }
    }

    pub fn latest_interval_ns(&self) -> u64 {
        self.latest.length_ns
    }

    /// Returns a counter's growth per second in the latest interval, or for memory what is held now.
    pub fn latest(&self, name: &str) -> Option<f64> {
        if name == SECONDS {
            return Some(1.0);
        }
        // A condition on the peak is about what is held now.
        let name = if name == PEAK_RSS { RSS } else { name };
        let index =
            self.counters.iter().position(|counter| counter.name == name && counter.source.is_ok())?;
        Some(match self.counters[index].unit {
            Unit::BytesHeld => sum_of(&self.latest.readings, index as u32) as f64,
            _ => (*self.latest.growth.get(index)?).max(0) as f64 * 1e9 / self.latest.length_ns as f64,
        })
    }

    /// Replays the retained checkpoints.
    pub fn replay(&self) -> Replayed {
        let expired = &self.expired_counts;
        let mut interner = Interner::default();
        for (&(pid, tid), name) in &self.thread_names {
            if self.latest.has_rows(pid, tid) {
                interner.add_thread(ThreadEntry { pid, tid, name: name.clone() });
            }
        }
        let mut counts = CountsReplay::new(&self.counters, expired);
        let mut payloads = Replay::after(Expired {
            elapsed_ns: expired.elapsed_ns,
            samples: expired.samples,
            totals: &self.expired_totals,
        });
        // The first sample's time is relative to an expired sample, and must become relative to the start.
        let mut excess_us = (expired.elapsed_ns / 1000).saturating_sub(expired.last_sample_us);

        let mut frames = Vec::new();
        let no_tables = Profile::default();
        let checkpoints: Vec<&RetainedCheckpoint> = self.checkpoints.iter().collect();
        for generation in checkpoints.chunk_by(|one, next| one.generation == next.generation) {
            let tables = self.tables.get(&generation[0].generation).unwrap_or(&no_tables);
            let mut copier = TableCopier::new(tables, &mut interner);
            for checkpoint in generation {
                for sample in &checkpoint.samples {
                    let after_us = sample.after_us.saturating_sub(std::mem::take(&mut excess_us));
                    let (thread, node) = (copier.thread(sample.thread), copier.node(sample.node));
                    copier.to.add_sample(Sample { after_us, thread, node, ..*sample });
                }
                let mut payload_frames = Vec::new();
                for payload in &checkpoint.payloads {
                    payload_frames.extend(payloads.add(payload.as_ref(), &mut copier));
                }
                // The table entries must come before the frames that refer to them.
                frames.push(Frame::Profile(copier.to.take()));
                // A reader takes the time of the other frames from the counts before them.
                frames.push(Frame::Counts(counts.add(checkpoint)));
                frames.extend(payload_frames);
                frames.extend(payloads.end_checkpoint(&self.permanent));
            }
        }
        frames.extend(payloads.finish(&self.permanent));
        if self.is_cut_short {
            let seconds = (self.elapsed_ns() - expired.elapsed_ns) as f64 / 1e9;
            frames.push(Frame::Caveat(format!(
                "the flight recorder holds only {seconds:.1} s in its memory; lower -F for a longer stretch"
            )));
        }
        Replayed { skipped_ns: expired.elapsed_ns, frames }
    }
}

fn count_entries(tables: &Profile) -> usize {
    tables.threads.len() + tables.modules.len() + tables.locations.len() + tables.nodes.len()
}
