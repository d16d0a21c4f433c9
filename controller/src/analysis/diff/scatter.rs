//! Judges a difference by the scatter between the windows that have been merged on either side.
//!
//! Both sides are taken to scatter alike. So against a baseline of many, a single window has changed if it lies outside
//! the interval in which the baseline predicts another of its own.

use super::statistics;
use crate::analysis::model::Window;

/// The two sides need this many windows together. With fewer, the scatter is too uncertain to judge anything by.
pub const MIN_WINDOWS: usize = 6;

pub fn has_enough_windows(windows: [&Window; 2]) -> bool {
    windows.iter().map(|window| window.parts.len().max(1)).sum::<usize>() >= MIN_WINDOWS
}

/// The sums of one side's values. Each is taken from the first, so that a large mean costs no precision.
#[derive(Clone, Copy, Default)]
pub struct Scatter {
    count: usize,
    first: f64,
    sum: f64,
    squares: f64,
}

impl Scatter {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut scatter = Self::default();
        for value in values {
            scatter.add(value);
        }
        scatter
    }

    pub fn add(&mut self, value: f64) {
        self.add_many(value, 1);
    }

    /// Adds zeros until there are `count` values.
    pub fn padded_to(mut self, count: usize) -> Self {
        self.add_many(0.0, count.saturating_sub(self.count));
        self
    }

    fn add_many(&mut self, value: f64, times: usize) {
        if self.count == 0 {
            self.first = value;
        }
        self.count += times;
        self.sum += times as f64 * (value - self.first);
        self.squares += times as f64 * (value - self.first).powi(2);
    }

    fn squared_error(self) -> f64 {
        (self.squares - self.sum * self.sum / self.count as f64).max(0.0)
    }
}

/// Gives margins that a difference by chance exceeds with a given probability.
pub struct Judge {
    probability: f64,
    /// The last number of degrees of freedom, which most figures share, and its quantile.
    quantile: (usize, f64),
}

impl Judge {
    pub fn new(probability: f64) -> Self {
        Self { probability, quantile: (0, 0.0) }
    }

    /// Returns the margin of the difference between the sides' means, or `None` if they have too few values.
    pub fn margin(&mut self, [a, b]: [Scatter; 2]) -> Option<f64> {
        if a.count == 0 || b.count == 0 || a.count + b.count < MIN_WINDOWS {
            return None;
        }
        let degrees = a.count + b.count - 2;
        if self.quantile.0 != degrees {
            self.quantile = (degrees, statistics::student_quantile(self.probability, degrees));
        }
        let variance = (a.squared_error() + b.squared_error()) / degrees as f64;
        Some(self.quantile.1 * (variance * (1.0 / a.count as f64 + 1.0 / b.count as f64)).sqrt())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_window_is_judged_by_the_prediction_interval() {
        // The deviation is the root of 2.5, and Student's t for 4 degrees of freedom is 2.776.
        let sides = [Scatter::of([1.0, 2.0, 3.0, 4.0, 5.0].map(|value| 1e12 + value)), Scatter::of([7.0])];
        assert!((Judge::new(0.05).margin(sides).unwrap() - 2.776 * (2.5 * 1.2_f64).sqrt()).abs() < 0.01);
        assert_eq!(Judge::new(0.05).margin([Scatter::of([1.0, 2.0]), Scatter::of([7.0])]), None);
    }
}
