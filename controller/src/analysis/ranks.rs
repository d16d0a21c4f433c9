//! How a window's ranks differ.

use std::collections::BTreeMap;

use super::model::{self, Code, Outlier, Rank, Ranks, Spread, Unit, Window};
use crate::reading::RecordedPart;

/// An outlier is at least this factor from the median, and this many robust deviations.
const LEAST_RATIO: f64 = 1.25;
const LEAST_DEVIATIONS: f64 = 3.5;

/// Nor is it one by less than this much CPU time, or than sampling could be off by chance.
const LEAST_NS: f64 = 20e6;
const LEAST_SIGMAS: f64 = 4.0;

const FUNCTIONS: usize = 3;

pub const WORK: &str = "cpu-outside-mpi";

/// `None` unless some process is a rank.
pub fn of(window: &Window, parts: &[RecordedPart]) -> Option<Ranks> {
    let mut ranks: BTreeMap<u32, Rank> = BTreeMap::new();
    for (number, process) in window.processes.iter().filter_map(|process| Some((process.rank?, process))) {
        let rank = ranks.entry(number).or_insert_with(|| Rank {
            number,
            host: process.host.clone(),
            ..Rank::default()
        });
        rank.samples += process.samples();
        rank.cpu_ns =
            [rank.cpu_ns, model::cpu_ns(&process.counters)].into_iter().flatten().reduce(u64::saturating_add);
        rank.values.resize(window.counters.len(), None);
        for (sum, counter) in rank.values.iter_mut().zip(&window.counters) {
            *sum = [*sum, model::value(&process.counters, &counter.name)]
                .into_iter()
                .flatten()
                .reduce(u64::saturating_add);
        }
    }
    let mut has_mpi = false;
    for (number, location, is_in_mpi, weight) in parts.iter().flat_map(|part| &part.digest.leaves) {
        let Some(rank) = ranks.get_mut(number) else { continue };
        has_mpi |= is_in_mpi;
        rank.weight = rank.weight.saturating_add(*weight);
        if !is_in_mpi {
            rank.work.push((window.profile.code.own_function(*location), *weight));
        }
    }
    let mut each: Vec<Rank> = ranks.into_values().collect();
    for rank in &mut each {
        rank.work.sort_unstable();
        let sum = |run: &[(usize, u64)]| {
            (run[0].0, run.iter().fold(0, |sum: u64, (_, weight)| sum.saturating_add(*weight)))
        };
        rank.work = rank.work.chunk_by(|a, b| a.0 == b.0).map(sum).collect();
    }
    let expected = parts.iter().flat_map(|part| part.part.ranks.values()).filter_map(|rank| rank.of).max();
    let of_counter = |(place, counter): (usize, &model::Counter)| {
        spread(&counter.name, counter.unit, &each, |rank| rank.values[place])
    };
    let derived = [
        spread(WORK, Unit::Nanoseconds, &each, |rank| {
            Some((rank.cpu_ns? as f64 * rank.work_share()) as u64).filter(|_| has_mpi)
        }),
        spread("samples", Unit::Events, &each, |rank| window.sampled().map(|_| rank.samples)),
    ];
    let spread = window.counters.iter().enumerate().map(of_counter).chain(derived).flatten().collect();
    (!each.is_empty()).then(|| Ranks {
        outliers: outliers(&each, has_mpi, &window.profile.code),
        each,
        expected,
        spread,
    })
}

impl Rank {
    fn work_share(&self) -> f64 {
        if self.weight == 0 {
            1.0
        } else {
            self.work.iter().map(|(_, weight)| *weight as f64).sum::<f64>() / self.weight as f64
        }
    }
}

