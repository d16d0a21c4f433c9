//! What renderers and exporters see of a recording.

use std::sync::Arc;

use perftap_common::metric;
use perftap_common::process::{Pid, Tid};
use perftap_common::recording::WindowNumber;
use perftap_common::recording::frame::Module;
pub use perftap_common::recording::frame::{Missing, MissingStatus, Source, Span, Unit};
pub use perftap_common::spec::Rate;

use super::{NoSamples, TickErrors};
pub use crate::recording::merge::{Amount, BLOCKS, Moment, Node, Site};
use crate::support::units::{self, Estimate};

pub struct Window {
    pub number: WindowNumber,
    pub session: String,
    pub label: Option<String>,
    /// `None`, like the next two, where no file says.
    pub start_unix_ns: Option<u64>,
    pub duration_ns: Option<u64>,
    pub start_skew_ns: Option<u64>,
    /// The most that the skew can be wrong by; `None` if the hosts' clocks were not compared.
    pub skew_doubt_ns: Option<u64>,
    /// Only a per-CPU window has one: between reading its first CPU and its last.
    pub stop_skew_ns: Option<u64>,
    pub is_complete: bool,
    pub is_per_cpu: bool,
    pub own_metrics: Vec<metric::Metric>,
    /// Each CPU of a per-CPU window, and its counters.
    pub cpus: Vec<(u32, Vec<Counter>)>,
    pub series: Vec<Series>,
    pub counters: Vec<Counter>,
    /// `None` for a window of counters only.
    pub sampling: Option<Sampling>,
    pub lost_samples: u64,
    pub profile: Profile,
    /// The stacks that threads blocked in: how often, and for how many nanoseconds.
    pub blocked: Profile,
    /// One for each of the series; they have samples and spans only if it was read with its moments.
    pub timelines: Vec<Timeline>,
    /// The weight of each node in each stretch, if it was read with its blocks.
    pub blocks: Vec<((u32, u8), u64)>,
    pub cpu_samples: Vec<(u32, u64)>,
    /// Calls of regions that are in the totals, but too short for a time line.
    pub calls_left_out: u64,
    pub is_being_written: bool,
    pub ranks: Option<Ranks>,
    pub hosts: usize,
    /// What made it open itself.
    pub cause: Option<String>,
    pub processes: Vec<Process>,
    /// With those that were born in the window and never sampled, which `processes` does not list.
    pub process_count: u64,
    pub thread_count: u64,
    /// In the order of an outline.
    pub regions: Vec<Region>,
    /// Which samples were chosen, unless all.
    pub filter: Option<String>,
    pub agent_cpu_ns: u64,
    /// What the window could not see.
    pub warnings: Vec<String>,
    /// Those of the warnings that are about damaged files.
    pub damage: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Counter {
    pub name: String,
    pub unit: Unit,
    pub outcome: Result<Count, Missing>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Count {
    /// An estimate if `scaling` is present.
    pub value: u64,
    pub source: Source,
    pub scaling: Option<Scaling>,
}

/// The event had a slot of the PMU for only part of the time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scaling {
    pub raw: u64,
    pub enabled_ns: u64,
    pub running_ns: u64,
}

pub struct Metric {
    pub name: String,
    pub formula: String,
    /// `None` if something in the formula was not measured, or it divides by what could be zero.
    pub value: Option<Estimate>,
    /// Whether it has no value only because `/proc`'s ticks are too coarse for it.
    pub lacks_ticks: bool,
    pub kind: MetricKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MetricKind {
    Builtin,
    Own,
    Rate,
}

/// One agent's counters by interval. Times are from the window's start.
pub struct Series {
    pub host: String,
    pub pid: Pid,
    pub start_ns: u64,
    pub end_ns: Vec<u64>,
    pub counters: Vec<(String, Vec<u64>)>,
}

impl Series {
    /// Each one's start and end.
    pub fn intervals(&self) -> impl Iterator<Item = (u64, u64)> {
        [self.start_ns].into_iter().chain(self.end_ns.iter().copied()).zip(self.end_ns.iter().copied())
    }
}

/// One agent's samples and calls of regions. Times are from its own start.
pub struct Timeline {
    pub host: String,
    pub start_unix_ns: u64,
    /// By [`Moment::thread`].
    pub threads: Vec<(Pid, Tid)>,
    pub moments: Vec<Moment>,
    /// By [`Span::region`].
    pub region_names: Vec<String>,
    pub spans: Vec<Span>,
}

pub struct Sampling {
    pub event: String,
    pub rate: Rate,
    pub source: Result<Source, Missing>,
}

/// A process has no counters of its own if it was born in the window: they are in its creator's.
pub struct Process {
    pub host: String,
    pub pid: Pid,
    pub rank: Option<u32>,
    pub command: String,
    pub counters: Vec<Counter>,
    /// Why it was not sampled, unless it was.
    pub unsampled: Option<NoSamples>,
    /// At least one.
    pub threads: Vec<Thread>,
}

pub struct Thread {
    pub tid: Tid,
    /// The last that it had.
    pub name: String,
    /// Those that it was sampled under, in order.
    pub names: Vec<ThreadName>,
    /// The chosen samples, and those with the ones that the filter left out.
    pub samples: u64,
    pub all_samples: u64,
    pub counters: Vec<Counter>,
}

/// A thread's samples under one name. Counters are not read when a name changes, so they have no such parts.
pub struct ThreadName {
    pub name: String,
    pub samples: u64,
    pub all_samples: u64,
}

/// Summed over threads. What has no `self_` includes its children.
pub struct Region {
    pub name: String,
    /// Its place in [`Window::regions`].
    pub parent: Option<usize>,
    pub depth: usize,
    pub calls: u64,
    pub wall_ns: u64,
    pub self_wall_ns: u64,
    pub samples: u64,
    pub self_samples: u64,
    /// The last two with the samples that the filter left out.
    pub all_samples: u64,
    pub all_self_samples: u64,
    /// Why it was not sampled, unless some agent that saw it took samples.
    pub unsampled: Option<NoSamples>,
    pub counters: Vec<Counter>,
    pub self_counters: Vec<Counter>,
    /// False if it may have run unobserved, so that `samples` are only those of the regions inside it.
    pub has_all_samples: bool,
}

/// The spread and the outliers are those of the whole window, whatever the filter.
#[derive(Default)]
pub struct Ranks {
    pub each: Vec<Rank>,
    /// How many the launcher says that there are.
    pub expected: Option<u32>,
    pub spread: Vec<Spread>,
    pub outliers: Vec<Outlier>,
}

#[derive(Default)]
pub struct Rank {
    pub number: u32,
    pub host: String,
    pub cpu_ns: Option<u64>,
    /// The part of that which was in the kernel, if the samples leave the kernel out.
    pub unsampled_kernel_ns: u64,
    /// Whether some of that time comes from `/proc`, and not from a clock.
    pub is_in_ticks: bool,
    /// One for each of the window's counters.
    pub values: Vec<Option<u64>>,
    /// Why it was not sampled, unless some process of it was.
    pub unsampled: Option<NoSamples>,
    /// The chosen samples, and those with the ones that the filter left out.
    pub chosen: RankProfile,
    pub all: RankProfile,
}

#[derive(Default)]
pub struct RankProfile {
    pub samples: u64,
    pub weight: u64,
    /// Functions, and the weight in their own code outside MPI's calls.
    pub work: Vec<(usize, u64)>,
}

/// The extremes come with their ranks.
pub struct Spread {
    pub name: String,
    pub unit: Unit,
    pub min: (u64, u32),
    pub median: u64,
    pub max: (u64, u32),
}

pub struct Outlier {
    pub rank: u32,
    pub host: String,
    /// Its CPU time against the median rank's.
    pub ratio: f64,
    pub is_outside_mpi: bool,
    /// Each with its share of the difference.
    pub functions: Vec<(usize, f64)>,
}

#[derive(Default)]
pub struct Profile {
    pub code: Arc<Code>,
    pub stacks: Vec<(Site, Amount)>,
}

/// What a window's stacks are made of.
#[derive(Default)]
pub struct Code {
    pub functions: Vec<Function>,
    /// By [`Node::location`].
    pub places: Vec<Place>,
    /// A caller comes before what it calls.
    pub nodes: Vec<Node>,
    pub thread_names: Vec<String>,
}

/// One instruction.
pub struct Place {
    /// Innermost first, and never empty. All but the last were inlined.
    pub frames: Vec<Frame>,
    pub line: Option<(String, u32)>,
}

impl Code {
    /// The locations of a stack, innermost first.
    pub fn locations(&self, node: u32) -> impl Iterator<Item = u32> {
        let line =
            std::iter::successors(self.nodes.get(node as usize), |node| self.nodes.get(node.caller as usize));
        line.map(|node| node.location)
    }

