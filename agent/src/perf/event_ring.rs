//! One ring buffer of a window, with what is needed to read its records.

use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use perftap_common::event::EventCode;
use perftap_common::recording::frame::Missing;

use super::peek::SamplePeeker;
use super::raw_record::SampleLayout;
use super::record::{PerfRecord, RecordHeader, Task};
use super::ring_bytes::Backlog;
use super::switch_run;
use crate::kernel::explain::{self, Attempt};
use crate::kernel::{Attr, Kernel, Ring, RingMemory};
use crate::runtime::prefetch::prefetch;

pub const KIB: usize = 1024;

/// The tracker's longest record is that of a mapping, which holds a path.
const MAX_TRACKER_RECORD_BYTES: usize = 4096 + 128;

/// The room that a sample can take besides its stack, for the registers and the kernel's call chain.
pub const SAMPLE_OVERHEAD_BYTES: usize = 1536;

/// A pass gives the room of small records back to the kernel in batches of this size.
const MAX_UNRELEASED_BYTES: usize = 512;

/// This much of the next sample, which is its fields and its innermost frames, is loaded while one is unwound.
const PREFETCHED_BYTES: usize = 1024;

/// What a ring holds. Side-band records have rings of their own, so that a flood of samples cannot push
/// out the records that give those samples their names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RingKind {
    Samples,
    /// The stacks in which threads leave their CPU.
    BlockedStacks,
    /// Side-band records: forks, exits, names, mappings and context switches.
    Tracker,
}

/// What a pass over the rings delivers.
pub enum RingItem<'a> {
    Record(PerfRecord<'a>),
    /// The thread of the switch record before this item has left the same CPU this many more times.
    MoreSwitches {
        task: Task,
        count: u64,
    },
    /// The ring was full here, so records may be missing from this time until the pass began.
    Gap,
}

/// The kind of ring that an item comes from, and where and when it happened.
pub struct ItemOrigin {
    pub kind: RingKind,
    pub cpu: u32,
    pub time_ns: u64,
    /// The most stack that a sample in this ring can have.
    pub max_stack_bytes: u32,
}

/// Why a ring could not be opened.
pub struct RingFailure {
    pub errno: Errno,
    /// Whether the event was opened, and it was its mapping that failed.
    is_of_mapping: bool,
    pub explanation: Missing,
}

impl RingFailure {
    /// Describes the kernel's refusal to open the event `code`.
    pub fn of_event(kernel: &dyn Kernel, errno: Errno, code: EventCode, attempt: Attempt) -> Self {
        Self { errno, is_of_mapping: false, explanation: explain::refusal(kernel, errno, code, attempt) }
    }

    /// Describes the kernel's refusal to map an open event.
    pub fn of_mapping(kernel: &dyn Kernel, errno: Errno) -> Self {
        Self { errno, is_of_mapping: true, explanation: explain::ring_refusal(kernel, errno) }
    }

    /// Whether a smaller ring might be granted. EAGAIN comes after `mlockall(MCL_FUTURE)`, which charges
    /// a mapping to `RLIMIT_MEMLOCK` in full.
    pub fn is_lack_of_memory(&self) -> bool {
        self.is_of_mapping && matches!(self.errno, Errno::EPERM | Errno::ENOMEM | Errno::EAGAIN)
    }
}

pub struct EventRing {
    pub kind: RingKind,
    /// The CPU whose records the ring holds. A thread's ring has none, and each of its records names a CPU.
    pub cpu: Option<u32>,
    /// The event that the ring was mapped from. The mapping keeps it alive if this is closed.
    event: Option<OwnedFd>,
    memory: RingMemory,
    layout: SampleLayout,
    max_record_bytes: usize,
    max_stack_bytes: u32,
    /// Whether the ring has been seen full, and the kernel has not yet said how many records that cost.
    pub has_unreported_loss: bool,
    /// The number of records that have been read or lost since the owner last reset it.
    pub recent_records: u64,
}

impl EventRing {
    /// Wraps a mapped ring. `writer` has the attributes of the events that write to it.
    pub fn new(kind: RingKind, cpu: Option<u32>, ring: Ring, writer: &Attr) -> Self {
        let (event, memory) = ring.into_parts();
        let max_record_bytes = match kind {
            // A small ring would otherwise always count as full. The kernel reports a longer record's loss.
            RingKind::Tracker => MAX_TRACKER_RECORD_BYTES.min(memory.capacity() / 8),
            _ => writer.sample_stack_user as usize + SAMPLE_OVERHEAD_BYTES,
        };
        Self {
            kind,
            cpu,
            event: Some(event),
            memory,
            layout: SampleLayout::of(writer),
            max_record_bytes,
            max_stack_bytes: writer.sample_stack_user,
            has_unreported_loss: false,
            recent_records: 0,
        }
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.event.as_ref().map(AsFd::as_fd)
    }

    /// Frees a descriptor. The event goes on writing, but can no longer be disabled or changed.
    pub fn close_descriptor(&mut self) {
        self.event = None;
    }

    pub fn capacity(&self) -> usize {
        self.memory.capacity()
    }

    pub fn is_empty(&self) -> bool {
        self.unread_bytes() == 0
    }

    pub fn unread_bytes(&self) -> usize {
        self.memory.unread_bytes()
    }

    /// Returns how many of the longest records fit in `bytes`.
    pub fn records_in(&self, bytes: usize) -> u64 {
        (bytes / self.max_record_bytes) as u64
    }

