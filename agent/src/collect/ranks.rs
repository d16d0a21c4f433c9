//! Finds the ranks among a tree's processes that have no agent of their own in this window.

use std::collections::HashMap;

use perftap_common::process::{Pid, ProcessId};
use perftap_common::rank::Rank;

/// The first look may come between a rank's `fork` and its `exec`.
const LOOKS: u8 = 2;

#[derive(Default)]
pub struct Ranks {
    looks: HashMap<ProcessId, u8>,
}

impl Ranks {
    /// `processes` are all that there are now.
    pub fn news(&mut self, processes: impl Iterator<Item = ProcessId>) -> Vec<(Pid, Rank)> {
        let looks =
            processes.map(|process| (process, self.looks.get(&process).map_or(1, |n| n.saturating_add(1))));
        self.looks = looks.collect();
        let new = self.looks.iter().filter(|(_, looks)| **looks <= LOOKS);
        new.filter_map(|(process, _)| Some((process.pid, Rank::of_process(process.pid)?))).collect()
    }
}
