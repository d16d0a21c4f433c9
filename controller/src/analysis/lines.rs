//! Sums a profile by the source lines of native code, with inlined code charged to the line that calls it.
//!
//! `calls::by_line` gives each sample to its innermost line, which in Rust or C++ is mostly a library's.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::calls::SampledLine;
use super::model::{Amount, LocationKind, Profile, SymbolizedLocation};
use crate::recording::symbols::SourceLine;

/// The samples of a function, a line, an instruction or a module.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SelfAndTotal {
    /// The samples in its own code and in what is inlined there. For Python, that is all native code that it calls.
    pub own: Amount,
    /// The samples that have it anywhere on their stack. A recursive call counts once.
    pub total: Amount,
}

/// The column by which a table is sorted.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum SortOrder {
    #[default]
    Own,
    Total,
}

impl SortOrder {
    /// Returns a key that sorts the heaviest first.
    pub fn key(self, SelfAndTotal { own, total }: SelfAndTotal) -> Reverse<(u64, u64)> {
        Reverse(match self {
            Self::Own => (own.weight, total.weight),
            Self::Total => (total.weight, own.weight),
        })
    }

    /// Returns whether a table in this order has a row for something with these samples.
    pub fn lists(self, amounts: SelfAndTotal) -> bool {
        self == Self::Total || amounts.own.samples > 0
    }
}

/// One frame of one stack.
#[derive(Clone, Copy)]
pub struct FrameOnStack<'a> {
    pub location: &'a SymbolizedLocation,
    /// The number of inlined frames of the location that are inward of this one.
    pub depth: usize,
    pub function: usize,
    /// The function of the next frame inward.
    pub callee: Option<usize>,
}

impl<'a> FrameOnStack<'a> {
    /// Returns the line that the frame's own function is at.
    pub fn line(&self) -> Option<&'a SourceLine> {
        match self.depth.checked_sub(1) {
            None => self.location.line.as_ref(),
            Some(caller) => self.location.caller_lines.get(caller)?.as_ref(),
        }
    }

    /// Returns whether this is the frame of the function that holds the machine code.
    pub fn is_outermost(&self) -> bool {
        self.depth + 1 == self.location.frames.len()
    }

    fn native_line(&self) -> Option<SampledLine<'a>> {
        let line = self.line().filter(|_| self.location.kind == LocationKind::MachineCode)?;
        Some(SampledLine { file: &line.file, number: line.number, function: self.function })
    }
}

/// Sums the samples by the keys that `key_of` gives their frames.
///
/// A sample is its own for one key at most: the first of its innermost location, or of its innermost one of Python.
pub fn sum_by<'a, Key: Ord + Copy>(
    profile: &'a Profile,
    key_of: impl Fn(FrameOnStack<'a>) -> Option<Key>,
) -> BTreeMap<Key, SelfAndTotal> {
    // Each sum has the index of the last stack that its total has counted.
    let mut sums: BTreeMap<Key, (SelfAndTotal, Option<usize>)> = BTreeMap::new();
    for (stack_index, (stack, amount)) in profile.stacks.iter().enumerate() {
        let (mut callee, mut is_below_python, mut has_owner) = (None, false, false);
        for location in profile.tables.code_locations(stack.node) {
            let is_innermost = if location.is_python() { !is_below_python } else { callee.is_none() };
            is_below_python |= location.is_python();
            for (depth, frame) in location.frames.iter().enumerate() {
                let key = key_of(FrameOnStack { location, depth, function: frame.function, callee });
                callee = Some(frame.function);
                let Some(key) = key else { continue };
                let (sum, last_counted_stack) = sums.entry(key).or_default();
                if is_innermost && !has_owner {
                    sum.own += *amount;
                    has_owner = true;
                }
                if last_counted_stack.replace(stack_index) != Some(stack_index) {
                    sum.total += *amount;
                }
            }
        }
    }
    sums.into_iter().map(|(key, (sum, _))| (key, sum)).collect()
}

/// A source line of native code, with the samples of what is inlined or called there.
pub struct ChargedLine<'a> {
    pub line: SampledLine<'a>,
    pub amounts: SelfAndTotal,
    /// The function, inlined or not, that has more than half of the total, if one does.
    pub mostly_in: Option<usize>,
}

/// Returns the lines of the function with that index, also where it is inlined itself.
pub fn of_function(profile: &Profile, function: usize, order: SortOrder) -> Vec<ChargedLine<'_>> {
    charge_lines(profile, order, |frame| frame.function == function)
}

/// Returns the lines of the functions that hold the machine code. They add up to the self of those functions.
pub fn of_all_functions(profile: &Profile, order: SortOrder) -> Vec<ChargedLine<'_>> {
    charge_lines(profile, order, |frame| frame.is_outermost())
}

/// Returns the lines of inlined code, or only those of what is inlined into the function with the index `within`.
/// Here a sample is the own of its innermost line alone.
pub fn of_inlined_code(profile: &Profile, within: Option<usize>, order: SortOrder) -> Vec<ChargedLine<'_>> {
    charge_lines(profile, order, |frame| {
        let callers = &frame.location.frames[frame.depth + 1..];
        callers.iter().any(|caller| within.is_none_or(|function| caller.function == function))
            && within != Some(frame.function)
    })
}

fn charge_lines<'a>(
    profile: &'a Profile,
    order: SortOrder,
    is_wanted: impl Fn(&FrameOnStack<'a>) -> bool,
) -> Vec<ChargedLine<'a>> {
    let line_of = |frame: FrameOnStack<'a>| Some(frame).filter(&is_wanted)?.native_line();
    let by_line = sum_by(profile, line_of);
    let mut main_callees = BTreeMap::new();
    for ((line, callee), amounts) in sum_by(profile, |frame| line_of(frame).zip(frame.callee)) {
        if amounts.total.weight > by_line[&line].total.weight / 2 {
            main_callees.insert(line, callee);
        }
    }
    let mut lines = Vec::new();
    for (line, amounts) in by_line {
        lines.push(ChargedLine { line, amounts, mostly_in: main_callees.get(&line).copied() });
    }
    lines.sort_by_key(|line| order.key(line.amounts));
    lines
}

/// Returns the samples of each module that is on some stack.
pub fn by_module(profile: &Profile) -> BTreeMap<&str, SelfAndTotal> {
    sum_by(profile, |frame| Some(&*profile.tables.functions[frame.function].module))
}
