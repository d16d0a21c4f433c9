//! Follows the births and deaths of a job's threads, from the tracker's records. Pure.

use std::collections::HashSet;

use perftap_common::process::{Pid, Tid};
use perftap_common::recording::frame::{self, Births};

use crate::perf::attach::Founder;
use crate::perf::record::{Record, Task};
use crate::runtime::QuickMap;

#[derive(Clone, Copy)]
struct Thread {
    pid: Pid,
    /// The row of the founder that it is or descends from.
    row: usize,
}

#[derive(Default)]
pub struct Lineage {
    /// The job's live threads.
    threads: QuickMap<Tid, Thread>,
    /// Live threads of other agents that have inherited our events.
    agents: QuickMap<Tid, Pid>,
    /// Those of them whose birth is yet to be taken, each with the row that it counts in.
    new_agents: Vec<(Task, usize)>,
    births: Births,
    /// The threads and processes in the counts of the unlisted that may still get an entry.
    unlisted_threads: HashSet<Tid>,
    unlisted_processes: HashSet<Pid>,
    pub has_lost_records: bool,
}

impl Lineage {
    pub fn new(founders: &[Founder]) -> Self {
        let thread = |(row, founder): (usize, &Founder)| (founder.tid, Thread { pid: founder.pid, row });
        Self { threads: founders.iter().enumerate().map(thread).collect(), ..Self::default() }
    }

    /// Marks a thread as an agent's. It has its name only after its birth, so the caller looks ahead.
    pub fn mark_agent(&mut self, task: Task) {
        self.agents.insert(task.tid, task.pid);
        if let Some(thread) = self.threads.remove(&task.tid) {
            // Its birth came in an earlier pass, and was taken for that of a thread of the job.
            self.new_agents.push((task, thread.row));
            if self.unlisted_threads.remove(&task.tid) {
                self.births.unlisted_threads -= 1;
            }
        }
    }

    pub fn is_agent(&self, task: Task) -> bool {
        self.agents.get(&task.tid) == Some(&task.pid)
    }

    /// Returns whether the record is about the job, and not about an agent's thread.
    pub fn note(&mut self, record: &Record<'_>, is_in_window: bool) -> bool {
        match *record {
            Record::Born { task, creator } => {
                let row = self.threads.get(&creator.tid).map(|creator| creator.row);
                if self.is_agent(creator) && task.pid == creator.pid {
                    self.agents.insert(task.tid, task.pid);
                }
                if self.is_agent(task) {
                    self.new_agents.extend(row.map(|row| (task, row)));
                    return false;
                }
                self.threads.insert(task.tid, Thread { pid: task.pid, row: row.unwrap_or(0) });
                if is_in_window {
                    self.count_birth(task);
                }
                true
            }
            Record::Died(task) => {
                self.threads.remove(&task.tid);
                self.agents.remove(&task.tid).is_none()
            }
            // A thread that calls `exec` takes over the number of its process's first thread.
            Record::Named { task, by_exec: true, .. } => {
                self.threads.entry(task.tid).or_insert(Thread { pid: task.pid, row: 0 });
                true
            }
            Record::Named { task, .. } | Record::Switched { task, .. } => !self.is_agent(task),
            Record::Lost(_) => {
                self.has_lost_records = true;
                true
            }
            _ => true,
        }
    }

    fn count_birth(&mut self, task: Task) {
        self.births.threads += 1;
        self.births.unlisted_threads += 1;
        self.unlisted_threads.insert(task.tid);
        if task.tid == task.pid.main_thread() {
            self.births.processes += 1;
            self.births.unlisted_processes += 1;
            self.unlisted_processes.insert(task.pid);
        }
    }

    /// Takes in the new entries of the recording's table of threads.
    pub fn note_listed(&mut self, listed: &[frame::Thread]) {
        for thread in listed {
            self.births.unlisted_threads -= u64::from(self.unlisted_threads.remove(&thread.tid));
            self.births.unlisted_processes -= u64::from(self.unlisted_processes.remove(&thread.pid));
        }
        // A thread that has ended can no longer be sampled.
        self.unlisted_threads.retain(|tid| self.threads.contains_key(tid));
        self.unlisted_processes.retain(|pid| self.threads.contains_key(&pid.main_thread()));
    }

    pub fn births(&self) -> Births {
        self.births
    }

    pub fn threads(&self) -> impl ExactSizeIterator<Item = Task> {
        self.threads.iter().map(|(tid, thread)| Task { pid: thread.pid, tid: *tid })
    }

    pub fn processes(&self) -> impl Iterator<Item = Pid> {
        self.threads().filter(|task| task.tid == task.pid.main_thread()).map(|task| task.pid)
    }

    pub fn take_new_agents(&mut self) -> Vec<(Task, usize)> {
        std::mem::take(&mut self.new_agents)
    }
}
