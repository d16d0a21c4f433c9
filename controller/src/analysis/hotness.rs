//! How much of a profile each function accounts for.

use std::collections::HashMap;

use super::model::{Amount, Function, Profile};

#[derive(Clone, Debug)]
pub struct Hotness<'a> {
    /// Its place among the profile's functions.
    pub index: usize,
    pub function: &'a Function,
    /// As the innermost function, inlined or not.
    pub innermost: Amount,
    /// In its own machine code, with what was inlined into it. This is what `perf report` shows.
    pub own_code: Amount,
    /// Anywhere on the stack, once however often it recurs.
    pub total: Amount,
    /// The inlined function that has most of `own_code`, if one does.
    pub mostly_in: Option<&'a Function>,
}

/// Every function that is on some stack, hottest first.
pub fn of(profile: &Profile) -> Vec<Hotness<'_>> {
    let (code, none) = (&*profile.code, Amount::default());
    let mut all: Vec<Hotness<'_>> = (code.functions.iter().enumerate())
        .map(|(index, function)| Hotness {
            index,
            function,
            innermost: none,
            own_code: none,
            total: none,
            mostly_in: None,
        })
        .collect();
    let mut last_stack = vec![usize::MAX; all.len()];
    let mut inlined: HashMap<(usize, usize), Amount> = HashMap::new();
    let mut totals = vec![none; all.len()];
    for (index, (site, amount)) in profile.stacks.iter().enumerate() {
        let innermost = &code.innermost(site.node).frames;
        all[innermost[0].function].innermost += *amount;
        let outer = innermost[innermost.len() - 1].function;
        all[outer].own_code += *amount;
        if let [.., inner, _] = &innermost[..] {
            *inlined.entry((outer, inner.function)).or_default() += *amount;
        }
        for frame in code.frames(site.node) {
            if std::mem::replace(&mut last_stack[frame.function], index) != index {
                totals[frame.function] += *amount;
            }
        }
    }
    all.iter_mut().zip(totals).for_each(|(hotness, total)| hotness.total = total);
    for ((outer, inner), amount) in inlined {
        if amount.weight > all[outer].own_code.weight / 2 {
            all[outer].mostly_in = Some(&code.functions[inner]);
        }
    }
    all.retain(|hotness| hotness.total != none);
    all.sort_by_key(|h| {
        (std::cmp::Reverse((h.innermost.weight, h.total.weight)), &h.function.name, &h.function.module)
    });
    all
}
