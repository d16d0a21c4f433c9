//! Reads a process tree's user and system time, I/O and resident memory from `/proc`.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use perftap_common::clock;
use perftap_common::metric::PROCFS_COUNTERS;
use perftap_common::process::{Pid, ProcessId, Stat, Tid};
use perftap_common::recording::frame::{Counter, Missing, MissingStatus, Source, Unit};
use perftap_common::sort;

use super::accounting::{ProcessSnapshot, Usage, UsageAccounts};
use super::other_agents::{Ancestor, OtherAgents};
use crate::kernel::{Kernel, current_tid, page_bytes};
use crate::proc::open_files::ProcFiles;
use crate::proc::pending_exec;
use crate::proc::tasks::read_stat;
use crate::proc::tree::{Listing, ProcessTree};

/// The units of the counters, which are the fields of a [`Usage`], the peak of resident memory, and what is
/// resident now.
const UNITS: [Unit; PROCFS_COUNTERS.len()] = [
    Unit::Nanoseconds,
    Unit::Nanoseconds,
    Unit::Bytes,
    Unit::Bytes,
    Unit::Bytes,
    Unit::Bytes,
    Unit::BytesHeld,
    Unit::BytesHeld,
];
/// The indices of the counters that come from `/proc/PID/io`.
const IO_COUNTERS: Range<usize> = 2..6;

/// A search for new processes costs a read for every thread. The next one therefore waits this many times
/// as long as the last one took.
const SEARCH_DELAY_FACTOR: u32 = 100;

pub struct TreeMeter {
    kernel: &'static dyn Kernel,
    tree: ProcessTree,
    accounts: UsageAccounts,
    /// The root's `io` file. It is held open, because it cannot be opened once the process has ended or
    /// changed its user.
    root_io: io::Result<File>,
    files: ProcFiles,
    /// The processes whose I/O could not be read at the start, so that its growth is unknown.
    without_io: HashSet<ProcessId>,
    /// The resident bytes of each row at the time when the whole tree had the most.
    peak: HashMap<Pid, u64>,
    pub(super) other_agents: OtherAgents,
    /// New processes that the trackers have reported. A search may miss them, as after a double fork.
    tracked: Vec<ProcessId>,
    /// Whether the root is still a fork of perftap, whose memory is not the job's.
    pub(super) awaits_exec: bool,
    has_started: bool,
    /// Whether a thread may have been created, renamed or ended since the last search.
    pub(super) may_have_changed: bool,
    next_search: Instant,
    tick_ns: u64,
    own_pid: Pid,
}

impl TreeMeter {
    pub fn new(kernel: &'static dyn Kernel, tree: ProcessTree) -> Self {
        Self {
            kernel,
            accounts: UsageAccounts::new(tree.root.pid, &[], &[]),
            root_io: kernel.open(&format!("/proc/{}/io", tree.root.pid)),
            files: ProcFiles::new(kernel),
            tree,
            without_io: HashSet::new(),
            peak: HashMap::new(),
            other_agents: OtherAgents::new(kernel),
            tracked: Vec::new(),
            awaits_exec: false,
            has_started: false,
            may_have_changed: true,
            next_search: Instant::now(),
            tick_ns: clock::tick_ns(),
            own_pid: Pid::current(),
        }
    }

    /// Counts from now. What the calling thread and `agent_threads` use is subtracted from their process.
    pub fn start(&mut self, listing: &Listing, agent_threads: &[Tid]) {
        let ours: Vec<ProcessId> = listing.processes.iter().map(|process| process.stat.id).collect();
        let foreign: Vec<ProcessId> = listing.foreign.iter().map(|stat| stat.id).collect();
        // The first call follows the opening of the events. Only an agent that came after it has
        // inherited them.
        let have_inherited = std::mem::replace(&mut self.has_started, true);
        self.search_for_agents(listing, have_inherited);
        self.other_agents.start();
        self.without_io.clear();
        let ours = self.take_snapshots(&ours, agent_threads);
        let foreign = self.take_snapshots(&foreign, agent_threads);
        let without_io = ours.iter().chain(&foreign).filter(|snapshot| !snapshot.has_io);
        self.without_io = without_io.map(|snapshot| snapshot.id).collect();
        self.accounts = UsageAccounts::new(self.tree.root.pid, &ours, &foreign);
        self.peak.clear();
        self.update_peak();
    }

