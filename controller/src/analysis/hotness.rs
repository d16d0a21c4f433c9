//! How much of a profile each function accounts for.

use std::collections::HashMap;

use super::model::{Function, Profile, Stack};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amount {
    pub samples: u64,
    pub weight: u64,
}

impl Amount {
    fn add(&mut self, stack: &Stack) {
        self.samples += stack.samples;
        self.weight = self.weight.saturating_add(stack.weight);
    }
}

#[derive(Clone, Debug)]
pub struct Hotness<'a> {
    pub function: &'a Function,
    /// As the innermost function, inlined or not.
    pub innermost: Amount,
    /// In its own machine code, with what was inlined into it. This is what `perf report` shows.
    pub own_code: Amount,
    /// As the innermost function that a perf map names, with the native code that it called.
    pub innermost_jit: Amount,
    /// Anywhere on the stack, once however often it recurs.
    pub total: Amount,
    /// The inlined function that has most of `own_code`, if one does.
    pub mostly_in: Option<&'a Function>,
}

/// Every function that is on some stack, hottest first.
pub fn of(profile: &Profile) -> Vec<Hotness<'_>> {
    let none = Amount::default();
    let mut all: Vec<Hotness<'_>> = (profile.functions.iter())
        .map(|function| Hotness {
            function,
            innermost: none,
            own_code: none,
            innermost_jit: none,
            total: none,
            mostly_in: None,
        })
        .collect();
    let mut last_stack = vec![usize::MAX; all.len()];
    let mut inlined: HashMap<(usize, usize), Amount> = HashMap::new();
    for (index, stack) in profile.stacks.iter().enumerate() {
        all[stack.frames[0].function].innermost.add(stack);
        if let Some(depth) = stack.frames.iter().position(|frame| !frame.is_inlined) {
            let outer = stack.frames[depth].function;
            all[outer].own_code.add(stack);
            if depth > 0 {
                inlined.entry((outer, stack.frames[depth - 1].function)).or_default().add(stack);
            }
        }
        if let Some(frame) = stack.frames.iter().find(|frame| profile.functions[frame.function].is_jit) {
            all[frame.function].innermost_jit.add(stack);
        }
        for frame in &stack.frames {
            if std::mem::replace(&mut last_stack[frame.function], index) != index {
                all[frame.function].total.add(stack);
            }
        }
    }
    for ((outer, inner), amount) in inlined {
        if amount.weight > all[outer].own_code.weight / 2 {
            all[outer].mostly_in = Some(&profile.functions[inner]);
        }
    }
    all.retain(|hotness| hotness.total.samples > 0);
    all.sort_by_key(|h| {
        (std::cmp::Reverse((h.innermost.weight, h.total.weight)), &h.function.name, &h.function.module)
    });
    all
}
