//! One function's callers and callees, and the source lines that samples fall on.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::hash::Hash;

use super::model::{Amount, Profile};

/// The heaviest first.
fn ranked<T: Ord + Hash>(amounts: HashMap<T, Amount>) -> Vec<(T, Amount)> {
    let mut ranked: Vec<_> = amounts.into_iter().collect();
    ranked.sort_by(|a, b| (Reverse(a.1.weight), &a.0).cmp(&(Reverse(b.1.weight), &b.0)));
    ranked
}

/// Each list adds up to the total.
pub struct Neighbours {
    pub function: usize,
    pub total: Amount,
    /// Of its outermost call; `None` where that is the outermost frame that was found.
    pub callers: Vec<(Option<usize>, Amount)>,
    /// Of its innermost call; `None` for its own code.
    pub callees: Vec<(Option<usize>, Amount)>,
}

pub fn neighbours(profile: &Profile, function: usize) -> Neighbours {
    let (mut callers, mut callees, mut total) = (HashMap::new(), HashMap::new(), Amount::default());
    let mut stack = Vec::new();
    for (site, amount) in &profile.stacks {
        stack.clear();
        stack.extend(profile.code.frames(site.node).map(|frame| frame.function));
        let Some((inner, outer)) =
            stack.iter().position(|f| *f == function).zip(stack.iter().rposition(|f| *f == function))
        else {
            continue;
        };
        *callers.entry(stack.get(outer + 1).copied()).or_default() += *amount;
        *callees.entry(inner.checked_sub(1).map(|below| stack[below])).or_default() += *amount;
        total += *amount;
    }
    Neighbours { function, total, callers: ranked(callers), callees: ranked(callees) }
}

/// A file, a line, and the innermost function there.
pub type Line<'a> = (&'a str, u32, usize);

/// With `within`, only those of that function and of what is inlined into it.
pub fn lines(profile: &Profile, within: Option<usize>) -> Vec<(Line<'_>, Amount)> {
    let mut lines = HashMap::new();
    for (site, amount) in &profile.stacks {
        let place = profile.code.innermost(site.node);
        let is_within =
            within.is_none_or(|function| place.frames.iter().any(|frame| frame.function == function));
        if let Some((file, line)) = place.line.as_ref().filter(|_| is_within) {
            *lines.entry((file.as_str(), *line, place.frames[0].function)).or_default() += *amount;
        }
    }
    ranked(lines)
}

pub fn modules(profile: &Profile) -> Vec<(&str, Amount)> {
    let (code, mut modules) = (&profile.code, HashMap::new());
    for (site, amount) in &profile.stacks {
        *modules
            .entry(code.functions[code.innermost(site.node).frames[0].function].module.as_str())
            .or_default() += *amount;
    }
    ranked(modules)
}
