//! Arithmetic over named values: `+ - * /`, parentheses and numbers.
//!
//! Names may have hyphens, as events do. A name with other signs in it goes in double quotes.

use std::fmt;

/// Also bounds how deep a formula nests.
pub const MAX_FORMULA_BYTES: usize = 512;

#[derive(Clone, Debug, PartialEq)]
pub enum Formula {
    Number(f64),
    Name(String),
    Operation(Box<Self>, char, Box<Self>),
}

/// Gives what a name stands for, or says why it stands for nothing.
pub type Resolver<'a> = &'a mut dyn FnMut(&str) -> Result<Formula, String>;

impl Formula {
    pub fn parse(text: &str, resolve: Resolver<'_>) -> Result<Self, String> {
        if text.len() > MAX_FORMULA_BYTES {
            return Err(format!("it is longer than {MAX_FORMULA_BYTES} bytes; shorten it"));
        }
        let mut parser = Parser { rest: text, resolve };
        let formula = parser.sum()?;
        match parser.rest.trim() {
            "" => Ok(formula),
            rest => Err(format!("an operator (+ - * /) is missing before {rest:?}")),
        }
    }

    /// Takes every name as it is written.
    pub fn parse_verbatim(text: &str) -> Result<Self, String> {
        Self::parse(text, &mut |name| Ok(Self::Name(name.into())))
    }

    /// `None` if a name has no value, or the result is no finite number.
    pub fn evaluate(&self, value: &dyn Fn(&str) -> Option<f64>) -> Option<f64> {
        let result = match self {
            Self::Number(number) => *number,
            Self::Name(name) => value(name)?,
            Self::Operation(left, operator, right) => {
                let (left, right) = (left.evaluate(value)?, right.evaluate(value)?);
                match operator {
                    '+' => left + right,
                    '-' => left - right,
                    '*' => left * right,
                    _ => left / right,
                }
            }
        };
        result.is_finite().then_some(result)
    }

    pub fn names(&self) -> Vec<&str> {
        match self {
            Self::Number(_) => Vec::new(),
            Self::Name(name) => vec![name],
            Self::Operation(left, _, right) => [left.names(), right.names()].concat(),
        }
    }

    fn precedence(&self) -> u8 {
        match self {
            Self::Operation(_, '+' | '-', _) => 0,
            Self::Operation(..) => 1,
            _ => 2,
        }
    }
}

impl fmt::Display for Formula {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) if *number >= 1e6 || (*number > 0.0 && *number < 1e-4) => {
                write!(f, "{number:e}")
            }
            Self::Number(number) => write!(f, "{number}"),
            Self::Name(name) if name.starts_with(char::is_alphabetic) && name_length(name) == name.len() => {
                f.write_str(name)
            }
            Self::Name(name) => write!(f, "\"{name}\""),
            Self::Operation(left, operator, right) => {
                let side =
                    |side: &Self, binds: bool| if binds { side.to_string() } else { format!("({side})") };
                let own = self.precedence();
                write!(
                    f,
                    "{} {operator} {}",
                    side(left, left.precedence() >= own),
                    side(right, right.precedence() > own)
                )
            }
        }
    }
}

/// A hyphen belongs to a name only if more of the name follows it.
fn name_length(text: &str) -> usize {
    let end = text.find(|c: char| !c.is_alphanumeric() && !"_-.:".contains(c)).unwrap_or(text.len());
    text[..end].trim_end_matches('-').len()
}

struct Parser<'a, 'r> {
    rest: &'a str,
    resolve: Resolver<'r>,
}

impl Parser<'_, '_> {
    fn take(&mut self, signs: &[char]) -> Option<char> {
        self.rest = self.rest.trim_start();
        let sign = self.rest.chars().next().filter(|c| signs.contains(c))?;
        self.rest = &self.rest[1..];
        Some(sign)
    }

