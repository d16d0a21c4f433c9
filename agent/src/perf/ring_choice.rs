//! Chooses between rings for each CPU and rings for each thread.

use std::collections::BTreeSet;

use perftap_common::recording::frame::Missing;
use perftap_common::settings::RingOwner;

use super::plan::Plan;
use super::rings::RingSet;
use super::{cpu_rings, ring_budget};
use crate::kernel::Kernel;
use crate::proc::tree::Listing;

/// How a job's rings are to be chosen.
#[derive(Clone, Copy, Default)]
pub struct RingOptions {
    pub owner: RingOwner,
    /// The number of agents among which the node's lockable memory is shared.
    pub agents_on_node: usize,
}

/// The kind of rings that a job gets.
pub enum RingChoice {
    OfCpus(Box<RingSet>),
    /// The rings are opened with the threads' other events, and may lock this much.
    OfThreads {
        budget: usize,
    },
}

/// Maps rings for the CPUs if those suit the job, and otherwise says what rings for its threads may take.
pub fn choose_rings(
    kernel: &dyn Kernel,
    plan: &Plan,
    job: &Listing,
    options: RingOptions,
) -> Result<RingChoice, Missing> {
    let online = kernel.online_cpus().unwrap_or_default();
    let pids = job.processes.iter().map(|process| process.stat.id.pid);
    let budget = ring_budget::share(kernel, online.len().max(1), options.agents_on_node, pids);
    let prefers_cpus = match options.owner {
        RingOwner::Auto => cpu_rings::suit_a_job(online.len(), budget, plan.samplers().next().is_some()),
        RingOwner::Cpu => true,
        RingOwner::Thread => false,
    };
    if prefers_cpus && !online.is_empty() {
        match open_cpu_rings(kernel, &online, plan, budget) {
            Ok(rings) => return Ok(RingChoice::OfCpus(Box::new(rings))),
            Err(missing) if options.owner == RingOwner::Cpu => return Err(missing),
            // The rings of threads can be far smaller.
            Err(_) => {}
        }
    }
    Ok(RingChoice::OfThreads { budget })
}

/// Maps rings on each of `cpus` for the samplers of `plan`.
pub fn open_cpu_rings(
    kernel: &dyn Kernel,
    cpus: &BTreeSet<u32>,
    plan: &Plan,
    budget: usize,
) -> Result<RingSet, Missing> {
    let samplers: Vec<_> = plan.samplers().map(|(kind, attrs)| (kind, attrs.attr())).collect();
    cpu_rings::open(kernel, &Vec::from_iter(cpus.iter().copied()), &samplers, budget).map(RingSet::of_cpus)
}
