//! Varies the period of the sampling events, so that samples do not fall in step with a loop of the job.
//! `perf/jitter.rs` chooses the periods, and this file applies them.

use perftap_common::clock;

use super::reopen::{MAX_EVENTS, Progress, Reopening};
use crate::kernel::{Kernel, seccomp};
use crate::perf::jitter::Jitter;
use crate::perf::record::{PerfRecord, PerfSample};
use crate::perf::rings::RingKind;
use crate::sources::context::events::PerfEvents;
use crate::sources::context::lineage::Lineage;

/// The next attempt to reopen events waits this many times as long as the last one took in CPU time.
const REOPEN_DELAY_FACTOR: u64 = 100;

/// Where threads have rings of their own, the timers of closed events are forgotten beyond this number.
const MAX_TIMERS_PER_THREAD: usize = 2;

pub struct PeriodVariation {
    jitter: Jitter,
    /// The attempt that is under way to replace inherited events.
    reopening: Option<Reopening>,
    next_reopening_ns: u64,
    /// The seccomp filters under which the events were opened.
    filters: Option<String>,
}

impl PeriodVariation {
    pub fn new(nominal_period_ns: u64) -> Self {
        Self {
            jitter: Jitter::new(nominal_period_ns, clock::monotonic_ns()),
            reopening: None,
            next_reopening_ns: 0,
            filters: seccomp::filters(),
        }
    }

    /// Handles a record of a tracker or of a sampling event.
    pub fn note(&mut self, record: &PerfRecord<'_>, time_ns: u64) {
        if let Some(reopening) = &mut self.reopening {
            reopening.note(record, time_ns);
        }
    }

    /// Returns how many times to record a sample, so that each recorded one stands for the nominal period.
    pub fn copies(&mut self, sample: &PerfSample<'_>, time_ns: u64) -> u32 {
        sample.event_id.map_or(1, |event| self.jitter.copies_of_sample(event, sample.period, time_ns))
    }

    /// Changes the periods that are due. Call it after each pass over the rings. `lineage` is given if it
    /// knows every thread of the job, which reopening requires.
    pub fn step(&mut self, kernel: &dyn Kernel, events: &mut PerfEvents, lineage: Option<&Lineage>) {
        if let Some(rings) = &events.rings.by_thread
            && self.jitter.timer_count() > MAX_TIMERS_PER_THREAD * rings.thread_count()
        {
            let mut open: Vec<u64> = rings.sampler_ids().collect();
            open.sort_unstable();
            self.jitter.keep_only(&open);
        }
        let has_work = self.jitter.has_due_timers() || self.reopening.is_some();
        // A filter that the job has added since may kill it for a system call that the filter does not
        // expect.
        if !has_work || seccomp::filters() != self.filters {
            return;
        }
        let has_inherited_event = self
            .jitter
            .change_periods(|event, period_ns| events.set_period(event, period_ns).then(clock::monotonic_ns));
        // Where threads have rings of their own, no event is inherited.
        let Some(lineage) = lineage.filter(|_| events.rings.by_thread.is_none()) else {
            self.reopening = None;
            return;
        };
        if has_inherited_event && self.reopening.is_none() {
            self.begin_reopening(events, lineage);
        }
        self.continue_reopening(kernel, events);
    }

    /// Begins an attempt, if one is due and its events would fit.
    fn begin_reopening(&mut self, events: &PerfEvents, lineage: &Lineage) {
        let now_ns = clock::monotonic_ns();
        if now_ns < self.next_reopening_ns {
            return;
        }
        let cpus = events.rings.cpu_rings().filter(|ring| ring.kind == RingKind::Samples).count();
        if lineage.threads().len() * cpus <= events.pool.max_new_samplers().min(MAX_EVENTS) {
            self.reopening = Some(Reopening::new(lineage.threads().collect()));
            self.next_reopening_ns = now_ns;
        }
    }

    fn continue_reopening(&mut self, kernel: &dyn Kernel, events: &mut PerfEvents) {
        let (Some(reopening), Some(sampler)) = (&mut self.reopening, &events.plan.sampler) else { return };
        let cpu_before_ns = clock::thread_cpu_ns();
        match reopening.step(kernel, sampler, &events.rings) {
            Progress::Waiting => {}
            Progress::Ready(new_events) => {
                events.pool.replace_samplers(new_events);
                self.jitter.forget_timers();
                self.reopening = None;
            }
            Progress::Failed => self.reopening = None,
        }
        self.next_reopening_ns += clock::thread_cpu_ns().saturating_sub(cpu_before_ns) * REOPEN_DELAY_FACTOR;
    }
}
