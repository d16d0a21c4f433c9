//! Parses, prints and evaluates arithmetic over named values: `+ - * /`, parentheses and numbers.
//!
//! A name may contain hyphens, as those of events do. A name with any other sign goes in double quotes.

use std::fmt;

use crate::event::EventError;

/// The limit on a formula's length. It also bounds how deeply a formula nests.
pub const MAX_FORMULA_BYTES: usize = 512;

/// No more than this many bytes are tried as a number.
const MAX_NUMBER_BYTES: usize = 40;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormulaError {
    #[error("it is longer than {MAX_FORMULA_BYTES} bytes; shorten it")]
    TooLong,
    #[error("an operator (+ - * /) is missing before {0:?}")]
    MissingOperator(String),
    #[error("a name or a number should come before {0:?}")]
    MissingOperand(String),
    #[error("it ends where a name or a number should come")]
    UnexpectedEnd,
    #[error("a ( is not closed; add a )")]
    UnclosedParenthesis,
    #[error("a quoted name is not closed; add a \"")]
    UnclosedQuote,
    #[error("{0:?} is no number")]
    NotANumber(String),
    /// A name is no counter or metric, and does not parse as an event either.
    #[error(transparent)]
    Event(#[from] EventError),
    /// A resolver with names of its own has refused one, with this message.
    #[error("{0}")]
    Unresolved(String),
}

impl From<String> for FormulaError {
    fn from(message: String) -> Self {
        Self::Unresolved(message)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Formula {
    Number(f64),
    Name(String),
    Operation(Box<Self>, Operator, Box<Self>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
}

impl Operator {
    fn symbol(self) -> char {
        match self {
            Self::Add => '+',
            Self::Subtract => '-',
            Self::Multiply => '*',
            Self::Divide => '/',
        }
    }
}

/// Returns the formula that a name stands for, or says why it stands for nothing.
pub type Resolver<'a> = &'a mut dyn FnMut(&str) -> Result<Formula, FormulaError>;

impl Formula {
    /// Parses a formula, and replaces each name by what `resolve` returns for it.
    pub fn parse(text: &str, resolve: Resolver<'_>) -> Result<Self, FormulaError> {
        if text.len() > MAX_FORMULA_BYTES {
            return Err(FormulaError::TooLong);
        }
        let mut parser = Parser { rest: text, resolve };
        let formula = parser.parse_sum()?;
        match parser.rest.trim() {
            "" => Ok(formula),
            rest => Err(FormulaError::MissingOperator(rest.into())),
        }
    }

    /// Parses a formula, and keeps every name as it is written.
    pub fn parse_verbatim(text: &str) -> Result<Self, FormulaError> {
        Self::parse(text, &mut |name| Ok(Self::Name(name.into())))
    }

    pub(crate) fn operation(left: Self, operator: Operator, right: Self) -> Self {
        Self::Operation(Box::new(left), operator, Box::new(right))
    }

    /// Returns `None` if a name has no value, or if any step gives a number that is not finite.
    pub fn evaluate(&self, value_of: &dyn Fn(&str) -> Option<f64>) -> Option<f64> {
        let result = match self {
            Self::Number(number) => *number,
            Self::Name(name) => value_of(name)?,
            Self::Operation(left, operator, right) => {
                let (left, right) = (left.evaluate(value_of)?, right.evaluate(value_of)?);
                match operator {
                    Operator::Add => left + right,
                    Operator::Subtract => left - right,
                    Operator::Multiply => left * right,
                    Operator::Divide => left / right,
                }
            }
        };
        result.is_finite().then_some(result)
    }

    /// Returns the names from left to right, each as often as it occurs.
    pub fn names(&self) -> Vec<&str> {
        match self {
            Self::Number(_) => Vec::new(),
            Self::Name(name) => vec![name],
            Self::Operation(left, _, right) => [left.names(), right.names()].concat(),
        }
    }

    fn precedence(&self) -> u8 {
        match self {
            Self::Operation(_, Operator::Add | Operator::Subtract, _) => 0,
            Self::Operation(_, Operator::Multiply | Operator::Divide, _) => 1,
            Self::Number(_) | Self::Name(_) => 2,
        }
    }
}

/// The text has only the parentheses that it needs, and parses back to the same formula.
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
                let spell = |operand: &Self, needs_parentheses: bool| {
                    if needs_parentheses { format!("({operand})") } else { operand.to_string() }
                };
                let left = spell(left, left.precedence() < self.precedence());
                let right = spell(right, right.precedence() <= self.precedence());
                write!(f, "{left} {} {right}", operator.symbol())
            }
        }
    }
}

