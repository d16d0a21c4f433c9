//! Opens a plan's events on every thread of a process tree.
//!
//! An event is inherited by threads that are created later, but not by those that exist. A thread that
//! is created while the events are being opened may or may not have inherited them, and nothing tells
//! which. So we list the threads, open the events and list again, and start over if any thread is new.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use perftap_common::event::EventCode;
use perftap_common::process::{Pid, ProcessId, Stat, Tid};
use perftap_common::recording::frame::{Missing, MissingStatus};

use super::descriptor_pool::{DescriptorPool, OpenFailure, PoolBuilder};
use super::event_set::{EventRole, EventTarget};
use super::open_order::{self, OpenStep, ThreadPlacement};
use super::plan::Plan;
use super::rings::{RingKind, RingSet};
use crate::kernel::Kernel;
use crate::kernel::attr::{self, SideBand};
use crate::kernel::explain::{self, Attempt};
use crate::proc::tasks::read_thread_stat;
use crate::proc::tree::{Listing, ProcessTree};
use crate::runtime::isolation::THREAD_NAME;

/// After this long we stop starting over, and a caveat says how many threads may be missing.
const ATTACH_TIMEOUT: Duration = Duration::from_millis(500);

/// The limit on events that write to rings. Each costs the kernel over a kilobyte, and every new
/// thread gets a copy of each of its creator's.
const MAX_RING_WRITERS: usize = 65_536;

/// A caveat names no more than this many of the processes that could not be measured.
const MAX_LISTED_PIDS: usize = 8;

/// A thread that existed when the events were opened. Its counters include all that it creates later.
#[derive(Clone, Debug)]
pub struct InitialThread {
    pub pid: Pid,
    pub tid: Tid,
    pub stat: Stat,
}

/// The open events of a tree, and an account of what could not be opened.
pub struct Attached {
    pub listing: Listing,
    /// The threads that the events are on. A thread's index here is its row in the pool.
    pub initial_threads: Vec<InitialThread>,
    pub pool: DescriptorPool,
    /// The number of threads that appeared while the events were being opened.
    late_threads: usize,
    /// The number of initial threads that have counters, but no sampler and no tracker.
    threads_without_rings: usize,
    /// The processes that this user may not observe.
    denied: BTreeSet<Pid>,
    /// The first error of each kind of event, apart from those of the denied processes.
    failures: HashMap<FailedEvent, Errno>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum FailedEvent {
    /// The counter with this index in the plan.
    Counter(usize),
    /// Any sampler or tracker.
    RingWriter,
}

/// The arguments of [`Attacher::attach`].
pub struct Attacher<'a> {
    pub kernel: &'static dyn Kernel,
    pub tree: &'a ProcessTree,
    pub roots: &'a [ProcessId],
    pub plan: &'a Plan,
    pub rings: &'a mut RingSet,
}

/// Each thread's `stat`, or `None` if it could not be read. It is kept between attempts to keep them short.
type StatCache = HashMap<Tid, Option<Stat>>;

