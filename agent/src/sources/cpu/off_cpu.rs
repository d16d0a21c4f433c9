//! Accounts for the time that each thread spends off its CPU, from switch records. Pure.
//!
//! The records tell a thread that was preempted from one that blocked, but not when a blocked one
//! became ready again. The scheduler's own total of that wait, in `/proc`, moves it to its place.

use std::collections::{BTreeMap, HashMap};

use perftap_common::process::Tid;
use perftap_common::recording::frame::Wait;

use crate::perf::record::{Record, Task};

/// Threads that are born past this many count in their creators' rows.
const MOST_ROWS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Running,
    Ready,
    Blocked,
}

/// A thread's number in the recording, a stack's node, and whether that is whole.
pub type Site = (u32, u32, bool);

struct Thread {
    task: Task,
    row: Task,
    state: State,
    since_ns: u64,
    site: Option<Site>,
    /// How much of the scheduler's total is accounted for, or is from before the window.
    known_delay_ns: u64,
    has_woken: bool,
}

pub struct OffCpu {
    start_ns: u64,
    threads: HashMap<Tid, Thread>,
    totals: Totals,
}

#[derive(Default)]
struct Totals {
    /// Blocked, and ready.
    rows: BTreeMap<Task, [u64; 2]>,
    /// How often, and for how long.
    sites: HashMap<Site, (u64, u64)>,
}

impl Totals {
    fn charge(&mut self, thread: &mut Thread, until_ns: u64) {
        let spent_ns = until_ns.saturating_sub(thread.since_ns);
        thread.since_ns += spent_ns;
        let [blocked, ready] = self.rows.entry(thread.row).or_default();
        match thread.state {
            State::Running => {}
            State::Ready => {
                *ready += spent_ns;
                thread.known_delay_ns += spent_ns;
            }
            State::Blocked => {
                *blocked += spent_ns;
                thread.site.into_iter().for_each(|site| self.sites.entry(site).or_default().1 += spent_ns);
            }
        }
    }
}

impl OffCpu {
    /// Each founder with its state, and the scheduler's total so far.
    pub fn new(start_ns: u64, founders: impl Iterator<Item = (Task, State, u64)>) -> Self {
        let thread = |(task, state, known_delay_ns): (Task, _, _)| {
            (
                task.tid,
                Thread {
                    task,
                    row: task,
                    state,
                    since_ns: start_ns,
                    site: None,
                    known_delay_ns,
                    has_woken: false,
                },
            )
        };
        Self { start_ns, threads: founders.map(thread).collect(), totals: Totals::default() }
    }

    pub fn has_row(&self, task: Task) -> bool {
        self.threads.get(&task.tid).is_some_and(|thread| thread.row == task)
    }

    /// Stops following a thread that has turned out not to be the job's.
    pub fn forget(&mut self, task: Task) {
        self.threads.remove(&task.tid);
        self.totals.rows.remove(&task);
    }

    pub fn note(&mut self, record: &Record<'_>, time_ns: u64) {
        match *record {
            Record::Born { task, creator } => {
                let inherited =
                    self.threads.get(&creator.tid).filter(|_| self.totals.rows.len() >= MOST_ROWS);
                let (row, since_ns) =
                    (inherited.map_or(task, |creator| creator.row), time_ns.max(self.start_ns));
                self.totals.rows.entry(row).or_default();
                let thread = Thread {
                    task,
                    row,
                    state: State::Ready,
                    since_ns,
                    site: None,
                    known_delay_ns: 0,
                    has_woken: false,
                };
                self.threads.insert(task.tid, thread);
            }
            Record::Died(task) => drop(self.threads.remove(&task.tid)),
            Record::Switched { task, out, is_preempted } => {
                let Some(thread) = self.threads.get_mut(&task.tid) else { return };
                if out {
                    // Whatever `/proc` had said of it, it was running.
                    thread.since_ns = thread.since_ns.max(time_ns);
                    thread.state = if is_preempted { State::Ready } else { State::Blocked };
                    let site = thread.site.filter(|_| !is_preempted);
                    site.into_iter().for_each(|site| self.totals.sites.entry(site).or_default().0 += 1);
                } else {
                    // A founder that was ready looks in `/proc` as if it ran.
                    thread.state = if thread.state == State::Running { State::Ready } else { thread.state };
                    self.totals.charge(thread, time_ns);
                    thread.has_woken |= thread.state == State::Blocked;
                    (thread.state, thread.site) = (State::Running, None);
                }
            }
            _ => {}
        }
    }

    /// The stack that the thread is about to leave its CPU in.
    pub fn leaves_at(&mut self, tid: Tid, site: Site) {
        self.threads.get_mut(&tid).into_iter().for_each(|thread| thread.site = Some(site));
    }

    /// For when their numbers have come to mean nothing.
    pub fn forget_sites(&mut self) {
        self.threads.values_mut().for_each(|thread| thread.site = None);
    }

    /// Brings the rows up to `now_ns`. `delay` gives the scheduler's total for a thread.
    pub fn settle(&mut self, now_ns: u64, delay: impl Fn(Task) -> Option<u64>) {
        for thread in self.threads.values_mut() {
            self.totals.charge(thread, now_ns);
            let total_ns = std::mem::take(&mut thread.has_woken).then(|| delay(thread.task)).flatten();
            let [blocked, ready] = self.totals.rows.entry(thread.row).or_default();
            let woken_ns = total_ns.unwrap_or(0).saturating_sub(thread.known_delay_ns).min(*blocked);
            (*blocked, *ready) = (*blocked - woken_ns, *ready + woken_ns);
            thread.known_delay_ns += woken_ns;
        }
    }

    /// Each row's time in the order of `metric::OFF_CPU`.
    pub fn rows(&self) -> impl Iterator<Item = (Task, [u64; 2])> {
        self.totals.rows.iter().map(|(task, times)| (*task, *times))
    }

    pub fn take_waits(&mut self) -> Vec<Wait> {
        let wait =
            |((thread, node, whole), (times, blocked_ns))| Wait { thread, node, whole, times, blocked_ns };
        self.totals.sites.drain().map(wait).collect()
    }
}

#[cfg(test)]
mod tests {
    use perftap_common::process::Pid;

    use super::*;

    #[test]
    fn the_wait_after_a_wake_up_is_not_blocked_time() {
        let task = Task { pid: Pid(1), tid: Tid(1) };
        let mut off = OffCpu::new(100, [(task, State::Blocked, 5000)].into_iter());
        let switch = |out, is_preempted| Record::Switched { task, out, is_preempted };
        off.note(&switch(false, false), 130);
        off.note(&switch(true, true), 140);
        off.note(&switch(false, false), 147);
        off.leaves_at(task.tid, (0, 9, true));
        off.note(&switch(true, false), 150);
        off.settle(200, |_| Some(5000 + 7 + 10));
        assert_eq!(off.rows().collect::<Vec<_>>(), [(task, [20 + 50, 10 + 7])]);
        assert_eq!(off.take_waits(), [Wait { thread: 0, node: 9, whole: true, times: 1, blocked_ns: 50 }]);
    }
}
