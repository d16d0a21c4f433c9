//! Finds other agents' threads in the measured processes, and reads what they use.
//!
//! `/proc` counts such a thread in its process. If a thread of the job started it after this agent's events
//! were opened, it has also inherited those. In both cases its usage must be subtracted from the job's.

use std::collections::{HashMap, HashSet};

use perftap_common::clock;
use perftap_common::event::EventCode;
use perftap_common::process::{Pid, Tid};
use perftap_common::recording::frame::{Row, Scope};

use super::accounting::Usage;
use crate::kernel::{Attr, Kernel};
use crate::perf::plan::Plan;
use crate::perf::record::Task;
use crate::proc::scheduling;
use crate::proc::tasks::read_thread_stat;
use crate::proc::tree::Listing;
use crate::runtime::isolation::is_perftaps;
use crate::sources::context::events::PerfEvents;

/// Work of other agents that cannot be subtracted is worth a caveat only from this much CPU time on.
const MIN_REPORTED_CPU_MS: u64 = 10;

/// The events that `/proc` counts for each thread in the same way as perf.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct EventCounts {
    cpu_ns: u64,
    faults: u64,
    switches: u64,
    migrations: u64,
}

impl EventCounts {
    /// Returns how much these add to a perf event, or `None` if `/proc` cannot tell.
    fn count_of(self, code: EventCode, attr: &Attr) -> Option<u64> {
        let (sees_user, sees_kernel) = (attr.exclude_user() == 0, attr.exclude_kernel() == 0);
        match code {
            _ if code.is_clock() => Some(self.cpu_ns),
            // An agent touches none of the job's memory.
            _ if code.is_breakpoint() => Some(0),
            EventCode::PAGE_FAULTS => Some(if sees_user { self.faults } else { 0 }),
            EventCode::CONTEXT_SWITCHES => Some(if sees_kernel { self.switches } else { 0 }),
            EventCode::CPU_MIGRATIONS => Some(if sees_kernel { self.migrations } else { 0 }),
            _ => None,
        }
    }

    fn add_growth(&mut self, then: Self, now: Self) {
        self.cpu_ns += now.cpu_ns.saturating_sub(then.cpu_ns);
        self.faults += now.faults.saturating_sub(then.faults);
        self.switches += now.switches.saturating_sub(then.switches);
        self.migrations += now.migrations.saturating_sub(then.migrations);
    }
}

/// The thread or process from which an agent's thread has inherited events. It is an *initial* one, which
/// means that it existed when the events were opened.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Ancestor {
    /// The initial thread that has this index in [`PerfEvents::scopes`].
    Row(usize),
    /// Some thread of this initial process. No tracker saw the fork, so it is not known which.
    Process(Pid),
}

struct OtherThread {
    pid: Pid,
    /// This is `None` if the thread has inherited no events.
    ancestor: Option<Ancestor>,
    /// The thread's lifetime totals when it was last read.
    usage: Usage,
    events: EventCounts,
}

pub struct OtherAgents {
    kernel: &'static dyn Kernel,
    threads: HashMap<Tid, OtherThread>,
    /// The threads that are known to be the job's, whose names need not be read again.
    job_threads: HashSet<Tid>,
    /// What the threads have used since the start, by their process.
    usage: HashMap<Pid, Usage>,
    /// What the threads have added to inherited events since the start.
    events: HashMap<Ancestor, EventCounts>,
}

