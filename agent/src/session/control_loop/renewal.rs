//! Renews the measurement of a cgroup when processes have entered or left it. To the state machine, the
//! window or the probe simply stays open.

use perftap_common::clock;

use super::executor::AgentExecutor;

/// A process that enters the cgroup is usually noticed within this time.
const MIN_CHECK_INTERVAL_NS: u64 = 10_000_000;

/// Each renewal costs a window one more file. So they come no more often than this, on average.
const MIN_RENEWAL_INTERVAL_NS: u64 = 100_000_000;

/// The renewals of this much time may follow each other at once, as the few that one restart causes must.
const RENEWAL_BURST_NS: u64 = 1_000_000_000;

/// The pause after a check or a renewal is at least this many times the CPU time that it took.
const CHECK_PAUSE_FACTOR: u64 = 100;
const RENEWAL_PAUSE_FACTOR: u64 = 20;

/// Decides when the cgroup is checked, and when an outdated measurement may be renewed.
#[derive(Default)]
pub struct RenewalTimer {
    /// This is `None` while no cgroup is being measured.
    next_check_ns: Option<u64>,
    next_renewal_ns: u64,
}

impl RenewalTimer {
    pub fn next_wake_ns(&self) -> Option<u64> {
        self.next_check_ns
    }

    /// Checks the cgroup and renews its measurement, as far as those are due.
    pub fn tick(&mut self, executor: &mut AgentExecutor<'_>) {
        let Some(watch) = executor.measurements.cgroup_watch() else {
            self.next_check_ns = None;
            return;
        };
        let now_ns = clock::monotonic_ns();
        if self.next_check_ns.is_some_and(|due_ns| now_ns < due_ns) {
            return;
        }
        let cpu_before_ns = clock::thread_cpu_ns();
        watch.check();
        let cpu_checked_ns = clock::thread_cpu_ns();
        let pause_ns = (cpu_checked_ns - cpu_before_ns) * CHECK_PAUSE_FACTOR;
        self.next_check_ns = Some(now_ns + pause_ns.max(MIN_CHECK_INTERVAL_NS));

        if watch.is_outdated() && now_ns >= self.next_renewal_ns {
            executor.renew_measurement();
            let pause_ns = (clock::thread_cpu_ns() - cpu_checked_ns) * RENEWAL_PAUSE_FACTOR;
            self.next_renewal_ns = self.next_renewal_ns.max(now_ns.saturating_sub(RENEWAL_BURST_NS))
                + pause_ns.max(MIN_RENEWAL_INTERVAL_NS);
        }
    }
}
