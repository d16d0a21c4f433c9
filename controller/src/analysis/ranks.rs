//! How a window's ranks differ.

use std::collections::BTreeMap;

use super::model::{self, Code, Outlier, Rank, RankProfile, Ranks, Source, Spread, Unit, Window};
use crate::recording::merge::Leaf;
use crate::recording::read::RecordedPart;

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
    let is_user_only =
        window.sampling.as_ref().is_some_and(|sampling| sampling.source == Ok(Source::PerfUserOnly));
    for (number, process) in window.processes.iter().filter_map(|process| Some((process.rank?, process))) {
        let rank = ranks.entry(number).or_insert_with(|| Rank {
            number,
            host: process.host.clone(),
            unsampled: process.unsampled.clone(),
            ..Rank::default()
        });
        if process.unsampled.is_none() {
            rank.unsampled = None;
        }
        rank.chosen.samples += process.samples();
        rank.all.samples += process.all_samples();
        rank.is_in_ticks |=
            model::cpu_ns(&process.counters).is_some() && model::clock_ns(&process.counters).is_none();
        rank.cpu_ns =
            [rank.cpu_ns, model::cpu_ns(&process.counters)].into_iter().flatten().reduce(u64::saturating_add);
        if is_user_only {
            let system_ns = model::value(&process.counters, "system-time").unwrap_or(0);
            rank.unsampled_kernel_ns = rank.unsampled_kernel_ns.saturating_add(system_ns);
        }
        rank.values.resize(window.counters.len(), None);
        for (sum, counter) in rank.values.iter_mut().zip(&window.counters) {
            *sum = [*sum, model::value(&process.counters, &counter.name)]
                .into_iter()
                .flatten()
                .reduce(u64::saturating_add);
        }
    }
    let mut has_mpi = false;
    for digest in parts.iter().map(|part| &part.digest) {
        for leaf @ (number, _, is_in_mpi, _) in &digest.all_leaves {
            if let Some(rank) = ranks.get_mut(number) {
                has_mpi |= is_in_mpi;
                rank.all.add(leaf, &window.profile.code);
            }
        }
        for leaf in &digest.leaves {
            if let Some(rank) = ranks.get_mut(&leaf.0) {
                rank.chosen.add(leaf, &window.profile.code);
            }
        }
    }
    let mut each: Vec<Rank> = ranks.into_values().collect();
    for rank in &mut each {
        rank.all.sum_by_function();
        rank.chosen.sum_by_function();
    }
    let expected = parts.iter().flat_map(|part| part.part.ranks.values()).filter_map(|rank| rank.of).max();
    let of_counter = |(place, counter): (usize, &model::Counter)| {
        spread(&counter.name, counter.unit, &each, |rank| rank.values[place])
    };
    let derived = [
        spread(WORK, Unit::Nanoseconds, &each, |rank| {
            Some((rank.sampled_ns()? as f64 * rank.all.work_share()) as u64)
                .filter(|_| has_mpi && rank.unsampled.is_none())
        }),
        spread("samples", Unit::Events, &each, |rank| rank.unsampled.is_none().then_some(rank.all.samples)),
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
    /// Returns the CPU time that the samples can divide. A rank that waits in MPI may spend much of its
    /// time in the kernel, yielding or polling, and that must not pass for work.
    fn sampled_ns(&self) -> Option<u64> {
        Some(self.cpu_ns?.saturating_sub(self.unsampled_kernel_ns))
    }
}

impl RankProfile {
    fn add(&mut self, &(_, location, is_in_mpi, weight): &Leaf, code: &Code) {
        self.weight = self.weight.saturating_add(weight);
        if !is_in_mpi {
            self.work.push((code.own_function(location), weight));
        }
    }

