//! Maps rings for each CPU. An inherited event can write only to such a ring, and needs one event for each.

use perftap_common::event::EventCode;
use perftap_common::recording::frame::Missing;

use super::event_ring::{EventRing, KIB, RingFailure, RingKind, SAMPLE_OVERHEAD_BYTES};
use super::ring_sizes::{MIN_BUSY_RING_BYTES, busy_ring_bytes};
use crate::kernel::explain::Attempt;
use crate::kernel::{Attr, Kernel, attr, current_tid, page_bytes};

/// With more CPUs than this, the events that each thread would inherit slow down its creation too much.
const MAX_CPUS_FOR_INHERITED_EVENTS: usize = 16;

/// No sample ring is smaller than this, or than two samples.
const MIN_SAMPLE_RING_BYTES: usize = 64 * KIB;

/// A tracker's ring is this many times smaller than a sample ring.
const TRACKER_DIVISOR: usize = 4;

/// Whether a job is better served by rings for each of `cpus` than by rings for each of its threads.
pub fn suit_a_job(cpus: usize, budget: usize, is_sampled: bool) -> bool {
    cpus <= MAX_CPUS_FOR_INHERITED_EVENTS && cpus * locked_per_cpu(MIN_BUSY_RING_BYTES, is_sampled) <= budget
}

/// Returns the memory that one CPU's rings lock, if its sample rings have `bytes` together.
fn locked_per_cpu(bytes: usize, is_sampled: bool) -> usize {
    let tracker = bytes / TRACKER_DIVISOR + page_bytes();
    if is_sampled { tracker + bytes + 2 * page_bytes() } else { tracker }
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
    let mut bytes = busy_ring_bytes(cpus.len());
    while bytes > min_bytes && cpus.len() * locked_per_cpu(bytes, !samplers.is_empty()) > budget {
        bytes /= 2;
    }
    bytes = (bytes / samplers.len().max(1)).max(min_bytes);
    loop {
        match map_rings(kernel, cpus, samplers, bytes) {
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
) -> Result<Vec<EventRing>, RingFailure> {
    let tracker = attr::tracker(attr::SideBand { mmaps: true, switches: true });
    let tracker_bytes = (sample_ring_bytes / TRACKER_DIVISOR).max(page_bytes());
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
        .open_event(&attr::ring_owner(bytes / 4), current_tid(), Some(cpu))
        .map_err(|errno| RingFailure::of_event(kernel, errno, EventCode::DUMMY, Attempt::OwnUserCode))?;
    let ring = kernel.map_ring(owner, bytes).map_err(|errno| RingFailure::of_mapping(kernel, errno))?;
    Ok(EventRing::new(kind, Some(cpu), ring, writer))
}
