//! What one thread shares with its agent.
//!
//! The agent writes the signal and the tripwire, and the thread the rest. The agent trusts none of it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, fence};

pub const MAX_DEPTH: usize = 1024;
pub const MAX_NAME_BYTES: usize = 255;

/// For one thread in one window.
pub const MAX_PATHS: usize = 4096;

/// The time, and the readings of all groups.
pub const MAX_WIDTH: usize = 256;

/// The values of [`Sheet::signal`] that are not a turn.
pub const IDLE: u64 = 0;
pub const ALONE: u64 = u64::MAX;
pub const WATCHED: u64 = u64::MAX - 1;

/// The value of [`Sheet::tallied_turn`] in a table of suspended regions.
const TABLE: u64 = u64::MAX;

const NODE_BITS: u32 = 17;

/// At the fastest that a thread can change regions, this lasts some 30 ms.
const LOG_ENTRIES: usize = 1 << 16;
const LOG_ENTRIES_IN_A_PAGE: u64 = 512;

/// A token is a serial number above a depth.
const DEPTH_BITS: u32 = 24;

/// A place in [`Sheet::nodes`]: its parent's, its calls, its name's length, its amounts, its name.
pub type Node = u32;
const NODE_HEAD_WORDS: usize = 3;

/// What is outside every region.
pub const ROOT: Node = 0;

#[repr(C)]
pub struct Sheet {
    /// [`IDLE`], [`ALONE`] if there is no agent, [`WATCHED`] if there is only a tripwire, or a number that the agent never uses twice.
    pub signal: AtomicU64,
    pub tid: AtomicU32,
    depth: AtomicU32,
    serial: AtomicU64,
    /// The [`fingerprint`] of a name whose entries the agent wants to be told of, or 0.
    pub tripwire: AtomicU64,
    /// Where the thread's process has this mapped.
    pub address: AtomicU64,
    /// The signal that all below it is about.
    pub tallied_turn: AtomicU64,
    /// The last signal that the thread could not follow.
    pub missed_turn: AtomicU64,
    /// Calls that were past a limit, and so are part of their parents.
    pub folded_calls: AtomicU64,
    /// Odd while `current` and `last` are being changed.
    version: AtomicU64,
    current: AtomicU32,
    used: AtomicU32,
    logged: AtomicU64,
    last: [AtomicU64; MAX_WIDTH],
    stack: [Entry; MAX_DEPTH],
    nodes: [AtomicU64; 1 << NODE_BITS],
    log: Log,
}

#[repr(C)]
struct Entry {
    token: AtomicU64,
    length: AtomicU8,
    name: [AtomicU8; MAX_NAME_BYTES],
}

/// When the thread came to each node: the time's low bits above the node.
#[repr(C, align(4096))]
struct Log([AtomicU64; LOG_ENTRIES]);

/// FNV-1a, which is the same in every build.
pub fn fingerprint(name: &[u8]) -> u64 {
    let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    name.iter().take(MAX_NAME_BYTES).fold(0xcbf2_9ce4_8422_2325, step)
}

/// Only one thread writes each word, so this needs no locked instruction.
#[inline]
pub fn add(word: &AtomicU64, amount: u64) {
    word.store(word.load(Relaxed).wrapping_add(amount), Relaxed);
}

/// A region's name, in whatever form it has come.
pub trait Name: Copy {
    fn bytes(&self) -> &[u8];

    /// Returns its length there. Most names are too short to be worth a call of `memcpy`.
    fn copy_to(self, place: &mut [u8; MAX_NAME_BYTES]) -> usize;
}

impl Name for &[u8] {
    fn bytes(&self) -> &[u8] {
        self
    }

    #[inline(always)]
    fn copy_to(self, place: &mut [u8; MAX_NAME_BYTES]) -> usize {
        fn copy_both_ends<const N: usize>(from: &[u8], to: &mut [u8]) {
            to[..N].copy_from_slice(&from[..N]);
            to[from.len() - N..][..N].copy_from_slice(&from[from.len() - N..]);
        }
        let length = self.len().min(MAX_NAME_BYTES);
        match self.len() {
            4..8 => copy_both_ends::<4>(self, place),
            8..16 => copy_both_ends::<8>(self, place),
            16..=32 => copy_both_ends::<16>(self, place),
            _ => place[..length].copy_from_slice(&self[..length]),
        }
        length
    }
}

/// The open regions.
impl Sheet {
    #[inline]
    pub fn depth(&self) -> usize {
        self.depth.load(Relaxed) as usize
    }

    /// Returns a token for [`Sheet::depth_of`], which is never 0.
    #[inline(always)]
    pub fn push(&self, name: impl Name) -> u64 {
        let (depth, serial) = (self.depth(), self.serial.load(Relaxed).wrapping_add(1 << DEPTH_BITS));
        self.serial.store(serial, Relaxed);
        let token = serial | (depth as u64 % (1 << DEPTH_BITS));
        if let Some(entry) = self.stack.get(depth) {
            // SAFETY: atomics may be written through a shared reference, and nobody reads an entry
            // that is not below the depth.
            let place = unsafe { &mut *entry.name.as_ptr().cast_mut().cast() };
            entry.length.store(name.copy_to(place) as u8, Relaxed);
            entry.token.store(token, Relaxed);
        }
        self.depth.store((depth as u32).saturating_add(1), Release);
        token
    }

