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
use crate::perf::plan::Opener;
use crate::perf::record::{Record, Task};
use crate::perf::streams::{Kind, Streams};
use crate::proc::tree::read_thread_stat;
use crate::runtime::QuickMap;

/// Nobody drains the rings while this many events are enabled and closed, so there is a limit.
pub const MOST_EVENTS: usize = 2048;

/// Events are opened for this long at a time, and the rings are drained in between.
const SLICE_NS: u64 = 1_000_000;

/// How long after the last event was opened an attempt is given up.
const TIMEOUT_NS: u64 = 300_000_000;

pub enum Progress {
    Waiting,
    /// Every thread of the job has these events, or has inherited them. They are disabled.
    Ready(Vec<OwnedFd>),
    Failed,
}

/// One attempt.
pub struct Reopening {
    unopened: Vec<Task>,
    /// The threads whose next child may lack the new events, each with the time from which it has had them.
    unconfirmed: QuickMap<Tid, (Task, u64)>,
    /// Those of them that were asleep at the last step. Their records up to then come before the next.
    asleep: Vec<Tid>,
    /// Live threads that may lack the new events.
    in_doubt: Vec<Tid>,
    events: Vec<OwnedFd>,
    last_opened_ns: u64,
}

impl Reopening {
    pub fn new(threads: Vec<Task>) -> Self {
        Self {
            unconfirmed: threads.iter().map(|task| (task.tid, (*task, u64::MAX))).collect(),
            unopened: threads,
            asleep: Vec::new(),
            in_doubt: Vec::new(),
            events: Vec::new(),
            last_opened_ns: clock::monotonic_ns(),
        }
    }

    pub fn note(&mut self, record: &Record<'_>, time_ns: u64) {
        match record {
            Record::Born { task, creator } => {
                if self.unconfirmed.contains_key(&creator.tid) || self.in_doubt.contains(&creator.tid) {
                    self.in_doubt.push(task.tid);
                }
                self.confirm(creator.tid, time_ns);
            }
            Record::Died(task) => {
                self.unconfirmed.remove(&task.tid);
                self.in_doubt.retain(|tid| *tid != task.tid);
            }
            // The thread may have changed its number, and so have been taken for one that had ended.
            Record::Named { task, by_exec: true, .. } => self.in_doubt.push(task.tid),
            Record::Sample(sample) if sample.kernel_chain.iter().len() == 0 => {
                self.confirm(sample.task.tid, time_ns);
            }
            _ => {}
        }
    }

    /// At `time_ns` the thread was not in the middle of creating a child.
    fn confirm(&mut self, tid: Tid, time_ns: u64) {
        if self.unconfirmed.get(&tid).is_some_and(|(_, opened_ns)| *opened_ns < time_ns) {
            self.unconfirmed.remove(&tid);
        }
    }

    /// To be called after each pass over the rings.
    pub fn step(&mut self, kernel: &dyn Kernel, sampler: &Opener, streams: &Streams) -> Progress {
        for tid in self.asleep.drain(..) {
            self.unconfirmed.remove(&tid);
        }
        if self.unconfirmed.is_empty() && self.in_doubt.is_empty() {
            return Progress::Ready(std::mem::take(&mut self.events));
        }
        let began_ns = clock::monotonic_ns();
        while clock::monotonic_ns() < began_ns + SLICE_NS
            && let Some(task) = self.unopened.pop()
        {
            if self.open(kernel, sampler, streams, task).is_err_and(|errno| errno != Errno::ESRCH) {
                return Progress::Failed;
            }
            self.last_opened_ns = clock::monotonic_ns();
            if let Some((_, opened_ns)) = self.unconfirmed.get_mut(&task.tid) {
                *opened_ns = self.last_opened_ns;
            }
        }
        if began_ns > self.last_opened_ns + TIMEOUT_NS {
            return Progress::Failed;
        }
        for (task, _) in self.unconfirmed.values().filter(|(_, opened_ns)| *opened_ns != u64::MAX) {
            let stat = read_thread_stat(kernel, task.pid, task.tid);
            if stat.is_none_or(|stat| !matches!(stat.state, 'R' | 'D')) {
                self.asleep.push(task.tid);
            }
        }
        Progress::Waiting
    }

    fn open(
        &mut self,
        kernel: &dyn Kernel,
        sampler: &Opener,
        streams: &Streams,
        task: Task,
    ) -> nix::Result<()> {
        // The number of a thread that has ended may have gone to another process.
        read_thread_stat(kernel, task.pid, task.tid).ok_or(Errno::ESRCH)?;
        let mut attr = *sampler.attr();
        attr.set_disabled(1);
        for stream in streams.iter().filter(|stream| stream.kind == Kind::Samples) {
            let event = kernel.open_event(&attr, task.tid, Some(stream.cpu))?;
            kernel.redirect(event.as_fd(), stream.fd())?;
            self.events.push(event);
        }
        Ok(())
    }
}
