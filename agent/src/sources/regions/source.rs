//! The source of regions: it joins the agent's registry of region buffers to one measurement.

use std::sync::Arc;
use std::time::Duration;

use perftap_common::event::EventCode;
use perftap_common::recording::frame::Regions;
use perftap_common::spec::Spec;

use super::agent_side::counter_layout::{CounterLayout, ExpendableCounter};
use super::agent_side::registry::SharedRegistry;
use crate::sources::context::Context;
use crate::sources::source::{ArmedSource, Checkpoint, Event, RunningSource, Start};

/// How often the threads' logs of region changes are read, to attribute samples. A log lasts three
/// times as long.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A per-CPU measurement has no regions.
pub fn arm(
    context: &Context,
    spec: &Spec,
    registry: Option<&SharedRegistry>,
) -> Option<Box<dyn ArmedSource>> {
    let registry = registry.filter(|_| !context.is_per_cpu())?;
    Some(Box::new(ArmedRegions {
        registry: Arc::clone(registry),
        expendable_counters: spec.expendable_counters(),
    }))
}

struct ArmedRegions {
    registry: SharedRegistry,
    expendable_counters: Vec<usize>,
}

impl ArmedSource for ArmedRegions {
    fn start(self: Box<Self>, context: &mut Context, start: &mut Start) -> Box<dyn RunningSource> {
        let mut expendable = Vec::new();
        for counter in self.expendable_counters {
            // SAFETY: `stop` drops the layout before the pool is dropped. Until then the layout is used by
            // this thread and the region server's, which share a descriptor table.
            let switch = unsafe { context.events.pool.counter_switch(counter) };
            expendable.push(ExpendableCounter { counter, switch });
        }
        let layout = CounterLayout::new(context.kernel, &context.events.plan, expendable);
        self.registry.lock().begin_window(layout, start.time_ns);
        Box::new(RunningRegions {
            registry: self.registry,
            totals: None,
            has_regions: false,
            counts_displacements: false,
        })
    }
}

struct RunningRegions {
    registry: SharedRegistry,
    /// The totals that were read for the checkpoint in progress.
    totals: Option<Regions>,
    has_regions: bool,
    /// Whether the kernel has counted context switches that the agent has caused. A thread reads its regions'
    /// counters itself, so these cannot be taken out of them.
    counts_displacements: bool,
}

impl RunningSource for RunningRegions {
    fn observe(&mut self, context: &mut Context, event: &Event<'_>) {
        if let Event::Displaced { .. } = event {
            let mut counters = context.events.plan.counters.iter();
            self.counts_displacements = counters
                .any(|planned| planned.code == EventCode::CONTEXT_SWITCHES && planned.attrs.is_some());
        }
    }

    fn poll(&mut self, context: &mut Context) -> Option<Duration> {
        let samples = context.stacks.as_ref().map_or(&[][..], |stacks| &stacks.new_samples);
        let mut registry = self.registry.lock();
        registry.attribute_samples(samples, context.drained_until_ns);
        (registry.has_buffers() && context.events.plan.sampler.is_some()).then_some(POLL_INTERVAL)
    }

    /// The totals are read before the checkpoint's time is taken, so that no region outlasts its window.
    fn prepare_checkpoint(&mut self) {
        self.totals = self.registry.lock().read_totals();
    }

    fn checkpoint(&mut self, context: &mut Context, checkpoint: &mut Checkpoint) {
        let mut registry = self.registry.lock();
        if let Some(totals) = self.totals.take() {
            self.has_regions |= !totals.totals.is_empty();
            checkpoint.frames.extend(registry.take_frames(totals));
        }
        for (counter, missing) in registry.take_given_up_counters() {
            checkpoint.withdraw(&mut context.events.plan, counter, missing);
        }
    }

    fn caveats(&self, _context: &Context) -> Vec<String> {
        let mut caveats = self.registry.lock().caveats();
        if self.has_regions && self.counts_displacements {
            caveats.push(
                "the context-switches of regions include one for each sample of Python; -F 0 gives the \
                 job's own"
                    .into(),
            );
        }
        caveats
    }

    fn stop(&mut self) {
        self.registry.lock().end_window();
    }
}
