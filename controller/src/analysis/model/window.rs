//! The model of one window.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;

use perftap_common::formula::Formula;
use perftap_common::metric::{self, USER_TIME};
use perftap_common::recording::WindowNumber;
use perftap_common::recording::frame::Unit;

use super::change::Change;
use super::counter::{self, CounterTotal};
use super::dump::Dump;
use super::gpu::{Gpu, GpuFigures};
use super::metrics::{DerivedMetric, MetricInputs};
use super::part::{Part, spell_numbers};
use super::process::ProcessSummary;
use super::profile::Profile;
use super::rank::Ranks;
use super::region::RegionSummary;
use super::sample_count::{NoSamples, SampleCount, WindowSampling, sample_count};
use super::tick_errors::TickErrors;
use super::timeline::{CounterSeries, Timeline};
use super::unsampled::Unsampled;
use crate::recording::filter::FrameChoice;
use crate::recording::merge::{Amount, PackedWeights, StackInSlice};
use crate::recording::stretch::Interpolation;
use crate::support::units;

/// The kernel's share of the CPU time is not shown if it can be wrong by more than this many points.
const MAX_KERNEL_SHARE_MARGIN: f64 = 30.0;

/// An agent samples short waits about this often.
const WAIT_SAMPLING_NS: u64 = 10_000_000;

/// All that is known of one window, over all of its files.
pub struct Window {
    /// Of merged windows, this is the number of the first.
    pub number: WindowNumber,
    /// This is empty unless several windows have been merged into this one. Its duration is then the sum of theirs,
    /// and it has no series, timelines, changes or dump.
    pub parts: Vec<Part>,
    /// The times from the recorded window's start to which this one has been cut. All else is then as if only those
    /// had been measured.
    pub stretch: Option<Range<u64>>,
    pub interpolation: Interpolation,
    /// The directory that holds the window, as the user has named it. Merged windows have none.
    pub recording: Option<PathBuf>,
    pub session: String,
    pub label: Option<String>,
    /// The trigger that opened the window, in words, unless a command did.
    pub cause: Option<String>,
    /// The filter in words, unless it selects all samples.
    pub filter: Option<String>,
    /// The frames that the user has asked for. All stacks in the window then have only those.
    pub frame_choice: Option<FrameChoice>,

    /// When the first agent started. This and the next two are `None` if no file says.
    pub start_unix_ns: Option<u64>,
    pub duration_ns: Option<u64>,
    /// The time between the first agent's start and the last one's, leaving out those that joined late.
    /// In a per-CPU window it is at least the time between starting the first CPU and the last.
    pub start_skew_ns: Option<u64>,
    /// The most that the start skew can be wrong by, or `None` if the hosts' clocks were not compared.
    pub skew_uncertainty_ns: Option<u64>,
    /// The time between reading the first CPU and the last at the stop. Only a per-CPU window has it.
    pub stop_skew_ns: Option<u64>,
    /// The number of hosts that have a file in the window.
    pub host_count: usize,
    /// Whether every agent measured until the window closed, and all of its files could be read.
    pub is_complete: bool,
    pub is_being_written: bool,
    /// Whether whole CPUs were measured, and not a process tree.
    pub is_per_cpu: bool,

    pub counters: Vec<CounterTotal>,
    /// The metrics that the user has defined.
    pub user_metrics: Vec<metric::Metric>,
    /// The counters of each CPU of a per-CPU window.
    pub counters_by_cpu: BTreeMap<u32, Vec<CounterTotal>>,
    /// There is one for each window file.
    pub series: Vec<CounterSeries>,

    /// This is `None` for a window of counters only.
    pub sampling: Option<WindowSampling>,
    pub lost_samples: u64,
    /// The processes and threads that were not sampled, by their reasons.
    pub unsampled: Vec<Unsampled>,
    /// The samples or, if there is a `time_view`, its nanoseconds.
    pub profile: Profile,
    pub time_view: Option<TimeView>,
    /// The same samples with only their script frames, if some have Python's and the user has made no choice.
    /// The functions of `profile` have the same indices here.
    pub script_profile: Option<Profile>,
    /// Whether most samples are of processes that run Python, so that its functions come first in every view.
    pub is_python_job: bool,
    /// The stacks that threads blocked in: how often, and for how many nanoseconds.
    pub blocked: Profile,
    /// Where the threads were when a trigger fired, or when the flight recorder was saved.
    pub dump: Option<Dump>,
    /// There is one for each of `series`. They have samples and ended spans only if the window was read
    /// with its timeline.
    pub timelines: Vec<Timeline>,
    /// The weight of each stack in each time slice, if the window was read with its time slices.
    pub weight_by_slice: Vec<(StackInSlice, u64)>,
    pub samples_by_cpu: BTreeMap<u32, Amount>,
    /// These are in the order of time.
    pub changes: Vec<Change>,

