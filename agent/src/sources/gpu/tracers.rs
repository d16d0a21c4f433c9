//! The tracers that have a buffer of this agent's.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use parking_lot::Mutex;
use perftap_common::clock;
use perftap_common::gpu::buffer::{NO_TRACE, RELEASED, TraceBuffer};
use perftap_common::process::{Pid, ProcessId};

use crate::proc::coverage;
use crate::runtime::mapping::{Mapped, Shareable};
use crate::runtime::poller::Waker;

pub const MAX_TRACERS: usize = 256;

// SAFETY: the header consists of atomics, and the ring is only copied as bytes.
unsafe impl Shareable for TraceBuffer {}

/// The control thread, the drain thread and the region server all use the tracers.
pub type SharedTracers = Arc<Mutex<Tracers>>;

/// Dropping this tells the tracer to look for another agent.
pub struct Tracer {
    pub buffer: Mapped<TraceBuffer>,
    pub process: ProcessId,
    file_name: String,
    /// The number of the latest trace that it was asked for.
    pub trace: u32,
    /// Whether it had answered all earlier requests when it got the latest. One that had not is not waited for.
    pub was_responsive: bool,
    /// When it was asked for its trace, or last sent a batch.
    pub heard_ns: u64,
}

impl Tracer {
    pub fn is_abandoned(&self) -> bool {
        Mapped::<TraceBuffer>::is_abandoned_by(
            self.process,
            self.buffer.address.load(Relaxed),
            &self.file_name,
        )
    }

    fn request(&mut self, trace: u32) {
        self.was_responsive = self.buffer.has_answered();
        self.buffer.request(trace);
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        self.buffer.request(RELEASED);
    }
}

/// What all tracers are asked for.
#[derive(Clone, Copy)]
pub struct TraceOrder {
    /// The number of measurements before this one.
    pub measurement: u32,
    pub wants_stacks: bool,
    /// This is `u64::MAX` until the measurement has started.
    pub start_ns: u64,
}

#[derive(Default)]
pub struct Tracers {
    pub all: Vec<Tracer>,
    order: Option<TraceOrder>,
    /// The number of measurements that have been armed.
    measurements: u32,
    /// The last number that was used for a buffer or a trace.
    last_number: u32,
    pub has_refused: bool,
    /// The drain thread sleeps for long while there is no tracer.
    pub drain_thread: Option<Arc<Waker>>,
}

impl Tracers {
    /// Creates a buffer for a tracer in `process`, and returns its file.
    pub fn add(&mut self, process: ProcessId) -> Option<OwnedFd> {
        if self.order.is_none() {
            self.remove_abandoned();
        }
        self.last_number += 1;
        let file_name = format!("perftap-gpu.{}.", self.last_number);
        let created =
            if self.all.len() < MAX_TRACERS { Mapped::<TraceBuffer>::create(&file_name).ok() } else { None };
        self.has_refused |= created.is_none();
        let (buffer, file) = created?;
        buffer.agent_pid.store(Pid::current().0, SeqCst);
        self.all.push(Tracer {
            buffer,
            process,
            file_name,
            trace: NO_TRACE,
            was_responsive: true,
            heard_ns: 0,
        });
        self.start_trace(self.all.len() - 1);
        if let Some(drain_thread) = &self.drain_thread {
            drain_thread.wake();
        }
        Some(file)
    }

    /// Returns the number of a measurement that is being armed.
    pub fn add_measurement(&mut self) -> u32 {
        self.measurements += 1;
        self.measurements - 1
    }

    pub fn is_tracing(&self, measurement: u32) -> bool {
        self.order.is_some_and(|order| order.measurement == measurement)
    }

    /// Asks every tracer for a new trace, as it will any that comes later.
    pub fn start(&mut self, order: TraceOrder) {
        self.remove_abandoned();
        self.order = Some(order);
        for index in 0..self.all.len() {
            self.start_trace(index);
        }
    }

    fn start_trace(&mut self, index: usize) {
        let Some(order) = self.order else { return };
        let tracer = &mut self.all[index];
        self.last_number += 1;
        (tracer.trace, tracer.heard_ns) = (self.last_number, clock::monotonic_ns());
        tracer.buffer.measurement.store(order.measurement, SeqCst);
        tracer.buffer.wants_stacks.store(order.wants_stacks.into(), SeqCst);
        tracer.buffer.start_ns.store(order.start_ns, SeqCst);
        tracer.buffer.stop_ns.store(u64::MAX, SeqCst);
        tracer.request(self.last_number);
    }

    pub fn set_start(&mut self, start_ns: u64) {
        if let Some(order) = &mut self.order {
            order.start_ns = start_ns;
        }
        for tracer in &self.all {
            tracer.buffer.start_ns.store(start_ns, SeqCst);
        }
    }

    /// Ends the traces of `measurement` as of `stop_ns`, unless they have ended. With 0 nothing more is wanted of them.
    pub fn stop(&mut self, measurement: u32, stop_ns: u64) {
        if self.order.take_if(|order| order.measurement == measurement).is_none() {
            return;
        }
        self.drain_thread = None;
        for tracer in &mut self.all {
            tracer.buffer.stop_ns.store(stop_ns, SeqCst);
            tracer.request(NO_TRACE);
        }
    }

    pub fn release_to_nearer_agents(&mut self, root: ProcessId, others: &[ProcessId]) {
        self.remove_if(&mut |tracer| coverage::has_nearer_agent(tracer.process, root, others));
    }

    fn remove_abandoned(&mut self) {
        self.remove_if(&mut |tracer| tracer.is_abandoned());
    }

    pub fn remove_if(&mut self, is_unwanted: &mut dyn FnMut(&mut Tracer) -> bool) {
        self.all.retain_mut(|tracer| !is_unwanted(tracer));
    }
}
