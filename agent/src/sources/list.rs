//! The list of all sources.

use perftap_common::spec::Spec;

use super::context::Context;
use super::regions::SharedRegistry;
use super::source::ArmedSource;
use super::{counters, off_cpu, python, regions, samples, usage};

/// Arms every source that the measurement needs. Regions are measured only if there is a `registry`.
///
/// The collector always calls the sources in this order. `counters` comes first, because `usage` corrects
/// its rows and `off_cpu` relies on its withdrawals.
pub fn arm_all(
    context: &Context,
    spec: &Spec,
    registry: Option<&SharedRegistry>,
) -> Vec<Box<dyn ArmedSource>> {
    let sources = [
        counters::arm(context),
        usage::arm(context),
        samples::arm(context),
        python::arm(context),
        off_cpu::arm(context, spec),
        regions::source::arm(context, spec, registry),
    ];
    sources.into_iter().flatten().collect()
}
