//! The page's heat map, which has a column for each rank, and rows for CPU time and the hottest functions.

use std::cmp::Reverse;

use serde::Serialize;

use super::function_table::FunctionTable;
use crate::analysis::{FunctionWeight, RankSummary, Window};
use crate::support::units::TICK_NS;

#[derive(Serialize)]
pub struct HeatMap<'a> {
    ranks: Vec<u32>,
    hosts: Vec<&'a str>,
    rows: Vec<HeatRow<'a>>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum HeatRow<'a> {
    CpuTime {
        name: &'static str,
        unit: &'static str,
        /// The length of a clock tick, if the time of some rank comes from `/proc`.
        resolution: Option<u64>,
        values: Vec<u64>,
    },
    /// A function's own weight outside MPI. It is null for a rank that has no count of samples.
    Function { name: &'a str, function: u32, unit: &'static str, values: Vec<Option<u64>> },
}

impl<'a> HeatMap<'a> {
    /// Returns `None` unless the window has several ranks.
    pub fn of(window: &'a Window, table: &mut FunctionTable<'a>, max_functions: usize) -> Option<Self> {
        let ranks = &window.ranks.as_ref()?.each;
        if ranks.len() < 2 {
            return None;
        }
        let mut rows = Vec::new();
        if let Some(values) = ranks.iter().map(|rank| rank.cpu_ns).collect() {
            let resolution = ranks.iter().any(|rank| rank.is_in_ticks).then_some(TICK_NS);
            rows.push(HeatRow::CpuTime { name: "CPU time", unit: "ns", resolution, values });
        }
        let functions = &window.profile.tables.functions;
        let is_time = window.has_mixed_rates()
            && window.sampling.iter().any(|sampling| sampling.cpu_ns_per_weight().is_some());
        let unit = if is_time { "ns" } else { "" };
        for function in hottest_functions(ranks, functions.len(), max_functions) {
            let values = ranks.iter().map(|rank| weight_outside_mpi(rank, function)).collect();
            let function = &functions[function];
            rows.push(HeatRow::Function {
                name: &function.name,
                function: table.intern(function),
                unit,
                values,
            });
        }
        Some(Self {
            ranks: ranks.iter().map(|rank| rank.number).collect(),
            hosts: ranks.iter().map(|rank| &*rank.host).collect(),
            rows,
        })
    }
}

/// Returns the indexes of the functions that reach the highest weights outside MPI in any one rank.
fn hottest_functions(ranks: &[RankSummary], function_count: usize, max_functions: usize) -> Vec<usize> {
    let mut peak_weights = vec![0; function_count];
    for FunctionWeight { function, weight } in ranks.iter().flat_map(|rank| &rank.selected.work) {
        peak_weights[*function] = peak_weights[*function].max(*weight);
    }
    let mut hottest: Vec<usize> =
        (0..function_count).filter(|function| peak_weights[*function] > 0).collect();
    hottest.sort_by_key(|function| Reverse(peak_weights[*function]));
    hottest.truncate(max_functions);
    hottest
}

/// Returns `None` if the rank was not sampled, or if the filter left it out.
fn weight_outside_mpi(rank: &RankSummary, function: usize) -> Option<u64> {
    let work = &rank.selected.work;
    let weight =
        work.binary_search_by_key(&function, |entry| entry.function).map_or(0, |index| work[index].weight);
    rank.sample_count().is_ok().then_some(weight)
}
