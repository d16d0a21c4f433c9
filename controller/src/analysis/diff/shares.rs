//! Matches the functions of two windows, and compares their shares of the samples.

use std::collections::BTreeMap;

use super::moved_functions::Moves;
use super::scatter::{self, Judge, Scatter};
use super::statistics::{self, SliceWeights};
use crate::analysis::model::{Function, FunctionKind, Window};
use crate::analysis::scripts::{self, ScriptIndex, ScriptName};
use crate::analysis::trends::shares::PartShares;
use crate::recording::merge::{StackInSlice, TIME_SLICES};

/// The probability that two windows of the same behaviour show any significant change at all.
pub const FALSE_ALARM_RATE: f64 = 0.01;

const NO_WEIGHTS: SliceWeights = [0.0; TIME_SLICES];

/// One function's share of the samples in both windows.
pub struct ShareChange<'a> {
    pub function: &'a Function,
    /// A script function's shares include the native code that it calls, which is also listed by itself.
    pub is_script: bool,
    /// The shares, from 0 to 1.
    pub shares: [f64; 2],
    /// The change is known to within this much either way.
    pub margin: f64,
}

impl ShareChange<'_> {
    /// Returns B's share minus A's.
    pub fn change(&self) -> f64 {
        self.shares[1] - self.shares[0]
    }

    pub fn is_significant(&self) -> bool {
        self.change().abs() > self.margin
    }
}

/// What a function is matched by. A script function may have been compiled differently in each window.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum MatchKey<'a> {
    Native((&'a str, &'a str)),
    Script(ScriptName<'a>),
}

/// The weights of the functions that have one [`MatchKey`].
struct MatchedFunction<'a> {
    /// The function that is shown for all of them. It is B's if B has one.
    shown: &'a Function,
    weights: [SliceWeights; 2],
    /// Its shares in the windows that have been merged on each side.
    scatter: [Scatter; 2],
}

type MatchedFunctions<'a> = BTreeMap<MatchKey<'a>, MatchedFunction<'a>>;

/// Returns the change of each function's share, the largest first. Both windows must have samples.
pub fn compare_functions<'a>(windows: [&'a Window; 2], moves: &Moves<'a>) -> Vec<ShareChange<'a>> {
    let mut matched = MatchedFunctions::new();
    let sides = [0, 1].map(|side| add_window(&mut matched, side, windows[side], &moves.functions));
    let totals = sides.map(|side| side.totals);
    let samples = windows.map(|window| window.effective_samples() as f64);
    // The margins are widened for the number of functions that are compared, by Bonferroni's correction.
    let sigmas = statistics::normal_quantile(FALSE_ALARM_RATE / matched.len() as f64);
    let mut judge =
        scatter::has_enough_windows(windows).then(|| Judge::new(FALSE_ALARM_RATE / matched.len() as f64));
    let mut changes = Vec::new();
    for (key, MatchedFunction { shown, weights, scatter }) in matched {
        let scatter = [0, 1].map(|side| scatter[side].padded_to(sides[side].sampled_windows));
        let between_windows = judge.as_mut().and_then(|judge| judge.margin(scatter));
        let [a, b] = [0, 1]
            .map(|side| statistics::estimate_share(&weights[side], &totals[side], samples[side], sigmas));
        changes.push(ShareChange {
            function: shown,
            is_script: matches!(key, MatchKey::Script(_)),
            shares: [a.value, b.value],
            margin: a.margin.hypot(b.margin).max(between_windows.unwrap_or(0.0)),
        });
    }
    if has_python_in_only_one(windows) {
        changes.retain(|change| !change.function.is_of_python());
    }
    allow_for_unread_python(&mut changes);
    changes.sort_by(|a, b| b.change().abs().total_cmp(&a.change().abs()));
    changes
}

/// Whether both windows ran CPython, but only one tells of its functions, as when an older perftap took the other.
pub fn has_python_in_only_one(windows: [&Window; 2]) -> bool {
    let [a, b] = windows.map(|window| &window.profile.tables);
    a.tells_of_python() != b.tells_of_python() && a.runs_cpython() && b.runs_cpython()
}

