//! The region buffer, which is the memory that one thread shares with its agent.
//!
//! The agent writes `mode` and `trigger_hash`, and the thread writes everything else. Every field is
//! atomic, and the agent trusts none of them. The buffer has three parts:
//!
//! - The *stack* holds the names of the open regions. The thread keeps it at all times, so that a window
//!   which opens later knows where the thread is.
//! - The *path tree* has a node for each path that the thread has entered in this window, with its
//!   calls and its amounts.
//! - The *transition log* is a ring that says when the thread moved to which node. The agent uses it to
//!   find the region of each sample, and single calls.
//!
//! A *reading* is the time followed by the values of the thread's counter groups, and its *width* is its
//! number of words. *Amounts* are sums of differences between readings. A *generation* is a number that
//! an agent gives to one window, and never uses again.

use std::mem::offset_of;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use super::name::{AtomicName, MAX_NAME_BYTES};

pub const MAX_DEPTH: usize = 1024;

/// The most distinct paths that one thread can have in one window.
pub const MAX_PATHS: usize = 4096;

/// The most words that a reading can have.
pub const MAX_WIDTH: usize = 256;

/// The mode in which the thread has an agent, which wants nothing from it.
pub const IDLE: u64 = 0;
/// The mode in which the thread has no agent.
pub const NO_AGENT: u64 = u64::MAX;
/// The mode in which no window is open, but the thread must report entries of the trigger's region.
pub const TRIGGER_ONLY: u64 = u64::MAX - 1;

/// The value of [`RegionBuffer::totals_generation`] that marks a suspension table.
const SUSPENSION_TABLE: u64 = u64::MAX;

/// The number of bits in a [`NodeOffset`].
const NODE_BITS: u32 = 17;

/// If a thread changes regions as fast as it can, the log lasts about 30 ms.
const LOG_ENTRIES: usize = 1 << 16;
const LOG_ENTRIES_PER_PAGE: u64 = 512;

/// A token identifies one call of a region. It has the depth in this many bits, below a serial number.
const DEPTH_BITS: u32 = 24;

/// A thread's serial numbers start from its id, shifted by this much.
const TID_SHIFT: u32 = 42;

/// The index of a node's first word in the path tree. A node is a header, its amounts and its name.
pub type NodeOffset = u32;

const PARENT_WORD: usize = 0;
const CALLS_WORD: usize = 1;
const NAME_LENGTH_WORD: usize = 2;
const HEADER_WORDS: usize = 3;

/// The node that stands for being outside every region.
pub const ROOT: NodeOffset = 0;

#[repr(C)]
pub struct RegionBuffer {
    /// What the agent wants: [`IDLE`], [`NO_AGENT`], [`TRIGGER_ONLY`], or the open window's generation.
    pub mode: AtomicU64,
    pub tid: AtomicU32,
    /// The number of open regions, which can exceed [`MAX_DEPTH`].
    depth: AtomicU32,
    /// The serial number of the latest token.
    serial: AtomicU64,
    /// The [hash](super::name::hash) of the name whose entries the thread must report, or 0.
    pub trigger_hash: AtomicU64,
    /// The address at which the thread's process has mapped this buffer.
    pub address: AtomicU64,
    /// The generation that the path tree and the log belong to.
    pub totals_generation: AtomicU64,
    /// The last generation that the thread failed to join.
    pub missed_generation: AtomicU64,
    /// The number of calls that were past a limit, and so are counted as part of their parents.
    pub folded_calls: AtomicU64,
    /// A sequence lock, which is odd while `current_node` and `last_reading` are being changed.
    sequence: AtomicU64,
    current_node: AtomicU32,
    /// The number of words of `nodes` that are in use.
    used_words: AtomicU32,
    /// The number of transitions that have been logged in this window.
    transitions_logged: AtomicU64,
    /// The reading up to which the thread's use has been added to the path tree.
    last_reading: [AtomicU64; MAX_WIDTH],
    stack: [StackEntry; MAX_DEPTH],
    nodes: [AtomicU64; 1 << NODE_BITS],
    log: TransitionLog,
}

#[repr(C)]
struct StackEntry {
    token: AtomicU64,
    name: AtomicName,
}

/// Each word has the low bits of a time above a [`NodeOffset`].
#[repr(C, align(4096))]
struct TransitionLog([AtomicU64; LOG_ENTRIES]);

const _: () = {
    assert!(size_of::<StackEntry>() == 264);
    assert!(offset_of!(RegionBuffer, last_reading) == 88);
    assert!(offset_of!(RegionBuffer, stack) == 2_136);
    assert!(offset_of!(RegionBuffer, nodes) == 272_472);
    assert!(offset_of!(RegionBuffer, log) == 1_323_008);
    assert!(size_of::<RegionBuffer>() == 1_847_296);
};

