//! Finds the cycles among threads that wait for each other.

use std::collections::HashMap;

use perftap_common::process::{Pid, Tid};

use crate::analysis::model::{Awaited, Dump, DumpThread, ThreadState};

/// Finds a dump's threads by their ids.
pub struct ThreadIndex<'a> {
    by_tid: HashMap<(&'a str, Tid), usize>,
    gil_holders: HashMap<(&'a str, Pid), usize>,
}

impl<'a> ThreadIndex<'a> {
    pub fn new(dump: &'a Dump) -> Self {
        let threads = || dump.threads.iter().zip(0..);
        let holders = threads().filter(|(thread, _)| thread.holds_gil);
        Self {
            by_tid: threads().map(|(thread, index)| ((&*thread.host, thread.tid), index)).collect(),
            gil_holders: holders.map(|(thread, index)| ((&*thread.host, thread.pid), index)).collect(),
        }
    }

    /// Returns the index of the thread that holds what `thread` waits for, or whose end it waits for.
    pub fn awaited_by(&self, thread: &DumpThread) -> Option<usize> {
        match *thread.awaited.as_ref()? {
            Awaited::Mutex { holder: Some(tid) } | Awaited::Thread(tid) => {
                self.by_tid.get(&(&*thread.host, tid)).copied()
            }
            Awaited::Gil => self.gil_holders.get(&(&*thread.host, thread.pid)).copied(),
            _ => None,
        }
    }

    /// Returns the index of the thread whose end `thread` waits for.
    pub fn joined_by(&self, thread: &DumpThread) -> Option<usize> {
        self.awaited_by(thread).filter(|_| matches!(thread.awaited, Some(Awaited::Thread(_))))
    }
}

/// Returns each cycle, as the indices of threads that each wait for the next.
pub fn find_deadlocks(dump: &Dump, index: &ThreadIndex<'_>) -> Vec<Vec<usize>> {
    // A wait for the GIL wakes every few milliseconds, however long it lasts.
    let is_lasting = |thread: &&DumpThread| {
        thread.state == ThreadState::Blocked
            && (thread.has_kept_waiting || thread.awaited == Some(Awaited::Gil))
    };
    let mut is_visited = vec![false; dump.threads.len()];
    let mut cycles = Vec::new();
    for first in 0..dump.threads.len() {
        let (mut path, mut next) = (Vec::new(), Some(first));
        while let Some(current) = next.filter(|current| !is_visited[*current]) {
            is_visited[current] = true;
            path.push(current);
            next =
                Some(&dump.threads[current]).filter(is_lasting).and_then(|thread| index.awaited_by(thread));
        }
        if let Some(start) = path.iter().position(|thread| Some(*thread) == next) {
            cycles.push(path.split_off(start));
        }
    }
    cycles
}
