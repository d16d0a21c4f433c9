//! Takes a region off its thread's stack and puts it back, and keeps the process's table of
//! [`suspensions`](super::suspensions) meanwhile.

use std::collections::HashMap;

use perftap_common::clock;

use super::buffer::{self, MAX_DEPTH, MAX_PATHS, Node, ROOT};
use super::local::{self, without_trace};
use super::stack::Lane;
use super::suspensions::{Reason, STATE_WORDS, State};
use crate::runtime::forks::PerProcess;

/// In the order of their numbers in `perftap.h`.
const REASONS: [Reason; 3] = [Reason::Waiting, Reason::Yielded, Reason::Unobserved];

static TABLE: PerProcess<Option<Table>> = PerProcess::new();

struct Path {
    node: Node,
    parent: Node,
    name: Vec<u8>,
    children: HashMap<Vec<u8>, usize>,
    state: State,
}

struct Table {
    /// It has no thread and no stack, and only finds an agent for the sheet.
    lane: Lane,
    /// The root is the first.
    paths: Vec<Path>,
    /// Handles carry it, so that a forked child ignores its parent's.
    pid: u32,
}

impl Table {
    fn new() -> Option<Self> {
        let root = Path {
            node: ROOT,
            parent: ROOT,
            name: Vec::new(),
            children: HashMap::new(),
            state: State::default(),
        };
        Some(Self { lane: Lane::new()?, paths: vec![root], pid: std::process::id() })
    }

    /// A new agent gives an empty sheet, which gets the same nodes at the same places.
    fn follow_agent(&mut self) {
        self.lane.find_agent();
        let sheet = self.lane.sheet();
        if !sheet.is_table() {
            let now_ns = clock::monotonic_ns();
            for path in &mut self.paths {
                path.state = path.state.restarted(now_ns);
                if let Some(node) = sheet.add_node(path.parent, &path.name, 2 * STATE_WORDS) {
                    sheet.publish(node, path.state.words());
                }
            }
            sheet.mark_as_table();
        }
    }

    /// Returns the path's place, or `None` past the limit.
    fn find(&mut self, names: Vec<Vec<u8>>) -> Option<usize> {
        let mut place = 0;
        for name in names {
            if let Some(known) = self.paths[place].children.get(&name) {
                place = *known;
                continue;
            }
            let (parent, new) = (self.paths[place].node, self.paths.len());
            if new > MAX_PATHS {
                return None;
            }
            let node = self.lane.sheet().add_node(parent, &name, 2 * STATE_WORDS)?;
            self.paths[place].children.insert(name.clone(), new);
            self.paths.push(Path { node, parent, name, children: HashMap::new(), state: State::default() });
            place = new;
        }
        Some(place)
    }

    fn change(&mut self, place: usize, reason: Reason, by: i64) {
        if let Some(path) = self.paths.get_mut(place) {
            path.state.change(reason, by, clock::monotonic_ns());
            self.lane.sheet().publish(path.node, path.state.words());
        }
    }
}

/// Takes the token's region off this thread's stack, and ends any inside it. `reason` is a number of
/// `perftap.h`. Returns a handle for [`resume`] or [`discard`], or 0 if the region is past a limit or has ended.
pub fn suspend(token: u64, reason: usize) -> u64 {
    let names = local::leave_with_path(token);
    let handle = without_trace(|| {
        let (names, reason) = (names?, *REASONS.get(reason)?);
        let mut table = TABLE.lock();
        if table.is_none() {
            *table = Table::new();
        }
        let table = table.as_mut()?;
        table.follow_agent();
        let Some(place) = (names.len() < MAX_DEPTH).then(|| table.find(names)).flatten() else {
            buffer::add(&table.lane.sheet().folded_calls, 1);
            return None;
        };
        table.change(place, reason, 1);
        Some(u64::from(table.pid) << 32 | (place as u64) << 2 | reason as u64)
    });
    handle.unwrap_or(0)
}

/// Puts the region on this thread's stack, which counts no new call. Returns its new token.
pub fn resume(handle: u64, name: &[u8]) -> u64 {
    let token = local::reenter(name);
    discard(handle);
    token
}

/// Ends a region that is suspended.
pub fn discard(handle: u64) {
    without_trace(|| {
        let mut table = TABLE.lock();
        let table = table.as_mut().filter(|table| u64::from(table.pid) == handle >> 32)?;
        table.follow_agent();
        table.change((handle as u32 >> 2) as usize, *REASONS.get(handle as usize % 4)?, -1);
        Some(())
    });
}

/// For when an agent has just come.
pub(super) fn look_for_agent() {
    if let Some(table) = TABLE.lock().as_mut() {
        table.follow_agent();
    }
}
