//! A figure that is known only to within a margin, and the digits that it therefore has.

use super::number;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    pub value: f64,
    /// About how far the true value can be either way; 0 for an exact figure.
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

    pub fn times(self, factor: f64) -> Self {
        Self { value: self.value * factor, margin: self.margin * factor }
    }

    /// `None` if the divisor could be 0, since the quotient then has no bound.
    pub fn over(self, divisor: Self) -> Option<Self> {
        if divisor.could_be_zero() {
            return None;
        }
        let value = self.value / divisor.value;
        let margin = (self.margin + value.abs() * divisor.margin) / (divisor.value.abs() - divisor.margin);
        Some(Self { value, margin })
    }

    /// The power of ten of the margin's first digit, which is the value's last.
    fn last_place(self) -> i32 {
        // The addend keeps a margin such as 0.01 at its place when it is stored as 0.00999….
        (self.margin.log10() + 1e-9).floor() as i32
    }

    /// Drops the digits that say nothing, and rounds the margin up to one digit.
    pub fn rounded(self) -> Self {
        if self.is_exact() {
            return self;
        }
        let place = self.last_place();
        let step = 10_f64.powi(place.abs());
        // A power of ten below 1 has no exact form, so it is its reciprocal that is used.
        let (to_steps, from_steps) = if place < 0 { (step, 1.0) } else { (1.0, step) };
        let round =
            |figure: f64, how: fn(f64) -> f64| how(figure * to_steps / from_steps) * from_steps / to_steps;
        // Adding 0 turns -0 into 0.
        Self {
            value: round(self.value, f64::round) + 0.0,
            margin: round(self.margin, |steps| (steps - 1e-6).ceil()),
        }
    }

    /// The value and the margin, down to the same place.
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

    /// As in `0.43 ±0.02`.
    pub fn text(self) -> String {
        if self.is_exact() {
            return number(self.value);
        }
        let [value, margin] = self.digits();
        format!("{value} ±{margin}")
    }

    /// For a narrow column: `~0.43`, or `<0.02` where the value rounds to 0.
    pub fn brief(self) -> String {
        if self.is_exact() {
            return number(self.value);
        }
        let [value, margin] = self.digits();
        if self.rounded().value == 0.0 { format!("<{margin}") } else { format!("~{value}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_figure_ends_where_its_margin_begins() {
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
    fn what_could_be_zero_is_no_divisor() {
        assert_eq!(Estimate::exact(3.0).over(Estimate { value: 10.0, margin: 10.0 }), None);
        let quotient = Estimate::exact(30.0).over(Estimate { value: 20.0, margin: 10.0 });
        assert_eq!(quotient, Some(Estimate { value: 1.5, margin: 1.5 }));
    }
}
