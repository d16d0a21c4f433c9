//! Opens a window's events, and begins it.

use std::collections::{BTreeSet, HashMap};

use std::time::Duration;

use perftap_common::clock;
use perftap_common::process::{Pid, Tid};
use perftap_common::recording::frame::Scope;
use perftap_common::spec::Spec;

use super::attach::{Attacher, Founder};
use super::cpus::{self, Watched};
use super::off_cpu::{OffCpu, State};
use super::plan::Plan;
use super::profiler::Profiler;
use super::ranks::Ranks;
use super::record::Task;
use super::shelf::Shelf;
use super::streams::{Kind, Streams};
use super::switches::Switches;
use super::tree::{Listing, Tree, read_thread_stat};
use super::{Collector, Figures, cpu_ns, per_cpu, run_delay_ns, usage};
use crate::kernel::Kernel;

/// After an agreed instant we keep off the CPU for this long, since other agents need it for theirs.
const COURTESY: Duration = Duration::from_millis(2);

enum Subject {
    Tree(Tree, Listing),
    Cpus(BTreeSet<u32>),
}

/// A window whose events are all open, and which has not begun.
pub struct Prepared {
    kernel: &'static dyn Kernel,
    subject: Subject,
    plan: Plan,
    watched: Watched,
    shelf: Shelf,
    founders: Vec<Founder>,
    streams: Streams,
    is_held: bool,
}

fn open_streams(kernel: &dyn Kernel, cpus: &[u32], plan: &mut Plan) -> Streams {
    let streams = Streams::open(
        kernel,
        cpus,
        &plan.samplers().map(|(kind, opener)| (kind, opener.attr())).collect::<Vec<_>>(),
    );
    streams.inspect_err(|missing| plan.lose_streams(missing)).unwrap_or_default()
}

impl Prepared {
    /// Never fails: what cannot be measured is said in the window.
    pub fn for_tree(kernel: &'static dyn Kernel, tree: Tree, spec: &Spec) -> Self {
        let mut plan = Plan::new(kernel, spec, None);
        let roots = tree.roots(kernel);
        let listing = tree.list(kernel, &roots);
        let needs_rings = plan.sampler.is_some() || plan.needs_switch_records();
        let watched = if needs_rings { cpus::choose(kernel, listing.threads()) } else { Watched::default() };
        let mut streams = open_streams(kernel, &watched.cpus, &mut plan);
        let attached = Attacher { kernel, tree: &tree, roots: &roots, plan: &plan, streams: &mut streams }
            .attach(listing);
        attached.report_to(kernel, &mut plan);
        plan.trials.clear();
        let subject = Subject::Tree(tree, attached.listing);
        Self {
            kernel,
            subject,
            plan,
            watched,
            shelf: attached.shelf,
            founders: attached.founders,
            streams,
            is_held: false,
        }
    }

    /// Fails, with nothing left open, if the CPUs do not all take the same events.
    pub fn for_cpus(kernel: &'static dyn Kernel, cpus: BTreeSet<u32>, spec: &Spec) -> Result<Self, String> {
        let mut plan = Plan::new(kernel, spec, Some(&cpus));
        // They would take the very registers that the real events need.
        plan.trials.clear();
        let sampled: Vec<u32> = cpus.iter().copied().filter(|_| plan.sampler.is_some()).collect();
        let streams = open_streams(kernel, &sampled, &mut plan);
        let shelf = per_cpu::open(kernel, &cpus, &plan, &streams)?;
        Ok(Self {
            kernel,
            subject: Subject::Cpus(cpus),
            plan,
            watched: Watched::default(),
            shelf,
            founders: Vec::new(),
            streams,
            is_held: false,
        })
    }

    /// For a wait before the start: nothing is sampled until then.
    pub fn hold(&mut self) {
        if !std::mem::replace(&mut self.is_held, true) {
            self.shelf.switch_streams(false);
        }
    }

