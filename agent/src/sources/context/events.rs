//! Opens the perf events and the rings of one measurement, on a process tree or on whole CPUs.
//!
//! A *tracker* is the event that reports a thread's fork, exit, comm, mmap and switch records.

use std::collections::BTreeSet;
use std::sync::Arc;

use perftap_common::process::Pid;
use perftap_common::python::is_interpreter_name;
use perftap_common::recording::frame::{Scope, Unsampled};
use perftap_common::settings::PythonSettings;
use perftap_common::sort;
use perftap_common::spec::Spec;

use super::follower::Follower;
use super::threads::JobThreads;
use crate::kernel::Kernel;
use crate::kernel::seccomp::FilterWatch;
use crate::perf::attach::Attacher;
use crate::perf::descriptor_pool::DescriptorPool;
use crate::perf::per_cpu::{self, PerCpuError};
use crate::perf::plan::Plan;
use crate::perf::ring_budget;
use crate::perf::ring_choice::{RingChoice, RingOptions, choose_rings, open_cpu_rings};
use crate::perf::rings::RingSet;
use crate::proc::pending_exec;
use crate::proc::tree::{ListedProcess, Listing, ProcessTree};

pub struct PerfEvents {
    pub plan: Plan,
    pub pool: DescriptorPool,
    /// What each row of the pool counts: an initial thread with its descendants, or a CPU.
    pub scopes: Vec<Scope>,
    pub rings: RingSet,
    /// The seccomp filters under which the events were opened.
    pub filters: Arc<FilterWatch>,
    /// Whether the inherited trackers write switch records.
    pub has_switch_records: bool,
    /// Whether the plan has become prompt since the inherited samplers were opened.
    pub has_outdated_samplers: bool,
    /// The most threads that have had no sampler at one time.
    pub unsampled: Option<Unsampled>,
}