impl Attacher<'_> {
    /// Opens the events, beginning with the threads of `listing`. Failures are noted in the result.
    pub fn attach(mut self, mut listing: Listing) -> Attached {
        let began = Instant::now();
        let mut stats = StatCache::new();
        loop {
            let mut attached = self.open_on_listed(listing, &mut stats);
            self.rings.discard(|kind| kind == RingKind::Tracker);
            let known: HashSet<_> = attached.listing.threads().collect();
            for (pid, tid) in self.tree.list(self.kernel, self.roots).threads() {
                if !known.contains(&(pid, tid)) && self.read_job_thread(pid, tid, &mut stats).is_some() {
                    attached.late_threads += 1;
                }
            }
            if attached.late_threads == 0 || began.elapsed() > ATTACH_TIMEOUT {
                return attached;
            }
            drop(attached);
            listing = self.tree.list(self.kernel, self.roots);
        }
    }

    /// Returns `None` for a thread that has exited, or that belongs to an agent.
    fn read_job_thread(&self, pid: Pid, tid: Tid, stats: &mut StatCache) -> Option<InitialThread> {
        let stat = stats.entry(tid).or_insert_with(|| read_thread_stat(self.kernel, pid, tid)).clone()?;
        (stat.name != THREAD_NAME && !matches!(stat.state, 'Z' | 'X')).then_some(InitialThread {
            pid,
            tid,
            stat,
        })
    }

    fn open_on_listed(&mut self, listing: Listing, stats: &mut StatCache) -> Attached {
        let mut threads: Vec<InitialThread> =
            listing.threads().filter_map(|(pid, tid)| self.read_job_thread(pid, tid, stats)).collect();
        // If not all threads can be sampled, those that have used the most CPU time come first.
        threads.sort_unstable_by_key(|InitialThread { pid, tid, stat }| {
            (Reverse(stat.user_ticks + stat.system_ticks), *pid, *tid)
        });

        let ring_count = self.rings.iter().len();
        let side_band =
            SideBand { mmaps: self.plan.needs_profiler(), switches: self.plan.needs_switch_records() };
        let builder = PoolBuilder::new(self.kernel, self.plan, self.rings, &attr::tracker(side_band));
        let counter_events = builder.event_set.counter_events_per_row() * threads.len();
        let max_ring_writers = builder.capacity().saturating_sub(counter_events).min(MAX_RING_WRITERS);
        let threads_with_rings =
            max_ring_writers.checked_div(ring_count).unwrap_or(usize::MAX).min(threads.len());

        let placements = threads.iter().map(|InitialThread { stat, .. }| ThreadPlacement {
            last_cpu: stat.last_cpu,
            is_running: stat.state == 'R',
        });
        let mut requests = Vec::new();
        for OpenStep { thread: row, from_cpu } in open_order::choose(placements) {
            let target = EventTarget::Thread(threads[row].tid);
            requests.extend(builder.event_set.requests_for(row, target, row < threads_with_rings, from_cpu));
        }
        let (pool, open_failures) = builder.open(&requests);

        let (mut denied, mut failures) = (BTreeSet::new(), HashMap::new());
        for OpenFailure { row, role, errno } in open_failures {
            let pid = threads[row].pid;
            match errno {
                // A thread that has exited does nothing in the window.
                Errno::ESRCH => {}
                Errno::EACCES | Errno::EPERM if pid != self.tree.root.pid => {
                    denied.insert(pid);
                }
                _ => {
                    let event = match role {
                        EventRole::Counter(key) => FailedEvent::Counter(key.counter),
                        EventRole::RingWriter(_) => FailedEvent::RingWriter,
                    };
                    failures.entry(event).or_insert(errno);
                }
            }
        }
        Attached {
            listing,
            threads_without_rings: threads.len() - threads_with_rings,
            initial_threads: threads,
            pool,
            late_threads: 0,
            denied,
            failures,
        }
    }
}

impl Attached {
    /// Whether every thread has all its events.
    pub fn is_complete(&self) -> bool {
        self.late_threads == 0
            && self.threads_without_rings == 0
            && self.denied.is_empty()
            && self.failures.is_empty()
    }

    /// Notes in the plan what could not be opened.
    ///
    /// A sum that lacks some threads would be a wrong number, so such a counter is withdrawn altogether.
    pub fn note_failures_in(&self, kernel: &dyn Kernel, plan: &mut Plan) {
        let explain_failure = |event, code| {
            let errno = *self.failures.get(&event)?;
            Some(explain::refusal(kernel, errno, code, Attempt::JobThread))
        };
        for (index, planned) in plan.counters.iter_mut().enumerate() {
            if let Some(missing) = explain_failure(FailedEvent::Counter(index), planned.code) {
                planned.counter.source = Err(missing);
            }
        }
        if let Some(missing) = explain_failure(FailedEvent::RingWriter, plan.sampled_code()) {
            plan.withdraw_ring_events(&missing);
        } else if self.threads_without_rings > 0 {
            let why = format!(
                "{} of {} threads, the least busy so far, were not watched, since each needs descriptors on every \
                 CPU; raise `ulimit -n` before launching, or bind the job to fewer CPUs",
                self.threads_without_rings,
                self.initial_threads.len()
            );
            if plan.sampler.is_some() {
                plan.caveats.push(format!("samples are missing: {why}"));
            }
            plan.withdraw_switch_counters(&Missing { status: MissingStatus::NotCounted, why });
        }
        if self.late_threads > 0 {
            plan.caveats.push(format!(
                "the job kept starting threads while the window opened; up to {} of them may not be measured",
                self.late_threads
            ));
        }
        if !self.denied.is_empty() {
            let pids: Vec<String> = self.denied.iter().take(MAX_LISTED_PIDS).map(Pid::to_string).collect();
            let why = explain::refusal(kernel, Errno::EACCES, EventCode::DUMMY, Attempt::JobThread).why;
            plan.caveats.push(format!(
                "{} processes were not measured (pid {}): {why}",
                self.denied.len(),
                pids.join(", ")
            ));
        }
    }
}
