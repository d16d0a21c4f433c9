//! The flight recorder's memory: the latest stretch of a measurement's frames. Pure.
//!
//! Counts are totals since the start, so what drops out is folded into a base, which is taken off
//! again when the stretch is replayed as a recording of its own.

mod recorder;
mod replay;

pub use recorder::FlightRecorder;

use std::collections::{BTreeMap, VecDeque};

use perftap_common::metric::SECONDS;
use perftap_common::process::{Pid, Tid};
use perftap_common::rank::Rank;
use perftap_common::recording::frame::{
    Begin, Births, Counter, Counts, Frame, Profile, Reading, RegionName, RegionTotal, Sample, Scope, Span,
    Suspension, Unit, Wait,
};

/// Samples, rows and table entries, of about 32 bytes each. Past this the stretch gets shorter.
const MOST_ITEMS: usize = 1_000_000;

/// Tables only grow, so past this the collector begins new ones, and the old go with their last sample.
const MOST_TABLE_ENTRIES: usize = MOST_ITEMS / 4;

/// What one checkpoint has brought.
#[derive(Default)]
struct Tick {
    /// Which tables it refers to.
    era: usize,
    samples: Vec<Sample>,
    waits: Vec<Wait>,
    counts: Counts,
    births: Option<Births>,
    regions: Vec<RegionTotal>,
    suspensions: Vec<Suspension>,
    /// Samples, by their number since the start, with their regions.
    placed: Vec<(u64, u32)>,
    spans: Vec<Span>,
    spans_left_out: u64,
}

impl Tick {
    fn items(&self) -> usize {
        let readings: usize = self.regions.iter().map(|total| 2 + total.readings.len()).sum();
        8 + self.samples.len()
            + self.waits.len()
            + 2 * self.counts.rows.len()
            + readings
            + self.suspensions.len()
            + self.placed.len()
            + self.spans.len()
    }
}

/// The totals after some tick.
#[derive(Clone, Default)]
struct State {
    elapsed_ns: u64,
    lost_samples: u64,
    agent_cpu_ns: u64,
    samples: u64,
    last_sample_us: u64,
    births: Option<Births>,
    readings: BTreeMap<(Scope, u32), Reading>,
    regions: BTreeMap<u32, RegionTotal>,
    suspensions: BTreeMap<u32, Suspension>,
}

impl State {
    fn add(&mut self, tick: &Tick) {
        let Counts { elapsed_ns, lost_samples, agent_cpu_ns, .. } = tick.counts;
        (self.elapsed_ns, self.lost_samples, self.agent_cpu_ns) = (elapsed_ns, lost_samples, agent_cpu_ns);
        self.births = tick.births.or(self.births);
        self.samples += tick.samples.len() as u64;
        self.last_sample_us += tick.samples.iter().map(|sample| sample.after_us).sum::<u64>();
        self.readings.extend(tick.counts.rows.iter().map(|row| ((row.scope, row.counter), row.reading)));
        self.regions.extend(tick.regions.iter().map(|total| (total.region, total.clone())));
        self.suspensions.extend(tick.suspensions.iter().map(|suspension| (suspension.region, *suspension)));
    }
}

fn entries(tables: &Profile) -> usize {
    tables.threads.len() + tables.modules.len() + tables.locations.len() + tables.nodes.len()
}

pub struct History {
    pub counters: Vec<Counter>,
    length_ns: u64,
    ticks: VecDeque<Tick>,
    items: usize,
    /// By era; the last is the current one.
    tables: BTreeMap<usize, Profile>,
    era: usize,
    base: State,
    /// The readings after the latest tick, and what each counter gained in it.
    readings: BTreeMap<(Scope, u32), Reading>,
    gains: Vec<i128>,
    latest_interval_ns: u64,
    thread_names: BTreeMap<(Pid, Tid), String>,
    region_names: Vec<RegionName>,
    region_counters: Option<Vec<Counter>>,
    open_spans: Vec<Span>,
    ranks: BTreeMap<Pid, Rank>,
    caveats: Vec<String>,
    is_cut_short: bool,
}

impl History {
    pub fn new(begin: &Begin, length_ns: u64) -> Self {
        Self {
            counters: begin.counters.clone(),
            length_ns,
            ticks: VecDeque::new(),
            items: 0,
            tables: BTreeMap::new(),
            era: 0,
            base: State::default(),
            readings: BTreeMap::new(),
            gains: Vec::new(),
            latest_interval_ns: 0,
            thread_names: BTreeMap::new(),
            region_names: Vec::new(),
            region_counters: None,
            open_spans: Vec::new(),
            ranks: BTreeMap::new(),
            caveats: Vec::new(),
            is_cut_short: false,
        }
    }

    /// Whether the collector should begin new tables.
    pub fn is_crowded(&self) -> bool {
        self.tables.get(&self.era).is_some_and(|tables| entries(tables) > MOST_TABLE_ENTRIES)
    }

