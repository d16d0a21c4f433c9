//! Copies the entries of a measurement's stack tables that a replay uses into the replayed file's tables.

use std::collections::HashMap;

use perftap_common::recording::frame::{Location, Profile};
use perftap_common::recording::replay::Renumber;

use crate::code::interner::Interner;

/// Copies from one generation of tables. Each map takes an old number to its new one.
pub struct TableCopier<'a> {
    from: &'a Profile,
    pub to: &'a mut Interner,
    threads: HashMap<u32, u32>,
    modules: HashMap<u32, u32>,
    nodes: HashMap<u32, u32>,
}

impl<'a> TableCopier<'a> {
    pub fn new(from: &'a Profile, to: &'a mut Interner) -> Self {
        Self { from, to, threads: HashMap::new(), modules: HashMap::new(), nodes: HashMap::new() }
    }

    fn location(&mut self, old: u32) -> u32 {
        let mut location = self.from.locations[old as usize].clone();
        if let Location::Native { module, .. } = &mut location {
            let entry = &self.from.modules[*module as usize];
            *module = *self.modules.entry(*module).or_insert_with(|| self.to.add_module(entry.clone()));
        }
        self.to.intern_location(location)
    }
}

impl Renumber for TableCopier<'_> {
    fn thread(&mut self, old: u32) -> u32 {
        *self
            .threads
            .entry(old)
            .or_insert_with(|| self.to.add_thread(self.from.threads[old as usize].clone()))
    }

    fn node(&mut self, old: u32) -> u32 {
        if let Some(new) = self.nodes.get(&old) {
            return *new;
        }
        let stack: Vec<u32> = self.from.stack(old).map(|location| self.location(location)).collect();
        let new = self.to.intern_stack(&stack).unwrap_or(0);
        self.nodes.insert(old, new);
        new
    }
}
