//! Opens a window's events, and begins it.

use std::collections::{BTreeSet, HashMap};

use perftap_common::clock;
use perftap_common::process::{Pid, Tid};
use perftap_common::recording::frame::Scope;
use perftap_common::spec::Spec;

use super::attach::{Attacher, Founder};
use super::cpus::{self, Watched};
use super::plan::{Opener, Plan};
use super::profiler::Profiler;
use super::shelf::Shelf;
use super::streams::{Kind, Streams};
use super::switches::Switches;
use super::tree::{Listing, Tree};
use super::{Collector, Figures, cpu_ns, per_cpu, usage};
use crate::kernel::Kernel;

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
}

fn open_streams(kernel: &dyn Kernel, cpus: &[u32], plan: &mut Plan) -> Streams {
    let streams = Streams::open(kernel, cpus, plan.sampler.as_ref().map(Opener::attr));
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
        Self { kernel, subject, plan, watched, shelf: attached.shelf, founders: attached.founders, streams }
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
        })
    }

    /// Begins the window. A count is the difference from the baseline read here, and samples are
    /// cut by their time, because enabling or resetting inherited events races with new threads.
    pub fn go(self) -> Collector {
        let Self { kernel, subject, plan, watched, shelf, founders, mut streams } = self;
        let helpers: Vec<Tid> = shelf.keeper_threads().collect();
        let profiler = plan.sampler.as_ref().map(|_| {
            let processes = match &subject {
                Subject::Tree(_, listing) => {
                    listing.processes.iter().map(|process| process.stat.id.pid).collect()
                }
                Subject::Cpus(_) => kernel.list("/proc").unwrap_or_default().into_iter().map(Pid).collect(),
            };
            Profiler::new(kernel, processes, &founders)
        });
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
        streams.discard(Kind::Samples);
        let (start_unix_ns, start_ns) = (clock::unix_ns(), clock::monotonic_ns());
        let baseline = shelf.read();
        Collector {
            kernel,
            start_ns,
            start_unix_ns,
            start_span_ns: clock::monotonic_ns() - start_ns,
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
            lost_samples: 0,
            was_throttled: false,
            has_named_founders: false,
        }
    }
}
