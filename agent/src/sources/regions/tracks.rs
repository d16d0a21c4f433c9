//! Which regions a thread was in at the time of a sample. Pure.

use std::collections::{BTreeMap, HashMap, VecDeque};

use perftap_common::process::Tid;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Place {
    #[default]
    Outside,
    In(u32),
    /// The steps that would tell were overwritten before they were read.
    Unknown,
}

#[derive(Default)]
struct Track {
    place: Place,
    ahead: VecDeque<(u64, Place)>,
}

impl Track {
    fn advance(&mut self, time_ns: u64) -> Place {
        while let Some((_, place)) = self.ahead.front().filter(|(at_ns, _)| *at_ns <= time_ns) {
            self.place = *place;
            self.ahead.pop_front();
        }
        self.place
    }
}

/// A thread has a track for its own sheet, and one for each range that it has started.
#[derive(Default)]
pub struct Tracks(HashMap<Tid, BTreeMap<u64, Track>>);

impl Tracks {
    /// Steps come in order of time.
    pub fn extend(&mut self, tid: Tid, sheet: u64, steps: impl IntoIterator<Item = (u64, Place)>) {
        self.0.entry(tid).or_default().entry(sheet).or_default().ahead.extend(steps);
    }

    /// A thread's samples come in order of time.
    pub fn places(&mut self, tid: Tid, time_ns: u64) -> impl Iterator<Item = Place> {
        self.0
            .get_mut(&tid)
            .into_iter()
            .flat_map(BTreeMap::values_mut)
            .map(move |track| track.advance(time_ns))
    }

    /// For when no sample from before `time_ns` is still to come.
    pub fn forget_until(&mut self, time_ns: u64) {
        self.0.retain(|_, tracks| {
            tracks.retain(|_, track| track.advance(time_ns) != Place::Outside || !track.ahead.is_empty());
            !tracks.is_empty()
        });
    }
}
