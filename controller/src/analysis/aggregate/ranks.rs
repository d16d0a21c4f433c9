//! Builds the summaries of a window's ranks, and the spread of each counter over them.

use std::collections::BTreeMap;

use perftap_common::metric::SYSTEM_TIME;

use super::outliers::find_outliers;
use crate::analysis::model::{
    self, FunctionWeight, ProcessSummary, RankProfile, RankSummary, RankValue, Ranks, Source, Spread,
    StackTables, Unit, Window,
};
use crate::analysis::sum::saturating_sum;
use crate::recording::merge::RankLeaf;
use crate::recording::read::MergedFile;

/// The name under which the ranks' CPU time outside MPI's calls is listed beside the counters.
const WORK_NAME: &str = "cpu-outside-mpi";

/// Returns the ranks, or `None` if no process is one. The window's processes and profile must be built.
pub fn summarize_ranks(window: &Window, files: &[MergedFile]) -> Option<Ranks> {
    let mut by_number: BTreeMap<u32, RankSummary> = BTreeMap::new();
    for process in &window.processes {
        let Some(number) = process.rank else { continue };
        let rank = by_number.entry(number).or_insert_with(|| RankSummary {
            number,
            host: process.host.clone(),
            values: vec![None; window.counters.len()],
            unsampled: process.unsampled.clone(),
            ..RankSummary::default()
        });
        add_process(rank, process, window);
    }
    if by_number.is_empty() {
        return None;
    }

    let tables = &*window.profile.tables;
    let mut has_mpi = false;
    for file in files {
        for (leaf, weight) in &file.samples.all.by_leaf {
            if let Some(rank) = by_number.get_mut(&leaf.rank) {
                has_mpi |= leaf.is_in_mpi;
                add_leaf(&mut rank.all, leaf, *weight, tables);
            }
        }
        for (leaf, weight) in &file.samples.selected.by_leaf {
            if let Some(rank) = by_number.get_mut(&leaf.rank) {
                add_leaf(&mut rank.selected, leaf, *weight, tables);
            }
        }
    }
    let mut ranks: Vec<RankSummary> = by_number.into_values().collect();
    for rank in &mut ranks {
        sum_by_function(&mut rank.all.work);
        sum_by_function(&mut rank.selected.work);
    }
    Some(Ranks {
        expected: files.iter().flat_map(|file| file.contents.ranks.values()).filter_map(|rank| rank.of).max(),
        spread: all_spreads(window, &ranks, has_mpi),
        outliers: find_outliers(&ranks, has_mpi, tables.functions.len()),
        each: ranks,
    })
}

/// Adds a process's counters and its numbers of samples to its rank's.
fn add_process(rank: &mut RankSummary, process: &ProcessSummary, window: &Window) {
    if process.unsampled.is_none() {
        rank.unsampled = None;
    }
    rank.selected.samples += process.samples();
    rank.all.samples += process.all_samples();
    let cpu_ns = model::cpu_ns(&process.counters);
    rank.is_in_ticks |= cpu_ns.is_some() && model::clock_ns(&process.counters).is_none();
    add_if_measured(&mut rank.cpu_ns, cpu_ns);
    if window.sampling.as_ref().is_some_and(|sampling| sampling.source == Ok(Source::PerfUserOnly)) {
        let system_ns = model::counter_value(&process.counters, SYSTEM_TIME).unwrap_or(0);
        rank.unsampled_kernel_ns = rank.unsampled_kernel_ns.saturating_add(system_ns);
    }
    for (sum, counter) in rank.values.iter_mut().zip(&window.counters) {
        add_if_measured(sum, model::counter_value(&process.counters, &counter.name));
    }
}

/// Adds to a sum that stays `None` until one of its terms was measured.
fn add_if_measured(sum: &mut Option<u64>, value: Option<u64>) {
    if let Some(value) = value {
        *sum = Some(sum.unwrap_or(0).saturating_add(value));
    }
}

fn add_leaf(profile: &mut RankProfile, leaf: &RankLeaf, weight: u64, tables: &StackTables) {
    profile.weight = profile.weight.saturating_add(weight);
    if !leaf.is_in_mpi {
        profile.work.push(FunctionWeight { function: tables.own_function(leaf.location), weight });
    }
}

/// Sorts the entries by function, and joins those of the same function.
fn sum_by_function(work: &mut Vec<FunctionWeight>) {
    work.sort_unstable_by_key(|entry| entry.function);
    let join = |entries: &[FunctionWeight]| FunctionWeight {
        function: entries[0].function,
        weight: saturating_sum(entries.iter().map(|entry| entry.weight)),
    };
    *work = work.chunk_by(|a, b| a.function == b.function).map(join).collect();
}

/// Returns the spread of each counter, of the time outside MPI, and of the number of samples.
fn all_spreads(window: &Window, ranks: &[RankSummary], has_mpi: bool) -> Vec<Spread> {
    let mut spreads = Vec::new();
    for (index, counter) in window.counters.iter().enumerate() {
        spreads.extend(spread(&counter.name, counter.unit, ranks, |rank| rank.values[index]));
    }
    if ranks.iter().all(|rank| rank.unsampled.is_none()) {
        if has_mpi {
            let work_ns =
                |rank: &RankSummary| Some((rank.sampled_ns()? as f64 * rank.all.work_share()) as u64);
            spreads.extend(spread(WORK_NAME, Unit::Nanoseconds, ranks, work_ns));
        }
        spreads.extend(spread("samples", Unit::Events, ranks, |rank| Some(rank.all.samples)));
    }
    spreads
}

/// Returns the spread of a value, or `None` unless every rank has it.
fn spread(
    name: &str,
    unit: Unit,
    ranks: &[RankSummary],
    value_of: impl Fn(&RankSummary) -> Option<u64>,
) -> Option<Spread> {
    let with_rank = |rank: &RankSummary| Some(RankValue { value: value_of(rank)?, rank: rank.number });
    let mut values: Vec<RankValue> = ranks.iter().map(with_rank).collect::<Option<_>>()?;
    values.sort_unstable();
    let (min, max) = (*values.first()?, *values.last()?);
    let median = values[(values.len() - 1) / 2].value.midpoint(values[values.len() / 2].value);
    Some(Spread { name: name.into(), unit, min, median, max })
}
