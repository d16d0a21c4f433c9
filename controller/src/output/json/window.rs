//! One window in the JSON.

use perftap_common::recording::WindowNumber;
use serde::Serialize;

use super::availability::Availability;
use super::by_name::ByName;
use super::counter::{CounterJson, CountersJson, SeriesJson};
use super::dump::DumpJson;
use super::functions::{
    BlockedFunctionJson, CallersAndCalleesJson, FunctionJson, ScriptFunctionJson, ScriptLineJson,
    SourceLineJson, StackJson,
};
use super::gpu::{GpuFiguresJson, GpuJson};
use super::moments::{ChangeJson, StretchJson, merged_numbers};
use super::overview::OverviewJson;
use super::process::ProcessJson;
use super::ranks::RanksJson;
use super::region::RegionJson;
use super::unnamed::UnnamedModuleJson;
use super::unsampled::UnsampledJson;
use crate::analysis::{Function, Rate, Source, TimeKind, Window, trends};

/// The trends of merged windows follow this many functions.
const TREND_FUNCTIONS: usize = 20;

#[derive(Serialize)]
pub struct WindowJson<'a> {
    #[serde(flatten)]
    pub summary: WindowSummaryJson<'a>,
    pub functions: Vec<FunctionJson<'a>>,
    pub script_functions: Vec<ScriptFunctionJson<'a>>,
    pub script_lines: Vec<ScriptLineJson<'a>>,
    pub lines: Vec<SourceLineJson<'a>>,
    pub unnamed: Vec<UnnamedModuleJson<'a>>,
    pub processes: Vec<ProcessJson<'a>>,
    /// The counters of each CPU. Only a per-CPU window has any.
    pub cpus: Vec<CpuCountersJson<'a>>,
    pub cpu_samples: Vec<CpuSamplesJson>,
    pub series: Vec<SeriesJson<'a>>,
    pub regions: Vec<RegionJson<'a>>,
    pub ranks: Option<RanksJson<'a>>,
    pub unsampled: Vec<UnsampledJson<'a>>,
    pub blocked_in: Vec<BlockedFunctionJson<'a>>,
    /// The part of `blocked-time` that is in no stack. It is present if that was measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    blocked_without_stack_ns: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    wall: Option<WallJson>,
    gpu: Option<GpuJson<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    gpu_figures: Vec<GpuFiguresJson<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dump: Option<DumpJson<'a>>,
    /// Only merged windows have this.
    #[serde(skip_serializing_if = "Option::is_none")]
    overview: Option<OverviewJson>,
    #[serde(flatten)]
    pub extra: Option<ExtraField<'a>>,
}

/// A last field of a window, which only some commands print. The variant's name is the field's name.
#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ExtraField<'a> {
    /// `report -f` adds this field. It is null in a window that has no such function.
    Function(Option<CallersAndCalleesJson<'a>>),
    /// `export --format json` adds this field.
    Stacks(Vec<StackJson<'a>>),
}

/// What the shares are of, with `--wall`.
#[derive(Serialize)]
struct WallJson {
    time_ns: u64,
    idle_ns: u64,
}

#[derive(Serialize)]
pub struct CpuCountersJson<'a> {
    pub cpu: u32,
    pub counters: CountersJson<'a>,
}

#[derive(Serialize)]
pub struct CpuSamplesJson {
    cpu: u32,
    samples: u64,
}

impl<'a> WindowJson<'a> {
    pub fn of(window: &'a Window) -> Self {
        let profile = &window.profile;
        let has_samples = window.all_samples() > 0;
        let cpus = window
            .counters_by_cpu
            .iter()
            .map(|(cpu, counters)| CpuCountersJson { cpu: *cpu, counters: CounterJson::by_name(counters) });
        Self {
            summary: WindowSummaryJson::of(window),
            functions: FunctionJson::all(profile),
            script_functions: ScriptFunctionJson::all(profile),
            script_lines: ScriptLineJson::all(profile),
            lines: SourceLineJson::all(profile),
            unnamed: UnnamedModuleJson::all(profile),
            processes: window
                .processes
                .iter()
                .map(|process| ProcessJson::of(process, has_samples, window.has_mixed_rates()))
                .collect(),
            cpus: cpus.collect(),
            cpu_samples: window
                .samples_by_cpu
                .iter()
                .map(|(&cpu, amount)| CpuSamplesJson { cpu, samples: amount.samples })
                .collect(),
            series: window.series.iter().map(SeriesJson::of).collect(),
            regions: window
                .regions
                .iter()
                .map(|region| RegionJson::of(region, window, has_samples))
                .collect(),
            ranks: window.ranks.as_ref().map(|ranks| RanksJson::of(ranks, &profile.tables.functions)),
            unsampled: window.unsampled.iter().map(UnsampledJson::of).collect(),
            blocked_in: BlockedFunctionJson::all(&window.blocked),
            blocked_without_stack_ns: window
                .has_off_cpu_time()
                .then(|| window.blocked.weight_in(Function::NO_STACK)),
            wall: match window.time_kind() {
                Some(TimeKind::Wall { idle_ns }) => Some(WallJson { time_ns: profile.weight(), idle_ns }),
                _ => None,
            },
            gpu: GpuJson::of(window, None),
            gpu_figures: window.gpu_figures.iter().map(GpuFiguresJson::of).collect(),
            dump: window.dump.as_ref().map(DumpJson::of),
            overview: (!window.parts.is_empty())
                .then(|| OverviewJson::new(window, trends::find(window, TREND_FUNCTIONS))),
            extra: None,
        }
    }
}

