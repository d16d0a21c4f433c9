//! Replaces inherited sampling events with ones whose period can be changed, or that are prompt.
//!
//! `PERF_EVENT_IOC_PERIOD` does not reach the copy of an event that a thread has inherited. So when
//! such a thread turns out to be busy, every live thread gets new events, and the old ones are closed.
//!
//! A child whose creation was under way when its creator got the new events may lack them. The new
//! events therefore stay disabled until each thread has been seen outside `clone`, and until every
//! child that is in doubt has ended. If that takes too long, they are closed and the old ones stay.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use nix::errno::Errno;
use perftap_common::clock;
use perftap_common::process::Tid;

use crate::kernel::{Attr, Kernel, attr};
use crate::perf::record::{PerfRecord, Task};
use crate::perf::rings::{CpuRing, RingKind};
use crate::proc::tasks::read_thread_stat;
use crate::runtime::QuickMap;
use crate::sources::context::Context;
use crate::sources::context::events::PerfEvents;

/// The most events that one attempt may open. The rings are not drained while the new events are enabled
/// and the old ones closed, so that must not take long.
const MAX_EVENTS: usize = 2048;

/// Events are opened for this long at a time, and the rings are drained in between.
const MAX_STEP_NS: u64 = 1_000_000;

/// An attempt is given up this long after its last event was opened.
const ATTEMPT_TIMEOUT_NS: u64 = 300_000_000;

/// The next attempt waits this many times as long as the last one took in CPU time.
const DELAY_FACTOR: u64 = 100;

/// How soon an attempt goes on if Python's frames wait for it.
const URGENT_STEP_DELAY: Duration = Duration::from_millis(1);

/// Makes attempts to replace the sampling events, whenever that is needed.
#[derive(Default)]
pub struct Reopener {
    attempt: Option<Reopening>,
    next_attempt_ns: u64,
    /// Whether the samplers were outdated at the last step.
    were_outdated: bool,
}

impl Reopener {
    /// Handles a record of a tracker or of a sampling event.
    pub fn note(&mut self, record: &PerfRecord<'_>, time_ns: u64) {
        if let Some(attempt) = &mut self.attempt {
            attempt.note(record, time_ns);
        }
    }

    /// Begins or continues an attempt. Call it after each pass over the rings. Returns whether the events have
    /// been replaced.
    pub fn step(&mut self, context: &mut Context, has_inherited_timer: bool) -> bool {
        let events = &mut context.events;
        // An attempt that is under way has opened events of the old plan.
        if events.has_outdated_samplers && !self.were_outdated {
            (self.attempt, self.next_attempt_ns) = (None, 0);
        }
        self.were_outdated = events.has_outdated_samplers;
        let is_wanted = has_inherited_timer || events.has_outdated_samplers;
        let is_due = is_wanted && clock::monotonic_ns() >= self.next_attempt_ns;
        if !is_due && self.attempt.is_none() {
            return false;
        }
        // Where threads have rings of their own, no event is inherited.
        let is_possible = events.rings.by_thread.is_none() && !events.has_new_filter();
        let Some(lineage) = context.threads.complete_lineage().filter(|_| is_possible) else {
            self.attempt = None;
            return false;
        };
        let new_events = lineage.threads().len() * new_writers(events).count();
        if self.attempt.is_none() && new_events <= events.pool.max_new_samplers().min(MAX_EVENTS) {
            self.attempt = Some(Reopening::new(lineage.threads().collect()));
            self.next_attempt_ns = clock::monotonic_ns();
        }
        let Some(attempt) = &mut self.attempt else { return false };
        let cpu_before_ns = clock::thread_cpu_ns();
        let progress = attempt.step(context.kernel, events);
        let is_ready = matches!(progress, Progress::Ready(_));
        match progress {
            Progress::Waiting => {}
            Progress::Ready(new_events) => {
                events.pool.replace_samplers(new_events);
                events.has_outdated_samplers = false;
                self.attempt = None;
            }
            Progress::Failed => self.attempt = None,
        }
        self.next_attempt_ns += clock::thread_cpu_ns().saturating_sub(cpu_before_ns) * DELAY_FACTOR;
        is_ready
    }

    /// Returns how soon the next step is wanted, if it should not wait for a ring to fill.
    pub fn delay(&self, events: &PerfEvents) -> Option<Duration> {
        (self.attempt.is_some() && events.has_outdated_samplers).then_some(URGENT_STEP_DELAY)
    }
}

/// Returns the events that each thread gets anew, each with its ring. Prompt samplers need switch records, so
/// those get an event of their own if the trackers write none.
fn new_writers(events: &PerfEvents) -> impl Iterator<Item = (CpuRing<'_>, Attr)> {
    events.rings.cpu_rings().filter_map(|ring| {
        let attr = match ring.kind {
            RingKind::Samples => *events.plan.sampler.as_ref()?.for_cpu(Some(ring.cpu)).next()?,
            RingKind::Tracker if events.plan.is_prompt && !events.has_switch_records => {
                attr::switch_tracker()
            }
            RingKind::Tracker | RingKind::BlockedStacks => return None,
        };
        Some((ring, attr))
    })
}

