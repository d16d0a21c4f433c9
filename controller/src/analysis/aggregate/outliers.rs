//! Finds the ranks that did much more or much less work than the median rank, and the functions to blame.
//!
//! Ranks that wait for a slow one spin in MPI or the like, and use as much CPU time as it does, so work leaves out the
//! time in those waits. A rank is an outlier only if it passes all four thresholds below.

use crate::analysis::model::{FunctionShare, Outlier, OutlierMeasure, RankProfile, RankSummary};

/// The least factor between an outlier's work and the median.
const MIN_RATIO: f64 = 1.25;
/// The least distance from the median, in robust standard deviations of the ranks' work.
const MIN_DEVIATIONS: f64 = 3.5;
/// The least distance from the median in CPU time.
const MIN_DIFFERENCE_NS: f64 = 20e6;
/// The least distance from the median in standard deviations of the sampling noise.
const MIN_SAMPLING_SIGMAS: f64 = 4.0;

/// This scales a median absolute deviation to the standard deviation of a normal distribution.
const MAD_TO_SIGMA: f64 = 1.4826;

/// With fewer ranks than this there is no majority to differ from, unless one rank's waits show that the other is slow.
const MIN_RANKS: usize = 3;

/// The number of functions that are named for an outlier, at most.
const MAX_BLAMED_FUNCTIONS: usize = 3;

/// Returns the outliers, the one with the most work first, since that one holds up the job.
///
/// `function_count` is the number of the window's functions.
pub fn find_outliers(ranks: &[RankSummary], measure: OutlierMeasure, function_count: usize) -> Vec<Outlier> {
    let has_waits = measure != OutlierMeasure::Cpu;
    // Work is measured in CPU time if every rank has that, and otherwise in the weight of its samples.
    let has_cpu_time = ranks.iter().all(|rank| rank.cpu_ns.is_some());
    // Only samples tell work from waiting, so a rank with none cannot be compared on that.
    let depends_on_samples = has_waits || !has_cpu_time;
    let ranks: Vec<&RankSummary> =
        ranks.iter().filter(|rank| rank.unsampled.is_none() || !depends_on_samples).collect();
    if ranks.len() < MIN_RANKS && !(has_waits && ranks.len() == 2) {
        return Vec::new();
    }
    let work_of = |rank: &RankSummary| {
        let time_ns = if has_waits { rank.sampled_ns() } else { rank.cpu_ns };
        time_ns.filter(|_| has_cpu_time).unwrap_or(rank.all.weight) as f64 * rank.all.work_share()
    };
    // Ranks may have been sampled at different rates, so their noise is compared by weight.
    let work_weight_of = |rank: &RankSummary| rank.all.weight as f64 * rank.all.work_share();
    let variance_of =
        |rank: &RankSummary| work_weight_of(rank) * rank.all.weight as f64 / rank.all.samples.max(1) as f64;
    let baseline = match ranks[..] {
        [one, other] => vec![if work_of(one) < work_of(other) { one } else { other }],
        _ => ranks.clone(),
    };
    let median_work = median(&baseline, work_of);
    let median_weight = median(&baseline, work_weight_of);
    let median_variance = median(&baseline, variance_of);
    let deviation = MAD_TO_SIGMA * median(&baseline, |rank| (work_of(rank) - median_work).abs());

    let is_outlier = |rank: &&RankSummary| {
        let work = work_of(rank);
        let distance = (work - median_work).abs();
        let exceeds_noise = (work_weight_of(rank) - median_weight).abs()
            > MIN_SAMPLING_SIGMAS * (variance_of(rank) + median_variance).sqrt();
        work.max(median_work) >= MIN_RATIO * work.min(median_work)
            && distance > MIN_DEVIATIONS * deviation
            && (!has_cpu_time || distance > MIN_DIFFERENCE_NS)
            && (exceeds_noise || !depends_on_samples)
    };
    let (outlying, mut typical): (Vec<&RankSummary>, Vec<&RankSummary>) =
        ranks.iter().copied().partition(is_outlier);
    typical.retain(|rank| rank.unsampled.is_none());
    let mut mean_weights = vec![0.0; function_count];
    for work in typical.iter().flat_map(|rank| &rank.all.work) {
        mean_weights[work.function] += work.weight as f64 / typical.len() as f64;
    }

    let mut outliers = Vec::new();
    for rank in outlying {
        let work = work_of(rank);
        let functions = if rank.unsampled.is_some() || typical.is_empty() {
            Vec::new()
        } else {
            blame_functions(&rank.all, &mean_weights, work > median_work)
        };
        outliers.push(Outlier {
            rank: rank.number,
            host: rank.host.clone(),
            ratio: work / median_work,
            measure,
            functions,
        });
    }
    outliers.sort_by(|a, b| b.ratio.total_cmp(&a.ratio));
    outliers
}

