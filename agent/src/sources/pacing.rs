//! Decides when the drain thread wakes by the clock, and not for each CPU's ring of samples. This file does no I/O.
//!
//! The kernel wakes it whenever so many bytes have been written to a ring, even if it has emptied that ring since.
//! So each busy CPU would add its own wake-ups, although one pass empties all rings.

use std::time::Duration;

use crate::perf::jitter;

/// Each of a CPU's threads has a timer of its own, and all of those may expire at once. With more threads than this
/// for each CPU, only the kernel's wake-ups come early enough.
const MAX_THREADS_PER_CPU: usize = 4;

/// What a pass over the rings of CPUs has found, whose samples are taken by a clock.
pub struct Pass {
    /// The nominal period, around which the real ones vary.
    pub period_ns: u64,
    /// The number of samples in one ring for which the kernel wakes the drain thread.
    pub samples_per_wakeup: u64,
    pub cpus: usize,
    pub threads: usize,
    pub samples: u64,
    /// The time since the pass before.
    pub elapsed_ns: u64,
}

impl Pass {
    /// Returns the time in which no ring fills further than it would before a wake-up, if waiting that long makes
    /// fewer passes.
    pub fn delay_in_place_of_wakeups(&self) -> Option<Duration> {
        let has_several_busy_cpus = self.samples * self.period_ns > self.elapsed_ns + self.elapsed_ns / 4;
        let shortest_period_ns = (self.period_ns as f64 * (1.0 - jitter::SPREAD)) as u64;
        let delay = Duration::from_nanos(self.samples_per_wakeup * shortest_period_ns);
        // The timeout of `poll` is in whole milliseconds.
        let is_possible =
            self.threads <= MAX_THREADS_PER_CPU * self.cpus && delay >= Duration::from_millis(1);
        (has_several_busy_cpus && is_possible).then_some(delay)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clock_takes_over_only_for_several_busy_cpus_with_few_threads_each() {
        let busy = Pass {
            period_ns: 1_000_000,
            samples_per_wakeup: 30,
            cpus: 8,
            threads: 9,
            samples: 80,
            elapsed_ns: 10_000_000,
        };
        assert_eq!(busy.delay_in_place_of_wakeups(), Some(Duration::from_millis(24)));
        for other in [
            Pass { samples: 11, ..busy },
            Pass { threads: 33, ..busy },
            Pass { samples_per_wakeup: 0, ..busy },
        ] {
            assert_eq!(other.delay_in_place_of_wakeups(), None);
        }
    }
}
