//! The attributes that the kernel has accepted for an event.

use std::collections::BTreeSet;

use perftap_common::event::EventCode;

use crate::kernel::Attr;

/// The accepted attributes of one event. It has one *variant*, or on a hybrid CPU one for each kind of core.
#[derive(Clone)]
pub struct EventAttrs {
    pub code: EventCode,
    pub(super) variants: Vec<Variant>,
}

#[derive(Clone)]
pub(super) struct Variant {
    pub attr: Attr,
    /// The CPUs that the variant's PMU serves, or `None` for all.
    pub cpus: Option<BTreeSet<u32>>,
}

impl EventAttrs {
    /// Returns the first variant, for what all have in common, such as the layout of their samples.
    pub fn attr(&self) -> &Attr {
        &self.variants[0].attr
    }

    /// Returns the variants that count on `cpu`, or all of them for `None`.
    pub fn for_cpu(&self, cpu: Option<u32>) -> impl Iterator<Item = &Attr> {
        let serves_cpu = move |variant: &&Variant| match (cpu, &variant.cpus) {
            (Some(cpu), Some(cpus)) => cpus.contains(&cpu),
            _ => true,
        };
        self.variants.iter().filter(serves_cpu).map(|variant| &variant.attr)
    }
}
