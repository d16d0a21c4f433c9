//! Reads a process's [suspension table](crate::sources::regions::shared::suspension), and clips its
//! times to one window.

use std::collections::HashMap;

use super::totals::MergedTotals;
use super::tree::{RegionTree, ResolvedPath};
use crate::sources::regions::shared::buffer::{NodeOffset, ROOT, RegionBuffer};
use crate::sources::regions::shared::suspension::{SuspendedTime, SuspensionState};

/// One node of the table during one window.
#[derive(Default)]
struct TrackedNode {
    path: ResolvedPath,
    /// The node's suspended time at the window's start.
    baseline: SuspendedTime,
    /// The number of calls that were suspended at the window's start. No thread counts those.
    earlier_calls: u64,
    latest: SuspensionState,
}

pub struct SuspensionReader {
    nodes: HashMap<NodeOffset, TrackedNode>,
    next_node: NodeOffset,
}

impl SuspensionReader {
    /// Takes the baselines. This accepts any buffer, since one that is not a table yet may become one.
    pub fn new(buffer: &RegionBuffer, tree: &mut RegionTree, now_ns: u64) -> Self {
        let mut reader = Self { nodes: HashMap::new(), next_node: ROOT };
        reader.update(buffer, tree);
        for node in reader.nodes.values_mut() {
            node.baseline = node.latest.suspended_time(now_ns);
            node.earlier_calls = node.latest.suspended_calls();
        }
        reader
    }

    /// Reads the table's new nodes, and the present state of every node.
    pub fn update(&mut self, buffer: &RegionBuffer, tree: &mut RegionTree) {
        if !buffer.is_suspension_table() {
            return;
        }
        while let Some(node) = buffer.read_node(self.next_node, SuspensionState::NODE_WIDTH) {
            let path = self.nodes.get(&node.parent).map(|parent| tree.resolve_child(parent.path, &node.name));
            self.nodes
                .insert(self.next_node, TrackedNode { path: path.unwrap_or_default(), ..Default::default() });
            self.next_node = node.next;
        }
        for (offset, node) in &mut self.nodes {
            if let Some(words) = buffer.read_published(*offset) {
                let state = SuspensionState::from_words(words);
                // A table that comes to this agent during the window brings calls that began before.
                if node.latest == SuspensionState::default() {
                    node.earlier_calls = state.earlier_calls;
                }
                node.latest = state;
            }
        }
    }

    /// Adds each path's calls from before the window, and its suspended time in the window up to `until_ns`.
    pub fn add_to(&self, totals: &mut MergedTotals, until_ns: u64) {
        // A call that ended just as the baseline was read can leave a difference below zero.
        let gain = |now: u64, baseline: u64| now.wrapping_sub(baseline).cast_signed().max(0).cast_unsigned();
        for node in self.nodes.values() {
            let now = node.latest.suspended_time(until_ns);
            let in_window = SuspendedTime {
                wall_ns: gain(now.wall_ns, node.baseline.wall_ns),
                unobserved_ns: gain(now.unobserved_ns, node.baseline.unobserved_ns),
            };
            totals.add_suspended(node.path, node.earlier_calls, in_window);
        }
    }
}
