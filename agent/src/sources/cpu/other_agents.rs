//! Finds other agents' threads in the measured processes, and reads what they use.
//!
//! `/proc` counts such a thread in its process. If a thread of the job started it after our events were
//! opened, it has also inherited those. Either way its use has to be subtracted from the job's.

use std::collections::{HashMap, HashSet};

use perftap_common::clock;
use perftap_common::event::Code;
use perftap_common::process::{self, Pid, Tid};

use super::usage_accounting::Usage;
use crate::kernel::{Attr, Kernel};
use crate::perf::record::Task;
use crate::proc::tree::{Listing, read_thread_stat};
use crate::runtime::isolation::THREAD_NAME;

/// The events that `/proc` counts for each thread as perf does.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Events {
    pub cpu_ns: u64,
    faults: u64,
    switches: u64,
    migrations: u64,
}

impl Events {
    /// The count that a perf event has of them; `None` if `/proc` does not tell.
    pub fn count_of(self, code: Code, attr: &Attr) -> Option<u64> {
        let (sees_user, sees_kernel) = (attr.exclude_user() == 0, attr.exclude_kernel() == 0);
        match code {
            _ if code.is_clock() => Some(self.cpu_ns),
            // An agent touches none of the job's memory.
            _ if code.is_breakpoint() => Some(0),
            Code::PAGE_FAULTS => Some(if sees_user { self.faults } else { 0 }),
            Code::CONTEXT_SWITCHES => Some(if sees_kernel { self.switches } else { 0 }),
            Code::CPU_MIGRATIONS => Some(if sees_kernel { self.migrations } else { 0 }),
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

/// Where a thread's inherited events count.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Ancestor {
    Row(usize),
    /// In some thread's row of this founding process, since no tracker saw the birth.
    Process(Pid),
}

struct Thread {
    pid: Pid,
    /// `None` if it has none of our events.
    ancestor: Option<Ancestor>,
    usage: Usage,
    events: Events,
}

pub struct OtherAgents {
    kernel: &'static dyn Kernel,
    threads: HashMap<Tid, Thread>,
    /// Threads whose names need not be read again.
    of_the_job: HashSet<Tid>,
    /// What the threads have used since the start, by their process.
    usage: HashMap<Pid, Usage>,
    events: HashMap<Ancestor, Events>,
}

impl OtherAgents {
    pub fn new(kernel: &'static dyn Kernel) -> Self {
        Self {
            kernel,
            threads: HashMap::new(),
            of_the_job: HashSet::new(),
            usage: HashMap::new(),
            events: HashMap::new(),
        }
    }

    pub fn exclude(&mut self, threads_of_the_job: impl Iterator<Item = Tid>) {
        self.of_the_job.extend(threads_of_the_job);
    }

    /// Looks at the listing's new threads. `ancestor` tells where a process's new threads count.
    pub fn search(&mut self, listing: &Listing, ancestor: impl Fn(Pid) -> Option<Ancestor>) {
        let (known, own_pid) = (std::mem::take(&mut self.of_the_job), Pid::current());
        for (pid, tid) in listing.threads() {
            if pid == own_pid || tid == pid.main_thread() || self.threads.contains_key(&tid) {
                continue;
            }
            let is_agent =
                || read_thread_stat(self.kernel, pid, tid).is_some_and(|stat| stat.name == THREAD_NAME);
            if !known.contains(&tid) && is_agent() {
                self.add(Task { pid, tid }, ancestor(pid));
            } else {
                self.of_the_job.insert(tid);
            }
        }
    }

    pub fn add(&mut self, task: Task, ancestor: Option<Ancestor>) {
        // An agent's later threads are started by its first, and inherit only what that one has.
        let is_first = |tid: &Tid, thread: &Thread| {
            thread.pid == task.pid && read_thread_stat(self.kernel, task.pid, *tid).is_some()
        };
        let first = self.threads.iter().find(|(tid, thread)| is_first(tid, thread));
        let ancestor = first.map_or(ancestor, |(_, first)| first.ancestor);
        let new = Thread { pid: task.pid, ancestor, usage: Usage::default(), events: Events::default() };
        self.threads.entry(task.tid).or_insert(new);
        // It may be gone by the next update.
        self.read(task.tid);
    }

    /// Counts from now.
    pub fn start(&mut self) {
        self.update();
        self.usage.clear();
        self.events.clear();
    }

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
        let file =
            |name: &str| kernel.read_text(&format!("/proc/{pid}/task/{tid}/{name}")).unwrap_or_default();
        let time = Usage::of_ticks(stat.user_ticks, stat.system_ticks, clock::tick_ns());
        let growth = time + Usage::of_io(&file("io")).unwrap_or_default() - thread.usage;
        thread.usage = thread.usage + growth;
        let total = self.usage.entry(pid).or_default();
        *total = *total + growth;

        let Some(ancestor) = thread.ancestor else { return };
        let numbers: Vec<u64> = file("schedstat").split_whitespace().map_while(|n| n.parse().ok()).collect();
        let [cpu_ns, _delay_ns, switches] = numbers[..] else { return };
        let migrations = process::field(&file("sched"), "se.nr_migrations").and_then(|n| n.parse().ok());
        let migrations = migrations.unwrap_or(thread.events.migrations);
        let now = Events { cpu_ns, faults: stat.faults, switches, migrations };
        self.events.entry(ancestor).or_default().add_growth(thread.events, now);
        thread.events = now;
    }

    /// What the threads in a process have used since the start.
    pub fn usage_in(&self, pid: Pid) -> Usage {
        self.usage.get(&pid).copied().unwrap_or_default()
    }

    /// Keeps the usage of only the processes that pass `is_live`, whose numbers may be used again.
    pub fn retain_processes(&mut self, is_live: impl Fn(Pid) -> bool) {
        self.usage.retain(|pid, _| is_live(*pid));
    }

    /// What the threads have added to our perf events since the start.
    pub fn events(&self) -> impl Iterator<Item = (Ancestor, Events)> {
        self.events.iter().map(|(ancestor, events)| (*ancestor, *events))
    }
}
