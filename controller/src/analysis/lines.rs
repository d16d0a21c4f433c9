//! Sums a profile by the source lines of native code, with inlined code charged to the line that calls it.
//!
//! `calls::by_line` gives each sample to its innermost line, which in Rust or C++ is mostly a library's.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::calls::SampledLine;
use super::model::{Amount, LocationKind, Profile, SymbolizedLocation};
use super::sum::saturating_sum;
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

/// One frame of a location.
#[derive(Clone, Copy)]
pub struct LocatedFrame<'a> {
    pub location: &'a SymbolizedLocation,
    /// The number of inlined frames of the location that are inward of this one.
    pub depth: usize,
    pub function: usize,
}

impl<'a> LocatedFrame<'a> {
    /// Returns the frames of a location, innermost first.
    fn all(location: &'a SymbolizedLocation) -> impl Iterator<Item = Self> {
        let frames = location.frames.iter().enumerate();
        frames.map(move |(depth, frame)| Self { location, depth, function: frame.function })
    }

    /// Returns the line that the frame's own function is at.
    pub fn line(&self) -> Option<&'a SourceLine> {
        match self.depth.checked_sub(1) {
            None => self.location.line.as_ref(),
            Some(caller) => self.location.caller_lines.get(caller)?.as_ref(),
        }
    }

    /// Returns whether this is the frame of the function that holds the machine code.
    fn is_outermost(&self) -> bool {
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
    key_of: impl Fn(LocatedFrame<'a>) -> Option<Key>,
) -> BTreeMap<Key, SelfAndTotal> {
    // The locations are far fewer than the frames on all stacks, so their keys are found and numbered first.
    let tables = &*profile.tables;
    let mut numbers: BTreeMap<Key, usize> = BTreeMap::new();
    let mut numbers_by_location = Vec::with_capacity(tables.locations.len());
    for location in &tables.locations {
        let mut of_location = Vec::new();
        for key in LocatedFrame::all(location).filter_map(&key_of) {
            let next = numbers.len();
            of_location.push(*numbers.entry(key).or_insert(next));
        }
        numbers_by_location.push(of_location);
    }

    let mut sums = vec![SelfAndTotal::default(); numbers.len()];
    let mut last_counted_stack = vec![usize::MAX; numbers.len()];
    for (stack_index, (stack, amount)) in profile.stacks.iter().enumerate() {
        let (mut is_first, mut is_first_python, mut has_owner) = (true, true, false);
        for index in tables.location_indices(stack.node) {
            let location = &tables.locations[index as usize];
            let is_needless =
                location.kind == LocationKind::UnreadPython && tables.has_trampolines(stack.node);
            if location.is_unwind_mark() || is_needless {
                continue;
            }
            let is_innermost = is_first || (is_first_python && location.is_python());
            is_first = false;
            is_first_python &= !location.is_python();
            for &number in &numbers_by_location[index as usize] {
                if is_innermost && !has_owner {
                    sums[number].own += *amount;
                    has_owner = true;
                }
                if last_counted_stack[number] != stack_index {
                    last_counted_stack[number] = stack_index;
                    sums[number].total += *amount;
                }
            }
        }
    }
    let by_key = numbers.into_iter().map(|(key, number)| (key, sums[number]));
    by_key.filter(|(_, sum)| sum.total != Amount::default()).collect()
}

/// A source line of native code, with the samples of what is inlined or called there.
pub struct ChargedLine<'a> {
    pub line: SampledLine<'a>,
    pub amounts: SelfAndTotal,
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
    is_wanted: impl Fn(&LocatedFrame<'a>) -> bool,
) -> Vec<ChargedLine<'a>> {
    let by_line = sum_by(profile, |frame| frame.native_line().filter(|_| is_wanted(&frame)));
    let mut lines = Vec::from_iter(by_line.into_iter().map(|(line, amounts)| ChargedLine { line, amounts }));
    lines.sort_by_key(|line| order.key(line.amounts));
    lines
}

/// Returns for each line of a function the callee, inlined or not, that has over half of the line's total, if one does.
pub fn main_callees(profile: &Profile, function: usize) -> BTreeMap<SampledLine<'_>, usize> {
    let mut weights: BTreeMap<SampledLine<'_>, BTreeMap<Option<usize>, u64>> = BTreeMap::new();
    for (stack, amount) in &profile.stacks {
        let (mut callee, mut counted_lines) = (None, Vec::new());
        for frame in profile.tables.code_locations(stack.node).flat_map(LocatedFrame::all) {
            if frame.function == function
                && let Some(line) = frame.native_line()
                && !counted_lines.contains(&line)
            {
                counted_lines.push(line);
                let weight = weights.entry(line).or_default().entry(callee).or_default();
                *weight = weight.saturating_add(amount.weight);
            }
            callee = Some(frame.function);
        }
    }
    let mut callees = BTreeMap::new();
    for (line, by_callee) in weights {
        let total = saturating_sum(by_callee.values().copied());
        if let Some((Some(callee), _)) = by_callee.into_iter().find(|(_, weight)| *weight > total / 2) {
            callees.insert(line, callee);
        }
    }
    callees
}

/// Returns the samples of each module that is on some stack.
pub fn by_module(profile: &Profile) -> BTreeMap<&str, SelfAndTotal> {
    sum_by(profile, |frame| Some(&*profile.tables.functions[frame.function].module))
}
