//! Accounts for a process tree's CPU time and I/O, from snapshots of totals that only grow. It does no I/O.
//!
//! The kernel adds a child's lifetime totals to its parent's when the parent reaps it. What was already
//! counted for the child, or dates from before the window, must then be deducted from the parent.
//!
//! Each process that existed at the start has a *row*, in which its later descendants count too.

use std::collections::{BTreeMap, HashMap};
use std::ops::{Add, Sub};

use perftap_common::process::{self, Pid, ProcessId};

/// A task's CPU time and I/O. Sums and differences saturate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub user_ns: u64,
    pub system_ns: u64,
    /// The bytes that passed through system calls.
    pub read_bytes: u64,
    pub written_bytes: u64,
    /// The bytes that came from or went to storage.
    pub disk_read_bytes: u64,
    pub disk_written_bytes: u64,
}

impl Usage {
    pub fn of_ticks(user_ticks: u64, system_ticks: u64, tick_ns: u64) -> Self {
        Self { user_ns: user_ticks * tick_ns, system_ns: system_ticks * tick_ns, ..Self::default() }
    }

    /// Parses a task's `io` file.
    pub fn of_io(text: &str) -> Option<Self> {
        let field = |key| process::field(text, key)?.parse().ok();
        Some(Self {
            read_bytes: field("rchar")?,
            written_bytes: field("wchar")?,
            disk_read_bytes: field("read_bytes")?,
            disk_written_bytes: field("write_bytes")?,
            ..Self::default()
        })
    }

    /// Returns the fields in the order of `metric::PROCFS_COUNTERS`.
    pub fn to_array(self) -> [u64; 6] {
        [
            self.user_ns,
            self.system_ns,
            self.read_bytes,
            self.written_bytes,
            self.disk_read_bytes,
            self.disk_written_bytes,
        ]
    }

    fn from_array(values: [u64; 6]) -> Self {
        let [user_ns, system_ns, read_bytes, written_bytes, disk_read_bytes, disk_written_bytes] = values;
        Self { user_ns, system_ns, read_bytes, written_bytes, disk_read_bytes, disk_written_bytes }
    }

    fn combine(self, other: Self, operation: fn(u64, u64) -> u64) -> Self {
        let (left, right) = (self.to_array(), other.to_array());
        Self::from_array(std::array::from_fn(|index| operation(left[index], right[index])))
    }
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }
}

impl Sub for Usage {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }
}

/// A process as `/proc` showed it at one time. Its totals include the children that it has reaped.
#[derive(Clone, Copy, Debug)]
pub struct ProcessSnapshot {
    pub id: ProcessId,
    pub parent: Pid,
    pub usage: Usage,
    /// The part of `usage` that other agents' threads in the process have used in the window.
    pub of_agents: Usage,
    /// This is false if `usage` has only the last I/O that could be read, or none.
    pub has_io: bool,
    /// Every process has page faults, so these two show whether a child's totals have reached its parent.
    pub faults: u64,
    pub reaped_faults: u64,
    pub resident_bytes: u64,
}

struct Account {
    last: ProcessSnapshot,
    /// The row that the process counts in, or `None` if another agent measures it.
    row: Option<Pid>,
    /// The part of the process's totals that dates from before the window, or is counted elsewhere.
    deducted: Usage,
}

impl Account {
    fn usage_in_window(&self) -> Usage {
        self.last.usage - self.deducted - self.last.of_agents
    }
}

#[derive(Default)]
pub struct RowUsage {
    /// What the row's processes have used in the window.
    pub usage: Usage,
    /// What they have resident now.
    pub resident_bytes: u64,
}

pub struct UsageAccounts {
    root: Pid,
    accounts: HashMap<Pid, Account>,
    /// What the processes that have ended used in the window, by row.
    of_ended: BTreeMap<Pid, Usage>,
}

impl UsageAccounts {
    /// Starts from the given snapshots. `foreign` are the roots of subtrees that other agents measure.
    pub fn new(root: Pid, ours: &[ProcessSnapshot], foreign: &[ProcessSnapshot]) -> Self {
        let account =
            |last: &ProcessSnapshot, row| (last.id.pid, Account { last: *last, row, deducted: last.usage });
        let ours = ours.iter().map(|snapshot| account(snapshot, Some(snapshot.id.pid)));
        let foreign = foreign.iter().map(|snapshot| account(snapshot, None));
        Self { root, accounts: ours.chain(foreign).collect(), of_ended: BTreeMap::new() }
    }

    pub fn last_snapshots(&self) -> impl Iterator<Item = &ProcessSnapshot> {
        self.accounts.values().map(|account| &account.last)
    }

    /// Returns the live processes that no other agent measures.
    pub fn our_processes(&self) -> impl Iterator<Item = ProcessId> {
        self.accounts.values().filter(|account| account.row.is_some()).map(|account| account.last.id)
    }

    /// Returns the row that `pid` counts in, if it is known and no other agent measures it.
    pub fn row_of(&self, pid: Pid) -> Option<Pid> {
        self.accounts.get(&pid)?.row
    }

