//! Holds the ring buffers of a window, and reads their records in order of time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use super::event_ring::EventRing;
pub use super::event_ring::{ItemOrigin, RingItem, RingKind};
use super::peek::SamplePeeker;
use super::record::{self, PerfRecord, Task};
use super::ring_sizes::wakeup_bytes;
use super::thread_rings::ThreadRings;

/// One ring of one CPU, to which the events of any thread on that CPU can write.
pub struct CpuRing<'a> {
    pub kind: RingKind,
    pub cpu: u32,
    pub fd: BorrowedFd<'a>,
}

/// All the rings of a window. They belong either to CPUs or to threads.
#[derive(Default)]
pub struct RingSet {
    by_cpu: Vec<EventRing>,
    pub by_thread: Option<ThreadRings>,
    /// The descriptors of CPUs' rings that some other thread has begun to poll, until the drain thread has let go of them.
    pub polled_elsewhere: Vec<RawFd>,
    /// The space into which a record is copied if it wraps round the end of its ring.
    scratch: Vec<u8>,
}

impl RingSet {
    pub fn of_cpus(by_cpu: Vec<EventRing>) -> Self {
        Self { by_cpu, ..Self::default() }
    }

    pub fn exists(&self) -> bool {
        !self.by_cpu.is_empty() || self.by_thread.is_some()
    }

    pub fn cpu_rings(&self) -> impl Iterator<Item = CpuRing<'_>> {
        self.by_cpu
            .iter()
            .filter_map(|ring| Some(CpuRing { kind: ring.kind, cpu: ring.cpu?, fd: ring.descriptor()? }))
    }

    pub fn sample_ring_of(&self, cpu: u32) -> Option<(BorrowedFd<'_>, SamplePeeker)> {
        let ring = self.sample_rings_of_cpus().find(|ring| ring.cpu == Some(cpu))?;
        Some((ring.descriptor()?, ring.peeker()))
    }

    /// Returns a lower bound of the number of samples that the CPUs' rings hold.
    pub fn unread_samples_of_cpus(&self) -> u64 {
        self.sample_rings_of_cpus().map(|ring| ring.records_in(ring.unread_bytes())).sum()
    }

    /// Returns the fewest samples that a CPU's ring takes between two wake-ups, if there are such rings.
    pub fn samples_per_wakeup_of_cpus(&self) -> Option<u64> {
        self.sample_rings_of_cpus().map(|ring| ring.records_in(wakeup_bytes(ring.capacity()))).min()
    }

    fn sample_rings_of_cpus(&self) -> impl Iterator<Item = &EventRing> {
        self.by_cpu.iter().filter(|ring| ring.kind == RingKind::Samples)
    }

    /// Returns descriptors of which one becomes readable when a ring is filling. They stay open for as long
    /// as the set lives.
    pub fn wakeup_descriptors(&self) -> Vec<RawFd> {
        let of_threads = self.by_thread.iter().map(ThreadRings::wakeup_descriptor);
        self.cpu_rings().map(|ring| ring.fd).chain(of_threads).map(|fd| fd.as_raw_fd()).collect()
    }

    fn all(&self) -> impl Iterator<Item = &EventRing> {
        self.by_cpu.iter().chain(self.by_thread.iter().flat_map(ThreadRings::rings))
    }

    /// Returns the rings that hold records. Most of a large job's threads are idle, and so are their rings.
    fn with_records(&mut self) -> Vec<&mut EventRing> {
        let of_threads = self.by_thread.iter_mut().flat_map(ThreadRings::rings_mut);
        self.by_cpu.iter_mut().chain(of_threads).filter(|ring| !ring.is_empty()).collect()
    }

    pub fn largest_ring_bytes(&self) -> usize {
        self.all().map(EventRing::capacity).max().unwrap_or(0)
    }

    /// Empties the rings of the chosen kinds, without reading their records.
    pub fn discard(&mut self, is_chosen: fn(RingKind) -> bool) {
        for ring in self.with_records() {
            if is_chosen(ring.kind) {
                ring.discard();
            }
        }
    }

    /// Whether samples may have been lost that the kernel has not reported yet.
    pub fn has_unreported_lost_samples(&self) -> bool {
        self.all().any(|ring| ring.kind == RingKind::Samples && ring.has_unreported_loss)
            || self.by_thread.as_ref().is_some_and(ThreadRings::has_uncounted_loss)
    }

    pub fn discard_samples(&mut self) {
        self.discard(|kind| kind != RingKind::Tracker);
    }

    /// Returns the threads that take a wanted name in records that have not been drained yet.
    pub fn threads_named(&self, is_wanted: fn(&[u8]) -> bool) -> Vec<Task> {
        let trackers = self.all().filter(|ring| ring.kind == RingKind::Tracker);
        trackers.flat_map(|ring| record::threads_named(ring.backlog(), is_wanted)).collect()
    }

    /// Shows the trackers' records that have not been drained yet, each with its time, in no particular order.
    pub fn peek_at_trackers(&self, visit: &mut dyn FnMut(&PerfRecord<'_>, u64)) {
        for ring in self.all().filter(|ring| ring.kind == RingKind::Tracker) {
            ring.peek_at_all(visit);
        }
    }

    /// Delivers the records up to `horizon_ns` in order of time. That time must have been read before
    /// this call. Runs of switch records are summed from `sums_switches_from_ns` on.
    ///
    /// One rule makes the order right: the kernel finishes a record before the call that caused it
    /// returns. So whatever a sample before the horizon depends on is in some ring by now.
    pub fn drain(
        &mut self,
        horizon_ns: u64,
        sums_switches_from_ns: u64,
        mut deliver: impl FnMut(ItemOrigin, RingItem<'_>),
    ) {
        let mut scratch = std::mem::take(&mut self.scratch);
        let mut passes = Vec::from_iter(self.with_records().into_iter().map(EventRing::begin_pass));
        // The queue has each ring's next time and its index, with the earliest time on top.
        let mut queue = BinaryHeap::new();
        for (index, pass) in passes.iter().enumerate() {
            if let Some(time_ns) = pass.next_time_until(horizon_ns) {
                queue.push(Reverse((time_ns, index)));
            }
        }
        while let Some(Reverse((_, index))) = queue.pop() {
            // A ring keeps its turn until another has an earlier record.
            let turn_ends_ns = queue.peek().map_or(horizon_ns, |Reverse((time_ns, _))| *time_ns);
            let pass = &mut passes[index];
            while pass.next_time_until(turn_ends_ns).is_some() {
                pass.deliver_next(&(sums_switches_from_ns..=turn_ends_ns), &mut scratch, &mut deliver);
            }
            if let Some(time_ns) = pass.next_time_until(horizon_ns) {
                queue.push(Reverse((time_ns, index)));
            }
        }
        drop(passes);
        self.scratch = scratch;
    }
}