    /// How many regions are outside the token's; `None` if that has ended.
    #[inline]
    pub fn depth_of(&self, token: u64) -> Option<usize> {
        let depth = (token % (1 << DEPTH_BITS)) as usize;
        let is_open = self.stack.get(depth).is_none_or(|entry| entry.token.load(Relaxed) == token);
        (depth < self.depth() && is_open).then_some(depth)
    }

    #[inline]
    pub fn truncate(&self, depth: usize) {
        self.depth.store(depth as u32, Relaxed);
    }

    /// Outermost first.
    pub fn names(&self) -> impl Iterator<Item = Vec<u8>> {
        let name = |entry: &Entry| {
            entry.name[..entry.length.load(Relaxed).into()].iter().map(|byte| byte.load(Relaxed)).collect()
        };
        self.stack.iter().take(self.depth.load(Acquire) as usize).map(name)
    }

    /// The tokens of different threads differ, so that one which strays ends nothing.
    pub fn assign(&self, tid: u32) {
        self.serial.fetch_max(u64::from(tid) << 42, Relaxed);
        self.tid.store(tid, std::sync::atomic::Ordering::SeqCst);
    }

    pub fn take_over_from(&self, old: &Self) {
        for (name, (new, old)) in old.names().zip(self.stack.iter().zip(&old.stack)) {
            self.push(&name[..]);
            new.token.store(old.token.load(Relaxed), Relaxed);
        }
        self.truncate(old.depth());
        self.serial.store(old.serial.load(Relaxed), Relaxed);
        self.assign(old.tid.load(Relaxed));
    }
}

/// The tallies, as the thread writes them.
impl Sheet {
    pub fn begin_tallies(&self, width: usize) {
        self.used.store(0, Relaxed);
        self.logged.store(0, Relaxed);
        self.folded_calls.store(0, Relaxed);
        self.add_node(ROOT, b"", width);
    }

    /// `None` if there is no room.
    pub fn add_node(&self, parent: Node, name: &[u8], width: usize) -> Option<Node> {
        let node = self.used.load(Relaxed);
        let chunks =
            name.chunks(8).map(|chunk| chunk.iter().rfold(0, |word, byte| word << 8 | u64::from(*byte)));
        let places = self.nodes[node as usize..].get(..NODE_HEAD_WORDS + width + chunks.len())?;
        let words = [parent.into(), 0, name.len() as u64].into_iter().chain(std::iter::repeat_n(0, width));
        places.iter().zip(words.chain(chunks)).for_each(|(place, word)| place.store(word, Relaxed));
        self.used.store(node + places.len() as u32, Release);
        Some(node)
    }

    pub fn count_call(&self, node: Node) {
        add(&self.nodes[node as usize + 1], 1);
    }

    /// Charges what has been used up to `now` to `from`, if there is one, and goes on in `to`.
    pub fn step(&self, from: Option<Node>, to: Node, now: &[u64]) {
        add(&self.version, 1);
        fence(Release);
        if let Some(from) = from {
            let amounts = &self.nodes[from as usize + NODE_HEAD_WORDS..];
            for ((amount, last), now) in amounts.iter().zip(&self.last).zip(now) {
                add(amount, now.saturating_sub(last.load(Relaxed)));
            }
        }
        self.last.iter().zip(now).for_each(|(last, now)| last.store(*now, Relaxed));
        self.current.store(to, Relaxed);
        fence(Release);
        add(&self.version, 1);
    }

    /// Returns whether that may have cost a page fault.
    pub fn log(&self, node: Node, time_ns: u64) -> bool {
        let logged = self.logged.load(Relaxed);
        self.log.0[logged as usize % LOG_ENTRIES].store(time_ns << NODE_BITS | u64::from(node), Relaxed);
        self.logged.store(logged + 1, Release);
        logged < LOG_ENTRIES as u64 && logged.is_multiple_of(LOG_ENTRIES_IN_A_PAGE)
    }
}

/// A table of suspended regions. A node has two copies of `N` words in place of its amounts, and the
/// number of its updates in place of its calls. A writer that is preempted thus leaves one copy whole.
impl Sheet {
    pub fn is_table(&self) -> bool {
        self.tallied_turn.load(Acquire) == TABLE
    }

    #[cfg(feature = "preload")]
    pub fn mark_as_table(&self) {
        self.tallied_turn.store(TABLE, Release);
    }

    #[cfg(feature = "preload")]
    pub fn publish<const N: usize>(&self, node: Node, words: [u64; N]) {
        let updates = &self.nodes[node as usize + 1];
        let update = updates.load(Relaxed).wrapping_add(1);
        fence(Release);
        for (place, word) in self.copy::<N>(node, update).iter().zip(words) {
            place.store(word, Relaxed);
        }
        updates.store(update, Release);
    }

