//! Shares exact totals out between sampled stacks, and adds the nodes that those need to the call tree.

use std::collections::BTreeMap;

use perftap_common::recording::frame::{Location, Mark};

use crate::recording::off_cpu::ThreadRole;
use crate::recording::sums::ThreadStack;
use crate::recording::tables::{CallTreeNode, TableInterner, intern};

/// A call's stack is copied in perftap's tracer, which these libraries have called.
const TRACING_LIBRARIES: [&str; 4] = ["libperftap-gpu.", "libcupti.", "libcuda.", "librocprofiler-sdk."];

/// Divides `total` in proportion to `weights`, so that the parts add up exactly. Returns `None` if nothing has weight.
pub fn share_out(total: u64, weights: &[f64]) -> Option<Vec<u64>> {
    let sum: f64 = weights.iter().sum();
    let (mut so_far, mut given, mut shares) = (0.0, 0, Vec::new());
    for (index, weight) in weights.iter().enumerate() {
        so_far += weight;
        let reached = if index + 1 == weights.len() {
            total
        } else {
            ((total as f64 * so_far / sum).round() as u64).clamp(given, total)
        };
        shares.push(reached - std::mem::replace(&mut given, reached));
    }
    (sum > 0.0 && sum.is_finite()).then_some(shares)
}

/// The calls, the nanoseconds and the bytes of some calls or work.
pub type Totals = [u64; 3];

/// The exact totals of a group, and the estimates of the same that each sampled stack in it gives.
#[derive(Default)]
pub struct SampledGroup {
    pub totals: Totals,
    estimates: BTreeMap<ThreadStack, [f64; 3]>,
}

impl SampledGroup {
    pub fn add(&mut self, amounts: Totals) {
        for (total, amount) in self.totals.iter_mut().zip(amounts) {
            *total = total.saturating_add(amount);
        }
    }

    pub fn add_sample(&mut self, stack: ThreadStack, scale: f32, amounts: Totals) {
        for (estimate, amount) in self.estimates.entry(stack).or_default().iter_mut().zip(amounts) {
            *estimate += f64::from(scale.max(1.0)) * amount as f64;
        }
    }

    /// Returns the totals of each stack. They all go to `unsampled` if the group has no sample.
    pub fn divide(&self, unsampled: impl FnOnce() -> ThreadStack) -> Vec<(ThreadStack, Totals)> {
        let weights =
            |index: usize| self.estimates.values().map(|estimates| estimates[index]).collect::<Vec<f64>>();
        let shares = |index: usize| {
            share_out(self.totals[index], &weights(index))
                .or_else(|| share_out(self.totals[index], &weights(0)))
        };
        let (Some(calls), Some(times), Some(bytes)) = (shares(0), shares(1), shares(2)) else {
            return vec![(unsampled(), self.totals)];
        };
        self.estimates
            .keys()
            .enumerate()
            .map(|(index, stack)| (*stack, [calls[index], times[index], bytes[index]]))
            .collect()
    }
}

impl TableInterner {
    /// Returns a stack that is only a mark.
    pub(super) fn placeholder(&mut self, mark: Mark, thread_name: u32) -> ThreadStack {
        let root = ThreadStack {
            thread_name,
            node: CallTreeNode::ROOT,
            is_whole: true,
            is_waiting: false,
            role: ThreadRole::default(),
        };
        self.on_top_of(root, Location::Mark(mark))
    }

    pub(super) fn on_top_of(&mut self, stack: ThreadStack, location: Location) -> ThreadStack {
        let location = intern(&mut self.locations, location);
        ThreadStack { node: intern(&mut self.nodes, CallTreeNode { caller: stack.node, location }), ..stack }
    }

    /// Returns a call's stack without the frames that only tracing has put on it.
    pub(super) fn without_tracer(&self, mut stack: ThreadStack) -> ThreadStack {
        loop {
            let node = self.nodes[stack.node as usize];
            let is_tracing = match &self.locations[node.location as usize] {
                Location::Native { module, .. } => {
                    let name = self.modules[*module as usize]
                        .path
                        .rsplit(|byte| *byte == b'/')
                        .next()
                        .unwrap_or_default();
                    TRACING_LIBRARIES.iter().any(|library| name.starts_with(library.as_bytes()))
                }
                location => matches!(location, Location::Mark(Mark::Guessed | Mark::Cut(_))),
            };
            if !is_tracing || node.caller == CallTreeNode::ROOT {
                return stack;
            }
            stack.node = node.caller;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_add_up_exactly() {
        assert_eq!(share_out(10, &[1.0, 1.0, 1.0]), Some(vec![3, 4, 3]));
        assert_eq!(share_out(u64::MAX, &[0.0, 2.0, 0.0]), Some(vec![0, u64::MAX, 0]));
        assert_eq!((share_out(10, &[0.0]), share_out(10, &[])), (None, None));
    }
}
