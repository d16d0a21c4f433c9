//! Interns the modules, locations and nodes of many files or dumps into one call tree. It does no I/O.

use std::collections::BTreeSet;
use std::hash::Hash;
use std::mem;

use perftap_common::process::Pid;
use perftap_common::recording::frame::{Identity, Location, Mark, Module, Profile};
use serde::{Deserialize, Serialize};

pub type IndexSet<T> = indexmap::IndexSet<T, foldhash::fast::RandomState>;

/// The number of processes that are remembered for each module. One that still runs is enough to reach its file.
const MAX_PIDS_PER_MODULE: usize = 64;

/// `python -X perf` names the trampoline of a function `py::NAME:FILE`.
pub const PYTHON_PREFIX: &str = "py::";

/// Identifies a module across window files. Names files store this, so its fields cannot change.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ModuleKey {
    pub path: Vec<u8>,
    pub identity: Identity,
}

/// A node of the call tree, which stands for a stack: a location on top of its caller's stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CallTreeNode {
    /// The index of the caller's node, or [`Self::ROOT`] for the outermost frame that was found.
    pub caller: u32,
    pub location: u32,
}

impl CallTreeNode {
    pub const ROOT: u32 = u32::MAX;
}

#[derive(Default)]
pub struct TableInterner {
    pub modules: IndexSet<ModuleKey>,
    pub mapped_by: Vec<BTreeSet<Pid>>,
    pub locations: IndexSet<Location>,
    pub nodes: IndexSet<CallTreeNode>,
}

/// What a node of one file has become in the call tree.
#[derive(Clone, Copy)]
pub struct InternedNode {
    pub index: u32,
    /// Whether Python is anywhere on the stack.
    pub has_python: bool,
    pub is_wait_for_cpu: bool,
}

impl TableInterner {
    /// Moves the modules, locations and nodes out of `profile`, and returns what each of its nodes has become.
    pub fn add(&mut self, profile: &mut Profile) -> Vec<InternedNode> {
        let modules: Vec<u32> =
            mem::take(&mut profile.modules).into_iter().map(|module| self.add_module(module)).collect();
        let mut locations = Vec::with_capacity(profile.locations.len());
        for mut location in mem::take(&mut profile.locations) {
            if let Location::Native { module, .. } = &mut location {
                *module = modules[*module as usize];
            }
            locations.push(intern(&mut self.locations, location));
        }

        let mut nodes: Vec<InternedNode> = Vec::with_capacity(profile.nodes.len());
        for node in mem::take(&mut profile.nodes) {
            let caller =
                (node.caller_distance > 0).then(|| nodes[nodes.len() - node.caller_distance as usize]);
            let location = locations[node.location as usize];
            let code = &self.locations[location as usize];
            let node =
                CallTreeNode { caller: caller.map_or(CallTreeNode::ROOT, |caller| caller.index), location };
            nodes.push(InternedNode {
                index: intern(&mut self.nodes, node),
                has_python: caller.is_some_and(|caller| caller.has_python) || is_python(code),
                is_wait_for_cpu: *code == Location::Mark(Mark::WaitingForCpu),
            });
        }
        nodes
    }

    fn add_module(&mut self, module: Module) -> u32 {
        let index = intern(&mut self.modules, ModuleKey { path: module.path, identity: module.identity });
        self.mapped_by.resize(self.modules.len(), BTreeSet::new());
        let pids = &mut self.mapped_by[index as usize];
        if pids.len() < MAX_PIDS_PER_MODULE {
            pids.insert(module.seen_in);
        }
        index
    }
}

fn is_python(location: &Location) -> bool {
    match location {
        Location::Python(_) | Location::Mark(Mark::UnreadPython) => true,
        Location::Jit(name) => name.starts_with(PYTHON_PREFIX),
        _ => false,
    }
}

/// Adds a value to the set unless it is there, and returns its index.
pub fn intern<T: Eq + Hash>(set: &mut IndexSet<T>, value: T) -> u32 {
    set.insert_full(value).0 as u32
}
