//! The list of all sources.

use perftap_common::spec::Spec;

use super::context::Context;
use super::registries::Registries;
use super::source::ArmedSource;
use super::{counters, gpu, gpu_figures, off_cpu, python, regions, samples, usage};

/// Arms every source that the measurement needs. Regions and GPUs' work are measured only with `registries`.
///
/// The collector always calls the sources in this order. `counters` comes first, because `usage` corrects
/// its rows and `off_cpu` relies on its withdrawals. `gpu` comes last, because it waits for its tracers.
pub fn arm_all(context: &Context, spec: &Spec, registries: Option<&Registries>) -> Vec<Box<dyn ArmedSource>> {
    let sources = [
        counters::arm(context),
        usage::arm(context),
        samples::arm(context),
        python::arm(context),
        off_cpu::arm(context, spec),
        regions::source::arm(context, spec, registries.map(|registries| &registries.regions)),
        gpu_figures::arm(spec),
        registries.and_then(|registries| gpu::arm(context, spec, &registries.tracers)),
    ];
    sources.into_iter().flatten().collect()
}
