//! Sums a profile by source line. In native code, inlined code is charged to the line that calls it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::mem;

use super::model::{Amount, LocationKind, Profile, SymbolizedLocation};
use super::stack_sums::{SelfAndTotal, StackAmount, StackSums, heaviest_first};
use crate::recording::symbols::SourceLine;
use crate::support::sum::{add_to, saturating_sum};

/// A source line that samples fall on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SampledLine<'a> {
    pub file: &'a str,
    pub number: u32,
    /// The index of the function that it is a line of.
    pub function: usize,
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
    pub fn key(self, SelfAndTotal { own, total }: &SelfAndTotal<impl StackAmount>) -> Reverse<(u64, u64)> {
        Reverse(match self {
            Self::Own => (own.weight(), total.weight()),
            Self::Total => (total.weight(), own.weight()),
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
        self.location.line_at(self.depth)
    }

    /// Returns whether this is the frame of the function that holds the machine code.
    fn is_outermost(&self) -> bool {
        self.depth + 1 == self.location.frames.len()
    }

    fn native_line(&self) -> Option<SampledLine<'a>> {
        self.sampled_line().filter(|_| self.location.kind == LocationKind::MachineCode)
    }

    fn sampled_line(&self) -> Option<SampledLine<'a>> {
        let line = self.line()?;
        Some(SampledLine { file: &line.file, number: line.number, function: self.function })
    }
}

/// Sums the samples by the keys that `key_of` gives their frames.
///
/// A sample is its own for one key at most: the first of its innermost location, or of its innermost one of Python.
pub fn sum_by<'a, Key: Ord + Copy, A: StackAmount>(
    profile: &'a Profile<A>,
    key_of: impl Fn(LocatedFrame<'a>) -> Option<Key>,
) -> BTreeMap<Key, SelfAndTotal<A>> {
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
    if numbers.is_empty() {
        return BTreeMap::new();
    }

    let mut sums = StackSums::new(numbers.len());
    for (stack_index, (stack, amount)) in profile.stacks.iter().enumerate() {
        let (mut is_first, mut is_first_python, mut has_owner) = (true, true, false);
        for index in tables.location_indices(stack.node) {
            let location = &tables.locations[index as usize];
            if !tables.is_code(location, stack.node) {
                continue;
            }
            let is_innermost = is_first || (is_first_python && location.is_python());
            is_first = false;
            is_first_python &= !location.is_python();
            for &number in &numbers_by_location[index as usize] {
                if is_innermost && !has_owner {
                    sums.add_own(number, amount);
                    has_owner = true;
                }
                sums.add_total(number, stack_index, amount);
            }
        }
    }
    let mut sums = sums.finish();
    let by_key = numbers.into_iter().map(|(key, number)| (key, mem::take(&mut sums[number])));
    by_key.filter(|(_, sum)| !sum.total.is_zero()).collect()
}

/// A source line, with the samples of what is inlined or called there.
pub struct ChargedLine<'a, A = Amount> {
    pub line: SampledLine<'a>,
    pub amounts: SelfAndTotal<A>,
}

/// Returns the lines of the native function with that index, also where it is inlined itself.
pub fn of_function<A: StackAmount>(
    profile: &Profile<A>,
    function: usize,
    order: SortOrder,
) -> Vec<ChargedLine<'_, A>> {
    charge_lines(profile, order, |frame| frame.function == function)
}

/// Returns the lines of the functions that hold the machine code. They add up to the self of those functions.
pub fn of_all_functions<A: StackAmount>(profile: &Profile<A>, order: SortOrder) -> Vec<ChargedLine<'_, A>> {
    charge_lines(profile, order, |frame| frame.is_outermost())
}

/// Returns the lines of inlined code, or only those of what is inlined into the function with the index `within`.
/// Here a sample is the own of its innermost line alone.
pub fn of_inlined_code<A: StackAmount>(
    profile: &Profile<A>,
    within: Option<usize>,
    order: SortOrder,
) -> Vec<ChargedLine<'_, A>> {
    charge_lines(profile, order, |frame| {
        let callers = &frame.location.frames[frame.depth + 1..];
        callers.iter().any(|caller| within.is_none_or(|function| caller.function == function))
            && within != Some(frame.function)
    })
}

fn charge_lines<'a, A: StackAmount>(
    profile: &'a Profile<A>,
    order: SortOrder,
    is_wanted: impl Fn(&LocatedFrame<'a>) -> bool,
) -> Vec<ChargedLine<'a, A>> {
    let mut lines = charged(sum_by(profile, |frame| frame.native_line().filter(|_| is_wanted(&frame))));
    lines.sort_by_cached_key(|line| order.key(&line.amounts));
    lines
}

fn charged<'a, A>(by_line: BTreeMap<SampledLine<'a>, SelfAndTotal<A>>) -> Vec<ChargedLine<'a, A>> {
    by_line.into_iter().map(|(line, amounts)| ChargedLine { line, amounts }).collect()
}

/// Returns the samples whose innermost line of native code is each line, heaviest first. In Rust or C++ that line is
/// mostly a library's.
pub fn innermost(profile: &Profile) -> Vec<(SampledLine<'_>, Amount)> {
    let mut amounts = HashMap::new();
    for (stack, amount) in &profile.stacks {
        let leaf = LocatedFrame::all(profile.tables.innermost(stack.node)).next();
        if let Some(line) = leaf.and_then(|frame| frame.native_line()) {
            *amounts.entry(line).or_default() += *amount;
        }
    }
    heaviest_first(amounts)
}

/// Returns every line of Python that is on some stack, by their own weight.
pub fn of_python<A: StackAmount>(profile: &Profile<A>) -> Vec<ChargedLine<'_, A>> {
    if !profile.tables.locations.iter().any(SymbolizedLocation::is_python) {
        return Vec::new();
    }
    let mut lines =
        charged(sum_by(profile, |frame| frame.sampled_line().filter(|_| frame.location.is_python())));
    lines.sort_by_cached_key(|line| (SortOrder::Own.key(&line.amounts), line.line));
    lines
}

/// Returns the lines of one Python function, by their total weight.
pub fn of_python_function(profile: &Profile, function: usize) -> Vec<ChargedLine<'_>> {
    let mut lines = of_python(profile);
    lines.retain(|line| line.line.function == function);
    lines.sort_by_key(|line| Reverse(line.amounts.total.weight));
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
                add_to(weights.entry(line).or_default().entry(callee).or_default(), amount.weight);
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
