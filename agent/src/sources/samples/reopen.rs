//! Replaces inherited sampling events with ones whose period can be changed.
//!
//! `PERF_EVENT_IOC_PERIOD` does not reach the copy of an event that a thread has inherited. So when
//! such a thread turns out to be busy, every live thread gets new events, and the old ones are closed.
//!
//! A child whose creation was under way when its creator got the new events may lack them. The new
//! events therefore stay disabled until each thread has been seen outside `clone`, and until every
//! child that is in doubt has ended. If that takes too long, they are closed and the old ones stay.

use std::os::fd::{AsFd, OwnedFd};

use nix::errno::Errno;
use perftap_common::clock;
use perftap_common::process::Tid;

use crate::kernel::Kernel;
use crate::perf::plan::EventAttrs;
use crate::perf::record::{PerfRecord, Task};
use crate::perf::rings::{RingKind, RingSet};
use crate::proc::tasks::read_thread_stat;
use crate::runtime::QuickMap;

/// The most events that one attempt may open. The rings are not drained while the new events are enabled
/// and the old ones closed, so that must not take long.
pub const MAX_EVENTS: usize = 2048;

/// Events are opened for this long at a time, and the rings are drained in between.
const MAX_STEP_NS: u64 = 1_000_000;

/// An attempt is given up this long after its last event was opened.
const ATTEMPT_TIMEOUT_NS: u64 = 300_000_000;

pub enum Progress {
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
pub struct Reopening {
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
    pub fn new(threads: Vec<Task>) -> Self {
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
    pub fn note(&mut self, record: &PerfRecord<'_>, time_ns: u64) {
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
    pub fn step(&mut self, kernel: &dyn Kernel, sampler: &EventAttrs, rings: &RingSet) -> Progress {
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
            if self.open(kernel, sampler, rings, task).is_err_and(|errno| errno != Errno::ESRCH) {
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

    /// Opens a disabled sampling event for one thread on each CPU.
    fn open(
        &mut self,
        kernel: &dyn Kernel,
        sampler: &EventAttrs,
        rings: &RingSet,
        task: Task,
    ) -> nix::Result<()> {
        // The tid of a thread that has ended may have been reused by another process.
        read_thread_stat(kernel, task.pid, task.tid).ok_or(Errno::ESRCH)?;
        let mut attr = *sampler.attr();
        attr.set_disabled(1);
        for ring in rings.cpu_rings().filter(|ring| ring.kind == RingKind::Samples) {
            let event = kernel.open_event(&attr, task.tid, Some(ring.cpu))?;
            kernel.redirect(event.as_fd(), ring.fd)?;
            self.events.push(event);
        }
        Ok(())
    }
}
