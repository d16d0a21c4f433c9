//! The call tree from which the page draws a flame graph.
//!
//! A profile's stacks are made of instruction addresses. This tree is made of functions, including inlined
//! ones, and a frame is one function under one chain of callers.

use std::collections::BTreeMap;

use serde::Serialize;

use super::function_table::FunctionTable;
use super::steps::ByStep;
use super::timed_profile::TimedProfile;
use crate::analysis::stack_sums::StackAmount;
use crate::output::stacks::TRUNCATED_FRAME;
use crate::recording::merge::IndexSet;

/// The parent of an outermost frame. It is past the end of every list of frames.
const NO_PARENT: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct TreeFrame {
    /// The index of the calling frame, which comes earlier, or [`NO_PARENT`].
    parent: u32,
    /// The function's number in the [`FunctionTable`].
    function: u32,
    is_inlined: bool,
}

/// A call tree as parallel arrays, which is the most compact form in JSON. All arrays but the last two have an
/// element for each frame.
#[derive(Default, Serialize)]
pub struct FlatTree {
    /// The index of the calling frame, which comes earlier, or -1.
    parent: Vec<i64>,
    /// The function's number in the [`FunctionTable`].
    name: Vec<u32>,
    /// This is 1 if the function is inlined into its parent.
    inlined: Vec<u8>,
    /// The weight of the stacks that end in the frame.
    own: Vec<ByStep>,
    /// Pairs of a frame and the weight of its callees that were pruned.
    folded: Vec<(u32, ByStep)>,
    /// Pairs of a function's number and the weight of its machine code in all the frames that were pruned.
    strays: Vec<(u32, ByStep)>,
}

impl FlatTree {
    /// Builds the tree of a profile, and prunes it to about `max_frames` frames.
    pub fn new<'a>(timed: &TimedProfile<'a>, table: &mut FunctionTable<'a>, max_frames: usize) -> Self {
        if timed.by_step.stacks.is_empty() {
            return Self::default();
        }
        let tables = &*timed.profile.tables;
        let function_numbers = table.intern_all(tables);
        let mut frames = IndexSet::default();
        let function = table.intern_mark(TRUNCATED_FRAME);
        let truncated_root =
            frames.insert_full(TreeFrame { parent: NO_PARENT, function, is_inlined: false }).0 as u32;
        let mut own_weights = vec![ByStep::default()];

        // Whole stacks begin at the top of the tree, and truncated stacks below a frame of their own.
        for (is_whole, root) in [(true, NO_PARENT), (false, truncated_root)] {
            let mut stacks =
                timed.by_step.stacks.iter().filter(|(stack, _)| stack.is_whole == is_whole).peekable();
            if stacks.peek().is_none() {
                continue;
            }
            // This holds the innermost frame of each of the profile's nodes. A caller's node comes first.
            let mut node_frames: Vec<u32> = Vec::with_capacity(tables.nodes.len());
            for node in &tables.nodes {
                let mut parent = node_frames.get(node.caller as usize).copied().unwrap_or(root);
                let drawn = tables.locations[node.location as usize].drawn_frames();
                for (depth, frame) in drawn.iter().rev().enumerate() {
                    let function = function_numbers[frame.function];
                    parent =
                        frames.insert_full(TreeFrame { parent, function, is_inlined: depth > 0 }).0 as u32;
                }
                node_frames.push(parent);
            }
            own_weights.resize(frames.len(), ByStep::default());
            for (stack, weights) in stacks {
                // A stack that has only a mark has no frame of its own.
                let frame = Some(node_frames[stack.node as usize]).filter(|frame| *frame != NO_PARENT);
                own_weights[frame.unwrap_or(truncated_root) as usize].add_all(weights);
            }
        }
        Self::prune(&Vec::from_iter(frames), own_weights, max_frames)
    }

    /// Keeps the `max_frames` heaviest frames, and every outermost frame that has any weight. A pruned frame
    /// still widens its caller, and still counts for the function that has its machine code.
    fn prune(frames: &[TreeFrame], own_weights: Vec<ByStep>, max_frames: usize) -> Self {
        let totals = total_weights(frames, &own_weights);
        let threshold = if frames.len() > max_frames {
            *totals.clone().select_nth_unstable_by(max_frames, |a, b| b.cmp(a)).1
        } else {
            0
        };
        let mut tree = Self::default();
        let (mut folded, mut strays) = (BTreeMap::<u32, ByStep>::new(), BTreeMap::<u32, ByStep>::new());
        // For each frame, this has the position of the nearest kept frame at or above it, and the pruned
        // function that has its machine code, if that is pruned.
        let mut places: Vec<(u32, Option<u32>)> = Vec::with_capacity(frames.len());
        for ((frame, own), total) in frames.iter().zip(own_weights).zip(totals) {
            let (kept, pruned_host) = places.get(frame.parent as usize).copied().unwrap_or((NO_PARENT, None));
            if total > threshold || (total > 0 && frame.parent == NO_PARENT) {
                places.push((tree.name.len() as u32, None));
                tree.parent.push(if kept == NO_PARENT { -1 } else { i64::from(kept) });
                tree.name.push(frame.function);
                tree.inlined.push(u8::from(frame.is_inlined));
                tree.own.push(own);
                continue;
            }
            let pruned_host = if frame.is_inlined { pruned_host } else { Some(frame.function) };
            places.push((kept, pruned_host));
            match pruned_host {
                _ if own.total() == 0 => {}
                Some(function) => {
                    folded.entry(kept).or_default().add_all(&own);
                    strays.entry(function).or_default().add_all(&own);
                }
                None => tree.own[kept as usize].add_all(&own),
            }
        }
        Self { folded: Vec::from_iter(folded), strays: Vec::from_iter(strays), ..tree }
    }
}

/// Returns the weight of each frame together with everything that it calls.
fn total_weights(frames: &[TreeFrame], own_weights: &[ByStep]) -> Vec<u64> {
    let mut totals: Vec<u64> = own_weights.iter().map(ByStep::total).collect();
    for (index, frame) in frames.iter().enumerate().rev() {
        if frame.parent != NO_PARENT {
            // A damaged recording can hold any weight.
            totals[frame.parent as usize] = totals[frame.parent as usize].saturating_add(totals[index]);
        }
    }
    totals
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_is_pruned_stays_with_its_caller_and_the_function_that_has_its_code() {
        let frames = [(NO_PARENT, 10, false), (0, 11, false), (1, 12, true), (0, 13, false), (3, 14, true)]
            .map(|(parent, function, is_inlined)| TreeFrame { parent, function, is_inlined });
        let weight = ByStep::untimed;
        assert_eq!(
            json!(FlatTree::prune(&frames, [1, 2, 3, 50, 4].map(weight).into(), 2)),
            json!({
                "parent": [-1, 0], "name": [10, 13], "inlined": [0, 0], "own": [weight(1), weight(54)],
                "folded": [[0, weight(5)]], "strays": [[11, weight(5)]],
            })
        );
    }
}
