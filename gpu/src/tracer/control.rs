//! A tracer's thread, which carries out its agent's requests and sends batches during a trace.

use std::collections::VecDeque;
use std::ops::Deref;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::{Pid, gettid};
use perftap_common::clock;
use perftap_common::control::futex;
use perftap_common::gpu::buffer::{MessageKind, NO_TRACE, RELEASED, TraceBuffer};

use super::backend::Backend;
use super::recorder::{Call, OpenCall, Recorder};
use super::roles::Role;
use super::trace::Trace;
use crate::guard::{self, guarded, lock};

const BATCH_INTERVAL: Duration = Duration::from_millis(50);
const IDLE_INTERVAL: Duration = Duration::from_millis(250);

/// A tracer that has no agent looks for one at intervals that grow between these.
const MIN_SEARCH_INTERVAL: Duration = Duration::from_millis(500);
const MAX_SEARCH_INTERVAL: Duration = Duration::from_secs(60);

/// After a stop, unfinished work is awaited for this long, since a vendor gives its start only with its end.
const DRAIN_TIMEOUT_NS: u64 = 250_000_000;
const DRAIN_INTERVAL: Duration = Duration::from_millis(1);

/// A trace is given up if its agent leaves this much of it unread.
const MAX_BACKLOG_BYTES: usize = 16 << 20;

/// A call is reported in parts only once it has lasted this long, by when it is clear whether it is a wait.
const MIN_OPEN_CALL_NS: u64 = 1_000_000;

/// The job's threads may send this many extra batches in a burst, and get this many more with each regular one.
const MAX_EXTRA_BATCHES: u32 = 32;
const EXTRA_BATCHES_PER_INTERVAL: u32 = 2;
/// One of the job's threads waits no longer than this for the tracer's own to finish a batch.
const MAX_EXTRA_WAIT_NS: u64 = 1_000_000;

pub struct Tracer {
    recorder: Recorder,
    engine: Mutex<Engine>,
    /// Whether the process is ending, so that the vendor's library may be torn down at any moment.
    is_ending: AtomicBool,
    /// This is 1 while the tracer has a trace or is calling the back end. A process that ends waits for 0.
    busy: AtomicU32,
    extra_batches: AtomicU32,
}

struct Engine {
    api: &'static str,
    backend: Box<dyn Backend>,
    /// The agent's number for the latest trace, which may have failed to start.
    number: u32,
    trace: Option<Trace>,
    /// The messages for which the ring has had no room.
    backlog: VecDeque<(MessageKind, Vec<u8>)>,
    calls: Vec<Call>,
    /// The number of calls since `adapted_ns`, when the budget of stacks was last adapted.
    recent_calls: usize,
    adapted_ns: u64,
}

impl Deref for Tracer {
    type Target = Recorder;

    fn deref(&self) -> &Recorder {
        &self.recorder
    }
}

impl Tracer {
    pub(super) fn new(api: &'static str, recorder: Recorder, backend: Box<dyn Backend>) -> Self {
        let engine = Engine {
            api,
            backend,
            number: NO_TRACE,
            trace: None,
            backlog: VecDeque::new(),
            calls: Vec::new(),
            recent_calls: 0,
            adapted_ns: 0,
        };
        Self {
            recorder,
            engine: Mutex::new(engine),
            is_ending: AtomicBool::new(false),
            busy: AtomicU32::new(0),
            extra_batches: AtomicU32::new(MAX_EXTRA_BATCHES),
        }
    }

    /// This is the body of the tracer's thread. It returns when the process ends.
    pub(super) fn run(&self) {
        let mut search_interval = MIN_SEARCH_INTERVAL;
        while !self.is_ending.load(SeqCst) {
            match self.buffer() {
                Some(buffer) => {
                    self.serve(buffer);
                    self.set_buffer(None);
                    search_interval = MIN_SEARCH_INTERVAL;
                }
                None => {
                    std::thread::sleep(search_interval);
                    search_interval = (2 * search_interval).min(MAX_SEARCH_INTERVAL);
                }
            }
            if !self.is_ending.load(SeqCst) {
                self.set_buffer((self.hooks.connect)());
            }
        }
    }

