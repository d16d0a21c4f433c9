//! Accounts for the time that each thread spends off its CPU, from switch records. It does no I/O.
//!
//! The records tell a thread that was preempted from one that blocked, but not when a blocked one became
//! ready again. So all the time until it runs is first counted as blocked. The *run delay*, which is the
//! scheduler's own total of a thread's time on the run queue, then shows how much of that was a wait for
//! a CPU.

use std::collections::{BTreeMap, HashMap};

use perftap_common::process::Tid;
use perftap_common::recording::frame::Wait;

use super::waits::{Evidence, Settled, ThreadWaits, WaitStack};
use crate::perf::record::{PerfRecord, Task};
use crate::sources::context::late_thread::LateThread;
use crate::sources::context::stacks::InternedStack;

/// Once there are this many rows, a new thread counts in its creator's.
const MAX_ROWS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThreadState {
    Running,
    /// The thread could run, but has no CPU.
    Ready,
    Blocked,
}

struct LiveThread {
    task: Task,
    /// The thread whose row this one counts in.
    row: Task,
    state: ThreadState,
    /// The thread's time has been accounted for until then.
    since_ns: u64,
    /// The stack in which the kernel has last seen the thread leave its CPU.
    stack: Option<InternedStack>,
    waits: ThreadWaits,
    /// How much of the thread's run delay is accounted for, or is from before the window.
    known_delay_ns: u64,
    /// Whether the thread has woken since its run delay was last read.
    has_woken: bool,
}

impl LiveThread {
    fn new(task: Task, row: Task, state: ThreadState, since_ns: u64) -> Self {
        let waits = ThreadWaits::default();
        let mut thread =
            Self { task, row, state, since_ns, stack: None, waits, known_delay_ns: 0, has_woken: false };
        thread.set_state(state);
        thread
    }

    fn set_state(&mut self, state: ThreadState) {
        self.state = state;
        if state == ThreadState::Blocked {
            let sampled = self.stack.map(|stack| Evidence::Sampled(WaitStack { stack, is_for_gil: false }));
            self.waits.begin(self.since_ns, sampled.unwrap_or(Evidence::None));
        } else {
            self.waits.cancel();
        }
    }
}

#[derive(Default)]
struct RowTimes {
    blocked_ns: u64,
    ready_ns: u64,
    gil_ns: u64,
}

#[derive(Default)]
struct Totals {
    /// The times since the start.
    rows: BTreeMap<Task, RowTimes>,
    /// The waits since the last checkpoint.
    settled: Settled,
}

impl Totals {
    /// Accounts for the time that `thread` has spent in its present state, up to `until_ns`.
    fn charge(&mut self, thread: &mut LiveThread, until_ns: u64) {
        let spent_ns = until_ns.saturating_sub(thread.since_ns);
        thread.since_ns += spent_ns;
        let row = self.rows.entry(thread.row).or_default();
        match thread.state {
            ThreadState::Running => {}
            ThreadState::Ready => {
                row.ready_ns += spent_ns;
                thread.known_delay_ns += spent_ns;
            }
            ThreadState::Blocked => {
                row.blocked_ns += spent_ns;
                thread.waits.add_blocked_time(spent_ns);
            }
        }
    }

    /// Gives the thread's latest waits to their stacks. `delay_ns` of them were waits for a CPU after all.
    fn settle(&mut self, thread: &mut LiveThread, delay_ns: u64) {
        let gil_ns = thread.waits.settle(delay_ns, &mut self.settled);
        let row = self.rows.entry(thread.row).or_default();
        row.blocked_ns -= delay_ns;
        row.ready_ns += delay_ns;
        row.gil_ns += gil_ns;
        thread.known_delay_ns += delay_ns;
    }
}

pub struct OffCpuAccounts {
    start_ns: u64,
    threads: HashMap<Tid, LiveThread>,
    totals: Totals,
}

