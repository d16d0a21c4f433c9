//! The source of off-CPU time: how long each thread was blocked or waited for a CPU, and the stacks that it
//! blocked in.
//!
//! `accounting` follows the switch records, and `waits` divides the blocked time between stacks. If this user may
//! sample in the scheduler, the kernel gives a stack for each switch. `rounds` reads all the others.

mod accounting;
mod rounds;
mod waits;

use std::time::Duration;

use perftap_common::metric::{GIL_WAIT_TIME, OFF_CPU};
use perftap_common::recording::frame::{Frame, Missing, MissingStatus, Reading, Scope, Source};
use perftap_common::spec::Spec;

use super::blocked::BlockedReader;
use super::context::Context;
use super::source::{ArmedSource, Checkpoint, CheckpointKind, Event, RunningSource, Start};
use crate::kernel::Kernel;
use crate::perf::record::{PerfRecord, Task};
use crate::perf::rings::{ItemOrigin, RingKind};
use crate::proc::scheduling;
use accounting::{OffCpuAccounts, ThreadState};
use rounds::Rounds;
use waits::{LONG_WAIT_NS, ROUND_INTERVAL_NS};

pub fn arm(context: &Context, spec: &Spec) -> Option<Box<dyn ArmedSource>> {
    if !spec.off_cpu || context.is_per_cpu() {
        return None;
    }
    Some(Box::new(ArmedOffCpu { wants_stacks: spec.stack_bytes > 0 }))
}

/// There is nothing to prepare, because the plan has already asked for switch records and their stacks.
struct ArmedOffCpu {
    wants_stacks: bool,
}

impl ArmedSource for ArmedOffCpu {
    fn start(self: Box<Self>, context: &mut Context, start: &mut Start) -> Box<dyn RunningSource> {
        context.threads.read_initial_stats(context.kernel);
        let mut accounts = OffCpuAccounts::new(start.time_ns);
        for thread in &context.threads.initial {
            let task = Task { pid: thread.pid, tid: thread.tid };
            let state = if thread.stat.state == 'R' { ThreadState::Running } else { ThreadState::Blocked };
            accounts.add_initial_thread(task, state, read_run_delay_ns(context.kernel, task).unwrap_or(0));
        }
        // Without switch records, nothing would show that a thread has stayed blocked.
        let reads_stacks = self.wants_stacks && context.events.plan.needs_switch_records();
        let rounds = reads_stacks
            .then(|| Rounds::new(BlockedReader::new(context.kernel, !context.python.is_forbidden)));
        Box::new(RunningOffCpu { accounts, rounds, has_lost_stacks: false })
    }
}

struct RunningOffCpu {
    accounts: OffCpuAccounts,
    rounds: Option<Rounds>,
    has_lost_stacks: bool,
}

impl RunningSource for RunningOffCpu {
    fn observe(&mut self, context: &mut Context, event: &Event<'_>) {
        if let Some(rounds) = &mut self.rounds {
            rounds.reader.python.observe(event);
        }
        match *event {
            Event::Record { record, origin, .. } => self.note(context, record, origin),
            Event::Late { thread, is_born_in_window } => self.accounts.note_late(thread, is_born_in_window),
            Event::AgentThread { task, .. } | Event::Unseen { task, .. } => self.accounts.forget_thread(task),
            Event::Displaced { task, length_ns, .. } => self.accounts.excuse(task.tid, length_ns),
            Event::TrackerGap => {}
            // No switches are summed in a window that measures off-CPU time.
            Event::MoreSwitches { .. } => {}
        }
    }

    fn poll(&mut self, context: &mut Context) -> Option<Duration> {
        // Those counters are withdrawn once a record is missing.
        let rounds = self.rounds.as_mut().filter(|_| context.events.plan.needs_switch_records())?;
        Some(rounds.poll(&mut self.accounts, context))
    }

