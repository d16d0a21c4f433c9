//! Property tests of the recording's reader.

use perftap_common::process::{Pid, ProcessId, Tid};
use perftap_common::recording::WindowNumber;
use perftap_common::recording::codec::{self, Flaw};
use perftap_common::recording::frame::*;
use perftap_common::recording::part::Part;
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

/// Frames that refer only to what they bring themselves, or with `reach` also to what may not exist.
fn frame(reach: u32) -> impl Strategy<Value = Frame> {
    let profile = (0..=reach, 0..=reach, 0..=reach, 0..=reach, any::<u64>()).prop_map(
        |(distance, location, thread, node, after_us)| {
            Frame::Profile(Profile {
                threads: vec![Thread { pid: Pid(41), tid: Tid(41), name: "job".into() }],
                modules: vec![],
                locations: vec![Location::Unknown],
                nodes: vec![Node { caller_distance: distance, location }],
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

fn file(frames: &[Frame]) -> Vec<u8> {
    let mut file = codec::header();
    [begin()].iter().chain(frames).for_each(|frame| frame.append_to(&mut file));
    file
}

/// What a reader should make of the frames that lie wholly before `offset`.
fn before(frames: &[Frame], offset: usize) -> Option<Part> {
    let whole = (0..=frames.len()).rev().find(|count| file(&frames[..*count]).len() <= offset)?;
    Part::read(&file(&frames[..whole])).ok()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn everything_that_is_written_is_read(frames in vec(frame(0), 0..12)) {
        let part = Part::read(&file(&frames)).unwrap();
        let samples = frames.iter().filter_map(|frame| if let Frame::Profile(p) = frame { Some(p.samples[0]) } else { None });
        let last_count = frames.iter().rev().find_map(|frame| if let Frame::Counts(c) = frame { Some(c.elapsed_ns) } else { None });
        prop_assert_eq!(&part.profile.samples, &samples.collect::<Vec<_>>());
        prop_assert_eq!(part.readings.values().next().map(|reading| reading.value), last_count);
        prop_assert_eq!(part.ending.is_some(), matches!(frames.last(), Some(Frame::End(_))));
        prop_assert_eq!(part.flaw, None);
    }

    #[test]
    fn a_file_that_is_cut_anywhere_keeps_every_frame_before_the_cut(frames in vec(frame(0), 0..12), cut: Index) {
        let file = file(&frames);
        let cut = cut.index(file.len());
        let part = Part::read(&file[..cut]).ok();
        prop_assert!(part.iter().all(|part| !matches!(part.flaw, Some(Flaw::Damaged { .. }))), "a cut is no damage");
        prop_assert_eq!(part.map(|part| Part { flaw: None, ..part }), before(&frames, cut));
    }

    #[test]
    fn a_flipped_bit_is_noticed_and_spoils_nothing_before_it(frames in vec(frame(0), 0..12), at: Index, bit in 0..8_u8) {
        let mut file = file(&frames);
        let at = at.index(file.len());
        file[at] ^= 1_u8 << bit;
        let part = Part::read(&file).ok();
        prop_assert!(part.iter().all(|part| part.flaw.is_some()));
        prop_assert_eq!(part.map(|part| Part { flaw: None, ..part }), before(&frames, at));
    }

    #[test]
    fn a_kind_of_frame_from_a_later_version_is_passed_over(frames in vec(frame(0), 0..12), kind in 15_u8.., payload: Vec<u8>) {
        let mut with_news = file(&[]);
        for frame in &frames {
            codec::append(&mut with_news, kind, &payload);
            frame.append_to(&mut with_news);
        }
        prop_assert_eq!(Part::read(&with_news), Part::read(&file(&frames)));
    }

    #[test]
    fn nothing_that_is_read_refers_to_what_is_not_there(frames in vec(frame(3), 0..12)) {
        let part = Part::read(&file(&frames)).unwrap();
        for sample in &part.profile.samples {
            prop_assert!((sample.thread as usize) < part.profile.threads.len());
            prop_assert!(part.profile.stack(sample.node).all(|location| (location as usize) < part.profile.locations.len()));
        }
        prop_assert!(part.readings.keys().all(|(_, counter)| *counter == 0));
    }
}
