//! Finds the ranks among a tree's processes that have no agent of their own in this window.

use std::collections::{HashMap, HashSet};

use perftap_common::process::{self, Pid, ProcessId};
use perftap_common::rank::{self, Rank};

/// Each process is examined twice, because the first time may fall between a rank's `fork` and its `exec`.
const MAX_EXAMINATIONS: u8 = 2;

#[derive(Default)]
pub struct RankFinder {
    /// For each process that existed at the latest call, the number of calls that have seen it.
    times_seen: HashMap<ProcessId, u8>,
}

impl RankFinder {
    /// Returns the ranks among the processes that are new at this call or were new at the last, so a rank is
    /// usually returned twice. `processes` are all that the tree has now, except its root.
    pub fn find_new(&mut self, processes: impl Iterator<Item = ProcessId>) -> Vec<(Pid, Rank)> {
        let times_seen = |process| self.times_seen.get(&process).map_or(1, |times| times.saturating_add(1));
        self.times_seen = processes.map(|process| (process, times_seen(process))).collect();

        let mut ranks = Vec::new();
        // A process with a different rank below it is a launcher, whatever its own variables say.
        let mut launchers = HashSet::new();
        for (process, _) in self.times_seen.iter().filter(|(_, times)| **times <= MAX_EXAMINATIONS) {
            let Some(rank) = Rank::of_process(process.pid) else { continue };
            let Some(identity) = rank::identity_of(process.pid) else { continue };
            let mut has_rank_of_root = false;
            for ancestor in process::ancestors(process.pid) {
                let is_same_rank = rank::identity_of(ancestor.pid) == Some(identity);
                let is_root = !self.times_seen.contains_key(&ancestor);
                if is_root {
                    has_rank_of_root = is_same_rank;
                    break;
                }
                if !is_same_rank {
                    launchers.insert(ancestor.pid);
                }
            }
            // A process that has only inherited the root's variables is the root's helper, and is left out.
            if !has_rank_of_root {
                ranks.push((process.pid, rank));
            }
        }
        ranks.retain(|(pid, _)| !launchers.contains(pid));
        ranks
    }
}