    /// Innermost first, and never empty.
    pub fn frames(&self, node: u32) -> impl Iterator<Item = &Frame> {
        self.locations(node).flat_map(|location| &self.places[location as usize].frames)
    }

    pub fn innermost(&self, node: u32) -> &Place {
        &self.places[self.nodes[node as usize].location as usize]
    }

    /// The function whose machine code the location is in.
    pub fn own_function(&self, location: u32) -> usize {
        self.places[location as usize].frames.last().map_or(0, |frame| frame.function)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Function {
    pub name: String,
    pub module: String,
    /// Named by a perf map: a function of Python, JavaScript or the like.
    pub is_jit: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Frame {
    /// Its place in [`Code::functions`].
    pub function: usize,
}

pub fn value(counters: &[Counter], name: &str) -> Option<u64> {
    Some(counters.iter().find(|counter| counter.name == name)?.outcome.as_ref().ok()?.value)
}

/// By the finest clock that was measured.
pub fn cpu_ns(counters: &[Counter]) -> Option<u64> {
    let by_procfs = || value(counters, "user-time")?.checked_add(value(counters, "system-time")?);
    clock_ns(counters).or_else(by_procfs)
}

/// The CPU time by a clock of perf's, which has no ticks.
pub fn clock_ns(counters: &[Counter]) -> Option<u64> {
    value(counters, "task-clock").or_else(|| value(counters, "cpu-clock"))
}

impl Window {
    /// `None` if no samples were asked for, or some agent could take none.
    pub fn sampled(&self) -> Option<&Sampling> {
        self.sampling.as_ref().filter(|sampling| sampling.source.is_ok())
    }

    pub fn unit_of(&self, counter: &str) -> Unit {
        self.counters.iter().find(|known| known.name == counter).map_or(Unit::Events, |counter| counter.unit)
    }

    /// Outermost first.
    pub fn path<'a>(&'a self, region: &'a Region) -> Vec<&'a str> {
        let line = std::iter::successors(Some(region), |region| Some(&self.regions[region.parent?]));
        let mut path: Vec<&str> = line.map(|region| &*region.name).collect();
        path.reverse();
        path
    }

    pub fn metrics(&self) -> Vec<Metric> {
        super::metrics::derive(
            &self.counters,
            TickErrors::of(self),
            self.duration_ns,
            self.is_per_cpu,
            &self.own_metrics,
        )
    }
}

impl Function {
    pub fn is_kernels(&self) -> bool {
        self.module == Module::KERNEL
    }

    /// What it is known by in another build, whose module may have another name. Only what stands
    /// in for a name, such as `[unknown]`, keeps its module.
    pub fn identity(&self) -> (&str, &str) {
        (&self.name, if self.name.starts_with('[') && self.name != self.module { &self.module } else { "" })
    }
}

impl Process {
    pub fn title(&self) -> String {
        self.title_as(&self.command)
    }

    /// With its rank, if it has one.
    pub fn title_as(&self, name: &str) -> String {
        self.rank.map_or_else(|| name.into(), |rank| format!("{name} (rank {rank} on {})", self.host))
    }

    /// The thread that it is named after.
    pub fn main_thread(&self) -> &Thread {
        self.threads.iter().find(|thread| thread.tid == self.pid.main_thread()).unwrap_or(&self.threads[0])
    }

    pub fn samples(&self) -> u64 {
        self.threads.iter().map(|thread| thread.samples).sum()
    }
}

impl Profile {
    pub fn samples(&self) -> u64 {
        self.stacks.iter().map(|(_, amount)| amount.samples).sum()
    }

    /// Writes a weight as a share of the profile, with the digits that its samples allow.
    pub fn shares(&self) -> impl Fn(u64) -> String + use<> {
        let (whole, samples) = (self.weight(), self.samples());
        move |weight| units::share(weight, whole, samples)
    }

    pub fn whole_samples(&self) -> u64 {
        self.stacks.iter().filter(|(site, _)| site.is_whole).map(|(_, amount)| amount.samples).sum()
    }

    pub fn weight(&self) -> u64 {
        self.stacks.iter().fold(0, |sum, (_, amount)| sum.saturating_add(amount.weight))
    }
}