/// Returns the length of the unquoted name that `text` begins with. A hyphen belongs to a name only if
/// more of the name follows it.
fn name_length(text: &str) -> usize {
    let end = text.find(|c: char| !c.is_alphanumeric() && !"_-.:".contains(c)).unwrap_or(text.len());
    text[..end].trim_end_matches('-').len()
}

/// A recursive-descent parser.
struct Parser<'a, 'r> {
    rest: &'a str,
    resolve: Resolver<'r>,
}

impl Parser<'_, '_> {
    /// Skips white space, and then consumes `symbol` if that comes next.
    fn accept(&mut self, symbol: char) -> bool {
        self.rest = self.rest.trim_start();
        let Some(rest) = self.rest.strip_prefix(symbol) else { return false };
        self.rest = rest;
        true
    }

    fn parse_sum(&mut self) -> Result<Formula, FormulaError> {
        self.parse_left_associative([Operator::Add, Operator::Subtract], Self::parse_product)
    }

    fn parse_product(&mut self) -> Result<Formula, FormulaError> {
        self.parse_left_associative([Operator::Multiply, Operator::Divide], Self::parse_operand)
    }

    fn parse_left_associative(
        &mut self,
        operators: [Operator; 2],
        parse_side: fn(&mut Self) -> Result<Formula, FormulaError>,
    ) -> Result<Formula, FormulaError> {
        let mut formula = parse_side(self)?;
        while let Some(operator) = operators.into_iter().find(|operator| self.accept(operator.symbol())) {
            formula = Formula::operation(formula, operator, parse_side(self)?);
        }
        Ok(formula)
    }

    fn parse_operand(&mut self) -> Result<Formula, FormulaError> {
        if self.accept('(') {
            let inner = self.parse_sum()?;
            if self.accept(')') { Ok(inner) } else { Err(FormulaError::UnclosedParenthesis) }
        } else if self.accept('-') {
            Ok(Formula::operation(Formula::Number(0.0), Operator::Subtract, self.parse_operand()?))
        } else if self.accept('"') {
            let (name, rest) = self.rest.split_once('"').ok_or(FormulaError::UnclosedQuote)?;
            self.rest = rest;
            (self.resolve)(name)
        } else if self.rest.starts_with(|c: char| c.is_ascii_digit() || c == '.') {
            self.parse_number()
        } else if self.rest.starts_with(char::is_alphabetic) {
            self.parse_name()
        } else if self.rest.is_empty() {
            Err(FormulaError::UnexpectedEnd)
        } else {
            Err(FormulaError::MissingOperand(self.rest.into()))
        }
    }

    /// Consumes the longest prefix that is a number.
    fn parse_number(&mut self) -> Result<Formula, FormulaError> {
        let longest = (1..=self.rest.len().min(MAX_NUMBER_BYTES))
            .rev()
            .find_map(|end| Some((end, self.rest.get(..end)?.parse::<f64>().ok()?)));
        let (end, number) = longest
            .filter(|(_, number)| number.is_finite())
            .ok_or_else(|| FormulaError::NotANumber(self.rest.into()))?;
        self.rest = &self.rest[end..];
        Ok(Formula::Number(number))
    }

    /// Consumes the longest name that resolves, because in `cycles-instructions` the hyphen is a minus.
    fn parse_name(&mut self) -> Result<Formula, FormulaError> {
        let whole = &self.rest[..name_length(self.rest)];
        let (end, formula) = match (self.resolve)(whole) {
            Ok(formula) => (whole.len(), formula),
            Err(error) => whole
                .rmatch_indices('-')
                .find_map(|(end, _)| Some((end, (self.resolve)(&whole[..end]).ok()?)))
                .ok_or(error)?,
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
            .find(|(known, _)| *known == name)
            .map(|(_, value)| *value)
    }

    fn parse(text: &str) -> Result<Formula, FormulaError> {
        Formula::parse(text, &mut |name| {
            value(name).map(|_| Formula::Name(name.into())).ok_or(format!("no {name}").into())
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
            assert!(parse(text).unwrap_err().to_string().contains(phrase), "{text}");
        }
    }
}