    fn chain(
        &mut self,
        signs: &[char],
        operand: fn(&mut Self) -> Result<Formula, String>,
    ) -> Result<Formula, String> {
        let mut formula = operand(self)?;
        while let Some(sign) = self.take(signs) {
            formula = Formula::Operation(Box::new(formula), sign, Box::new(operand(self)?));
        }
        Ok(formula)
    }

    fn sum(&mut self) -> Result<Formula, String> {
        self.chain(&['+', '-'], |parser| parser.chain(&['*', '/'], Self::operand))
    }

    fn operand(&mut self) -> Result<Formula, String> {
        match self.take(&['(', '-', '"']) {
            Some('(') => {
                let inner = self.sum()?;
                self.take(&[')']).map(|_| inner).ok_or_else(|| "a ( is not closed; add a )".into())
            }
            Some('-') => {
                Ok(Formula::Operation(Box::new(Formula::Number(0.0)), '-', Box::new(self.operand()?)))
            }
            Some(_) => {
                let (name, rest) =
                    self.rest.split_once('"').ok_or("a quoted name is not closed; add a \"")?;
                self.rest = rest;
                (self.resolve)(name)
            }
            None if self.rest.starts_with(|c: char| c.is_ascii_digit() || c == '.') => self.number(),
            None if self.rest.starts_with(char::is_alphabetic) => self.name(),
            None if self.rest.is_empty() => Err("it ends where a name or a number should come".into()),
            None => Err(format!("a name or a number should come before {:?}", self.rest)),
        }
    }

    fn number(&mut self) -> Result<Formula, String> {
        let longest = (1..=self.rest.len().min(40))
            .rev()
            .find_map(|end| Some((end, self.rest.get(..end)?.parse::<f64>().ok()?)));
        let (end, number) = longest
            .filter(|(_, number)| number.is_finite())
            .ok_or_else(|| format!("{:?} is no number", self.rest))?;
        self.rest = &self.rest[end..];
        Ok(Formula::Number(number))
    }

    /// In `cycles-instructions` the hyphen is a minus, so the longest start that is known is taken.
    fn name(&mut self) -> Result<Formula, String> {
        let whole = &self.rest[..name_length(self.rest)];
        let (end, formula) = match (self.resolve)(whole) {
            Ok(formula) => (whole.len(), formula),
            Err(why) => whole
                .rmatch_indices('-')
                .find_map(|(end, _)| Some((end, (self.resolve)(&whole[..end]).ok()?)))
                .ok_or(why)?,
        };
        self.rest = &self.rest[end..];
        Ok(formula)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(name: &str) -> Option<f64> {
        [("page-faults", 12.0), ("cs", 4.0), ("msr/tsc/", 2.0), ("none", 0.0)]
            .iter()
            .find(|v| v.0 == name)
            .map(|v| v.1)
    }

    fn parse(text: &str) -> Result<Formula, String> {
        Formula::parse(text, &mut |name| {
            value(name).map(|_| Formula::Name(name.into())).ok_or(format!("no {name}"))
        })
    }

    #[test]
    fn evaluates_and_prints_what_reads_back_the_same() {
        for (text, expected) in [
            ("page-faults/cs", Some(3.0)),
            ("page-faults-cs-1", Some(7.0)),
            ("page-faults - (cs - 1)", Some(9.0)),
            ("1 + 2 * -cs / \"msr/tsc/\"", Some(-3.0)),
            ("2.5e-1*cs/(1e9/1e9)", Some(1.0)),
            ("cs / none", None),
        ] {
            let formula = parse(text).unwrap();
            assert_eq!(formula.evaluate(&value), expected, "{text}");
            assert_eq!(Formula::parse_verbatim(&formula.to_string()), Ok(formula));
        }
    }

    #[test]
    fn says_what_is_wrong() {
        for (text, phrase) in [
            ("cs +", "it ends"),
            ("(cs", "not closed"),
            ("cs cs", "operator"),
            ("cs % 2", "operator"),
            ("c", "no c"),
        ] {
            assert!(parse(text).unwrap_err().contains(phrase), "{text}");
        }
    }
}