/// Adds to a word that only the calling thread writes, which needs no locked instruction.
#[inline]
fn add(word: &AtomicU64, amount: u64) {
    word.store(word.load(Relaxed).wrapping_add(amount), Relaxed);
}

/// The stack of open regions.
impl RegionBuffer {
    #[inline]
    pub fn depth(&self) -> usize {
        self.depth.load(Relaxed) as usize
    }

    /// Opens a region, and returns its token, which is never 0.
    #[inline(always)]
    pub fn push(&self, name: &[u8]) -> u64 {
        let (depth, serial) = (self.depth(), self.serial.load(Relaxed).wrapping_add(1 << DEPTH_BITS));
        self.serial.store(serial, Relaxed);
        let token = serial | (depth as u64 % (1 << DEPTH_BITS));
        if let Some(entry) = self.stack.get(depth) {
            entry.name.store(name);
            entry.token.store(token, Relaxed);
        }
        self.depth.store((depth as u32).saturating_add(1), Release);
        token
    }

    /// Returns the number of regions around the token's region, or `None` if that region has ended.
    #[inline]
    pub fn depth_of(&self, token: u64) -> Option<usize> {
        let depth = (token % (1 << DEPTH_BITS)) as usize;
        let is_open = self.stack.get(depth).is_none_or(|entry| entry.token.load(Relaxed) == token);
        (depth < self.depth() && is_open).then_some(depth)
    }

    #[cfg(feature = "preload")]
    pub fn innermost_token(&self) -> u64 {
        let innermost = self.depth().min(MAX_DEPTH).checked_sub(1);
        innermost.map_or(0, |depth| self.stack[depth].token.load(Relaxed))
    }

    /// Ends all regions but the outermost `depth`.
    #[inline]
    pub fn truncate(&self, depth: usize) {
        self.depth.store(depth as u32, Relaxed);
    }

    /// Returns the names of the open regions, outermost first.
    pub fn open_names(&self) -> impl Iterator<Item = Vec<u8>> {
        self.stack.iter().take(self.depth.load(Acquire) as usize).map(|entry| entry.name.load())
    }

    /// Gives the buffer to a thread. Each thread has its own range of tokens, so that a token which is
    /// used on the wrong thread ends nothing.
    pub fn assign_to(&self, tid: u32) {
        self.serial.fetch_max(u64::from(tid) << TID_SHIFT, Relaxed);
        self.tid.store(tid, SeqCst);
    }

    /// Copies the open regions of the thread's previous buffer, so that their tokens stay valid.
    pub fn copy_stack_from(&self, old: &Self) {
        for (name, (new_entry, old_entry)) in old.open_names().zip(self.stack.iter().zip(&old.stack)) {
            self.push(&name);
            new_entry.token.store(old_entry.token.load(Relaxed), Relaxed);
        }
        self.truncate(old.depth());
        self.serial.store(old.serial.load(Relaxed), Relaxed);
        self.assign_to(old.tid.load(Relaxed));
    }
}

/// The path tree and the log, as the thread writes them.
impl RegionBuffer {
    /// Empties the path tree and the log for a new window.
    pub fn reset_totals(&self, width: usize) {
        self.used_words.store(0, Relaxed);
        self.transitions_logged.store(0, Relaxed);
        self.folded_calls.store(0, Relaxed);
        self.add_node(ROOT, b"", width);
    }

    /// Appends a node with no calls and `width` amounts of zero. Returns `None` if there is no room.
    pub fn add_node(&self, parent: NodeOffset, name: &[u8], width: usize) -> Option<NodeOffset> {
        let node = self.used_words.load(Relaxed);
        let to_word = |chunk: &[u8]| chunk.iter().rfold(0, |word, byte| word << 8 | u64::from(*byte));
        let name_words = name.chunks(8).map(to_word);
        let words = self.nodes[node as usize..].get(..HEADER_WORDS + width + name_words.len())?;
        let header: [u64; HEADER_WORDS] = [parent.into(), 0, name.len() as u64];
        let values = header.into_iter().chain(std::iter::repeat_n(0, width)).chain(name_words);
        for (word, value) in words.iter().zip(values) {
            word.store(value, Relaxed);
        }
        self.used_words.store(node + words.len() as u32, Release);
        Some(node)
    }

    pub fn count_call(&self, node: NodeOffset) {
        add(&self.nodes[node as usize + CALLS_WORD], 1);
    }

