//! Sums a profile by function, which gives the flat list of a report.

use std::cmp::Reverse;

use foldhash::HashMap;

use super::model::{Amount, Function, Profile};
use super::stack_sums::{SelfAndTotal, StackAmount, StackSums};
use crate::support::sum::add_to;

/// The samples of one function.
#[derive(Clone, Debug)]
pub struct Hotness<'a, A = Amount> {
    /// The function's index in the profile.
    pub index: usize,
    pub function: &'a Function,
    /// The samples in which it is the innermost function, inlined or not.
    pub innermost: A,
    /// The samples in its own machine code, including what is inlined into it. `perf report` shows this.
    pub own_code: A,
    /// The samples that have it anywhere on their stack. A recursive function counts once.
    pub total: A,
    /// The inlined function that has more than half of `own_code`, if one does.
    pub mostly_in: Option<&'a Function>,
}

/// Returns every function that is on some stack, hottest first.
pub fn by_function<A: StackAmount>(profile: &Profile<A>) -> Vec<Hotness<'_, A>> {
    let tables = &*profile.tables;
    let mut sums = StackSums::new(tables.functions.len());
    let mut innermost = vec![A::default(); tables.functions.len()];
    let mut inlined_weights: HashMap<InlinedCall, u64> = HashMap::default();
    for (stack_index, (stack, amount)) in profile.stacks.iter().enumerate() {
        let leaf_frames = &tables.innermost(stack.node).frames;
        let caller = leaf_frames[leaf_frames.len() - 1].function;
        innermost[leaf_frames[0].function].add_all(amount);
        sums.add_own(caller, amount);
        if let [.., inlined, _] = &leaf_frames[..] {
            let call = InlinedCall { caller, callee: inlined.function };
            add_to(inlined_weights.entry(call).or_default(), amount.weight());
        }
        for frame in tables.frames(stack.node) {
            sums.add_total(frame.function, stack_index, amount);
        }
    }
    let mut functions = Vec::with_capacity(tables.functions.len());
    for (index, (SelfAndTotal { own, total }, innermost)) in
        sums.finish().into_iter().zip(innermost).enumerate()
    {
        let function = &tables.functions[index];
        functions.push(Hotness { index, function, innermost, own_code: own, total, mostly_in: None });
    }
    for (InlinedCall { caller, callee }, weight) in inlined_weights {
        if weight > functions[caller].own_code.weight() / 2 {
            functions[caller].mostly_in = Some(&tables.functions[callee]);
        }
    }
    functions.retain(|hotness| !hotness.total.is_zero());
    functions.sort_by_cached_key(|Hotness { function, innermost, total, .. }| {
        (Reverse(innermost.weight()), Reverse(total.weight()), &function.name, &function.module)
    });
    functions
}

/// The indices of a function that has machine code of its own, and of one that is inlined directly into it.
#[derive(PartialEq, Eq, Hash)]
struct InlinedCall {
    caller: usize,
    callee: usize,
}
