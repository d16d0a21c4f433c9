//! Maps rings for each CPU. An inherited event can write only to such a ring, and needs one event for each.

use perftap_common::event::EventCode;
use perftap_common::recording::frame::Missing;

use super::event_ring::{EventRing, KIB, RingFailure, RingKind, SAMPLE_OVERHEAD_BYTES};
use super::ring_sizes::{MIN_BUSY_RING_BYTES, busy_ring_bytes, wakeup_bytes};
use crate::kernel::explain::Attempt;
use crate::kernel::{Attr, Kernel, attr, current_tid, page_bytes};

/// With more CPUs than this, the events that each thread would inherit slow down its creation too much.
const MAX_CPUS_FOR_INHERITED_EVENTS: usize = 16;

/// No sample ring is smaller than this, or than two samples.
const MIN_SAMPLE_RING_BYTES: usize = 64 * KIB;

/// A tracker's ring is this many times smaller than a sample ring.
const TRACKER_DIVISOR: usize = 4;

/// A tracker's ring is cut to this size before a sample ring is halved, which would double the wake-ups.
const SHORT_TRACKER_RING_BYTES: usize = 256 * KIB;

/// Whether a job is better served by rings for each of `cpus` than by rings for each of its threads.
pub fn suit_a_job(cpus: usize, budget: usize, is_sampled: bool) -> bool {
    let least = CpuRingSizes::with_samples(MIN_BUSY_RING_BYTES);
    cpus <= MAX_CPUS_FOR_INHERITED_EVENTS && cpus * least.locked_bytes(is_sampled) <= budget
}

fn tracker_bytes_beside(sample_ring_bytes: usize) -> usize {
    (sample_ring_bytes / TRACKER_DIVISOR).max(page_bytes())
}

/// The sizes of one CPU's rings.
#[derive(Clone, Copy)]
struct CpuRingSizes {
    /// The size of all its sample rings together.
    samples: usize,
    tracker: usize,
}

impl CpuRingSizes {
    fn with_samples(samples: usize) -> Self {
        Self { samples, tracker: tracker_bytes_beside(samples) }
    }

    fn next_smaller(self) -> Self {
        if self.tracker > SHORT_TRACKER_RING_BYTES {
            Self { tracker: SHORT_TRACKER_RING_BYTES, ..self }
        } else {
            Self::with_samples(self.samples / 2)
        }
    }

    fn locked_bytes(self, is_sampled: bool) -> usize {
        let tracker = self.tracker + page_bytes();
        if is_sampled { tracker + self.samples + 2 * page_bytes() } else { tracker }
    }
}

/// Maps a tracker's ring on each CPU, and a ring for each of `samplers`.
///
/// It begins with the largest rings that `budget` allows, and halves them while the kernel refuses,
/// because the user's other sessions draw on the same allowance.
pub fn open(
    kernel: &dyn Kernel,
    cpus: &[u32],
    samplers: &[(RingKind, &Attr)],
    budget: usize,
) -> Result<Vec<EventRing>, Missing> {
    let largest_stack = samplers.iter().map(|(_, attr)| attr.sample_stack_user as usize).max().unwrap_or(0);
    let two_samples = 2 * (largest_stack + SAMPLE_OVERHEAD_BYTES);
    let min_bytes = two_samples.max(MIN_SAMPLE_RING_BYTES).max(page_bytes()).next_power_of_two();
    let mut sizes = CpuRingSizes::with_samples(busy_ring_bytes(cpus.len()));
    while sizes.samples > min_bytes && cpus.len() * sizes.locked_bytes(!samplers.is_empty()) > budget {
        sizes = sizes.next_smaller();
    }
    let mut bytes = (sizes.samples / samplers.len().max(1)).max(min_bytes);
    loop {
        let tracker_bytes = tracker_bytes_beside(bytes).min(sizes.tracker);
        match map_rings(kernel, cpus, samplers, bytes, tracker_bytes) {
            Ok(rings) => return Ok(rings),
            Err(failure) if failure.is_lack_of_memory() && bytes > min_bytes => bytes /= 2,
            Err(failure) => return Err(failure.explanation),
        }
    }
}

/// Maps the rings of each CPU. After a failure, none stays mapped.
fn map_rings(
    kernel: &dyn Kernel,
    cpus: &[u32],
    samplers: &[(RingKind, &Attr)],
    sample_ring_bytes: usize,
    tracker_bytes: usize,
) -> Result<Vec<EventRing>, RingFailure> {
    let tracker = attr::tracker(attr::SideBand { mmaps: true, switches: true });
    let mut rings = Vec::new();
    for &cpu in cpus {
        rings.push(map_ring(kernel, RingKind::Tracker, cpu, &tracker, tracker_bytes)?);
        for &(kind, sampler) in samplers {
            rings.push(map_ring(kernel, kind, cpu, sampler, sample_ring_bytes)?);
        }
    }
    Ok(rings)
}

fn map_ring(
    kernel: &dyn Kernel,
    kind: RingKind,
    cpu: u32,
    writer: &Attr,
    bytes: usize,
) -> Result<EventRing, RingFailure> {
    let owner = kernel
        .open_event(&attr::ring_owner(wakeup_bytes(bytes)), current_tid(), Some(cpu))
        .map_err(|errno| RingFailure::of_event(kernel, errno, EventCode::DUMMY, Attempt::OwnUserCode))?;
    let ring = kernel.map_ring(owner, bytes).map_err(|errno| RingFailure::of_mapping(kernel, errno))?;
    Ok(EventRing::new(kind, Some(cpu), ring, writer))
}
