//! Opens a window's events, holds them ready, and begins it.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use perftap_common::clock;
use perftap_common::process::{Pid, Tid};
use perftap_common::recording::frame::Scope;
use perftap_common::spec::Spec;

use super::lineage::Lineage;
use super::off_cpu::{OffCpu, State};
use super::pacing::Pacing;
use super::profiler::Profiler;
use super::switches::Switches;
use super::{Collector, Figures, cpu_ns, run_delay_ns, usage};
use crate::kernel::Kernel;
use crate::perf::attach::{Attacher, Founder};
use crate::perf::descriptor_pool::Shelf;
use crate::perf::per_cpu;
use crate::perf::plan::Plan;
use crate::perf::record::Task;
use crate::perf::ring_cpus::{self, Watched};
use crate::perf::streams::{Kind, Streams};
use crate::proc::ranks::Ranks;
use crate::proc::tree::{Listing, Tree, read_thread_stat};
use crate::proc::{machine_time, pending_exec};

/// After an agreed instant we keep off the CPU for this long, since other agents need it for theirs.
const COURTESY: Duration = Duration::from_millis(2);

/// What is known of the job before a window begins.
#[derive(Default)]
pub(super) struct Standby {
    listing: Listing,
    is_held: bool,
    /// Whether a tracker on every thread tells us of each change, so that a start need not look.
    is_tracked: bool,
    pub has_changed: bool,
}

fn open_streams(kernel: &dyn Kernel, cpus: &[u32], plan: &mut Plan) -> Streams {
    let samplers: Vec<_> = plan.samplers().map(|(kind, opener)| (kind, opener.attr())).collect();
    let streams = Streams::open(kernel, cpus, &samplers);
    streams.inspect_err(|missing| plan.lose_streams(missing)).unwrap_or_default()
}

impl Collector {
    /// Never fails: what cannot be measured is said in the window.
    pub fn for_tree(kernel: &'static dyn Kernel, tree: Tree, spec: &Spec, is_armed: bool) -> Self {
        let mut plan = Plan::new(kernel, spec, None);
        plan.begins_at_exec = pending_exec::is_pending(kernel, tree.root.pid);
        let roots = tree.roots(kernel);
        let listing = tree.list(kernel, &roots);
        let needs_rings = plan.sampler.is_some() || plan.needs_switch_records() || is_armed;
        let watched =
            if needs_rings { ring_cpus::choose(kernel, listing.threads()) } else { Watched::default() };
        let mut streams = open_streams(kernel, &watched.cpus, &mut plan);
        let attached = Attacher { kernel, tree: &tree, roots: &roots, plan: &plan, streams: &mut streams }
            .attach(listing);
        if plan.begins_at_exec && !pending_exec::is_pending(kernel, tree.root.pid) {
            // The `exec` came while the events were being opened, so some may never be enabled.
            drop((attached, streams, plan));
            return Self::for_tree(kernel, tree, spec, is_armed);
        }
        attached.report_to(kernel, &mut plan);
        plan.trials.clear();
        let has_rings = streams.iter().len() > 0;
        let has_all_trackers = has_rings && attached.is_whole();
        let is_tracked = has_all_trackers && !watched.is_narrowed;
        let mut meter = usage::Meter::new(kernel, tree);
        meter.awaits_exec = plan.begins_at_exec;
        meter.other_agents.exclude(attached.founders.iter().map(|founder| founder.tid));
        let figures = Figures::Tree(Box::new(meter));
        let mut collector = Self {
            standby: Standby { listing: attached.listing, is_tracked, ..Standby::default() },
            scopes: attached.founders.iter().map(|founder| Scope::Thread(founder.pid, founder.tid)).collect(),
            lineage: has_rings.then(|| Lineage::new(&attached.founders)),
            has_all_trackers,
            founders: attached.founders,
            watched,
            ..Self::new(kernel, plan, attached.shelf, streams, figures)
        };
        collector.get_to_know_the_job();
        collector
    }

    /// Fails, with nothing left open, if the CPUs do not all take the same events.
    pub fn for_cpus(kernel: &'static dyn Kernel, cpus: BTreeSet<u32>, spec: &Spec) -> Result<Self, String> {
        let mut plan = Plan::new(kernel, spec, Some(&cpus));
        // They would take the very registers that the real events need.
        plan.trials.clear();
        let sampled: Vec<u32> = cpus.iter().copied().filter(|_| plan.sampler.is_some()).collect();
        let mut streams = open_streams(kernel, &sampled, &mut plan);
        let shelf = per_cpu::open(kernel, &cpus, &plan, &mut streams)?;
        let scopes = cpus.iter().copied().map(Scope::Cpu).collect();
        let figures = Figures::Cpus(per_cpu::Meter::new(kernel, cpus));
        let mut collector = Self { scopes, ..Self::new(kernel, plan, shelf, streams, figures) };
        collector.get_to_know_the_job();
        Ok(collector)
    }

