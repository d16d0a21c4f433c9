//! Finds the window at which a series of values has moved to another level, for good or for a while.

use std::ops::Range;

/// A level lasts for at least this many windows, so that a single odd window is no step.
const MIN_WINDOWS: usize = 3;

/// A step must be this many of its standard errors.
const MIN_STANDARD_ERRORS: f64 = 6.0;

/// A step and its way back are preferred to one step if they leave less than this share of its squared error.
const MAX_ERROR_WITH_RETURN: f64 = 0.7;

/// The indices are those of the values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step {
    /// The first value at the new level.
    pub index: usize,
    /// The first value that is back at the old level, if one is.
    pub back_at: Option<usize>,
    /// The means at the old level and at the new.
    pub levels: [f64; 2],
}

fn median(mut values: Vec<f64>) -> Option<f64> {
    let middle = values.len().checked_sub(1)? / 2;
    Some(*values.select_nth_unstable_by(middle, f64::total_cmp).1)
}

/// Returns the clearest step. A slow drift, such as that of a leak, has none.
pub fn find(series: &[Option<f64>]) -> Option<Step> {
    let (indices, values): (Vec<usize>, Vec<f64>) =
        series.iter().enumerate().filter_map(|(index, value)| Some((index, (*value)?))).unzip();
    let count = values.len();
    let mean = values.iter().sum::<f64>() / count as f64;
    let mut sums = vec![0.0];
    for value in &values {
        sums.push(sums[sums.len() - 1] + value - mean);
    }
    // This is how much of the squared error goes away if these values get a mean of their own.
    let gain = |inside: &Range<usize>| {
        (sums[inside.end] - sums[inside.start]).powi(2) * count as f64
            / (inside.len() * (count - inside.len())) as f64
    };
    let steps = (MIN_WINDOWS..=count.checked_sub(MIN_WINDOWS)?).map(|start| start..count);
    let mut inside = steps.max_by(|one, other| gain(one).total_cmp(&gain(other)))?;

    // A level that lasts for a while lies between the two extremes of the cumulative sum.
    let by_sum = |one: &usize, other: &usize| sums[*one].total_cmp(&sums[*other]);
    let (lowest, highest) = ((0..=count).min_by(by_sum)?, (0..=count).max_by(by_sum)?);
    let between = lowest.min(highest)..lowest.max(highest);
    let error: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
    if between.start >= MIN_WINDOWS
        && between.len() >= MIN_WINDOWS
        && between.end < count
        && error - gain(&between) < MAX_ERROR_WITH_RETURN * (error - gain(&inside))
    {
        inside = between;
    }

    let sides = [[&values[..inside.start], &values[inside.end..]].concat(), values[inside.clone()].to_vec()];
    let levels = sides.each_ref().map(|side| side.iter().sum::<f64>() / side.len() as f64);
    let residuals: Vec<f64> = values
        .iter()
        .enumerate()
        .map(|(index, value)| value - levels[usize::from(inside.contains(&index))])
        .collect();
    let spread = (1.0 / sides[0].len() as f64 + 1.0 / sides[1].len() as f64).sqrt();
    let size = levels[1] - levels[0];
    // A few outliers move a mean, but not a median.
    let [median_before, median_after] = sides.map(median);
    let is_clear = size.abs() > MIN_STANDARD_ERRORS * long_run_deviation(&residuals) * spread
        && (median_after? - median_before?) / size > 0.5;
    is_clear.then(|| Step { index: indices[inside.start], back_at: indices.get(inside.end).copied(), levels })
}

/// Returns the standard deviation, enlarged for the correlation of neighbours, with which means scatter more.
fn long_run_deviation(residuals: &[f64]) -> f64 {
    let squares: f64 = residuals.iter().map(|residual| residual * residual).sum();
    if squares == 0.0 {
        return 0.0;
    }
    let products: f64 = residuals.windows(2).map(|pair| pair[0] * pair[1]).sum();
    // The estimate is too low in a short series, by about this much.
    let count = residuals.len() as f64;
    let correlation = (products / squares + 3.0 / count).clamp(0.0, 1.0 - 1.0 / count);
    (squares / (count - 2.0) * (1.0 + correlation) / (1.0 - correlation)).sqrt()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn noisy(seed: u64, count: usize, level: impl Fn(usize) -> f64) -> Vec<Option<f64>> {
        let mut state = seed;
        let mut noise = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            (state >> 11) as f64 / (1_u64 << 53) as f64 - 0.5
        };
        (0..count).map(|index| Some(level(index) + noise())).collect()
    }

    #[test]
    fn a_step_is_found_with_its_way_back_and_across_gaps() {
        for seed in 0..20 {
            let mut values = noisy(seed, 300, |index| if index < 143 { 10.0 } else { 12.0 });
            values[100] = None;
            assert_eq!(find(&values).map(|step| (step.index, step.back_at)), Some((143, None)));
            let values = noisy(seed, 300, |index| if (50..70).contains(&index) { 20.0 } else { 10.0 });
            assert_eq!(find(&values).map(|step| (step.index, step.back_at)), Some((50, Some(70))));
        }
    }

    #[test]
    fn noise_an_outlier_and_a_drift_are_no_steps() {
        for seed in 0..50 {
            for count in [0, 5, 16, 300] {
                assert_eq!(find(&noisy(seed, count, |_| 10.0)), None);
                assert_eq!(
                    find(&noisy(seed, count, |index| if index + 2 == count { 99.0 } else { 10.0 })),
                    None
                );
                assert_eq!(find(&noisy(seed, count, |index| 10.0 * index as f64)), None, "{count}");
            }
        }
    }
}
