//! Moves memory between threads, so that each has the rings that `ring_sizes` gives it.
//!
//! Replacing a ring interrupts its thread. So a ring grows only for a busy thread, and shrinks only when
//! another thread needs the memory.

use perftap_common::clock;

use super::table::{MAX_WATCHED_THREADS, Thread, ThreadState, ThreadTable};
use crate::perf::event_ring::EventRing;
use crate::perf::ring_sizes::SampleRingSizes;

/// One round of moving memory. Indexes of threads stay valid throughout.
pub struct Balancing<'a> {
    table: &'a mut ThreadTable,
    tracker_bytes: usize,
    sizes: SampleRingSizes,
    /// The threads whose sample rings are larger than their due.
    oversized: Vec<usize>,
    /// The quiet threads, which lose their rings if a busy thread could otherwise have none.
    evictable: Vec<usize>,
    may_have_large_trackers: bool,
    /// Whether samplers have been opened. Only that ends a round at its deadline, so that each makes progress.
    has_opened: bool,
    /// Whether some thread has lost its tracker, if only for a moment.
    pub has_closed_tracker: bool,
}

impl<'a> Balancing<'a> {
    pub fn new(table: &'a mut ThreadTable) -> Self {
        let count = |state| table.threads.iter().filter(|thread| thread.state == state).count();
        let busy = count(ThreadState::Busy).min(MAX_WATCHED_THREADS);
        let quiet = count(ThreadState::Quiet).min(MAX_WATCHED_THREADS - busy);
        let demand = table.demand;
        let tracker_bytes =
            demand.tracker_ring_bytes(table.budget, busy + quiet, table.watched, table.locked_by_trackers);
        let future_trackers =
            (busy + quiet).saturating_sub(table.watched) * (tracker_bytes + demand.page_bytes);
        let available = table.budget.saturating_sub(table.locked_by_trackers + future_trackers);
        let sizes = demand.sample_ring_sizes(available, busy, quiet);

        let mut round = Self {
            table,
            tracker_bytes,
            sizes,
            oversized: Vec::new(),
            evictable: Vec::new(),
            may_have_large_trackers: true,
            has_opened: false,
            has_closed_tracker: false,
        };
        for (index, thread) in round.table.threads.iter().enumerate() {
            if thread.state != ThreadState::Ended && thread.sample_ring_bytes() > round.due_of(thread) {
                round.oversized.push(index);
            }
            if thread.state == ThreadState::Quiet && thread.tracker.is_some() {
                round.evictable.push(index);
            }
        }
        round
    }

    pub fn thread(&self, index: usize) -> &Thread {
        &self.table.threads[index]
    }

    /// Empties all rings without reading them.
    pub fn discard_records(&mut self) {
        for ring in self.table.threads.iter_mut().flat_map(Thread::rings_mut) {
            ring.discard();
        }
    }

    fn due_of(&self, thread: &Thread) -> usize {
        if thread.state == ThreadState::Busy { self.sizes.busy } else { self.sizes.quiet }
    }

    /// Gives a thread a tracker, if there is room for that and for the smallest samplers.
    pub fn watch(&mut self, index: usize) {
        let demand = self.table.demand;
        let beside_tracker = demand.page_bytes + demand.locked_by_smallest_samplers();
        // A few unread samples matter less than a thread with no rings.
        self.shrink_others(self.tracker_bytes + beside_tracker, |_| true);
        let has_room = |table: &ThreadTable| {
            table.free_bytes() >= demand.page_bytes + beside_tracker && table.watched < MAX_WATCHED_THREADS
        };
        while !has_room(self.table) {
            if self.may_have_large_trackers && self.table.watched < MAX_WATCHED_THREADS {
                self.may_have_large_trackers = self.shrink_largest_tracker();
                continue;
            }
            let is_worth_eviction = self.thread(index).state == ThreadState::Busy;
            let Some(quiet) = self.evictable.pop_if(|_| is_worth_eviction) else { return };
            self.table.close_rings(quiet);
            self.has_closed_tracker = true;
        }
        let mut bytes = self.tracker_bytes;
        while bytes + beside_tracker > self.table.free_bytes() {
            bytes /= 2;
        }
        self.table.open_tracker(index, bytes);
    }

