//! Gives rings to a job's new threads, where threads have rings of their own and so inherit none.
//!
//! A watched thread's tracker reports its forks. The child runs unwatched until the next pass over the rings,
//! and whatever it has done by then is read from `/proc`: its name, its mappings, its switches and its own
//! children. The follower reports those as the records that a tracker would have written. A child that has
//! ended by then is *unseen*.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use perftap_common::clock;
use perftap_common::process::{Pid, Stat};

use super::late_thread::LateThread;
use super::lineage::Lineage;
use super::stacks::Stacks;
use crate::kernel::Kernel;
use crate::kernel::seccomp::{self, FilterWatch};
use crate::perf::record::{PerfRecord, Task};
use crate::perf::thread_rings::{NewThread, ThreadRings, Watch};
use crate::proc::children::ChildLister;
use crate::proc::tasks::{read_thread_stat, threads_of};
use crate::proc::tree::ProcessTree;
use crate::runtime::isolation::is_perftaps;

/// A younger thread gets no rings yet. Many threads end sooner, and opening their events would cost the
/// job more than creating them has.
const MIN_AGE_NS: u64 = 250_000;

/// The rings are searched for forks at intervals between these. A wake-up for each fork would need a
/// third ring for each thread, because the tracker's has the far more frequent switch records too.
const MIN_DELAY: Duration = Duration::from_millis(1);
const MAX_DELAY: Duration = Duration::from_millis(10);
/// The interval is the time since the last fork divided by this, since forks come in bursts.
const DELAY_DIVISOR: u32 = 8;
/// A pass looks at every ring, so the interval grows by its own length for each so many threads.
const THREADS_PER_DELAY: usize = 256;

/// One step watches this many threads at most, so that the rings are drained in between.
const MAX_THREADS_PER_STEP: usize = 16;
/// It also resizes rings for this long at most.
const MAX_BALANCING_NS: u64 = 1_000_000;

const REVIEW_INTERVAL_NS: u64 = 1_000_000_000;

/// Work whose cost grows with the job waits this many times as long as it last took.
const PAUSE_FACTOR: u64 = 50;

/// What a step has learned, apart from the rings.
pub enum News {
    Fork {
        task: Task,
        creator: Task,
    },
    Watched {
        thread: LateThread,
        name: String,
    },
    /// A thread has ended before it could be watched. Its exit is reported with the time of its fork,
    /// because it may be older than what has been read from `/proc` since.
    Unseen {
        task: Task,
        born_ns: u64,
    },
    /// A thread that has long been unwatched has got a tracker, and has this name now.
    Rewatched {
        task: Task,
        name: String,
    },
    Exit(Task),
}

/// The parts of the context that a step uses.
pub struct Job<'a> {
    pub tree: &'a ProcessTree,
    pub rings: &'a mut ThreadRings,
    pub lineage: &'a mut Lineage,
    pub stacks: Option<&'a mut Stacks>,
    pub needs_switches: bool,
}

#[derive(Clone, Copy)]
struct Newborn {
    task: Task,
    born_ns: u64,
}

/// A thread that `/proc` has shown. Its fork record may yet turn up in the next pass.
#[derive(Clone, Copy)]
struct Found {
    task: Task,
    creator: Task,
}

pub struct Follower {
    kernel: &'static dyn Kernel,
    /// The seccomp filters under which the first events were opened.
    filters: Arc<FilterWatch>,
    newborn: VecDeque<Newborn>,
    found: Vec<Found>,
    /// The processes that have called `exec` since the last step.
    execs: Vec<Pid>,
    /// The processes in which an unwatched thread may have mapped code.
    stale_mappings: Vec<Pid>,
    /// Whether some fork may have gone unreported, so that the whole job must be listed.
    needs_listing: bool,
    has_gap_in_window: bool,
    last_fork_ns: u64,
    next_mappings_ns: u64,
    next_listing_ns: u64,
    next_review_ns: u64,
}

impl Follower {
    pub fn new(kernel: &'static dyn Kernel, filters: Arc<FilterWatch>, needs_listing: bool) -> Self {
        Self {
            kernel,
            filters,
            newborn: VecDeque::new(),
            found: Vec::new(),
            execs: Vec::new(),
            stale_mappings: Vec::new(),
            needs_listing,
            has_gap_in_window: false,
            last_fork_ns: 0,
            next_mappings_ns: 0,
            next_listing_ns: 0,
            next_review_ns: clock::monotonic_ns() + REVIEW_INTERVAL_NS,
        }
    }