pub fn median(ranks: &[&RankSummary], value_of: impl Fn(&RankSummary) -> f64) -> f64 {
    let mut values: Vec<f64> = ranks.iter().map(|rank| value_of(rank)).collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

/// Returns the functions that account for most of an outlier's excess over the typical ranks'
/// `mean_weights`, or for most of its deficit unless it `has_more_work`.
fn blame_functions(profile: &RankProfile, mean_weights: &[f64], has_more_work: bool) -> Vec<FunctionShare> {
    let sign = if has_more_work { 1.0 } else { -1.0 };
    let mut differences: Vec<f64> = mean_weights.iter().map(|weight| -sign * weight).collect();
    for work in &profile.work {
        differences[work.function] += sign * work.weight as f64;
    }
    let total: f64 = differences.iter().filter(|difference| **difference > 0.0).sum();
    let mut shares = Vec::new();
    for (function, difference) in differences.into_iter().enumerate() {
        // A function with less than 5% of the difference is not worth naming.
        if difference > 0.0 && difference >= total / 20.0 {
            shares.push(FunctionShare { function, share: difference / total });
        }
    }
    shares.sort_by(|a, b| b.share.total_cmp(&a.share));
    shares.truncate(MAX_BLAMED_FUNCTIONS);
    shares
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::FunctionWeight;

    fn to_work(weights: &[u64]) -> Vec<FunctionWeight> {
        weights.iter().enumerate().map(|(function, &weight)| FunctionWeight { function, weight }).collect()
    }

    /// Returns each outlier and its first function. Each rank has a second of CPU time and a thousand
    /// samples, of which those given are in two functions outside MPI.
    fn outliers_of(work: &[[u64; 2]]) -> Vec<(u32, usize)> {
        let rank = |(number, work): (u32, &[u64; 2])| RankSummary {
            number,
            cpu_ns: Some(1_000_000_000),
            all: RankProfile { samples: 1000, weight: 1000, work: to_work(work) },
            ..RankSummary::default()
        };
        let outliers =
            find_outliers(&(0..).zip(work).map(rank).collect::<Vec<_>>(), OutlierMeasure::CpuOutsideMpi, 2);
        outliers.iter().map(|outlier| (outlier.rank, outlier.functions[0].function)).collect()
    }

    #[test]
    fn a_slow_rank_stands_out_though_the_others_spin() {
        assert_eq!(outliers_of(&[[400, 50], [410, 55], [395, 600], [405, 45]]), [(2, 1)]);
        assert_eq!(outliers_of(&[[400, 50], [10, 55], [395, 60], [405, 45]]), [(1, 0)]);
        assert_eq!(outliers_of(&[[200, 50], [210, 600]]), [(1, 1)]);
    }

    #[test]
    fn kernel_time_that_was_not_sampled_is_not_taken_for_work() {
        let rank = |(number, (work, kernel_ms)): (u32, (u64, u64))| RankSummary {
            number,
            cpu_ns: Some((600 + kernel_ms) * 1_000_000),
            unsampled_kernel_ns: kernel_ms * 1_000_000,
            all: RankProfile { samples: 600, weight: 600, work: to_work(&[work]) },
            ..RankSummary::default()
        };
        let ranks: Vec<RankSummary> =
            (0..).zip([(200, 500), (200, 400), (600, 0), (200, 0)]).map(rank).collect();
        let outliers = find_outliers(&ranks, OutlierMeasure::CpuOutsideMpi, 1);
        let found: Vec<_> = outliers.iter().map(|outlier| (outlier.rank, outlier.ratio)).collect();
        assert_eq!(found, [(2, 3.0)]);
    }

    #[test]
    fn neither_noise_nor_an_even_slope_makes_an_outlier() {
        assert_eq!(outliers_of(&[[10, 0], [10, 0], [10, 0], [22, 0]]), []);
        assert_eq!(outliers_of(&[[200, 0], [400, 0], [600, 0], [800, 0]]), []);
    }
}
