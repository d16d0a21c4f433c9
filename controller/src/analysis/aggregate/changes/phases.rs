//! Divides a window's bins of time into phases, in each of which the job behaves alike.
//!
//! For each number of phases, dynamic programming finds the division with the least squared error. The finest one is
//! taken in which all neighbours differ clearly. A difference is clear if it is large, is far more than chance, and is
//! far more than the scatter within the phases. The last condition keeps a job that repeats a cycle from having phases.

use std::ops::Range;

pub const MIN_BINS: usize = 3;
const MAX_PHASES: usize = 5;

/// The division is fitted to this many functions, whose shares vary most.
const MAX_FITTED_FUNCTIONS: usize = 24;

const MIN_SHARE_CHANGE: f64 = 0.2;
/// A phase with fewer samples has no shares to speak of.
const MIN_PHASE_SAMPLES: f64 = 50.0;

/// The CPU time must change by this factor, and by this share of that in the busiest bin.
const MIN_ACTIVITY_RATIO: f64 = 2.0;
const MIN_ACTIVITY_CHANGE: f64 = 0.3;

const MIN_STANDARD_ERRORS: f64 = 6.0;
/// A difference must be this many times the standard deviation of single bins, as far as sampling does not explain that.
const MIN_DEVIATIONS: f64 = 3.0;

/// Each list has an entry for each bin.
pub struct Bins {
    pub samples: Vec<f64>,
    /// The weights of those samples.
    pub totals: Vec<f64>,
    /// The weights of each function.
    pub functions: Vec<Vec<f64>>,
}

fn sum(values: &[f64], phase: &Range<usize>) -> f64 {
    values[phase.clone()].iter().sum()
}

impl Bins {
    pub fn share(&self, function: usize, phase: &Range<usize>) -> f64 {
        sum(&self.functions[function], phase) / sum(&self.totals, phase).max(f64::MIN_POSITIVE)
    }

    pub fn mean_total(&self, phase: &Range<usize>) -> f64 {
        sum(&self.totals, phase) / phase.len() as f64
    }

    /// Returns a function's shares. A bin counts as much as its samples do, and an average bin as 1.
    fn shares(&self, function: usize) -> Signal {
        let mean_samples = self.samples.iter().sum::<f64>() / self.samples.len() as f64;
        let shares =
            self.functions[function].iter().zip(&self.totals).map(|(weight, total)| weight / total.max(1.0));
        Signal::new(shares.zip(self.samples.iter().map(|samples| samples / mean_samples)))
    }

    /// Returns the total weights, as shares of the largest.
    fn activity(&self) -> Signal {
        let largest = self.totals.iter().copied().fold(1.0, f64::max);
        Signal::new(self.totals.iter().map(|total| (total / largest, 1.0)))
    }
}

/// The running sums of the weights, the values and the squares of a series.
struct Signal(Vec<[f64; 3]>);

impl Signal {
    fn new(values_and_weights: impl Iterator<Item = (f64, f64)>) -> Self {
        let mut sums = vec![[0.0; 3]];
        for (value, weight) in values_and_weights {
            let [weights, values, squares] = sums[sums.len() - 1];
            sums.push([weights + weight, values + weight * value, squares + weight * value * value]);
        }
        Self(sums)
    }

    /// Returns the weight of a phase, its mean, and its squared error.
    fn fit(&self, phase: &Range<usize>) -> [f64; 3] {
        let [weights, values, squares] =
            [0, 1, 2].map(|index| self.0[phase.end][index] - self.0[phase.start][index]);
        let mean = if weights > 0.0 { values / weights } else { 0.0 };
        [weights, mean, (squares - mean * values).max(0.0)]
    }

    /// Returns the variance of a bin whose weight is 1 around the mean of its phase.
    fn variance(&self, phases: &[Range<usize>]) -> f64 {
        let error: f64 = phases.iter().map(|phase| self.fit(phase)[2]).sum();
        error / (self.0.len() - 1 - phases.len()) as f64
    }
}

pub struct Division<'a> {
    bins: &'a Bins,
    pub phases: Vec<Range<usize>>,
}

