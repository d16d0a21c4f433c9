//! Builds the summaries of a window's ranks, and the spread of each counter over them.

use std::collections::BTreeMap;

use perftap_common::metric::SYSTEM_TIME;

use super::off_cpu_outliers::find_off_cpu_outliers;
use super::outliers::find_outliers;
use crate::analysis::model::{
    self, Function, FunctionWeight, LocationKind, Outlier, OutlierMeasure, ProcessSummary, RankProfile,
    RankSummary, RankValue, Ranks, Source, Spread, StackTables, Unit, WaitingCall, Window,
};
use crate::analysis::waiting::libraries::ParallelLibrary;
use crate::analysis::waiting::parallel::{self, ParallelWait};
use crate::analysis::waiting::site::Site;
use crate::recording::merge::RankWeight;
use crate::recording::read::MergedFile;
use crate::support::sum::{add_to, saturating_sum};

/// The name under which the ranks' CPU time outside the waits of parallel libraries is listed beside the counters.
const WORK_NAME: &str = "cpu-outside-mpi";

/// Returns the ranks, or `None` if no process is one. The window's processes and profile must be built.
pub fn summarize_ranks(window: &Window, files: &[MergedFile], blames_python: bool) -> Option<Ranks> {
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
    let waits = parallel::by_node(tables);
    let blamed = blamed_functions(tables, blames_python);
    let mut calls: BTreeMap<&str, CallSums> = BTreeMap::new();
    let mut measure = OutlierMeasure::Cpu;
    for file in files.iter().map(|file| &file.samples) {
        for entry in &file.all_by_rank {
            let Some(rank) = by_number.get_mut(&entry.rank) else { continue };
            let wait = waits[entry.node as usize];
            add_weight(&mut rank.all, wait.is_none().then_some(blamed[entry.node as usize]), entry.weight);
            let Some(ParallelWait { library, name }) = wait else { continue };
            add_to(calls.entry(name).or_default().weights.entry(entry.rank).or_default(), entry.weight);
            if library != ParallelLibrary::OpenMp {
                add_to(&mut rank.waiting_weight, entry.weight);
            }
            let is_only_mpi = library == ParallelLibrary::Mpi && measure != OutlierMeasure::CpuOutsideWaits;
            measure =
                if is_only_mpi { OutlierMeasure::CpuOutsideMpi } else { OutlierMeasure::CpuOutsideWaits };
        }
        for entry in file.selected_by_rank.as_ref().unwrap_or(&file.all_by_rank) {
            if let Some(rank) = by_number.get_mut(&entry.rank) {
                let node = entry.node as usize;
                add_weight(&mut rank.selected, waits[node].is_none().then_some(blamed[node]), entry.weight);
            }
        }
        for &RankWeight { rank, node, weight } in &file.blocked_by_rank {
            let Some(rank) = by_number.get_mut(&rank) else { continue };
            match waits[node as usize] {
                Some(ParallelWait { library, name }) => {
                    add_to(&mut calls.entry(name).or_default().blocked_ns, weight);
                    if library != ParallelLibrary::OpenMp {
                        add_to(&mut rank.waiting_blocked_ns, weight);
                    }
                }
                None => rank.blocked.extend(
                    blocking_caller(tables, node).map(|function| FunctionWeight { function, weight }),
                ),
            }
        }
    }
    let mut ranks: Vec<RankSummary> = by_number.into_values().collect();
    for rank in &mut ranks {
        sum_by_function(&mut rank.all.work);
        sum_by_function(&mut rank.selected.work);
        sum_by_function(&mut rank.blocked);
    }
    Some(Ranks {
        expected: files.iter().flat_map(|file| file.contents.ranks.values()).filter_map(|rank| rank.of).max(),
        spread: all_spreads(window, &ranks, measure != OutlierMeasure::Cpu),
        outliers: find_all_outliers(window, &ranks, measure),
        waits: summarize_calls(window, &ranks, calls),
        each: ranks,
    })
}

