//! Computes with values that are known only to within a margin, and formats them with the digits that they have.

use perftap_common::recording::frame::Unit;

use super::format::{number, per_second};

/// A value with a margin of error.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    pub value: f64,
    /// About how far the true value can lie to either side. It is 0 for an exact value.
    pub margin: f64,
}

impl Estimate {
    pub fn exact(value: f64) -> Self {
        Self { value, margin: 0.0 }
    }

    pub fn is_exact(self) -> bool {
        self.margin == 0.0
    }

    pub fn could_be_zero(self) -> bool {
        self.value.abs() <= self.margin
    }

    /// Multiplies by an exact factor, which must not be negative.
    pub fn multiplied_by(self, factor: f64) -> Self {
        Self { value: self.value * factor, margin: self.margin * factor }
    }

    /// Returns the quotient, or `None` if the divisor could be 0, since the quotient then has no bound.
    pub fn divided_by(self, divisor: Self) -> Option<Self> {
        if divisor.could_be_zero() {
            return None;
        }
        let value = self.value / divisor.value;
        let margin = (self.margin + value.abs() * divisor.margin) / (divisor.value.abs() - divisor.margin);
        Some(Self { value, margin })
    }

    /// Returns the power of ten of the margin's first digit, which is the value's last significant digit.
    fn last_place(self) -> i32 {
        // The addend keeps a margin such as 0.01 at its place when it is stored as 0.00999….
        (self.margin.log10() + 1e-9).floor() as i32
    }

    /// Drops the digits that are not significant, and rounds the margin up to one digit.
    pub fn rounded(self) -> Self {
        if self.is_exact() {
            return self;
        }
        let place = self.last_place();
        let step = 10_f64.powi(place.abs());
        // A power of ten below 1 has no exact form, so its reciprocal is used.
        let (to_steps, from_steps) = if place < 0 { (step, 1.0) } else { (1.0, step) };
        let round = |figure: f64, to_whole: fn(f64) -> f64| {
            to_whole(figure * to_steps / from_steps) * from_steps / to_steps
        };
        // Adding 0 turns -0 into 0.
        Self {
            value: round(self.value, f64::round) + 0.0,
            margin: round(self.margin, |steps| (steps - 1e-6).ceil()),
        }
    }

    /// Formats the value and the margin, both down to the same decimal place.
    fn digits(self) -> [String; 2] {
        let rounded = self.rounded();
        let place = rounded.last_place();
        [rounded.value, rounded.margin].map(|figure| {
            if figure == 0.0 && place < -6 {
                "0".into()
            } else if figure.abs() >= 1e9 || place < -6 {
                let decimals = (figure.abs().log10().floor() as i32 - place).clamp(0, 6) as usize;
                format!("{figure:.decimals$e}")
            } else {
                format!("{figure:.0$}", (-place).max(0) as usize)
            }
        })
    }

    /// Formats the value with its margin, as in `0.43 ±0.02`.
    pub fn text(self) -> String {
        if self.is_exact() {
            return number(self.value);
        }
        let [value, margin] = self.digits();
        format!("{value} ±{margin}")
    }

    /// Formats the value for a narrow column: `~0.43`, or `<0.02` where the value rounds to 0.
    pub fn brief(self) -> String {
        if self.is_exact() {
            return number(self.value);
        }
        let [value, margin] = self.digits();
        if self.rounded().value == 0.0 { format!("<{margin}") } else { format!("~{value}") }
    }
}

/// Formats a rate that may have a margin. A time with a margin is in seconds for each second.
pub fn estimated_per_second(rate: Estimate, unit: Unit) -> String {
    if rate.is_exact() {
        per_second(rate.value, unit)
    } else if unit != Unit::Nanoseconds {
        format!("~{}", per_second(rate.rounded().value, unit))
    } else if rate.value.max(rate.margin) >= 1e9 {
        rate.multiplied_by(1e-9).brief() + " s/s"
    } else {
        rate.multiplied_by(1e-6).brief() + " ms/s"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_has_no_digits_below_its_margin() {
        for (value, margin, text, brief) in [
            (0.43478, 0.017, "0.43 ±0.02", "~0.43"),
            (1.34, 0.01, "1.34 ±0.01", "~1.34"),
            (1.34, 0.96, "1 ±1", "~1"),
            (-0.001, 0.03, "0.00 ±0.03", "<0.03"),
            (5432.1, 250.0, "5400 ±300", "~5400"),
            (5.4321e9, 2e7, "5.43e9 ±20000000", "~5.43e9"),
            (1.2345e-7, 3e-9, "1.23e-7 ±3e-9", "~1.23e-7"),
            (1.2345, 0.0, "1.23", "1.23"),
        ] {
            let estimate = Estimate { value, margin };
            assert_eq!((&*estimate.text(), &*estimate.brief()), (text, brief));
        }
        assert_eq!(Estimate { value: 0.2999, margin: 0.11 }.rounded(), Estimate { value: 0.3, margin: 0.2 });
    }

    #[test]
    fn a_divisor_that_could_be_zero_gives_no_quotient() {
        assert_eq!(Estimate::exact(3.0).divided_by(Estimate { value: 10.0, margin: 10.0 }), None);
        let quotient = Estimate::exact(30.0).divided_by(Estimate { value: 20.0, margin: 10.0 });
        assert_eq!(quotient, Some(Estimate { value: 1.5, margin: 1.5 }));
    }
}