    /// The frames of one checkpoint, and whether new tables come after them.
    pub fn push(&mut self, frames: Vec<Frame>, ends_era: bool) {
        let mut tick = Tick { era: self.era, ..Tick::default() };
        frames.into_iter().for_each(|frame| self.take_in(frame, &mut tick));
        self.gains = vec![0; self.counters.len()];
        for row in &tick.counts.rows {
            let before = self.readings.insert((row.scope, row.counter), row.reading).unwrap_or_default();
            self.gains[row.counter as usize] +=
                i128::from(row.reading.estimate()) - i128::from(before.estimate());
        }
        let previous_ns = self.ticks.back().map_or(0, |last| last.counts.elapsed_ns);
        self.latest_interval_ns = tick.counts.elapsed_ns - previous_ns;
        self.items += tick.items();
        self.ticks.push_back(tick);
        if ends_era {
            self.era += 1;
            let has_row = |pid, tid| {
                self.readings
                    .range((Scope::Thread(pid, tid), 0)..=(Scope::Thread(pid, tid), u32::MAX))
                    .next()
                    .is_some()
            };
            self.thread_names.retain(|(pid, tid), _| has_row(*pid, *tid));
        }
        self.forget();
    }

    fn take_in(&mut self, frame: Frame, tick: &mut Tick) {
        match frame {
            Frame::Profile(new) => {
                self.thread_names
                    .extend(new.threads.iter().map(|thread| ((thread.pid, thread.tid), thread.name.clone())));
                let tables = self.tables.entry(self.era).or_default();
                tables.threads.extend(new.threads);
                tables.modules.extend(new.modules);
                tables.locations.extend(new.locations);
                tables.nodes.extend(new.nodes);
                tick.samples = new.samples;
                tick.samples.shrink_to_fit();
            }
            Frame::Counts(mut counts) => {
                counts
                    .withdrawn
                    .drain(..)
                    .for_each(|(place, missing)| self.counters[place as usize].source = Err(missing));
                tick.counts = counts;
            }
            Frame::Regions(regions) => {
                tick.placed = regions.samples().collect();
                tick.regions = regions.totals;
                self.region_names.extend(regions.names);
                self.region_counters = regions.counters.or(self.region_counters.take());
            }
            Frame::Spans(spans) => {
                (tick.spans, self.open_spans, tick.spans_left_out) = (spans.ended, spans.open, spans.left_out)
            }
            Frame::Suspensions(suspensions) => tick.suspensions = suspensions,
            Frame::Waits(waits) => tick.waits = waits,
            Frame::Births(births) => tick.births = Some(births),
            Frame::Ranks(ranks) => {
                self.ranks.extend(ranks);
                while self.ranks.len() > perftap_common::control::MAX_AGENTS {
                    self.ranks.pop_first();
                }
            }
            Frame::Caveat(text) => self.caveats.push(text),
            Frame::Begin(_) | Frame::End(_) | Frame::Clock(_) | Frame::Cause(_) | Frame::MachineTime(_) => {}
        }
    }

    /// Keeps the fewest ticks that cover the length, and always the latest.
    fn forget(&mut self) {
        let now_ns = self.ticks.back().map_or(0, |last| last.counts.elapsed_ns);
        while let [oldest, _, ..] = self.ticks.iter().take(2).collect::<Vec<_>>()[..] {
            let is_old = now_ns - oldest.counts.elapsed_ns >= self.length_ns;
            if !is_old && self.items + self.tables.values().map(entries).sum::<usize>() <= MOST_ITEMS {
                break;
            }
            self.is_cut_short = !is_old;
            self.base.add(oldest);
            self.items -= oldest.items();
            self.ticks.pop_front();
            let era = self.ticks[0].era;
            self.tables.retain(|other, _| *other >= era);
        }
    }

    pub fn latest_interval_ns(&self) -> u64 {
        self.latest_interval_ns
    }

    /// A counter over the latest interval, scaled to one second; or what is held now.
    pub fn latest(&self, name: &str) -> Option<f64> {
        if name == SECONDS {
            return Some(1.0);
        }
        let place =
            self.counters.iter().position(|counter| counter.name == name && counter.source.is_ok())?;
        Some(match self.counters[place].unit {
            Unit::BytesHeld => held(&self.readings, place as u32) as f64,
            _ => (*self.gains.get(place)?).max(0) as f64 * 1e9 / self.latest_interval_ns as f64,
        })
    }
}

fn held(readings: &BTreeMap<(Scope, u32), Reading>, place: u32) -> u64 {
    readings.iter().filter(|((_, counter), _)| *counter == place).map(|(_, reading)| reading.value).sum()
}

#[cfg(test)]
mod tests {
    use perftap_common::process::ProcessId;
    use perftap_common::recording::frame::{Location, Node, Row, Source, Thread};
    use perftap_common::recording::part::Part;
    use perftap_common::recording::{WindowNumber, codec};

