//! Takes a dump: where every thread of some processes is now, without stopping any of them.
//!
//! A blocked thread is read as it is, and `awaited` finds out what it waits for. A thread that is `running` is
//! sampled a few times. A dump has stack tables of its own, so it needs no measurement, and disturbs none.

mod awaited;
mod running;

use std::time::{Duration, Instant};

use perftap_common::process::{Pid, Tid};
use perftap_common::rank::Rank;
use perftap_common::recording::dump::{Awaited, Dump, DumpedProcess, DumpedStack, DumpedThread, ThreadState};

use super::blocked::BlockedReader;
use super::context::stacks::Stacks;
use crate::kernel::{Kernel, seccomp};
use crate::perf::record::Task;
use crate::proc::scheduling::{self, Times};
use crate::proc::system_call::Unread;
use crate::proc::tasks::read_thread_stat;
use crate::proc::tree::ListedProcess;
use crate::runtime::isolation::is_perftaps;
use running::{RunningThread, SAMPLES};

/// The pause between two looks at the running threads. It grows with the time that they have taken.
const MIN_POLL_DELAY: Duration = Duration::from_millis(1);
const POLL_DELAY_DIVISOR: u32 = 6;

/// An agent has other work to do, so it waits only this long for samples.
const AGENT_TIMEOUT: Duration = Duration::from_millis(50);

/// A thread that wakes while it is read is read again this often, before it counts as running.
const ATTEMPTS: usize = 3;

/// A running thread that has ended gets this id, and is removed once the positions of the others no longer matter.
const ENDED: Tid = Tid(0);

#[derive(Clone, Copy)]
pub struct DumpSettings {
    pub kernel: &'static dyn Kernel,
    /// Whether `process_vm_readv` is safe under the caller's seccomp filters.
    pub may_read: bool,
    /// How long to wait for the samples of running threads.
    pub timeout: Duration,
}

/// What an agent knows about the seccomp filters that its job was launched under.
pub struct DumpPolicy {
    pub harmless_filters: Option<String>,
    pub is_reading_forbidden: bool,
}

impl DumpPolicy {
    /// Returns the settings that are safe under the filters that the calling thread has now.
    pub fn settings(&self) -> DumpSettings {
        let tried = self.harmless_filters.as_deref();
        let may_read = !self.is_reading_forbidden && seccomp::is_absent_or_tried(tried);
        DumpSettings { kernel: seccomp::kernel(tried), may_read, timeout: AGENT_TIMEOUT }
    }
}

pub fn take(processes: &[ListedProcess], settings: DumpSettings) -> Dump {
    let pids: Vec<Pid> = processes.iter().map(|process| process.stat.id.pid).collect();
    let mut dumper = Dumper {
        kernel: settings.kernel,
        processes,
        stacks: Stacks::new(settings.kernel, pids, &[]),
        reader: BlockedReader::new(settings.kernel, settings.may_read),
        waiters: Vec::new(),
        dump: Dump::default(),
    };
    let mut running = Vec::new();
    for process in processes {
        dumper.add_process(process, &mut running);
    }
    dumper.sample(running, settings.timeout);
    dumper.finish()
}

struct Dumper<'a> {
    kernel: &'static dyn Kernel,
    processes: &'a [ListedProcess],
    stacks: Stacks,
    reader: BlockedReader,
    /// The threads that wait for another, each with its scheduler's totals from when it was read.
    waiters: Vec<(Tid, Option<Times>)>,
    dump: Dump,
}

