//! Unwinds the stacks that the job's threads have copied as they called a GPU runtime.

use perftap_common::gpu::stack_copy::StackCopy;
use perftap_common::process::Pid;
use perftap_common::recording::gpu::CallStack;

use crate::perf::record::{PerfSample, Task};
use crate::perf::ring_bytes::Words;
use crate::perf::rings::{ItemOrigin, RingKind};
use crate::sources::context::stacks::{InternedStack, Stacks};
use crate::sources::python::DirectReader;

/// A stack that would make the waiting ones take more than this is dropped.
const MAX_WAITING_BYTES: usize = 16 << 20;

struct WaitingStack {
    trace: u32,
    pid: Pid,
    time_ns: u64,
    message: Vec<u8>,
}

#[derive(Default)]
pub struct CallStacks {
    /// These are in the order of their times.
    waiting: Vec<WaitingStack>,
    bytes: usize,
}

impl CallStacks {
    pub fn add(&mut self, trace: u32, pid: Pid, message: Vec<u8>) {
        if let Some(StackCopy { time_ns, .. }) = StackCopy::parse(&message)
            && self.bytes + message.len() <= MAX_WAITING_BYTES
        {
            self.bytes += message.len();
            let position = self.waiting.partition_point(|other| other.time_ns <= time_ns);
            self.waiting.insert(position, WaitingStack { trace, pid, time_ns, message });
        }
    }

    /// Unwinds the stacks that were copied by `time_ns`, and appends them to `unwound`.
    pub fn unwind_until(
        &mut self,
        time_ns: u64,
        stacks: &mut Stacks,
        python: &mut DirectReader,
        unwound: &mut Vec<CallStack>,
    ) {
        while self.waiting.first().is_some_and(|first| first.time_ns <= time_ns) {
            let WaitingStack { trace, pid, time_ns, message } = self.waiting.remove(0);
            self.bytes -= message.len();
            let Some(copy) = StackCopy::parse(&message) else { continue };
            let sample = PerfSample {
                task: Task { pid, tid: copy.tid },
                period: 0,
                event_id: None,
                kernel_chain: Words::default(),
                user_chain: Words::default(),
                registers: Words(copy.registers),
                stack: copy.stack,
            };
            // As for a blocked thread, no reader has the Python frames.
            let origin = ItemOrigin { kind: RingKind::BlockedStacks, cpu: 0, time_ns, max_stack_bytes: 0 };
            let is_whole = stacks.unwind_sample(&sample, &origin);
            let interned = stacks.intern_unwound(sample.task, &origin, is_whole, &mut |stack| {
                python.add_copied(copy.python, stack)
            });
            if let Some(InternedStack { thread, node, is_whole }) = interned {
                unwound.push(CallStack { trace, serial: copy.serial, thread, node, whole: is_whole });
            }
        }
    }
}