    /// Takes a snapshot of every process that still exists, with parents before their children.
    pub fn update(&mut self, snapshots: &[ProcessSnapshot]) {
        let live: HashMap<ProcessId, &ProcessSnapshot> = snapshots.iter().map(|now| (now.id, now)).collect();
        let mut ended = Vec::new();
        // For each live process, the faults of the children that it has reaped since the last update.
        let mut newly_reaped_faults = HashMap::new();
        for last in self.last_snapshots() {
            if let Some(now) = live.get(&last.id) {
                newly_reaped_faults.insert(last.id.pid, now.reaped_faults.saturating_sub(last.reaped_faults));
            } else {
                ended.push(*last);
            }
        }
        for child in &ended {
            self.deduct_from_reaper(child, &mut newly_reaped_faults);
        }
        for child in &ended {
            if let Some(account) = self.accounts.remove(&child.id.pid)
                && let Some(row) = account.row
            {
                let total = self.of_ended.entry(row).or_default();
                *total = *total + account.usage_in_window();
            }
        }
        for snapshot in snapshots {
            let row = self.accounts.get(&snapshot.parent).map_or(Some(self.root), |parent| parent.row);
            let new = Account { last: *snapshot, row, deducted: Usage::default() };
            self.accounts.entry(snapshot.id.pid).or_insert(new).last = *snapshot;
        }
    }

    /// Deducts an ended process's known totals from its nearest live ancestor, if that one has received them.
    fn deduct_from_reaper(&mut self, child: &ProcessSnapshot, newly_reaped_faults: &mut HashMap<Pid, u64>) {
        let parent = |pid: &Pid| Some(self.accounts.get(pid)?.last.parent);
        let mut ancestors = std::iter::successors(Some(child.parent), parent).take(self.accounts.len());
        let Some(ancestor) = ancestors.find(|pid| newly_reaped_faults.contains_key(pid)) else { return };
        // A child that nobody reaped, or that init did, leaves its ancestors' totals alone.
        if let Some(remaining_faults) = newly_reaped_faults[&ancestor].checked_sub(child.faults)
            && let Some(account) = self.accounts.get_mut(&ancestor)
        {
            newly_reaped_faults.insert(ancestor, remaining_faults);
            account.deducted = account.deducted + child.usage;
        }
    }

    pub fn rows(&self) -> BTreeMap<Pid, RowUsage> {
        let mut rows = BTreeMap::new();
        for (pid, usage) in &self.of_ended {
            rows.insert(*pid, RowUsage { usage: *usage, resident_bytes: 0 });
        }
        for account in self.accounts.values() {
            if let Some(pid) = account.row {
                let row = rows.entry(pid).or_default();
                row.usage = row.usage + account.usage_in_window();
                row.resident_bytes += account.last.resident_bytes;
            }
        }
        rows
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns a process that has used `own`, and has reaped children that used `reaped`.
    fn snapshot(pid: u32, parent: u32, own: u64, reaped: u64) -> ProcessSnapshot {
        ProcessSnapshot {
            id: ProcessId { pid: Pid(pid), started: 0 },
            parent: Pid(parent),
            usage: Usage::from_array([own + reaped; 6]),
            of_agents: Usage::default(),
            has_io: true,
            faults: own + reaped,
            reaped_faults: reaped,
            resident_bytes: 0,
        }
    }

    fn rows(accounts: &UsageAccounts) -> Vec<(u32, u64)> {
        accounts.rows().into_iter().map(|(pid, row)| (pid.0, row.usage.user_ns)).collect()
    }

    #[test]
    fn what_an_old_child_used_before_the_window_stays_out() {
        let mut accounts = UsageAccounts::new(Pid(1), &[snapshot(1, 0, 10, 0), snapshot(2, 1, 1000, 0)], &[]);
        accounts.update(&[snapshot(1, 0, 11, 0), snapshot(2, 1, 1020, 0)]);
        accounts.update(&[snapshot(1, 0, 12, 1025)]);
        assert_eq!(rows(&accounts), [(1, 2 + 5), (2, 20)]);
    }

    #[test]
    fn a_child_that_nobody_waits_for_takes_nothing_from_its_parent() {
        let mut accounts = UsageAccounts::new(Pid(1), &[snapshot(1, 0, 10, 0), snapshot(2, 1, 1000, 0)], &[]);
        accounts.update(&[snapshot(1, 0, 50, 0)]);
        assert_eq!(rows(&accounts), [(1, 40), (2, 0)]);
    }

    #[test]
    fn new_descendants_count_once_in_the_row_of_their_ancestor() {
        let mut accounts = UsageAccounts::new(Pid(1), &[snapshot(1, 0, 10, 0)], &[]);
        accounts.update(&[snapshot(1, 0, 10, 0), snapshot(2, 1, 5, 0), snapshot(3, 2, 7, 0)]);
        assert_eq!(rows(&accounts), [(1, 12)]);
        accounts.update(&[snapshot(1, 0, 10, 14)]);
        assert_eq!(rows(&accounts), [(1, 14)]);
    }

    #[test]
    fn an_agents_thread_stays_out_when_its_process_is_waited_for() {
        let mut accounts = UsageAccounts::new(Pid(1), &[snapshot(1, 0, 10, 0)], &[]);
        accounts.update(&[
            snapshot(1, 0, 10, 0),
            ProcessSnapshot { of_agents: Usage::from_array([30; 6]), ..snapshot(2, 1, 100, 0) },
        ]);
        assert_eq!(rows(&accounts), [(1, 70)]);
        accounts.update(&[snapshot(1, 0, 10, 105)]);
        assert_eq!(rows(&accounts), [(1, 75)]);
    }

    #[test]
    fn another_agents_subtree_stays_out_when_it_ends() {
        let mut accounts = UsageAccounts::new(Pid(1), &[snapshot(1, 0, 10, 0)], &[snapshot(2, 1, 100, 0)]);
        accounts.update(&[snapshot(1, 0, 10, 0), snapshot(2, 1, 500, 0)]);
        accounts.update(&[snapshot(1, 0, 13, 500)]);
        assert_eq!(rows(&accounts), [(1, 3)]);
    }
}