    fn checkpoint(&mut self, context: &mut Context, checkpoint: &mut Checkpoint) {
        self.withdraw_unread_gil_time(context, checkpoint);
        self.accounts.advance_to(checkpoint.time_ns, checkpoint.is_last(), |task| {
            read_run_delay_ns(context.kernel, task)
        });
        for (counter, planned) in context.events.plan.counters.iter().enumerate() {
            // The source of counters has withdrawn these if any switch record is missing.
            if planned.counter.source == Ok(Source::SwitchRecords)
                && let Some(index) =
                    OFF_CPU.iter().chain([&GIL_WAIT_TIME]).position(|name| *name == planned.counter.name)
            {
                for (task, times_ns) in self.accounts.rows() {
                    checkpoint.add_row(
                        Scope::Thread(task.pid, task.tid),
                        counter,
                        Reading::exact(times_ns[index]),
                    );
                }
            }
        }
        let waits = self.accounts.take_waits();
        if !waits.is_empty() {
            checkpoint.frames.push(Frame::Waits(waits));
        }
        if checkpoint.kind == (CheckpointKind::Retained { ends_tables: true }) {
            self.accounts.forget_stacks();
        }
    }

    fn caveats(&self, _context: &Context) -> Vec<String> {
        let mut caveats = Vec::new();
        if self.has_lost_stacks {
            caveats.push(
                "threads switched faster than their stacks could be read, so some blocked time has none"
                    .into(),
            );
        }
        if self.accounts.has_estimates() {
            caveats.push(format!(
                "waits of under {} ms were sampled about every {} ms, so their time in each stack is an estimate, and \
                 only the sampled ones are counted",
                LONG_WAIT_NS / 1_000_000,
                ROUND_INTERVAL_NS / 1_000_000
            ));
        }
        if let Some(Rounds { reader, .. }) = &self.rounds {
            caveats.extend(reader.caveats());
            caveats.extend_from_slice(reader.python.caveats());
        }
        caveats
    }
}

impl RunningOffCpu {
    /// Only a thread's stack shows that it waits for the GIL, so without stacks that time is not known.
    fn withdraw_unread_gil_time(&self, context: &mut Context, checkpoint: &mut Checkpoint) {
        let Some(Rounds { reader, .. }) = &self.rounds else { return };
        let counters = &context.events.plan.counters;
        if (!reader.refusals.is_empty() || !reader.python.caveats().is_empty())
            && let Some(index) = counters.iter().position(|planned| planned.counter.name == GIL_WAIT_TIME)
            && counters[index].counter.source.is_ok()
        {
            let missing = Missing {
                status: MissingStatus::NotCounted,
                why: "it needs the blocked stacks of all Python threads".into(),
            };
            checkpoint.withdraw(&mut context.events.plan, index, missing);
        }
    }

    fn note(&mut self, context: &mut Context, record: &PerfRecord<'_>, origin: &ItemOrigin) {
        let Some(stacks) = &mut context.stacks else { return };
        match (origin.kind, record) {
            (RingKind::BlockedStacks, PerfRecord::Sample(sample)) => {
                // Python's frames would have changed by now, so its threads are left to the rounds.
                let is_python = self
                    .rounds
                    .as_mut()
                    .is_some_and(|rounds| rounds.reader.python.is_python(sample.task.pid, stacks.code()));
                if !is_python && let Some(stack) = stacks.intern_stack(sample, origin) {
                    self.accounts.set_stack(sample.task.tid, stack);
                }
            }
            (RingKind::BlockedStacks, PerfRecord::Lost(count)) => self.has_lost_stacks |= *count > 0,
            (RingKind::Tracker, _) => {
                self.accounts.note(record, origin.time_ns);
                // A thread with a row needs a name in the recording, even if it is never sampled.
                if let PerfRecord::Fork { task, .. } | PerfRecord::Comm { task, .. } = *record
                    && self.accounts.has_own_row(task)
                {
                    stacks.intern_thread(task);
                }
            }
            _ => {}
        }
    }
}

/// Returns how long a thread has been ready to run without having a CPU, in all its life.
fn read_run_delay_ns(kernel: &dyn Kernel, Task { pid, tid }: Task) -> Option<u64> {
    Some(scheduling::read_times(kernel, pid, tid)?.run_delay_ns)
}
