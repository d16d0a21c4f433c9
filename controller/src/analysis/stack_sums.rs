//! Adds up the amounts of a profile's stacks by function, by line or by any other key.
//!
//! A report sums numbers of samples, and the page sums weights by step of time. Both use the same code.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::model::Amount;

/// What a profile has for each of its stacks.
pub trait StackAmount: Clone + Default + PartialEq {
    fn add_all(&mut self, other: &Self);

    /// Returns the number by which amounts are ranked.
    fn weight(&self) -> u64;

    fn is_zero(&self) -> bool {
        *self == Self::default()
    }
}

impl StackAmount for Amount {
    fn add_all(&mut self, other: &Self) {
        *self += *other;
    }

    fn weight(&self) -> u64 {
        self.weight
    }
}

/// The samples of a function, a line, an instruction or a module.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SelfAndTotal<A = Amount> {
    /// The samples in its own code and in what is inlined there. For Python, that is all native code that it calls.
    pub own: A,
    /// The samples that have it anywhere on their stack. A recursive call counts once.
    pub total: A,
}

/// The self and the total of each key. The keys are numbered from 0.
pub struct StackSums<A> {
    sums: Vec<SelfAndTotal<A>>,
    /// For each key, the index of the last stack that is in its total.
    last_stacks: Vec<usize>,
}

impl<A: StackAmount> StackSums<A> {
    pub fn new(key_count: usize) -> Self {
        Self { sums: vec![SelfAndTotal::default(); key_count], last_stacks: vec![usize::MAX; key_count] }
    }

    pub fn add_own(&mut self, key: usize, amount: &A) {
        self.sums[key].own.add_all(amount);
    }

    /// Adds a stack to the key's total, unless it was the last to be added there. Returns whether it is added.
    pub fn add_total(&mut self, key: usize, stack_index: usize, amount: &A) -> bool {
        let is_new = self.last_stacks[key] != stack_index;
        if is_new {
            self.last_stacks[key] = stack_index;
            self.sums[key].total.add_all(amount);
        }
        is_new
    }

    pub fn finish(self) -> Vec<SelfAndTotal<A>> {
        self.sums
    }
}

/// Sorts by weight, and equal weights by their keys, so that the order is the same in every run.
pub fn heaviest_first<Key: Copy + Ord, A: StackAmount>(amounts: HashMap<Key, A>) -> Vec<(Key, A)> {
    let mut sorted = Vec::from_iter(amounts);
    sorted.sort_by_cached_key(|(key, amount)| (Reverse(amount.weight()), *key));
    sorted
}
