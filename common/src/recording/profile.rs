//! Defines the stack tables of a recording, and the samples that refer to them.
//!
//! As in `frame.rs`, a field that has been released is never reordered or removed.

use serde::{Deserialize, Serialize};

use super::location::{Location, Module};
use crate::process::{Pid, Tid};

/// Additions to the file's four stack tables, and samples that refer to them. The entries of a table
/// are numbered from 0, in the order in which they appear in the file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub threads: Vec<ThreadEntry>,
    pub modules: Vec<Module>,
    pub locations: Vec<Location>,
    pub nodes: Vec<StackNode>,
    pub samples: Vec<Sample>,
}

impl Profile {
    /// Returns the locations of the stack that ends in `node`, innermost first. `self` must hold the
    /// tables from their first entries on.
    pub fn stack(&self, node: u32) -> impl Iterator<Item = u32> {
        let caller = |&index: &u32| {
            let distance = self.nodes[index as usize].caller_distance;
            (distance > 0).then(|| index - distance)
        };
        std::iter::successors(Some(node), caller).map(|index| self.nodes[index as usize].location)
    }

    /// Whether every number in `new` refers to an entry of these tables or of its own.
    pub fn can_append(&self, new: &Self) -> bool {
        let threads = self.threads.len() + new.threads.len();
        let modules = self.modules.len() + new.modules.len();
        let locations = self.locations.len() + new.locations.len();
        let nodes = self.nodes.len() + new.nodes.len();
        let has_module = |location: &Location| match location {
            Location::Native { module, .. } => (*module as usize) < modules,
            Location::Jit(_) | Location::Generated(_) | Location::Unknown => true,
            Location::Python(_) | Location::Mark(_) | Location::GpuWork(_) => true,
        };
        let is_linked = |(index, node): (usize, &StackNode)| {
            node.caller_distance as usize <= index && (node.location as usize) < locations
        };
        let has_stack =
            |sample: &Sample| (sample.thread as usize) < threads && (sample.node as usize) < nodes;
        new.locations.iter().all(has_module)
            && (self.nodes.len()..).zip(&new.nodes).all(is_linked)
            && new.samples.iter().all(has_stack)
    }
}

/// An entry of the thread table. A thread that is renamed gets another entry.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ThreadEntry {
    pub pid: Pid,
    pub tid: Tid,
    pub name: String,
}

impl ThreadEntry {
    /// The name of an agent's thread. Such a thread has an entry only if it was mistaken for one of the
    /// job's before it took this name.
    pub const AGENT: &str = "perftap-agent";
    /// The name of the thread that calls a GPU's profiling library. The threads which that starts inherit it.
    pub const GPU_TRACER: &str = "perftap-gpu";

    /// Whether a thread of this name is perftap's, and not the job's.
    pub fn is_perftaps(name: &[u8]) -> bool {
        name == Self::AGENT.as_bytes() || name == Self::GPU_TRACER.as_bytes()
    }
}

/// A node of the tree of stacks. It stands for a location on top of its caller's stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StackNode {
    /// How many entries earlier the caller's node is, or 0 for the outermost stack frame that was found.
    pub caller_distance: u32,
    pub location: u32,
}

/// One sampled stack. `thread` and `node` are numbers in the file's tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sample {
    /// Microseconds after the file's previous sample, or after its start.
    pub after_us: u64,
    pub thread: u32,
    pub cpu: u32,
    pub node: u32,
    /// Whether the stack reaches the thread's root.
    pub whole: bool,
    /// How many events the sample stands for, or 0 where all samples weigh the same.
    pub weight: u64,
}
