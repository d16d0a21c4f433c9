//! Breaks a profile down by one function's callers and callees, by source line, or by module.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::hotness;
use super::model::{Amount, FunctionKind, LocationKind, Profile, SymbolizedLocation, Window};

/// The callers and the callees of one function. Each list is heaviest first, and adds up to the total.
pub struct CallersAndCallees<'a> {
    pub profile: &'a Profile,
    /// An index into the profile's functions, as are those in the lists.
    pub function: usize,
    /// The samples that have the function anywhere on their stack.
    pub total: Amount,
    /// The callers of its outermost call. `None` stands for the stacks on which it is the outermost frame.
    pub callers: Vec<(Option<usize>, Amount)>,
    /// The callees of its innermost call. `None` stands for its own code.
    pub callees: Vec<(Option<usize>, Amount)>,
}

/// Returns the callers and the callees of the hottest function that is called `name`, or else of the hottest
/// whose name contains that. A Python function comes before a native one of the same name.
///
/// The native neighbours of a Python function are always the interpreter's, so it is taken from the script profile.
pub fn find<'a>(window: &'a Window, name: &str) -> Option<CallersAndCallees<'a>> {
    let mut best = None;
    for profile in [&window.profile].into_iter().chain(&window.script_profile) {
        for hotness in hotness::by_function(profile) {
            let function = hotness.function;
            let is_python = function.python().is_some() && function.is_called(name);
            if !function.name.contains(name) {
                continue;
            }
            let is_qualified_name = function.plain_name() == name;
            let rank =
                (function.is_called(name), is_python, is_python && is_qualified_name, hotness.total.weight);
            if best.as_ref().is_none_or(|(best_rank, _)| rank >= *best_rank) {
                let is_script = !matches!(function.kind, FunctionKind::Native | FunctionKind::Jit);
                // Only the script profile has the functions beyond those of the other.
                let is_beyond = hotness.index >= window.profile.tables.functions.len();
                let source =
                    if is_script || is_beyond { window.script_profile_or_all() } else { &window.profile };
                best = Some((rank, (source, hotness.index)));
            }
        }
    }
    best.map(|(_, (profile, function))| callers_and_callees(profile, function))
}

/// Returns the callers and the callees of the function with that index.
pub fn callers_and_callees(profile: &Profile, function: usize) -> CallersAndCallees<'_> {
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
    CallersAndCallees {
        profile,
        function,
        total,
        callers: heaviest_first(callers),
        callees: heaviest_first(callees),
    }
}

/// A source line that samples fall on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SampledLine<'a> {
    pub file: &'a str,
    pub number: u32,
    /// The index of the innermost function there.
    pub function: usize,
}

/// Returns the samples on each source line of native code, heaviest first. With `within`, it returns only the lines of
/// that function and of those that are inlined into it.
pub fn by_line(profile: &Profile, within: Option<usize>) -> Vec<(SampledLine<'_>, Amount)> {
    let mut amounts = HashMap::new();
    for (stack, amount) in &profile.stacks {
        let location = profile.tables.innermost(stack.node);
        if let Some(line) = &location.line
            && location.kind == LocationKind::MachineCode
            && within.is_none_or(|function| location.frames.iter().any(|frame| frame.function == function))
        {
            let function = location.frames[0].function;
            *amounts.entry(SampledLine { file: &line.file, number: line.number, function }).or_default() +=
                *amount;
        }
    }
    heaviest_first(amounts)
}

/// The samples of one line of Python.
pub struct ScriptLine<'a> {
    pub line: SampledLine<'a>,
    /// The samples in which it is the innermost line of Python, including the native code that it calls.
    pub own: Amount,
    /// The samples that have it anywhere on their stack. A recursive call counts once.
    pub total: Amount,
}

/// Returns every line of Python that is on some stack, by their own weight.
pub fn by_script_line(profile: &Profile) -> Vec<ScriptLine<'_>> {
    let tables = &*profile.tables;
    if !tables.locations.iter().any(SymbolizedLocation::is_python) {
        return Vec::new();
    }
    // Each line of Python has one location.
    let mut own = vec![Amount::default(); tables.locations.len()];
    let mut total = own.clone();
    let mut last_counted_stack = vec![usize::MAX; tables.locations.len()];
    for (stack_index, (stack, amount)) in profile.stacks.iter().enumerate() {
        let indices = tables.location_indices(stack.node).map(|index| index as usize);
        for (depth, index) in indices.filter(|index| tables.locations[*index].is_python()).enumerate() {
            if depth == 0 {
                own[index] += *amount;
            }
            if last_counted_stack[index] != stack_index {
                last_counted_stack[index] = stack_index;
                total[index] += *amount;
            }
        }
    }
    let mut lines = Vec::new();
    for (index, location) in tables.locations.iter().enumerate() {
        if let Some(line) = location.line.as_ref().filter(|_| total[index].samples > 0) {
            let line =
                SampledLine { file: &line.file, number: line.number, function: location.frames[0].function };
            lines.push(ScriptLine { line, own: own[index], total: total[index] });
        }
    }
    lines.sort_by_key(|line| (Reverse((line.own.weight, line.total.weight)), line.line));
    lines
}

/// Returns the lines of one Python function, by their total weight.
pub fn script_lines_of(profile: &Profile, function: usize) -> Vec<ScriptLine<'_>> {
    let mut lines = by_script_line(profile);
    lines.retain(|line| line.line.function == function);
    lines.sort_by_key(|line| Reverse(line.total.weight));
    lines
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