impl PerfEvents {
    /// Opens the events on every thread of `tree`, and also returns the threads that it found.
    pub fn open_on_tree(
        kernel: &'static dyn Kernel,
        tree: &ProcessTree,
        spec: &Spec,
        wants_trackers: bool,
        options: RingOptions,
        python: PythonSettings,
    ) -> (Self, JobThreads) {
        loop {
            let begins_at_exec = pending_exec::is_pending(kernel, tree.root.pid);
            let roots = tree.roots(kernel);
            let listing = tree.list(kernel, &roots);
            let mut plan = plan_for_job(kernel, spec, &listing, python);
            plan.begins_at_exec = begins_at_exec;
            let (mut rings, mut thread_rings_budget) = (RingSet::default(), None);
            if plan.sampler.is_some() || plan.needs_switch_records() || plan.traces_gpu || wants_trackers {
                match choose_rings(kernel, &plan, &listing, options) {
                    Ok(RingChoice::OfCpus(of_cpus)) => rings = *of_cpus,
                    Ok(RingChoice::OfThreads { budget }) => thread_rings_budget = Some(budget),
                    Err(missing) => plan.withdraw_ring_events(&missing),
                }
            }
            let attached =
                Attacher { kernel, tree, roots: &roots, plan: &plan, rings: &mut rings, thread_rings_budget }
                    .attach(listing);
            if plan.begins_at_exec && !pending_exec::is_pending(kernel, tree.root.pid) {
                // The `exec` came while the events were being opened, so some might never be enabled.
                continue;
            }
            attached.note_failures_in(kernel, &mut plan);
            plan.trials.clear();

            let (unwatched, why) = attached.without_cpu_rings();
            let pids = unwatched.iter().map(|thread| thread.pid).collect();
            let unsampled = describe_unsampled(&plan, pids, attached.initial_threads.len(), || why.into());
            let has_all_events = attached.is_complete();
            let scopes =
                attached.initial_threads.iter().map(|thread| Scope::Thread(thread.pid, thread.tid)).collect();
            let mut threads = JobThreads::new(attached.listing, attached.initial_threads);
            if rings.exists() {
                threads.track(has_all_events);
            }
            let is_inside_job = tree.root.pid == Pid::current();
            let filters =
                Arc::new(if is_inside_job { FilterWatch::inside_job() } else { FilterWatch::OutsideJob });
            if let Some(by_thread) = &rings.by_thread {
                threads.has_all_trackers &= !by_thread.has_missed_records;
                threads.follower =
                    Some(Follower::new(kernel, Arc::clone(&filters), attached.late_threads > 0));
            }
            let has_switch_records = plan.wants_switch_records();
            let mut events = Self {
                plan,
                pool: attached.pool,
                scopes,
                rings,
                filters,
                has_switch_records,
                has_outdated_samplers: false,
                unsampled,
            };
            events.update_unsampled();
            return (events, threads);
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
        let mut rings = RingSet::default();
        if plan.sampler.is_some() {
            let online = kernel.online_cpus().map_or(cpus.len(), |online| online.len());
            match open_cpu_rings(
                kernel,
                cpus,
                &plan,
                ring_budget::share(kernel, online, 1, std::iter::empty()),
            ) {
                Ok(of_cpus) => rings = of_cpus,
                Err(missing) => plan.withdraw_ring_events(&missing),
            }
        }
        let pool = per_cpu::open(kernel, cpus, &plan, &mut rings)?;
        let scopes = cpus.iter().copied().map(Scope::Cpu).collect();
        Ok(Self {
            plan,
            pool,
            scopes,
            filters: Arc::new(FilterWatch::inside_job()),
            rings,
            has_switch_records: false,
            has_outdated_samplers: false,
            unsampled: None,
        })
    }

    /// Whether the job has added a seccomp filter since the events were opened. That may kill it for a system call
    /// that it does not expect.
    pub fn has_new_filter(&self) -> bool {
        !self.filters.are_unchanged()
    }

    /// Enables or disables the events that take samples. Counters and trackers always run.
    pub fn set_samplers_enabled(&mut self, is_enabled: bool) {
        match &mut self.rings.by_thread {
            Some(rings) => rings.set_samplers_enabled(is_enabled),
            None => self.pool.set_samplers_enabled(is_enabled),
        }
    }

    /// Changes the period of the sampling event with the kernel's id `id`. Returns false if the agent has no
    /// descriptor for it, as for an inherited copy.
    pub fn set_period(&mut self, id: u64, period: u64) -> bool {
        match &self.rings.by_thread {
            Some(rings) => rings.set_period(id, period),
            None => self.pool.set_period(id, period),
        }
    }

    /// Has the inherited samplers replaced by prompt ones, unless they are prompt or there are none.
    pub fn make_cpu_samplers_prompt(&mut self) {
        if self.rings.by_thread.is_none() && !self.plan.is_prompt {
            self.plan.make_prompt();
            self.has_outdated_samplers = true;
        }
    }

    /// Notes the threads that have no rings of their own now, if they are more than ever before.
    pub fn update_unsampled(&mut self) {
        let Some(rings) = self.rings.by_thread.as_ref().filter(|rings| rings.has_failed()) else { return };
        let pids: Vec<Pid> = rings.unwatched().map(|task| task.pid).collect();
        if self.unsampled.as_ref().is_none_or(|most| pids.len() > most.threads as usize) {
            self.unsampled =
                describe_unsampled(&self.plan, pids, rings.thread_count(), || rings.why_unwatched().why);
        }
    }
}

/// Plans a job's events. If it runs Python, its samplers are prompt from the start.
fn plan_for_job(kernel: &dyn Kernel, spec: &Spec, job: &Listing, python: PythonSettings) -> Plan {
    let runs_python = |process: &ListedProcess| {
        let program = std::fs::read_link(format!("/proc/{}/exe", process.stat.id.pid));
        program.is_ok_and(|program| is_interpreter_name(program.as_os_str().as_encoded_bytes()))
    };
    if (spec.rate.is_none() && !spec.off_cpu)
        || python.is_forbidden
        || !(python.is_expected || job.processes.iter().any(runs_python))
    {
        return Plan::new(kernel, spec, None);
    }
    let mut plan = Plan::new(kernel, &spec.for_python(), None);
    plan.make_prompt();
    plan.adapt_off_cpu_to_python(spec);
    plan
}

/// `pids` has the process of each thread that is not sampled, and `of` is the number of all threads.
fn describe_unsampled(
    plan: &Plan,
    mut pids: Vec<Pid>,
    of: usize,
    why: impl FnOnce() -> String,
) -> Option<Unsampled> {
    let threads = pids.len() as u32;
    sort::ascending(&mut pids);
    pids.dedup();
    (threads > 0 && plan.sampler.is_some()).then(|| Unsampled {
        threads,
        of: of as u32,
        why: why(),
        processes: pids,
    })
}
