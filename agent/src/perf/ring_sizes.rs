//! Divides a budget of locked memory among the rings of threads. This file does no I/O.
//!
//! Most threads of a large job are idle. So a *busy* thread gets a large ring for its samples, and a *quiet*
//! one a small ring. The size of a ring is a power of two, and it locks one page more than that.

use super::event_ring::{KIB, SAMPLE_OVERHEAD_BYTES};

/// At 999 Hz, with 32 KiB of stack in each sample, this holds 62 ms.
const MAX_BUSY_RING_BYTES: usize = 2048 * KIB;
/// A large ring wakes the drain thread when it is half full, if that leaves this much room: 31 ms to get a CPU.
const ROOM_AT_WAKEUP_BYTES: usize = 1024 * KIB;
/// With many busy threads or CPUs, their rings shrink so that together they stay within this size.
const BUSY_RINGS_BYTES: usize = 16 * 1024 * KIB;
/// Only a lack of lockable memory makes such a ring smaller than this.
pub const MIN_BUSY_RING_BYTES: usize = 256 * KIB;

/// The quiet threads of a small job share this much, so that their rings need not grow.
const QUIET_RINGS_BYTES: usize = 4 * 1024 * KIB;

const MIN_SAMPLE_RING_BYTES: usize = 8 * KIB;

/// A ring holds at least this many samples. If it is too small for that, they copy less of the stack.
const MIN_SAMPLES_PER_RING: usize = 3;

/// The trackers share this much, but each gets a size within the next two bounds.
const TRACKER_RINGS_BYTES: usize = 8 * 1024 * KIB;
const MIN_TRACKER_RING_BYTES: usize = 32 * KIB;
const MAX_TRACKER_RING_BYTES: usize = 512 * KIB;
/// A tracker that writes no switch records writes little.
const MAX_SWITCHLESS_TRACKER_RING_BYTES: usize = 64 * KIB;

/// A later tracker takes at most one of this many parts of the memory that is left for trackers.
const MIN_PARTS_FOR_LATER_TRACKERS: usize = 16;

/// What each thread's rings must hold.
#[derive(Clone, Copy)]
pub struct Demand {
    pub page_bytes: usize,
    /// The number of sample rings that a thread has. They are all of one size.
    pub sample_rings: usize,
    /// The most stack that a sample is to copy.
    pub stack_bytes: usize,
    pub has_switch_records: bool,
}

/// The sizes of sample rings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SampleRingSizes {
    pub busy: usize,
    pub quiet: usize,
}

/// Returns the size that each of `count` rings should have if all are busy and memory is no object.
pub fn busy_ring_bytes(count: usize) -> usize {
    round_down(BUSY_RINGS_BYTES / count.max(1)).clamp(MIN_BUSY_RING_BYTES, MAX_BUSY_RING_BYTES)
}

/// Returns how much is written to a ring between two wake-ups of the drain thread. Each wake-up costs the job as
/// much as dozens of samples do, so they are as rare as is safe.
pub fn wakeup_bytes(ring_bytes: usize) -> usize {
    if ring_bytes / 2 >= ROOM_AT_WAKEUP_BYTES { ring_bytes / 2 } else { ring_bytes / 4 }
}

/// Returns the most stack that a sample may copy into a ring of this size.
pub fn stack_bytes_for(ring_bytes: usize) -> usize {
    (ring_bytes / MIN_SAMPLES_PER_RING).saturating_sub(SAMPLE_OVERHEAD_BYTES) / 8 * 8
}

fn round_down(bytes: usize) -> usize {
    1 << bytes.max(1).ilog2()
}

impl Demand {
    pub fn min_sample_ring_bytes(&self) -> usize {
        MIN_SAMPLE_RING_BYTES.max(self.page_bytes)
    }

    /// Returns the memory that one thread's sample rings lock if each has this size.
    pub fn locked_by_samplers(&self, ring_bytes: usize) -> usize {
        self.sample_rings * (ring_bytes + self.page_bytes)
    }

    pub fn locked_by_smallest_samplers(&self) -> usize {
        self.locked_by_samplers(self.min_sample_ring_bytes())
    }

