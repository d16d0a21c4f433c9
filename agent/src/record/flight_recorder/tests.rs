//! Tests of what the flight recorder retains and replays, on frames that are made by hand.

use perftap_common::metric::{PEAK_RSS, RSS};
use perftap_common::process::{Pid, ProcessId, Tid};
use perftap_common::recording::frame::{
    Begin, Counter, Counts, Frame, Location, Profile, Reading, Row, Sample, Scope, Source, StackNode,
    ThreadEntry, Unit,
};
use perftap_common::recording::window_file::WindowFile;
use perftap_common::recording::{WindowNumber, codec};

use super::history::{History, MAX_ITEMS, Replayed};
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

/// Records one checkpoint a second. Second N has N faults, and `samples` distinct stacks in a function
/// named N.
fn record(seconds: u64, length: u64, samples: u32) -> (History, u64, WindowFile) {
    let (mut history, mut in_generation) = (History::new(begin().counters, length * SECOND), 0);
    for second in 1..=seconds {
        let sample = |n| Sample {
            after_us: 1_000_000 / u64::from(samples),
            thread: 0,
            cpu: 0,
            node: in_generation * samples + n,
            whole: true,
            weight: 0,
        };
        let profile = Profile {
            threads: Vec::from_iter((in_generation == 0).then(|| ThreadEntry {
                pid: Pid(1),
                tid: Tid(1),
                name: "job".into(),
            })),
            locations: vec![Location::Jit(second.to_string())],
            nodes: vec![StackNode { caller_distance: 0, location: in_generation }; samples as usize],
            samples: (0..samples).map(sample).collect(),
            ..Profile::default()
        };
        let row = Row {
            scope: Scope::Thread(Pid(1), Tid(1)),
            counter: 0,
            reading: Reading::exact((1..=second).sum()),
        };
        let counts = Counts { elapsed_ns: second * SECOND, rows: vec![row], ..Counts::default() };
        let are_tables_full = history.are_tables_full();
        history.push(vec![Frame::Profile(profile), Frame::Counts(counts)], are_tables_full);
        in_generation = if are_tables_full { 0 } else { in_generation + 1 };
    }
    let (skipped_ns, contents) = replayed(&history);
    (history, skipped_ns, contents)
}

fn replayed(history: &History) -> (u64, WindowFile) {
    let Replayed { skipped_ns, frames } = history.replay();
    let mut file = codec::header();
    for frame in [Frame::Begin(Box::new(Begin { counters: history.counters().to_vec(), ..begin() }))]
        .iter()
        .chain(&frames)
    {
        frame.append_to(&mut file);
    }
    (skipped_ns, WindowFile::read(&file).unwrap())
}

#[test]
fn the_latest_checkpoints_are_a_window_file_of_their_own() {
    let (history, skipped_ns, contents) = record(100, 3, 2);
    assert_eq!((skipped_ns, contents.elapsed_ns, contents.flaw), (97 * SECOND, Some(3 * SECOND), None));
    assert_eq!(contents.readings.values().collect::<Vec<_>>(), [&Reading::exact(98 + 99 + 100)]);
    assert_eq!(contents.profile.locations, ["98", "99", "100"].map(|name| Location::Jit(name.into())));
    assert_eq!(
        contents.profile.samples.iter().map(|sample| sample.after_us).collect::<Vec<_>>(),
        [500_000; 6]
    );
    assert_eq!(history.latest("faults"), Some(100.0));
}

#[test]
fn memory_is_bounded_however_many_stacks_there_are() {
    let (history, skipped_ns, contents) = record(30, 3600, 50_000);
    assert!(history.generation() > 1 && history.items() <= MAX_ITEMS);
    let kept = skipped_ns / SECOND + 1..=30;
    assert_eq!(
        contents.profile.locations,
        kept.map(|second| Location::Jit(second.to_string())).collect::<Vec<_>>()
    );
    assert!(contents.caveats[0].contains("holds only"));
}

#[test]
fn a_replay_is_scaled_by_its_own_share_of_the_pmu() {
    // There are 1000 events a second. The counter runs all the time, but for only a quarter of the last
    // second.
    let mut history = History::new(begin().counters, SECOND);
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

#[test]
fn a_replay_has_what_was_held_and_a_peak_of_its_own() {
    let counter =
        |name: &str| Counter { name: name.into(), unit: Unit::BytesHeld, source: Ok(Source::Procfs) };
    let mut history = History::new(vec![counter(PEAK_RSS), counter(RSS)], 4 * SECOND);
    let row = |counter, value| Row { scope: Scope::Process(Pid(1)), counter, reading: Reading::exact(value) };
    // A checkpoint has only the rows that have changed.
    let checkpoints = [
        vec![row(0, 900), row(1, 900)],
        vec![row(1, 30)],
        vec![],
        vec![row(1, 230)],
        vec![],
        vec![row(1, 20)],
    ];
    for (second, rows) in (1..).zip(checkpoints) {
        history.push(
            vec![Frame::Counts(Counts { elapsed_ns: second * SECOND, rows, ..Counts::default() })],
            false,
        );
    }
    let series: Vec<Vec<u64>> = replayed(&history).1.series.into_iter().map(|(_, totals)| totals).collect();
    assert_eq!(series, [[30, 30], [230, 230], [230, 230], [230, 20]]);
    assert_eq!([history.latest(PEAK_RSS), history.latest(RSS)], [Some(20.0); 2]);
}
