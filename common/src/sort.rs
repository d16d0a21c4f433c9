//! Sorts with one copy of the algorithm for all types.
//!
//! The standard library's sort takes about 4 KiB of code for each type and key, and every process of a job maps the
//! agent's code. A sort that runs for each sample should still use the standard one.

use std::cmp::Ordering;
use std::collections::BTreeSet;

/// Sorts `items`, and keeps equal ones in their order.
pub fn by<T>(items: &mut [T], compare: impl Fn(&T, &T) -> Ordering) {
    let order = sorted_indexes(items.len(), &|left, right| compare(&items[left], &items[right]));
    permute(order, &mut |left, right| items.swap(left, right));
}

pub fn by_key<T, K: Ord>(items: &mut [T], key: impl Fn(&T) -> K) {
    by(items, |left, right| key(left).cmp(&key(right)));
}

pub fn ascending<T: Ord>(items: &mut [T]) {
    by(items, T::cmp);
}

/// Does what `collect` does, which would bring a sort of its own.
pub fn set_of<T: Ord>(items: impl IntoIterator<Item = T>) -> BTreeSet<T> {
    let mut set = BTreeSet::new();
    set.extend(items);
    set
}

#[inline(never)]
fn sorted_indexes(length: usize, compare: &dyn Fn(usize, usize) -> Ordering) -> Vec<usize> {
    let mut order: Vec<usize> = (0..length).collect();
    order.sort_unstable_by(|left, right| compare(*left, *right).then(left.cmp(right)));
    order
}

/// Moves the item that is at `order[index]` to `index`, one cycle of the permutation at a time.
#[inline(never)]
fn permute(mut order: Vec<usize>, swap: &mut dyn FnMut(usize, usize)) {
    for first in 0..order.len() {
        let mut index = first;
        loop {
            let source = std::mem::replace(&mut order[index], index);
            if source == first || source == index {
                break;
            }
            swap(index, source);
            index = source;
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn agrees_with_the_standard_stable_sort() {
        for length in 0..200_u32 {
            let mut ours: Vec<(u32, u32)> =
                (0..length).map(|at| ((at * at + length) * 7919 % 23, at)).collect();
            let mut expected = ours.clone();
            super::by_key(&mut ours, |item| item.0);
            expected.sort_by_key(|item| item.0);
            assert_eq!(ours, expected);
        }
    }
}
