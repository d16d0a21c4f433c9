//! Arranges a window file's counters in the rows that the checks compare.
//!
//! A row covers a process that was there at the window's start, and all that it has spawned since. A
//! per-CPU window has a single row, for all CPUs together.

use std::collections::BTreeMap;

use perftap_common::metric::{SYSTEM_TIME, USER_TIME};
use perftap_common::process::Pid;
use perftap_common::recording::frame::Scope;
use perftap_common::recording::window_file::WindowFile;

use super::balance::Balance;
use super::finding::Finding;
use crate::analysis::aggregate::counters;
use crate::analysis::model::{self, Amount, CounterTotal};
use crate::recording::read::MergedFile;

/// A window file that is being checked.
pub struct CheckedFile<'a> {
    /// An index into the window's files.
    index: usize,
    pub contents: &'a WindowFile,
    /// All samples of each of the file's threads, whatever the filter.
    pub samples_by_thread: &'a [Amount],
    /// The counters of each row, by its process. The key is `None` in a per-CPU window.
    pub rows: BTreeMap<Option<Pid>, Vec<CounterTotal>>,
}

impl<'a> CheckedFile<'a> {
    pub fn new(index: usize, file: &'a MergedFile) -> Self {
        let contents = &file.contents;
        let mut rows = BTreeMap::new();
        for (scope, _) in contents.readings.keys() {
            match *scope {
                Scope::Process(pid) | Scope::Thread(pid, _) => {
                    rows.entry(Some(pid)).or_insert_with(|| counters::sum_process(&[contents], pid))
                }
                Scope::Cpu(_) => rows.entry(None).or_insert_with(|| counters::sum_window(&[contents])),
                Scope::Gpu(_) => continue,
            };
        }
        // A process that was forked in the window has readings of its time off the CPU, but is no row.
        rows.retain(|_, counters| counters.iter().any(|counter| counter.name == USER_TIME));
        Self { index, contents, samples_by_thread: &file.samples.all.by_thread, rows }
    }

    pub fn finding<Cause>(&self, cause: Cause, balance: Balance) -> Finding<Cause> {
        Finding { cause, file: self.index, balance }
    }

    /// Returns whether one of the agent's caveats contains one of these phrases. Caveats are stored as text only.
    pub fn has_caveat(&self, phrases: &[&str]) -> bool {
        self.contents.caveats.iter().any(|caveat| phrases.iter().any(|phrase| caveat.contains(phrase)))
    }

    /// Returns how much of `clock_ns` a virtual machine's host may have taken. The kernel's timers stand
    /// still during that time. If the agent has not recorded it, a quarter is allowed.
    pub fn max_steal_ns(&self, clock_ns: u64) -> u64 {
        self.contents.machine_time.map_or(clock_ns / 4, |machine| machine.steal_ns)
    }
}

/// The CPU time of one row, by perf's clock and by `/proc`.
pub struct CpuTimes {
    pub clock_ns: Option<u64>,
    pub user_ns: Option<u64>,
    pub system_ns: Option<u64>,
}

impl CpuTimes {
    pub fn of(counters: &[CounterTotal]) -> Self {
        Self {
            clock_ns: model::clock_ns(counters),
            user_ns: model::counter_value(counters, USER_TIME),
            system_ns: model::counter_value(counters, SYSTEM_TIME),
        }
    }

    /// Returns the sum of user and system time.
    pub fn procfs_ns(&self) -> Option<u64> {
        Some(self.user_ns?.saturating_add(self.system_ns?))
    }
}
