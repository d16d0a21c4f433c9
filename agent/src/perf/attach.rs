//! Opens a plan's events on every thread of a process tree.
//!
//! An event is inherited by threads that are created later, but not by those that exist. A thread that
//! is created while the events are being opened may or may not have inherited them, and nothing tells
//! which. So the agent lists the threads, opens the events and lists again, and starts over if any is new.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use perftap_common::event::EventCode;
use perftap_common::process::{Pid, ProcessId, Stat, Tid};
use perftap_common::recording::frame::{Missing, MissingStatus};
use perftap_common::sort;

use super::descriptor_pool::{DescriptorPool, OpenFailure, PoolBuilder};
use super::event_set::{EventRole, EventTarget};
use super::open_order::{self, OpenStep, ThreadPlacement};
use super::plan::Plan;
use super::record::Task;
use super::rings::{RingKind, RingSet};
use super::thread_rings::{NewThread, Setup, ThreadEvents, ThreadRings};
use crate::kernel::attr::{self, SideBand};
use crate::kernel::explain::{self, Attempt};
use crate::kernel::{Attr, Kernel};
use crate::proc::tasks::read_thread_stat;
use crate::proc::tree::{Listing, ProcessTree};
use crate::runtime::isolation::is_perftaps;

/// After this long the agent no longer starts over, and a caveat says how many threads may be missing.
const ATTACH_TIMEOUT: Duration = Duration::from_millis(500);

/// The limit on events that write to rings. Each costs the kernel over a kilobyte, and every new
/// thread gets a copy of each of its creator's.
const MAX_RING_WRITERS: usize = 65_536;

const WHY_NO_RING_WRITERS: &str = "the least busy threads were not watched, since each needs descriptors on every \
                                   CPU; raise `ulimit -n` before launching, or set PERFTAP_RINGS=thread";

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
    pub late_threads: usize,
    /// The number of initial threads that have counters, but no events that write to the CPUs' rings. They
    /// are the last ones.
    threads_without_rings: usize,
    /// The reason why no thread could get rings of its own.
    thread_rings_failure: Option<Missing>,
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
    /// If the threads are to get rings of their own in `rings`, the memory that those may lock.
    pub thread_rings_budget: Option<usize>,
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
        (!is_perftaps(&stat) && !matches!(stat.state, 'Z' | 'X')).then_some(InitialThread { pid, tid, stat })
    }

    fn open_on_listed(&mut self, listing: Listing, stats: &mut StatCache) -> Attached {
        let mut threads: Vec<InitialThread> =
            listing.threads().filter_map(|(pid, tid)| self.read_job_thread(pid, tid, stats)).collect();
        // If not all threads can be sampled, those that have used the most CPU time come first.
        sort::by_key(&mut threads, |InitialThread { pid, tid, stat }| {
            (Reverse(stat.user_ticks + stat.system_ticks), *pid, *tid)
        });

        // An earlier attempt's rings go first. A holder's copy of a descriptor would keep their events alive.
        self.rings.by_thread = None;
        let ring_count = self.rings.cpu_rings().count();
        let side_band =
            SideBand { mmaps: self.plan.needs_profiler(), switches: self.plan.wants_switch_records() };
        let tracker = attr::tracker(side_band);
        let mut builder = PoolBuilder::new(self.kernel, self.plan, self.rings, &tracker);
        if self.thread_rings_budget.is_some() {
            builder.wanted_afterwards = 2 * threads.len() * self.plan.samplers().count();
        }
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
        let thread_rings_failure = self.open_thread_rings(&threads, &denied, tracker, &pool).err();
        Attached {
            listing,
            thread_rings_failure,
            threads_without_rings: threads.len() - threads_with_rings,
            initial_threads: threads,
            pool,
            late_threads: 0,
            denied,
            failures,
        }
    }

    /// Gives the threads rings of their own, if they are to have them. This comes after the counters, which
    /// so get their descriptors first.
    fn open_thread_rings(
        &mut self,
        threads: &[InitialThread],
        denied: &BTreeSet<Pid>,
        tracker: Attr,
        pool: &DescriptorPool,
    ) -> Result<(), Missing> {
        let Some(budget) = self.thread_rings_budget else { return Ok(()) };
        let mut samplers = Vec::new();
        for (kind, attrs) in self.plan.samplers() {
            samplers.extend(attrs.for_cpu(None).map(|attr| (kind, *attr)));
        }
        let setup = Setup {
            kernel: self.kernel,
            events: ThreadEvents {
                tracker,
                samplers,
                keeps_switch_records: self.plan.is_off_cpu,
                sampled_code: self.plan.sampled_code(),
            },
            begins_at_exec: self.plan.begins_at_exec,
            budget,
            // The other half is left for the counters of regions.
            descriptors: pool.local_room() / 2,
        };
        let mut new_threads = Vec::new();
        for InitialThread { pid, tid, stat } in threads.iter().filter(|thread| !denied.contains(&thread.pid))
        {
            new_threads
                .push(NewThread { task: Task { pid: *pid, tid: *tid }, is_running: stat.state == 'R' });
        }
        self.rings.by_thread = Some(ThreadRings::open(&setup, &new_threads)?);
        Ok(())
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

    /// Returns the initial threads whose events on each CPU did not fit, and the reason for that.
    pub fn without_cpu_rings(&self) -> (&[InitialThread], &'static str) {
        let first = self.initial_threads.len() - self.threads_without_rings;
        (&self.initial_threads[first..], WHY_NO_RING_WRITERS)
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
        let ring_failure = explain_failure(FailedEvent::RingWriter, plan.sampled_code());
        if let Some(missing) = ring_failure.as_ref().or(self.thread_rings_failure.as_ref()) {
            plan.withdraw_ring_events(missing);
        } else if self.threads_without_rings > 0 {
            let why = WHY_NO_RING_WRITERS.into();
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
