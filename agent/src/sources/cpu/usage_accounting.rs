//! Accounts for a tree's use of time and I/O, from looks at totals that only grow. Pure.
//!
//! The kernel adds a child's lifetime totals to its parent's when the parent waits for it. What was
//! already counted for the child, or belongs before the window, must then come off the parent.

use std::collections::{BTreeMap, HashMap};
use std::ops::{Add, Sub};

use perftap_common::process::{self, Pid, ProcessId};

/// In the order of `metric::FIGURES`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage(pub [u64; 6]);

impl Usage {
    pub fn of_ticks(user_ticks: u64, system_ticks: u64, tick_ns: u64) -> Self {
        Self([user_ticks * tick_ns, system_ticks * tick_ns, 0, 0, 0, 0])
    }

    /// Parses a task's `io` file.
    pub fn of_io(text: &str) -> Option<Self> {
        let field = |key| process::field(text, key)?.parse().ok();
        Some(Self([0, 0, field("rchar")?, field("wchar")?, field("read_bytes")?, field("write_bytes")?]))
    }
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].saturating_add(other.0[index])))
    }
}

impl Sub for Usage {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].saturating_sub(other.0[index])))
    }
}

/// A process as one look found it. Its totals include the children that it has waited for.
#[derive(Clone, Copy, Debug)]
pub struct Look {
    pub id: ProcessId,
    pub parent: Pid,
    pub usage: Usage,
    /// The part of that which other agents' threads in it have used in the window.
    pub of_agents: Usage,
    /// False where the usage has the last I/O that could be read, or none.
    pub has_io: bool,
    /// Every process has page faults, so these show whether a child's totals have arrived.
    pub faults: u64,
    pub reaped_faults: u64,
    pub resident_bytes: u64,
}

struct Account {
    last: Look,
    /// The founding process that it counts for; `None` if another agent covers it.
    row: Option<Pid>,
    /// The part of its totals that is not ours to count.
    deducted: Usage,
}

pub struct Ledger {
    root: Pid,
    accounts: HashMap<Pid, Account>,
    /// What ended processes have used, by row.
    closed: BTreeMap<Pid, Usage>,
}

impl Ledger {
    pub fn new(root: Pid, ours: &[Look], foreign: &[Look]) -> Self {
        let account = |look: &Look, row| (look.id.pid, Account { last: *look, row, deducted: look.usage });
        let accounts = ours.iter().map(|look| account(look, Some(look.id.pid)));
        Self {
            root,
            accounts: accounts.chain(foreign.iter().map(|look| account(look, None))).collect(),
            closed: BTreeMap::new(),
        }
    }

    pub fn last_looks(&self) -> impl Iterator<Item = &Look> {
        self.accounts.values().map(|account| &account.last)
    }

    pub fn ours(&self) -> impl Iterator<Item = ProcessId> {
        self.accounts.values().filter(|account| account.row.is_some()).map(|account| account.last.id)
    }

    /// The founding process that `pid` counts for, if it has an account and is ours.
    pub fn row_of(&self, pid: Pid) -> Option<Pid> {
        self.accounts.get(&pid)?.row
    }

    /// Takes in a look at every process that still exists, with parents before their children.
    pub fn update(&mut self, looks: &[Look]) {
        let now: HashMap<ProcessId, &Look> = looks.iter().map(|look| (look.id, look)).collect();
        let ended: Vec<Look> =
            self.last_looks().filter(|last| !now.contains_key(&last.id)).copied().collect();
        let mut arrived: HashMap<Pid, u64> = (self.last_looks())
            .filter_map(|last| {
                Some((last.id.pid, now.get(&last.id)?.reaped_faults.saturating_sub(last.reaped_faults)))
            })
            .collect();
        for child in &ended {
            let line =
                std::iter::successors(Some(child.parent), |pid| Some(self.accounts.get(pid)?.last.parent));
            let Some(heir) = line.take(self.accounts.len()).find(|pid| arrived.contains_key(pid)) else {
                continue;
            };
            // A child that nobody waited for, or that init did, leaves its parent's totals alone.
            if let (Some(rest), Some(account)) =
                (arrived[&heir].checked_sub(child.faults), self.accounts.get_mut(&heir))
            {
                arrived.insert(heir, rest);
                account.deducted = account.deducted + child.usage;
            }
        }
        for child in &ended {
            if let Some(Account { row: Some(row), last, deducted }) = self.accounts.remove(&child.id.pid) {
                let closed = self.closed.entry(row).or_default();
                *closed = *closed + (last.usage - deducted - last.of_agents);
            }
        }
        for look in looks {
            let row = self.accounts.get(&look.parent).map_or(Some(self.root), |parent| parent.row);
            let newborn = Account { last: *look, row, deducted: Usage::default() };
            self.accounts.entry(look.id.pid).or_insert(newborn).last = *look;
        }
    }

