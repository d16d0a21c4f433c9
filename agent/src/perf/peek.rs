//! Looks at the newest sample in a ring, on another thread than the one that drains it.

use perf_event_open_sys::bindings as sys;
use perftap_common::process::{Pid, Tid};

use super::raw_record::{Record, SampleLayout};
use super::record::Task;
use super::registers::STACK_POINTER;
use crate::kernel::RingPeeker;

/// This much of a sample's stack is looked at.
const STACK_TOP_BYTES: usize = 256;

/// This holds a sample with the longest call chain that the kernel gives by default, up to the top of its stack.
const HEAD_WORDS: usize = 256;

/// The fields at the beginning of a sample.
pub struct SampleHead<'a> {
    pub task: Task,
    pub time_ns: u64,
    /// This is `None` in the ring of a CPU.
    pub cpu: Option<u32>,
    pub is_in_kernel: bool,
    pub stack_pointer: u64,
    /// The first bytes of the copy of the stack. There are none if the sample has no such copy.
    pub stack_top: &'a [u8],
}

pub struct SamplePeeker {
    pub ring: RingPeeker,
    layout: SampleLayout,
    words: Vec<[u8; 8]>,
}

impl SamplePeeker {
    pub(super) fn new(ring: RingPeeker, layout: SampleLayout) -> Self {
        // The stack comes last in a sample, and is too long to be copied whole.
        let fields = layout.fields & !u64::from(sys::PERF_SAMPLE_STACK_USER);
        Self { ring, layout: SampleLayout { fields, ..layout }, words: Vec::new() }
    }

    /// Returns the newest sample, unless it has been returned or drained already.
    pub fn newest_sample(&mut self) -> Option<SampleHead<'_>> {
        self.words.resize(HEAD_WORDS, [0; 8]);
        let bytes = self.ring.copy_newest(sys::PERF_RECORD_SAMPLE, &mut self.words)?;
        let Record::Sample(sample) = Record::decode(bytes, self.layout)? else { return None };
        // The registers are followed by the size of the stack's copy, and then by that copy.
        let stack = sample.registers.and_then(|registers| {
            let registers_end = registers.values.0.as_ptr_range().end.addr() - bytes.as_ptr().addr();
            Some((registers.get(STACK_POINTER)?, bytes.get(registers_end + 8..)?.get(..STACK_TOP_BYTES)?))
        });
        let (stack_pointer, stack_top) = stack.unwrap_or_default();
        Some(SampleHead {
            task: Task { pid: Pid(sample.pid?), tid: Tid(sample.tid?) },
            time_ns: sample.time?,
            cpu: sample.cpu,
            is_in_kernel: sample.call_chain?.kernel().iter().len() > 0,
            stack_pointer,
            stack_top,
        })
    }
}