    /// Replaces the largest tracker with one of a single page. Returns false if there is no larger one.
    fn shrink_largest_tracker(&mut self) -> bool {
        let least = self.table.demand.page_bytes;
        let bytes_of = |thread: &Thread| match &thread.tracker {
            Some(ring) if thread.state != ThreadState::Ended => ring.capacity(),
            _ => 0,
        };
        let largest = self.table.threads.iter().map(bytes_of).enumerate().max_by_key(|(_, bytes)| *bytes);
        let Some((index, _)) = largest.filter(|(_, bytes)| *bytes > least) else { return false };
        self.table.open_tracker(index, least);
        self.has_closed_tracker = true;
        true
    }

    /// Gives a watched thread the samplers that are its due, or the largest that fit. Returns false if that
    /// must wait, because some ring has unread samples.
    pub fn sample(&mut self, index: usize) -> bool {
        let (demand, thread) = (self.table.demand, self.thread(index));
        let (present, mut bytes) = (thread.sample_ring_bytes(), self.due_of(thread));
        let may_grow =
            thread.state == ThreadState::Busy || (thread.state == ThreadState::Quiet && present == 0);
        if demand.sample_rings == 0 || thread.tracker.is_none() || !may_grow || present >= bytes {
            return true;
        }
        if !thread.can_be_resized() {
            return false;
        }
        let own = demand.locked_by_samplers(present.max(demand.min_sample_ring_bytes()));
        let has_shrunk_all =
            self.shrink_others(demand.locked_by_samplers(bytes) - own, Thread::can_be_resized);
        while bytes > 0 && demand.locked_by_samplers(bytes) > self.table.free_bytes() + own {
            bytes /= 2;
        }
        if bytes > present && bytes >= demand.min_sample_ring_bytes() {
            self.table.open_samplers(index, bytes);
            self.has_opened = true;
        }
        has_shrunk_all
    }

    /// Shrinks oversized rings until `needed` bytes are free. Returns false if it had to pass over one.
    fn shrink_others(&mut self, needed: usize, may_shrink: fn(&Thread) -> bool) -> bool {
        while self.table.free_bytes() < needed {
            let threads = &self.table.threads;
            let Some(position) = self.oversized.iter().rposition(|index| may_shrink(&threads[*index])) else {
                return self.oversized.is_empty();
            };
            let index = self.oversized.swap_remove(position);
            if self.thread(index).tracker.is_some() {
                self.table.open_samplers(index, self.due_of(self.thread(index)));
            }
        }
        true
    }

    /// Samples every watched thread, the busy ones first. Returns false if work is left, as it is at
    /// `deadline_ns` on the monotonic clock.
    pub fn sample_all(&mut self, deadline_ns: u64) -> bool {
        let mut is_done = true;
        for index in self.busy_first(0..self.table.threads.len()) {
            self.has_opened = false;
            is_done &= self.sample(index);
            if self.has_opened && clock::monotonic_ns() > deadline_ns {
                return false;
            }
        }
        is_done
    }

    /// Replaces the trackers that still write switch records after those have been given up. Returns false if
    /// work is left at `deadline_ns`.
    pub fn drop_switch_records(&mut self, deadline_ns: u64) -> bool {
        if self.table.opener.has_switch_records() {
            return true;
        }
        for index in 0..self.table.threads.len() {
            let thread = self.thread(index);
            let Some(bytes) = thread.tracker.as_ref().map(EventRing::capacity) else { continue };
            if thread.has_switch_records && !thread.is_prompt && thread.state != ThreadState::Ended {
                if clock::monotonic_ns() > deadline_ns {
                    return false;
                }
                self.table.open_tracker(index, bytes);
            }
        }
        true
    }

    /// Returns those of `indexes` whose threads may have rings, the busy ones first.
    pub fn busy_first(&self, indexes: impl Iterator<Item = usize> + Clone) -> Vec<usize> {
        let in_state = |state| indexes.clone().filter(move |index| self.thread(*index).state == state);
        in_state(ThreadState::Busy).chain(in_state(ThreadState::Quiet)).collect()
    }
}
