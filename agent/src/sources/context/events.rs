//! Opens the perf events and the rings of one measurement, on a process tree or on whole CPUs.
//!
//! A *tracker* is the event that reports a thread's fork, exit, comm, mmap and switch records.

use std::collections::BTreeSet;

use perftap_common::recording::frame::Scope;
use perftap_common::spec::Spec;

use super::threads::JobThreads;
use crate::kernel::Kernel;
use crate::perf::attach::Attacher;
use crate::perf::descriptor_pool::DescriptorPool;
use crate::perf::per_cpu::{self, PerCpuError};
use crate::perf::plan::Plan;
use crate::perf::ring_cpus::{self, RingCpus};
use crate::perf::rings::RingSet;
use crate::proc::pending_exec;
use crate::proc::tree::ProcessTree;

pub struct PerfEvents {
    pub plan: Plan,
    pub pool: DescriptorPool,
    /// What each row of the pool counts: an initial thread with its descendants, or a CPU.
    pub scopes: Vec<Scope>,
    pub rings: RingSet,
    /// The CPUs on which a tree has rings.
    pub ring_cpus: RingCpus,
}

impl PerfEvents {
    /// Opens the events on every thread of `tree`, and also returns the threads that it found.
    pub fn open_on_tree(
        kernel: &'static dyn Kernel,
        tree: &ProcessTree,
        spec: &Spec,
        wants_trackers: bool,
    ) -> (Self, JobThreads) {
        loop {
            let mut plan = Plan::new(kernel, spec, None);
            plan.begins_at_exec = pending_exec::is_pending(kernel, tree.root.pid);
            let roots = tree.roots(kernel);
            let listing = tree.list(kernel, &roots);
            let needs_rings = plan.sampler.is_some() || plan.needs_switch_records() || wants_trackers;
            let ring_cpus =
                if needs_rings { ring_cpus::choose(kernel, listing.threads()) } else { RingCpus::default() };
            let mut rings = open_rings(kernel, &ring_cpus.cpus, &mut plan);
            let attached =
                Attacher { kernel, tree, roots: &roots, plan: &plan, rings: &mut rings }.attach(listing);
            if plan.begins_at_exec && !pending_exec::is_pending(kernel, tree.root.pid) {
                // The `exec` came while the events were being opened, so some might never be enabled.
                continue;
            }
            attached.note_failures_in(kernel, &mut plan);
            plan.trials.clear();

            let has_rings = rings.iter().len() > 0;
            let has_all_events = attached.is_complete();
            let scopes =
                attached.initial_threads.iter().map(|thread| Scope::Thread(thread.pid, thread.tid)).collect();
            let mut threads = JobThreads::new(attached.listing, attached.initial_threads);
            if has_rings {
                threads.track(has_all_events);
            }
            return (Self { plan, pool: attached.pool, scopes, rings, ring_cpus }, threads);
        }
    }

    pub fn open_on_cpus(
        kernel: &'static dyn Kernel,
        cpus: &BTreeSet<u32>,
        spec: &Spec,
    ) -> Result<Self, PerCpuError> {
        let mut plan = Plan::new(kernel, spec, Some(cpus));
        // The trial events would occupy the very registers that the real events need.
        plan.trials.clear();
        let sampled_cpus: Vec<u32> =
            if plan.sampler.is_some() { cpus.iter().copied().collect() } else { Vec::new() };
        let mut rings = open_rings(kernel, &sampled_cpus, &mut plan);
        let pool = per_cpu::open(kernel, cpus, &plan, &mut rings)?;
        let scopes = cpus.iter().copied().map(Scope::Cpu).collect();
        Ok(Self { plan, pool, scopes, rings, ring_cpus: RingCpus::default() })
    }
}

/// Opens rings on `cpus`. If that fails, it returns none, and takes all that needs them out of the plan.
fn open_rings(kernel: &dyn Kernel, cpus: &[u32], plan: &mut Plan) -> RingSet {
    let samplers: Vec<_> = plan.samplers().map(|(kind, attrs)| (kind, attrs.attr())).collect();
    match RingSet::open(kernel, cpus, &samplers) {
        Ok(rings) => rings,
        Err(missing) => {
            plan.withdraw_ring_events(&missing);
            RingSet::default()
        }
    }
}
