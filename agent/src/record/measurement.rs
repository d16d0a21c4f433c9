//! A measurement for a window or a flight recorder: a collector with all sources, and the facts about the
//! agent that a window file begins with. It yields recording frames, and knows of no file.

use perftap_common::control::{Slot, UnsampledThreads};
use perftap_common::event::Scale;
use perftap_common::name::SessionName;
use perftap_common::process::{self, ProcessId, Tid};
use perftap_common::rank::Rank;
use perftap_common::recording::WindowNumber;
use perftap_common::recording::frame::{Begin, ClockOffset, Counter, Frame, Module, Unsampled};
use perftap_common::settings::{PythonSettings, RingOwner};
use perftap_common::spec::Spec;

use crate::code::held_file::HeldFile;
use crate::kernel::Kernel;
use crate::perf::cpu_claim::CpuClaim;
use crate::perf::per_cpu::{self, PerCpuError};
use crate::perf::ring_choice::RingOptions;
use crate::proc::cgroup_watch::CgroupWatch;
use crate::proc::tree::ProcessTree;
use crate::sources::collector::{ArmedCollector, Collector};
use crate::sources::context::Context;
use crate::sources::dump::DumpSettings;
use crate::sources::list;
use crate::sources::registries::Registries;
use crate::sources::source::{ArmedSource, CheckpointKind};

/// The agent that measures.
pub struct Owner<'a> {
    pub kernel: &'static dyn Kernel,
    pub session: &'a SessionName,
    pub slot: &'a Slot,
    /// A thread of the agent that is already running, and whose work is not the job's.
    pub helper: Option<Tid>,
    /// The number of agents that share the user's lockable memory, including this one.
    pub agents_on_node: usize,
    pub rings: RingOwner,
    pub python: PythonSettings,
}

/// The CPUs of a per-CPU window cannot be measured. Any other measurement can always be armed.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct ArmError(#[from] PerCpuError);

/// What the measurement of a cgroup needs in order to be renewed.
pub(super) struct MeasuredCgroup {
    pub watch: CgroupWatch,
    pub spec: Spec,
    /// The number of things that could not be measured as the spec asks.
    pub shortcomings: usize,
}

/// A measurement whose events are open, and which has not started.
pub struct ArmedMeasurement {
    collector: ArmedCollector,
    /// The first frame, with all that is known before the start.
    begin: Begin,
    scales: Vec<(String, Scale)>,
    rank: Option<Rank>,
    cpu_claim: Option<CpuClaim>,
    unsampled: Option<UnsampledThreads>,
    cgroup: Option<MeasuredCgroup>,
}

impl ArmedMeasurement {
    /// Opens all events and arms all sources. With `may_wait_long` it follows the job's threads until the
    /// start, which makes that start faster. Regions and GPUs' work are measured only with `registries`.
    pub fn arm(
        owner: &Owner<'_>,
        tree: ProcessTree,
        spec: &Spec,
        may_wait_long: bool,
        registries: Option<&Registries>,
    ) -> Result<Self, ArmError> {
        if spec.cpus.is_none()
            && let Some(watch) = CgroupWatch::new(owner.kernel, &tree)
        {
            return Ok(Self::arm_cgroup(owner, watch, spec, may_wait_long));
        }
        Self::arm_sources(owner, tree, spec, may_wait_long, |context| {
            list::arm_all(context, spec, registries)
        })
    }

    /// Opens all events on the processes of `watch`. A thread with regions looks for its agent among its
    /// ancestors, so those are not measured.
    pub(super) fn arm_cgroup(
        owner: &Owner<'_>,
        watch: CgroupWatch,
        spec: &Spec,
        may_wait_long: bool,
    ) -> Self {
        let mut shortcomings = 0;
        let armed = Self::arm_sources(owner, watch.tree().clone(), spec, may_wait_long, |context| {
            shortcomings = count_shortcomings(context);
            list::arm_all(context, spec, None)
        });
        let cgroup = Some(MeasuredCgroup { watch, spec: spec.clone(), shortcomings });
        Self { cgroup, ..armed.expect("only whole CPUs can fail to be armed") }
    }

    /// Closes the events of a cgroup, and opens them again.
    pub(super) fn arm_again(mut self, owner: &Owner<'_>) -> Self {
        let Some(MeasuredCgroup { watch, spec, .. }) = self.cgroup.take() else { return self };
        drop(self);
        Self::arm_cgroup(owner, watch, &spec, false)
    }

    pub(super) fn shortcomings(&self) -> usize {
        self.cgroup.as_ref().map_or(0, |cgroup| cgroup.shortcomings)
    }

