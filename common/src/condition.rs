//! A comparison of two formulas, as in `cpus < 0.5 for 2s`.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::clock;
use crate::formula::{Formula, Resolver};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Condition {
    /// As the user wrote it.
    text: String,
    /// Over the names that reports use, with metrics written out.
    sides: [String; 2],
    is_less: bool,
    or_equal: bool,
    /// For how long it must hold.
    pub lasting_ns: u64,
}

impl Condition {
    pub fn parse(text: &str, resolve: Resolver<'_>) -> Result<Self, String> {
        let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
        let fault = |why: String| {
            format!("cannot use the condition {:?}: {why}", text.chars().take(80).collect::<String>())
        };
        let (comparison, lasting) = match text.to_ascii_lowercase().rfind(" for ") {
            Some(at) => (&text[..at], clock::parse_duration(&text[at + " for ".len()..]).map_err(fault)?),
            None => (&text[..], Default::default()),
        };
        let [left, right] = comparison.split(['<', '>']).collect::<Vec<_>>()[..] else {
            return Err(fault("it needs one of < <= > >=, as in 'cpus < 0.5'".into()));
        };
        let mut side = |text| Formula::parse(text, resolve).map(|formula| formula.to_string()).map_err(fault);
        let sides = [side(left)?, side(right.strip_prefix('=').unwrap_or(right))?];
        let (is_less, or_equal) = (comparison.contains('<'), right.starts_with('='));
        let condition =
            Self { sides, is_less, or_equal, lasting_ns: clock::nanos(lasting), text: text.clone() };
        match condition.formulas() {
            None => Err(fault("written out, it is too long; shorten it".into())),
            Some(_) if condition.names().is_empty() => {
                Err(fault("it names no counter or metric; use one".into()))
            }
            Some(_) => Ok(condition),
        }
    }

    fn formulas(&self) -> Option<[Formula; 2]> {
        Some([Formula::parse_verbatim(&self.sides[0]).ok()?, Formula::parse_verbatim(&self.sides[1]).ok()?])
    }

    pub fn names(&self) -> Vec<String> {
        self.formulas().iter().flatten().flat_map(Formula::names).map(Into::into).collect()
    }

    /// Whether it holds, and the values of its sides. `None` if one has no value.
    pub fn evaluate(&self, value: &dyn Fn(&str) -> Option<f64>) -> Option<(bool, [f64; 2])> {
        let [left, right] = self.formulas()?.map(|formula| formula.evaluate(value));
        let (left, right) = (left?, right?);
        Some((if left == right { self.or_equal } else { (left < right) == self.is_less }, [left, right]))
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

    fn parse(text: &str) -> Result<Condition, String> {
        Condition::parse(text, &mut |name| metric::resolve(name, &[], &[]))
    }

    #[test]
    fn compares_a_metric_written_out() {
        let condition = parse(" cpus<=0.5  FOR 2s").unwrap();
        assert_eq!(
            (condition.names(), condition.lasting_ns),
            (vec!["task-clock".into(), "seconds".into()], 2_000_000_000)
        );
        let holds =
            |clock| condition.evaluate(&|name| Some(if name == "seconds" { 1.0 } else { clock })).unwrap().0;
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
            assert!(parse(text).unwrap_err().contains(why), "{text}");
        }
    }
}
