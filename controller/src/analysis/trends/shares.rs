//! Finds each function's own share in each of the windows that have been merged into one.

use foldhash::HashMap;

use crate::analysis::model::{Function, Part, Window};
use crate::analysis::scripts::{self, ScriptIndex};

const NO_FUNCTION: u32 = u32::MAX;

/// Functions are matched as a diff matches them, so that a rebuild or a new compilation does not make another one.
pub struct PartShares<'a> {
    /// Each function, and whether it is a script's.
    pub functions: Vec<(&'a Function, bool)>,
    /// For each of the window's functions, its index in that list.
    pub indices: Vec<usize>,
    /// For each node, the function whose code it is in, and the innermost script function if that is another.
    by_node: Vec<[u32; 2]>,
}

impl<'a> PartShares<'a> {
    pub fn new(window: &'a Window) -> Self {
        let tables = &*window.profile.tables;
        let script_index = ScriptIndex::new(tables);
        let symbols = scripts::symbols(&window.profile);
        let (mut functions, mut indices, mut known) = (Vec::new(), Vec::new(), HashMap::default());
        for (function, script) in tables.functions.iter().zip(&script_index.by_function) {
            let name = script.map(|script| script_index.names[script]);
            // A script function is known by its name in the source, and any other by its identity.
            let key = (name, name.is_none().then(|| function.identity()));
            let index = *known.entry(key).or_insert(functions.len());
            if index == functions.len() {
                let shown = name.and_then(|name| symbols.get(&name).copied()).unwrap_or(function);
                functions.push((shown, name.is_some()));
            }
            indices.push(index);
        }

        // A caller's node comes first, so its innermost script function is known by then.
        let mut scripts_by_node: Vec<u32> = Vec::with_capacity(tables.nodes.len());
        let mut by_node = Vec::with_capacity(tables.nodes.len());
        for (index, node) in (0..).zip(&tables.nodes) {
            let own = indices[tables.own_function(node.location)];
            let script = if functions[own].1 {
                script_index
                    .on_stack(index)
                    .next()
                    .map_or(NO_FUNCTION, |frame| indices[frame.function] as u32)
            } else {
                scripts_by_node.get(node.caller as usize).copied().unwrap_or(NO_FUNCTION)
            };
            scripts_by_node.push(script);
            by_node.push([own as u32, if script == own as u32 { NO_FUNCTION } else { script }]);
        }
        Self { functions, indices, by_node }
    }

    /// Returns the index and the share of each function that has one in the part. There is none if it has no samples.
    pub fn of(&self, part: &Part) -> Vec<(usize, f64)> {
        let (mut weights, mut total) = (HashMap::<u32, f64>::default(), 0.0);
        for (stack, weight) in part.weights.unpack().filter(|(_, weight)| *weight > 0) {
            total += weight as f64;
            for function in
                self.by_node[stack.node as usize].into_iter().filter(|function| *function != NO_FUNCTION)
            {
                *weights.entry(function).or_default() += weight as f64;
            }
        }
        weights.into_iter().map(|(function, weight)| (function as usize, weight / total)).collect()
    }
}