/// Returns one phase for a steady job. The totals count only if they `are_cpu_time`.
pub fn divide(bins: &Bins, are_cpu_time: bool) -> Division<'_> {
    let whole = 0..bins.totals.len();
    let mut signals: Vec<Signal> = (0..bins.functions.len()).map(|function| bins.shares(function)).collect();
    signals.sort_by(|one, other| other.fit(&whole)[2].total_cmp(&one.fit(&whole)[2]));
    signals.truncate(MAX_FITTED_FUNCTIONS);
    // A change of code shows in at least two functions, so the CPU time counts twice too.
    if are_cpu_time {
        signals.extend([bins.activity(), bins.activity()]);
    }
    for phases in best_divisions(&signals, whole.end).into_iter().rev() {
        let division = Division { bins, phases };
        let differs = |pair: &[Range<usize>]| {
            let pair = [pair[0].clone(), pair[1].clone()];
            (are_cpu_time && division.activity_differs(&pair))
                || (0..bins.functions.len()).any(|function| division.shift(function, &pair).is_some())
        };
        if division.phases.windows(2).all(differs) && !division.has_transition(are_cpu_time) {
            return division;
        }
    }
    Division { bins, phases: vec![whole] }
}

/// Returns the division with the least error for each number of phases that fits, from 2 on.
fn best_divisions(signals: &[Signal], bin_count: usize) -> Vec<Vec<Range<usize>>> {
    let error = |phase: Range<usize>| signals.iter().map(|signal| signal.fit(&phase)[2]).sum::<f64>();
    let errors: Vec<Vec<f64>> =
        (0..=bin_count).map(|end| (0..end).map(|start| error(start..end)).collect()).collect();
    // For each number of bins, this has the least error with the present number of phases, and their starts.
    let mut best: Vec<(f64, Vec<usize>)> =
        errors.iter().map(|by_start| (by_start.first().copied().unwrap_or(0.0), vec![0])).collect();
    let mut divisions = Vec::new();
    for phase_count in 2..=MAX_PHASES.min(bin_count / MIN_BINS) {
        let mut next = vec![(f64::INFINITY, Vec::new()); bin_count + 1];
        for end in phase_count * MIN_BINS..=bin_count {
            let error_with = |start: usize| best[start].0 + errors[end][start];
            let starts = (phase_count - 1) * MIN_BINS..=end - MIN_BINS;
            if let Some(start) = starts.min_by(|one, other| error_with(*one).total_cmp(&error_with(*other))) {
                next[end] = (error_with(start), [&best[start].1[..], &[start]].concat());
            }
        }
        best = next;
        let edges = [&best[bin_count].1[..], &[bin_count]].concat();
        divisions.push(edges.windows(2).map(|pair| pair[0]..pair[1]).collect());
    }
    divisions
}