    /// Returns the size of a new tracker's ring, when the job has `threads` of which `watched` have trackers
    /// that lock `locked`.
    ///
    /// A tracker cannot be resized without losing records. So the first threads' trackers leave room for
    /// later ones, each of which takes only a small part of what is left.
    pub fn tracker_ring_bytes(&self, budget: usize, threads: usize, watched: usize, locked: usize) -> usize {
        let most =
            if self.has_switch_records { MAX_TRACKER_RING_BYTES } else { MAX_SWITCHLESS_TRACKER_RING_BYTES };
        let wanted = round_down(TRACKER_RINGS_BYTES / threads.max(1)).clamp(MIN_TRACKER_RING_BYTES, most);
        let for_trackers = if self.sample_rings > 0 { budget / 3 } else { budget };
        let affordable = match watched {
            0 => self.largest_fitting(for_trackers / 4 * 3, threads),
            _ => self.largest_fitting(
                for_trackers.saturating_sub(locked),
                threads.saturating_sub(watched).max(MIN_PARTS_FOR_LATER_TRACKERS),
            ),
        };
        wanted.min(affordable).max(self.page_bytes)
    }

    /// Divides `available` among the threads. The result exceeds it only if the smallest rings do.
    pub fn sample_ring_sizes(&self, available: usize, busy: usize, quiet: usize) -> SampleRingSizes {
        let available = available / self.sample_rings.max(1);
        let least = self.min_sample_ring_bytes();
        let for_whole_stacks =
            (MIN_SAMPLES_PER_RING * (self.stack_bytes + SAMPLE_OVERHEAD_BYTES)).next_power_of_two();
        let equal = self.largest_fitting(available, busy + quiet);

        let wanted_busy = busy_ring_bytes(busy).max(for_whole_stacks);
        let wanted_quiet =
            round_down(QUIET_RINGS_BYTES / (busy + quiet).max(1)).clamp(for_whole_stacks, wanted_busy);
        let for_quiet = if busy > 0 { available / 2 } else { available };
        let quiet_bytes = wanted_quiet.min(equal).min(self.largest_fitting(for_quiet, quiet)).max(least);
        let for_busy = available.saturating_sub(quiet * (quiet_bytes + self.page_bytes));
        let busy_bytes = wanted_busy.min(self.largest_fitting(for_busy, busy)).max(least);
        SampleRingSizes { busy: busy_bytes, quiet: quiet_bytes }
    }

    /// Returns the largest size of which `count` rings fit in `available`.
    fn largest_fitting(&self, available: usize, count: usize) -> usize {
        round_down((available / count.max(1)).saturating_sub(self.page_bytes))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const DEFAULT: Demand =
        Demand { page_bytes: 4 * KIB, sample_rings: 1, stack_bytes: 32 * KIB, has_switch_records: true };

    #[test]
    fn a_busy_thread_among_idle_ones_gets_whole_stacks_from_little_memory() {
        let sizes = DEFAULT.sample_ring_sizes(3 * 1024 * KIB, 1, 64);
        assert_eq!(sizes, SampleRingSizes { busy: 1024 * KIB, quiet: 16 * KIB });
        assert!(stack_bytes_for(sizes.busy) >= DEFAULT.stack_bytes);
    }

    proptest! {
        #![proptest_config(crate::testing::properties::seeded())]
        #[test]
        fn rings_fit_the_budget_whenever_the_smallest_would(
            available in 0..600_usize << 20,
            scale in 0..12_u32,
            busy in 0..300_usize,
            quiet in 0..2000_usize,
            sample_rings in 1..4_usize,
            page_bytes in prop::sample::select(vec![4 * KIB, 64 * KIB]),
        ) {
            let (available, demand) = (available >> scale, Demand { sample_rings, page_bytes, ..DEFAULT });
            let sizes = demand.sample_ring_sizes(available, busy, quiet);
            let locked = busy * demand.locked_by_samplers(sizes.busy) + quiet * demand.locked_by_samplers(sizes.quiet);
            let least = (busy + quiet) * demand.locked_by_smallest_samplers();
            prop_assert!(locked <= available.max(least), "{sizes:?}");
            prop_assert!(busy == 0 || sizes.busy >= sizes.quiet, "{sizes:?}");
            prop_assert!(sizes.busy.is_power_of_two() && sizes.quiet.is_power_of_two());
            prop_assert!(stack_bytes_for(sizes.quiet) >= KIB);
        }
    }
}
