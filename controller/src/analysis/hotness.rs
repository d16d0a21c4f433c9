//! Sums a profile by function, which gives the flat list of a report.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::model::{Amount, Function, Profile};

/// The samples of one function.
#[derive(Clone, Debug)]
pub struct Hotness<'a> {
    /// The function's index in the profile.
    pub index: usize,
    pub function: &'a Function,
    /// The samples in which it is the innermost function, inlined or not.
    pub innermost: Amount,
    /// The samples in its own machine code, including what is inlined into it. `perf report` shows this.
    pub own_code: Amount,
    /// The samples that have it anywhere on their stack. A recursive function counts once.
    pub total: Amount,
    /// The inlined function that has more than half of `own_code`, if one does.
    pub mostly_in: Option<&'a Function>,
}

/// Returns every function that is on some stack, hottest first.
pub fn by_function(profile: &Profile) -> Vec<Hotness<'_>> {
    let tables = &*profile.tables;
    let zero = Amount::default();
    let without_samples = |(index, function)| Hotness {
        index,
        function,
        innermost: zero,
        own_code: zero,
        total: zero,
        mostly_in: None,
    };
    let mut functions: Vec<Hotness<'_>> = tables.functions.iter().enumerate().map(without_samples).collect();
    // These two are touched for every frame, so they are kept apart from `functions` to be dense in the cache.
    let mut totals = vec![zero; functions.len()];
    let mut last_counted_stack = vec![usize::MAX; functions.len()];
    let mut inlined_amounts: HashMap<InlinedCall, Amount> = HashMap::new();
    for (stack_index, (stack, amount)) in profile.stacks.iter().enumerate() {
        let leaf_frames = &tables.innermost(stack.node).frames;
        let caller = leaf_frames[leaf_frames.len() - 1].function;
        functions[leaf_frames[0].function].innermost += *amount;
        functions[caller].own_code += *amount;
        if let [.., inlined, _] = &leaf_frames[..] {
            *inlined_amounts.entry(InlinedCall { caller, callee: inlined.function }).or_default() += *amount;
        }
        for frame in tables.frames(stack.node) {
            if last_counted_stack[frame.function] != stack_index {
                last_counted_stack[frame.function] = stack_index;
                totals[frame.function] += *amount;
            }
        }
    }
    for (hotness, total) in functions.iter_mut().zip(totals) {
        hotness.total = total;
    }
    for (InlinedCall { caller, callee }, amount) in inlined_amounts {
        if amount.weight > functions[caller].own_code.weight / 2 {
            functions[caller].mostly_in = Some(&tables.functions[callee]);
        }
    }
    functions.retain(|hotness| hotness.total != zero);
    functions.sort_by_key(|Hotness { function, innermost, total, .. }| {
        (Reverse(innermost.weight), Reverse(total.weight), &function.name, &function.module)
    });
    functions
}

/// The indices of a function that has machine code of its own, and of one that is inlined directly into it.
#[derive(PartialEq, Eq, Hash)]
struct InlinedCall {
    caller: usize,
    callee: usize,
}
