//! A profile as a tree of functions, for a flame graph.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::analysis::{Function, Node, Profile};
use crate::output::export::CUT;
use crate::support::table::Table;

/// Numbers the functions of all windows alike, matching them as `diff` does.
#[derive(Default)]
pub struct Names {
    identities: Table<(String, String)>,
    modules: Vec<String>,
}

impl Names {
    fn number(&mut self, function: &Function) -> u32 {
        let (name, module) = function.identity();
        let number = self.identities.number((name.into(), module.into()));
        self.modules.resize(self.identities.all.len(), function.module.clone());
        number
    }

    pub fn all(&self) -> Vec<[&str; 2]> {
        self.identities
            .all
            .iter()
            .zip(&self.modules)
            .map(|((name, _), module)| [name.as_str(), module])
            .collect()
    }
}

/// The `Flat` of `types.d.ts`, with about `most` frames at most.
pub fn of(profile: &Profile, names: &mut Names, most: usize) -> Value {
    let code = &profile.code;
    let functions: Vec<u32> = code.functions.iter().map(|function| names.number(function)).collect();
    let mut frames: Table<(u32, u32)> = Table::default();
    let cut =
        frames.number((Node::ROOT, names.number(&Function { name: CUT.into(), ..Function::default() })));
    let mut own: Vec<u64> = Vec::new();
    for (is_whole, root) in [(true, Node::ROOT), (false, cut)] {
        let mut stacks = profile.stacks.iter().filter(|(site, _)| site.is_whole == is_whole).peekable();
        let mut of_node: Vec<u32> = Vec::new();
        for node in code.nodes.iter().take(if stacks.peek().is_some() { usize::MAX } else { 0 }) {
            let (caller, inward) = (
                of_node.get(node.caller as usize).map_or(root, |frame| *frame),
                code.places[node.location as usize].frames.iter().rev(),
            );
            of_node.push(
                inward.fold(caller, |caller, frame| frames.number((caller, functions[frame.function]))),
            );
        }
        own.resize(frames.all.len(), 0);
        for (site, amount) in stacks {
            let frame = &mut own[of_node[site.node as usize] as usize];
            *frame = frame.saturating_add(amount.weight);
        }
    }
    prune(&frames.all, &own, most)
}

fn prune(frames: &[(u32, u32)], own: &[u64], most: usize) -> Value {
    let add_to_parent = |weights: &mut [u64], frame: usize| {
        let weight = weights[frame];
        weights
            .get_mut(frames[frame].0 as usize)
            .into_iter()
            .for_each(|parent| *parent = parent.saturating_add(weight));
    };
    let mut total = own.to_vec();
    (0..frames.len()).rev().for_each(|frame| add_to_parent(&mut total, frame));
    let floor =
        if frames.len() > most { *total.clone().select_nth_unstable_by(most, |a, b| b.cmp(a)).1 } else { 0 };
    let is_kept =
        |frame: &usize| total[*frame] > floor || (total[*frame] > 0 && frames[*frame].0 == Node::ROOT);
    // What is dropped still widens its caller, and still counts for its function.
    let (mut folded, mut strays) = (vec![0_u64; frames.len()], BTreeMap::<u32, u64>::new());
    for frame in (0..frames.len()).filter(|frame| !is_kept(frame) && total[*frame] > 0) {
        let (parent, function) = frames[frame];
        folded[parent as usize] = folded[parent as usize].saturating_add(total[frame]);
        if own[frame] > 0 {
            let stray = strays.entry(function).or_default();
            *stray = stray.saturating_add(own[frame]);
        }
    }
    let kept: Vec<usize> = (0..frames.len()).filter(is_kept).collect();
    let parent = |frame: &usize| kept.binary_search(&(frames[*frame].0 as usize)).map_or(-1, |at| at as i64);
    json!({
        "parent": kept.iter().map(parent).collect::<Vec<_>>(),
        "name": kept.iter().map(|frame| frames[*frame].1).collect::<Vec<_>>(),
        "own": kept.iter().map(|frame| own[*frame]).collect::<Vec<_>>(),
        "folded": kept.iter().map(|frame| folded[*frame]).collect::<Vec<_>>(),
        "strays": Vec::from_iter(strays),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_pruned_stays_with_its_caller_and_its_function() {
        let tree = prune(&[(Node::ROOT, 10), (0, 11), (1, 12), (0, 13)], &[1, 2, 3, 50], 2);
        assert_eq!(
            tree,
            json!({"parent": [-1, 0], "name": [10, 13], "own": [1, 50], "folded": [5, 0], "strays": [[11, 2], [12, 3]]})
        );
    }
}