impl Division<'_> {
    /// Returns whether some short phase is only on the way from one neighbour to the other, and is no burst or pause.
    fn has_transition(&self, are_cpu_time: bool) -> bool {
        self.phases.windows(3).filter(|three| three[1].len() < 2 * MIN_BINS).any(|three| {
            let pairs = [0, 2].map(|neighbour| [three[neighbour].clone(), three[1].clone()]);
            let stands_out = |function: usize| match pairs.each_ref().map(|pair| self.shift(function, pair)) {
                [Some(one), Some(other)] => one * other > 0.0,
                _ => false,
            };
            let [before, within, after] = [0, 1, 2].map(|index| self.bins.mean_total(&three[index]));
            let is_burst_or_pause = are_cpu_time
                && pairs.iter().all(|pair| self.activity_differs(pair))
                && (within > before) == (within > after);
            !is_burst_or_pause && !(0..self.bins.functions.len()).any(stands_out)
        })
    }

    /// Returns by how much a function's share changes from one phase to the next, if that is clear.
    pub fn shift(&self, function: usize, pair: &[Range<usize>; 2]) -> Option<f64> {
        let bins = self.bins;
        let samples = pair.clone().map(|phase| sum(&bins.samples, &phase));
        let shares = pair.clone().map(|phase| bins.share(function, &phase));
        let shift = shares[1] - shares[0];
        if shift.abs() < MIN_SHARE_CHANGE || samples.iter().any(|samples| *samples < MIN_PHASE_SAMPLES) {
            return None;
        }
        let signal = bins.shares(function);
        let variance = signal.variance(&self.phases);
        let all_samples: f64 = bins.samples.iter().sum();
        let binomial = |phase: &Range<usize>| {
            let share = bins.share(function, phase);
            share * (1.0 - share) * phase.len() as f64 / all_samples
        };
        let excess_variance = (variance - self.phases.iter().map(binomial).sum::<f64>()).max(0.0);
        let pooled_share = (shares[0] * samples[0] + shares[1] * samples[1]) / (samples[0] + samples[1]);
        let variance_of_sample =
            (pooled_share * (1.0 - pooled_share)).max(variance * all_samples / bins.samples.len() as f64);
        let standard_error = (variance_of_sample * (1.0 / samples[0] + 1.0 / samples[1])).sqrt();
        let least = (MIN_STANDARD_ERRORS * standard_error).max(MIN_DEVIATIONS * excess_variance.sqrt());
        (shift.abs() >= least).then_some(shift)
    }

    /// Returns whether the CPU time changes clearly from one phase to the next.
    pub fn activity_differs(&self, pair: &[Range<usize>; 2]) -> bool {
        let signal = self.bins.activity();
        let [before, after] = pair.clone().map(|phase| signal.fit(&phase)[1]);
        let deviation = signal.variance(&self.phases).sqrt();
        let standard_error = deviation * (1.0 / pair[0].len() as f64 + 1.0 / pair[1].len() as f64).sqrt();
        let least =
            MIN_ACTIVITY_CHANGE.max(MIN_DEVIATIONS * deviation).max(MIN_STANDARD_ERRORS * standard_error);
        (after - before).abs() >= least && before.max(after) >= MIN_ACTIVITY_RATIO * before.min(after)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the starts of the phases of 60 bins, given each bin's samples and the first function's share of them.
    fn starts(seed: u64, plan: impl Fn(usize) -> (u32, f64)) -> Vec<usize> {
        let mut state = seed;
        let mut random = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            (state >> 11) as f64 / (1_u64 << 53) as f64
        };
        let mut bins = Bins { samples: Vec::new(), totals: Vec::new(), functions: vec![Vec::new(); 2] };
        for (samples, share) in (0..60).map(plan) {
            let in_first = (0..samples).filter(|_| random() < share).count() as f64;
            bins.samples.push(samples.into());
            bins.totals.push(samples.into());
            bins.functions[0].push(in_first);
            bins.functions[1].push(f64::from(samples) - in_first);
        }
        divide(&bins, true).phases.iter().map(|phase| phase.start).collect()
    }

    #[test]
    fn a_steady_job_and_one_that_repeats_a_cycle_have_one_phase() {
        for seed in 0..50 {
            assert_eq!(starts(seed, |_| (25, 0.5)), [0], "seed {seed}");
            for period in [2, 4, 7, 10] {
                assert_eq!(starts(seed, |bin| (25, (bin / period % 2) as f64)), [0], "seed {seed}, {period}");
            }
        }
    }

    #[test]
    fn a_change_that_takes_a_moment_is_one_change() {
        for seed in 0..20 {
            assert_eq!(
                starts(seed, |bin| (
                    100,
                    if bin < 30 {
                        0.0
                    } else if bin < 33 {
                        0.4
                    } else {
                        1.0
                    }
                )),
                [0, 33]
            );
        }
    }

    #[test]
    fn a_step_a_spike_and_a_stall_are_found() {
        for seed in 0..20 {
            assert_eq!(starts(seed, |bin| (100, if bin < 20 { 0.75 } else { 0.25 })), [0, 20]);
            assert_eq!(
                starts(seed, |bin| (50, if (30..34).contains(&bin) { 0.9 } else { 0.05 })),
                [0, 30, 34]
            );
            assert_eq!(starts(seed, |bin| (if bin < 45 { 50 } else { 0 }, 0.5)), [0, 45]);
        }
    }
}