impl Dumper<'_> {
    /// Reads the process's blocked threads, and adds the others to `running`.
    fn add_process(&mut self, process: &ListedProcess, running: &mut Vec<RunningThread>) {
        let pid = process.stat.id.pid;
        let index = self.dump.processes.len();
        let rank = Rank::of_process(pid).map(|rank| rank.number);
        let mut threads = Vec::new();
        for &tid in &process.threads {
            let Some(stat) = read_thread_stat(self.kernel, pid, tid) else { continue };
            if stat.is_exiting() || is_perftaps(&stat) {
                continue;
            }
            let state = if stat.is_stopped() { ThreadState::Stopped } else { ThreadState::Blocked };
            self.stacks.set_name(tid, stat.name.clone());
            let mut thread = DumpedThread {
                tid,
                name: stat.name,
                state,
                stacks: Vec::new(),
                system_call: None,
                awaited: None,
                has_kept_waiting: false,
                holds_gil: false,
            };
            match self.read_blocked(Task { pid, tid }, &mut thread) {
                Ok(()) => {}
                Err(Unread::Ended) => continue,
                Err(Unread::Refused) if stat.state != 'R' => {}
                Err(Unread::Running | Unread::Refused) => {
                    thread.state = ThreadState::Running;
                    running.push(RunningThread::new(Task { pid, tid }, index, threads.len()));
                }
            }
            threads.push(thread);
        }
        let (parent, name) = (process.stat.parent, process.stat.name.clone());
        self.dump.processes.push(DumpedProcess { pid, parent, name, rank, threads, refusal: None });
    }

    /// Fills in a thread, if it stays blocked for as long as that takes.
    fn read_blocked(&mut self, task: Task, thread: &mut DumpedThread) -> Result<(), Unread> {
        let read_times = || scheduling::read_times(self.kernel, task.pid, task.tid);
        let mut before = read_times();
        for _ in 0..ATTEMPTS {
            let blocked = self.reader.read(task, &mut self.stacks)?;
            let awaited = match &blocked.call {
                _ if blocked.waits_for_gil => Some(Awaited::Gil),
                Some(call) => awaited::find(self.kernel, task, call, self.processes),
                None => None,
            };
            // The scheduler counts each time that it gives the thread a CPU.
            let after = read_times();
            if std::mem::replace(&mut before, after) == after {
                thread.stacks = vec![DumpedStack { node: blocked.stack.node, whole: blocked.stack.is_whole }];
                thread.system_call = blocked.call.map(|call| call.name());
                if matches!(awaited, Some(Awaited::Mutex { .. } | Awaited::Thread(_))) {
                    self.waiters.push((task.tid, after));
                }
                (thread.awaited, thread.holds_gil) = (awaited, blocked.holds_gil);
                return Ok(());
            }
        }
        Err(Unread::Running)
    }

    /// Samples the running threads, all at once if the memory that this user may lock allows it.
    fn sample(&mut self, mut running: Vec<RunningThread>, timeout: Duration) {
        let began = Instant::now();
        let stack_bytes = running::stack_bytes(running.len());
        let mut processes = std::mem::take(&mut self.dump.processes);
        let mut failure = None;
        while !running.is_empty() && began.elapsed() < timeout {
            let mut has_memory = true;
            for thread in running.iter_mut().filter(|thread| !thread.has_tried_sampling()) {
                if has_memory && let Err(error) = thread.start_sampling(self.kernel, stack_bytes) {
                    has_memory = !error.is_lack_of_memory();
                    failure = Some(error.explanation.why);
                }
            }
            std::thread::sleep(MIN_POLL_DELAY.max(began.elapsed() / POLL_DELAY_DIVISOR));
            running.retain_mut(|thread| {
                let dumped = &mut processes[thread.process].threads[thread.position];
                !self.poll(thread, dumped)
            });
        }
        let mut threads = processes.iter().flat_map(|process| &process.threads);
        if threads.any(|thread| thread.state == ThreadState::Running && thread.stacks.is_empty()) {
            let why =
                failure.as_deref().unwrap_or("they were in the kernel, or got no CPU in time; dump again");
            self.dump.caveats.push(format!("some running threads have no stack: {why}"));
        }
        self.dump.processes = processes;
    }

    /// Takes a running thread's new samples, or reads it if it has blocked. Returns whether it is done with.
    fn poll(&mut self, thread: &mut RunningThread, dumped: &mut DumpedThread) -> bool {
        thread.take_samples(&mut self.stacks, &mut self.reader.python, dumped);
        if dumped.stacks.len() >= SAMPLES {
            return true;
        }
        if !dumped.stacks.is_empty() {
            return !thread.is_running(self.kernel) || thread.has_had_its_time(self.kernel);
        }
        match self.read_blocked(thread.task, dumped) {
            Ok(()) => dumped.state = ThreadState::Blocked,
            Err(Unread::Ended) => dumped.tid = ENDED,
            Err(Unread::Refused) if !thread.is_running(self.kernel) => dumped.state = ThreadState::Blocked,
            Err(Unread::Running | Unread::Refused) => return thread.has_had_its_time(self.kernel),
        }
        true
    }

    fn finish(mut self) -> Dump {
        for (process, listed) in self.dump.processes.iter_mut().zip(self.processes) {
            process.threads.retain(|thread| thread.tid != ENDED);
            if !listed.stat.id.is_running() {
                process.threads.clear();
            }
            for thread in &mut process.threads {
                if let Some((_, times)) = self.waiters.iter().find(|(tid, _)| *tid == thread.tid) {
                    thread.has_kept_waiting =
                        scheduling::read_times(self.kernel, process.pid, thread.tid) == *times;
                }
                if let Some(name) = self.stacks.script_name(thread.tid) {
                    thread.name = name.into();
                }
            }
            process.refusal = self.reader.refusal_of(process.pid).map(String::from);
        }
        let names = self.stacks.take_jit_names(true).unwrap_or_default();
        self.dump.tables = self.stacks.take_profile();
        self.dump.tables.threads = Vec::new();
        names.apply(&mut self.dump.tables.locations);
        self.dump.caveats.extend(self.stacks.caveats());
        // A process that could not be read has its own `refusal`, which these would repeat.
        if self.reader.refusals.is_empty() {
            self.dump.caveats.extend_from_slice(self.reader.python.caveats());
        }
        self.dump
    }
}