    pub(super) fn counters(&self) -> impl Iterator<Item = Counter> {
        // The root of a cgroup is only its oldest process, and the `io` file of one that is exiting cannot be read.
        let has_exited = self.tree.cgroup().is_some()
            && read_stat(self.kernel, self.tree.root.pid).is_none_or(|stat| stat.is_exiting());
        let missing_io =
            (self.without_io.contains(&self.tree.root) && !has_exited).then(|| match &self.root_io {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Missing {
                    status: MissingStatus::Unsupported,
                    why: "this kernel keeps no I/O accounts; it needs CONFIG_TASK_IO_ACCOUNTING".into(),
                },
                _ => Missing {
                    status: MissingStatus::Denied,
                    why: "this user may not read the process's /proc/PID/io; use `perftap attach` as root"
                        .into(),
                },
            });
        PROCFS_COUNTERS.iter().zip(&UNITS).enumerate().map(move |(index, (name, unit))| {
            let source = match &missing_io {
                Some(missing) if IO_COUNTERS.contains(&index) => Err(missing.clone()),
                _ => Ok(Source::Procfs),
            };
            Counter { name: (*name).into(), unit: *unit, source }
        })
    }

    /// Returns the processes below the root, as of the last update.
    pub(super) fn descendants(&self) -> impl Iterator<Item = ProcessId> {
        self.accounts.our_processes().filter(|process| *process != self.tree.root)
    }

    /// Tells the next update which processes are alive according to the trackers.
    pub(super) fn set_tracked_processes(&mut self, processes: impl Iterator<Item = Pid>) {
        let known: HashSet<Pid> = self.accounts.last_snapshots().map(|snapshot| snapshot.id.pid).collect();
        let new = processes.filter(|pid| !known.contains(pid));
        self.tracked = new.filter_map(|pid| Some(read_stat(self.kernel, pid)?.id)).collect();
    }

    /// Looks for other agents' threads. `have_inherited` says whether new ones have inherited our events.
    fn search_for_agents(&mut self, listing: &Listing, have_inherited: bool) {
        let parent = |pid: &Pid| {
            let process = listing.processes.iter().find(|process| process.stat.id.pid == *pid)?;
            Some(process.stat.parent)
        };
        let ancestor = |pid: Pid| {
            let mut ancestry = std::iter::successors(Some(pid), parent).take(listing.processes.len() + 1);
            let row = ancestry.find_map(|pid| self.accounts.row_of(pid));
            have_inherited.then(|| Ancestor::Process(row.unwrap_or(self.tree.root.pid)))
        };
        self.other_agents.search(listing, ancestor);
    }

    /// Returns whether the root vanished between two updates, so that its last usage is unknown.
    pub(super) fn has_lost_root(&self) -> bool {
        !self.tree.has_outlived_root()
            && self.accounts.last_snapshots().all(|snapshot| snapshot.id != self.tree.root)
    }

    /// Returns each row's values as of the last update, in the order of [`TreeMeter::counters`]. If the agent's
    /// own process `is_exiting`, its memory is no longer counted as held.
    pub(super) fn rows(&self, is_exiting: bool) -> impl Iterator<Item = (Pid, impl Iterator<Item = u64>)> {
        let own = self.accounts.last_snapshots().find(|snapshot| snapshot.id.pid == self.own_pid);
        let released_bytes = own.filter(|_| is_exiting).map_or(0, |own| own.resident_bytes);
        let own_row = self.accounts.row_of(self.own_pid);
        self.accounts.rows().into_iter().map(move |(pid, row)| {
            let held = row.resident_bytes - if own_row == Some(pid) { released_bytes } else { 0 };
            let memory = [self.peak.get(&pid).copied().unwrap_or(0), held];
            // A command that ended before the first update after its `exec` has no known size.
            let known = if self.peak.is_empty() { 0 } else { memory.len() };
            (pid, row.usage.to_array().into_iter().chain(memory.into_iter().take(known)))
        })
    }

    /// Returns the CPU nanoseconds of all processes since the start, and the bytes that they now have
    /// resident.
    pub fn totals(&mut self) -> (u64, u64) {
        self.update(&[], true);
        let (mut cpu_ns, mut resident_bytes) = (0, 0);
        for row in self.accounts.rows().into_values() {
            cpu_ns += row.usage.user_ns + row.usage.system_ns;
            resident_bytes += row.resident_bytes;
        }
        (cpu_ns, resident_bytes)
    }

    /// Reads every known process. It searches for new ones when that is due, and for orphans too if
    /// `is_thorough`.
    pub(super) fn update(&mut self, agent_threads: &[Tid], is_thorough: bool) {
        let mut ids: Vec<ProcessId> = self.accounts.last_snapshots().map(|snapshot| snapshot.id).collect();
        ids.append(&mut self.tracked);
        // No tracker reports the threads that another agent starts.
        let needs_search = self.may_have_changed || !self.other_agents.is_empty();
        if is_thorough || (needs_search && Instant::now() >= self.next_search) {
            let began = Instant::now();
            self.may_have_changed = false;
            if is_thorough {
                ids.extend(self.tree.roots(self.kernel));
            }
            let listing = self.tree.list(self.kernel, &ids);
            ids.extend(listing.processes.iter().map(|process| process.stat.id));
            self.search_for_agents(&listing, true);
            self.next_search = began + began.elapsed() * SEARCH_DELAY_FACTOR;
        }
        // This puts parents before their children.
        sort::by_key(&mut ids, |id| (id.started, id.pid));
        ids.dedup();
        self.other_agents.update();
        let mut snapshots = self.take_snapshots(&ids, agent_threads);
        // A child that was reaped after its parent was read is in no snapshot, so read again until none is.
        while snapshots.len() < ids.len() {
            ids = snapshots.iter().map(|snapshot| snapshot.id).collect();
            snapshots = self.take_snapshots(&ids, agent_threads);
        }
        self.accounts.update(&snapshots);
        self.other_agents.retain_processes(|pid| self.accounts.row_of(pid).is_some());
        self.update_peak();
    }

