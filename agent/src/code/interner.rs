//! Gives each thread, location and stack a number, and remembers what the recording still lacks.

use perftap_common::recording::frame::{Location, Module, Node, Profile, Sample, Thread};

use crate::runtime::QuickMap;

/// Beyond these we forget what has been written, and write it again under new numbers when it comes
/// up. That bounds memory however long a window lasts, and costs only some disk.
const MOST_LOCATIONS: usize = 50_000;
const MOST_NODES: usize = 400_000;

#[derive(Default)]
pub struct Interner {
    locations: QuickMap<Location, u32>,
    /// By the caller's node and the location.
    nodes: QuickMap<(Option<u32>, u32), u32>,
    /// How many threads, modules, locations and nodes were in the profiles taken so far.
    taken: [u32; 4],
    fresh: Profile,
}

impl Interner {
    pub fn thread(&mut self, thread: Thread) -> u32 {
        append(&mut self.fresh.threads, self.taken[0], thread)
    }

    pub fn module(&mut self, module: Module) -> u32 {
        append(&mut self.fresh.modules, self.taken[1], module)
    }

    pub fn location(&mut self, location: Location) -> u32 {
        if self.locations.len() >= MOST_LOCATIONS {
            self.locations.clear();
        }
        let Self { locations, fresh, taken, .. } = self;
        *locations
            .entry(location)
            .or_insert_with_key(|new| append(&mut fresh.locations, taken[2], new.clone()))
    }

    /// The node of a stack, given innermost first. `None` for an empty one.
    pub fn stack(&mut self, locations: &[u32]) -> Option<u32> {
        if self.nodes.len() >= MOST_NODES {
            self.nodes.clear();
        }
        let Self { nodes, fresh, taken, .. } = self;
        locations.iter().rev().fold(None, |caller, &location| {
            Some(*nodes.entry((caller, location)).or_insert_with(|| {
                let number = taken[3] + fresh.nodes.len() as u32;
                fresh
                    .nodes
                    .push(Node { caller_distance: caller.map_or(0, |caller| number - caller), location });
                number
            }))
        })
    }

    pub fn sample(&mut self, sample: Sample) {
        self.fresh.samples.push(sample);
    }

    /// What has been added since the last call.
    pub fn take(&mut self) -> Profile {
        let profile = std::mem::take(&mut self.fresh);
        let added =
            [profile.threads.len(), profile.modules.len(), profile.locations.len(), profile.nodes.len()];
        self.taken = std::array::from_fn(|table| self.taken[table] + added[table] as u32);
        profile
    }
}

fn append<T>(fresh: &mut Vec<T>, taken: u32, entry: T) -> u32 {
    fresh.push(entry);
    taken + fresh.len() as u32 - 1
}
