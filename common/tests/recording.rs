//! Property tests of the reader of window files.

use perftap_common::process::{Pid, ProcessId, Tid};
use perftap_common::recording::WindowNumber;
use perftap_common::recording::codec::{self, Flaw};
use perftap_common::recording::frame::*;
use perftap_common::recording::window_file::WindowFile;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

fn begin() -> Frame {
    let process = ProcessId { pid: Pid(41), started: 9 };
    Frame::Begin(Box::new(Begin {
        session: "demo".into(),
        window: WindowNumber(1),
        label: None,
        host: "n1".into(),
        process,
        writer: process,
        rank: None,
        start_unix_ns: 1,
        joined_late: false,
        counters: vec![Counter { name: "page-faults".into(), unit: Unit::Events, source: Ok(Source::Perf) }],
        sampling: None,
        metrics: vec![],
        is_per_cpu: false,
        start_span_ns: 0,
    }))
}

/// Generates frames whose references are at most `reach`. With 0 they are all valid.
fn frame(reach: u32) -> impl Strategy<Value = Frame> {
    let profile = (0..=reach, 0..=reach, 0..=reach, 0..=reach, any::<u64>()).prop_map(
        |(distance, location, thread, node, after_us)| {
            Frame::Profile(Profile {
                threads: vec![ThreadEntry { pid: Pid(41), tid: Tid(41), name: "job".into() }],
                modules: vec![],
                locations: vec![Location::Unknown],
                nodes: vec![StackNode { caller_distance: distance, location }],
                samples: vec![Sample { after_us, thread, cpu: 0, node, whole: true, weight: 0 }],
            })
        },
    );
    let counts = (0..=reach, any::<u64>()).prop_map(|(counter, value)| {
        let rows = vec![Row { scope: Scope::Process(Pid(41)), counter, reading: Reading::exact(value) }];
        Frame::Counts(Counts { elapsed_ns: value, rows, ..Counts::default() })
    });
    prop_oneof![profile, counts, ".{0,9}".prop_map(Frame::Caveat), Just(Frame::End(Ending::Suspended))]
}

/// Encodes a window file that has `frames` after its first.
fn file(frames: &[Frame]) -> Vec<u8> {
    let mut file = codec::header();
    for frame in [begin()].iter().chain(frames) {
        frame.append_to(&mut file);
    }
    file
}

/// Reads only those frames that end at or before `offset`.
fn before(frames: &[Frame], offset: usize) -> Option<WindowFile> {
    let whole = (0..=frames.len()).rev().find(|count| file(&frames[..*count]).len() <= offset)?;
    WindowFile::read(&file(&frames[..whole])).ok()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn everything_that_is_written_is_read(frames in vec(frame(0), 0..12)) {
        let contents = WindowFile::read(&file(&frames)).unwrap();
        let samples = frames.iter().filter_map(|frame| if let Frame::Profile(p) = frame { Some(p.samples[0]) } else { None });
        let last_count = frames.iter().rev().find_map(|frame| if let Frame::Counts(c) = frame { Some(c.elapsed_ns) } else { None });
        prop_assert_eq!(&contents.profile.samples, &samples.collect::<Vec<_>>());
        prop_assert_eq!(contents.readings.values().next().map(|reading| reading.value), last_count);
        prop_assert_eq!(contents.ending.is_some(), matches!(frames.last(), Some(Frame::End(_))));
        prop_assert_eq!(contents.flaw, None);
    }

    #[test]
    fn a_file_that_is_cut_anywhere_keeps_every_frame_before_the_cut(frames in vec(frame(0), 0..12), cut: Index) {
        let file = file(&frames);
        let cut = cut.index(file.len());
        let contents = WindowFile::read(&file[..cut]).ok();
        prop_assert!(contents.iter().all(|contents| !matches!(contents.flaw, Some(Flaw::Damaged { .. }))), "a cut is no damage");
        prop_assert_eq!(contents.map(|contents| WindowFile { flaw: None, ..contents }), before(&frames, cut));
    }

    #[test]
    fn a_flipped_bit_is_noticed_and_spoils_nothing_before_it(frames in vec(frame(0), 0..12), at: Index, bit in 0..8_u8) {
        let mut file = file(&frames);
        let at = at.index(file.len());
        file[at] ^= 1_u8 << bit;
        let contents = WindowFile::read(&file).ok();
        prop_assert!(contents.iter().all(|contents| contents.flaw.is_some()));
        prop_assert_eq!(contents.map(|contents| WindowFile { flaw: None, ..contents }), before(&frames, at));
    }

    #[test]
    fn a_kind_of_frame_from_a_later_version_is_skipped(frames in vec(frame(0), 0..12), kind in 100_u8.., payload: Vec<u8>) {
        let mut with_unknown_kinds = file(&[]);
        for frame in &frames {
            codec::append(&mut with_unknown_kinds, kind, &payload);
            frame.append_to(&mut with_unknown_kinds);
        }
        prop_assert_eq!(WindowFile::read(&with_unknown_kinds), WindowFile::read(&file(&frames)));
    }

    #[test]
    fn nothing_that_is_read_refers_to_what_is_not_there(frames in vec(frame(3), 0..12)) {
        let contents = WindowFile::read(&file(&frames)).unwrap();
        for sample in &contents.profile.samples {
            prop_assert!((sample.thread as usize) < contents.profile.threads.len());
            prop_assert!(contents.profile.stack(sample.node).all(|location| (location as usize) < contents.profile.locations.len()));
        }
        prop_assert!(contents.readings.keys().all(|(_, counter)| *counter == 0));
    }
}

/// The name is what an agent of the first release wrote when it was asked for `faults:D`.
#[test]
fn an_event_that_an_old_agent_did_not_understand_is_missing_under_its_own_name() {
    let Frame::Begin(mut begin) = begin() else { unreachable!() };
    begin.counters[0].name =
        "page-faults:D (needs a newer agent); 1/config=2,config1=0,config2=0,bp_type=0,name='page-faults:D'/D".into();
    let mut file = codec::header();
    Frame::Begin(begin).append_to(&mut file);
    let Counter { name, source, .. } = WindowFile::read(&file).unwrap().begin.counters.remove(0);
    assert_eq!(name, "page-faults:D");
    assert!(source.unwrap_err().why.contains("older perftap"));
}