    /// This is `None` unless the session has `--gpu`.
    pub gpu: Option<Gpu>,
    pub gpu_figures: Vec<GpuFigures>,

    /// This is `None` unless some process is a rank.
    pub ranks: Option<Ranks>,
    pub processes: Vec<ProcessSummary>,
    /// This and the next also count those that began in the window and were never sampled, which
    /// `processes` does not list.
    pub process_count: u64,
    pub thread_count: u64,
    /// These are in depth-first order, with the longest of each region's children first.
    pub regions: Vec<RegionSummary>,
    /// The number of calls of regions that are in the totals, but were too short to be kept for a timeline.
    pub calls_left_out: u64,

    /// The CPU time that the agents themselves have used.
    pub agent_cpu_ns: u64,
    /// What the window could not see.
    pub warnings: Vec<String>,
    /// Those of the warnings that are about damaged files.
    pub damage: Vec<String>,
}

/// What a window has besides its profile, if that is weighted by some time and not by samples.
pub struct TimeView {
    pub kind: TimeKind,
    /// The profile of the samples alone.
    pub samples: Profile,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TimeKind {
    /// The profile leaves out this much time of idle threads.
    Wall {
        idle_ns: u64,
    },
    Gpu,
}

impl TimeKind {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Wall { .. } => "wall time, on and off the CPU",
            Self::Gpu => "GPU time, whose launching stacks are sampled",
        }
    }
}

impl Window {
    /// Returns the profile of the samples, even if the window is shown by some time.
    pub fn cpu_profile(&self) -> &Profile {
        self.time_view.as_ref().map_or(&self.profile, |view| &view.samples)
    }

    pub fn time_kind(&self) -> Option<TimeKind> {
        self.time_view.as_ref().map(|view| view.kind)
    }

    /// Returns its number, or those of the windows that have been merged into it, as `-w` takes them.
    pub fn numbers(&self) -> String {
        if self.parts.is_empty() {
            self.number.to_string()
        } else {
            spell_numbers(self.parts.iter().map(|part| part.number))
        }
    }

    /// Returns when the window ended. Merged windows can have gaps between them, and end with the latest.
    pub fn end_unix_ns(&self) -> Option<u64> {
        let end_of = |start_unix_ns: Option<u64>, duration_ns: Option<u64>| {
            Some(start_unix_ns?.saturating_add(duration_ns?))
        };
        if self.parts.is_empty() {
            end_of(self.start_unix_ns, self.duration_ns)
        } else {
            self.parts.iter().filter_map(|part| end_of(part.start_unix_ns, part.duration_ns)).max()
        }
    }

    /// Changes each stack that has a weight in some time slice or part, or removes it if `edit` returns false.
    pub fn edit_weighted_stacks(&mut self, mut edit: impl FnMut(&mut StackInSlice) -> bool) {
        self.weight_by_slice.retain_mut(|(stack, _)| edit(stack));
        for part in &mut self.parts {
            let mut weights: Vec<(StackInSlice, u64)> = part.weights.unpack().collect();
            weights.retain_mut(|(stack, _)| edit(stack));
            part.weights = PackedWeights::new(weights.into_iter());
        }
    }

    pub fn has_off_cpu_time(&self) -> bool {
        counter::counter_value(&self.counters, metric::OFF_CPU[0]).is_some()
    }

    /// Returns what was sampled, or `None` if no samples were asked for or some agent could take none.
    pub fn sampled(&self) -> Option<&WindowSampling> {
        self.sampling.as_ref().filter(|sampling| sampling.source.is_ok())
    }

    /// Returns whether samples stand for different times, so that only their weights can be compared.
    pub fn has_mixed_rates(&self) -> bool {
        self.sampling.as_ref().is_some_and(|sampling| !sampling.mixed_hertz.is_empty())
    }

