//! Finds the running totals of a window file at the two ends of a stretch.
//!
//! A parsed file has only its last totals, so its frames are gone through once more.

use std::collections::BTreeMap;
use std::ops::Range;

use perftap_common::recording::codec::{Flaw, Frames};
use perftap_common::recording::frame::{Births, Frame, Reading, RegionTotal, Scope, Suspension};
use perftap_common::recording::window_file::WindowFile;

/// A file's running totals after some of its checkpoints.
#[derive(Clone, Default)]
pub struct Totals {
    pub readings: BTreeMap<(Scope, u32), Reading>,
    pub lost_samples: u64,
    pub agent_cpu_ns: u64,
    pub births: Births,
    pub cgroup_cpu_ns: u64,
    pub regions: BTreeMap<u32, RegionTotal>,
    pub suspensions: BTreeMap<u32, Suspension>,
}

/// A time in a file, as a place among its checkpoints.
#[derive(Clone, Copy)]
pub struct Edge {
    /// The number of checkpoints that lie at or before the time.
    pub checkpoints: usize,
    /// How far the time is on the way to the next checkpoint, from 0 to 1.
    pub fraction: f64,
}

impl Edge {
    pub fn at(file: &WindowFile, time_ns: u64) -> Self {
        let checkpoints = file.series.partition_point(|(elapsed_ns, _)| *elapsed_ns <= time_ns);
        let interval_ns = interval_ns(file, checkpoints).unwrap_or(time_ns..time_ns);
        Self { checkpoints, fraction: overlap(&interval_ns, &(0..time_ns)) }
    }

    /// Interpolates a running total, which `after` gives for each number of checkpoints.
    pub fn interpolate(self, after: impl Fn(usize) -> u64) -> u64 {
        let before = after(self.checkpoints);
        if self.fraction == 0.0 {
            return before;
        }
        before.saturating_add(part_of(after(self.checkpoints + 1).saturating_sub(before), self.fraction))
    }
}

/// Returns the time that ends at the checkpoint with this index, if the file has one.
pub fn interval_ns(file: &WindowFile, checkpoint: usize) -> Option<Range<u64>> {
    let end_ns = file.series.get(checkpoint)?.0;
    Some(checkpoint.checked_sub(1).map_or(0, |previous| file.series[previous].0)..end_ns)
}

/// Returns the share of `interval` that lies in `stretch`, or 0 if it has no length.
pub fn overlap(interval: &Range<u64>, stretch: &Range<u64>) -> f64 {
    let common = interval.end.min(stretch.end).saturating_sub(interval.start.max(stretch.start));
    common as f64 / interval.end.saturating_sub(interval.start).max(1) as f64
}

pub fn part_of(amount: u64, fraction: f64) -> u64 {
    (amount as f64 * fraction).round() as u64
}

/// The totals on both sides of each end of a stretch.
pub struct History {
    pub ends: [Edge; 2],
    /// These are by the number of checkpoints.
    snapshots: BTreeMap<usize, Totals>,
    /// For each of the file's batches of GPU work, the index of the checkpoint that it came with.
    pub batch_checkpoints: Vec<usize>,
    /// Whether there are totals of regions before the last checkpoint.
    pub has_early_regions: bool,
}

impl History {
    /// `file` is what was parsed from `bytes`. The totals after `also` checkpoints are kept too.
    pub fn read(bytes: &[u8], file: &WindowFile, ends: [Edge; 2], also: &[usize]) -> Self {
        let mut wanted = also.to_vec();
        wanted.extend(ends.iter().flat_map(|end| [end.checkpoints, end.checkpoints + 1]));
        let valid_bytes = match file.flaw {
            Some(Flaw::Torn { offset } | Flaw::Damaged { offset }) => &bytes[..offset.min(bytes.len())],
            None => bytes,
        };
        let mut history = Self {
            ends,
            snapshots: BTreeMap::new(),
            batch_checkpoints: Vec::new(),
            has_early_regions: false,
        };
        let (mut totals, mut checkpoints) = (Totals::default(), 0_usize);
        for raw in Frames::of(valid_bytes).into_iter().flatten().flatten() {
            let Ok(Some(frame)) = Frame::decode(&raw) else { continue };
            // A checkpoint's other totals follow its counts, so they are whole only when the next counts come.
            if matches!(frame, Frame::Counts(_)) {
                if wanted.contains(&checkpoints) {
                    history.snapshots.insert(checkpoints, totals.clone());
                }
                history.has_early_regions = !totals.regions.is_empty();
                checkpoints += 1;
            }
            if let Frame::GpuActivity(activity) = &frame {
                let checkpoint = checkpoints.saturating_sub(1);
                history.batch_checkpoints.extend(activity.batches.iter().map(|_| checkpoint));
            }
            totals.add(frame);
        }
        history.snapshots.insert(checkpoints, totals);
        history
    }

    /// Returns the totals after that many checkpoints, which must be beside an end or have been asked for.
    pub fn after(&self, checkpoints: usize) -> &Totals {
        let (_, totals) = self.snapshots.range(..=checkpoints).next_back().expect("the snapshot was wanted");
        totals
    }

    /// Returns the totals of the first checkpoint that is not before the stretch's end.
    pub fn latest(&self) -> &Totals {
        self.after(self.ends[1].checkpoints + usize::from(self.ends[1].fraction > 0.0))
    }

    /// Returns by how much a running total grows in the stretch.
    pub fn growth(&self, total: impl Fn(&Totals) -> u64) -> u64 {
        let [from, to] = self.ends.map(|end| end.interpolate(|checkpoints| total(self.after(checkpoints))));
        to.saturating_sub(from)
    }

    /// Does the same for a counter, which counts as 0 until its first reading.
    pub fn growth_of_reading(&self, reading: impl Fn(&Totals) -> Option<Reading>) -> Reading {
        let times = |totals: &Totals| reading(totals).and_then(|reading| reading.shared);
        let enabled_ns = self.growth(|totals| times(totals).unwrap_or_default().0);
        let running_ns = self.growth(|totals| times(totals).unwrap_or_default().1);
        Reading {
            value: self.growth(|totals| reading(totals).unwrap_or_default().value),
            shared: times(self.latest()).map(|_| (enabled_ns, running_ns)),
        }
    }
}

impl Totals {
    fn add(&mut self, frame: Frame) {
        match frame {
            Frame::Counts(counts) => {
                self.readings.extend(counts.rows.iter().map(|row| ((row.scope, row.counter), row.reading)));
                (self.lost_samples, self.agent_cpu_ns) = (counts.lost_samples, counts.agent_cpu_ns);
            }
            Frame::Births(births) => self.births = births,
            Frame::Cgroup(activity) => {
                self.cgroup_cpu_ns = self.cgroup_cpu_ns.saturating_add(activity.cpu_ns)
            }
            Frame::Regions(regions) => {
                self.regions.extend(regions.totals.into_iter().map(|total| (total.region, total)));
            }
            Frame::Suspensions(all) => self.suspensions.extend(all.into_iter().map(|one| (one.region, one))),
            _ => {}
        }
    }
}
