//! The state that all sources of one measurement share: the perf events, the job's threads, and the
//! stack tables. The context sees each record before the sources do.

pub mod events;
pub mod follower;
pub mod late_thread;
pub mod lineage;
pub mod stacks;
pub mod stage;
pub mod threads;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use perftap_common::process::{Pid, Tid};
use perftap_common::recording::frame::{Frame, Profile, Unsampled};
use perftap_common::settings::PythonSettings;
use perftap_common::spec::Spec;

use crate::kernel::Kernel;
use crate::perf::per_cpu::PerCpuError;
use crate::perf::record::PerfRecord;
use crate::perf::ring_choice::RingOptions;
use crate::perf::rings::{ItemOrigin, RingKind};
use crate::proc::tree::ProcessTree;
use crate::runtime::QuickMap;
use crate::runtime::poller::Waker;
use events::PerfEvents;
use follower::{Job, News};
use lineage::AgentThread;
use stacks::Stacks;
use threads::JobThreads;

/// What a measurement covers.
pub enum Target {
    Tree(ProcessTree),
    Cpus(BTreeSet<u32>),
}

pub struct Context {
    pub kernel: &'static dyn Kernel,
    pub target: Target,
    pub events: PerfEvents,
    pub threads: JobThreads,
    /// This is `None` if the plan takes no stacks.
    pub stacks: Option<Stacks>,
    /// The time of the start, on the monotonic clock. Until then it is `u64::MAX`, so that no record
    /// counts as being in the window.
    pub start_ns: u64,
    /// All records up to this time have been observed.
    pub drained_until_ns: u64,
    pub python: PythonSettings,
    /// Whether the process that the agent runs in is about to exit.
    pub is_exiting: bool,
    /// This is `None` if there is no drain thread.
    pub drain_thread: Option<Arc<Waker>>,
    /// For how long the agent's own threads have displaced the job's, by the thread and the time of its switch
    /// record, until that record is dispatched.
    pub displacements: QuickMap<(Tid, u64), u64>,
    written_unsampled: Option<Unsampled>,
}

impl Context {
    /// Opens events on every thread of `tree`. This never fails: the recording says what is missing.
    ///
    /// With `may_wait_long` the threads get trackers even if `spec` needs none, so that the start can tell
    /// whether the job has changed without reading `/proc`.
    pub fn for_tree(
        kernel: &'static dyn Kernel,
        tree: ProcessTree,
        spec: &Spec,
        may_wait_long: bool,
        rings: RingOptions,
        python: PythonSettings,
    ) -> Self {
        let (events, threads) = PerfEvents::open_on_tree(kernel, &tree, spec, may_wait_long, rings, python);
        Self { python, ..Self::new(kernel, Target::Tree(tree), events, threads) }
    }

    /// Opens events on whole CPUs. Fails, with nothing left open, unless all CPUs accept the same events.
    pub fn for_cpus(
        kernel: &'static dyn Kernel,
        cpus: BTreeSet<u32>,
        spec: &Spec,
    ) -> Result<Self, PerCpuError> {
        let events = PerfEvents::open_on_cpus(kernel, &cpus, spec)?;
        Ok(Self::new(kernel, Target::Cpus(cpus), events, JobThreads::default()))
    }

    fn new(kernel: &'static dyn Kernel, target: Target, events: PerfEvents, mut threads: JobThreads) -> Self {
        threads.agent_threads.extend(events.pool.holder_threads());
        let mut context = Self {
            kernel,
            target,
            events,
            threads,
            stacks: None,
            start_ns: u64::MAX,
            drained_until_ns: 0,
            python: PythonSettings::default(),
            is_exiting: false,
            drain_thread: None,
            displacements: QuickMap::default(),
            written_unsampled: None,
        };
        context.read_address_spaces();
        context
    }

    pub fn is_per_cpu(&self) -> bool {
        matches!(self.target, Target::Cpus(_))
    }

    /// Reads the mappings and thread names, which the trackers' records then keep up to date.
    fn read_address_spaces(&mut self) {
        if !self.events.plan.needs_profiler() {
            return;
        }
        let processes = match self.target {
            Target::Tree(_) => {
                self.threads.listing.processes.iter().map(|process| process.stat.id.pid).collect()
            }
            Target::Cpus(_) => self.kernel.list("/proc").unwrap_or_default().into_iter().map(Pid).collect(),
        };
        let mut stacks = Stacks::new(self.kernel, processes, &self.threads.initial);
        if let Some(old) = self.stacks.take() {
            stacks.stages = old.stages;
        }
        self.stacks = Some(stacks);
    }

    /// Returns false only if the trackers show that the job's threads are as they were last read.
    pub(super) fn may_be_out_of_date(&self) -> bool {
        self.threads.has_changed || !self.threads.has_all_trackers
    }

    /// Reads the job from `/proc` again, before the start. Returns whether it has the same threads as before.
    pub(super) fn reload(&mut self) -> bool {
        let has_same_threads = match &self.target {
            Target::Tree(tree) => self.threads.relist(self.kernel, tree),
            Target::Cpus(_) => true,
        };
        self.read_address_spaces();
        has_same_threads
    }

