//! Breaks a profile down by one function's callers and callees, by source line, or by module.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::model::{Amount, Profile};

/// The callers and the callees of one function. Each list is heaviest first, and adds up to the total.
pub struct CallersAndCallees {
    /// An index into the profile's functions, as are those in the lists.
    pub function: usize,
    /// The samples that have the function anywhere on their stack.
    pub total: Amount,
    /// The callers of its outermost call. `None` stands for the stacks on which it is the outermost frame.
    pub callers: Vec<(Option<usize>, Amount)>,
    /// The callees of its innermost call. `None` stands for its own code.
    pub callees: Vec<(Option<usize>, Amount)>,
}

/// Returns the callers and the callees of the function with that index.
pub fn callers_and_callees(profile: &Profile, function: usize) -> CallersAndCallees {
    let (mut callers, mut callees) = (HashMap::new(), HashMap::new());
    let mut total = Amount::default();
    let mut functions = Vec::new();
    for (stack, amount) in &profile.stacks {
        functions.clear();
        functions.extend(profile.tables.frames(stack.node).map(|frame| frame.function));
        let Some(innermost) = functions.iter().position(|other| *other == function) else { continue };
        let outermost = functions.iter().rposition(|other| *other == function).unwrap_or(innermost);
        *callers.entry(functions.get(outermost + 1).copied()).or_default() += *amount;
        *callees.entry(functions[..innermost].last().copied()).or_default() += *amount;
        total += *amount;
    }
    CallersAndCallees { function, total, callers: heaviest_first(callers), callees: heaviest_first(callees) }
}

/// A source line that samples fall on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SampledLine<'a> {
    pub file: &'a str,
    pub number: u32,
    /// The index of the innermost function there.
    pub function: usize,
}

/// Returns the samples on each source line, heaviest first. With `within`, it returns only the lines of
/// that function and of those that are inlined into it.
pub fn by_line(profile: &Profile, within: Option<usize>) -> Vec<(SampledLine<'_>, Amount)> {
    let mut amounts = HashMap::new();
    for (stack, amount) in &profile.stacks {
        let location = profile.tables.innermost(stack.node);
        if let Some(line) = &location.line
            && within.is_none_or(|function| location.frames.iter().any(|frame| frame.function == function))
        {
            let function = location.frames[0].function;
            *amounts.entry(SampledLine { file: &line.file, number: line.number, function }).or_default() +=
                *amount;
        }
    }
    heaviest_first(amounts)
}

/// Returns the samples whose innermost function is in each module, heaviest first.
pub fn by_module(profile: &Profile) -> Vec<(&str, Amount)> {
    let tables = &profile.tables;
    let mut amounts = HashMap::new();
    for (stack, amount) in &profile.stacks {
        let function = &tables.functions[tables.innermost(stack.node).frames[0].function];
        *amounts.entry(function.module.as_str()).or_default() += *amount;
    }
    heaviest_first(amounts)
}

/// Sorts by weight, and equal weights by their keys, so that the order is the same in every run.
fn heaviest_first<Key: Copy + Ord>(amounts: HashMap<Key, Amount>) -> Vec<(Key, Amount)> {
    let mut sorted: Vec<_> = amounts.into_iter().collect();
    sorted.sort_by_key(|(key, amount)| (Reverse(amount.weight), *key));
    sorted
}