    /// Handles a tracker's record, before the lineage does. Returns false for a fork that has already been
    /// reported from `/proc`.
    pub fn note(&mut self, record: &PerfRecord<'_>, time_ns: u64, lineage: &Lineage) -> bool {
        match *record {
            PerfRecord::Fork { task, .. } if lineage.knows(task) => return false,
            PerfRecord::Fork { task, .. } => {
                self.newborn.push_back(Newborn { task, born_ns: time_ns });
                self.last_fork_ns = time_ns;
            }
            PerfRecord::Comm { task, by_exec: true, .. } => self.execs.push(task.pid),
            PerfRecord::Lost(_) => self.needs_listing = true,
            _ => {}
        }
        true
    }

    pub fn note_gap(&mut self, is_in_window: bool) {
        self.needs_listing = true;
        self.has_gap_in_window |= is_in_window;
    }

    /// Returns how long the drain thread may sleep.
    pub fn delay(&self, rings: &ThreadRings) -> Duration {
        if self.newborn.len() > MAX_THREADS_PER_STEP || !self.found.is_empty() {
            return Duration::ZERO;
        }
        let since_fork = Duration::from_nanos(clock::monotonic_ns().saturating_sub(self.last_fork_ns));
        let is_behind = !self.newborn.is_empty() || rings.is_unbalanced();
        let delay =
            if is_behind { MIN_DELAY } else { (since_fork / DELAY_DIVISOR).clamp(MIN_DELAY, MAX_DELAY) };
        delay * (1 + rings.thread_count() / THREADS_PER_DELAY) as u32
    }

    /// Catches up with the job. Call it after each pass over the rings.
    pub fn step(&mut self, job: &mut Job<'_>) -> Vec<News> {
        let mut news = Vec::new();
        let now_ns = clock::monotonic_ns();
        job.rings.note_activity();
        if std::mem::take(&mut self.has_gap_in_window) {
            job.rings.give_up_switch_records();
        }
        for pid in self.execs.drain(..) {
            job.rings.note_exec(pid);
        }
        for task in job.rings.remove_ended() {
            if job.lineage.knows(task) {
                news.push(News::Exit(task));
            }
            if let Some(stacks) = job.stacks.as_mut().filter(|_| !job.rings.has_thread_of(task.pid)) {
                stacks.forget_process(task.pid);
            }
        }
        for Found { task, creator } in self.found.drain(..) {
            if !job.lineage.knows(task) {
                news.push(News::Fork { task, creator });
                self.newborn.push_back(Newborn { task, born_ns: now_ns });
            }
        }

        let is_review_due = now_ns >= self.next_review_ns;
        if is_review_due {
            job.rings.review();
            self.needs_listing |= job.rings.lacks_trackers();
            self.next_review_ns = now_ns + REVIEW_INTERVAL_NS;
        }
        if !self.newborn.is_empty() || job.rings.is_unbalanced() {
            // A filter that the job has added since may kill it for a system call that it does not expect.
            if self.filters.are_unchanged() {
                if is_review_due {
                    self.watch_reviewed(job, &mut news);
                }
                self.watch_newborn(job, now_ns, &mut news);
                if job.rings.is_unbalanced() {
                    job.rings.balance(clock::monotonic_ns() + MAX_BALANCING_NS);
                }
            } else {
                for Newborn { task, .. } in self.newborn.drain(..) {
                    job.rings.refuse(task, seccomp::UNTRIED);
                }
                job.rings.stop_balancing();
            }
        }
        for pid in job.rings.take_interrupted() {
            self.needs_listing = true;
            self.mark_mappings_stale(pid);
        }
        self.refresh_mappings(job);
        self.list_job(job);
        news
    }

    /// Watches threads that have gone without a tracker. Meanwhile they may have mapped code or called `exec`.
    fn watch_reviewed(&mut self, job: &mut Job<'_>, news: &mut Vec<News>) {
        for task in job.rings.watch_reviewed() {
            match &mut job.stacks {
                Some(stacks) if !job.rings.has_watched_sibling(task) => stacks.replace_mappings(task.pid),
                _ => self.mark_mappings_stale(task.pid),
            }
            news.extend(self.read_live(task).map(|stat| News::Rewatched { task, name: stat.name }));
        }
    }

