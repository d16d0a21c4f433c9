//! Tries out what an agent would need. For the `perftap` command, and no API for others.

use perftap_common::recording::frame::{Counter, Missing, Sampling};
use perftap_common::spec::Spec;

use crate::collect::cpus;
use crate::collect::plan::Plan;
use crate::collect::streams::Streams;
use crate::guest;
use crate::kernel::{Linux, current_tid};

pub struct Abilities {
    pub counters: Vec<Counter>,
    pub sampling: Option<Sampling>,
    /// How many CPUs have buffers, and how many bytes each has for samples.
    pub buffers: Option<Result<(usize, usize), Missing>>,
}

/// What this user could measure of `spec` on this machine.
pub fn abilities(spec: &Spec) -> Abilities {
    let plan = Plan::new(&Linux, spec);
    let buffers = plan.sampler.map(|(_, attr)| {
        let me = (perftap_common::process::Pid::current(), current_tid());
        let cpus = cpus::choose(&Linux, [me].into_iter()).cpus;
        Streams::open(&Linux, &cpus, Some(&attr)).map(|streams| (cpus.len(), streams.largest_ring_bytes()))
    });
    Abilities {
        counters: plan.counters.into_iter().map(|p| p.counter).collect(),
        sampling: plan.sampling,
        buffers,
    }
}

/// Whether a thread can keep its descriptors apart from its process's, as an agent inside a job must.
pub fn can_run_inside() -> bool {
    std::thread::spawn(|| guest::copy_table(&Linux).is_ok()).join().unwrap_or(false)
}
