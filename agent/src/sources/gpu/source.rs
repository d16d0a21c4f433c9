//! Joins the agent's tracers to one measurement.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use perftap_common::clock;
use perftap_common::gpu::buffer::MessageKind;
use perftap_common::process::{Pid, Tid};
use perftap_common::recording::frame::Frame;
use perftap_common::recording::gpu::{GpuActivity, GpuDefinitions};
use perftap_common::spec::Spec;

use super::call_stacks::CallStacks;
use super::probes::Prober;
use super::tracers::{MAX_TRACERS, SharedTracers, TraceOrder, Tracer};
use crate::sources::blocked::BlockedReader;
use crate::sources::context::Context;
use crate::sources::source::{ArmedSource, Checkpoint, CheckpointKind, Event, RunningSource, Start};

/// The longest waits for the tracers. Both are well within the time for which a controller waits for an agent.
const START_TIMEOUT_NS: u64 = 2_000_000_000;
const STOP_TIMEOUT_NS: u64 = 1_500_000_000;
const ANSWER_POLL_INTERVAL: Duration = Duration::from_micros(250);

/// A tracer sends several messages a second, so one that has sent none for this long is stuck.
const MAX_SILENCE_NS: u64 = 3_000_000_000;

const MAX_CAVEATS: usize = 32;
const MAX_CAVEAT_BYTES: usize = 1024;

pub fn arm(context: &Context, spec: &Spec, tracers: &SharedTracers) -> Option<Box<dyn ArmedSource>> {
    if !context.events.plan.traces_gpu {
        return None;
    }
    let measurement = tracers.lock().add_measurement();
    let mut source = Box::new(GpuSource {
        tracers: Arc::clone(tracers),
        order: TraceOrder { measurement, wants_stacks: spec.stack_bytes > 0, start_ns: u64::MAX },
        reader: BlockedReader::new(context.kernel, !context.python.is_forbidden),
        call_stacks: CallStacks::default(),
        prober: Prober::new(),
        definitions: Some(Vec::new()),
        activity: GpuActivity::default(),
        caveats: spec.gpu.obstacles.lines().map(String::from).collect(),
    });
    source.start_traces();
    Some(source)
}

/// The armed and the running source are one type, because traces begin before the start and are cut by time.
struct GpuSource {
    tracers: SharedTracers,
    order: TraceOrder,
    reader: BlockedReader,
    call_stacks: CallStacks,
    prober: Prober,
    /// This is present if a frame of them is due.
    definitions: Option<Vec<GpuDefinitions>>,
    activity: GpuActivity,
    caveats: Vec<String>,
}

impl ArmedSource for GpuSource {
    /// The wait may last for hours, and tracing slows every launch. The vendor's library stays ready.
    fn hold(&mut self, _context: &Context) {
        self.tracers.lock().stop(self.order.measurement, 0);
        self.await_answers(STOP_TIMEOUT_NS, &mut |_| {});
    }

    fn start(mut self: Box<Self>, context: &mut Context, start: &mut Start) -> Box<dyn RunningSource> {
        self.order.start_ns = start.time_ns;
        self.tracers.lock().set_start(start.time_ns);
        self.resume(context);
        self
    }
}

impl RunningSource for GpuSource {
    /// A stack is unwound with the mappings that its process had at its time, so it goes between the records.
    fn look_ahead(&mut self, context: &mut Context) {
        self.receive_all(context);
    }

    fn observe(&mut self, context: &mut Context, event: &Event<'_>) {
        self.reader.python.observe(event);
        if let Event::Record { origin, .. } = event {
            self.unwind_until(origin.time_ns, context);
        }
    }

    fn poll(&mut self, context: &mut Context) -> Option<Duration> {
        self.unwind_until(context.drained_until_ns, context);
        let tracers = self.tracers.lock();
        if tracers.all.is_empty() || !tracers.is_tracing(self.order.measurement) {
            return None;
        }
        self.reader.may_read &= self.order.wants_stacks;
        Some(self.prober.poll(&tracers.all, &mut self.reader, context, &mut self.activity.probes))
    }

    fn checkpoint(&mut self, context: &mut Context, checkpoint: &mut Checkpoint) {
        if checkpoint.is_last() {
            self.tracers.lock().stop(self.order.measurement, checkpoint.time_ns);
            self.await_answers(STOP_TIMEOUT_NS, &mut |source| {
                source.receive_all(context);
                // These samples are from after the window, and a full ring would pass for a loss.
                context.events.rings.discard_samples();
            });
        } else {
            // The window goes on after an `exec` that has failed.
            self.resume(context);
        }
        Arc::clone(&self.tracers).lock().remove_if(&mut |tracer| self.check(tracer, context, checkpoint));
        if checkpoint.kind != CheckpointKind::Flush {
            self.unwind_until(u64::MAX, context);
        }
        checkpoint.frames.extend(self.definitions.take().map(Frame::GpuDefinitions));
        let activity = std::mem::take(&mut self.activity);
        if !activity.batches.is_empty()
            || !activity.ended.is_empty()
            || !activity.probes.is_empty()
            || !activity.stacks.is_empty()
        {
            checkpoint.frames.push(Frame::GpuActivity(Box::new(GpuActivity {
                origin_ns: self.order.start_ns,
                ..activity
            })));
        }
    }