/// `None` unless every rank has the value.
fn spread(name: &str, unit: Unit, ranks: &[Rank], value: impl Fn(&Rank) -> Option<u64>) -> Option<Spread> {
    let mut values: Vec<(u64, u32)> =
        ranks.iter().map(|rank| Some((value(rank)?, rank.number))).collect::<Option<_>>()?;
    values.sort_unstable();
    let (min, max) = (*values.first()?, *values.last()?);
    Some(Spread {
        name: name.into(),
        unit,
        min,
        max,
        median: values[(values.len() - 1) / 2].0.midpoint(values[values.len() / 2].0),
    })
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

/// Ranks that wait for a slow one spin in MPI and use as much CPU as it does, so that time is left out.
fn outliers(ranks: &[Rank], has_mpi: bool, code: &Code) -> Vec<Outlier> {
    // Of two, neither is the odd one.
    if ranks.len() < 3 {
        return Vec::new();
    }
    let by_clock = ranks.iter().all(|rank| rank.cpu_ns.is_some());
    let used =
        |rank: &Rank| rank.cpu_ns.filter(|_| by_clock).unwrap_or(rank.samples) as f64 * rank.work_share();
    let samples = |rank: &Rank| rank.samples as f64 * rank.work_share();
    let (usual, usual_samples) =
        (median(ranks.iter().map(used).collect()), median(ranks.iter().map(samples).collect()));
    let deviation = 1.4826 * median(ranks.iter().map(|rank| (used(rank) - usual).abs()).collect());
    let is_odd = |rank: &&Rank| {
        let (own, apart) = (used(rank), (used(rank) - usual).abs());
        let is_beyond_chance =
            (samples(rank) - usual_samples).abs() > LEAST_SIGMAS * (samples(rank) + usual_samples).sqrt();
        own.max(usual) >= LEAST_RATIO * own.min(usual)
            && apart > LEAST_DEVIATIONS * deviation
            && (!by_clock || apart > LEAST_NS)
            && (is_beyond_chance || (by_clock && !has_mpi))
    };
    let (odd, others): (Vec<&Rank>, Vec<&Rank>) = ranks.iter().partition(is_odd);
    let mut typical = vec![0.0; code.functions.len()];
    others
        .iter()
        .flat_map(|rank| &rank.work)
        .for_each(|(function, weight)| typical[*function] += *weight as f64 / others.len() as f64);
    let outlier = |rank: &Rank| Outlier {
        rank: rank.number,
        host: rank.host.clone(),
        ratio: used(rank) / usual,
        is_outside_mpi: has_mpi,
        functions: differences(rank, &typical, if used(rank) > usual { 1.0 } else { -1.0 }),
    };
    let mut outliers: Vec<Outlier> = odd.into_iter().map(outlier).collect();
    // The slowest holds up the job, so it comes first.
    outliers.sort_by(|a, b| b.ratio.total_cmp(&a.ratio));
    outliers
}

/// The functions that have most of what the rank has more of, or with a `sign` of -1 less, with their shares of that.
fn differences(rank: &Rank, typical: &[f64], sign: f64) -> Vec<(usize, f64)> {
    let mut apart: Vec<(usize, f64)> = typical.iter().map(|weight| -sign * weight).enumerate().collect();
    rank.work.iter().for_each(|(function, weight)| apart[*function].1 += sign * *weight as f64);
    apart.retain(|(_, weight)| *weight > 0.0);
    let total: f64 = apart.iter().map(|(_, weight)| weight).sum();
    apart.retain(|(_, weight)| *weight >= total / 20.0);
    apart.sort_by(|a, b| b.1.total_cmp(&a.1));
    apart.into_iter().take(FUNCTIONS).map(|(function, weight)| (function, weight / total)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::Function;

    /// Each rank has a second of CPU time, and these samples of its thousand outside MPI.
    fn odd_ones(work: &[[u64; 2]]) -> Vec<(u32, usize)> {
        let rank = |(number, work): (u32, &[u64; 2])| Rank {
            number,
            cpu_ns: Some(1_000_000_000),
            samples: 1000,
            weight: 1000,
            work: work.iter().copied().enumerate().collect(),
            ..Rank::default()
        };
        let code = Code { functions: vec![Function::default(); 2], ..Code::default() };
        let outliers = outliers(&(0..).zip(work).map(rank).collect::<Vec<_>>(), true, &code);
        outliers.iter().map(|outlier| (outlier.rank, outlier.functions[0].0)).collect()
    }

    #[test]
    fn a_slow_rank_stands_out_though_the_others_spin() {
        assert_eq!(odd_ones(&[[400, 50], [410, 55], [395, 600], [405, 45]]), [(2, 1)]);
        assert_eq!(odd_ones(&[[400, 50], [10, 55], [395, 60], [405, 45]]), [(1, 0)]);
    }

    #[test]
    fn neither_noise_nor_an_even_slope_does() {
        assert_eq!(odd_ones(&[[10, 0], [10, 0], [10, 0], [22, 0]]), []);
        assert_eq!(odd_ones(&[[200, 0], [400, 0], [600, 0], [800, 0]]), []);
    }
}