/// Widens the margins of Python's functions by the change that comes from more of their samples going unread in
/// one window, as on a busier machine. The unread samples themselves never count as a significant change.
fn allow_for_unread_python(changes: &mut [ShareChange<'_>]) {
    let is_unread = |change: &ShareChange<'_>| change.function.kind == FunctionKind::UnreadPython;
    let Some(unread_change) =
        changes.iter().find(|change| is_unread(change)).map(|change| change.change().abs())
    else {
        return;
    };
    let python = || changes.iter().filter(|change| change.function.python().is_some());
    let read_shares = [0, 1].map(|side| python().map(|change| change.shares[side]).sum::<f64>());
    for change in changes {
        if is_unread(change) {
            change.margin += unread_change;
        } else if change.function.python().is_some() {
            // A side with no read samples gives NaN, which `max` ignores.
            let part_of_read = (change.shares[0] / read_shares[0]).max(change.shares[1] / read_shares[1]);
            change.margin += part_of_read * unread_change;
        }
    }
}

#[derive(Clone, Copy)]
struct SideTotals {
    totals: SliceWeights,
    sampled_windows: usize,
}

/// Adds the weights of a window's functions to that `side` of `matched`.
fn add_window<'a>(
    matched: &mut MatchedFunctions<'a>,
    side: usize,
    window: &'a Window,
    moved: &BTreeMap<ScriptName<'a>, ScriptName<'a>>,
) -> SideTotals {
    let key_of_script = |name: ScriptName<'a>| MatchKey::Script(moved.get(&name).copied().unwrap_or(name));
    let tables = &*window.profile.tables;
    let script_index = ScriptIndex::new(tables);
    let mut totals = NO_WEIGHTS;
    let mut weights_by_function = vec![NO_WEIGHTS; tables.functions.len()];
    // Many merged windows are read without their time slices, since their scatter says more.
    let whole = window.profile.stacks.iter().filter(|_| window.weight_by_slice.is_empty());
    let whole = whole.map(|(stack, amount)| (stack.node, 0, amount.weight));
    let sliced = window
        .weight_by_slice
        .iter()
        .map(|&(StackInSlice { node, slice, .. }, weight)| (node, slice, weight));
    for (node, slice, weight) in sliced.chain(whole) {
        let (slice, weight) = (usize::from(slice), weight as f64);
        totals[slice] += weight;
        for function in script_index.charged_functions(node) {
            weights_by_function[function][slice] += weight;
        }
    }
    let (scatters, sampled_windows) = scatter_of_functions(window);
    for (index, weights) in weights_by_function.into_iter().enumerate() {
        if weights == NO_WEIGHTS {
            continue;
        }
        let function = &tables.functions[index];
        let key = match script_index.by_function[index] {
            Some(script) => key_of_script(script_index.names[script]),
            None => MatchKey::Native(function.identity()),
        };
        let entry = matched.entry(key).or_insert(MatchedFunction {
            shown: function,
            weights: [NO_WEIGHTS; 2],
            scatter: Default::default(),
        });
        entry.shown = function;
        entry.scatter[side] = scatters.get(index).copied().unwrap_or_default();
        for (sum, weight) in entry.weights[side].iter_mut().zip(weights) {
            *sum += weight;
        }
    }
    // A script function is shown under the same symbol as in the window's own report.
    for script in scripts::functions(&window.profile) {
        if let Some(entry) = matched.get_mut(&key_of_script(script.name)) {
            entry.shown = script.symbol;
        }
    }
    SideTotals { totals, sampled_windows }
}

/// Returns the scatter of each function's shares that are not 0, and the number of windows that have samples.
fn scatter_of_functions(window: &Window) -> (Vec<Scatter>, usize) {
    if window.parts.is_empty() {
        return (Vec::new(), 1);
    }
    let shares = PartShares::new(window);
    let (mut scatters, mut sampled_windows) = (vec![Scatter::default(); shares.functions.len()], 0);
    for part in &window.parts {
        let of_part = shares.of(part);
        sampled_windows += usize::from(!of_part.is_empty());
        for (function, share) in of_part {
            scatters[function].add(share);
        }
    }
    (shares.indices.iter().map(|index| scatters[*index]).collect(), sampled_windows)
}
