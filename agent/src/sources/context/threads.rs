//! What a measurement knows of the job's threads, and of the agent's own.
//!
//! An *initial thread* existed when the events were opened. It has events and a row of counts of its own.
//! Later threads inherit their creator's events, and count in its row.

use std::collections::HashSet;

use nix::time::ClockId;
use perftap_common::clock;
use perftap_common::process::Tid;
use perftap_common::recording::frame::{Births, ThreadEntry};

use super::follower::Follower;
use super::lineage::Lineage;
use crate::kernel::Kernel;
use crate::perf::attach::InitialThread;
use crate::proc::tasks::read_thread_stat;
use crate::proc::tree::{Listing, ProcessTree};

/// A per-CPU measurement has only `agent_threads`.
#[derive(Default)]
pub struct JobThreads {
    pub initial: Vec<InitialThread>,
    /// The job as `/proc` last showed it. It is needed only for the start, and is empty afterwards.
    pub listing: Listing,
    /// The live threads. This is `None` if there are no rings for trackers to write to.
    pub lineage: Option<Lineage>,
    /// This exists only if threads have rings of their own.
    pub follower: Option<Follower>,
    /// Whether every initial thread has trackers, so that no fork goes unreported.
    pub has_all_trackers: bool,
    /// Whether a thread may have been created, renamed or ended since `listing` was read.
    pub has_changed: bool,
    /// Whether the start was held, so that the initial threads' CPU times are from too long before it.
    pub are_stats_stale: bool,
    /// Whether the recording has the initial threads' current names. It matters only without stack tables.
    pub are_names_written: bool,
    /// The agent's own threads, apart from the control thread.
    pub agent_threads: Vec<Tid>,
    written_births: Option<Births>,
}

impl JobThreads {
    pub(super) fn new(listing: Listing, initial: Vec<InitialThread>) -> Self {
        Self { initial, listing, ..Self::default() }
    }

    /// Follows forks and exits from now on.
    pub(super) fn track(&mut self, has_all_trackers: bool) {
        self.lineage = Some(Lineage::new(&self.initial));
        self.has_all_trackers = has_all_trackers;
    }

    /// Returns the lineage if it is certain to know every live thread of the job.
    pub fn complete_lineage(&self) -> Option<&Lineage> {
        self.lineage.as_ref().filter(|lineage| self.has_all_trackers && !lineage.has_lost_records)
    }

    /// Lists the job again. Returns whether it has the same threads as before.
    pub(super) fn relist(&mut self, kernel: &dyn Kernel, tree: &ProcessTree) -> bool {
        let listing = tree.list(kernel, &tree.roots(kernel));
        let job_tids = |listing: &Listing| -> HashSet<Tid> {
            listing.threads().map(|(_, tid)| tid).filter(|tid| !self.agent_threads.contains(tid)).collect()
        };
        let has_same_threads = job_tids(&listing) == job_tids(&self.listing);
        self.listing = listing;
        self.has_changed = false;
        self.read_initial_stats(kernel);
        has_same_threads
    }

    /// Reads the `stat` file of each initial thread that still exists.
    pub fn read_initial_stats(&mut self, kernel: &dyn Kernel) {
        for thread in &mut self.initial {
            if let Some(stat) = read_thread_stat(kernel, thread.pid, thread.tid) {
                thread.stat = stat;
            }
        }
    }

    /// Reads the baselines of the threads' CPU times. They are in clock ticks, so a short delay does no harm.
    pub fn finish_start(&mut self, kernel: &dyn Kernel) {
        self.listing = Listing::default();
        if std::mem::take(&mut self.are_stats_stale) {
            self.read_initial_stats(kernel);
        }
    }

    /// Returns table entries for the initial threads, unless the recording has their current names.
    pub(super) fn take_unwritten_names(&mut self) -> Vec<ThreadEntry> {
        if std::mem::replace(&mut self.are_names_written, true) {
            return Vec::new();
        }
        let entry = |thread: &InitialThread| ThreadEntry {
            pid: thread.pid,
            tid: thread.tid,
            name: thread.stat.name.clone(),
        };
        self.initial.iter().map(entry).collect()
    }

    /// Returns the counts of new threads and processes, if they are known and have changed since the
    /// last call.
    pub fn take_changed_births(&mut self) -> Option<Births> {
        let births = self.lineage.as_ref().filter(|_| self.has_all_trackers)?.births();
        (self.written_births.replace(births) != Some(births)).then_some(births)
    }

    /// Returns the CPU time of the calling thread and of `agent_threads`.
    pub fn agent_cpu_ns(&self) -> u64 {
        // This is the kernel's encoding of a thread's CPU clock, which pthread_getcpuclockid(3) also returns.
        let clock_of = |tid: &Tid| ClockId::from_raw((!tid.0.cast_signed() << 3) | 6);
        let clocks = self.agent_threads.iter().map(clock_of).chain([ClockId::CLOCK_THREAD_CPUTIME_ID]);
        clocks.filter_map(clock::read).sum()
    }
}
