//! Estimates the margin of a function's share of a window.
//!
//! A share is uncertain for two reasons: samples are few, and programs have phases. The first error is
//! binomial. The second shows in how the share varies between the window's time slices. The larger counts.

use std::f64::consts::FRAC_PI_2;

use crate::recording::merge::TIME_SLICES;
use crate::support::units::Estimate;

/// A weight of samples in each of a window's time slices.
pub type SliceWeights = [f64; TIME_SLICES];

/// Returns the share that `weights` have of `totals`, with a margin of `z` standard deviations. The window
/// has that many `samples`.
pub fn estimate_share(weights: &SliceWeights, totals: &SliceWeights, samples: f64, z: f64) -> Estimate {
    let total: f64 = totals.iter().sum();
    let share = weights.iter().sum::<f64>() / total;

    // This is the Agresti-Coull interval, which also holds for a share of 0.
    let adjusted_samples = samples + z * z;
    let adjusted_share = (share * samples + z * z / 2.0) / adjusted_samples;
    let binomial_margin = z * (adjusted_share * (1.0 - adjusted_share) / adjusted_samples).sqrt();

    let degrees_of_freedom = totals.iter().filter(|total| **total > 0.0).count().max(2) as f64 - 1.0;
    let squared_residuals: f64 =
        weights.iter().zip(totals).map(|(weight, total)| (weight - share * total).powi(2)).sum();
    // This is the quantile of Student's t, to first order, for the time slices of two windows together.
    let t = z * (1.0 + (z * z + 1.0) / (8.0 * degrees_of_freedom));
    let phase_margin =
        t * (squared_residuals * (degrees_of_freedom + 1.0) / degrees_of_freedom).sqrt() / total;

    Estimate { value: share, margin: binomial_margin.max(phase_margin) }
}

/// Returns the number of standard deviations beyond which both tails of a normal distribution together
/// have that `probability`. It is found by bisection.
pub fn normal_quantile(probability: f64) -> f64 {
    let (mut low, mut high) = (0.0_f64, 40.0);
    for _ in 0..50 {
        let middle = low.midpoint(high);
        if libm::erfc(middle / std::f64::consts::SQRT_2) > probability {
            low = middle;
        } else {
            high = middle;
        }
    }
    high
}

/// Does the same for Student's distribution with that many degrees of freedom, which must be at least 1.
pub fn student_quantile(probability: f64, degrees: usize) -> f64 {
    // The probability within t = sqrt(degrees) * tan(angle) is a finite series in the angle's cosine.
    let within = |angle: f64| {
        let (sine, cosine) = angle.sin_cos();
        let is_odd = degrees % 2 == 1;
        let (mut term, mut series) = (if is_odd { cosine } else { 1.0 }, 0.0);
        for power in (degrees % 2..degrees - 1).step_by(2) {
            series += term;
            term *= cosine * cosine * (power + 1) as f64 / (power + 2) as f64;
        }
        if is_odd { (angle + sine * series) / FRAC_PI_2 } else { sine * series }
    };
    let (mut low, mut high) = (0.0_f64, FRAC_PI_2);
    for _ in 0..50 {
        let middle = low.midpoint(high);
        if 1.0 - within(middle) > probability {
            low = middle;
        } else {
            high = middle;
        }
    }
    (degrees as f64).sqrt() * high.tan()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_those_of_the_normal_distribution() {
        assert!(
            (normal_quantile(0.05) - 1.95996).abs() < 1e-4 && (normal_quantile(1e-4) - 3.89059).abs() < 1e-4
        );
    }

    #[test]
    fn quantiles_are_those_of_students_distribution() {
        for (probability, degrees, expected) in
            [(0.05, 1, 12.706), (0.001, 4, 8.610), (0.01, 9, 3.250), (0.05, 9999, 1.960)]
        {
            assert!((student_quantile(probability, degrees) - expected).abs() < 1e-3, "{degrees}");
        }
    }

    #[test]
    fn a_function_that_comes_in_bursts_is_less_certain() {
        let totals = [1000.0; TIME_SLICES];
        let bursts = std::array::from_fn(|slice| if slice < TIME_SLICES / 4 { 1000.0 } else { 0.0 });
        let steady = estimate_share(&[250.0; TIME_SLICES], &totals, 32_000.0, 3.0);
        let bursty = estimate_share(&bursts, &totals, 32_000.0, 3.0);
        assert_eq!((steady.value, bursty.value), (0.25, 0.25));
        assert!(
            (steady.margin - 3.0 * (0.25 * 0.75 / 32_000.0_f64).sqrt()).abs() < 1e-4 && bursty.margin > 0.2
        );
    }
}
