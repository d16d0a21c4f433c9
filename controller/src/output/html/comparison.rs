//! What the page needs of one window to compare it with any other, as `diff` does.
//!
//! A page of 200 windows has too many pairs to hold their diffs. So `controller/page/compare.js` repeats the
//! part of `analysis::diff` that needs both windows, and a test holds its answers to those of `diff --json`.

use std::collections::BTreeSet;

use serde::Serialize;

use super::function_table::FunctionTable;
use super::steps::ByStep;
use crate::analysis::diff::gpu::GpuDiff;
use crate::analysis::diff::{self, Diff};
use crate::analysis::scripts::{self, ScriptIndex};
use crate::analysis::{Unit, Window};
use crate::output::json::ByName;
use crate::output::text::gpu::{QUEUED, fit_place};
use crate::support::units::Estimate;

const PLACE_WIDTH: usize = 100;

/// The figures that a diff lists for one of its windows.
#[derive(Serialize)]
pub struct Figures {
    /// The metrics, and then the counters. A figure that was not measured is left out.
    figures: ByName<Figure>,
    /// The heading and the shares of each table about GPUs. There are none unless both windows have traced some.
    gpu_shares: ByName<ByName<f64>>,
}

#[derive(Serialize)]
struct Figure {
    value: f64,
    margin: f64,
    unit: &'static str,
    /// Whether the value is for each second.
    is_rate: bool,
    /// The most by which chance can make the sides differ, and whether they differ by more. Only a diff of merged
    /// windows knows that.
    #[serde(skip_serializing_if = "Option::is_none")]
    chance: Option<(f64, bool)>,
}

impl Figures {
    pub fn of(diff: &Diff<'_>, side: usize) -> Self {
        let mut figures = ByName::default();
        let chance_of = |name| diff.chances.get(name).map(|chance| (chance.margin, chance.is_significant()));
        for (name, values) in &diff.metrics {
            if let Some(Estimate { value, margin }) = values[side] {
                figures.insert(
                    name,
                    Figure { value, margin, unit: "", is_rate: false, chance: chance_of(name) },
                );
            }
        }
        for counter in &diff.counters {
            if let Some(Estimate { value, margin }) = counter.rates[side] {
                let (unit, is_rate) = (counter.unit.symbol(), counter.unit != Unit::BytesHeld);
                figures.insert(
                    &counter.name,
                    Figure { value, margin, unit, is_rate, chance: chance_of(&counter.name) },
                );
            }
        }
        Self { figures, gpu_shares: diff.gpu.as_ref().map(|gpu| gpu_shares(gpu, side)).unwrap_or_default() }
    }
}

fn gpu_shares(diff: &GpuDiff<'_>, side: usize) -> ByName<ByName<f64>> {
    let mut tables = ByName::<ByName<f64>>::default();
    let mut add = |heading: &str, name: String, shares: [f64; 2]| {
        *tables.0.entry(heading.into()).or_default().0.entry(name).or_default() += shares[side];
    };
    for (name, shares) in diff::gpu::PARTS.into_iter().zip(diff.shares) {
        add("GPU time", name.into(), shares);
    }
    for kernel in &diff.kernels {
        add("kernel", kernel.subject.into(), kernel.shares);
    }
    for cause in &diff.idle_causes {
        let name = cause.subject.as_ref().map_or(QUEUED.into(), |place| fit_place(place, PLACE_WIDTH));
        add("why the GPU was idle, by samples", name, cause.shares);
    }
    for call in &diff.calls {
        add("runtime call, as a share of the window", call.subject.into(), call.shares);
    }
    for wait in &diff.waits {
        add(
            "where the CPU waited, as a share of the window",
            fit_place(&wait.subject, PLACE_WIDTH),
            wait.shares,
        );
    }
    tables
}

/// The part of a diff that the page of `perftap diff` takes as it is.
#[derive(Serialize)]
pub struct PageDiff<'a> {
    functions: Vec<PageChange>,
    warnings: &'a [String],
}

#[derive(Serialize)]
struct PageChange {
    function: u32,
    is_script: bool,
    shares: [f64; 2],
    margin: f64,
}

impl<'a> PageDiff<'a> {
    pub fn of(diff: &'a Diff<'a>, functions: &mut FunctionTable<'a>) -> Self {
        let changes = diff.functions.iter().map(|change| PageChange {
            function: functions.intern(change.function),
            is_script: change.is_script,
            shares: change.shares,
            margin: change.margin,
        });
        Self { functions: changes.collect(), warnings: &diff.warnings }
    }
}

/// What the page computes a diff from.
#[derive(Serialize)]
pub struct DiffInputs {
    /// The number of a function, that of its script function, and its weight in each time slice.
    weights: Vec<(u32, Option<u32>, ByStep)>,
    totals: ByStep,
    effective_samples: u64,
    /// The warnings that the window causes by itself, without the letter that they begin with.
    warnings: Vec<String>,
    /// The numbers of all of its script functions that are Python's.
    python_scripts: BTreeSet<u32>,
    tells_of_python: bool,
    runs_cpython: bool,
    unread_python_share: f64,
}

impl DiffInputs {
    /// `with_itself` compares the window with itself.
    pub fn of<'a>(window: &'a Window, with_itself: &Diff<'_>, functions: &mut FunctionTable<'a>) -> Self {
        let tables = &*window.profile.tables;
        let index = ScriptIndex::new(tables);
        let mut totals = ByStep::default();
        let mut by_function = vec![ByStep::default(); tables.functions.len()];
        for (stack, weight) in &window.weight_by_slice {
            totals.add(stack.slice.into(), *weight);
            for function in index.charged_functions(stack.node) {
                by_function[function].add(stack.slice.into(), *weight);
            }
        }
        // A script function is shown under the same symbol as in the window's own tables.
        let symbols = scripts::symbols(&window.profile);
        let (mut weights, mut python_scripts) = (Vec::new(), BTreeSet::new());
        for ((function, script), by_slice) in tables.functions.iter().zip(&index.by_function).zip(by_function)
        {
            let name = script.map(|script| index.names[script]);
            let script = name.map(|name| functions.intern_script(name));
            python_scripts.extend(function.python().and(script));
            if by_slice.total() > 0 {
                let shown = name.and_then(|name| symbols.get(&name).copied()).unwrap_or(function);
                weights.push((functions.intern(shown), script, by_slice));
            }
        }
        let own_warnings = with_itself.warnings.iter().filter_map(|warning| warning.strip_prefix('A'));
        Self {
            weights,
            totals,
            effective_samples: window.effective_samples(),
            warnings: own_warnings.map(String::from).collect(),
            python_scripts,
            tells_of_python: tables.tells_of_python(),
            runs_cpython: tables.runs_cpython(),
            unread_python_share: window.profile.unread_python_samples() as f64
                / window.profile.samples() as f64,
        }
    }
}
