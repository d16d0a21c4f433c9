//! A window's symbolized stacks, and the samples in each.
//!
//! A stack is given by its innermost node in the call tree. Each node has a location, which is one
//! instruction, and a location has one stack frame for its function and one for each that is inlined there.

use std::iter;
use std::sync::Arc;

use perftap_common::recording::frame::Module;

use crate::analysis::sum::saturating_sum;
use crate::recording::merge::{Amount, CallTreeNode, ThreadStack};
use crate::recording::symbols::SourceLine;
use crate::support::units;

/// The distinct stacks of a window, with the samples or the waits in each.
#[derive(Default)]
pub struct Profile {
    /// A window's two profiles, of samples and of waits, share these.
    pub tables: Arc<StackTables>,
    pub stacks: Vec<(ThreadStack, Amount)>,
}

/// The tables that the indices in a window's stacks refer to.
#[derive(Default)]
pub struct StackTables {
    pub functions: Vec<Function>,
    /// A node's `location` is an index into this.
    pub locations: Vec<SymbolizedLocation>,
    /// A caller comes before what it calls.
    pub nodes: Vec<CallTreeNode>,
    pub thread_names: Vec<String>,
}

/// One instruction, with its functions and its source line.
pub struct SymbolizedLocation {
    /// These are innermost first, and there is at least one. All but the last are inlined.
    pub frames: Vec<StackFrame>,
    pub line: Option<SourceLine>,
}

/// One function on a stack, which may be inlined.
#[derive(Clone, Copy, Debug)]
pub struct StackFrame {
    /// An index into the window's functions.
    pub function: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Function {
    pub name: String,
    /// The name of the module's file, without its directory.
    pub module: String,
    /// Whether a perf map named it, as it does the functions of Python and JavaScript.
    pub is_jit: bool,
}

impl Profile {
    pub fn samples(&self) -> u64 {
        saturating_sum(self.stacks.iter().map(|(_, amount)| amount.samples))
    }

    /// Returns the number of samples whose stack reaches its thread's root.
    pub fn whole_samples(&self) -> u64 {
        let whole = self.stacks.iter().filter(|(stack, _)| stack.is_whole);
        saturating_sum(whole.map(|(_, amount)| amount.samples))
    }

    pub fn weight(&self) -> u64 {
        saturating_sum(self.stacks.iter().map(|(_, amount)| amount.weight))
    }

    /// Returns a function that formats a weight as a share of the profile, with the digits that the number
    /// of samples justifies.
    pub fn share_formatter(&self) -> impl Fn(u64) -> String + use<> {
        let (total_weight, samples) = (self.weight(), self.samples());
        move |weight| units::share(weight, total_weight, samples)
    }
}

impl StackTables {
    /// Returns the indices of a stack's locations, innermost first.
    pub fn location_indices(&self, node: u32) -> impl Iterator<Item = u32> {
        // The index of the root is out of range, which ends the walk.
        let nodes =
            iter::successors(self.nodes.get(node as usize), |node| self.nodes.get(node.caller as usize));
        nodes.map(|node| node.location)
    }

    /// Returns a stack's frames, innermost first. There is at least one.
    pub fn frames(&self, node: u32) -> impl Iterator<Item = &StackFrame> {
        self.location_indices(node).flat_map(|location| &self.locations[location as usize].frames)
    }

    /// Returns a stack's innermost location.
    pub fn innermost(&self, node: u32) -> &SymbolizedLocation {
        &self.locations[self.nodes[node as usize].location as usize]
    }

    /// Returns the index of the function whose machine code the location is in, which is never an inlined one.
    pub fn own_function(&self, location: u32) -> usize {
        self.locations[location as usize].frames.last().map_or(0, |frame| frame.function)
    }
}

impl Function {
    pub fn is_in_kernel(&self) -> bool {
        self.module == Module::KERNEL
    }

    /// Returns the name and the module by which the function is matched with one of another build.
    ///
    /// The module is usually empty, since it may be called differently there. Only a placeholder such as
    /// `[unknown]` keeps its module.
    pub fn identity(&self) -> (&str, &str) {
        let is_placeholder = self.name.starts_with('[') && self.name != self.module;
        (&self.name, if is_placeholder { &self.module } else { "" })
    }
}