    fn caveats(&self, _context: &Context) -> Vec<String> {
        let mut caveats = self.caveats.clone();
        if self.tracers.lock().has_refused {
            caveats.push(format!(
                "some processes' GPU work is missing, since an agent traces at most {MAX_TRACERS}"
            ));
        }
        if self.order.wants_stacks {
            caveats.extend(self.reader.caveats());
        }
        caveats
    }
}

impl Drop for GpuSource {
    fn drop(&mut self) {
        self.tracers.lock().stop(self.order.measurement, 0);
    }
}

impl GpuSource {
    fn start_traces(&mut self) {
        self.tracers.lock().start(self.order);
        self.await_answers(START_TIMEOUT_NS, &mut |_| {});
    }

    fn resume(&mut self, context: &Context) {
        if !self.tracers.lock().is_tracing(self.order.measurement) {
            self.start_traces();
        }
        self.tracers.lock().drain_thread.clone_from(&context.drain_thread);
    }

    /// Waits until every tracer that is not stuck has carried out its request.
    fn await_answers(&mut self, timeout_ns: u64, meanwhile: &mut dyn FnMut(&mut Self)) {
        let deadline_ns = clock::monotonic_ns() + timeout_ns;
        let is_awaited = |tracer: &Tracer| {
            tracer.was_responsive && !tracer.buffer.has_answered() && !tracer.is_abandoned()
        };
        while self.tracers.lock().all.iter().any(is_awaited) && clock::monotonic_ns() < deadline_ns {
            std::thread::sleep(ANSWER_POLL_INTERVAL);
            meanwhile(self);
        }
    }

    /// Takes a tracer's latest messages, and returns whether its process has gone.
    fn check(&mut self, tracer: &mut Tracer, context: &mut Context, checkpoint: &Checkpoint) -> bool {
        let (is_abandoned, has_answered) = (tracer.is_abandoned(), tracer.buffer.has_answered());
        self.receive(tracer, context);
        let pid = tracer.process.pid;
        let is_silent = checkpoint.time_ns.saturating_sub(tracer.heard_ns) > MAX_SILENCE_NS;
        let is_stuck = if checkpoint.is_last() { !has_answered } else { is_silent };
        if is_abandoned {
            self.activity.ended.push((tracer.trace, checkpoint.time_ns));
            if tracer.buffer.has_ended.load(Relaxed) == 0 && !(checkpoint.is_last() && has_answered) {
                self.add_caveat(
                    "a process has ended without notice, as by a signal, so its last GPU work may be missing"
                        .into(),
                );
            }
        } else if is_stuck {
            self.add_caveat(format!(
                "the GPU's driver has not answered in process {pid}, or that is stopped, so some of its work is missing"
            ));
        }
        // With no trackers, nothing else tells of the libraries that a process loads.
        if context.threads.lineage.is_none()
            && let Some(stacks) = &mut context.stacks
        {
            stacks.add_missed_mappings(pid);
        }
        is_abandoned
    }

    fn receive_all(&mut self, context: &mut Context) {
        for tracer in &mut Arc::clone(&self.tracers).lock().all {
            self.receive(tracer, context);
        }
    }

    fn receive(&mut self, tracer: &mut Tracer, context: &mut Context) {
        let (pid, tid) = (tracer.process.pid, Tid(tracer.buffer.tracer_tid.load(Relaxed)));
        // The tracers of other processes are found by their names, as other agents are.
        if pid == Pid::current() && tid.0 != 0 && !context.threads.agent_threads.contains(&tid) {
            context.threads.agent_threads.push(tid);
        }
        // A tracer that keeps sending must not keep the agent here.
        let (mut budget, mut payload) = (tracer.buffer.unread_bytes(), Vec::new());
        while budget > 0
            && let Some((kind, trace)) = tracer.buffer.receive(&mut payload)
        {
            budget = budget.saturating_sub(payload.len() + 1);
            // The job's threads send stacks even while the tracer's own is stuck.
            if kind != MessageKind::Stack {
                tracer.heard_ns = clock::monotonic_ns();
            }
            let payload = std::mem::take(&mut payload);
            match kind {
                _ if trace != tracer.trace => {}
                MessageKind::Definitions => self.definitions.get_or_insert_default().push(GpuDefinitions {
                    trace,
                    pid,
                    encoded: payload,
                }),
                MessageKind::Batch => self.activity.batches.push((trace, payload)),
                MessageKind::Stack => self.call_stacks.add(trace, pid, payload),
                MessageKind::Caveat => self.add_caveat(
                    String::from_utf8_lossy(&payload[..payload.len().min(MAX_CAVEAT_BYTES)]).into(),
                ),
            }
        }
    }

    fn unwind_until(&mut self, time_ns: u64, context: &mut Context) {
        if let Some(stacks) = &mut context.stacks {
            self.call_stacks.unwind_until(
                time_ns,
                stacks,
                &mut self.reader.python,
                &mut self.activity.stacks,
            );
        }
    }

    fn add_caveat(&mut self, caveat: String) {
        if self.caveats.len() < MAX_CAVEATS && !caveat.is_empty() && !self.caveats.contains(&caveat) {
            self.caveats.push(caveat);
        }
    }
}