    /// Does what [`ArmedMeasurement::arm`] does, with the sources that `arm_all` returns.
    pub(super) fn arm_sources(
        owner: &Owner<'_>,
        tree: ProcessTree,
        spec: &Spec,
        may_wait_long: bool,
        arm_all: impl FnOnce(&Context) -> Vec<Box<dyn ArmedSource>>,
    ) -> Result<Self, ArmError> {
        let kernel = owner.kernel;
        let rings = RingOptions { owner: owner.rings, agents_on_node: owner.agents_on_node };
        let (mut context, cpu_claim) = match &spec.cpus {
            None => (Context::for_tree(kernel, tree, spec, may_wait_long, rings, owner.python), None),
            Some(wanted) => {
                let cpus = per_cpu::resolve(kernel, wanted)?;
                let claim = CpuClaim::take(kernel, &cpus, owner.session)?;
                (Context::for_cpus(kernel, cpus, spec)?, Some(claim))
            }
        };
        context.threads.agent_threads.extend(owner.helper);
        let begin = Begin {
            session: owner.session.to_string(),
            window: WindowNumber(0),
            label: None,
            host: process::host(),
            process: owner.slot.process,
            writer: ProcessId::current().unwrap_or(owner.slot.process),
            rank: owner.slot.rank.map(|rank| rank.number),
            start_unix_ns: 0,
            joined_late: false,
            counters: Vec::new(),
            sampling: context.events.plan.sampling.clone(),
            metrics: spec.metrics.clone(),
            is_per_cpu: context.is_per_cpu(),
            start_span_ns: 0,
        };
        let unsampled = find_unsampled(&context);
        let sources = arm_all(&context);
        Ok(Self {
            collector: ArmedCollector::new(context, sources),
            begin,
            scales: spec.scales(),
            rank: owner.slot.rank,
            cpu_claim,
            unsampled,
            cgroup: None,
        })
    }

    /// Returns the threads that will have no samples.
    pub fn unsampled(&self) -> Option<&UnsampledThreads> {
        self.unsampled.as_ref()
    }

    /// Returns a frame that says where the measured threads are now.
    pub fn dump(&self, settings: DumpSettings) -> Option<Frame> {
        Some(Frame::Dump(Box::new(self.collector.dump(settings)?)))
    }

    /// Prepares for a wait before the start. Nothing is sampled until then.
    pub fn hold(&mut self) {
        self.collector.hold();
    }

    /// Catches up with the job during the wait. Returns false if its threads are no longer those that the
    /// events were opened on.
    pub fn refresh(&mut self) -> bool {
        if let Some(MeasuredCgroup { watch, .. }) = &mut self.cgroup {
            watch.check();
            if watch.is_outdated() {
                return false;
            }
        }
        self.collector.refresh()
    }

    /// Keeps the CPU time and I/O of one of the agent's own threads out of the job's counts.
    pub fn exclude_thread(&self, tid: Tid) {
        self.collector.exclude_thread(tid);
    }

    /// Starts now, or at `at_ns` on the monotonic clock, which must be moments away.
    pub fn start(mut self, at_ns: Option<u64>) -> Measurement {
        let collector = self.collector.start(at_ns);
        if let Some(cgroup) = &mut self.cgroup {
            cgroup.watch.start();
        }
        let start = collector.start_time();
        let begin = Begin { start_unix_ns: start.unix_ns, start_span_ns: start.span_ns, ..self.begin };
        Measurement {
            collector,
            begin,
            scales: self.scales,
            rank: self.rank,
            cpu_claim: self.cpu_claim,
            unsampled: self.unsampled,
            cgroup: self.cgroup,
        }
    }
}

fn find_unsampled(context: &Context) -> Option<UnsampledThreads> {
    if let Some(Unsampled { threads, of, why, .. }) = &context.events.unsampled {
        return Some(UnsampledThreads { threads: *threads, of: *of, why: why.clone() });
    }
    let missing = context.events.plan.sampling.as_ref()?.source.as_ref().err()?;
    let threads = context.threads.initial.len() as u32;
    Some(UnsampledThreads { threads, of: threads, why: missing.why.clone() })
}

fn count_shortcomings(context: &Context) -> usize {
    let plan = &context.events.plan;
    let missing_counters = plan.counters.iter().filter(|planned| planned.counter.source.is_err()).count();
    let unsampled_threads = find_unsampled(context).map_or(0, |unsampled| unsampled.threads as usize);
    missing_counters + unsampled_threads + plan.caveats.len()
}

/// What a window file says of its measurement before any data.
#[derive(Clone)]
pub(super) struct Heading {
    pub begin: Begin,
    scales: Vec<(String, Scale)>,
    rank: Option<Rank>,
}

