//! The document that `diff --json` prints. The two windows are called A and B.

use perftap_common::recording::WindowNumber;
use serde::Serialize;

use super::availability::Availability;
use super::by_name::ByName;
use super::gpu::GpuHostChangesJson;
use super::moments::{StretchJson, merged_numbers};
use super::schema::SCHEMA;
use crate::analysis::Window;
use crate::analysis::diff::gpu::{self, GpuDiff, TimeChange};
use crate::analysis::diff::{Chance, CounterChange, Diff, ShareChange};
use crate::support::units::Estimate;

#[derive(Serialize)]
pub struct DiffJson<'a> {
    schema: u32,
    a: ComparedWindowJson<'a>,
    b: ComparedWindowJson<'a>,
    filter: Option<&'a str>,
    counters: ByName<CounterChangeJson>,
    metrics: ByName<MetricChangeJson>,
    /// The functions, with the largest change first.
    pub functions: Vec<FunctionChangeJson<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<GpuDiffJson<'a>>,
    warnings: &'a [String],
}

impl<'a> DiffJson<'a> {
    pub fn of(diff: &'a Diff<'_>) -> Self {
        let [a, b] = diff.windows;
        let chance_of = |name: &str| diff.chances.get(name).copied().map(ChanceJson::of);
        let counters = diff
            .counters
            .iter()
            .map(|change| (change.name.clone(), CounterChangeJson::of(change, chance_of(&change.name))));
        let metrics = diff
            .metrics
            .iter()
            .map(|(name, values)| (name.clone(), MetricChangeJson::of(*values, chance_of(name))));
        Self {
            schema: SCHEMA,
            a: ComparedWindowJson::of(a),
            b: ComparedWindowJson::of(b),
            filter: a.filter.as_deref(),
            counters: counters.collect(),
            metrics: metrics.collect(),
            functions: diff.functions.iter().map(FunctionChangeJson::of).collect(),
            gpu: diff.gpu.as_ref().map(GpuDiffJson::of),
            warnings: &diff.warnings,
        }
    }
}

#[derive(Serialize)]
struct ComparedWindowJson<'a> {
    session: &'a str,
    index: WindowNumber,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    merged: Vec<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stretch: Option<StretchJson>,
    label: Option<&'a str>,
    duration_ns: Option<u64>,
    samples: u64,
    samples_status: Availability,
}

impl<'a> ComparedWindowJson<'a> {
    fn of(window: &'a Window) -> Self {
        Self {
            session: &window.session,
            index: window.number,
            merged: merged_numbers(window),
            stretch: StretchJson::of(window),
            label: window.label.as_deref(),
            duration_ns: window.duration_ns,
            samples: window.cpu_profile().samples(),
            samples_status: Availability::of_samples(&window.sample_count()),
        }
    }
}

/// A counter's totals and its rates per second in both windows, and B's rate divided by A's.
#[derive(Serialize)]
struct CounterChangeJson {
    a: Option<u64>,
    b: Option<u64>,
    rate_a: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rate_a_margin: Option<f64>,
    rate_b: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rate_b_margin: Option<f64>,
    ratio: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ratio_margin: Option<f64>,
    #[serde(flatten)]
    chance: Option<ChanceJson>,
}

impl CounterChangeJson {
    fn of(change: &CounterChange, chance: Option<ChanceJson>) -> Self {
        let ([a, b], [rate_a, rate_b]) = (change.values, change.rates);
        Self {
            a,
            b,
            rate_a: rounded_value(rate_a),
            rate_a_margin: rounded_margin(rate_a),
            rate_b: rounded_value(rate_b),
            rate_b_margin: rounded_margin(rate_b),
            ratio: rounded_value(change.ratio()),
            ratio_margin: rounded_margin(change.ratio()),
            chance,
        }
    }
}

#[derive(Serialize)]
struct MetricChangeJson {
    a: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    a_margin: Option<f64>,
    b: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    b_margin: Option<f64>,
    #[serde(flatten)]
    chance: Option<ChanceJson>,
}

impl MetricChangeJson {
    fn of([a, b]: [Option<Estimate>; 2], chance: Option<ChanceJson>) -> Self {
        Self {
            a: rounded_value(a),
            a_margin: rounded_margin(a),
            b: rounded_value(b),
            b_margin: rounded_margin(b),
            chance,
        }
    }
}

/// The fields of a counter or a metric that has been judged by the scatter between merged windows.
#[derive(Serialize)]
struct ChanceJson {
    significant: bool,
    /// The mean of B's windows minus that of A's, and its confidence interval.
    change: f64,
    interval: [f64; 2],
}

impl ChanceJson {
    fn of(chance @ Chance { change, margin }: Chance) -> Self {
        Self { significant: chance.is_significant(), change, interval: [change - margin, change + margin] }
    }
}

fn rounded_value(estimate: Option<Estimate>) -> Option<f64> {
    estimate.map(|estimate| estimate.rounded().value)
}

/// Returns `None` for an exact figure, which has no `*_margin` field.
fn rounded_margin(estimate: Option<Estimate>) -> Option<f64> {
    estimate.filter(|estimate| !estimate.is_exact()).map(|estimate| estimate.rounded().margin)
}

/// The change in a function's share of the samples.
#[derive(Serialize)]
pub struct FunctionChangeJson<'a> {
    name: &'a str,
    module: &'a str,
    /// Whether this is a script function, whose share includes the native code that it calls.
    script: bool,
    share_a: f64,
    share_b: f64,
    pub significant: bool,
    change: f64,
    /// The confidence interval of `change`.
    interval: [f64; 2],
}

impl<'a> FunctionChangeJson<'a> {
    fn of(share_change: &'a ShareChange<'_>) -> Self {
        let [share_a, share_b] = share_change.shares;
        let change = share_change.change();
        Self {
            name: &share_change.function.name,
            module: &share_change.function.module,
            script: share_change.is_script,
            share_a,
            share_b,
            significant: share_change.is_significant(),
            change,
            interval: [change - share_change.margin, change + share_change.margin],
        }
    }
}

/// Every share is of the time of all of a window's devices.
#[derive(Serialize)]
pub struct GpuDiffJson<'a> {
    shares: ByName<SharesJson>,
    pub kernels: Vec<KernelChangeJson<'a>>,
    #[serde(flatten)]
    host: GpuHostChangesJson<'a>,
}

#[derive(Serialize)]
struct SharesJson {
    a: f64,
    b: f64,
}

#[derive(Serialize)]
pub struct KernelChangeJson<'a> {
    name: &'a str,
    calls_a: u64,
    calls_b: u64,
    time_ns_a: u64,
    time_ns_b: u64,
    share_a: f64,
    share_b: f64,
}

impl<'a> GpuDiffJson<'a> {
    fn of(diff: &GpuDiff<'a>) -> Self {
        let of_kernel = |change: &TimeChange<&'a str>| {
            let TimeChange {
                subject: name,
                calls: [calls_a, calls_b],
                time_ns: [time_ns_a, time_ns_b],
                shares: [share_a, share_b],
            } = *change;
            KernelChangeJson { name, calls_a, calls_b, time_ns_a, time_ns_b, share_a, share_b }
        };
        Self {
            shares: gpu::PARTS
                .into_iter()
                .zip(diff.shares)
                .map(|(name, [a, b])| (name.to_owned(), SharesJson { a, b }))
                .collect(),
            kernels: diff.kernels.iter().map(of_kernel).collect(),
            host: GpuHostChangesJson::of(diff),
        }
    }
}
