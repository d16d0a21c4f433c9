//! The source of regions: it joins the agent's registry of region buffers to one measurement.

use std::sync::Arc;
use std::time::Duration;

use perftap_common::recording::frame::Regions;

use super::agent_side::registry::SharedRegistry;
use crate::sources::context::Context;
use crate::sources::source::{ArmedSource, Checkpoint, RunningSource, Start};

/// How often the threads' logs of region changes are read, to attribute samples. A log lasts three
/// times as long.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A per-CPU measurement has no regions.
pub fn arm(context: &Context, registry: Option<&SharedRegistry>) -> Option<Box<dyn ArmedSource>> {
    let registry = registry.filter(|_| !context.is_per_cpu())?;
    Some(Box::new(ArmedRegions { registry: Arc::clone(registry) }))
}

struct ArmedRegions {
    registry: SharedRegistry,
}

impl ArmedSource for ArmedRegions {
    fn start(self: Box<Self>, context: &mut Context, start: &mut Start) -> Box<dyn RunningSource> {
        self.registry.lock().begin_window(context.kernel, &context.events.plan, start.time_ns);
        Box::new(RunningRegions { registry: self.registry, totals: None })
    }
}

struct RunningRegions {
    registry: SharedRegistry,
    /// The totals that were read for the checkpoint in progress.
    totals: Option<Regions>,
}

impl RunningSource for RunningRegions {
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

    fn checkpoint(&mut self, _context: &mut Context, checkpoint: &mut Checkpoint) {
        if let Some(totals) = self.totals.take() {
            checkpoint.frames.extend(self.registry.lock().take_frames(totals));
        }
    }

    fn caveats(&self, _context: &Context) -> Vec<String> {
        self.registry.lock().caveats()
    }

    fn stop(&mut self) {
        self.registry.lock().end_window();
    }
}