impl OffCpuAccounts {
    pub fn new(start_ns: u64) -> Self {
        Self { start_ns, threads: HashMap::new(), totals: Totals::default() }
    }

    /// Adds a thread with the state and the run delay that it has at the start.
    pub fn add_initial_thread(&mut self, task: Task, state: ThreadState, run_delay_ns: u64) {
        let thread =
            LiveThread { known_delay_ns: run_delay_ns, ..LiveThread::new(task, task, state, self.start_ns) };
        self.threads.insert(task.tid, thread);
    }

    pub fn has_own_row(&self, task: Task) -> bool {
        self.threads.get(&task.tid).is_some_and(|thread| thread.row == task)
    }

    /// Stops following a thread that has turned out not to be the job's, or of which nothing is known.
    pub fn forget_thread(&mut self, task: Task) {
        self.threads.remove(&task.tid);
        self.totals.rows.remove(&task);
    }

    /// Handles a tracker's record.
    pub fn note(&mut self, record: &PerfRecord<'_>, time_ns: u64) {
        match *record {
            PerfRecord::Fork { task, creator } => {
                let row = match self.threads.get(&creator.tid) {
                    Some(creator) if self.totals.rows.len() >= MAX_ROWS => creator.row,
                    _ => task,
                };
                self.totals.rows.entry(row).or_default();
                self.threads.insert(
                    task.tid,
                    LiveThread::new(task, row, ThreadState::Ready, time_ns.max(self.start_ns)),
                );
            }
            PerfRecord::Exit(task) => {
                if let Some(mut thread) = self.threads.remove(&task.tid) {
                    self.totals.settle(&mut thread, 0);
                }
            }
            PerfRecord::Switch { task, out: true, is_preempted } => {
                self.switch_out(task.tid, is_preempted, time_ns)
            }
            PerfRecord::Switch { task, out: false, .. } => self.switch_in(task.tid, time_ns),
            _ => {}
        }
    }

    /// Accounts for the life of a new thread before it had a tracker, from the scheduler's totals.
    pub fn note_late(&mut self, late: &LateThread, is_born_in_window: bool) {
        let start_ns = self.start_ns;
        let thread = self
            .threads
            .entry(late.task.tid)
            .or_insert_with(|| LiveThread::new(late.task, late.task, ThreadState::Ready, start_ns));
        if is_born_in_window {
            let ready_ns = late.times.run_delay_ns.saturating_sub(thread.known_delay_ns);
            let elapsed_ns = late.read_ns.saturating_sub(thread.since_ns);
            let row = self.totals.rows.entry(thread.row).or_default();
            row.ready_ns += ready_ns;
            // A thread that has never left a CPU has never blocked, whatever the totals lag behind.
            if late.switches > 0 {
                row.blocked_ns += elapsed_ns.saturating_sub(late.times.cpu_ns + ready_ns);
            }
            thread.since_ns = thread.since_ns.max(late.read_ns);
        }
        thread.known_delay_ns = thread.known_delay_ns.max(late.times.run_delay_ns);
        thread.set_state(if late.is_running { ThreadState::Running } else { ThreadState::Blocked });
    }

    fn switch_out(&mut self, tid: Tid, is_preempted: bool, time_ns: u64) {
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        // The thread was running until now, whatever `/proc` said at the start, so nothing is charged.
        thread.since_ns = thread.since_ns.max(time_ns);
        thread.waits.cancel();
        thread.set_state(if is_preempted { ThreadState::Ready } else { ThreadState::Blocked });
    }

    fn switch_in(&mut self, tid: Tid, time_ns: u64) {
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        // `/proc` shows an initial thread that is only ready as running.
        if thread.state == ThreadState::Running {
            thread.state = ThreadState::Ready;
        }
        self.totals.charge(thread, time_ns);
        thread.waits.end(time_ns);
        thread.has_woken |= thread.state == ThreadState::Blocked;
        thread.state = ThreadState::Running;
        thread.stack = None;
    }

