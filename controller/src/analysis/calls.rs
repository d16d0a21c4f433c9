//! Breaks a profile down by one function's callers and callees, or by module.

use std::collections::HashMap;

use super::hotness;
use super::model::{Amount, FunctionKind, Profile, Window};
use super::stack_sums::{StackAmount, heaviest_first};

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
            if !function.name.contains(name) {
                continue;
            }
            let is_python = function.python().is_some() && function.is_called(name);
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

/// Returns the samples whose innermost function is in each module, heaviest first.
pub fn by_module<A: StackAmount>(profile: &Profile<A>) -> Vec<(&str, A)> {
    let mut amounts: HashMap<&str, A> = HashMap::new();
    for (stack, amount) in &profile.stacks {
        amounts.entry(&profile.tables.innermost_function(stack.node).module).or_default().add_all(amount);
    }
    heaviest_first(amounts)
}
