//! Cuts a window file's counters to a stretch, and estimates the error of interpolating at its ends.

use std::collections::BTreeMap;
use std::ops::Range;

use perftap_common::metric::{PEAK_RSS, RSS};
use perftap_common::recording::frame::{Missing, MissingStatus, Unit};
use perftap_common::recording::window_file::WindowFile;

use super::totals::{Edge, History, interval_ns};

const ONLY_EARLIER_PEAK: &str = "only the peak so far was recorded, and that was reached before this stretch";

/// How uncertain the totals of a stretch are, because its ends lie between checkpoints.
#[derive(Clone, Default)]
pub struct Interpolation {
    /// The longest interval between checkpoints that an end lies in, or 0 if there is none.
    pub interval_ns: u64,
    /// About how far each counter can be wrong, by its name.
    pub margins: BTreeMap<String, f64>,
}

impl Interpolation {
    pub fn add(&mut self, other: Self) {
        self.interval_ns = self.interval_ns.max(other.interval_ns);
        for (name, margin) in other.margins {
            *self.margins.entry(name).or_default() += margin;
        }
    }

    pub fn margin(&self, counter: &str) -> f64 {
        self.margins.get(counter).copied().unwrap_or(0.0)
    }

    /// Estimates the errors of a file that has not been cut yet.
    pub fn of(file: &WindowFile, ends: [Edge; 2]) -> Self {
        let mut interpolation = Self::default();
        for Edge { checkpoints, fraction } in ends.into_iter().filter(|end| end.fraction > 0.0) {
            let length_of = |index: usize| interval_ns(file, index).map(|ns| ns.end.saturating_sub(ns.start));
            let length_ns = length_of(checkpoints).unwrap_or(0);
            interpolation.interval_ns = interpolation.interval_ns.max(length_ns);
            for (counter, description) in file.begin.counters.iter().enumerate() {
                if description.unit == Unit::BytesHeld {
                    continue;
                }
                let amount_in = |index: usize| {
                    total_after(file, counter, index + 1).saturating_sub(total_after(file, counter, index))
                        as f64
                };
                // What the interval has beyond the rate of a neighbour may lie wholly on either side of the end.
                let amount = amount_in(checkpoints);
                let mut uneven = None::<f64>;
                for neighbour in [checkpoints.checked_sub(1), Some(checkpoints + 1)].into_iter().flatten() {
                    // A file's last interval can be too short to tell a rate.
                    if let Some(other_ns) = length_of(neighbour).filter(|other_ns| *other_ns > length_ns / 4)
                    {
                        let expected = amount_in(neighbour) * length_ns as f64 / other_ns as f64;
                        uneven = Some((amount - expected).abs().max(uneven.unwrap_or(0.0)));
                    }
                }
                // This is two standard deviations of that, if it came at a random moment.
                let margin =
                    uneven.unwrap_or(amount).min(amount) * 2.0 * (fraction * (1.0 - fraction)).sqrt();
                *interpolation.margins.entry(description.name.clone()).or_default() += margin;
            }
        }
        interpolation
    }
}

fn total_after(file: &WindowFile, counter: usize, checkpoints: usize) -> u64 {
    let last = checkpoints.min(file.series.len()).checked_sub(1);
    last.map_or(0, |index| file.series[index].1[counter])
}

/// The checkpoints whose readings of memory stand for a stretch. Each is given as the number of checkpoints up to it.
pub struct MemoryReadings {
    first: usize,
    last: usize,
    /// The counter of the memory that is held, and the checkpoint at which that was most.
    highest: Option<(usize, usize)>,
}

impl MemoryReadings {
    /// A stretch that has no checkpoint of its own takes the next one.
    pub fn of(file: &WindowFile, [from, to]: [Edge; 2]) -> Self {
        let first = from.checkpoints + 1;
        let last = to.checkpoints.max(first);
        let counters = &file.begin.counters;
        let held = counters.iter().position(|counter| counter.name == RSS && counter.source.is_ok());
        let highest = held.and_then(|held| {
            Some((held, (first..=last).max_by_key(|checkpoints| total_after(file, held, *checkpoints))?))
        });
        Self { first, last, highest }
    }

    pub fn wanted_snapshots(&self) -> [usize; 2] {
        [self.last, self.highest.map_or(self.last, |(_, checkpoints)| checkpoints)]
    }
}

/// Cuts the file's readings and its series.
pub fn cut(file: &mut WindowFile, history: &History, memory: &MemoryReadings, stretch_ns: &Range<u64>) {
    let mut readings = BTreeMap::new();
    for key @ &(_, counter) in history.latest().readings.keys() {
        if file.begin.counters[counter as usize].unit != Unit::BytesHeld {
            readings.insert(*key, history.growth_of_reading(|totals| totals.readings.get(key).copied()));
        }
    }
    let mut series = cut_series(file, history.ends, memory, stretch_ns);
    for counter in 0..file.begin.counters.len() {
        let description = &file.begin.counters[counter];
        if description.unit != Unit::BytesHeld || description.source.is_err() {
            continue;
        }
        let (source, checkpoints) = match memory.highest {
            _ if description.name == RSS => (counter, memory.last),
            Some((held, checkpoints)) if description.name == PEAK_RSS => {
                let mut peak = 0;
                for (_, totals) in &mut series {
                    peak = totals[held].max(peak);
                    totals[counter] = peak;
                }
                (held, checkpoints)
            }
            _ if total_after(file, counter, memory.last) > total_after(file, counter, memory.first - 1) => {
                (counter, memory.last)
            }
            _ => {
                let missing = Missing { status: MissingStatus::NotCounted, why: ONLY_EARLIER_PEAK.into() };
                file.begin.counters[counter].source = Err(missing);
                continue;
            }
        };
        for (&(scope, read), reading) in &history.after(checkpoints).readings {
            if read as usize == source {
                readings.insert((scope, counter as u32), *reading);
            }
        }
    }
    (file.readings, file.series) = (readings, series);
}

/// Returns the checkpoints within the stretch, and one more at its end.
fn cut_series(
    file: &WindowFile,
    [from, to]: [Edge; 2],
    memory: &MemoryReadings,
    stretch_ns: &Range<u64>,
) -> Vec<(u64, Vec<u64>)> {
    let mut points = Vec::new();
    for index in from.checkpoints..to.checkpoints {
        points.push((file.series[index].0, Edge { checkpoints: index + 1, fraction: 0.0 }));
    }
    if to.fraction > 0.0 {
        points.push((stretch_ns.end, to));
    }
    let mut series = Vec::new();
    for (time_ns, point) in points {
        let mut totals = Vec::new();
        for (counter, description) in file.begin.counters.iter().enumerate() {
            let after = |checkpoints| total_after(file, counter, checkpoints);
            totals.push(match description.unit {
                Unit::BytesHeld => after(point.checkpoints.max(memory.first)),
                _ => point.interpolate(after).saturating_sub(from.interpolate(after)),
            });
        }
        series.push((time_ns.saturating_sub(stretch_ns.start), totals));
    }
    series
}