    /// Opens the trackers of the oldest new threads, and reads what those threads have done so far.
    fn watch_newborn(&mut self, job: &mut Job<'_>, now_ns: u64, news: &mut Vec<News>) {
        let (mut alive, mut threads) = (Vec::new(), Vec::new());
        while alive.len() < MAX_THREADS_PER_STEP
            && let Some(&newborn) = self.newborn.front().filter(|first| first.born_ns + MIN_AGE_NS <= now_ns)
        {
            self.newborn.pop_front();
            let task = newborn.task;
            match self.read_live(task) {
                Some(stat) if is_agent(task, &stat) => job.lineage.mark_agent(task),
                Some(stat) => {
                    alive.push(newborn);
                    threads.push(NewThread { task, is_running: stat.state == 'R' });
                }
                None => self.note_unseen(newborn, job, news),
            }
        }
        if threads.is_empty() {
            return;
        }
        let outcomes = job.rings.watch(&threads);
        let mut watched = Vec::new();
        for (newborn, outcome) in alive.into_iter().zip(outcomes) {
            let task = newborn.task;
            let read = LateThread::read(self.kernel, task, newborn.born_ns, job.needs_switches);
            match (outcome, read) {
                (Watch::Watched, Some((_, stat))) if is_agent(task, &stat) => job.lineage.mark_agent(task),
                (Watch::Watched, Some((thread, stat))) => {
                    news.push(News::Watched { thread, name: stat.name });
                    watched.push(task);
                }
                (Watch::Unwatched, Some(_)) => self.needs_listing = true,
                _ => {
                    job.rings.forget(task);
                    self.note_unseen(newborn, job, news);
                }
            }
        }
        for &task in &watched {
            match &mut job.stacks {
                // A new process may have called `exec`. It has no sampler yet, so no sample needs its old code.
                Some(stacks) if task.tid == task.pid.main_thread() => stacks.replace_mappings(task.pid),
                _ => self.mark_mappings_stale(task.pid),
            }
        }
        self.find_offspring(&watched, job);
    }

    fn note_unseen(&mut self, Newborn { task, born_ns }: Newborn, job: &Job<'_>, news: &mut Vec<News>) {
        news.push(News::Unseen { task, born_ns });
        // The thread may have left children, or code, behind.
        self.needs_listing = true;
        if task.tid != task.pid.main_thread() && job.stacks.is_some() {
            self.mark_mappings_stale(task.pid);
        }
    }

    fn mark_mappings_stale(&mut self, pid: Pid) {
        if !self.stale_mappings.contains(&pid) {
            self.stale_mappings.push(pid);
        }
    }

    /// Returns a thread's `stat`, unless the thread has begun to exit.
    fn read_live(&self, task: Task) -> Option<Stat> {
        read_thread_stat(self.kernel, task.pid, task.tid).filter(|stat| !stat.is_exiting())
    }

    /// Looks for what the threads have created before they were watched.
    fn find_offspring(&mut self, watched: &[Task], job: &Job<'_>) {
        let lineage = &*job.lineage;
        let lister = ChildLister::new(self.kernel);
        for (index, &creator) in watched.iter().enumerate() {
            for pid in lister.children(creator.pid, &[creator.tid]) {
                self.consider(Task { pid, tid: pid.main_thread() }, creator, lineage);
            }
            // Nothing tells which thread has created another, so each process is listed once. For a large job
            // that would take too long at every step.
            if job.rings.thread_count() > THREADS_PER_DELAY {
                self.needs_listing = true;
            } else if watched[..index].iter().all(|earlier| earlier.pid != creator.pid) {
                for tid in threads_of(self.kernel, creator.pid) {
                    self.consider(Task { pid: creator.pid, tid }, creator, lineage);
                }
            }
        }
    }

    fn consider(&mut self, task: Task, creator: Task, lineage: &Lineage) {
        if !lineage.knows(task)
            && self.found.iter().all(|found| found.task != task)
            && self.read_live(task).is_some_and(|stat| !is_perftaps(&stat))
        {
            self.found.push(Found { task, creator });
        }
    }

    fn refresh_mappings(&mut self, job: &mut Job<'_>) {
        let began_ns = clock::monotonic_ns();
        if self.stale_mappings.is_empty() || began_ns < self.next_mappings_ns {
            return;
        }
        let cpu_before_ns = clock::thread_cpu_ns();
        for pid in self.stale_mappings.drain(..) {
            if let Some(stacks) = &mut job.stacks {
                stacks.add_missed_mappings(pid);
            }
        }
        self.next_mappings_ns =
            began_ns + PAUSE_FACTOR * clock::thread_cpu_ns().saturating_sub(cpu_before_ns);
    }

    fn list_job(&mut self, job: &Job<'_>) {
        let began_ns = clock::monotonic_ns();
        if !self.needs_listing || began_ns < self.next_listing_ns {
            return;
        }
        self.needs_listing = false;
        let cpu_before_ns = clock::thread_cpu_ns();
        for process in job.tree.list(self.kernel, &job.tree.roots(self.kernel)).processes {
            let pid = process.stat.id.pid;
            for tid in process.threads {
                let creator = if tid == pid.main_thread() { process.stat.parent } else { pid };
                self.consider(
                    Task { pid, tid },
                    Task { pid: creator, tid: creator.main_thread() },
                    job.lineage,
                );
            }
        }
        self.next_listing_ns = began_ns + PAUSE_FACTOR * clock::thread_cpu_ns().saturating_sub(cpu_before_ns);
    }
}

/// A process that an agent's thread has forked has that thread's name too, until its `exec`.
fn is_agent(task: Task, stat: &Stat) -> bool {
    is_perftaps(stat) && task.tid != task.pid.main_thread()
}