    /// For a node that [`Sheet::node`] has found. `None` if it never keeps still.
    pub fn published<const N: usize>(&self, node: Node) -> Option<[u64; N]> {
        const ATTEMPTS: usize = 100;
        let updates = &self.nodes[node as usize + 1];
        for _ in 0..ATTEMPTS {
            let update = updates.load(Acquire);
            let copy = self.copy::<N>(node, update);
            let words = std::array::from_fn(|place| copy[place].load(Relaxed));
            fence(Acquire);
            if updates.load(Relaxed) == update {
                return Some(words);
            }
        }
        None
    }

    fn copy<const N: usize>(&self, node: Node, update: u64) -> &[AtomicU64] {
        &self.nodes[node as usize + NODE_HEAD_WORDS + (update % 2) as usize * N..][..N]
    }
}

/// A node as the agent reads it.
pub struct Listed {
    pub parent: Node,
    pub name: Vec<u8>,
    pub next: Node,
}

/// The tallies, as the agent reads them.
impl Sheet {
    pub fn node(&self, node: Node, width: usize) -> Option<Listed> {
        let words = self.nodes.get(node as usize..self.used.load(Acquire) as usize)?;
        let length = (words.get(2)?.load(Relaxed) as usize).min(MAX_NAME_BYTES);
        let name = words.get(NODE_HEAD_WORDS + width..)?.get(..length.div_ceil(8))?;
        Some(Listed {
            parent: words[0].load(Relaxed) as Node,
            name: name.iter().flat_map(|word| word.load(Relaxed).to_le_bytes()).take(length).collect(),
            next: node + (NODE_HEAD_WORDS + width + name.len()) as u32,
        })
    }

    /// The calls and the amounts of a node that [`Sheet::node`] has found.
    pub fn tally(&self, node: Node, width: usize) -> (u64, impl Iterator<Item = u64>) {
        let words = &self.nodes[node as usize..];
        (words[1].load(Relaxed), words[NODE_HEAD_WORDS..][..width].iter().map(|word| word.load(Relaxed)))
    }

    /// The node that the thread is in, and what it has used there that it has not tallied. `None`
    /// if it has moved on meanwhile, and so has just tallied.
    pub fn untallied(&self, read: impl FnOnce() -> Vec<u64>) -> Option<(Node, Vec<u64>)> {
        let version = self.version.load(Acquire);
        let (node, mut amounts) = (self.current.load(Relaxed), read());
        amounts
            .iter_mut()
            .zip(&self.last)
            .for_each(|(now, last)| *now = now.saturating_sub(last.load(Relaxed)));
        fence(Acquire);
        (version.is_multiple_of(2) && self.version.load(Relaxed) == version).then_some((node, amounts))
    }

    /// The steps after the first `read`, with their times. Also whether some before them are overwritten.
    pub fn steps(&self, read: &mut u64, clock: impl FnOnce() -> u64) -> (Vec<(u64, Node)>, bool) {
        let oldest = |logged: u64| logged.saturating_sub(LOG_ENTRIES as u64 - 1);
        let logged = self.logged.load(Acquire);
        let (first, now_ns) = (oldest(logged).max(*read), clock());
        let step = |index: u64| {
            let word = self.log.0[index as usize % LOG_ENTRIES].load(Relaxed);
            let age_ns = now_ns.wrapping_sub(word >> NODE_BITS) % (1 << (u64::BITS - NODE_BITS));
            (now_ns.saturating_sub(age_ns), (word % (1 << NODE_BITS)) as Node)
        };
        let mut steps: Vec<_> = (first..logged).map(step).collect();
        fence(Acquire);
        let sound = oldest(self.logged.load(Relaxed)).max(first);
        steps.drain(..((sound - first) as usize).min(steps.len()));
        (steps, sound > std::mem::replace(read, logged))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::regions::mapped::Mapped;

    #[test]
    fn a_token_ends_only_its_own_region() {
        let sheet = Mapped::private().unwrap();
        let (outer, inner) = (sheet.push("outer".as_bytes()), sheet.push("inner".as_bytes()));
        sheet.truncate(sheet.depth_of(outer).unwrap());
        let later = [sheet.push("a".as_bytes()), sheet.push("b".as_bytes())];
        assert_eq!([outer, inner, later[1]].map(|token| sheet.depth_of(token)), [None, None, Some(1)]);
    }

    #[test]
    fn a_log_that_was_overwritten_says_so() {
        let (sheet, mut read) = (Mapped::private().unwrap(), 0);
        let now_ns = 1 << 50;
        sheet.log(7, now_ns - 5);
        assert_eq!(sheet.steps(&mut read, || now_ns), (vec![(now_ns - 5, 7)], false));
        (0..LOG_ENTRIES as u64 + 9).for_each(|n| _ = sheet.log(1, now_ns + n));
        let (steps, is_cut) = sheet.steps(&mut read, || now_ns + (1 << 20));
        assert_eq!((steps[0].0, steps.len(), is_cut), (now_ns + 10, LOG_ENTRIES - 1, true));
    }
}
