//! Ranges, which are regions that need not nest and that any thread may end. NVTX and ROCTx have them.
//!
//! Each range has a region stack to itself. It is therefore a root of the tree of regions, and its
//! counters count the thread that started it.

use std::collections::HashMap;

use super::stack::RegionStack;
use crate::runtime::forks::PerProcess;
use crate::runtime::panics;
use crate::sources::regions::shared::protocol::MAX_OPEN_RANGES;

#[derive(Default)]
struct Ranges {
    open: HashMap<u64, Box<RegionStack>>,
    last_id: u64,
}

static RANGES: PerProcess<Ranges> = PerProcess::new();

/// Starts a range, and returns its id. That is `chosen_id` if another tool has already chosen one.
pub fn start(name: &[u8], chosen_id: Option<u64>) -> u64 {
    let started = panics::suppress_on_job_thread(|| {
        let (id, has_room) = {
            let mut ranges = RANGES.lock();
            ranges.last_id += 1;
            (chosen_id.unwrap_or(ranges.last_id), ranges.open.len() < MAX_OPEN_RANGES)
        };
        if has_room && let Some(mut stack) = RegionStack::take_from_pool() {
            stack.enter(name);
            RANGES.lock().open.insert(id, stack);
        } else if let Some(any_stack) = RANGES.lock().open.values_mut().next() {
            any_stack.count_folded_call();
        }
        Some(id)
    });
    started.or(chosen_id).unwrap_or(0)
}

/// Ends a range, and ignores an id that is not that of an open one.
pub fn end(id: u64) {
    panics::suppress_on_job_thread(|| {
        let mut stack = RANGES.lock().open.remove(&id)?;
        stack.leave_to(0);
        stack.return_to_pool();
        Some(())
    });
}
