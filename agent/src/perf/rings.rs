//! Maps the ring buffers of a window, and reads their records in order of time.
//!
//! Each CPU has one ring for each kind of sample and another for the tracker's side-band records. So a
//! flood of samples cannot push out the records that give those samples their names.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::os::fd::{AsFd, BorrowedFd};

use nix::errno::Errno;
use nix::sys::resource::Resource;
use perftap_common::event::EventCode;
use perftap_common::recording::frame::Missing;

use super::raw_record::SampleLayout;
use super::record::{self, PerfRecord, RecordHeader, Task};
use super::ring_bytes::Backlog;
use crate::kernel::explain::{self, Attempt};
use crate::kernel::{Attr, Kernel, Ring, attr, current_tid, page_bytes};

const KIB: usize = 1024;

/// At 999 Hz, with 32 KiB of stack in each sample, this gives the drain thread 64 ms to get a CPU.
const MAX_SAMPLE_RING_BYTES: usize = 2048 * KIB;
/// With many CPUs, the sample rings shrink so that together they stay within this size.
const SAMPLE_RINGS_BUDGET_BYTES: usize = 16 * 1024 * KIB;
/// That budget shrinks no ring below this size. Only a lack of lockable memory does.
const MIN_BUDGETED_RING_BYTES: usize = 256 * KIB;
/// No sample ring is smaller than this, or than two samples.
const MIN_SAMPLE_RING_BYTES: usize = 64 * KIB;

/// The tracker's longest record is that of a mapping, which holds a path.
const MAX_TRACKER_RECORD_BYTES: usize = 4096 + 128;

/// What a ring holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RingKind {
    Samples,
    /// The stacks in which threads leave their CPU.
    BlockedStacks,
    /// Side-band records: forks, exits, names, mappings and context switches.
    Tracker,
}

/// One ring of one CPU.
pub struct CpuRing {
    pub kind: RingKind,
    pub cpu: u32,
    buffer: Ring,
    layout: SampleLayout,
    max_record_bytes: usize,
    /// Whether the ring has been seen full, and the kernel has not yet said how many records that cost.
    has_unreported_loss: bool,
}

impl CpuRing {
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.buffer.as_fd()
    }

    fn backlog(&self) -> Backlog<'_> {
        Backlog(self.buffer.unread())
    }

    /// Returns the time of the next record, unless that is after `horizon_ns`.
    fn next_time_until(&self, horizon_ns: u64) -> Option<u64> {
        let header = RecordHeader::of(self.backlog(), self.layout)?;
        (header.time_ns <= horizon_ns).then_some(header.time_ns)
    }

    /// If the ring is so full that a record may have been dropped, returns the bytes before that gap.
    fn bytes_before_gap(&self) -> Option<usize> {
        let unread = self.buffer.unread_bytes();
        (unread + self.max_record_bytes > self.buffer.capacity()).then_some(unread)
    }
}

/// What a pass over the rings delivers.
pub enum RingItem<'a> {
    Record(PerfRecord<'a>),
    /// The ring was full here, so records may be missing from this time until the pass began.
    Gap,
}

/// The ring that an item comes from, and its time.
pub struct ItemOrigin {
    pub kind: RingKind,
    pub cpu: u32,
    pub time_ns: u64,
}

/// The description of a ring that each CPU is to get.
#[derive(Clone, Copy)]
struct RingShape {
    kind: RingKind,
    bytes: usize,
    max_record_bytes: usize,
    layout: SampleLayout,
}

struct RingFailure {
    errno: Errno,
    explanation: Missing,
}

/// All the rings of a window.
#[derive(Default)]
pub struct RingSet {
    rings: Vec<CpuRing>,
    /// The space into which a record is copied if it wraps round the end of its ring.
    scratch: Vec<u8>,
}

