//! Finds the regions that a thread was in at the time of a sample. This does no I/O.
//!
//! A timeline is the sequence of positions of one buffer. A thread has one for its own region stack, and
//! one for each range that it has started.

use std::collections::{BTreeMap, HashMap, VecDeque};

use perftap_common::process::Tid;

use super::tree::ResolvedPath;
use crate::sources::regions::shared::protocol::BufferId;

/// The innermost open region of a buffer at some time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Position {
    #[default]
    Outside,
    In(u32),
    /// The transitions that would tell were overwritten before they were read, or never logged.
    Unknown,
}

impl From<ResolvedPath> for Position {
    fn from(path: ResolvedPath) -> Self {
        path.region.map_or(Self::Outside, Self::In)
    }
}

/// The position that a buffer has from some time on.
#[derive(Clone, Copy)]
pub struct PositionChange {
    pub time_ns: u64,
    pub position: Position,
}

#[derive(Default)]
struct Timeline {
    position: Position,
    /// The changes that are later than the last sample.
    upcoming: VecDeque<PositionChange>,
}

impl Timeline {
    fn advance_to(&mut self, time_ns: u64) -> Position {
        while let Some(change) = self.upcoming.front()
            && change.time_ns <= time_ns
        {
            self.position = change.position;
            self.upcoming.pop_front();
        }
        self.position
    }
}

#[derive(Default)]
pub struct Timelines(HashMap<Tid, BTreeMap<BufferId, Timeline>>);

impl Timelines {
    /// Appends to a buffer's timeline. The changes must come in order of time.
    pub fn extend(&mut self, tid: Tid, buffer: BufferId, changes: impl IntoIterator<Item = PositionChange>) {
        self.0.entry(tid).or_default().entry(buffer).or_default().upcoming.extend(changes);
    }

    /// Returns the position of each of a thread's buffers. For one thread, `time_ns` must never decrease.
    pub fn positions_at(&mut self, tid: Tid, time_ns: u64) -> impl Iterator<Item = Position> {
        let timelines = self.0.get_mut(&tid).into_iter().flat_map(BTreeMap::values_mut);
        timelines.map(move |timeline| timeline.advance_to(time_ns))
    }

    /// Frees what only a sample from before `time_ns` would need.
    pub fn discard_before(&mut self, time_ns: u64) {
        self.0.retain(|_, timelines| {
            timelines.retain(|_, timeline| {
                timeline.advance_to(time_ns) != Position::Outside || !timeline.upcoming.is_empty()
            });
            !timelines.is_empty()
        });
    }
}