    /// Returns the user and the system time that a thread itself used between two reads of its `stat`.
    pub(super) fn cpu_times_between(&self, then: &Stat, now: &Stat) -> [u64; 2] {
        let used = self.own_time(now) - self.own_time(then);
        [used.user_ns, used.system_ns]
    }

    fn update_peak(&mut self) {
        let now: HashMap<Pid, u64> =
            self.accounts.rows().into_iter().map(|(pid, row)| (pid, row.resident_bytes)).collect();
        let total: u64 = now.values().sum();
        if self.awaits_exec {
            if total == 0 || pending_exec::is_pending(self.kernel, self.tree.root.pid) {
                return;
            }
            self.awaits_exec = false;
        }
        if total >= self.peak.values().sum() {
            self.peak = now;
        }
    }

    /// Reads those of the processes that still exist.
    fn take_snapshots(&self, ids: &[ProcessId], agent_threads: &[Tid]) -> Vec<ProcessSnapshot> {
        let last: HashMap<ProcessId, Usage> =
            self.accounts.last_snapshots().map(|snapshot| (snapshot.id, snapshot.usage)).collect();
        ids.iter().filter_map(|id| self.take_snapshot(*id, last.get(id), agent_threads)).collect()
    }

    fn take_snapshot(
        &self,
        id: ProcessId,
        last: Option<&Usage>,
        agent_threads: &[Tid],
    ) -> Option<ProcessSnapshot> {
        let of_own_agent =
            if id.pid == self.own_pid { self.read_own_usage(agent_threads) } else { Usage::default() };
        let io = self.read_io(id);
        let stat = self.read_stat(format!("/proc/{}/stat", id.pid)).filter(|stat| stat.id == id)?;
        let reaped_time = Usage::of_ticks(stat.reaped_user_ticks, stat.reaped_system_ticks, self.tick_ns);
        // A zombie still shows its time, but no longer its I/O.
        let last_io = last.map(|usage| Usage { user_ns: 0, system_ns: 0, ..*usage });
        Some(ProcessSnapshot {
            id,
            parent: stat.parent,
            usage: self.own_time(&stat) + reaped_time + io.or(last_io).unwrap_or_default() - of_own_agent,
            of_agents: self.other_agents.usage_in(id.pid),
            has_io: io.is_some(),
            faults: stat.faults + stat.reaped_faults,
            reaped_faults: stat.reaped_faults,
            resident_bytes: stat.resident_pages * page_bytes() as u64,
        })
    }

    /// Returns what this agent's threads have used. The process's `io` file must be read next, and then
    /// includes exactly this much of the agent's I/O.
    fn read_own_usage(&self, agent_threads: &[Tid]) -> Usage {
        let pid = self.own_pid;
        let mut total = Usage::default();
        // The calling thread comes last. Its `io` file does not include the read of that file itself.
        let mut last_read_bytes = 0;
        for tid in agent_threads.iter().copied().chain([current_tid()]) {
            if let Some(stat) = self.read_stat(format!("/proc/{pid}/task/{tid}/stat")) {
                total = total + self.own_time(&stat);
            }
            let text = self.files.read(format!("/proc/{pid}/task/{tid}/io")).unwrap_or_default();
            total = total + Usage::of_io(&text).unwrap_or_default();
            last_read_bytes = text.len() as u64;
        }
        total + Usage { read_bytes: last_read_bytes, ..Usage::default() }
    }

    fn read_io(&self, id: ProcessId) -> Option<Usage> {
        if self.without_io.contains(&id) {
            return None;
        }
        if id != self.tree.root {
            return Usage::of_io(&self.kernel.read_text(&format!("/proc/{}/io", id.pid)).ok()?);
        }
        let mut text = [0; 512];
        let length = self.root_io.as_ref().ok()?.read_at(&mut text, 0).ok()?;
        Usage::of_io(str::from_utf8(&text[..length]).ok()?)
    }

    fn read_stat(&self, path: String) -> Option<Stat> {
        Stat::parse(self.files.read(path)?.as_bytes())
    }

    /// Returns a task's CPU time without that of its reaped children.
    fn own_time(&self, stat: &Stat) -> Usage {
        Usage::of_ticks(stat.user_ticks, stat.system_ticks, self.tick_ns)
    }
}