    /// Returns a function that formats the samples of a task, a rank or a CPU as a share of the window's. That
    /// function returns `None` if the window has no samples.
    pub fn task_share_formatter(&self) -> impl Fn(Amount) -> Option<String> + use<> {
        let (samples, weight, is_weighted) =
            (self.cpu_profile().samples(), self.cpu_profile().weight(), self.has_mixed_rates());
        move |amount| match samples {
            0 => None,
            _ if is_weighted => Some(units::share(amount.weight, weight, samples)),
            _ => Some(units::share(amount.samples, samples, samples)),
        }
    }

    /// Returns the number of samples that a share's precision can rely on. With mixed rates, that is the number
    /// that the lowest rate alone would have given.
    pub fn effective_samples(&self) -> u64 {
        match self.time_kind() {
            Some(TimeKind::Wall { .. }) => {
                return (self.profile.weight() / WAIT_SAMPLING_NS).clamp(1, self.profile.samples().max(1));
            }
            Some(TimeKind::Gpu) => return self.gpu.as_ref().map_or(0, |gpu| gpu.sums.sampled_calls).max(1),
            None => {}
        }
        let clock = self.sampling.as_ref().filter(|sampling| sampling.cpu_ns_per_sample().is_some());
        match clock.and_then(|sampling| sampling.mixed_hertz.first()) {
            Some(hertz) => (self.profile.weight() as f64 * *hertz as f64 / 1e9).ceil() as u64,
            None => self.profile.samples(),
        }
    }

    /// Returns the profile in which script functions call each other directly, if the user's choice allows one.
    pub fn script_profile_or_all(&self) -> &Profile {
        self.script_profile.as_ref().unwrap_or(&self.profile)
    }

    pub fn all_samples(&self) -> u64 {
        self.processes.iter().map(ProcessSummary::all_samples).sum()
    }

    pub fn sample_count(&self) -> SampleCount {
        let unsampled = NoSamples::of_source(self.sampling.as_ref().map(|sampling| &sampling.source));
        sample_count(self.cpu_profile().samples(), self.all_samples(), unsampled.as_ref())
    }

    /// Returns the unit of the counter with that name.
    pub fn unit_of(&self, name: &str) -> Unit {
        self.counters.iter().find(|counter| counter.name == name).map_or(Unit::Events, |counter| counter.unit)
    }

    /// Returns the names of the regions that `region` is inside, outermost first, and then its own.
    pub fn region_path<'a>(&'a self, region: &'a RegionSummary) -> Vec<&'a str> {
        let ancestors = std::iter::successors(Some(region), |region| Some(&self.regions[region.parent?]));
        let mut path: Vec<&str> = ancestors.map(|region| &*region.name).collect();
        path.reverse();
        path
    }

    /// Returns the built-in metrics whose events the window has, the user's, and a rate for each counter.
    pub fn metrics(&self) -> Vec<DerivedMetric> {
        let inputs = MetricInputs {
            counters: &self.counters,
            tick_errors: self.tick_errors(),
            duration_ns: self.duration_ns,
            is_per_cpu: self.is_per_cpu,
        };
        inputs.derive_all(&self.user_metrics)
    }

    /// Returns the errors of the window's user and system time.
    pub fn tick_errors(&self) -> TickErrors {
        let has_run = |process: &&ProcessSummary| {
            counter::counter_value(&process.counters, USER_TIME).is_some()
                && counter::counter_value(&process.counters, "task-clock") != Some(0)
        };
        let readings = if self.is_per_cpu {
            self.counters_by_cpu.len()
        } else {
            self.processes.iter().filter(has_run).count()
        };
        TickErrors::new(&self.counters, readings.max(self.parts.len()))
    }

    /// Returns the kernel's share of the CPU time, as in `about 4%`, or `None` if the ticks are too few to tell.
    pub fn kernel_share(&self) -> Option<String> {
        let formula = Formula::parse_verbatim("100 * system-time / (user-time + system-time)").ok()?;
        let value_of = |name: &str| counter::counter_value(&self.counters, name).map(|ns| ns as f64);
        let share = self.tick_errors().evaluate(&formula, &value_of)?;
        let rounded = share.rounded();
        if share.value == 0.0 || rounded.margin > MAX_KERNEL_SHARE_MARGIN {
            return None;
        }
        Some(if rounded.value == 0.0 {
            format!("under {}%", rounded.margin)
        } else if rounded.margin < 0.1 {
            format!("about {:.1}%", share.value)
        } else {
            format!("about {}%", rounded.value)
        })
    }
}
