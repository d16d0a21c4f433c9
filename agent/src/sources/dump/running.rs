//! Samples a running thread a few times, since `/proc` shows no registers of one.

use perftap_common::event::EventCode;
use perftap_common::recording::dump::{DumpedStack, DumpedThread};
use perftap_common::spec::Rate;

use crate::kernel::Kernel;
use crate::kernel::attr::{self, Privileges};
use crate::kernel::explain::Attempt;
use crate::perf::event_ring::{EventRing, ItemOrigin, RingFailure, RingKind, SAMPLE_OVERHEAD_BYTES};
use crate::perf::record::{PerfRecord, Task};
use crate::perf::registers::REGISTER_MASK;
use crate::proc::scheduling;
use crate::proc::tasks::read_thread_stat;
use crate::sources::context::stacks::Stacks;
use crate::sources::python::DirectReader;

pub const SAMPLES: usize = 3;
const PERIOD_NS: u64 = 500_000;

/// A thread that has used this much CPU time and still lacks samples spends its time in the kernel.
const MAX_CPU_NS: u64 = 30_000_000;

/// With more running threads than this, the rings are smaller, so that more of them fit in lockable memory.
const MANY_THREADS: usize = 32;

/// Python's frames are read again this often if they were torn.
const PYTHON_ATTEMPTS: usize = 3;

/// Returns how much of its stack a sample is to copy.
pub fn stack_bytes(running_threads: usize) -> u32 {
    if running_threads > MANY_THREADS { 40 << 10 } else { 63 << 10 }
}

pub struct RunningThread {
    pub task: Task,
    /// The indices of its process in the dump, and of the thread in that process.
    pub process: usize,
    pub position: usize,
    ring: Option<EventRing>,
    has_failed: bool,
    /// The thread's CPU time when the attempt to sample it was made.
    cpu_before_ns: u64,
}

impl RunningThread {
    pub fn new(task: Task, process: usize, position: usize) -> Self {
        Self { task, process, position, ring: None, has_failed: false, cpu_before_ns: 0 }
    }

    pub fn has_tried_sampling(&self) -> bool {
        self.ring.is_some() || self.has_failed
    }

    /// After a lack of lockable memory this may be called again, since other threads give theirs back.
    pub fn start_sampling(&mut self, kernel: &dyn Kernel, stack_bytes: u32) -> Result<(), RingFailure> {
        self.cpu_before_ns = self.cpu_ns(kernel).unwrap_or(0);
        let outcome = open_ring(kernel, self.task, stack_bytes);
        self.has_failed = outcome.as_ref().is_err_and(|failure| !failure.is_lack_of_memory());
        self.ring = Some(outcome?);
        Ok(())
    }

    pub fn is_running(&self, kernel: &dyn Kernel) -> bool {
        read_thread_stat(kernel, self.task.pid, self.task.tid).is_some_and(|stat| stat.state == 'R')
    }

    fn cpu_ns(&self, kernel: &dyn Kernel) -> Option<u64> {
        Some(scheduling::read_times(kernel, self.task.pid, self.task.tid)?.cpu_ns)
    }

    /// Whether further waiting will bring neither samples nor a chance to read the thread while it is blocked.
    pub fn has_had_its_time(&self, kernel: &dyn Kernel) -> bool {
        self.has_tried_sampling()
            && self.cpu_ns(kernel).is_none_or(|cpu_ns| cpu_ns > self.cpu_before_ns + MAX_CPU_NS)
    }

    /// Adds the new samples to `dumped`. Each gets the Python frames that the thread has now, which may be those of
    /// a later call. A report therefore shows only the frames that all of a thread's samples have in common.
    pub fn take_samples(
        &mut self,
        stacks: &mut Stacks,
        python: &mut DirectReader,
        dumped: &mut DumpedThread,
    ) {
        let Some(ring) = &mut self.ring else { return };
        let (task, mut seen) = (self.task, 0);
        ring.peek_at_all(&mut |record, time_ns| {
            let PerfRecord::Sample(sample) = record else { return };
            seen += 1;
            if seen <= dumped.stacks.len() || seen > SAMPLES {
                return;
            }
            let mut frames = None;
            for _ in 0..PYTHON_ATTEMPTS {
                frames = python.read(task, None, stacks.code());
                if frames.as_ref().is_none_or(|frames| !frames.is_torn()) {
                    break;
                }
            }
            let origin = ItemOrigin { kind: RingKind::Samples, cpu: 0, time_ns, max_stack_bytes: 0 };
            let is_whole = stacks.unwind_sample(sample, &origin);
            let stack = stacks.intern_unwound(task, &origin, is_whole, &mut |stack| {
                if let Some(frames) = &frames {
                    frames.add_to(stack);
                }
            });
            dumped.holds_gil |= frames.is_some_and(|frames| frames.holds_gil);
            dumped.stacks.extend(stack.map(|stack| DumpedStack { node: stack.node, whole: stack.is_whole }));
        });
    }
}

/// The ring holds all the samples that are wanted, and is never emptied.
fn open_ring(kernel: &dyn Kernel, task: Task, stack_bytes: u32) -> Result<EventRing, RingFailure> {
    let code = EventCode::CPU_CLOCK;
    let mut attr = attr::sampler(code, Privileges::USER, Rate::Period(PERIOD_NS), REGISTER_MASK, stack_bytes);
    attr.set_inherit(0);
    let event = kernel
        .open_event(&attr, task.tid, None)
        .map_err(|errno| RingFailure::of_event(kernel, errno, code, Attempt::JobThread))?;
    let bytes = (SAMPLES * (stack_bytes as usize + SAMPLE_OVERHEAD_BYTES)).next_power_of_two();
    let ring = kernel.map_ring(event, bytes).map_err(|errno| RingFailure::of_mapping(kernel, errno))?;
    Ok(EventRing::new(RingKind::Samples, Some(0), ring, &attr))
}
