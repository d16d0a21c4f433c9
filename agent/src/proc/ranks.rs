//! Finds the ranks among a tree's processes that have no agent of their own in this window.

use std::collections::{HashMap, HashSet};

use perftap_common::process::{self, Pid, ProcessId};
use perftap_common::rank::{self, Rank};

/// The first look may come between a rank's `fork` and its `exec`.
const LOOKS: u8 = 2;

#[derive(Default)]
pub struct Ranks {
    looks: HashMap<ProcessId, u8>,
}

impl Ranks {
    /// `processes` are all that there are now, but for the root.
    pub fn news(&mut self, processes: impl Iterator<Item = ProcessId>) -> Vec<(Pid, Rank)> {
        let looks =
            processes.map(|process| (process, self.looks.get(&process).map_or(1, |n| n.saturating_add(1))));
        self.looks = looks.collect();
        let mut ranks = Vec::new();
        let mut launchers = HashSet::new();
        for (process, _) in self.looks.iter().filter(|(_, looks)| **looks <= LOOKS) {
            let Some(rank) = Rank::of_process(process.pid) else { continue };
            let Some(identity) = rank::identity_of(process.pid) else { continue };
            let mut is_of_root = false;
            for ancestor in process::ancestors(process.pid) {
                let is_same = rank::identity_of(ancestor.pid) == Some(identity);
                if !self.looks.contains_key(&ancestor) {
                    is_of_root = is_same;
                    break;
                } else if !is_same {
                    launchers.insert(ancestor.pid);
                }
            }
            // A helper of the tree's root has the root's rank, or none if that is a launcher.
            if !is_of_root {
                ranks.push((process.pid, rank));
            }
        }
        ranks.retain(|(pid, _)| !launchers.contains(pid));
        ranks
    }
}
