//! Finds the moments in a window at which other code has taken over, or the job has become busier or idler.
//!
//! The samples are put in bins of time. `phases` divides the bins into phases, and this module names what differs.

mod phases;

use std::ops::Range;

use foldhash::HashMap;

use self::phases::Bins;
use crate::analysis::model::{Change, FrameChoice, ShareShift, StackTables, Window};
use crate::analysis::scripts::ScriptIndex;
use crate::recording::subsample::Subsample;

const MAX_BINS: u64 = 96;
const MIN_BIN_NS: u64 = 30_000_000;
const MIN_SAMPLES_PER_BIN: u64 = 25;

/// A function that has less than this share of the whole window is not followed.
const MIN_FOLLOWED_SHARE: f64 = 0.01;

/// A change is named after the innermost function that has at least this much of the largest function's change.
const MIN_NAMED_PART: f64 = 0.9;

/// The index of a sample's bin, and its weight.
type BinnedSample = (usize, f64);

/// A function whose share is followed over time.
struct Candidate {
    function: usize,
    is_script: bool,
    /// Its mean distance from the root of its stacks.
    depth: f64,
}

pub fn find(window: &Window, subsample: &Subsample, frames: Option<FrameChoice>) -> Vec<Change> {
    let (Some(start_unix_ns), Some(duration_ns)) = (window.start_unix_ns, window.duration_ns) else {
        return Vec::new();
    };
    let samples = &subsample.samples;
    let bin_count =
        MAX_BINS.min(duration_ns / MIN_BIN_NS).min(samples.len() as u64 / MIN_SAMPLES_PER_BIN) as usize;
    if bin_count < 2 * phases::MIN_BINS {
        return Vec::new();
    }
    let bin_ns = duration_ns / bin_count as u64;
    let mut bins =
        Bins { samples: vec![0.0; bin_count], totals: vec![0.0; bin_count], functions: Vec::new() };
    let mut by_node: HashMap<u32, Vec<BinnedSample>> = HashMap::default();
    for sample in samples {
        let bin = ((sample.time_unix_ns.saturating_sub(start_unix_ns) / bin_ns) as usize).min(bin_count - 1);
        bins.samples[bin] += 1.0;
        bins.totals[bin] += sample.weight as f64;
        by_node.entry(sample.node).or_default().push((bin, sample.weight as f64));
    }
    let tables = &*window.profile.tables;
    let candidates = follow_functions(tables, &by_node, frames, &mut bins);

    let is_clock = window.sampled().is_some_and(|sampling| sampling.cpu_ns_per_sample().is_some());
    let division = phases::divide(&bins, is_clock);
    let offset_ns = window.stretch.as_ref().map_or(0, |stretch| stretch.start);
    let time_ns = |bin: usize| {
        offset_ns.saturating_add(if bin == bin_count { duration_ns } else { bin as u64 * bin_ns })
    };
    let prefers_scripts = window.is_python_job || frames == Some(FrameChoice::Script);
    let function_of = |candidate: usize| tables.functions[candidates[candidate].function].clone();
    let mut changes = Vec::new();
    for pair in division.phases.windows(2) {
        let pair = [pair[0].clone(), pair[1].clone()];
        let has_other_activity = is_clock && division.activity_differs(&pair);
        let cores = pair.clone().map(without_edges);
        let cpus = cores.clone().map(|phase| bins.mean_total(&phase) * subsample.scale() / bin_ns as f64);
        let shift_towards = |sign: f64| {
            let mut shifts = Vec::new();
            for index in 0..candidates.len() {
                if let Some(shift) = division.shift(index, &pair).filter(|shift| sign * shift > 0.0) {
                    shifts.push((index, shift.abs()));
                }
            }
            let index = choose(&candidates, shifts, prefers_scripts)?;
            let shares = cores.each_ref().map(|phase| bins.share(index, phase));
            Some(ShareShift { function: function_of(index), shares })
        };
        let busy_in = if has_other_activity {
            let busier = &pair[usize::from(cpus[1] > cpus[0])];
            // Every function that has most of the samples counts alike, so the innermost of them is chosen.
            let with_most = (0..candidates.len()).filter(|index| bins.share(*index, busier) > 0.5);
            choose(&candidates, with_most.map(|index| (index, 1.0)).collect(), prefers_scripts)
        } else {
            None
        };
        changes.push(Change {
            busy_in: busy_in.map(function_of),
            at_ns: time_ns(pair[1].start),
            around_ns: time_ns(pair[0].start)..time_ns(pair[1].end),
            cpus: has_other_activity.then_some(cpus),
            gained: shift_towards(1.0),
            lost: shift_towards(-1.0),
        });
    }
    changes
}