    fn sum_by_function(&mut self) {
        self.work.sort_unstable();
        let sum = |run: &[(usize, u64)]| {
            (run[0].0, run.iter().fold(0, |sum: u64, (_, weight)| sum.saturating_add(*weight)))
        };
        self.work = self.work.chunk_by(|a, b| a.0 == b.0).map(sum).collect();
    }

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
    let by_clock = ranks.iter().all(|rank| rank.cpu_ns.is_some());
    // Only samples tell work from waiting in MPI, so a rank with none cannot be compared on that.
    let ranks: Vec<&Rank> =
        ranks.iter().filter(|rank| rank.unsampled.is_none() || (by_clock && !has_mpi)).collect();
    // Of two, neither is the odd one.
    if ranks.len() < 3 {
        return Vec::new();
    }
    let used = |rank: &Rank| {
        let time_ns = if has_mpi { rank.sampled_ns() } else { rank.cpu_ns };
        time_ns.filter(|_| by_clock).unwrap_or(rank.all.samples) as f64 * rank.all.work_share()
    };
    let samples = |rank: &Rank| rank.all.samples as f64 * rank.all.work_share();
    let median_of = |figure: &dyn Fn(&Rank) -> f64| median(ranks.iter().map(|rank| figure(rank)).collect());
    let (usual, usual_samples) = (median_of(&used), median_of(&samples));
    let deviation = 1.4826 * median_of(&|rank| (used(rank) - usual).abs());
    let is_odd = |rank: &&Rank| {
        let (own, apart) = (used(rank), (used(rank) - usual).abs());
        let is_beyond_chance =
            (samples(rank) - usual_samples).abs() > LEAST_SIGMAS * (samples(rank) + usual_samples).sqrt();
        own.max(usual) >= LEAST_RATIO * own.min(usual)
            && apart > LEAST_DEVIATIONS * deviation
            && (!by_clock || apart > LEAST_NS)
            && (is_beyond_chance || (by_clock && !has_mpi))
    };
    let (odd, mut others): (Vec<&Rank>, Vec<&Rank>) = ranks.iter().copied().partition(is_odd);
    others.retain(|rank| rank.unsampled.is_none());
    let mut typical = vec![0.0; code.functions.len()];
    for (function, weight) in others.iter().flat_map(|rank| &rank.all.work) {
        typical[*function] += *weight as f64 / others.len() as f64;
    }
    let outlier = |rank: &Rank| Outlier {
        rank: rank.number,
        host: rank.host.clone(),
        ratio: used(rank) / usual,
        is_outside_mpi: has_mpi,
        functions: if rank.unsampled.is_some() || others.is_empty() {
            Vec::new()
        } else {
            differences(&rank.all, &typical, if used(rank) > usual { 1.0 } else { -1.0 })
        },
    };
    let mut outliers: Vec<Outlier> = odd.into_iter().map(outlier).collect();
    // The slowest holds up the job, so it comes first.
    outliers.sort_by(|a, b| b.ratio.total_cmp(&a.ratio));
    outliers
}

/// The functions that have most of what the rank has more of, or with a `sign` of -1 less, with their shares of that.
fn differences(rank: &RankProfile, typical: &[f64], sign: f64) -> Vec<(usize, f64)> {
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
            all: RankProfile {
                samples: 1000,
                weight: 1000,
                work: work.iter().copied().enumerate().collect(),
            },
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
    fn kernel_time_that_was_not_sampled_is_not_taken_for_work() {
        let rank = |(number, (work, kernel_ms)): (u32, (u64, u64))| Rank {
            number,
            cpu_ns: Some((600 + kernel_ms) * 1_000_000),
            unsampled_kernel_ns: kernel_ms * 1_000_000,
            all: RankProfile { samples: 600, weight: 600, work: vec![(0, work)] },
            ..Rank::default()
        };
        let ranks: Vec<Rank> = (0..).zip([(200, 500), (200, 400), (600, 0), (200, 0)]).map(rank).collect();
        let code = Code { functions: vec![Function::default()], ..Code::default() };
        let found: Vec<_> = outliers(&ranks, true, &code).iter().map(|odd| (odd.rank, odd.ratio)).collect();
        assert_eq!(found, [(2, 3.0)]);
    }

    #[test]
    fn neither_noise_nor_an_even_slope_does() {
        assert_eq!(odd_ones(&[[10, 0], [10, 0], [10, 0], [22, 0]]), []);
        assert_eq!(odd_ones(&[[200, 0], [400, 0], [600, 0], [800, 0]]), []);
    }
}
