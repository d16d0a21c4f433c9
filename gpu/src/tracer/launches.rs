//! Remembers recent calls until their work has come, and finds those whose work never does. This file does no I/O.
//!
//! A launch is *settled* once it has some work, needs none, or has been given up as lost.

use std::collections::VecDeque;
use std::ops::Range;

use foldhash::HashMap;
use perftap_common::recording::gpu_trace::Unseen;

/// This many settled launches are kept, since the kernels of a graph keep coming after its first.
const MAX_SETTLED: usize = 1 << 15;

/// A launch is lost if it has no work after this long though a later one has, or if this many later ones are waiting.
const MAX_WAIT_NS: u64 = 10_000_000_000;
const MAX_UNSETTLED: usize = 1 << 18;

pub struct Launch {
    pub id: u64,
    pub site: u32,
    pub is_wait: bool,
    pub times_ns: Range<u64>,
    /// The serial of its stack, if that was sent.
    pub serial: Option<u32>,
    pub awaits_work: bool,
    /// The start of its first work, or 0.
    pub work_start_ns: u64,
}

#[derive(Default)]
pub struct Launches {
    /// These are in the order in which they have ended.
    recent: VecDeque<Launch>,
    /// The number of launches that have been dropped from the front.
    dropped: usize,
    /// The position of each launch, counting the dropped ones.
    positions: HashMap<u64, usize>,
    /// The number of launches at the front that are settled.
    settled: usize,
    /// The position after the last launch that has got work.
    answered_until: usize,
    pub lost: u64,
}

impl Launches {
    pub fn add(&mut self, launch: Launch) {
        self.positions.insert(launch.id, self.dropped + self.recent.len());
        self.recent.push_back(launch);
    }

    pub fn get(&self, id: u64) -> Option<&Launch> {
        self.recent.get(self.positions.get(&id)? - self.dropped)
    }

    /// Notes that a launch has got work, which has begun at `start_ns` unless that is 0.
    pub fn answer(&mut self, id: u64, start_ns: u64) -> Option<&Launch> {
        let position = *self.positions.get(&id)?;
        self.answered_until = self.answered_until.max(position + 1);
        let launch = &mut self.recent[position - self.dropped];
        launch.awaits_work = false;
        if launch.work_start_ns == 0 {
            launch.work_start_ns = start_ns;
        }
        Some(launch)
    }

    /// Returns when the oldest launch that awaits its work began.
    pub fn oldest_unsettled_ns(&mut self) -> Option<u64> {
        while self.recent.get(self.settled).is_some_and(|launch| !launch.awaits_work) {
            self.settled += 1;
        }
        while self.settled > MAX_SETTLED
            && let Some(oldest) = self.recent.pop_front()
        {
            // An id can have been used again.
            if self.positions.get(&oldest.id) == Some(&self.dropped) {
                self.positions.remove(&oldest.id);
            }
            (self.dropped, self.settled) = (self.dropped + 1, self.settled - 1);
        }
        Some(self.recent.get(self.settled)?.times_ns.start)
    }

    /// Gives up the launches that have waited for too long, or with `is_last` all that still wait. Their work may have
    /// run at any time until that of a later launch began.
    pub fn give_up(&mut self, now_ns: u64, stop_ns: u64, is_last: bool, unseen: &mut Vec<Unseen>) {
        // The position of the next launch whose work has begun, which is searched for only once for a run of lost ones.
        let mut next_seen = 0;
        while let Some(start_ns) = self.oldest_unsettled_ns() {
            let position = self.dropped + self.settled;
            let is_overtaken =
                position < self.answered_until && now_ns.saturating_sub(start_ns) > MAX_WAIT_NS;
            if !is_last && !is_overtaken && self.recent.len() - self.settled <= MAX_UNSETTLED {
                return;
            }
            self.recent[self.settled].awaits_work = false;
            if start_ns >= stop_ns {
                continue;
            }
            self.lost += 1;
            next_seen = next_seen.max(position);
            while self.recent.get(next_seen - self.dropped).is_some_and(|later| later.work_start_ns == 0) {
                next_seen += 1;
            }
            let end_ns =
                self.recent.get(next_seen - self.dropped).map_or(now_ns, |later| later.work_start_ns);
            match unseen.last_mut().filter(|last| last.device.is_none() && last.end_ns == end_ns) {
                Some(last) => last.start_ns = last.start_ns.min(start_ns),
                None => unseen.push(Unseen { device: None, start_ns, end_ns }),
            }
        }
    }
}
