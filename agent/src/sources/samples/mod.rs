//! The source of sampled stacks: the CPU profile.

mod gaps;
mod period;
mod reopen;

use std::time::Duration;

use super::context::Context;
use super::source::{ArmedSource, Checkpoint, Event, RunningSource, Start};
use crate::perf::record::PerfRecord;
use crate::perf::rings::RingKind;
use gaps::Gaps;
use period::PeriodVariation;
use reopen::Reopener;

/// A clock's samples have their times rounded down to this step, if their period is at least a hundred steps. The
/// bits below it are only the delay of the interrupt, and would be a twentieth of a window's size.
const COARSE_TIME_STEP_US: u64 = 8;
const MIN_PERIOD_FOR_COARSE_TIMES_NS: u64 = 100 * COARSE_TIME_STEP_US * 1000;

pub fn arm(context: &Context) -> Option<Box<dyn ArmedSource>> {
    let plan = &context.events.plan;
    let stack_bytes = plan.sampler.as_ref()?.attr().sample_stack_user;
    let variation = plan.nominal_period_ns.map(PeriodVariation::new);
    let has_coarse_times = plan.nominal_period_ns >= Some(MIN_PERIOD_FOR_COARSE_TIMES_NS);
    Some(Box::new(Samples {
        time_step_us: if has_coarse_times { COARSE_TIME_STEP_US } else { 1 },
        variation,
        reopener: Reopener::default(),
        stack_bytes,
        lost: 0,
        was_throttled: false,
        gaps: Gaps::default(),
    }))
}

/// The armed and the running source are one type, because a start changes nothing: samples are cut by time.
struct Samples {
    /// This is `None` unless the sampled event is a clock whose period is varied.
    variation: Option<PeriodVariation>,
    reopener: Reopener,
    /// The stack that each sample was asked to copy.
    stack_bytes: u32,
    time_step_us: u64,
    lost: u64,
    was_throttled: bool,
    gaps: Gaps,
}

impl ArmedSource for Samples {
    fn start(self: Box<Self>, _context: &mut Context, _start: &mut Start) -> Box<dyn RunningSource> {
        self
    }
}

impl RunningSource for Samples {
    fn observe(&mut self, context: &mut Context, event: &Event<'_>) {
        let (record, origin, is_in_window) = match *event {
            Event::Record { record, origin, is_in_window } => (record, origin, is_in_window),
            Event::Late { thread, is_born_in_window: true } => return self.gaps.note_late(thread),
            Event::Unseen { life_ns, is_born_in_window: true, .. } => return self.gaps.note_unseen(life_ns),
            _ => return,
        };
        if origin.kind != RingKind::BlockedStacks {
            self.reopener.note(record, origin.time_ns);
        }
        if origin.kind != RingKind::Samples {
            return;
        }
        match record {
            PerfRecord::Sample(sample) if is_in_window => {
                let copies =
                    self.variation.as_mut().map_or(1, |variation| variation.copies(sample, origin.time_ns));
                let at_us =
                    (origin.time_ns - context.start_ns) / 1000 / self.time_step_us * self.time_step_us;
                if let Some(stacks) = &mut context.stacks
                    && let Some(stack) = stacks.record_sample(sample, origin, at_us, copies)
                {
                    self.gaps.note_sample(!stack.is_whole && origin.max_stack_bytes < self.stack_bytes);
                }
            }
            PerfRecord::Lost(count) => self.lost += count,
            PerfRecord::Throttle => self.was_throttled = true,
            _ => {}
        }
    }

    fn poll(&mut self, context: &mut Context) -> Option<Duration> {
        let has_inherited_timer =
            self.variation.as_mut().is_some_and(|variation| variation.step(&mut context.events));
        if self.reopener.step(context, has_inherited_timer)
            && let Some(variation) = &mut self.variation
        {
            variation.forget_timers();
        }
        self.reopener.delay(&context.events)
    }

    /// The samples themselves are in the context's tables, which the collector writes.
    fn checkpoint(&mut self, _context: &mut Context, checkpoint: &mut Checkpoint) {
        checkpoint.counts.lost_samples += self.lost;
    }

    fn caveats(&self, context: &Context) -> Vec<String> {
        let mut caveats = Vec::new();
        if self.was_throttled {
            caveats.push("the kernel throttled sampling for a while; lower the rate with -F or -c".into());
        }
        if context.events.rings.has_unreported_lost_samples() {
            caveats.push(
                "a sample buffer was full when it was closed, so more samples may be lost than are counted"
                    .into(),
            );
        }
        caveats.extend(self.gaps.caveats(context.events.plan.rough_period_ns()));
        caveats
    }
}