impl Heading {
    pub fn into_frames(self, clock: Option<ClockOffset>, cause: Option<String>) -> Vec<Frame> {
        let pid = self.begin.process.pid;
        let mut frames = vec![Frame::Begin(Box::new(self.begin))];
        if !self.scales.is_empty() {
            frames.push(Frame::Scales(self.scales));
        }
        frames.extend(self.rank.map(|rank| Frame::Ranks(vec![(pid, rank)])));
        frames.extend(clock.map(Frame::Clock));
        frames.extend(cause.map(Frame::Cause));
        frames
    }
}

/// A measurement that has started. Dropping it closes its events.
pub struct Measurement {
    collector: Collector,
    /// The first frame, except for its window, its label and its counters.
    begin: Begin,
    scales: Vec<(String, Scale)>,
    rank: Option<Rank>,
    cpu_claim: Option<CpuClaim>,
    unsampled: Option<UnsampledThreads>,
    cgroup: Option<MeasuredCgroup>,
}

impl Measurement {
    pub(super) fn cgroup(&self) -> Option<&MeasuredCgroup> {
        self.cgroup.as_ref()
    }

    pub fn cgroup_watch(&mut self) -> Option<&mut CgroupWatch> {
        self.cgroup.as_mut().map(|cgroup| &mut cgroup.watch)
    }

    /// Returns the time of the start, on the monotonic clock.
    pub fn start_ns(&self) -> u64 {
        self.collector.start_time().monotonic_ns
    }

    /// Returns the counters as they were at the start.
    pub fn counters(&self) -> &[Counter] {
        self.collector.counters()
    }

    /// Returns the threads that had no samples as of the arming. Its frames tell of later ones.
    pub fn unsampled(&self) -> Option<&UnsampledThreads> {
        self.unsampled.as_ref()
    }

    /// Does the part of the start that the controller need not wait for. It may be called more than once.
    pub fn finish_start(&self) {
        self.collector.finish_start();
    }

    /// Keeps the CPU time and I/O of one of the agent's own threads out of the job's counts.
    pub fn exclude_thread(&self, tid: Tid) {
        self.collector.exclude_thread(tid);
    }

    /// Returns a frame that says where the measured threads are now.
    pub fn dump(&self, settings: DumpSettings) -> Option<Frame> {
        Some(Frame::Dump(Box::new(self.collector.dump(settings)?)))
    }

    /// Returns the heading of a window that starts when this measurement did.
    pub(super) fn heading(&self, window: WindowNumber, label: Option<String>) -> Heading {
        Heading {
            begin: Begin { window, label, counters: self.counters().to_vec(), ..self.begin.clone() },
            scales: self.scales.clone(),
            rank: self.rank,
        }
    }

    /// Returns what is known before the first checkpoint: the names of threads, and the plan's caveats.
    pub(super) fn take_pending_frames(&self) -> Vec<Frame> {
        self.collector.take_pending_frames()
    }

    /// Tells the next checkpoint that the agent's own process is about to exit.
    pub(super) fn announce_exit(&self) {
        self.collector.announce_exit();
    }

    /// Returns the frames that bring a recording up to now.
    pub(super) fn checkpoint(&mut self, kind: CheckpointKind) -> Vec<Frame> {
        let mut frames = self.collector.checkpoint(kind);
        if let Some(watch) = self.cgroup_watch() {
            watch.check();
            frames.extend(watch.take_frames());
        }
        frames
    }

    /// Does the same, but leaves any later change of the cgroup to the next measurement.
    pub(super) fn last_checkpoint_before_renewal(&mut self, kind: CheckpointKind) -> Vec<Frame> {
        let mut frames = self.collector.checkpoint(kind);
        frames.extend(self.cgroup_watch().map(CgroupWatch::take_frames).unwrap_or_default());
        frames
    }

    /// Returns the caveats that a window file has once, at its end.
    pub(super) fn final_caveats(&self) -> impl Iterator<Item = Frame> {
        let unless_renewed = self.cgroup.iter().flat_map(|cgroup| cgroup.watch.caveats_unless_renewed());
        self.lasting_caveats().chain(unless_renewed.map(Frame::Caveat))
    }

    /// Returns those of them that a renewal does not mend.
    pub(super) fn lasting_caveats(&self) -> impl Iterator<Item = Frame> {
        let of_cgroup = self.cgroup.iter().flat_map(|cgroup| cgroup.watch.caveats());
        self.collector.caveats().into_iter().chain(of_cgroup).map(Frame::Caveat)
    }

    /// Returns the file of a sampled module, if it is still open.
    pub(super) fn module_file(&self, module: &Module) -> Option<HeldFile> {
        self.collector.module_file(module)
    }

    /// Lets other sessions measure the CPUs of a per-CPU window, before its events are closed.
    pub(super) fn release_cpus(&mut self) {
        self.cpu_claim = None;
    }
}