    /// Whether threads have come or gone since the events were opened.
    pub fn is_stale(&self) -> bool {
        let Subject::Tree(tree, listing) = &self.subject else { return false };
        let agents: Vec<Tid> = self.shelf.keeper_threads().collect();
        let threads = |listing: &Listing| {
            listing.threads().filter(|(_, tid)| !agents.contains(tid)).collect::<BTreeSet<_>>()
        };
        threads(&tree.list(self.kernel, &tree.roots(self.kernel))) != threads(listing)
    }

    /// Begins the window, now or at `at_ns`. A count is the difference from the baseline read here, and
    /// samples are cut by their time, because enabling or resetting inherited events races with new threads.
    pub fn go(self, at_ns: Option<u64>, helper: Option<Tid>) -> Collector {
        let Self { kernel, mut subject, plan, watched, shelf, mut founders, mut streams, is_held } = self;
        let helpers: Vec<Tid> = shelf.keeper_threads().chain(helper).collect();
        if is_held {
            streams.discard(|_| true);
            shelf.switch_streams(true);
            if let Subject::Tree(tree, listing) = &mut subject {
                *listing = tree.list(kernel, &tree.roots(kernel));
            }
        }
        let profiler = plan.needs_profiler().then(|| {
            let processes = match &subject {
                Subject::Tree(_, listing) => {
                    listing.processes.iter().map(|process| process.stat.id.pid).collect()
                }
                Subject::Cpus(_) => kernel.list("/proc").unwrap_or_default().into_iter().map(Pid).collect(),
            };
            Profiler::new(kernel, processes, &founders)
        });

        // In steps, so that no ring fills while nobody drains it.
        while let Some(left_ns) = at_ns.and_then(|at_ns| at_ns.checked_sub(clock::monotonic_ns())) {
            std::thread::sleep(Duration::from_nanos(left_ns).min(COURTESY));
            streams.discard(|kind| kind != Kind::Tracker);
        }
        streams.discard(|kind| kind != Kind::Tracker);
        let (start_unix_ns, start_ns) = (clock::unix_ns(), clock::monotonic_ns());
        let baseline = shelf.read();
        let start_span_ns = clock::monotonic_ns() - start_ns;
        at_ns.into_iter().for_each(|_| std::thread::sleep(COURTESY));

        for founder in founders.iter_mut().filter(|_| is_held || plan.is_off_cpu) {
            read_thread_stat(kernel, founder.pid, founder.tid)
                .into_iter()
                .for_each(|stat| founder.stat = stat);
        }
        let (figures, scopes) = match subject {
            Subject::Tree(tree, listing) => (
                Figures::Tree(Box::new(usage::Meter::start(kernel, tree, &listing, &helpers))),
                founders.iter().map(|founder| Scope::Thread(founder.pid, founder.tid)).collect(),
            ),
            Subject::Cpus(cpus) => (
                Figures::Cpus(per_cpu::Meter::start(kernel, &cpus)),
                cpus.into_iter().map(Scope::Cpu).collect(),
            ),
        };
        let off_cpu = |founder: &Founder| {
            let task = Task { pid: founder.pid, tid: founder.tid };
            let state = if founder.stat.state == 'R' { State::Running } else { State::Blocked };
            (task, state, run_delay_ns(kernel, task).unwrap_or(0))
        };
        Collector {
            off_cpu: plan.is_off_cpu.then(|| OffCpu::new(start_ns, founders.iter().map(off_cpu))),
            lost_departures: 0,
            ranks: Ranks::default(),
            kernel,
            start_ns,
            start_unix_ns,
            start_span_ns,
            baseline: baseline.into_iter().filter_map(|(key, count)| Some((key, count.ok()?))).collect(),
            switches: plan.needs_switch_records().then(|| Switches::new(&founders)),
            agent_cpu_before_ns: cpu_ns(&helpers),
            plan,
            watched,
            shelf,
            founders,
            scopes,
            streams,
            profiler,
            figures,
            helpers,
            written: HashMap::new(),
            drained_until_ns: 0,
            lost_samples: 0,
            was_throttled: false,
            has_named_founders: false,
        }
    }
}
