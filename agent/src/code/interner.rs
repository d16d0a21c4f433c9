//! Gives each thread, module, location and stack its number in the recording, and collects the entries
//! that the recording does not have yet.
//!
//! Stacks form a tree. A *stack node* is a location together with the node of its caller.

use perftap_common::recording::frame::{Location, Module, Profile, Sample, StackNode, ThreadEntry};

use crate::runtime::QuickMap;

/// A lookup table that reaches its limit is emptied, and its entries are written again under new numbers
/// as they come up. That bounds memory however long a window lasts, and costs only some disk space.
const MAX_LOCATIONS: usize = 50_000;
const MAX_NODES: usize = 400_000;

#[derive(Default)]
pub struct Interner {
    locations: QuickMap<Location, u32>,
    nodes: QuickMap<NodeKey, u32>,
    /// The location and the node of each frame of the last stack, outermost first.
    last_stack: Vec<(u32, u32)>,
    taken: TableLengths,
    /// The entries that have been added since the last [`Interner::take`].
    pending: Profile,
}

#[derive(PartialEq, Eq, Hash)]
struct NodeKey {
    /// An outermost frame has `u32::MAX`. With an `Option`, each entry would be a third larger.
    caller: u32,
    location: u32,
}

/// The number of entries of each kind in all the profiles taken so far.
#[derive(Default)]
struct TableLengths {
    threads: u32,
    modules: u32,
    locations: u32,
    nodes: u32,
}

impl Interner {
    /// Adds a thread and returns its number. Each call makes a new entry.
    pub fn add_thread(&mut self, thread: ThreadEntry) -> u32 {
        append(&mut self.pending.threads, self.taken.threads, thread)
    }

    /// Adds a module and returns its number. Each call makes a new entry.
    pub fn add_module(&mut self, module: Module) -> u32 {
        append(&mut self.pending.modules, self.taken.modules, module)
    }

    /// Adds a location and returns its number, for a caller that has a quicker cache. Each call makes a new entry.
    pub fn add_location(&mut self, location: Location) -> u32 {
        append(&mut self.pending.locations, self.taken.locations, location)
    }

    /// Returns the number of a location, and adds the location if it is new.
    pub fn intern_location(&mut self, location: Location) -> u32 {
        if self.locations.len() >= MAX_LOCATIONS {
            self.locations.clear();
        }
        let Self { locations, pending, taken, .. } = self;
        *locations
            .entry(location)
            .or_insert_with_key(|new| append(&mut pending.locations, taken.locations, new.clone()))
    }

    /// Returns the node of a stack whose locations are given innermost first, or `None` for an empty stack.
    pub fn intern_stack(&mut self, locations: &[u32]) -> Option<u32> {
        if self.nodes.len() >= MAX_NODES {
            self.nodes.clear();
        }
        let Self { nodes, last_stack, pending, taken, .. } = self;
        // Successive stacks mostly share their outer frames, which then need no lookup.
        let outermost_first = locations.iter().rev();
        let shared = last_stack.iter().zip(outermost_first.clone());
        let shared = shared.take_while(|((last, _), new)| last == *new).count();
        last_stack.truncate(shared);
        let mut caller = last_stack.last().map(|(_, node)| *node);
        for &location in outermost_first.skip(shared) {
            let node =
                *nodes.entry(NodeKey { caller: caller.unwrap_or(u32::MAX), location }).or_insert_with(|| {
                    let number = taken.nodes + pending.nodes.len() as u32;
                    let caller_distance = caller.map_or(0, |caller| number - caller);
                    pending.nodes.push(StackNode { caller_distance, location });
                    number
                });
            last_stack.push((location, node));
            caller = Some(node);
        }
        caller
    }

    pub fn add_sample(&mut self, sample: Sample) {
        self.pending.samples.push(sample);
    }

    /// Returns what has been added since the last call.
    pub fn take(&mut self) -> Profile {
        let profile = std::mem::take(&mut self.pending);
        self.taken.threads += profile.threads.len() as u32;
        self.taken.modules += profile.modules.len() as u32;
        self.taken.locations += profile.locations.len() as u32;
        self.taken.nodes += profile.nodes.len() as u32;
        profile
    }
}

/// Appends an entry, and returns its number in a table of which `taken` entries have been taken already.
fn append<T>(pending: &mut Vec<T>, taken: u32, entry: T) -> u32 {
    pending.push(entry);
    taken + pending.len() as u32 - 1
}