    /// Follows the job's threads and mappings. Returns false if the record is about an agent's thread.
    pub(super) fn note_record(
        &mut self,
        record: &PerfRecord<'_>,
        origin: &ItemOrigin,
        is_in_window: bool,
    ) -> bool {
        let lineage = self.threads.lineage.as_mut();
        if origin.kind != RingKind::Tracker {
            let PerfRecord::Sample(sample) = record else { return true };
            return !lineage.is_some_and(|lineage| lineage.is_agent(sample.task));
        }
        if lineage.is_some_and(|lineage| !lineage.note(record, is_in_window)) {
            return false;
        }
        if let PerfRecord::Switch { .. } = record {
            return true;
        }
        self.threads.has_changed |= !matches!(record, PerfRecord::Mmap { .. });
        if let Some(stacks) = &mut self.stacks {
            stacks.note(record, origin.time_ns);
        }
        true
    }

    /// Shows a record from a ring to the follower. Returns false if the record must be dropped.
    pub(super) fn follow(&mut self, record: &PerfRecord<'_>, origin: &ItemOrigin) -> bool {
        match (origin.kind, &mut self.threads.follower, &self.threads.lineage) {
            (RingKind::Tracker, Some(follower), Some(lineage)) => {
                follower.note(record, origin.time_ns, lineage)
            }
            _ => true,
        }
    }

    /// Gives rings to new threads after a pass over the rings, if they inherit none.
    pub(super) fn watch_new_threads(&mut self) -> Vec<News> {
        let (Target::Tree(tree), Some(follower), Some(lineage), Some(rings)) = (
            &self.target,
            &mut self.threads.follower,
            &mut self.threads.lineage,
            &mut self.events.rings.by_thread,
        ) else {
            return Vec::new();
        };
        let needs_switches = self.events.plan.needs_switch_records();
        follower.step(&mut Job { tree, rings, lineage, stacks: self.stacks.as_mut(), needs_switches })
    }

    /// Returns how soon the rings must be searched for new threads, if they must.
    pub(super) fn following_delay(&self) -> Option<Duration> {
        // Nothing is measured before the start, and the start itself catches up.
        let follower = self.threads.follower.as_ref().filter(|_| self.start_ns != u64::MAX)?;
        Some(follower.delay(self.events.rings.by_thread.as_ref()?))
    }

    pub(super) fn note_tracker_gap(&mut self) {
        if let Some(follower) = &mut self.threads.follower {
            follower.note_gap(self.start_ns != u64::MAX);
        }
        self.threads.has_changed = true;
        if let Some(lineage) = &mut self.threads.lineage {
            lineage.has_lost_records = true;
        }
        if let Some(stacks) = &mut self.stacks {
            stacks.forget_mappings();
        }
    }

    /// Ends a pass over the rings. Returns the threads of other agents that the pass has discovered.
    pub(super) fn end_pass(&mut self, horizon_ns: u64) -> Vec<AgentThread> {
        self.drained_until_ns = horizon_ns;
        let agents =
            self.threads.lineage.as_mut().map(|lineage| lineage.take_new_agents()).unwrap_or_default();
        if let Some(rings) = &mut self.events.rings.by_thread {
            for agent in &agents {
                rings.forget(agent.task);
            }
        }
        if let Some(stacks) = &mut self.stacks {
            stacks.end_pass();
            for agent in &agents {
                stacks.rename_as_agent(agent.task);
            }
        }
        agents
    }

    /// Forgets the new samples, once every source has been polled.
    pub(super) fn forget_new_samples(&mut self) {
        if let Some(stacks) = &mut self.stacks {
            stacks.new_samples.clear();
        }
    }

    /// Returns the table entries, samples and caveats of the plan that the recording does not have yet.
    pub(super) fn take_pending_frames(&mut self) -> Vec<Frame> {
        let profile = match &mut self.stacks {
            Some(stacks) => stacks.take_profile(),
            None => Profile { threads: self.threads.take_unwritten_names(), ..Profile::default() },
        };
        if let Some(lineage) = &mut self.threads.lineage {
            lineage.note_listed(&profile.threads);
        }
        let mut frames = Vec::new();
        if profile != Profile::default() {
            frames.push(Frame::Profile(profile));
        }
        frames.extend(self.events.plan.caveats.drain(..).map(Frame::Caveat));
        self.events.update_unsampled();
        if self.written_unsampled != self.events.unsampled {
            self.written_unsampled.clone_from(&self.events.unsampled);
            frames.extend(self.events.unsampled.clone().map(Frame::Unsampled));
        }
        frames
    }

    pub(super) fn caveats(&self) -> Vec<String> {
        let mut caveats = self.stacks.as_ref().map(Stacks::caveats).unwrap_or_default();
        if let Some(lineage) = &self.threads.lineage
            && lineage.has_lost_records
            && lineage.births().threads > 0
        {
            caveats.push(
                "news of threads came faster than it could be read, so there may have been more than are counted".into(),
            );
        }
        caveats
    }
}
