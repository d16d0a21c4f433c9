//! The call tree from which the page draws a flame graph.
//!
//! A profile's stacks are made of instruction addresses. This tree is made of functions, including inlined
//! ones, and a frame is one function under one chain of callers.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use serde::Serialize;

use crate::analysis::{Function, Profile};
use crate::output::stacks::{FastIndexSet, TRUNCATED_FRAME};

/// Numbers the functions of all windows alike, so that the page can compare their trees. Functions are
/// matched as `diff` matches them.
#[derive(Default)]
pub struct FunctionTable<'a> {
    /// The module in which each function was first seen, by the function's identity.
    modules: IndexMap<(&'a str, &'a str), &'a str, foldhash::fast::RandomState>,
}

impl<'a> FunctionTable<'a> {
    fn intern(&mut self, function: &'a Function) -> u32 {
        self.intern_identity(function.identity(), &function.module)
    }

    fn intern_identity(&mut self, identity: (&'a str, &'a str), module: &'a str) -> u32 {
        let entry = self.modules.entry(identity);
        let index = entry.index();
        entry.or_insert(module);
        index as u32
    }

    /// Returns the name and the module of each function, in the order of their numbers.
    pub fn names_and_modules(&self) -> Vec<[&'a str; 2]> {
        self.modules.iter().map(|((name, _), module)| [*name, *module]).collect()
    }
}

/// The parent of an outermost frame. It is past the end of every list of frames.
const NO_PARENT: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct TreeFrame {
    /// The index of the calling frame, which comes earlier, or [`NO_PARENT`].
    parent: u32,
    /// The function's number in the [`FunctionTable`].
    function: u32,
}

/// A call tree as parallel arrays, which is the most compact form in JSON. All arrays but `strays` have an
/// element for each frame.
#[derive(Default, Serialize)]
pub struct FlatTree {
    /// The index of the calling frame, which comes earlier, or -1.
    parent: Vec<i64>,
    /// The function's number in the [`FunctionTable`].
    name: Vec<u32>,
    /// The weight of the stacks that end in the frame.
    own: Vec<u64>,
    /// The weight of the frame's callees that were pruned.
    folded: Vec<u64>,
    /// Pairs of a function's number and its own weight in all the frames that were pruned.
    strays: Vec<(u32, u64)>,
}

impl FlatTree {
    /// Builds the tree of a profile, and prunes it to about `max_frames` frames.
    pub fn new<'a>(profile: &'a Profile, table: &mut FunctionTable<'a>, max_frames: usize) -> Self {
        let tables = &profile.tables;
        let function_numbers: Vec<u32> =
            tables.functions.iter().map(|function| table.intern(function)).collect();
        let mut frames = FastIndexSet::default();
        let truncated = table.intern_identity((TRUNCATED_FRAME, ""), "");
        let truncated_root =
            frames.insert_full(TreeFrame { parent: NO_PARENT, function: truncated }).0 as u32;
        let mut own_weights: Vec<u64> = vec![0];

        // Whole stacks begin at the top of the tree, and truncated stacks below a frame of their own.
        for (is_whole, root) in [(true, NO_PARENT), (false, truncated_root)] {
            let mut stacks = profile.stacks.iter().filter(|(stack, _)| stack.is_whole == is_whole).peekable();
            if stacks.peek().is_none() {
                continue;
            }
            // This holds the innermost frame of each of the profile's nodes. A caller's node comes first.
            let mut node_frames: Vec<u32> = Vec::with_capacity(tables.nodes.len());
            for node in &tables.nodes {
                let mut parent = node_frames.get(node.caller as usize).copied().unwrap_or(root);
                for frame in tables.locations[node.location as usize].drawn_frames().iter().rev() {
                    let function = function_numbers[frame.function];
                    parent = frames.insert_full(TreeFrame { parent, function }).0 as u32;
                }
                node_frames.push(parent);
            }
            own_weights.resize(frames.len(), 0);
            for (stack, amount) in stacks {
                // A stack that has only a mark has no frame of its own.
                let frame = Some(node_frames[stack.node as usize]).filter(|frame| *frame != NO_PARENT);
                add_to(&mut own_weights[frame.unwrap_or(truncated_root) as usize], amount.weight);
            }
        }
        Self::prune(&Vec::from_iter(frames), &own_weights, max_frames)
    }

    /// Keeps the `max_frames` heaviest frames, and every outermost frame that has any weight. A pruned frame
    /// still widens its caller, and still counts for its function.
    fn prune(frames: &[TreeFrame], own_weights: &[u64], max_frames: usize) -> Self {
        let totals = total_weights(frames, own_weights);
        let threshold = if frames.len() > max_frames {
            *totals.clone().select_nth_unstable_by(max_frames, |a, b| b.cmp(a)).1
        } else {
            0
        };
        let mut kept = Vec::new();
        let mut folded = vec![0; frames.len()];
        let mut strays = BTreeMap::new();
        for (index, frame) in frames.iter().enumerate() {
            if totals[index] == 0 {
                continue;
            }
            if totals[index] > threshold || frame.parent == NO_PARENT {
                kept.push(index);
                continue;
            }
            add_to(&mut folded[frame.parent as usize], totals[index]);
            if own_weights[index] > 0 {
                add_to(strays.entry(frame.function).or_default(), own_weights[index]);
            }
        }
        let mut tree = Self { strays: Vec::from_iter(strays), ..Self::default() };
        for &index in &kept {
            let frame = frames[index];
            tree.parent.push(kept.binary_search(&(frame.parent as usize)).map_or(-1, |parent| parent as i64));
            tree.name.push(frame.function);
            tree.own.push(own_weights[index]);
            tree.folded.push(folded[index]);
        }
        tree
    }
}

/// Returns the weight of each frame together with everything that it calls.
fn total_weights(frames: &[TreeFrame], own_weights: &[u64]) -> Vec<u64> {
    let mut totals = own_weights.to_vec();
    for (index, frame) in frames.iter().enumerate().rev() {
        if frame.parent != NO_PARENT {
            let weight = totals[index];
            add_to(&mut totals[frame.parent as usize], weight);
        }
    }
    totals
}

/// Adds without overflow, since a damaged recording can hold any weight.
fn add_to(sum: &mut u64, weight: u64) {
    *sum = sum.saturating_add(weight);
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_is_pruned_stays_with_its_caller_and_its_function() {
        let frames = [(NO_PARENT, 10), (0, 11), (1, 12), (0, 13)]
            .map(|(parent, function)| TreeFrame { parent, function });
        assert_eq!(
            json!(FlatTree::prune(&frames, &[1, 2, 3, 50], 2)),
            json!({"parent": [-1, 0], "name": [10, 13], "own": [1, 50], "folded": [5, 0], "strays": [[11, 2], [12, 3]]})
        );
    }
}
