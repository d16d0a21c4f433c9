//! Another API's push and pop, which must end neither our own regions nor those of another domain.

use std::cell::RefCell;

use crate::sources::regions::{Name, local};

/// A program that pushes and never pops must not grow without end.
const MOST_OPEN: usize = 1 << 16;

thread_local! {
    /// Each one's domain, level there, and token.
    static OPEN: RefCell<Vec<(usize, i32, u64)>> = const { RefCell::new(Vec::new()) };
}

fn with_open(body: impl FnOnce(&mut Vec<(usize, i32, u64)>) -> Option<i32>) -> i32 {
    OPEN.try_with(|open| body(&mut *open.try_borrow_mut().ok()?)).ok().flatten().unwrap_or(-1)
}

/// Returns its level, from 0, as both APIs do.
pub fn push(domain: usize, name: impl Name) -> i32 {
    with_open(|open| {
        (open.len() < MOST_OPEN).then_some(())?;
        let level = open.iter().rfind(|(other, ..)| *other == domain).map_or(0, |(_, level, _)| level + 1);
        // Grown first, so that the region does not pay for it.
        open.reserve(1);
        open.push((domain, level, local::enter(name)));
        Some(level)
    })
}

/// Negative if none is open.
pub fn pop(domain: usize) -> i32 {
    with_open(|open| {
        let (_, level, token) = open.remove(open.iter().rposition(|(other, ..)| *other == domain)?);
        local::leave(token);
        Some(level)
    })
}

pub fn mark(name: impl Name) {
    local::leave(local::enter(name));
}
