//! The comparison of a window's ranks, in the JSON.

use serde::Serialize;

use super::by_name::ByName;
use crate::analysis::{Function, FunctionShare, Outlier, OutlierMeasure, Ranks, Spread, WaitingCall};

#[derive(Serialize)]
pub struct RanksJson<'a> {
    /// The number of ranks that took part in the window.
    measured: usize,
    /// The number of ranks that the job has, according to its launcher.
    expected: Option<u32>,
    spread: ByName<SpreadJson>,
    outliers: Vec<OutlierJson<'a>>,
    waits: Vec<WaitingCallJson<'a>>,
}

/// A call of MPI or the like, with its shares of the ranks' samples.
#[derive(Serialize)]
struct WaitingCallJson<'a> {
    name: &'a str,
    share: f64,
    min_share: f64,
    min_rank: u32,
    max_share: f64,
    max_rank: u32,
    blocked_ns: Option<u64>,
}

impl<'a> WaitingCallJson<'a> {
    fn of(WaitingCall { name, share, min, max, blocked_ns }: &'a WaitingCall) -> Self {
        let [min_share, max_share] = [min, max].map(|thousandths| thousandths.value as f64 / 1000.0);
        Self {
            name,
            share: *share,
            min_share,
            min_rank: min.rank,
            max_share,
            max_rank: max.rank,
            blocked_ns: *blocked_ns,
        }
    }
}

impl<'a> RanksJson<'a> {
    /// `functions` is the function table of the window's profile.
    pub fn of(ranks: &'a Ranks, functions: &'a [Function]) -> Self {
        Self {
            measured: ranks.each.len(),
            expected: ranks.expected,
            spread: ranks.spread.iter().map(|spread| (spread.name.clone(), SpreadJson::of(spread))).collect(),
            outliers: ranks.outliers.iter().map(|outlier| OutlierJson::of(outlier, functions)).collect(),
            waits: ranks.waits.iter().map(WaitingCallJson::of).collect(),
        }
    }
}

/// How one counter varies across the ranks.
#[derive(Serialize)]
struct SpreadJson {
    min: u64,
    min_rank: u32,
    median: u64,
    max: u64,
    max_rank: u32,
}

impl SpreadJson {
    fn of(spread: &Spread) -> Self {
        let Spread { min, median, max, .. } = *spread;
        Self { min: min.value, min_rank: min.rank, median, max: max.value, max_rank: max.rank }
    }
}

/// A rank that used much more or much less CPU time than the median rank.
#[derive(Serialize)]
struct OutlierJson<'a> {
    rank: u32,
    host: &'a str,
    /// The rank's CPU time divided by the median rank's. It is printed as null if it is infinite.
    ratio: f64,
    /// Whether the waits of MPI and the like were left out of the comparison.
    outside_mpi: bool,
    /// Whether the ratio is of wall time, because the rank was slow without using a CPU.
    off_cpu: bool,
    functions: Vec<OutlierFunctionJson<'a>>,
}

/// A function, with its share of the difference between an outlier and the other ranks.
#[derive(Serialize)]
struct OutlierFunctionJson<'a> {
    name: &'a str,
    module: &'a str,
    share: f64,
}

impl<'a> OutlierJson<'a> {
    fn of(outlier: &'a Outlier, functions: &'a [Function]) -> Self {
        let differing =
            outlier.functions.iter().map(|&FunctionShare { function, share }| OutlierFunctionJson {
                name: &functions[function].name,
                module: &functions[function].module,
                share,
            });
        Self {
            rank: outlier.rank,
            host: &outlier.host,
            ratio: outlier.ratio,
            outside_mpi: outlier.measure != OutlierMeasure::Cpu,
            off_cpu: outlier.measure == OutlierMeasure::OffCpu,
            functions: differing.collect(),
        }
    }
}