/// Leaves out the first and the last bin of a phase that can spare them, since a change may lie within those.
fn without_edges(phase: Range<usize>) -> Range<usize> {
    if phase.len() > phases::MIN_BINS { phase.start + 1..phase.end - 1 } else { phase }
}

/// Gives `bins` the weights of the functions that matter, each with what it calls, and returns those functions.
fn follow_functions(
    tables: &StackTables,
    by_node: &HashMap<u32, Vec<BinnedSample>>,
    frames: Option<FrameChoice>,
    bins: &mut Bins,
) -> Vec<Candidate> {
    // A script function that is compiled anew gets another symbol, which is no change of behaviour.
    let scripts = ScriptIndex::new(tables);
    let mut first_symbols = vec![None; scripts.names.len()];
    let mut stands_for = Vec::with_capacity(tables.functions.len());
    for (function, script) in scripts.by_function.iter().enumerate() {
        let is_shown = match frames {
            Some(FrameChoice::Script) => script.is_some(),
            Some(FrameChoice::Native) => script.is_none(),
            _ => true,
        };
        let symbol = script.map_or(function, |script| *first_symbols[script].get_or_insert(function));
        // How many samples go without their names depends on the machine's load, and not on the job.
        let is_placeholder = tables.functions[function].name.starts_with('[');
        stands_for.push((is_shown && !is_placeholder).then_some(symbol));
    }

    // This calls `visit` once for each function on each stack, with the function's depth and the stack's samples.
    let for_each_function = |visit: &mut dyn FnMut(usize, usize, &[BinnedSample])| {
        let (mut last_node, mut stack) = (vec![u32::MAX; tables.functions.len()], Vec::new());
        for (node, samples) in by_node {
            stack.clear();
            stack.extend(
                tables
                    .code_locations(*node)
                    .filter_map(|location| stands_for[location.frames.last()?.function]),
            );
            for (depth, &function) in stack.iter().rev().enumerate() {
                if std::mem::replace(&mut last_node[function], *node) != *node {
                    visit(function, depth, samples);
                }
            }
        }
    };
    let mut sums = vec![[0; 2]; tables.functions.len()];
    for_each_function(&mut |function, depth, samples| {
        sums[function] = [sums[function][0] + samples.len(), sums[function][1] + depth * samples.len()];
    });
    let least_samples = MIN_FOLLOWED_SHARE * bins.samples.iter().sum::<f64>();
    let (mut candidates, mut indices) = (Vec::new(), vec![None; sums.len()]);
    for (function, [samples, depths]) in sums.into_iter().enumerate() {
        if samples as f64 >= least_samples {
            indices[function] = Some(candidates.len());
            let is_script = scripts.by_function[function].is_some();
            candidates.push(Candidate { function, is_script, depth: depths as f64 / samples as f64 });
        }
    }
    bins.functions = vec![vec![0.0; bins.totals.len()]; candidates.len()];
    for_each_function(&mut |function, _, samples| {
        if let Some(index) = indices[function] {
            for (bin, weight) in samples {
                bins.functions[index][*bin] += weight;
            }
        }
    });
    // The job's own functions say more than the kernel's below them.
    for candidate in
        candidates.iter_mut().filter(|candidate| tables.functions[candidate.function].is_in_kernel())
    {
        candidate.depth -= f64::from(u16::MAX);
    }
    candidates
}

/// Returns the index of the function after which to name a change, given the indices and the sizes of some shifts.
fn choose(candidates: &[Candidate], mut shifts: Vec<(usize, f64)>, prefers_scripts: bool) -> Option<usize> {
    if prefers_scripts && shifts.iter().any(|(index, _)| candidates[*index].is_script) {
        shifts.retain(|(index, _)| candidates[*index].is_script);
    }
    let largest = shifts.iter().map(|(_, shift)| *shift).fold(0.0, f64::max);
    let near_largest =
        shifts.iter().filter(|(_, shift)| *shift >= MIN_NAMED_PART * largest).map(|(index, _)| *index);
    near_largest.max_by(|one, other| candidates[*one].depth.total_cmp(&candidates[*other].depth))
}
