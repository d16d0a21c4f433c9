//! Takes a region off its thread's stack and puts it back. In between, the region is counted in the
//! process's [suspension table](crate::sources::regions::shared::suspension), which this module writes.

use std::collections::HashMap;

use perftap_common::clock;

use super::current_thread;
use super::stack::RegionStack;
use crate::runtime::forks::PerProcess;
use crate::runtime::panics;
use crate::sources::regions::shared::buffer::{MAX_DEPTH, MAX_PATHS, NodeOffset, ROOT};
use crate::sources::regions::shared::suspension::{SuspendReason, SuspensionState};

/// The reasons, indexed by their numbers in `perftap.h`.
const REASONS: [SuspendReason; 3] =
    [SuspendReason::Waiting, SuspendReason::Yielded, SuspendReason::Unobserved];

static TABLE: PerProcess<Option<SuspensionTable>> = PerProcess::new();

/// Identifies a suspended call. The caller holds it as one word.
struct SuspendedCall {
    /// The process that suspended the call, so that a forked child can ignore its parent's handles.
    pid: u32,
    /// The index in [`SuspensionTable::paths`].
    path: usize,
    reason: SuspendReason,
}

impl SuspendedCall {
    fn to_handle(&self) -> u64 {
        u64::from(self.pid) << 32 | (self.path as u64) << 2 | self.reason as u64
    }

    fn from_handle(handle: u64) -> Option<Self> {
        let reason = *REASONS.get(handle as usize % 4)?;
        Some(Self { pid: (handle >> 32) as u32, path: (handle as u32 >> 2) as usize, reason })
    }
}

/// The process's private copy of one node of the table, from which it can fill a new agent's buffer.
struct SuspendedPath {
    node: NodeOffset,
    parent: NodeOffset,
    name: Vec<u8>,
    /// The index in [`SuspensionTable::paths`] of each child, by name.
    children: HashMap<Vec<u8>, usize>,
    state: SuspensionState,
}

impl SuspendedPath {
    fn new(node: NodeOffset, parent: NodeOffset, name: Vec<u8>) -> Self {
        Self { node, parent, name, children: HashMap::new(), state: SuspensionState::default() }
    }
}

struct SuspensionTable {
    /// This stack has no thread and no open regions. It only finds an agent, and holds the buffer.
    stack: RegionStack,
    /// Every path that has a node. The first is the root.
    paths: Vec<SuspendedPath>,
    pid: u32,
}

impl SuspensionTable {
    fn new() -> Option<Self> {
        let root = SuspendedPath::new(ROOT, ROOT, Vec::new());
        Some(Self { stack: RegionStack::new()?, paths: vec![root], pid: std::process::id() })
    }

    /// Looks for an agent if there is none. A new agent gives an empty buffer, which then gets the same
    /// nodes at the same offsets.
    fn sync_with_agent(&mut self) {
        self.stack.ensure_agent();
        let buffer = self.stack.buffer();
        if !buffer.is_suspension_table() {
            let now_ns = clock::monotonic_ns();
            for path in &mut self.paths {
                path.state = path.state.restarted(now_ns);
                if let Some(node) = buffer.add_node(path.parent, &path.name, SuspensionState::NODE_WIDTH) {
                    buffer.publish(node, path.state.to_words());
                }
            }
            buffer.mark_as_suspension_table();
        }
    }

    /// Returns the index of the path with these names, or `None` if it is past a limit.
    fn find_or_add_path(&mut self, names: Vec<Vec<u8>>) -> Option<usize> {
        if names.len() >= MAX_DEPTH {
            return None;
        }
        let mut path = 0;
        for name in names {
            if let Some(known) = self.paths[path].children.get(&name) {
                path = *known;
                continue;
            }
            let (parent, new_path) = (self.paths[path].node, self.paths.len());
            if new_path > MAX_PATHS {
                return None;
            }
            let node = self.stack.buffer().add_node(parent, &name, SuspensionState::NODE_WIDTH)?;
            self.paths[path].children.insert(name.clone(), new_path);
            self.paths.push(SuspendedPath::new(node, parent, name));
            path = new_path;
        }
        Some(path)
    }

    /// Changes the number of suspended calls that have the path and the reason of `call`.
    fn add_calls(&mut self, call: &SuspendedCall, change: i64) {
        if let Some(path) = self.paths.get_mut(call.path) {
            path.state.add_calls(call.reason, change, clock::monotonic_ns());
            self.stack.buffer().publish(path.node, path.state.to_words());
        }
    }
}

/// Takes the token's region off this thread's stack, and ends any regions inside it. `reason` is a number
/// from `perftap.h`. Returns a handle for [`resume`] or [`discard`], or 0 if the region is past a limit or
/// has ended.
pub fn suspend(token: u64, reason: usize) -> u64 {
    let names = current_thread::leave_and_return_path(token);
    let handle = panics::suppress_on_job_thread(|| {
        let (names, reason) = (names?, *REASONS.get(reason)?);
        let mut table = TABLE.lock();
        if table.is_none() {
            *table = SuspensionTable::new();
        }
        let table = table.as_mut()?;
        table.sync_with_agent();
        let Some(path) = table.find_or_add_path(names) else {
            table.stack.buffer().count_folded_call();
            return None;
        };
        let call = SuspendedCall { pid: table.pid, path, reason };
        table.add_calls(&call, 1);
        Some(call.to_handle())
    });
    handle.unwrap_or(0)
}

/// Puts a suspended region on this thread's stack without counting a new call, and returns its new token.
pub fn resume(handle: u64, name: &[u8]) -> u64 {
    let token = current_thread::reenter(name);
    discard(handle);
    token
}

/// Ends a region that is suspended.
pub fn discard(handle: u64) {
    panics::suppress_on_job_thread(|| {
        let call = SuspendedCall::from_handle(handle)?;
        let mut table = TABLE.lock();
        let table = table.as_mut().filter(|table| table.pid == call.pid)?;
        table.sync_with_agent();
        table.add_calls(&call, -1);
        Some(())
    });
}

/// Brings the table to a new agent, if the process has ever suspended a region.
pub(super) fn sync_with_agent() {
    if let Some(table) = TABLE.lock().as_mut() {
        table.sync_with_agent();
    }
}
