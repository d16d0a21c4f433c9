//! Follows which threads are alive and whom they descend from, from the trackers' fork and exit records.
//! It tells the job's threads from those that other agents start inside the job. It does no I/O.
//!
//! A new thread is *unlisted* until it gets an entry in the recording's thread table, usually with its
//! first sample.

use std::collections::HashSet;

use perftap_common::process::{Pid, Tid};
use perftap_common::recording::frame::{self, Births};

use crate::perf::attach::InitialThread;
use crate::perf::record::{PerfRecord, Task};
use crate::runtime::QuickMap;

#[derive(Clone, Copy)]
struct LiveThread {
    pid: Pid,
    /// The row of the initial thread that this one is, or descends from.
    row: usize,
}

/// A thread of another agent that has inherited events.
pub struct AgentThread {
    pub task: Task,
    /// The row that the inherited events count in.
    pub row: usize,
}

#[derive(Default)]
pub struct Lineage {
    /// The job's live threads.
    threads: QuickMap<Tid, LiveThread>,
    /// The live threads of other agents that have inherited events.
    agents: QuickMap<Tid, Pid>,
    /// Those of them that [`Lineage::take_new_agents`] has not returned yet.
    new_agents: Vec<AgentThread>,
    births: Births,
    /// The unlisted threads and processes that may still get an entry.
    unlisted_threads: HashSet<Tid>,
    unlisted_processes: HashSet<Pid>,
    pub has_lost_records: bool,
}

impl Lineage {
    pub fn new(initial_threads: &[InitialThread]) -> Self {
        let live = |(row, thread): (usize, &InitialThread)| (thread.tid, LiveThread { pid: thread.pid, row });
        Self { threads: initial_threads.iter().enumerate().map(live).collect(), ..Self::default() }
    }

    /// Marks a thread as an agent's. A thread takes its name only after its fork, so the caller looks
    /// ahead in the rings for the name.
    pub fn mark_agent(&mut self, task: Task) {
        self.agents.insert(task.tid, task.pid);
        if let Some(thread) = self.threads.remove(&task.tid) {
            // The fork came in an earlier pass over the rings, and was counted as the job's.
            self.new_agents.push(AgentThread { task, row: thread.row });
            if self.unlisted_threads.remove(&task.tid) {
                self.births.threads -= 1;
                self.births.unlisted_threads -= 1;
            }
        }
    }

    pub fn is_agent(&self, task: Task) -> bool {
        self.agents.get(&task.tid) == Some(&task.pid)
    }

    /// Whether the thread is known to be alive, as the job's or as an agent's.
    pub fn knows(&self, task: Task) -> bool {
        self.is_agent(task) || self.threads.get(&task.tid).is_some_and(|thread| thread.pid == task.pid)
    }

    /// Handles a tracker's record. Returns whether it is about the job, and not about an agent's thread.
    pub fn note(&mut self, record: &PerfRecord<'_>, is_in_window: bool) -> bool {
        match *record {
            PerfRecord::Fork { task, creator } => {
                let row = self.threads.get(&creator.tid).map(|creator| creator.row);
                if self.is_agent(creator) && task.pid == creator.pid {
                    self.agents.insert(task.tid, task.pid);
                }
                if self.is_agent(task) {
                    self.new_agents.extend(row.map(|row| AgentThread { task, row }));
                    return false;
                }
                self.threads.insert(task.tid, LiveThread { pid: task.pid, row: row.unwrap_or(0) });
                if is_in_window {
                    self.count_fork(task);
                }
                true
            }
            PerfRecord::Exit(task) => {
                self.threads.remove(&task.tid);
                self.agents.remove(&task.tid).is_none()
            }
            // A thread that calls `exec` takes over the tid of its process's main thread.
            PerfRecord::Comm { task, by_exec: true, .. } => {
                self.threads.entry(task.tid).or_insert(LiveThread { pid: task.pid, row: 0 });
                true
            }
            PerfRecord::Comm { task, .. } | PerfRecord::Switch { task, .. } => !self.is_agent(task),
            PerfRecord::Lost(_) => {
                self.has_lost_records = true;
                true
            }
            _ => true,
        }
    }

    fn count_fork(&mut self, task: Task) {
        self.births.threads += 1;
        self.births.unlisted_threads += 1;
        self.unlisted_threads.insert(task.tid);
        if task.tid == task.pid.main_thread() {
            self.births.processes += 1;
            self.births.unlisted_processes += 1;
            self.unlisted_processes.insert(task.pid);
        }
    }

    /// Takes the new entries of the recording's thread table out of the counts of the unlisted.
    pub fn note_listed(&mut self, listed: &[frame::ThreadEntry]) {
        for thread in listed {
            self.births.unlisted_threads -= u64::from(self.unlisted_threads.remove(&thread.tid));
            self.births.unlisted_processes -= u64::from(self.unlisted_processes.remove(&thread.pid));
        }
        // A thread that has ended can no longer be sampled.
        self.unlisted_threads.retain(|tid| self.threads.contains_key(tid));
        self.unlisted_processes.retain(|pid| self.threads.contains_key(&pid.main_thread()));
    }

    /// Returns the row that a live thread of the job counts in.
    pub fn row_of(&self, task: Task) -> Option<usize> {
        self.threads.get(&task.tid).map(|thread| thread.row)
    }

    pub fn births(&self) -> Births {
        self.births
    }

    /// Returns the job's live threads.
    pub fn threads(&self) -> impl ExactSizeIterator<Item = Task> {
        self.threads.iter().map(|(tid, thread)| Task { pid: thread.pid, tid: *tid })
    }

    /// Returns the job's processes whose main thread is alive.
    pub fn processes(&self) -> impl Iterator<Item = Pid> {
        self.threads().filter(|task| task.tid == task.pid.main_thread()).map(|task| task.pid)
    }

    pub fn take_new_agents(&mut self) -> Vec<AgentThread> {
        std::mem::take(&mut self.new_agents)
    }
}
