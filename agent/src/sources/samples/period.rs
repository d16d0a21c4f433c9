//! Varies the period of the sampling events, so that samples do not fall in step with a loop of the job.
//! `perf/jitter.rs` chooses the periods, and this file applies them.

use perftap_common::clock;
use perftap_common::sort;

use crate::perf::jitter::Jitter;
use crate::perf::record::PerfSample;
use crate::sources::context::events::PerfEvents;

/// Where threads have rings of their own, the timers of closed events are forgotten beyond this number.
const MAX_TIMERS_PER_THREAD: usize = 2;

pub struct PeriodVariation {
    jitter: Jitter,
}

impl PeriodVariation {
    pub fn new(nominal_period_ns: u64) -> Self {
        Self { jitter: Jitter::new(nominal_period_ns, clock::monotonic_ns()) }
    }

    /// Returns how many times to record a sample, so that each recorded one stands for the nominal period.
    pub fn copies(&mut self, sample: &PerfSample<'_>, time_ns: u64) -> u32 {
        sample.event_id.map_or(1, |event| self.jitter.copies_of_sample(event, sample.period, time_ns))
    }

    /// Changes the periods that are due. Call it after each pass over the rings. Returns whether one
    /// could not be changed, because its event is inherited.
    pub fn step(&mut self, events: &mut PerfEvents) -> bool {
        if let Some(rings) = &events.rings.by_thread
            && self.jitter.timer_count() > MAX_TIMERS_PER_THREAD * rings.thread_count()
        {
            let mut open: Vec<u64> = rings.sampler_ids().collect();
            sort::ascending(&mut open);
            self.jitter.keep_only(&open);
        }
        if !self.jitter.has_due_timers() || events.has_new_filter() {
            return false;
        }
        self.jitter
            .change_periods(|event, period_ns| events.set_period(event, period_ns).then(clock::monotonic_ns))
    }

    /// Forgets all timers, because their events have been replaced.
    pub fn forget_timers(&mut self) {
        self.jitter.forget_timers();
    }
}
