//! Regions that are open but on no thread's stack, such as those of a coroutine that awaits.
//!
//! A thread's stack holds only the regions that are running, so its counters and samples go to those
//! alone. The others are counted by path in one table for each process, which is the nodes of a sheet
//! that belongs to no thread. It is kept outside windows too, so an agent clips it to a window by
//! reading it at both edges, and any number of tasks needs one node for each path.

use std::collections::HashMap;

use super::buffer::{Node, ROOT, Sheet};

/// Why a region is on no stack.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    /// It waits, which is part of its wall time.
    Waiting = 0,
    /// It has yielded a value, and the time is its consumer's.
    #[cfg(feature = "preload")]
    Yielded = 1,
    /// Its suspensions cannot be seen, so it may be running or waiting.
    Unobserved = 2,
}

/// What a table holds for one path.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct State {
    changed_ns: u64,
    /// The suspended calls, for each [`Reason`].
    calls: [u64; 3],
    /// The sum of their times up to `changed_ns`, for each [`Reason`].
    times_ns: [u64; 3],
    /// The calls that were already suspended when the table came to this agent.
    earlier_calls: u64,
}

pub const STATE_WORDS: usize = 8;

impl State {
    /// The calls' wall time up to `now_ns`, and the part of it that was not observed.
    fn times_at(&self, now_ns: u64) -> [u64; 2] {
        let [waiting, unobserved] =
            [Reason::Waiting, Reason::Unobserved].map(|reason| self.time_at(reason as usize, now_ns));
        [waiting.wrapping_add(unobserved), unobserved]
    }

    fn time_at(&self, reason: usize, now_ns: u64) -> u64 {
        let since_ns = now_ns.saturating_sub(self.changed_ns);
        self.times_ns[reason].wrapping_add(self.calls[reason].wrapping_mul(since_ns))
    }

    fn all_calls(&self) -> u64 {
        self.calls.into_iter().fold(0, u64::saturating_add)
    }

    fn of_words([changed_ns, a, b, c, a_ns, b_ns, c_ns, earlier_calls]: [u64; STATE_WORDS]) -> Self {
        Self { changed_ns, calls: [a, b, c], times_ns: [a_ns, b_ns, c_ns], earlier_calls }
    }
}

/// A path as the agent follows it through one window.
struct Followed<R> {
    region: R,
    /// [`State::times_at`] the window's start.
    baseline: [u64; 2],
    /// The calls that were open when the window began. No thread counts those.
    calls: u64,
    latest: State,
}

/// The agent's view of a table. `R` is its own name for a path.
pub struct Reader<R> {
    paths: HashMap<Node, Followed<R>>,
    next_node: Node,
}

impl<R: Copy + Default> Reader<R> {
    /// Any sheet may be given, since one that is no table yet may become one.
    pub fn new(sheet: &Sheet, now_ns: u64, child: impl FnMut(R, &[u8]) -> R) -> Self {
        let mut reader = Self { paths: HashMap::new(), next_node: ROOT };
        reader.update(sheet, child);
        for path in reader.paths.values_mut() {
            (path.baseline, path.calls) = (path.latest.times_at(now_ns), path.latest.all_calls());
        }
        reader
    }

    pub fn update(&mut self, sheet: &Sheet, mut child: impl FnMut(R, &[u8]) -> R) {
        if !sheet.is_table() {
            return;
        }
        while let Some(listed) = sheet.node(self.next_node, 2 * STATE_WORDS) {
            let node = std::mem::replace(&mut self.next_node, listed.next);
            let region = self.paths.get(&listed.parent).map(|parent| child(parent.region, &listed.name));
            let path = Followed {
                region: region.unwrap_or_default(),
                baseline: [0; 2],
                calls: 0,
                latest: State::default(),
            };
            self.paths.insert(node, path);
        }
        for (node, path) in &mut self.paths {
            if let Some(words) = sheet.published(*node) {
                let state = State::of_words(words);
                if path.latest == State::default() {
                    path.calls = state.earlier_calls;
                }
                path.latest = state;
            }
        }
    }

    /// Each path's calls from before the window, its wall time in it, and the part that was not observed.
    pub fn totals(&self, until_ns: u64) -> impl Iterator<Item = (R, u64, [u64; 2])> {
        self.paths.values().map(move |path| {
            let times = path.latest.times_at(until_ns);
            // A call that ended just as the baseline was read can leave a difference below zero.
            let gain = |place: usize| {
                times[place].wrapping_sub(path.baseline[place]).cast_signed().max(0).cast_unsigned()
            };
            (path.region, path.calls, [gain(0), gain(1)])
        })
    }
}

/// What only the job's side does.
#[cfg(feature = "preload")]
impl State {
    pub fn change(&mut self, reason: Reason, by: i64, now_ns: u64) {
        self.times_ns = [0, 1, 2].map(|reason| self.time_at(reason, now_ns));
        self.changed_ns = now_ns;
        self.calls[reason as usize] = self.calls[reason as usize].saturating_add_signed(by);
    }

    /// The same calls, for an agent that knows nothing of the time before `now_ns`.
    pub fn restarted(&self, now_ns: u64) -> Self {
        Self { changed_ns: now_ns, calls: self.calls, times_ns: [0; 3], earlier_calls: self.all_calls() }
    }

    pub fn words(&self) -> [u64; STATE_WORDS] {
        let Self { changed_ns, calls: [a, b, c], times_ns: [a_ns, b_ns, c_ns], earlier_calls } = *self;
        [changed_ns, a, b, c, a_ns, b_ns, c_ns, earlier_calls]
    }
}