    use super::*;
    use crate::kernel::Count;

    const SECOND: u64 = 1_000_000_000;

    fn begin() -> Begin {
        let process = ProcessId { pid: Pid(1), started: 0 };
        Begin {
            session: String::new(),
            window: WindowNumber(1),
            label: None,
            host: String::new(),
            process,
            writer: process,
            rank: None,
            start_unix_ns: 0,
            joined_late: false,
            counters: vec![Counter { name: "faults".into(), unit: Unit::Events, source: Ok(Source::Perf) }],
            sampling: None,
            metrics: Vec::new(),
            is_per_cpu: false,
            start_span_ns: 0,
        }
    }

    /// Each second has its own number of faults, and `samples` in a function of its own with as many stacks.
    fn record(seconds: u64, length: u64, samples: u32) -> (History, u64, Part) {
        let (mut history, mut in_era) = (History::new(&begin(), length * SECOND), 0);
        for second in 1..=seconds {
            let sample = |n| Sample {
                after_us: 1_000_000 / u64::from(samples),
                thread: 0,
                cpu: 0,
                node: in_era * samples + n,
                whole: true,
                weight: 0,
            };
            let profile = Profile {
                threads: Vec::from_iter((in_era == 0).then(|| Thread {
                    pid: Pid(1),
                    tid: Tid(1),
                    name: "job".into(),
                })),
                locations: vec![Location::Jit(second.to_string())],
                nodes: vec![Node { caller_distance: 0, location: in_era }; samples as usize],
                samples: (0..samples).map(sample).collect(),
                ..Profile::default()
            };
            let row = Row {
                scope: Scope::Thread(Pid(1), Tid(1)),
                counter: 0,
                reading: Reading::exact((1..=second).sum()),
            };
            let counts = Counts { elapsed_ns: second * SECOND, rows: vec![row], ..Counts::default() };
            let is_crowded = history.is_crowded();
            history.push(vec![Frame::Profile(profile), Frame::Counts(counts)], is_crowded);
            in_era = if is_crowded { 0 } else { in_era + 1 };
        }
        let (skipped_ns, part) = replayed(&history);
        (history, skipped_ns, part)
    }

    fn replayed(history: &History) -> (u64, Part) {
        let ((skipped_ns, frames), mut file) = (history.replay(), codec::header());
        [Frame::Begin(Box::new(begin()))].iter().chain(&frames).for_each(|frame| frame.append_to(&mut file));
        (skipped_ns, Part::read(&file).unwrap())
    }

    #[test]
    fn the_latest_stretch_is_a_recording_of_its_own() {
        let (history, skipped_ns, part) = record(100, 3, 2);
        assert_eq!((skipped_ns, part.elapsed_ns, part.flaw), (97 * SECOND, Some(3 * SECOND), None));
        assert_eq!(part.readings.values().collect::<Vec<_>>(), [&Reading::exact(98 + 99 + 100)]);
        assert_eq!(part.profile.locations, ["98", "99", "100"].map(|name| Location::Jit(name.into())));
        assert_eq!(
            part.profile.samples.iter().map(|sample| sample.after_us).collect::<Vec<_>>(),
            [500_000; 6]
        );
        assert_eq!(history.latest("faults"), Some(100.0));
    }

    #[test]
    fn memory_is_bounded_however_many_stacks_there_are() {
        let (history, skipped_ns, part) = record(30, 3600, 50_000);
        assert!(
            history.era > 1
                && history.items + history.tables.values().map(entries).sum::<usize>() <= MOST_ITEMS
        );
        let kept = skipped_ns / SECOND + 1..=30;
        assert_eq!(
            part.profile.locations,
            kept.map(|second| Location::Jit(second.to_string())).collect::<Vec<_>>()
        );
        assert!(part.caveats[0].contains("holds only"));
    }

    #[test]
    fn a_stretch_is_scaled_by_its_own_share_of_the_pmu() {
        // A thousand events a second. The counter has a slot to itself, and in the last second for a quarter.
        let mut history = History::new(&begin(), SECOND);
        for second in 1..=100 {
            let running_ns = (second * SECOND).min(99 * SECOND + SECOND / 4);
            let count = Count { value: running_ns / 1_000_000, enabled_ns: second * SECOND, running_ns };
            let reading = count.since(Count::default(), true);
            let rows = vec![Row { scope: Scope::Thread(Pid(1), Tid(1)), counter: 0, reading }];
            let counts = Counts { elapsed_ns: second * SECOND, rows, ..Counts::default() };
            history.push(vec![Frame::Counts(counts)], false);
        }
        let estimates: Vec<u64> = replayed(&history).1.readings.values().map(|r| r.estimate()).collect();
        assert_eq!(estimates, [1000]);
    }
}