/// Returns the ranks that were slow off the CPU, and then those whose work differs. A rank that is both is listed
/// once: for its work if it has done more, and otherwise for its time off the CPU.
fn find_all_outliers(window: &Window, ranks: &[RankSummary], measure: OutlierMeasure) -> Vec<Outlier> {
    let mut off_cpu = find_off_cpu_outliers(window, ranks);
    let mut of_work = find_outliers(ranks, measure, window.profile.tables.functions.len());
    off_cpu.retain(|outlier| !of_work.iter().any(|other| other.rank == outlier.rank && other.ratio > 1.0));
    of_work.retain(|outlier| !off_cpu.iter().any(|other| other.rank == outlier.rank));
    off_cpu.extend(of_work);
    off_cpu
}

/// The time in one call of a parallel library.
#[derive(Default)]
struct CallSums {
    /// These are by rank.
    weights: BTreeMap<u32, u64>,
    blocked_ns: u64,
}

fn summarize_calls(
    window: &Window,
    ranks: &[RankSummary],
    calls: BTreeMap<&str, CallSums>,
) -> Vec<WaitingCall> {
    let total_weight = saturating_sum(ranks.iter().map(|rank| rank.all.weight)).max(1) as f64;
    let mut summaries = Vec::new();
    for (name, CallSums { weights, blocked_ns }) in calls {
        let thousandths = ranks.iter().filter(|rank| rank.unsampled.is_none()).map(|rank| {
            let share =
                weights.get(&rank.number).copied().unwrap_or(0) as f64 / rank.all.weight.max(1) as f64;
            RankValue { value: (1000.0 * share).round() as u64, rank: rank.number }
        });
        summaries.push(WaitingCall {
            name: name.into(),
            share: saturating_sum(weights.values().copied()) as f64 / total_weight,
            min: thousandths.clone().min().unwrap_or_default(),
            max: thousandths.max().unwrap_or_default(),
            blocked_ns: window.has_off_cpu_time().then_some(blocked_ns),
        });
    }
    let cpu_ns = saturating_sum(ranks.iter().filter_map(RankSummary::sampled_ns)).max(1) as f64;
    let time_ns = |call: &WaitingCall| call.share * cpu_ns + call.blocked_ns.unwrap_or(0) as f64;
    summaries.sort_by(|a, b| time_ns(b).total_cmp(&time_ns(a)));
    summaries
}

/// Returns the function that a sample in each node counts for: its innermost Python function if `blames_python`,
/// or else the one whose machine code it is in.
fn blamed_functions(tables: &StackTables, blames_python: bool) -> Vec<usize> {
    let mut python_locations: Vec<Option<u32>> = Vec::with_capacity(tables.nodes.len());
    let kind_of = |location: u32| tables.locations[location as usize].kind;
    for node in &tables.nodes {
        let of_caller = python_locations.get(node.caller as usize).copied().flatten();
        let is_python = match kind_of(node.location) {
            // A trampoline tells the function even where the interpreter's frames were not read.
            LocationKind::UnreadPython => of_caller.map(kind_of) != Some(LocationKind::PythonTrampoline),
            _ => tables.locations[node.location as usize].is_python(),
        };
        python_locations.push(if is_python && blames_python { Some(node.location) } else { of_caller });
    }
    let locations =
        tables.nodes.iter().zip(python_locations).map(|(node, python)| python.unwrap_or(node.location));
    locations.map(|location| tables.own_function(location)).collect()
}

/// Returns the function of the job's own that has blocked in a stack.
fn blocking_caller(tables: &StackTables, node: u32) -> Option<usize> {
    let function = tables.frames(node).nth(Site::of(&tables.views(node)).caller?)?.function;
    (tables.functions[function].name != Function::NO_STACK).then_some(function)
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
        add_to(&mut rank.unsampled_kernel_ns, system_ns);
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

/// Adds the weight of some samples, which are work in `function` if there is one.
fn add_weight(profile: &mut RankProfile, function: Option<usize>, weight: u64) {
    add_to(&mut profile.weight, weight);
    profile.work.extend(function.map(|function| FunctionWeight { function, weight }));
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

/// Returns the spread of each counter, of the time outside waits, and of the number of samples.
fn all_spreads(window: &Window, ranks: &[RankSummary], has_waits: bool) -> Vec<Spread> {
    let mut spreads = Vec::new();
    for (index, counter) in window.counters.iter().enumerate() {
        spreads.extend(spread(&counter.name, counter.unit, ranks, |rank| rank.values[index]));
    }
    if ranks.iter().all(|rank| rank.unsampled.is_none()) {
        if has_waits {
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
