//! The threads of a job with their rings, and the account of the memory and descriptors that those take.

use std::os::fd::BorrowedFd;

use nix::errno::Errno;
use perftap_common::process::Pid;
use perftap_common::recording::frame::Missing;

use super::events::{Opener, Sampler, Subject};
use crate::kernel::explain;
use crate::perf::event_ring::{EventRing, RingFailure, RingKind};
use crate::perf::record::Task;
use crate::perf::ring_sizes::Demand;

/// Each ring is a mapping, and an inside agent's mappings count against the job's `vm.max_map_count`.
pub const MAX_WATCHED_THREADS: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ThreadState {
    Quiet,
    Busy,
    /// The kernel has refused the thread's events for some other reason than memory.
    Refused,
    /// The thread's rings stay until their last records have been read.
    Ended,
}

pub struct Thread {
    pub task: Task,
    /// A number that no other thread of the table ever has. A tid can change, or be reused.
    pub key: u64,
    pub state: ThreadState,
    /// A thread that has a tracker is *watched*.
    pub tracker: Option<EventRing>,
    /// Whether that tracker writes switch records.
    pub has_switch_records: bool,
    pub samplers: Vec<Sampler>,
    /// Whether each sample wakes the thread that polls its ring. The tracker then writes switch records.
    pub is_prompt: bool,
    /// The thread's CPU time when it was last read, which it is only while the thread lacks rings.
    pub cpu_ticks: Option<u64>,
}

impl Thread {
    pub fn rings(&self) -> impl Iterator<Item = &EventRing> {
        self.tracker.iter().chain(self.samplers.iter().map(|sampler| &sampler.ring))
    }

    pub fn rings_mut(&mut self) -> impl Iterator<Item = &mut EventRing> {
        self.tracker.iter_mut().chain(self.samplers.iter_mut().map(|sampler| &mut sampler.ring))
    }

    /// Returns the size of each sample ring, or 0 if there is none.
    pub fn sample_ring_bytes(&self) -> usize {
        self.samplers.first().map_or(0, |sampler| sampler.ring.capacity())
    }

    /// Whether the sample rings can be replaced without dropping a sample, or are overflowing anyway.
    pub fn can_be_resized(&self) -> bool {
        self.samplers.iter().all(|sampler| sampler.ring.is_empty() || sampler.ring.has_unreported_loss)
    }
}

pub struct ThreadTable {
    pub opener: Opener,
    pub demand: Demand,
    pub threads: Vec<Thread>,
    next_key: u64,
    /// The memory that the rings may lock.
    pub budget: usize,
    pub locked_by_trackers: usize,
    locked_by_samplers: usize,
    /// The number of threads that have a tracker, and the number that have samplers.
    pub watched: usize,
    sampled: usize,
    /// How many more samplers may keep their descriptors, through which their periods are varied.
    spare_descriptors: usize,
    are_samplers_enabled: bool,
    /// The processes in which a tracker has been replaced or closed, so that records may be missing.
    pub interrupted: Vec<Pid>,
    pub has_uncounted_loss: bool,
    /// The latest reason why the kernel gave a thread no rings.
    pub failure: Option<RingFailure>,
}

impl ThreadTable {
    pub fn new(opener: Opener, demand: Demand, budget: usize, spare_descriptors: usize) -> Self {
        Self {
            opener,
            demand,
            threads: Vec::new(),
            next_key: 0,
            budget,
            locked_by_trackers: 0,
            locked_by_samplers: 0,
            watched: 0,
            sampled: 0,
            spare_descriptors,
            are_samplers_enabled: true,
            interrupted: Vec::new(),
            has_uncounted_loss: false,
            failure: None,
        }
    }

    /// Adds a thread with no rings, and returns its index.
    pub fn add(&mut self, task: Task, is_running: bool) -> usize {
        self.next_key += 1;
        self.threads.push(Thread {
            task,
            key: self.next_key,
            state: if is_running { ThreadState::Busy } else { ThreadState::Quiet },
            tracker: None,
            has_switch_records: false,
            samplers: Vec::new(),
            is_prompt: false,
            cpu_ticks: None,
        });
        self.threads.len() - 1
    }

    /// Closes a thread's rings and removes it. The last thread takes its index.
    pub fn remove(&mut self, index: usize) -> Task {
        self.close_rings(index);
        self.threads.swap_remove(index).task
    }

    pub fn locked_bytes(&self) -> usize {
        self.locked_by_trackers + self.locked_by_samplers
    }

    /// Returns what is left of the budget, apart from the smallest samplers for each thread that awaits some.
    pub fn free_bytes(&self) -> usize {
        let awaiting = self.watched.saturating_sub(self.sampled);
        self.budget.saturating_sub(self.locked_bytes() + awaiting * self.demand.locked_by_smallest_samplers())
    }

    pub fn lacks_rings(&self, thread: &Thread) -> bool {
        let has_all = thread.tracker.is_some() && thread.samplers.len() == self.demand.sample_rings;
        !has_all && thread.state != ThreadState::Ended
    }

