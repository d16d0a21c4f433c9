//! Reads, at random moments, where the threads that feed a GPU are blocked. Samples show them only on a CPU.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use perftap_common::clock;
use perftap_common::process::Tid;
use perftap_common::random::Random;
use perftap_common::recording::gpu::{Probe, ProbedState};

use super::tracers::Tracer;
use crate::perf::record::Task;
use crate::proc::scheduling;
use crate::proc::system_call::Unread;
use crate::proc::tasks::read_thread_stat;
use crate::sources::blocked::BlockedReader;
use crate::sources::context::Context;
use crate::sources::source::delay_until;

/// This bounds the agent's share of a CPU.
const ROUND_BUDGET_NS: u64 = 1_000_000;

pub struct Prober {
    next_round_ns: u64,
    random: Random,
}

impl Prober {
    pub fn new() -> Self {
        Self { next_round_ns: 0, random: Random::seeded_by_clock() }
    }

    /// Probes the tracers' threads if that is due. Returns the delay until the next call.
    pub fn poll(
        &mut self,
        tracers: &[Tracer],
        reader: &mut BlockedReader,
        context: &mut Context,
        probes: &mut Vec<Probe>,
    ) -> Duration {
        let now_ns = clock::monotonic_ns();
        if now_ns >= self.next_round_ns {
            // A round that is a little late does not delay the next, so that the mean interval is the nominal one.
            let due_ns = self.next_round_ns.max(now_ns.saturating_sub(Probe::INTERVAL_NS / 2));
            self.next_round_ns = due_ns + Probe::INTERVAL_NS / 2 + self.random.below(Probe::INTERVAL_NS);
            reader.may_read &= !context.events.has_new_filter();
            let mut threads = calling_threads(tracers);
            // No thread may always come last.
            let first = self.random.below(threads.len() as u64) as usize;
            threads.rotate_left(first);
            for task in threads {
                probes.extend(probe(task, reader, context));
                if clock::monotonic_ns() > now_ns + ROUND_BUDGET_NS {
                    break;
                }
            }
        }
        delay_until(self.next_round_ns)
    }
}

/// A main thread is probed even before its first call, so that the wait before that is explained too.
fn calling_threads(tracers: &[Tracer]) -> Vec<Task> {
    let mut threads = Vec::new();
    for tracer in tracers {
        let pid = tracer.process.pid;
        let callers = tracer.buffer.callers.iter().map(|tid| Tid(tid.load(Relaxed))).filter(|tid| tid.0 != 0);
        for tid in callers.chain([pid.main_thread()]) {
            if !threads.contains(&Task { pid, tid }) {
                threads.push(Task { pid, tid });
            }
        }
    }
    threads
}

fn probe(task: Task, reader: &mut BlockedReader, context: &mut Context) -> Option<Probe> {
    let (kernel, stacks) = (context.kernel, context.stacks.as_mut()?);
    // These stay the same for as long as the thread gets no CPU.
    let progress =
        || scheduling::read_times(kernel, task.pid, task.tid).map(|times| (times.turns, times.cpu_ns));
    let (before, time_ns) = (progress(), clock::monotonic_ns());
    let state = match reader.read(task, stacks) {
        Ok(blocked) if before.is_some() && progress() == before => {
            ProbedState::Blocked { node: blocked.stack.node, whole: blocked.stack.is_whole }
        }
        Ok(_) => ProbedState::Unread,
        Err(Unread::Running) => ProbedState::Runnable,
        Err(Unread::Refused) if read_thread_stat(kernel, task.pid, task.tid)?.state == 'R' => {
            ProbedState::Runnable
        }
        Err(Unread::Refused) => ProbedState::Unread,
        Err(Unread::Ended) => return None,
    };
    Some(Probe { time_ns, thread: stacks.intern_thread(task), state })
}
