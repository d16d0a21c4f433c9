//! The rings of a window, and reading them in order of time.
//!
//! Each CPU has a ring for samples and another for everything else, so that a flood of samples
//! cannot push out the records that give them their names.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::os::fd::{AsFd, BorrowedFd};

use nix::errno::Errno;
use nix::sys::resource::Resource;
use perftap_common::event::Code;
use perftap_common::recording::frame::Missing;

use super::record::{self, Front, Record, Task};
use crate::kernel::explain::{self, Attempt};
use crate::kernel::{Attr, Kernel, Ring, attr, current_tid, page_bytes};

use super::raw_record::Layout;
use super::ring_bytes::Backlog;

const KIB: usize = 1024;

/// At 999 Hz, with 32 KiB of stack in each sample, this is 64 ms for the drain thread to get a CPU.
const LARGEST_SAMPLE_RING: usize = 2048 * KIB;
/// Rings stop shrinking here because of their number, though not for want of lockable memory.
const USUAL_SAMPLE_RING: usize = 256 * KIB;
const ALL_RINGS: usize = 16 * 1024 * KIB;

/// A mapping's record holds a path.
const LARGEST_TRACKER_RECORD: usize = 4096 + 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Samples,
    /// The stacks in which threads leave their CPU.
    Departures,
    Tracker,
}

pub struct Stream {
    pub kind: Kind,
    pub cpu: u32,
    ring: Ring,
    layout: Layout,
    largest_record: usize,
    /// The ring has been seen full, and the kernel has not yet said what that cost.
    owes_loss: bool,
}

impl Stream {
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}

/// What a pass over the rings brings, in order of time.
pub enum Item<'a> {
    Record(Record<'a>),
    /// The ring was full here, so records may be missing from now until the pass began.
    Gap,
}

pub struct Origin {
    pub kind: Kind,
    pub cpu: u32,
    pub time_ns: u64,
}

#[derive(Default)]
pub struct Streams {
    streams: Vec<Stream>,
    scratch: Vec<u8>,
}

