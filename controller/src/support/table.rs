//! Distinct values, numbered in the order in which they came.

use std::hash::Hash;

use foldhash::HashMap;

pub struct Table<T> {
    pub all: Vec<T>,
    numbers: HashMap<T, u32>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { all: Vec::new(), numbers: HashMap::default() }
    }
}

impl<T: Clone + Eq + Hash> Table<T> {
    pub fn number(&mut self, value: T) -> u32 {
        *self.numbers.entry(value).or_insert_with_key(|value| {
            self.all.push(value.clone());
            self.all.len() as u32 - 1
        })
    }

    /// Frees what only numbering needs.
    pub fn finish(&mut self) {
        self.numbers = HashMap::default();
    }
}
