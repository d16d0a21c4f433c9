//! Rings for each thread, whose cost does not depend on the number of CPUs.
//!
//! The kernel lets an inherited event write only to a ring of one CPU, so such events cost threads × CPUs.
//! Here each thread has a tracker and samplers of its own instead. They are not inherited, so the caller
//! must add every new thread.
//!
//! `events` opens one thread's events, `table` holds all threads' rings, `review` decides which threads are
//! busy, and `balance` resizes the rings to suit.

mod balance;
mod events;
mod review;
mod table;

use std::os::fd::BorrowedFd;

use nix::errno::Errno;
use perftap_common::clock;
use perftap_common::process::Pid;
use perftap_common::recording::frame::Missing;

use super::event_ring::{EventRing, RingKind};
use super::peek::SamplePeeker;
use super::record::Task;
use crate::kernel::Kernel;
use balance::Balancing;
use events::Opener;
pub use events::ThreadEvents;
use review::Review;
use table::{Thread, ThreadState, ThreadTable};

/// A thread becomes busy when it has written this many samples since the last review.
const BUSY_SAMPLES: u64 = 16;

/// How often the rings are emptied while the first are opened, for each so many threads. Nothing drains them
/// yet, and a ring that filled now would report losses from before the window.
const DISCARD_INTERVAL_NS: u64 = 1_000_000;
const THREADS_PER_DISCARD_INTERVAL: usize = 1024;

/// A thread that is to get rings.
#[derive(Clone, Copy)]
pub struct NewThread {
    pub task: Task,
    pub is_running: bool,
}

/// What opening the rings of the first threads needs.
pub struct Setup {
    pub kernel: &'static dyn Kernel,
    pub events: ThreadEvents,
    pub begins_at_exec: bool,
    /// The memory that the rings may lock.
    pub budget: usize,
    /// The number of descriptors that may stay open.
    pub descriptors: usize,
}

/// The result of [`ThreadRings::watch`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Watch {
    Watched,
    Unwatched,
    Ended,
}

pub struct ThreadRings {
    table: ThreadTable,
    /// Whether some thread may not have the rings that are its due.
    is_unbalanced: bool,
    review: Review,
    /// Whether a live thread has ever been without a tracker, so that some of its records are missing.
    pub has_missed_records: bool,
}

impl ThreadRings {
    /// Opens the rings of `threads`, which come in order of importance. Fails if no thread could get any.
    pub fn open(setup: &Setup, threads: &[NewThread]) -> Result<Self, Missing> {
        let mut budget = setup.budget;
        loop {
            let mut table = open_table(setup, threads, budget)?;
            let unwatched = table.threads.iter().filter(|thread| table.lacks_rings(thread)).count();
            let is_memory_short = table.failure.as_ref().is_some_and(|failure| failure.is_lack_of_memory());
            let locked = table.locked_bytes();
            // The kernel has granted less than the budget, and the first threads have taken all of that.
            if unwatched > 0 && is_memory_short && 0 < locked && locked < budget {
                budget = locked;
                continue;
            }
            if unwatched > 0 && unwatched == threads.len() {
                return Err(table.why_unwatched());
            }
            table.opener.begins_at_exec = false;
            let has_missed_records = unwatched > 0;
            return Ok(Self {
                table,
                is_unbalanced: false,
                review: Review::new(setup.budget),
                has_missed_records,
            });
        }
    }