    /// Returns when the agent has gone, or the process ends.
    fn serve(&self, buffer: &TraceBuffer) {
        buffer.tracer_tid.store(gettid().as_raw().cast_unsigned(), Relaxed);
        lock(&self.engine).number = NO_TRACE;
        loop {
            let (wakeups, requests) = (buffer.wakeups.load(SeqCst), buffer.requests.load(SeqCst));
            let wanted = buffer.wanted.load(SeqCst);
            let agent = Pid::from_raw(buffer.agent_pid.load(Relaxed).cast_signed());
            let is_released = wanted == RELEASED || kill(agent, None) == Err(Errno::ESRCH);
            // This comes before the check, so that a process which ends either waits for the step or prevents it.
            self.busy.store(1, SeqCst);
            let is_ending = self.is_ending.load(SeqCst);

            let mut engine = lock(&self.engine);
            let outcome = guarded(|| {
                if is_ending || is_released {
                    engine.finish(self, buffer, !is_released, is_ending);
                } else {
                    engine.step(self, buffer, wanted);
                }
            });
            if outcome.is_none() {
                engine.abandon(self);
            }
            let is_tracing = engine.trace.is_some();
            drop(engine);

            buffer.has_ended.store(is_ending.into(), SeqCst);
            buffer.answered.store(requests, SeqCst);
            futex::wake(buffer.answered.as_ptr().addr());
            if is_tracing {
                let extra = self.extra_batches.load(Relaxed) + EXTRA_BATCHES_PER_INTERVAL;
                self.extra_batches.store(extra.min(MAX_EXTRA_BATCHES), Relaxed);
            } else {
                self.extra_batches.store(MAX_EXTRA_BATCHES, Relaxed);
                self.busy.store(0, SeqCst);
                futex::wake(self.busy.as_ptr().addr());
            }
            if is_ending || is_released {
                return;
            }
            futex::wait(
                buffer.wakeups.as_ptr().addr(),
                wakeups,
                if is_tracing { BATCH_INTERVAL } else { IDLE_INTERVAL },
            );
        }
    }

    /// Sends a batch from one of the job's threads, within a budget. A pool's worker is often killed as soon as it has
    /// its result. Only a back end whose `collect` cannot block may call this.
    pub fn send_extra_batch(&self) {
        let has_budget =
            self.extra_batches.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
        let Some(buffer) = self.buffer().filter(|_| has_budget) else { return };
        let deadline_ns = clock::monotonic_ns() + MAX_EXTRA_WAIT_NS;
        while clock::monotonic_ns() < deadline_ns {
            if let Ok(mut engine) = self.engine.try_lock() {
                return engine.send_batch(self, buffer);
            }
            std::thread::yield_now();
        }
    }

    /// Has the thread send what it has, and make no further call. A signal handler may call this.
    pub(super) fn end(&self, deadline_ns: u64) {
        self.is_ending.store(true, SeqCst);
        if let Some(buffer) = self.buffer() {
            buffer.wake_tracer();
        }
        while self.busy.load(SeqCst) != 0
            && let Some(left_ns) = deadline_ns.checked_sub(clock::monotonic_ns())
        {
            futex::wait(self.busy.as_ptr().addr(), 1, Duration::from_nanos(left_ns));
        }
    }
}

impl Engine {
    fn step(&mut self, recorder: &Recorder, buffer: &TraceBuffer, wanted: u32) {
        if wanted != self.number {
            // An agent that has gone on to another trace wants nothing more of this one.
            let is_wanted = wanted == NO_TRACE && buffer.stop_ns.load(SeqCst) != 0;
            self.finish(recorder, buffer, is_wanted, false);
            self.number = wanted;
            if wanted != NO_TRACE {
                self.start(recorder, buffer);
            }
        } else if self.trace.is_some() {
            self.send_batch(recorder, buffer);
            let now_ns = clock::monotonic_ns();
            recorder.stacks.adapt(std::mem::take(&mut self.recent_calls), now_ns - self.adapted_ns);
            self.adapted_ns = now_ns;
            recorder.publish_callers(&mut lock(&recorder.callers));
        } else if wanted == NO_TRACE {
            self.backend.tend();
        } else {
            // The trace has failed, and an empty message shows that the thread is not stuck.
            recorder.send(MessageKind::Caveat, self.number, &[]);
        }
    }

    fn start(&mut self, recorder: &Recorder, buffer: &TraceBuffer) {
        if buffer.wants_stacks.load(Relaxed) != 0 {
            (recorder.hooks.find_python)();
        }
        recorder.publish_callers(&mut lock(&recorder.callers));
        let began_ns = clock::monotonic_ns();
        recorder.begin_trace(self.number);
        match self.backend.start(buffer.measurement.load(Relaxed)) {
            Ok(()) => {
                self.trace = Some(Trace::new(began_ns, self.backend.may_have_earlier_work()));
                (self.recent_calls, self.adapted_ns) = (0, began_ns);
            }
            Err(why) => {
                recorder.end_trace();
                recorder.send(MessageKind::Caveat, self.number, why.as_bytes());
            }
        }
    }