impl RingSet {
    /// Maps a tracker's ring on each CPU, and a ring for each of `samplers`.
    ///
    /// It begins with the largest rings that our share of lockable memory allows, and halves them while
    /// the kernel refuses, because the job and its other ranks draw on the same allowance.
    pub fn open(kernel: &dyn Kernel, cpus: &[u32], samplers: &[(RingKind, &Attr)]) -> Result<Self, Missing> {
        let max_sample_bytes = |attr: &Attr| attr.sample_stack_user as usize + 2 * KIB;
        let two_samples = samplers.iter().map(|(_, attr)| 2 * max_sample_bytes(attr)).max().unwrap_or(0);
        let min_bytes = two_samples.max(MIN_SAMPLE_RING_BYTES).next_power_of_two();
        let mut bytes = (preferred_ring_bytes(kernel, cpus.len()) / samplers.len().max(1)).max(min_bytes);
        loop {
            let mut shapes = vec![RingShape {
                kind: RingKind::Tracker,
                bytes: (bytes / 4).max(page_bytes()),
                max_record_bytes: MAX_TRACKER_RECORD_BYTES,
                layout: SampleLayout::default(),
            }];
            for &(kind, attr) in samplers {
                shapes.push(RingShape {
                    kind,
                    bytes,
                    max_record_bytes: max_sample_bytes(attr),
                    layout: SampleLayout::of(attr),
                });
            }
            match map_rings(kernel, cpus, &shapes) {
                Ok(rings) => return Ok(Self { rings, scratch: Vec::new() }),
                // EAGAIN comes after mlockall(MCL_FUTURE), which charges a mapping to RLIMIT_MEMLOCK in full.
                Err(RingFailure { errno: Errno::EPERM | Errno::ENOMEM | Errno::EAGAIN, .. })
                    if bytes > min_bytes =>
                {
                    bytes /= 2;
                }
                Err(failure) => return Err(failure.explanation),
            }
        }
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &CpuRing> {
        self.rings.iter()
    }

    pub fn largest_ring_bytes(&self) -> usize {
        self.rings.iter().map(|ring| ring.buffer.capacity()).max().unwrap_or(0)
    }

    /// Empties the rings of the chosen kinds, without reading their records.
    pub fn discard(&mut self, is_chosen: fn(RingKind) -> bool) {
        for ring in self.rings.iter_mut().filter(|ring| is_chosen(ring.kind)) {
            ring.buffer.consume(ring.buffer.unread_bytes());
        }
    }

    /// Whether samples may have been lost that the kernel has not reported yet.
    pub fn has_unreported_lost_samples(&self) -> bool {
        self.rings.iter().any(|ring| ring.kind == RingKind::Samples && ring.has_unreported_loss)
    }

    /// Returns the threads that take `name` in records that have not been drained yet.
    pub fn threads_named(&self, name: &str) -> Vec<Task> {
        let trackers = self.rings.iter().filter(|ring| ring.kind == RingKind::Tracker);
        trackers.flat_map(|ring| record::threads_named(ring.backlog(), name)).collect()
    }

    /// Delivers the records up to `horizon_ns` in order of time. That time must have been read before
    /// this call.
    ///
    /// One rule makes the order right: the kernel finishes a record before the call that caused it
    /// returns. So whatever a sample before the horizon depends on is in some ring by now.
    pub fn drain(&mut self, horizon_ns: u64, mut deliver: impl FnMut(ItemOrigin, RingItem<'_>)) {
        // The queue has each ring's next time and its index, with the earliest time on top.
        let mut queue = BinaryHeap::new();
        for (index, ring) in self.rings.iter().enumerate() {
            if let Some(time_ns) = ring.next_time_until(horizon_ns) {
                queue.push(Reverse((time_ns, index)));
            }
        }
        let mut bytes_before_gaps: Vec<Option<usize>> =
            self.rings.iter().map(CpuRing::bytes_before_gap).collect();
        while let Some(Reverse((time_ns, index))) = queue.pop() {
            let ring = &mut self.rings[index];
            let origin = || ItemOrigin { kind: ring.kind, cpu: ring.cpu, time_ns };
            let backlog = Backlog(ring.buffer.unread());
            let Some(header) = RecordHeader::of(backlog, ring.layout) else { continue };
            if let Some(record) =
                PerfRecord::decode(backlog.bytes(header.length, &mut self.scratch), ring.layout)
            {
                // The kernel puts its count of losses before the first record that fits again.
                ring.has_unreported_loss = false;
                deliver(origin(), RingItem::Record(record));
            }
            if let Some(before_gap) = &mut bytes_before_gaps[index] {
                *before_gap = before_gap.saturating_sub(header.length);
                if *before_gap == 0 {
                    bytes_before_gaps[index] = None;
                    ring.has_unreported_loss = true;
                    deliver(origin(), RingItem::Gap);
                }
            }
            ring.buffer.consume(header.length);
            if let Some(time_ns) = ring.next_time_until(horizon_ns) {
                queue.push(Reverse((time_ns, index)));
            }
        }
    }
}

/// Maps a ring of each shape on each CPU. After a failure, none stays mapped.
fn map_rings(kernel: &dyn Kernel, cpus: &[u32], shapes: &[RingShape]) -> Result<Vec<CpuRing>, RingFailure> {
    let mut rings = Vec::new();
    for &cpu in cpus {
        for &RingShape { kind, bytes, max_record_bytes, layout } in shapes {
            let owner = kernel.open_event(&attr::ring_owner(bytes / 4), current_tid(), Some(cpu)).map_err(
                |errno| RingFailure {
                    errno,
                    explanation: explain::refusal(kernel, errno, EventCode::DUMMY, Attempt::OwnUserCode),
                },
            )?;
            let buffer = kernel
                .map_ring(owner, bytes)
                .map_err(|errno| RingFailure { errno, explanation: explain::ring_refusal(kernel, errno) })?;
            rings.push(CpuRing { kind, cpu, buffer, layout, max_record_bytes, has_unreported_loss: false });
        }
    }
    Ok(rings)
}

/// Returns the size to try first for one CPU's samples. It is a power of two.
fn preferred_ring_bytes(kernel: &dyn Kernel, cpus: usize) -> usize {
    let cpus = cpus.max(1);
    let wanted = (SAMPLE_RINGS_BUDGET_BYTES / cpus).clamp(MIN_BUDGETED_RING_BYTES, MAX_SAMPLE_RING_BYTES);
    // The kernel grants each user this much for every CPU, and charges the rest to RLIMIT_MEMLOCK.
    let granted = kernel.sysctl("perf_event_mlock_kb").unwrap_or(516).max(0) as usize * KIB;
    // Half of that limit is left to the job.
    let our_half = usize::try_from(kernel.soft_limit(Resource::RLIMIT_MEMLOCK) / 2).unwrap_or(usize::MAX / 2);
    let lockable = if nix::unistd::geteuid().is_root() { usize::MAX } else { granted + our_half / cpus };
    // The tracker's ring takes a fifth of what can be locked.
    1 << wanted.min(lockable / 5 * 4).max(1).ilog2()
}
