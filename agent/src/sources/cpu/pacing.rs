//! Applies the periods that `jitter` chooses to a window's sampling events.

use perftap_common::clock;

use super::lineage::Lineage;
use super::reopen::{MOST_EVENTS, Progress, Reopening};
use crate::kernel::{Kernel, seccomp};
use crate::perf::descriptor_pool::Shelf;
use crate::perf::jitter::Jitter;
use crate::perf::plan::Opener;
use crate::perf::streams::{Kind, Streams};

/// Reopening events gets a hundredth of the time.
const REOPEN_SHARE: u64 = 100;

pub struct Pacing {
    pub jitter: Jitter,
    pub reopening: Option<Reopening>,
    next_reopening_ns: u64,
    /// The seccomp filters under which the events were opened.
    filters: Option<String>,
}

impl Pacing {
    pub fn new(nominal_ns: u64) -> Self {
        Self {
            jitter: Jitter::new(nominal_ns, clock::monotonic_ns()),
            reopening: None,
            next_reopening_ns: 0,
            filters: seccomp::filters(),
        }
    }

    /// To be called after each pass over the rings. `lineage` is given if it knows every thread of the job.
    pub fn step(
        &mut self,
        kernel: &dyn Kernel,
        sampler: &Opener,
        streams: &Streams,
        shelf: &mut Shelf,
        lineage: Option<&Lineage>,
    ) {
        let has_work = self.jitter.has_due_timers() || self.reopening.is_some();
        // A filter that the job has added since may kill it for a call that it does not expect.
        if !has_work || seccomp::filters() != self.filters {
            return;
        }
        let has_inherited = self
            .jitter
            .change_periods(|event, period_ns| shelf.set_period(event, period_ns).then(clock::monotonic_ns));
        let Some(lineage) = lineage else {
            self.reopening = None;
            return;
        };

        let began_ns = clock::monotonic_ns();
        if has_inherited && self.reopening.is_none() && began_ns >= self.next_reopening_ns {
            let cpus = streams.iter().filter(|stream| stream.kind == Kind::Samples).count();
            if lineage.threads().len() * cpus <= shelf.room_for_samplers().min(MOST_EVENTS) {
                self.reopening = Some(Reopening::new(lineage.threads().collect()));
                self.next_reopening_ns = began_ns;
            }
        }
        let Some(reopening) = &mut self.reopening else { return };
        let cpu_before_ns = super::cpu_ns(&[]);
        match reopening.step(kernel, sampler, streams) {
            Progress::Waiting => {}
            Progress::Ready(events) => {
                shelf.replace_samplers(events);
                self.jitter.forget_timers();
                self.reopening = None;
            }
            Progress::Failed => self.reopening = None,
        }
        self.next_reopening_ns += super::cpu_ns(&[]).saturating_sub(cpu_before_ns) * REOPEN_SHARE;
    }
}