    fn send_batch(&mut self, recorder: &Recorder, buffer: &TraceBuffer) {
        let known_ns = self.gather(recorder, buffer, false);
        let Some(trace) = &mut self.trace else { return };
        trace.flush(known_ns);
        if !self.send_messages(recorder)
            && self.backlog.iter().map(|(_, bytes)| bytes.len()).sum::<usize>() > MAX_BACKLOG_BYTES
        {
            self.finish(recorder, buffer, false, false);
        }
    }

    /// Takes the new calls and work. Returns a time by which all calls that launch work have been taken.
    fn gather(&mut self, recorder: &Recorder, buffer: &TraceBuffer, is_last: bool) -> u64 {
        let Self { trace: Some(trace), backend, calls, recent_calls, .. } = self else { return 0 };
        let now_ns = clock::monotonic_ns();
        trace.window_ns = buffer.start_ns.load(SeqCst)..buffer.stop_ns.load(SeqCst);
        let mut known_ns = if is_last { u64::MAX } else { now_ns };
        for caller in lock(&recorder.callers).iter() {
            let mut open = lock(&caller.open);
            let is_ours = |open: &&mut OpenCall| {
                ptr::eq(open.recorder, recorder) && open.trace == recorder.local_trace()
            };
            let Some(OpenCall { call, .. }) = open.as_mut().filter(is_ours) else { continue };
            if is_last || now_ns.saturating_sub(call.start_ns) >= MIN_OPEN_CALL_NS {
                trace.add_open_call(call, now_ns.max(call.reported_until_ns));
            }
            // A back end may learn of a copy only when its call returns.
            if call.function.role == Role::BlockingCopy {
                known_ns = known_ns.min(call.start_ns);
            }
        }
        let mut take_calls = |trace: &mut Trace| {
            recorder.take_calls(calls);
            *recent_calls += calls.len();
            for call in calls.drain(..) {
                trace.add_ended_call(&call);
            }
        };
        take_calls(trace);
        trace.collect(backend.as_mut(), now_ns, is_last, &mut take_calls);
        known_ns
    }

    /// Ends the trace, if there is one. Its last batches are sent if it `is_wanted`.
    fn finish(&mut self, recorder: &Recorder, buffer: &TraceBuffer, is_wanted: bool, is_ending: bool) {
        if self.trace.is_none() {
            return;
        }
        self.backend.drain();
        // Work that a process leaves behind ends with it, and its exit must not be delayed.
        let deadline_ns = clock::monotonic_ns() + DRAIN_TIMEOUT_NS;
        while is_wanted && !is_ending && clock::monotonic_ns() < deadline_ns {
            self.gather(recorder, buffer, false);
            if !self.trace.as_mut().is_some_and(Trace::is_waiting) && !self.backend.has_pending_work() {
                break;
            }
            std::thread::sleep(DRAIN_INTERVAL);
        }
        let known_ns = self.gather(recorder, buffer, true);
        self.backend.stop();
        if let Some(trace) = self.trace.as_mut().filter(|_| is_wanted) {
            trace.flush(known_ns);
            trace.add_final_caveats(self.api);
            if recorder.has_dropped_calls.load(Relaxed) {
                trace.add_caveat(format!(
                    "{} was called faster than the calls could be kept, so some are missing",
                    self.api
                ));
            }
            let deadline_ns = clock::monotonic_ns() + DRAIN_TIMEOUT_NS;
            while !self.send_messages(recorder) && clock::monotonic_ns() < deadline_ns {
                std::thread::sleep(DRAIN_INTERVAL);
            }
        }
        self.forget_trace(recorder);
    }

    /// Ends the trace after a panic.
    fn abandon(&mut self, recorder: &Recorder) {
        self.forget_trace(recorder);
        guarded(|| self.backend.stop());
        let panic = guard::first_panic().unwrap_or_default();
        let caveat = format!("the tracer of {} has {panic}; please report that", self.api);
        recorder.send(MessageKind::Caveat, self.number, caveat.as_bytes());
    }

    fn forget_trace(&mut self, recorder: &Recorder) {
        recorder.end_trace();
        (self.trace, self.backlog, self.calls) = (None, VecDeque::new(), Vec::new());
    }

    /// Returns whether all have been sent.
    fn send_messages(&mut self, recorder: &Recorder) -> bool {
        self.backlog.extend(self.trace.iter_mut().flat_map(|trace| trace.messages.drain(..)));
        while self.backlog.front().is_some_and(|(kind, payload)| recorder.send(*kind, self.number, payload)) {
            self.backlog.pop_front();
        }
        self.backlog.is_empty()
    }
}