impl OtherAgents {
    pub fn new(kernel: &'static dyn Kernel) -> Self {
        Self {
            kernel,
            threads: HashMap::new(),
            job_threads: HashSet::new(),
            usage: HashMap::new(),
            events: HashMap::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.threads.is_empty()
    }

    /// Marks threads as the job's, so that `search` does not read their names.
    pub fn rule_out(&mut self, threads: impl Iterator<Item = Tid>) {
        self.job_threads.extend(threads);
    }

    /// Checks the names of the listing's new threads. `ancestor` says whose events a process's new
    /// threads have.
    pub fn search(&mut self, listing: &Listing, ancestor: impl Fn(Pid) -> Option<Ancestor>) {
        let (known, own_pid) = (std::mem::take(&mut self.job_threads), Pid::current());
        for (pid, tid) in listing.threads() {
            if pid == own_pid || tid == pid.main_thread() || self.threads.contains_key(&tid) {
                continue;
            }
            let is_agent = || read_thread_stat(self.kernel, pid, tid).is_some_and(|stat| is_perftaps(&stat));
            if !known.contains(&tid) && is_agent() {
                self.add(Task { pid, tid }, ancestor(pid));
            } else {
                self.job_threads.insert(tid);
            }
        }
    }

    /// Starts following an agent's thread.
    pub fn add(&mut self, task: Task, ancestor: Option<Ancestor>) {
        // An agent's later threads are started by its first, and inherit only what that one has.
        let is_first = |tid: &Tid, thread: &OtherThread| {
            thread.pid == task.pid && read_thread_stat(self.kernel, task.pid, *tid).is_some()
        };
        let first = self.threads.iter().find(|(tid, thread)| is_first(tid, thread));
        let ancestor = first.map_or(ancestor, |(_, first)| first.ancestor);
        let new =
            OtherThread { pid: task.pid, ancestor, usage: Usage::default(), events: EventCounts::default() };
        self.threads.entry(task.tid).or_insert(new);
        // The thread is read at once, because it may be gone by the next update.
        self.read(task.tid);
    }

    /// Counts from now.
    pub fn start(&mut self) {
        self.update();
        self.usage.clear();
        self.events.clear();
    }

    /// Reads every thread, and forgets those that have ended.
    pub fn update(&mut self) {
        for tid in Vec::from_iter(self.threads.keys().copied()) {
            self.read(tid);
        }
    }

    fn read(&mut self, tid: Tid) {
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        let (kernel, pid) = (self.kernel, thread.pid);
        let Some(stat) = read_thread_stat(kernel, pid, tid).filter(|stat| !matches!(stat.state, 'Z' | 'X'))
        else {
            self.threads.remove(&tid);
            return;
        };
        let io = kernel.read_text(&format!("/proc/{pid}/task/{tid}/io")).unwrap_or_default();
        let time = Usage::of_ticks(stat.user_ticks, stat.system_ticks, clock::tick_ns());
        let growth = time + Usage::of_io(&io).unwrap_or_default() - thread.usage;
        thread.usage = thread.usage + growth;
        let total = self.usage.entry(pid).or_default();
        *total = *total + growth;

        let Some(ancestor) = thread.ancestor else { return };
        let Some(times) = scheduling::read_times(kernel, pid, tid) else { return };
        let migrations = scheduling::read_migrations(kernel, pid, tid).unwrap_or(thread.events.migrations);
        let now =
            EventCounts { cpu_ns: times.cpu_ns, faults: stat.faults, switches: times.turns, migrations };
        self.events.entry(ancestor).or_default().add_growth(thread.events, now);
        thread.events = now;
    }

    /// Returns what the agents' threads in a process have used since the start.
    pub fn usage_in(&self, pid: Pid) -> Usage {
        self.usage.get(&pid).copied().unwrap_or_default()
    }

    /// Forgets the usage in processes that have ended, because their pids may be reused.
    pub fn retain_processes(&mut self, is_live: impl Fn(Pid) -> bool) {
        self.usage.retain(|pid, _| is_live(*pid));
    }

    /// Subtracts what the threads have added to inherited counters from the job's `rows`.
    pub fn subtract_from(&self, rows: &mut [Row], perf: &PerfEvents) {
        for (ancestor, events) in &self.events {
            let is_ancestor = |scope: Scope| match *ancestor {
                Ancestor::Row(row) => perf.scopes.get(row) == Some(&scope),
                Ancestor::Process(ancestor) => matches!(scope, Scope::Thread(pid, _) if pid == ancestor),
            };
            for (counter, planned) in perf.plan.counters.iter().enumerate() {
                let Some(attrs) = &planned.attrs else { continue };
                let Some(count) = events.count_of(planned.code, attrs.attr()) else { continue };
                let candidates =
                    rows.iter_mut().filter(|row| row.counter as usize == counter && is_ancestor(row.scope));
                // If the exact thread is unknown, the process's largest row is the most likely to hold
                // the count.
                if let Some(row) = candidates.max_by_key(|row| row.reading.value) {
                    row.reading.value = row.reading.value.saturating_sub(count);
                }
            }
        }
    }

    /// Names the counters from which the threads' work cannot be subtracted, if there was much of it.
    pub fn caveat(&self, plan: &Plan) -> Option<String> {
        let events = self.events.values().next()?;
        let cpu_ms = self.events.values().map(|events| events.cpu_ns).sum::<u64>() / 1_000_000;
        let mut names = Vec::new();
        for planned in &plan.counters {
            if planned.counter.source.is_ok()
                && let Some(attrs) = &planned.attrs
                && events.count_of(planned.code, attrs.attr()).is_none()
            {
                names.push(planned.counter.name.as_str());
            }
        }
        (cpu_ms >= MIN_REPORTED_CPU_MS && !names.is_empty()).then(|| {
            format!(
                "{}: {cpu_ms} ms of work by agents that began in the window is included; open the window \
                 after they have begun",
                names.join(", ")
            )
        })
    }
}