    pub fn count_folded_call(&self) {
        add(&self.folded_calls, 1);
    }

    /// Makes `to` the current node. What has been used up to `reading` is charged to `from`, or to no node.
    pub fn switch_node(&self, from: Option<NodeOffset>, to: NodeOffset, reading: &[u64]) {
        add(&self.sequence, 1);
        fence(Release);
        if let Some(from) = from {
            let amounts = &self.nodes[from as usize + HEADER_WORDS..];
            for ((amount, last), now) in amounts.iter().zip(&self.last_reading).zip(reading) {
                add(amount, now.saturating_sub(last.load(Relaxed)));
            }
        }
        for (last, now) in self.last_reading.iter().zip(reading) {
            last.store(*now, Relaxed);
        }
        self.current_node.store(to, Relaxed);
        fence(Release);
        add(&self.sequence, 1);
    }

    /// Logs a move to `node`. Returns whether that touched a new page, and so may have cost a page fault.
    pub fn log_transition(&self, node: NodeOffset, time_ns: u64) -> bool {
        let logged = self.transitions_logged.load(Relaxed);
        self.log.0[logged as usize % LOG_ENTRIES].store(time_ns << NODE_BITS | u64::from(node), Relaxed);
        self.transitions_logged.store(logged + 1, Release);
        logged < LOG_ENTRIES as u64 && logged.is_multiple_of(LOG_ENTRIES_PER_PAGE)
    }
}

/// A buffer that serves as a [suspension table](super::suspension).
///
/// There a node has two copies of `N` words in place of its amounts, and the number of its updates in
/// place of its calls. Updates alternate between the copies, so a writer that is preempted leaves one whole.
impl RegionBuffer {
    pub fn is_suspension_table(&self) -> bool {
        self.totals_generation.load(Acquire) == SUSPENSION_TABLE
    }

    #[cfg(feature = "preload")]
    pub fn mark_as_suspension_table(&self) {
        self.totals_generation.store(SUSPENSION_TABLE, Release);
    }

    /// Replaces a node's words.
    #[cfg(feature = "preload")]
    pub fn publish<const N: usize>(&self, node: NodeOffset, values: [u64; N]) {
        let updates = &self.nodes[node as usize + CALLS_WORD];
        let update = updates.load(Relaxed).wrapping_add(1);
        fence(Release);
        for (word, value) in self.copy_for_update::<N>(node, update).iter().zip(values) {
            word.store(value, Relaxed);
        }
        updates.store(update, Release);
    }

    /// Returns the words of a node that [`Self::read_node`] has found, or `None` if they changed during
    /// every attempt to read them.
    pub fn read_published<const N: usize>(&self, node: NodeOffset) -> Option<[u64; N]> {
        const MAX_ATTEMPTS: usize = 100;
        let updates = &self.nodes[node as usize + CALLS_WORD];
        for _ in 0..MAX_ATTEMPTS {
            let update = updates.load(Acquire);
            let copy = self.copy_for_update::<N>(node, update);
            let values = std::array::from_fn(|index| copy[index].load(Relaxed));
            fence(Acquire);
            if updates.load(Relaxed) == update {
                return Some(values);
            }
        }
        None
    }

    fn copy_for_update<const N: usize>(&self, node: NodeOffset, update: u64) -> &[AtomicU64] {
        &self.nodes[node as usize + HEADER_WORDS + (update % 2) as usize * N..][..N]
    }
}

/// The parts of a node that never change.
pub struct PathNode {
    pub parent: NodeOffset,
    pub name: Vec<u8>,
    /// The offset at which the following node starts, or will start.
    pub next: NodeOffset,
}

/// What a thread has used in its current node, and has not yet added to it.
pub struct PendingAmounts {
    pub node: NodeOffset,
    pub amounts: Vec<u64>,
}

/// A thread's move to another node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Transition {
    pub time_ns: u64,
    pub node: NodeOffset,
}

/// The transitions that have been logged since the previous read.
#[derive(Debug, Default, PartialEq)]
pub struct NewTransitions {
    pub transitions: Vec<Transition>,
    /// Whether earlier ones were overwritten before they could be read.
    pub has_gap: bool,
}