/// The fields of a window whose size does not grow with the size of the job. The HTML page has these too.
#[derive(Serialize)]
pub struct WindowSummaryJson<'a> {
    pub index: WindowNumber,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    merged: Vec<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stretch: Option<StretchJson>,
    pub label: Option<&'a str>,
    pub start_unix_ns: Option<u64>,
    pub duration_ns: Option<u64>,
    pub start_skew_ns: Option<u64>,
    /// The largest possible error of `start_skew_ns`, if the clocks of the hosts were compared.
    pub start_skew_doubt_ns: Option<u64>,
    pub stop_skew_ns: Option<u64>,
    pub complete: bool,
    pub process_count: u64,
    pub thread_count: u64,
    /// The trigger that opened the window, if a trigger did.
    pub trigger: Option<&'a str>,
    pub filter: Option<&'a str>,
    pub counters: CountersJson<'a>,
    pub metrics: ByName<Option<f64>>,
    /// The approximate error of each metric that is not exact.
    pub metric_margins: ByName<f64>,
    /// The metrics that are estimates, because some of their counters were multiplexed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub scaled_metrics: Vec<String>,
    pub formulas: ByName<String>,
    pub samples: SamplesJson<'a>,
    changes: Vec<ChangeJson<'a>>,
    pub agent_cpu_ns: Option<u64>,
    pub warnings: &'a [String],
}

impl<'a> WindowSummaryJson<'a> {
    pub fn of(window: &'a Window) -> Self {
        let mut metrics = ByName::default();
        let mut metric_margins = ByName::default();
        let mut scaled_metrics = Vec::new();
        let mut formulas = ByName::default();
        // `cpus` comes first, and is present even if it could not be derived.
        metrics.insert("cpus", None);
        for metric in window.metrics() {
            metrics.insert(&metric.name, metric.value.map(|estimate| estimate.value));
            if let Some(estimate) = metric.value.filter(|estimate| !estimate.is_exact()) {
                metric_margins.insert(&metric.name, estimate.margin);
            }
            if metric.is_scaled {
                scaled_metrics.push(metric.name.clone());
            }
            formulas.insert(&metric.name, metric.formula);
        }
        Self {
            index: window.number,
            merged: merged_numbers(window),
            stretch: StretchJson::of(window),
            label: window.label.as_deref(),
            start_unix_ns: window.start_unix_ns,
            duration_ns: window.duration_ns,
            start_skew_ns: window.start_skew_ns,
            start_skew_doubt_ns: window.skew_uncertainty_ns,
            stop_skew_ns: window.stop_skew_ns,
            complete: window.is_complete,
            process_count: window.process_count,
            thread_count: window.thread_count,
            trigger: window.cause.as_deref(),
            filter: window.filter.as_deref(),
            counters: CounterJson::by_name(&window.counters),
            metrics,
            metric_margins,
            scaled_metrics,
            formulas,
            samples: SamplesJson::of(window),
            changes: window.changes.iter().map(ChangeJson::of).collect(),
            agent_cpu_ns: window.duration_ns.is_some().then_some(window.agent_cpu_ns),
            warnings: &window.warnings,
        }
    }
}

/// How many samples a window has, and how they were taken.
#[derive(Serialize)]
pub struct SamplesJson<'a> {
    pub count: u64,
    /// The number of samples whose stack is not truncated.
    pub whole: u64,
    /// The number of samples whose stack has guessed frames.
    guessed: u64,
    /// The number of samples of a thread that ran Python, but whose Python frames are not known.
    python_not_read: u64,
    pub lost: u64,
    pub status: Availability,
    /// The number of samples that the filter left out.
    filtered: u64,
    #[serde(flatten)]
    sampling: Option<SamplingJson<'a>>,
}

/// The fields of `samples` that are present only if samples were asked for.
#[derive(Serialize)]
struct SamplingJson<'a> {
    event: &'a str,
    #[serde(flatten)]
    rate: RateField,
    /// The frequencies of the window's processes, if they differ. `rate` is then the highest.
    #[serde(skip_serializing_if = "<[u64]>::is_empty")]
    frequencies: &'a [u64],
    #[serde(skip_serializing_if = "Option::is_none")]
    user_only: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    why: Option<&'a str>,
}

/// The field that gives the sampling rate. The variant's name is the field's name.
#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum RateField {
    Frequency(u64),
    Period(u64),
}

impl<'a> SamplesJson<'a> {
    fn of(window: &'a Window) -> Self {
        let profile = window.cpu_profile();
        let count = profile.samples();
        let status = match window.sampling.as_ref().map(|sampling| &sampling.source) {
            None => Availability::Off,
            Some(Ok(_)) => Availability::Ok,
            Some(Err(missing)) => Availability::of_missing(missing),
        };
        let sampling = window.sampling.as_ref().map(|sampling| SamplingJson {
            event: &sampling.event,
            rate: match sampling.rate {
                Rate::Hertz(hertz) => RateField::Frequency(hertz),
                Rate::Period(period) => RateField::Period(period),
            },
            frequencies: &sampling.mixed_hertz,
            user_only: sampling.source.as_ref().ok().map(|source| *source == Source::PerfUserOnly),
            why: sampling.source.as_ref().err().map(|missing| missing.why.as_str()),
        });
        Self {
            count,
            whole: profile.whole_samples(),
            guessed: profile.guessed_samples(),
            python_not_read: profile.unread_python_samples(),
            lost: window.lost_samples,
            status,
            filtered: window.all_samples() - count,
            sampling,
        }
    }
}