    pub fn has_thread_of(&self, pid: Pid) -> bool {
        self.threads.iter().any(|thread| thread.task.pid == pid)
    }

    /// Gives a thread a new tracker, with a ring of `bytes` or of as much as the kernel grants.
    pub fn open_tracker(&mut self, index: usize, bytes: usize) {
        self.close_tracker(index);
        let least = self.demand.page_bytes;
        let Some(ring) = self.open_halving(index, bytes, least, Opener::open_tracker) else { return };
        self.locked_by_trackers += ring.capacity() + self.demand.page_bytes;
        self.watched += 1;
        self.threads[index].tracker = Some(ring);
        self.threads[index].has_switch_records =
            self.opener.has_switch_records() || self.threads[index].is_prompt;
    }

    /// Replaces a thread's samplers with ones that have rings of `bytes`, or of as much as the kernel grants.
    pub fn open_samplers(&mut self, index: usize, bytes: usize) {
        self.close_samplers(index);
        let least = self.demand.min_sample_ring_bytes();
        let Some(mut samplers) = self.open_halving(index, bytes, least, Opener::open_samplers) else {
            return;
        };
        for Sampler { ring, .. } in &mut samplers {
            self.locked_by_samplers += ring.capacity() + self.demand.page_bytes;
            if self.spare_descriptors == 0 {
                ring.close_descriptor();
            } else {
                self.spare_descriptors -= 1;
            }
            if let Some(event) = ring.descriptor().filter(|_| !self.are_samplers_enabled) {
                let _ = self.opener.kernel.disable(event);
            }
        }
        self.sampled += 1;
        self.threads[index].samplers = samplers;
    }

    /// Calls `open` with smaller and smaller sizes while the kernel lacks memory, and notes its failures.
    fn open_halving<T>(
        &mut self,
        index: usize,
        mut bytes: usize,
        least: usize,
        open: fn(&Opener, Subject, usize) -> Result<T, RingFailure>,
    ) -> Option<T> {
        let locked = self.locked_bytes();
        let thread = &mut self.threads[index];
        let subject = Subject { tid: thread.task.tid, key: thread.key, is_prompt: thread.is_prompt };
        loop {
            let failure = match open(&self.opener, subject, bytes) {
                Ok(opened) => return Some(opened),
                Err(failure) => failure,
            };
            if failure.errno == Errno::ESRCH {
                thread.state = ThreadState::Ended;
                return None;
            }
            let is_lack_of_memory = failure.is_lack_of_memory();
            self.failure = Some(failure);
            if !is_lack_of_memory {
                thread.state = ThreadState::Refused;
                return None;
            }
            // Otherwise the same size would be tried again and again, and each try interrupts the thread.
            self.budget = self.budget.min(locked + bytes * self.demand.sample_rings.max(1));
            if bytes <= least {
                return None;
            }
            bytes /= 2;
        }
    }

    fn close_samplers(&mut self, index: usize) {
        self.sampled -= usize::from(!self.threads[index].samplers.is_empty());
        for Sampler { ring, .. } in self.threads[index].samplers.drain(..) {
            self.locked_by_samplers -= ring.capacity() + self.demand.page_bytes;
            self.has_uncounted_loss |= ring.kind == RingKind::Samples && ring.has_unreported_loss;
            self.spare_descriptors += usize::from(ring.descriptor().is_some());
        }
    }

    pub fn close_rings(&mut self, index: usize) {
        self.close_samplers(index);
        self.close_tracker(index);
    }

    fn close_tracker(&mut self, index: usize) {
        if let Some(ring) = self.threads[index].tracker.take() {
            self.locked_by_trackers -= ring.capacity() + self.demand.page_bytes;
            self.watched -= 1;
            if self.threads[index].state != ThreadState::Ended {
                self.interrupted.push(self.threads[index].task.pid);
            }
        }
    }

    /// Enables or disables the samplers. Those that have no descriptor always run.
    pub fn set_samplers_enabled(&mut self, is_enabled: bool) {
        self.are_samplers_enabled = is_enabled;
        let kernel = self.opener.kernel;
        for event in self.samplers().filter_map(|sampler| sampler.ring.descriptor()) {
            let _ = if is_enabled { kernel.enable(event) } else { kernel.disable(event) };
        }
    }

    /// Returns the descriptor of the sampler that has the kernel's id `id`.
    pub fn sampler_with_id(&self, id: u64) -> Option<BorrowedFd<'_>> {
        self.samplers().find(|sampler| sampler.id == Some(id))?.ring.descriptor()
    }

    pub fn samplers(&self) -> impl Iterator<Item = &Sampler> {
        self.threads.iter().flat_map(|thread| &thread.samplers)
    }

    /// Explains why some threads have no rings.
    pub fn why_unwatched(&self) -> Missing {
        let mut missing = match &self.failure {
            Some(failure) => return failure.explanation.clone(),
            None => explain::ring_refusal(self.opener.kernel, Errno::EPERM),
        };
        if self.threads.len() > MAX_WATCHED_THREADS {
            missing.why =
                format!("an agent watches at most {MAX_WATCHED_THREADS} threads, the busy ones first");
        }
        missing
    }
}