/// The path tree and the log, as the agent reads them.
impl RegionBuffer {
    /// Returns the node at an offset, or `None` if no whole node is there yet.
    pub fn read_node(&self, node: NodeOffset, width: usize) -> Option<PathNode> {
        let words = self.nodes.get(node as usize..self.used_words.load(Acquire) as usize)?;
        let length = (words.get(NAME_LENGTH_WORD)?.load(Relaxed) as usize).min(MAX_NAME_BYTES);
        let name = words.get(HEADER_WORDS + width..)?.get(..length.div_ceil(8))?;
        Some(PathNode {
            parent: words[PARENT_WORD].load(Relaxed) as NodeOffset,
            name: name.iter().flat_map(|word| word.load(Relaxed).to_le_bytes()).take(length).collect(),
            next: node + (HEADER_WORDS + width + name.len()) as u32,
        })
    }

    /// Returns the calls of a node that [`Self::read_node`] has found.
    pub fn calls(&self, node: NodeOffset) -> u64 {
        self.nodes[node as usize + CALLS_WORD].load(Relaxed)
    }

    /// Returns the amounts of a node that [`Self::read_node`] has found.
    pub fn amounts(&self, node: NodeOffset, width: usize) -> impl Iterator<Item = u64> {
        self.nodes[node as usize + HEADER_WORDS..][..width].iter().map(|word| word.load(Relaxed))
    }

    /// Returns what the thread has used between its last transition and the reading that `read` takes.
    /// Returns `None` if it makes another transition meanwhile, since it then adds that use itself.
    pub fn pending_amounts(&self, read: impl FnOnce() -> Vec<u64>) -> Option<PendingAmounts> {
        let sequence = self.sequence.load(Acquire);
        let (node, mut amounts) = (self.current_node.load(Relaxed), read());
        for (amount, last) in amounts.iter_mut().zip(&self.last_reading) {
            *amount = amount.saturating_sub(last.load(Relaxed));
        }
        fence(Acquire);
        let is_consistent = sequence.is_multiple_of(2) && self.sequence.load(Relaxed) == sequence;
        is_consistent.then_some(PendingAmounts { node, amounts })
    }

    /// Returns the transitions after the first `cursor`, and advances the cursor past them. The log has
    /// only the low bits of each time, so `clock` must give the present time to complete them.
    pub fn read_transitions(&self, cursor: &mut u64, clock: impl FnOnce() -> u64) -> NewTransitions {
        let oldest_intact = |logged: u64| logged.saturating_sub(LOG_ENTRIES as u64 - 1);
        let logged = self.transitions_logged.load(Acquire);
        let (first, now_ns) = (oldest_intact(logged).max(*cursor), clock());
        let decode = |index: u64| {
            let word = self.log.0[index as usize % LOG_ENTRIES].load(Relaxed);
            let age_ns = now_ns.wrapping_sub(word >> NODE_BITS) % (1 << (u64::BITS - NODE_BITS));
            Transition {
                time_ns: now_ns.saturating_sub(age_ns),
                node: (word % (1 << NODE_BITS)) as NodeOffset,
            }
        };
        let mut transitions: Vec<_> = (first..logged).map(decode).collect();
        // The thread may have overwritten the oldest of them while they were being read.
        fence(Acquire);
        let first_intact = oldest_intact(self.transitions_logged.load(Relaxed)).max(first);
        transitions.drain(..((first_intact - first) as usize).min(transitions.len()));
        let has_gap = first_intact > *cursor;
        *cursor = logged;
        NewTransitions { transitions, has_gap }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::regions::shared::mapping::MappedBuffer;

    #[test]
    fn a_token_ends_only_its_own_region() {
        let buffer = MappedBuffer::private().unwrap();
        let (outer, inner) = (buffer.push(b"outer"), buffer.push(b"inner"));
        buffer.truncate(buffer.depth_of(outer).unwrap());
        let later = [buffer.push(b"a"), buffer.push(b"b")];
        assert_eq!([outer, inner, later[1]].map(|token| buffer.depth_of(token)), [None, None, Some(1)]);
    }

    #[test]
    fn a_log_that_was_overwritten_says_so() {
        let (buffer, mut cursor) = (MappedBuffer::private().unwrap(), 0);
        let now_ns = 1 << 50;
        buffer.log_transition(7, now_ns - 5);
        assert_eq!(
            buffer.read_transitions(&mut cursor, || now_ns),
            NewTransitions { transitions: vec![Transition { time_ns: now_ns - 5, node: 7 }], has_gap: false }
        );
        for index in 0..LOG_ENTRIES as u64 + 9 {
            buffer.log_transition(1, now_ns + index);
        }
        let NewTransitions { transitions, has_gap } =
            buffer.read_transitions(&mut cursor, || now_ns + (1 << 20));
        assert_eq!(
            (transitions[0].time_ns, transitions.len(), has_gap),
            (now_ns + 10, LOG_ENTRIES - 1, true)
        );
    }
}