enum Progress {
    Waiting,
    /// Every thread of the job has these events, or has inherited them. They are disabled.
    Ready(Vec<OwnedFd>),
    Failed,
}

/// A thread that may be in the middle of a `clone` that began before it got the new events.
struct Unconfirmed {
    task: Task,
    /// When the thread got the new events, or `None` if it has not yet.
    opened_ns: Option<u64>,
}

/// One attempt to replace the events of all threads.
struct Reopening {
    unopened: Vec<Task>,
    /// The threads whose next child may lack the new events.
    unconfirmed: QuickMap<Tid, Unconfirmed>,
    /// Those of them that were asleep at the last step, and so not in `clone`. They are confirmed at the
    /// next step, when their earlier fork records have been seen.
    asleep: Vec<Tid>,
    /// The live threads that may lack the new events.
    in_doubt: Vec<Tid>,
    events: Vec<OwnedFd>,
    last_opened_ns: u64,
}

impl Reopening {
    fn new(threads: Vec<Task>) -> Self {
        Self {
            unconfirmed: threads
                .iter()
                .map(|task| (task.tid, Unconfirmed { task: *task, opened_ns: None }))
                .collect(),
            unopened: threads,
            asleep: Vec::new(),
            in_doubt: Vec::new(),
            events: Vec::new(),
            last_opened_ns: clock::monotonic_ns(),
        }
    }

    /// Handles a record of a tracker or of a sampling event.
    fn note(&mut self, record: &PerfRecord<'_>, time_ns: u64) {
        match record {
            PerfRecord::Fork { task, creator } => {
                if self.unconfirmed.contains_key(&creator.tid) || self.in_doubt.contains(&creator.tid) {
                    self.in_doubt.push(task.tid);
                }
                self.confirm(creator.tid, time_ns);
            }
            PerfRecord::Exit(task) => {
                self.unconfirmed.remove(&task.tid);
                self.in_doubt.retain(|tid| *tid != task.tid);
            }
            // An `exec` may have changed the thread's tid, so that it was skipped as one that had ended.
            PerfRecord::Comm { task, by_exec: true, .. } => self.in_doubt.push(task.tid),
            // A thread that was sampled in user space was not in `clone`.
            PerfRecord::Sample(sample) if sample.kernel_chain.iter().len() == 0 => {
                self.confirm(sample.task.tid, time_ns);
            }
            _ => {}
        }
    }

    /// Notes that the thread was not in the middle of creating a child at `time_ns`.
    fn confirm(&mut self, tid: Tid, time_ns: u64) {
        let opened_ns = self.unconfirmed.get(&tid).and_then(|thread| thread.opened_ns);
        if opened_ns.is_some_and(|opened_ns| opened_ns < time_ns) {
            self.unconfirmed.remove(&tid);
        }
    }

    /// Opens some more events, and checks whether the attempt is over. Call it after each pass over the
    /// rings.
    fn step(&mut self, kernel: &dyn Kernel, events: &PerfEvents) -> Progress {
        for tid in self.asleep.drain(..) {
            self.unconfirmed.remove(&tid);
        }
        if self.unconfirmed.is_empty() && self.in_doubt.is_empty() {
            return Progress::Ready(std::mem::take(&mut self.events));
        }
        let began_ns = clock::monotonic_ns();
        while clock::monotonic_ns() < began_ns + MAX_STEP_NS
            && let Some(task) = self.unopened.pop()
        {
            if self.open(kernel, events, task).is_err_and(|errno| errno != Errno::ESRCH) {
                return Progress::Failed;
            }
            self.last_opened_ns = clock::monotonic_ns();
            if let Some(thread) = self.unconfirmed.get_mut(&task.tid) {
                thread.opened_ns = Some(self.last_opened_ns);
            }
        }
        if began_ns > self.last_opened_ns + ATTEMPT_TIMEOUT_NS {
            return Progress::Failed;
        }
        for Unconfirmed { task, .. } in self.unconfirmed.values().filter(|thread| thread.opened_ns.is_some())
        {
            let stat = read_thread_stat(kernel, task.pid, task.tid);
            if stat.is_none_or(|stat| !matches!(stat.state, 'R' | 'D')) {
                self.asleep.push(task.tid);
            }
        }
        Progress::Waiting
    }

    /// Opens the new events of one thread, disabled.
    fn open(&mut self, kernel: &dyn Kernel, events: &PerfEvents, task: Task) -> nix::Result<()> {
        // The tid of a thread that has ended may have been reused by another process.
        read_thread_stat(kernel, task.pid, task.tid).ok_or(Errno::ESRCH)?;
        for (ring, mut attr) in new_writers(events) {
            attr.set_disabled(1);
            let event = kernel.open_event(&attr, task.tid, Some(ring.cpu))?;
            kernel.redirect(event.as_fd(), ring.fd)?;
            self.events.push(event);
        }
        Ok(())
    }
}