    fn new(
        kernel: &'static dyn Kernel,
        plan: Plan,
        shelf: Shelf,
        streams: Streams,
        figures: Figures,
    ) -> Self {
        Self {
            kernel,
            start_ns: u64::MAX,
            start_unix_ns: 0,
            start_span_ns: 0,
            pacing: plan.nominal_period_ns.map(Pacing::new),
            plan,
            standby: Standby::default(),
            watched: Watched::default(),
            helpers: shelf.keeper_threads().collect(),
            shelf,
            founders: Vec::new(),
            scopes: Vec::new(),
            streams,
            lineage: None,
            has_all_trackers: false,
            written_births: None,
            machine_time_before: None,
            profiler: None,
            switches: None,
            off_cpu: None,
            lost_departures: 0,
            ranks: Ranks::default(),
            figures,
            baseline: HashMap::new(),
            written: HashMap::new(),
            drained_until_ns: 0,
            lost_samples: 0,
            agent_cpu_before_ns: 0,
            was_throttled: false,
            has_named_founders: false,
        }
    }

    /// Reads the state that the tracker's records then keep up to date.
    fn get_to_know_the_job(&mut self) {
        let processes = || match &self.figures {
            Figures::Tree(_) => {
                self.standby.listing.processes.iter().map(|process| process.stat.id.pid).collect()
            }
            Figures::Cpus(_) => self.kernel.list("/proc").unwrap_or_default().into_iter().map(Pid).collect(),
        };
        self.profiler =
            self.plan.needs_profiler().then(|| Profiler::new(self.kernel, processes(), &self.founders));
        self.switches = self.plan.needs_switch_records().then(|| Switches::new(&self.founders));
    }

    /// For a wait before the start: nothing is sampled until then.
    pub fn hold(&mut self) {
        if !std::mem::replace(&mut self.standby.is_held, true) {
            self.shelf.switch_samplers(false);
            // A rehearsal, which leaves its files open.
            self.start_figures();
        }
    }

    /// Catches up with a job that has changed while we wait. Returns false if it has other threads
    /// than those that the events were opened on.
    pub fn look_again(&mut self) -> bool {
        self.drain();
        if self.standby.is_tracked && !std::mem::take(&mut self.standby.has_changed) {
            return true;
        }
        let threads = |listing: &Listing| -> BTreeSet<Tid> {
            listing.threads().map(|(_, tid)| tid).filter(|tid| !self.helpers.contains(tid)).collect()
        };
        let listing = match &self.figures {
            Figures::Tree(meter) => meter.list(),
            Figures::Cpus(_) => Listing::default(),
        };
        let is_the_same = threads(&listing) == threads(&self.standby.listing);
        self.standby.listing = listing;
        self.read_founders();
        self.get_to_know_the_job();
        is_the_same
    }

    fn read_founders(&mut self) {
        for founder in &mut self.founders {
            read_thread_stat(self.kernel, founder.pid, founder.tid)
                .into_iter()
                .for_each(|stat| founder.stat = stat);
        }
    }

    fn start_figures(&mut self) {
        match &mut self.figures {
            Figures::Tree(meter) => meter.start(&self.standby.listing, &self.helpers),
            Figures::Cpus(meter) => meter.start(),
        }
    }

    /// Begins the window, now or at `at_ns`. A count is the difference from the baseline read here, and
    /// samples are cut by their time, because enabling or resetting inherited events races with new threads.
    pub fn go(&mut self, at_ns: Option<u64>) {
        if self.standby.is_held {
            self.look_again();
            self.shelf.switch_samplers(true);
        }
        // In steps, so that no ring fills while nobody else drains it.
        while let Some(left_ns) = at_ns.and_then(|at_ns| at_ns.checked_sub(clock::monotonic_ns())) {
            std::thread::sleep(Duration::from_nanos(left_ns).min(COURTESY));
            self.streams.discard(|kind| kind != Kind::Tracker);
        }
        self.streams.discard(|kind| kind != Kind::Tracker);
        (self.start_unix_ns, self.start_ns) = (clock::unix_ns(), clock::monotonic_ns());
        let baseline = self.shelf.read();
        self.start_span_ns = clock::monotonic_ns() - self.start_ns;
        at_ns.into_iter().for_each(|_| std::thread::sleep(COURTESY));

        self.baseline = baseline.into_iter().filter_map(|(key, count)| Some((key, count.ok()?))).collect();
        (self.lost_samples, self.lost_departures, self.was_throttled) = (0, 0, false);
        self.start_figures();
        if self.plan.is_off_cpu {
            self.read_founders();
            let state = |founder: &Founder| {
                let task = Task { pid: founder.pid, tid: founder.tid };
                let state = if founder.stat.state == 'R' { State::Running } else { State::Blocked };
                (task, state, run_delay_ns(self.kernel, task).unwrap_or(0))
            };
            self.off_cpu = Some(OffCpu::new(self.start_ns, self.founders.iter().map(state)));
        }
        self.agent_cpu_before_ns = cpu_ns(&self.helpers);
    }

    /// The rest of a start, which the controller need not wait for: threads' times are in ticks.
    pub fn settle_in(&mut self) {
        if self.machine_time_before.is_none() {
            self.machine_time_before = machine_time::read(self.kernel);
        }
        if std::mem::take(&mut self.standby).is_held {
            self.read_founders();
        }
    }
}
