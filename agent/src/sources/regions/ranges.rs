//! Regions that need not nest, and that any thread may end. Each has a lane to itself, so it is a
//! root of the tree, and counts the thread that started it.

use std::collections::HashMap;

use super::local::without_trace;
use super::stack::Lane;
use crate::runtime::forks::PerProcess;

/// Half of what an agent has sheets for. Ranges that are never ended must not use them all up.
const MOST_OPEN: usize = 512;

#[derive(Default)]
struct Ranges {
    open: HashMap<u64, Box<Lane>>,
    last_id: u64,
}

static RANGES: PerProcess<Ranges> = PerProcess::new();

/// Returns the range's id, which is `id` if another tool has chosen one.
pub fn start(name: &[u8], id: Option<u64>) -> u64 {
    let started = without_trace(|| {
        let (id, has_room) = {
            let mut ranges = RANGES.lock();
            ranges.last_id += 1;
            (id.unwrap_or(ranges.last_id), ranges.open.len() < MOST_OPEN)
        };
        match has_room.then(Lane::borrow).flatten() {
            Some(mut lane) => {
                lane.enter(name);
                RANGES.lock().open.insert(id, lane);
            }
            None => RANGES.lock().open.values_mut().take(1).for_each(|lane| lane.count_folded_call()),
        }
        Some(id)
    });
    started.or(id).unwrap_or(0)
}

pub fn end(id: u64) {
    without_trace(|| {
        let mut lane = RANGES.lock().open.remove(&id)?;
        lane.leave_to(0);
        lane.give_back();
        Some(())
    });
}
