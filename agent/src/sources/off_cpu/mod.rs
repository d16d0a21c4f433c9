//! The source of off-CPU time: how long each thread was blocked or waited for a CPU, and, if this user
//! may sample in the scheduler, the stacks that it blocked in.

mod accounting;

use perftap_common::metric::OFF_CPU;
use perftap_common::recording::frame::{Frame, Reading, Scope, Source};
use perftap_common::spec::Spec;

use super::context::Context;
use super::source::{ArmedSource, Checkpoint, CheckpointKind, Event, RunningSource, Start};
use crate::kernel::Kernel;
use crate::perf::record::{PerfRecord, Task};
use crate::perf::rings::{ItemOrigin, RingKind};
use crate::proc::scheduling;
use accounting::{OffCpuAccounts, ThreadState};

pub fn arm(context: &Context, spec: &Spec) -> Option<Box<dyn ArmedSource>> {
    if !spec.off_cpu || context.is_per_cpu() {
        return None;
    }
    Some(Box::new(ArmedOffCpu))
}

/// There is nothing to prepare, because the plan has already asked for switch records and their stacks.
struct ArmedOffCpu;

impl ArmedSource for ArmedOffCpu {
    fn start(self: Box<Self>, context: &mut Context, start: &mut Start) -> Box<dyn RunningSource> {
        context.threads.read_initial_stats(context.kernel);
        let mut accounts = OffCpuAccounts::new(start.time_ns);
        for thread in &context.threads.initial {
            let task = Task { pid: thread.pid, tid: thread.tid };
            let state = if thread.stat.state == 'R' { ThreadState::Running } else { ThreadState::Blocked };
            accounts.add_initial_thread(task, state, read_run_delay_ns(context.kernel, task).unwrap_or(0));
        }
        Box::new(RunningOffCpu { accounts, has_lost_stacks: false })
    }
}

struct RunningOffCpu {
    accounts: OffCpuAccounts,
    has_lost_stacks: bool,
}

impl RunningSource for RunningOffCpu {
    fn observe(&mut self, context: &mut Context, event: &Event<'_>) {
        match *event {
            Event::Record { record, origin, .. } => self.note(context, record, origin),
            Event::Late { thread, is_born_in_window } => self.accounts.note_late(thread, is_born_in_window),
            Event::AgentThread { task, .. } | Event::Unseen { task, .. } => self.accounts.forget_thread(task),
            Event::Displaced { task, length_ns, .. } => self.accounts.excuse(task.tid, length_ns),
            Event::TrackerGap => {}
        }
    }

    fn checkpoint(&mut self, context: &mut Context, checkpoint: &mut Checkpoint) {
        self.accounts.advance_to(checkpoint.time_ns, |task| read_run_delay_ns(context.kernel, task));
        for (counter, planned) in context.events.plan.counters.iter().enumerate() {
            // The source of counters has withdrawn these if any switch record is missing.
            if planned.counter.source == Ok(Source::SwitchRecords)
                && let Some(index) = OFF_CPU.iter().position(|name| *name == planned.counter.name)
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
        if !self.has_lost_stacks {
            return Vec::new();
        }
        vec!["threads switched faster than their stacks could be read, so some blocked time has none".into()]
    }
}

impl RunningOffCpu {
    fn note(&mut self, context: &mut Context, record: &PerfRecord<'_>, origin: &ItemOrigin) {
        let Some(stacks) = &mut context.stacks else { return };
        match (origin.kind, record) {
            (RingKind::BlockedStacks, PerfRecord::Sample(sample)) => {
                if let Some(stack) = stacks.intern_stack(sample, origin) {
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