    pub fn wakeup_descriptor(&self) -> BorrowedFd<'_> {
        self.table.opener.wakeup_descriptor()
    }

    pub fn rings(&self) -> impl Iterator<Item = &EventRing> {
        self.table.threads.iter().flat_map(|thread| thread.rings())
    }

    pub fn rings_mut(&mut self) -> impl Iterator<Item = &mut EventRing> {
        self.table.threads.iter_mut().flat_map(Thread::rings_mut)
    }

    pub fn thread_count(&self) -> usize {
        self.table.threads.len()
    }

    pub fn has_thread_of(&self, pid: Pid) -> bool {
        self.table.has_thread_of(pid)
    }

    /// Returns the live threads that lack some of their rings, and are not about to get them.
    pub fn unwatched(&self) -> impl Iterator<Item = Task> {
        let is_waiting = |thread: &Thread| thread.tracker.is_some() && self.is_unbalanced;
        let is_unwatched = move |thread: &&Thread| self.table.lacks_rings(thread) && !is_waiting(thread);
        self.table.threads.iter().filter(is_unwatched).map(|thread| thread.task)
    }

    pub fn lacks_trackers(&self) -> bool {
        self.table.watched < self.table.threads.len()
    }

    /// Whether some thread has ever been denied a ring.
    pub fn has_failed(&self) -> bool {
        self.has_missed_records || self.table.failure.is_some()
    }

    pub fn why_unwatched(&self) -> Missing {
        self.table.why_unwatched()
    }

    pub fn set_samplers_enabled(&mut self, is_enabled: bool) {
        self.table.set_samplers_enabled(is_enabled);
    }

    /// Changes the period of the sampler with the kernel's id `id`. Returns false if it cannot be reached.
    pub fn set_period(&self, id: u64, period: u64) -> bool {
        let event = self.table.sampler_with_id(id);
        event.is_some_and(|event| self.table.opener.kernel.set_period(event, period).is_ok())
    }

    /// Returns a thread's sample rings, which it first makes prompt if that drops no record. The caller must poll
    /// them, and call this again when they have been resized.
    pub fn prompt_sample_rings(&mut self, task: Task) -> Vec<(BorrowedFd<'_>, SamplePeeker)> {
        let is_wanted = |thread: &Thread| thread.task == task && thread.state != ThreadState::Ended;
        let Some(index) = self.table.threads.iter().position(is_wanted) else { return Vec::new() };
        let thread = &mut self.table.threads[index];
        let has_descriptors =
            thread.samplers.first().is_some_and(|sampler| sampler.ring.descriptor().is_some());
        // A tracker that writes no switch records is replaced too.
        let tracker = thread.tracker.as_ref().filter(|_| !thread.has_switch_records);
        if !thread.is_prompt
            && has_descriptors
            && thread.can_be_resized()
            && tracker.is_none_or(EventRing::is_empty)
        {
            thread.is_prompt = true;
            let (tracker_bytes, sample_bytes) =
                (tracker.map(EventRing::capacity), thread.sample_ring_bytes());
            if let Some(bytes) = tracker_bytes {
                self.table.open_tracker(index, bytes);
            }
            self.table.open_samplers(index, sample_bytes);
        }
        let thread = &self.table.threads[index];
        let rings = thread.rings().filter(|ring| thread.is_prompt && ring.kind == RingKind::Samples);
        rings.filter_map(|ring| Some((ring.descriptor()?, ring.peeker()))).collect()
    }

    /// Adds threads, and gives each a tracker if it can. Their samplers follow in [`ThreadRings::balance`],
    /// so that the caller can read their mappings first.
    pub fn watch(&mut self, threads: &[NewThread]) -> Vec<Watch> {
        let first = self.table.threads.len();
        for thread in threads {
            self.table.add(thread.task, thread.is_running);
        }
        let mut round = Balancing::new(&mut self.table);
        let mut outcomes = Vec::new();
        for index in first..first + threads.len() {
            round.watch(index);
            outcomes.push(match round.thread(index) {
                thread if thread.state == ThreadState::Ended => Watch::Ended,
                thread if thread.tracker.is_some() => Watch::Watched,
                _ => Watch::Unwatched,
            });
        }
        self.has_missed_records |= round.has_closed_tracker || outcomes.contains(&Watch::Unwatched);
        self.is_unbalanced = true;
        outcomes
    }

    /// Adds a thread that is to get no rings, because of `errno`.
    pub fn refuse(&mut self, task: Task, errno: Errno) {
        let index = self.table.add(task, false);
        self.table.threads[index].state = ThreadState::Refused;
        self.table.failure = Some(self.table.opener.refusal(errno));
        self.has_missed_records = true;
    }

    /// Whether a sample ring has been closed before the kernel could say how many samples it had dropped.
    pub fn has_uncounted_loss(&self) -> bool {
        self.table.has_uncounted_loss
    }

    /// Returns the kernel's ids of the open samplers.
    pub fn sampler_ids(&self) -> impl Iterator<Item = u64> {
        self.table.samplers().filter_map(|sampler| sampler.id)
    }

    /// Closes the rings of a thread that has turned out not to be the job's.
    pub fn forget(&mut self, task: Task) {
        if let Some(index) = self.table.threads.iter().position(|thread| thread.task == task) {
            self.table.remove(index);
        }
    }

    /// Notes which threads have ended or become busy. Call it after each pass over the rings.
    pub fn note_activity(&mut self) {
        let ended = self.table.opener.take_ended();
        for thread in &mut self.table.threads {
            if ended.binary_search(&thread.key).is_ok() {
                thread.state = ThreadState::Ended;
            }
            let is_filling =
                |ring: &EventRing| ring.recent_records >= BUSY_SAMPLES || ring.has_unreported_loss;
            if thread.state == ThreadState::Quiet
                && thread.samplers.iter().any(|sampler| is_filling(&sampler.ring))
            {
                thread.state = ThreadState::Busy;
                self.is_unbalanced = true;
            }
        }
    }

    /// Has [`ThreadRings::balance`] replace the trackers that write switch records. Once one such record is
    /// lost the others are useless, and would go on pushing out the records of forks and mappings.
    pub fn give_up_switch_records(&mut self) {
        if self.table.opener.has_switch_records() {
            self.table.opener.give_up_switch_records();
            self.is_unbalanced = true;
        }
    }

    /// Notes that a thread of `pid` has called `exec`. It is the only one left, and has taken the main
    /// thread's tid. Call it after [`ThreadRings::note_activity`], and before watching new threads.
    pub fn note_exec(&mut self, pid: Pid) {
        for thread in &mut self.table.threads {
            if thread.task.pid == pid && thread.state != ThreadState::Ended && thread.tracker.is_some() {
                thread.task.tid = pid.main_thread();
            }
        }
    }

    /// Removes the threads that have ended and whose records have all been read. Returns those whose tid no
    /// other thread has taken over.
    pub fn remove_ended(&mut self) -> Vec<Task> {
        let mut removed = Vec::new();
        for index in (0..self.table.threads.len()).rev() {
            let thread = &self.table.threads[index];
            if thread.state == ThreadState::Ended && thread.rings().all(EventRing::is_empty) {
                removed.push(self.table.remove(index));
            }
        }
        removed.retain(|task| self.table.threads.iter().all(|thread| thread.task != *task));
        removed
    }

    /// Whether [`ThreadRings::balance`] has anything to do.
    pub fn is_unbalanced(&self) -> bool {
        self.is_unbalanced
    }

    /// Leaves the samplers as they are, until some thread is added or becomes busy.
    pub fn stop_balancing(&mut self) {
        self.is_unbalanced = false;
    }

    /// Opens and resizes samplers, until `deadline_ns` on the monotonic clock at the latest.
    pub fn balance(&mut self, deadline_ns: u64) {
        let mut round = Balancing::new(&mut self.table);
        let has_all_samplers = round.sample_all(deadline_ns);
        self.is_unbalanced = !(round.drop_switch_records(deadline_ns) && has_all_samplers);
    }

    /// Returns the processes in which some thread has been without a tracker since the last call.
    pub fn take_interrupted(&mut self) -> Vec<Pid> {
        std::mem::take(&mut self.table.interrupted)
    }

    /// Decides anew which threads are busy, and which of those with no rings have ended. It only reads
    /// `/proc`. Call it about once a second.
    pub fn review(&mut self) {
        self.review.run(&mut self.table);
        self.is_unbalanced = true;
    }

    /// Watches the threads that the last review has seen without a tracker, as far as there is room now.
    /// Returns those that have got one.
    pub fn watch_reviewed(&mut self) -> Vec<Task> {
        let mut watched = Vec::new();
        let mut round = Balancing::new(&mut self.table);
        for index in round.busy_first(self.review.untracked.iter().copied()) {
            if round.thread(index).tracker.is_none() {
                round.watch(index);
                watched.extend(round.thread(index).tracker.is_some().then_some(round.thread(index).task));
            }
        }
        self.has_missed_records |= round.has_closed_tracker;
        watched
    }

    /// Whether some other thread of the same process has a tracker.
    pub fn has_watched_sibling(&self, task: Task) -> bool {
        let is_sibling = |thread: &&Thread| thread.task.pid == task.pid && thread.task != task;
        self.table.threads.iter().filter(is_sibling).any(|thread| thread.tracker.is_some())
    }
}

fn open_table(setup: &Setup, threads: &[NewThread], budget: usize) -> Result<ThreadTable, Missing> {
    let mut opener =
        Opener::new(setup.kernel, setup.events.clone()).map_err(|failure| failure.explanation)?;
    opener.begins_at_exec = setup.begins_at_exec;
    let mut table = ThreadTable::new(opener, setup.events.demand(), budget, setup.descriptors);
    for thread in threads {
        table.add(thread.task, thread.is_running);
    }
    let mut round = Balancing::new(&mut table);
    let interval_ns = DISCARD_INTERVAL_NS * (1 + threads.len() / THREADS_PER_DISCARD_INTERVAL) as u64;
    let mut discarded_ns = clock::monotonic_ns();
    for index in round.busy_first(0..threads.len()) {
        if clock::monotonic_ns() > discarded_ns + interval_ns {
            round.discard_records();
            discarded_ns = clock::monotonic_ns();
        }
        round.watch(index);
        round.sample(index);
    }
    Ok(table)
}
