//! The push and pop calls of NVTX and ROCTx, as regions.
//!
//! A *domain* is a stack of ranges that is independent of other domains. A pop must end the latest push of
//! its own domain, and not one of perftap's own regions or of another domain. So each push keeps its token.

use std::cell::RefCell;

use crate::sources::regions::job_side::current_thread;

/// This bounds the memory of a program that pushes and never pops.
const MAX_OPEN_PUSHES: usize = 1 << 16;

struct OpenPush {
    domain: usize,
    /// The number of open pushes of the same domain that came before this one.
    level: i32,
    token: u64,
}

thread_local! {
    static OPEN_PUSHES: RefCell<Vec<OpenPush>> = const { RefCell::new(Vec::new()) };
}

/// Returns the level that `body` returns, or -1, which both APIs use for an error.
fn with_open_pushes(body: impl FnOnce(&mut Vec<OpenPush>) -> Option<i32>) -> i32 {
    OPEN_PUSHES.try_with(|open| body(&mut *open.try_borrow_mut().ok()?)).ok().flatten().unwrap_or(-1)
}

/// Opens a region, and returns its level in the domain, which counts from 0 in both APIs.
pub fn push(domain: usize, name: &[u8]) -> i32 {
    with_open_pushes(|open| {
        if open.len() >= MAX_OPEN_PUSHES {
            return None;
        }
        let level = open.iter().rfind(|push| push.domain == domain).map_or(0, |push| push.level + 1);
        // The list grows first, so that the region is not charged for that.
        open.reserve(1);
        open.push(OpenPush { domain, level, token: current_thread::enter(name) });
        Some(level)
    })
}

/// Ends the domain's latest push and returns its level, or a negative number if none is open.
pub fn pop(domain: usize) -> i32 {
    with_open_pushes(|open| {
        let push = open.remove(open.iter().rposition(|push| push.domain == domain)?);
        current_thread::leave(push.token);
        Some(push.level)
    })
}

/// Records an instant, as a region that ends at once.
pub fn mark(name: &[u8]) {
    current_thread::leave(current_thread::enter(name));
}