    pub fn backlog(&self) -> Backlog<'_> {
        Backlog(self.memory.unread())
    }

    pub fn peeker(&self) -> SamplePeeker {
        SamplePeeker::new(self.memory.peeker(), self.layout)
    }

    /// Shows each record with its time, and consumes none.
    pub fn peek_at_all(&self, visit: &mut dyn FnMut(&PerfRecord<'_>, u64)) {
        let (mut backlog, mut scratch) = (self.backlog(), Vec::new());
        while let Some(header) = RecordHeader::of(backlog, self.layout) {
            if let Some(record) = PerfRecord::decode(backlog.bytes(header.length, &mut scratch), self.layout)
            {
                visit(&record, header.time_ns);
            }
            backlog = backlog.skip(header.length);
        }
    }

    /// Empties the ring without reading its records.
    pub fn discard(&mut self) {
        self.memory.consume(self.memory.unread_bytes());
    }

    /// Begins to read the records that the ring has now.
    pub fn begin_pass(&mut self) -> RingPass<'_> {
        let backlog = Backlog(self.memory.unread());
        let unread_bytes = backlog.0[0].len() + backlog.0[1].len();
        RingPass {
            kind: self.kind,
            cpu: self.cpu,
            layout: self.layout,
            max_stack_bytes: self.max_stack_bytes,
            ends_in_gap: unread_bytes + self.max_record_bytes > self.memory.capacity(),
            memory: &self.memory,
            backlog,
            next: RecordHeader::of(backlog, self.layout),
            unreleased_bytes: 0,
            has_unreported_loss: &mut self.has_unreported_loss,
            recent_records: &mut self.recent_records,
        }
    }
}

/// One pass over a ring's records. It seldom touches the ring's control page, for which it would compete with
/// the CPU that writes the records.
pub struct RingPass<'a> {
    kind: RingKind,
    cpu: Option<u32>,
    layout: SampleLayout,
    max_stack_bytes: u32,
    /// Whether the ring was so full that a record may have been dropped.
    ends_in_gap: bool,
    memory: &'a RingMemory,
    /// The records that have not been delivered, and the header of the first.
    backlog: Backlog<'a>,
    next: Option<RecordHeader>,
    /// The length of the delivered records that the kernel may not overwrite yet.
    unreleased_bytes: usize,
    has_unreported_loss: &'a mut bool,
    recent_records: &'a mut u64,
}

impl RingPass<'_> {
    /// Returns the time of the next record, unless that is after `horizon_ns`.
    #[inline]
    pub fn next_time_until(&self, horizon_ns: u64) -> Option<u64> {
        self.next.map(|header| header.time_ns).filter(|time_ns| *time_ns <= horizon_ns)
    }

    /// Delivers and consumes the next record, and then the gap if that follows it. A run of switch records whose
    /// times are in `summed_ns` is delivered as its first record and a sum.
    pub fn deliver_next(
        &mut self,
        summed_ns: &RangeInclusive<u64>,
        scratch: &mut Vec<u8>,
        deliver: &mut impl FnMut(ItemOrigin, RingItem<'_>),
    ) {
        let Some(header) = self.next else { return };
        let rest = self.backlog.skip(header.length);
        if header.length > PREFETCHED_BYTES {
            // The next sample has about the same length, and the size of its stack is in its last word.
            prefetch(rest.0[0].get(..PREFETCHED_BYTES).unwrap_or_default());
            prefetch(rest.0[0].get(header.length - 8..header.length).unwrap_or_default());
        }
        let origin = || ItemOrigin {
            kind: self.kind,
            cpu: self.cpu.or(header.cpu).unwrap_or(0),
            time_ns: header.time_ns,
            max_stack_bytes: self.max_stack_bytes,
        };
        let (bytes, mut length) = (self.backlog.bytes(header.length, scratch), header.length);
        if let Some(record) = PerfRecord::decode(bytes, self.layout) {
            // The kernel puts its count of losses before the first record that fits again.
            *self.has_unreported_loss = false;
            *self.recent_records += if let PerfRecord::Lost(count) = record { count } else { 1 };
            let switched = if let PerfRecord::Switch { task, .. } = record { Some(task) } else { None };
            deliver(origin(), RingItem::Record(record));
            if let Some(task) = switched.filter(|_| summed_ns.contains(&header.time_ns)) {
                let run = switch_run::after(bytes, rest.0[0], *summed_ns.end());
                length += run.records * header.length;
                *self.recent_records += run.records as u64;
                if run.switches > 0 {
                    deliver(origin(), RingItem::MoreSwitches { task, count: run.switches });
                }
            }
        }
        self.backlog = self.backlog.skip(length);
        self.next = RecordHeader::of(self.backlog, self.layout);
        if self.ends_in_gap && self.next.is_none() {
            *self.has_unreported_loss = true;
            deliver(origin(), RingItem::Gap);
        }
        self.unreleased_bytes += length;
        if self.unreleased_bytes >= MAX_UNRELEASED_BYTES {
            self.release();
        }
    }

    fn release(&mut self) {
        // SAFETY: the pass has borrowed the ring exclusively, and its backlog begins after those bytes.
        unsafe { self.memory.release(std::mem::take(&mut self.unreleased_bytes)) };
    }
}

impl Drop for RingPass<'_> {
    fn drop(&mut self) {
        self.release();
    }
}
