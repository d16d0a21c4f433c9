//! Decides about once a second which threads are still busy, and looks at those that have no rings.

use perftap_common::clock;

use super::table::{ThreadState, ThreadTable};
use crate::proc::tasks::read_thread_stat;

/// A busy thread becomes quiet if it has written fewer samples than this since the last review.
const QUIET_SAMPLES: u64 = 4;

/// No ring is drained during a review, so it reads `/proc` for this long at most. The next one goes on.
const MAX_READING_NS: u64 = 4_000_000;

/// A budget that the kernel has cut is tried in full again after this many reviews, since the user's other
/// sessions may have closed their windows.
const REVIEWS_PER_RETRY: u64 = 60;

pub struct Review {
    full_budget: usize,
    count: u64,
    /// The index at which the reading of `/proc` goes on.
    next_index: usize,
    /// The indexes of the live threads that the last review has seen without a tracker.
    pub untracked: Vec<usize>,
}

impl Review {
    pub fn new(full_budget: usize) -> Self {
        Self { full_budget, count: 0, next_index: 0, untracked: Vec::new() }
    }

    pub fn run(&mut self, table: &mut ThreadTable) {
        self.count += 1;
        if self.count.is_multiple_of(REVIEWS_PER_RETRY) {
            table.budget = self.full_budget;
        }
        for thread in table.threads.iter_mut().filter(|thread| !thread.samplers.is_empty()) {
            let mut samples = 0;
            for sampler in &mut thread.samplers {
                samples += std::mem::take(&mut sampler.ring.recent_records);
            }
            if thread.state == ThreadState::Busy && samples < QUIET_SAMPLES {
                thread.state = ThreadState::Quiet;
            }
        }

        self.untracked.clear();
        let deadline_ns = clock::monotonic_ns() + MAX_READING_NS;
        for _ in 0..table.threads.len() {
            let index = self.next_index % table.threads.len();
            self.next_index = index + 1;
            if table.lacks_rings(&table.threads[index]) {
                self.read_activity(table, index);
                if clock::monotonic_ns() > deadline_ns {
                    break;
                }
            }
        }
    }

    /// Reads from `/proc` whether a thread with no samples has run since it was last read.
    fn read_activity(&mut self, table: &mut ThreadTable, index: usize) {
        let thread = &mut table.threads[index];
        let stat = read_thread_stat(table.opener.kernel, thread.task.pid, thread.task.tid);
        let Some(stat) = stat.filter(|stat| !stat.is_exiting()) else {
            thread.state = ThreadState::Ended;
            return;
        };
        let ticks = stat.user_ticks + stat.system_ticks;
        let has_run = thread.cpu_ticks.replace(ticks).is_some_and(|before| ticks > before);
        if thread.state != ThreadState::Refused {
            thread.state = if has_run || stat.state == 'R' { ThreadState::Busy } else { ThreadState::Quiet };
            self.untracked.extend(thread.tracker.is_none().then_some(index));
        }
    }
}
