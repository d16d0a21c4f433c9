//! What a tracer's thread shares with the job's threads: the calls that they have made, and the way to the agent.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};
use std::sync::{Arc, Mutex};

use perftap_common::gpu::buffer::{MessageKind, NO_TRACE, RING_BYTES, TraceBuffer};
use perftap_common::gpu::hooks::AgentHooks;
use perftap_common::process::Tid;

use super::roles::{Function, Role};
use super::stacks::StackBudget;
use crate::guard::lock;

/// If the tracer's thread is stuck, no more calls than this are kept for it.
const MAX_WAITING_CALLS: usize = 1 << 18;

/// An asynchronous copy that takes this long has blocked after all, as one from pageable memory does.
const MIN_BLOCKING_NS: u64 = 50_000;

#[derive(Clone)]
pub struct Call {
    /// The number that the call's work carries too.
    pub id: u64,
    pub function: &'static Function,
    pub tid: Tid,
    pub region: Option<Arc<str>>,
    pub start_ns: u64,
    /// A long call's time is reported in parts, of which the latest has ended here.
    pub reported_until_ns: u64,
    /// This and the rest are set when the call ends.
    pub end_ns: u64,
    /// Whether work is certain to follow, so that the window lacks something if none does.
    pub awaits_work: bool,
    pub sample: Option<Sample>,
}

#[derive(Clone, Copy)]
pub struct Sample {
    pub serial: u32,
    pub scale: f32,
}

impl Call {
    pub fn is_wait_by(&self, time_ns: u64) -> bool {
        match self.function.role {
            Role::Wait | Role::BlockingCopy => true,
            Role::Copy => time_ns.saturating_sub(self.start_ns) >= MIN_BLOCKING_NS,
            _ => false,
        }
    }
}

/// The call that a thread is in, with the trace that it belongs to.
pub struct OpenCall {
    pub recorder: &'static Recorder,
    pub trace: u32,
    pub call: Call,
}

/// A thread that has called the runtime. The thread holds one reference for as long as it lives.
pub struct Caller {
    pub tid: Tid,
    pub open: Mutex<Option<OpenCall>>,
}

pub struct Recorder {
    pub hooks: &'static AgentHooks,
    buffer: AtomicPtr<TraceBuffer>,
    /// The trace that the back end collects for. It counts from 1 in this process, whichever agent it is for.
    local_trace: AtomicU32,
    /// The agent's number for that trace.
    trace: AtomicU32,
    calls: Mutex<Vec<Call>>,
    pub has_dropped_calls: AtomicBool,
    pub callers: Mutex<Vec<Arc<Caller>>>,
    pub stacks: StackBudget,
    /// The ring has one writer at a time.
    sending: Mutex<()>,
}

impl Recorder {
    pub fn new(hooks: &'static AgentHooks) -> Self {
        Self {
            hooks,
            buffer: AtomicPtr::default(),
            local_trace: AtomicU32::new(0),
            trace: AtomicU32::new(NO_TRACE),
            calls: Mutex::default(),
            has_dropped_calls: AtomicBool::new(false),
            callers: Mutex::default(),
            stacks: StackBudget::new(),
            sending: Mutex::default(),
        }
    }

    #[inline]
    pub fn buffer(&self) -> Option<&'static TraceBuffer> {
        // SAFETY: the pointer is null, or comes from a `'static` reference.
        unsafe { self.buffer.load(Acquire).as_ref() }
    }

    pub fn set_buffer(&self, buffer: Option<&'static TraceBuffer>) {
        self.buffer.store(buffer.map_or(ptr::null_mut(), |buffer| ptr::from_ref(buffer).cast_mut()), Release);
    }

    pub fn begin_trace(&self, trace: u32) {
        lock(&self.calls).clear();
        self.has_dropped_calls.store(false, Relaxed);
        self.stacks.reset();
        self.local_trace.fetch_add(1, Relaxed);
        self.trace.store(trace, Release);
    }

    pub fn end_trace(&self) {
        self.trace.store(NO_TRACE, Release);
        *lock(&self.calls) = Vec::new();
    }

    /// Returns a number for the present trace, if calls are being recorded. The agent's request is checked too, so
    /// that a stop takes effect even while the tracer's thread is stuck.
    #[inline]
    pub fn recording(&self) -> Option<u32> {
        let trace = self.trace.load(Acquire);
        (trace != NO_TRACE && self.buffer()?.wanted.load(Relaxed) == trace).then(|| self.local_trace())
    }

    pub fn local_trace(&self) -> u32 {
        self.local_trace.load(Relaxed)
    }

    pub fn add_call(&self, call: Call) {
        let mut calls = lock(&self.calls);
        if calls.len() < MAX_WAITING_CALLS {
            calls.push(call);
        } else {
            self.has_dropped_calls.store(true, Relaxed);
        }
    }

    /// Exchanges the calls that have ended for an empty vector, whose memory is then used again.
    pub fn take_calls(&self, empty: &mut Vec<Call>) {
        std::mem::swap(&mut *lock(&self.calls), empty);
    }

    /// Forgets the threads that have ended, and tells the agent of the others. `callers` is the locked list.
    pub fn publish_callers(&self, callers: &mut Vec<Arc<Caller>>) {
        callers.retain(|caller| Arc::strong_count(caller) > 1);
        for (index, entry) in self.buffer().into_iter().flat_map(|buffer| &buffer.callers).enumerate() {
            entry.store(callers.get(index).map_or(0, |caller| caller.tid.0), Relaxed);
        }
    }

    /// Returns false if the ring has no room.
    pub fn send(&self, kind: MessageKind, trace: u32, payload: &[u8]) -> bool {
        let _sending = lock(&self.sending);
        // SAFETY: the part is a slice, and the lock is held.
        self.buffer().is_some_and(|buffer| unsafe { buffer.send(kind, trace, &[payload]) })
    }

    /// Sends a stack, unless that would mean a wait or would take the room of batches.
    ///
    /// # Safety
    /// Each part must be readable.
    pub unsafe fn try_send_stack(&self, parts: &[*const [u8]]) -> bool {
        let (Ok(_sending), Some(buffer)) = (self.sending.try_lock(), self.buffer()) else { return false };
        let trace = self.trace.load(Relaxed);
        // SAFETY: the caller vouches for the parts, and the lock is held.
        buffer.unread_bytes() < RING_BYTES / 2 && unsafe { buffer.send(MessageKind::Stack, trace, parts) }
    }
}