    /// Leaves out the beginning of a thread's present wait for a CPU, because the agent has caused it.
    pub fn excuse(&mut self, tid: Tid, length_ns: u64) {
        if let Some(thread) = self.threads.get_mut(&tid) {
            thread.since_ns += length_ns;
            thread.known_delay_ns += length_ns;
        }
    }

    /// Sets the stack in which a thread is about to leave its CPU.
    pub fn set_stack(&mut self, tid: Tid, stack: InternedStack) {
        if let Some(thread) = self.threads.get_mut(&tid) {
            thread.stack = Some(stack);
        }
    }

    /// Forgets the threads' stacks, because their numbers are no longer valid.
    pub fn forget_stacks(&mut self) {
        for thread in self.threads.values_mut() {
            thread.stack = None;
            thread.waits.forget_stacks();
        }
    }

    /// Returns the waits of every live thread.
    pub fn waits(&mut self) -> impl Iterator<Item = (Task, &mut ThreadWaits)> {
        self.threads.values_mut().map(|thread| (thread.task, &mut thread.waits))
    }

    /// Brings the rows up to `now_ns`, and moves the waits that followed wake-ups out of the blocked time.
    pub fn advance_to(
        &mut self,
        now_ns: u64,
        is_last: bool,
        read_run_delay_ns: impl Fn(Task) -> Option<u64>,
    ) {
        for thread in self.threads.values_mut() {
            self.totals.charge(thread, now_ns);
            thread.waits.advance_to(now_ns, is_last);
            let delay_ns =
                if std::mem::take(&mut thread.has_woken) { read_run_delay_ns(thread.task) } else { None };
            let blocked_ns = self.totals.rows.get(&thread.row).map_or(0, |row| row.blocked_ns);
            let after_waking_ns = delay_ns.unwrap_or(0).saturating_sub(thread.known_delay_ns).min(blocked_ns);
            self.totals.settle(thread, after_waking_ns);
        }
    }

    /// Returns each row's times, in the order of `metric::OFF_CPU` and then `metric::GIL_WAIT_TIME`.
    pub fn rows(&self) -> impl Iterator<Item = (Task, [u64; 3])> {
        self.totals.rows.iter().map(|(task, row)| (*task, [row.blocked_ns, row.ready_ns, row.gil_ns]))
    }

    /// Returns the blocked time by stack since the last call.
    pub fn take_waits(&mut self) -> Vec<Wait> {
        std::mem::take(&mut self.totals.settled.waits)
    }

    /// Whether the time of some stacks has been estimated from samples.
    pub fn has_estimates(&self) -> bool {
        self.totals.settled.has_estimates
    }
}

#[cfg(test)]
mod tests {
    use perftap_common::process::Pid;

    use super::*;

    #[test]
    fn the_wait_after_a_wake_up_is_not_blocked_time() {
        let task = Task { pid: Pid(1), tid: Tid(1) };
        let mut accounts = OffCpuAccounts::new(100);
        accounts.add_initial_thread(task, ThreadState::Blocked, 5000);
        let switch = |out, is_preempted| PerfRecord::Switch { task, out, is_preempted };
        accounts.note(&switch(false, false), 130);
        accounts.note(&switch(true, true), 140);
        accounts.note(&switch(false, false), 147);
        accounts.set_stack(task.tid, InternedStack { thread: 0, node: 9, is_whole: true });
        accounts.note(&switch(true, false), 150);
        accounts.advance_to(200, false, |_| Some(5000 + 7 + 10));
        assert_eq!(accounts.rows().collect::<Vec<_>>(), [(task, [20 + 50, 10 + 7, 0])]);
        assert_eq!(
            accounts.take_waits(),
            [Wait { thread: 0, node: 9, whole: true, times: 1, blocked_ns: 50 }]
        );
    }
}