    /// Each row's usage in the window, and the memory that it holds now.
    pub fn rows(&self) -> BTreeMap<Pid, (Usage, u64)> {
        let mut rows = BTreeMap::new();
        rows.extend(self.closed.iter().map(|(row, usage)| (*row, (*usage, 0))));
        for account in self.accounts.values() {
            if let Some(row) = account.row {
                let (usage, resident) = rows.entry(row).or_default();
                *usage = *usage + (account.last.usage - account.deducted - account.last.of_agents);
                *resident += account.last.resident_bytes;
            }
        }
        rows
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A process that has used `own`, and has waited for children that used `reaped`.
    fn look(pid: u32, parent: u32, own: u64, reaped: u64) -> Look {
        Look {
            id: ProcessId { pid: Pid(pid), started: 0 },
            parent: Pid(parent),
            usage: Usage([own + reaped; 6]),
            of_agents: Usage::default(),
            has_io: true,
            faults: own + reaped,
            reaped_faults: reaped,
            resident_bytes: 0,
        }
    }

    fn rows(ledger: &Ledger) -> Vec<(u32, u64)> {
        ledger.rows().into_iter().map(|(pid, (usage, _))| (pid.0, usage.0[0])).collect()
    }

    #[test]
    fn what_an_old_child_used_before_the_window_stays_out() {
        let mut ledger = Ledger::new(Pid(1), &[look(1, 0, 10, 0), look(2, 1, 1000, 0)], &[]);
        ledger.update(&[look(1, 0, 11, 0), look(2, 1, 1020, 0)]);
        ledger.update(&[look(1, 0, 12, 1025)]);
        assert_eq!(rows(&ledger), [(1, 2 + 5), (2, 20)]);
    }

    #[test]
    fn a_child_that_nobody_waits_for_takes_nothing_from_its_parent() {
        let mut ledger = Ledger::new(Pid(1), &[look(1, 0, 10, 0), look(2, 1, 1000, 0)], &[]);
        ledger.update(&[look(1, 0, 50, 0)]);
        assert_eq!(rows(&ledger), [(1, 40), (2, 0)]);
    }

    #[test]
    fn new_descendants_count_once_for_their_founder() {
        let mut ledger = Ledger::new(Pid(1), &[look(1, 0, 10, 0)], &[]);
        ledger.update(&[look(1, 0, 10, 0), look(2, 1, 5, 0), look(3, 2, 7, 0)]);
        assert_eq!(rows(&ledger), [(1, 12)]);
        ledger.update(&[look(1, 0, 10, 14)]);
        assert_eq!(rows(&ledger), [(1, 14)]);
    }

    #[test]
    fn an_agents_thread_stays_out_when_its_process_is_waited_for() {
        let mut ledger = Ledger::new(Pid(1), &[look(1, 0, 10, 0)], &[]);
        ledger.update(&[look(1, 0, 10, 0), Look { of_agents: Usage([30; 6]), ..look(2, 1, 100, 0) }]);
        assert_eq!(rows(&ledger), [(1, 70)]);
        ledger.update(&[look(1, 0, 10, 105)]);
        assert_eq!(rows(&ledger), [(1, 75)]);
    }

    #[test]
    fn another_agents_subtree_stays_out_when_it_ends() {
        let mut ledger = Ledger::new(Pid(1), &[look(1, 0, 10, 0)], &[look(2, 1, 100, 0)]);
        ledger.update(&[look(1, 0, 10, 0), look(2, 1, 500, 0)]);
        ledger.update(&[look(1, 0, 13, 500)]);
        assert_eq!(rows(&ledger), [(1, 3)]);
    }
}