impl Streams {
    /// Maps the largest rings that our share of lockable memory allows, and halves them while the
    /// kernel refuses: the job and its other ranks draw on the same allowance.
    pub fn open(kernel: &dyn Kernel, cpus: &[u32], samplers: &[(Kind, &Attr)]) -> Result<Self, Missing> {
        let largest_sample = |attr: &Attr| attr.sample_stack_user as usize + 2 * KIB;
        let smallest = samplers
            .iter()
            .map(|(_, attr)| 2 * largest_sample(attr))
            .fold(64 * KIB, usize::max)
            .next_power_of_two();
        let mut size = (first_size(kernel, cpus.len()) / samplers.len().max(1)).max(smallest);
        loop {
            let tracker =
                (Kind::Tracker, (size / 4).max(page_bytes()), LARGEST_TRACKER_RECORD, Layout::default());
            let sampled =
                samplers.iter().map(|(kind, attr)| (*kind, size, largest_sample(attr), Layout::of(attr)));
            let kinds: Vec<_> = [tracker].into_iter().chain(sampled).collect();
            let rings = cpus.iter().flat_map(|cpu| kinds.iter().map(move |kind| (*cpu, *kind)));
            let streams = rings.map(|(cpu, (kind, bytes, largest_record, layout))| {
                let owner =
                    kernel.open_event(&attr::ring_owner(bytes / 4), current_tid(), Some(cpu)).map_err(
                        |errno| (errno, explain::refusal(kernel, errno, Code::DUMMY, Attempt::OwnUserCode)),
                    )?;
                let ring = kernel
                    .map_ring(owner, bytes)
                    .map_err(|errno| (errno, explain::ring_refusal(kernel, errno)))?;
                Ok(Stream { kind, cpu, ring, layout, largest_record, owes_loss: false })
            });
            match streams.collect() {
                Ok(streams) => return Ok(Self { streams, scratch: vec![] }),
                // EAGAIN comes after mlockall(MCL_FUTURE), which charges a mapping to RLIMIT_MEMLOCK in full.
                Err((Errno::EPERM | Errno::ENOMEM | Errno::EAGAIN, _)) if size > smallest => size /= 2,
                Err((_, missing)) => return Err(missing),
            }
        }
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Stream> {
        self.streams.iter()
    }

    pub fn largest_ring_bytes(&self) -> usize {
        self.streams.iter().map(|stream| stream.ring.capacity()).max().unwrap_or(0)
    }

    /// Drops what has come before the window.
    pub fn discard(&mut self, is_dropped: fn(Kind) -> bool) {
        for stream in self.streams.iter_mut().filter(|stream| is_dropped(stream.kind)) {
            stream.ring.consume(stream.ring.waiting());
        }
    }

    /// Whether samples may have been lost that the kernel has not counted for us yet.
    pub fn owes_lost_samples(&self) -> bool {
        self.streams.iter().any(|stream| stream.kind == Kind::Samples && stream.owes_loss)
    }

    /// Looks ahead for the threads that take `name` in records that are yet to be drained.
    pub fn threads_named(&self, name: &str) -> Vec<Task> {
        let trackers = self.streams.iter().filter(|stream| stream.kind == Kind::Tracker);
        trackers.flat_map(|stream| record::threads_named(Backlog(stream.ring.unread()), name)).collect()
    }

    /// Delivers the records up to `horizon_ns`, a time taken before this call.
    ///
    /// One rule makes that order right: the kernel finishes a record before the call that caused it
    /// returns. So whatever a sample before the horizon depends on is in some ring by now.
    pub fn drain(&mut self, horizon_ns: u64, mut deliver: impl FnMut(Origin, Item<'_>)) {
        let due = |stream: &Stream| {
            Front::of(Backlog(stream.ring.unread()), stream.layout)
                .filter(|front| front.time_ns <= horizon_ns)
        };
        let mut queue: BinaryHeap<_> = (self.streams.iter().enumerate())
            .filter_map(|(index, stream)| Some(Reverse((due(stream)?.time_ns, index))))
            .collect();
        // For each ring that is full: how many bytes lie before the gap.
        let mut gaps: Vec<Option<usize>> = (self.streams.iter())
            .map(|s| Some(s.ring.waiting()).filter(|waiting| waiting + s.largest_record > s.ring.capacity()))
            .collect();
        while let Some(Reverse((time_ns, index))) = queue.pop() {
            let stream = &mut self.streams[index];
            let origin = || Origin { kind: stream.kind, cpu: stream.cpu, time_ns };
            let backlog = Backlog(stream.ring.unread());
            let Some(front) = Front::of(backlog, stream.layout) else { continue };
            if let Some(record) =
                Record::decode(backlog.bytes(front.length, &mut self.scratch), stream.layout)
            {
                // The kernel puts its count of losses before the first record that fits again.
                stream.owes_loss = false;
                deliver(origin(), Item::Record(record));
            }
            gaps[index] = gaps[index].map(|before| before.saturating_sub(front.length));
            if gaps[index].take_if(|before| *before == 0).is_some() {
                stream.owes_loss = true;
                deliver(origin(), Item::Gap);
            }
            stream.ring.consume(front.length);
            queue.extend(due(stream).map(|front| Reverse((front.time_ns, index))));
        }
    }
}

/// The size of sample ring to try first: a power of two.
fn first_size(kernel: &dyn Kernel, cpus: usize) -> usize {
    let cpus = cpus.max(1);
    let wanted = (ALL_RINGS / cpus).clamp(USUAL_SAMPLE_RING, LARGEST_SAMPLE_RING);
    // The kernel grants each user so much for every CPU, and charges the rest to RLIMIT_MEMLOCK.
    let granted = kernel.sysctl("perf_event_mlock_kb").unwrap_or(516).max(0) as usize * KIB;
    let our_half = usize::try_from(kernel.soft_limit(Resource::RLIMIT_MEMLOCK) / 2).unwrap_or(usize::MAX / 2);
    let share = if nix::unistd::geteuid().is_root() { usize::MAX } else { granted + our_half / cpus };
    // The tracker's ring takes a fifth.
    1 << wanted.min(share / 5 * 4).max(1).ilog2()
}
