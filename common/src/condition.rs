//! Parses and evaluates a comparison of two formulas, as in `cpus < 0.5 for 2s`.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::clock::{self, DurationError};
use crate::formula::{Formula, FormulaError, Resolver};

/// An error quotes no more of a condition than this.
const MAX_QUOTED_CHARS: usize = 80;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot use the condition {quoted:?}: {why}")]
pub struct ConditionError {
    quoted: String,
    why: Reason,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
enum Reason {
    #[error(transparent)]
    Duration(#[from] DurationError),
    #[error(transparent)]
    Formula(#[from] FormulaError),
    #[error("it needs one of < <= > >=, as in 'cpus < 0.5'")]
    NotOneComparison,
    #[error("written out, it is too long; shorten it")]
    TooLongExpanded,
    #[error("it names no counter or metric; use one")]
    NoNames,
}

/// A parsed condition. It travels to agents on the board, so it holds its formulas as text.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Condition {
    /// The condition as the user wrote it.
    text: String,
    /// The left and the right formula, in the names that reports use and with metrics expanded.
    sides: [String; 2],
    is_less: bool,
    or_equal: bool,
    /// The time for which the comparison must hold, or 0 if it has no `for`.
    pub lasting_ns: u64,
}

/// The result of evaluating a condition's comparison once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Comparison {
    pub holds: bool,
    pub left: f64,
    pub right: f64,
}

impl Condition {
    pub fn parse(text: &str, resolve: Resolver<'_>) -> Result<Self, ConditionError> {
        let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
        Self::parse_single_spaced(&text, resolve)
            .map_err(|why| ConditionError { quoted: text.chars().take(MAX_QUOTED_CHARS).collect(), why })
    }

    fn parse_single_spaced(text: &str, resolve: Resolver<'_>) -> Result<Self, Reason> {
        let (comparison, lasting) = match text.to_ascii_lowercase().rfind(" for ") {
            Some(offset) => (&text[..offset], clock::parse_duration(&text[offset + " for ".len()..])?),
            None => (text, Duration::ZERO),
        };
        let [left, right] = comparison.split(['<', '>']).collect::<Vec<_>>()[..] else {
            return Err(Reason::NotOneComparison);
        };
        let mut expand = |side| Formula::parse(side, resolve).map(|formula| formula.to_string());
        let condition = Self {
            text: text.into(),
            sides: [expand(left)?, expand(right.strip_prefix('=').unwrap_or(right))?],
            is_less: comparison.contains('<'),
            or_equal: right.starts_with('='),
            lasting_ns: clock::nanos(lasting),
        };
        if condition.formulas().is_none() {
            return Err(Reason::TooLongExpanded);
        }
        if condition.names().is_empty() {
            return Err(Reason::NoNames);
        }
        Ok(condition)
    }

    fn formulas(&self) -> Option<[Formula; 2]> {
        Some([Formula::parse_verbatim(&self.sides[0]).ok()?, Formula::parse_verbatim(&self.sides[1]).ok()?])
    }

    /// Returns the names whose values the condition needs.
    pub fn names(&self) -> Vec<String> {
        self.formulas().iter().flatten().flat_map(Formula::names).map(Into::into).collect()
    }

    /// Evaluates the comparison, without regard to its `for`. Returns `None` if a side has no value.
    pub fn compare(&self, value_of: &dyn Fn(&str) -> Option<f64>) -> Option<Comparison> {
        let [left, right] = self.formulas()?.map(|formula| formula.evaluate(value_of));
        let (left, right) = (left?, right?);
        let holds = if left == right { self.or_equal } else { (left < right) == self.is_less };
        Some(Comparison { holds, left, right })
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metric;

    fn parse(text: &str) -> Result<Condition, ConditionError> {
        Condition::parse(text, &mut |name| metric::resolve(name, &[], &[]))
    }

    #[test]
    fn expands_a_metric_and_compares_it() {
        let condition = parse(" cpus<=0.5  FOR 2s").unwrap();
        assert_eq!(
            (condition.names(), condition.lasting_ns),
            (vec!["task-clock".into(), "seconds".into()], 2_000_000_000)
        );
        let holds = |clock| {
            condition.compare(&|name| Some(if name == "seconds" { 1.0 } else { clock })).unwrap().holds
        };
        assert_eq!([4e8, 5e8, 6e8].map(holds), [true, true, false]);
        assert_eq!(parse("page-faults-per-second > 1").unwrap().names(), ["page-faults", "seconds"]);
    }

    #[test]
    fn says_what_is_wrong() {
        for (text, why) in [
            ("cpus", "needs one of"),
            ("0 < cpus < 1", "needs one of"),
            ("cpus <", "it ends where"),
            ("cpsu < 1", "unknown event"),
            ("1 < 2", "names no counter"),
            ("cpus < 1 for ever", "not a time"),
        ] {
            assert!(parse(text).unwrap_err().to_string().contains(why), "{text}");
        }
    }
}
