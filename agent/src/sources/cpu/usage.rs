//! The figures that come from `/proc`: user and system time, I/O, and resident memory.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use perftap_common::clock;
use perftap_common::metric::FIGURES;
use perftap_common::process::{Pid, ProcessId, Stat, Tid};
use perftap_common::recording::frame::{Counter, Missing, MissingStatus, Scope, Source, Unit};

use super::other_agents::{Ancestor, OtherAgents};
use super::usage_accounting::{Ledger, Look, Usage};
use crate::kernel::{Kernel, current_tid, page_bytes};
use crate::perf::attach::Founder;
use crate::proc::open_files::ProcFiles;
use crate::proc::pending_exec;
use crate::proc::tree::{Listing, Tree, read_stat};

/// The [`FIGURES`] are those of a [`Usage`], and then the most memory that was seen resident.
const UNITS: [Unit; FIGURES.len()] = [
    Unit::Nanoseconds,
    Unit::Nanoseconds,
    Unit::Bytes,
    Unit::Bytes,
    Unit::Bytes,
    Unit::Bytes,
    Unit::BytesHeld,
];
const FIRST_IO: usize = 2;
const RESIDENT: usize = 6;

/// Looking for new processes costs a read for every thread, so it gets a hundredth of the time.
const SEARCH_SHARE: u32 = 100;

pub struct Meter {
    kernel: &'static dyn Kernel,
    tree: Tree,
    ledger: Ledger,
    /// Held open, because a process that has ended or changed user no longer lets it be opened.
    root_io: io::Result<File>,
    files: ProcFiles,
    /// Processes whose I/O we could not read at the start, and so cannot tell the growth of.
    without_io: HashSet<ProcessId>,
    /// What each row held when the tree as a whole held the most.
    peak: HashMap<Pid, u64>,
    pub other_agents: OtherAgents,
    /// Processes that are known from their births, and that no search may find, as with a double fork.
    announced: Vec<ProcessId>,
    /// Whether the root is still a copy of perftap, whose memory is not the job's.
    pub awaits_exec: bool,
    has_started: bool,
    next_search: Instant,
    tick_ns: u64,
    own_pid: Pid,
}

impl Meter {
    pub fn new(kernel: &'static dyn Kernel, tree: Tree) -> Self {
        Self {
            kernel,
            ledger: Ledger::new(tree.root.pid, &[], &[]),
            root_io: kernel.open(&format!("/proc/{}/io", tree.root.pid)),
            files: ProcFiles::new(kernel),
            tree,
            without_io: HashSet::new(),
            peak: HashMap::new(),
            other_agents: OtherAgents::new(kernel),
            announced: Vec::new(),
            awaits_exec: false,
            has_started: false,
            next_search: Instant::now(),
            tick_ns: clock::tick_ns(),
            own_pid: Pid::current(),
        }
    }

    pub fn list(&self) -> Listing {
        self.tree.list(self.kernel, &self.tree.roots(self.kernel))
    }

    /// Counts from now. `own` is the agent's other threads, whose use is taken off the process that they are in.
    pub fn start(&mut self, listing: &Listing, own: &[Tid]) {
        let ours: Vec<ProcessId> = listing.processes.iter().map(|process| process.stat.id).collect();
        let foreign: Vec<ProcessId> = listing.foreign.iter().map(|stat| stat.id).collect();
        // Only an agent that has come since a rehearsal of the start has inherited our events.
        let is_rehearsed = std::mem::replace(&mut self.has_started, true);
        self.search_for_agents(listing, is_rehearsed);
        self.other_agents.start();
        self.without_io.clear();
        let [ours, foreign] = [ours, foreign].map(|ids| self.look(&ids, own));
        self.without_io =
            ours.iter().chain(&foreign).filter(|look| !look.has_io).map(|look| look.id).collect();
        self.ledger = Ledger::new(self.tree.root.pid, &ours, &foreign);
        self.forget_peak();
        self.note_peak();
    }

    pub fn counters(&self) -> impl Iterator<Item = Counter> {
        let missing_io = self.without_io.contains(&self.tree.root).then(|| match &self.root_io {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Missing {
                status: MissingStatus::Unsupported,
                why: "this kernel keeps no I/O accounts; it needs CONFIG_TASK_IO_ACCOUNTING".into(),
            },
            _ => Missing {
                status: MissingStatus::Denied,
                why: "this user may not read the process's /proc/PID/io; use `perftap attach` as root".into(),
            },
        });
        FIGURES.iter().zip(&UNITS).enumerate().map(move |(index, (name, unit))| Counter {
            name: (*name).into(),
            unit: *unit,
            source: missing_io
                .clone()
                .filter(|_| (FIRST_IO..RESIDENT).contains(&index))
                .map_or(Ok(Source::Procfs), Err),
        })
    }

    /// The processes below the root, as of the last look.
    pub fn descendants(&self) -> impl Iterator<Item = ProcessId> {
        self.ledger.ours().filter(|process| *process != self.tree.root)
    }

    /// Takes in the job's live processes, as their births and deaths tell.
    pub fn announce(&mut self, processes: impl Iterator<Item = Pid>) {
        let known: HashSet<Pid> = self.ledger.last_looks().map(|look| look.id.pid).collect();
        let new = processes.filter(|pid| !known.contains(pid));
        self.announced = new.filter_map(|pid| Some(read_stat(self.kernel, pid)?.id)).collect();
    }

    fn search_for_agents(&mut self, listing: &Listing, have_inherited: bool) {
        let ancestor = |pid: Pid| {
            let parent = |pid: &Pid| {
                let process = listing.processes.iter().find(|process| process.stat.id.pid == *pid)?;
                Some(process.stat.parent)
            };
            let line = std::iter::successors(Some(pid), parent).take(listing.processes.len() + 1);
            let founder = line.filter_map(|pid| self.ledger.row_of(pid)).next();
            have_inherited.then(|| Ancestor::Process(founder.unwrap_or(self.tree.root.pid)))
        };
        self.other_agents.search(listing, ancestor);
    }

    pub fn forget_peak(&mut self) {
        self.peak.clear();
    }

    /// Whether the root ended between two looks, taking its last figures with it.
    pub fn has_lost_root(&self) -> bool {
        !self.tree.has_outlived_root() && self.ledger.last_looks().all(|look| look.id != self.tree.root)
    }

    /// Each process's figures, by their place in [`Meter::counters`].
    pub fn read(&mut self, own: &[Tid], is_last: bool) -> Vec<(Scope, usize, u64)> {
        self.update(own, is_last);
        let mut figures = Vec::new();
        for (pid, (usage, _)) in self.ledger.rows() {
            // A command that ended before the first look after its `exec` has no known size.
            let peak = (!self.peak.is_empty()).then(|| self.peak.get(&pid).copied().unwrap_or(0));
            let values = usage.0.into_iter().chain(peak);
            figures.extend(values.enumerate().map(|(index, value)| (Scope::Process(pid), index, value)));
        }
        figures
    }

    /// All processes' CPU time since the start, and the memory that they hold now.
    pub fn totals(&mut self) -> (u64, u64) {
        self.update(&[], true);
        let add = |(cpu_ns, bytes), (usage, held): (Usage, u64)| {
            (cpu_ns + usage.0[..FIRST_IO].iter().sum::<u64>(), bytes + held)
        };
        self.ledger.rows().into_values().fold((0, 0), add)
    }

    fn update(&mut self, own: &[Tid], is_thorough: bool) {
        let mut ids: Vec<ProcessId> = self.ledger.last_looks().map(|look| look.id).collect();
        ids.append(&mut self.announced);
        if is_thorough || Instant::now() >= self.next_search {
            let began = Instant::now();
            ids.extend(if is_thorough { self.tree.roots(self.kernel) } else { vec![] });
            let listing = self.tree.list(self.kernel, &ids);
            ids.extend(listing.processes.iter().map(|process| process.stat.id));
            self.search_for_agents(&listing, true);
            self.next_search = began + began.elapsed() * SEARCH_SHARE;
        }
        ids.sort_unstable_by_key(|id| (id.started, id.pid));
        ids.dedup();
        self.other_agents.update();
        let mut looks = self.look(&ids, own);
        // A child that ended after we looked at its parent has not arrived in what we saw there.
        while looks.len() < ids.len() {
            ids = looks.iter().map(|look| look.id).collect();
            looks = self.look(&ids, own);
        }
        self.ledger.update(&looks);
        self.other_agents.retain_processes(|pid| self.ledger.row_of(pid).is_some());
        self.note_peak();
    }

    /// The time that a thread itself has used since `founder` was read.
    pub fn of_thread(&self, founder: &Founder, now: &Stat) -> [(Scope, usize, u64); FIRST_IO] {
        let used = self.own_time(now) - self.own_time(&founder.stat);
        std::array::from_fn(|index| (Scope::Thread(founder.pid, founder.tid), index, used.0[index]))
    }

    fn note_peak(&mut self) {
        let now: HashMap<Pid, u64> =
            self.ledger.rows().into_iter().map(|(pid, (_, held))| (pid, held)).collect();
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

    fn look(&self, ids: &[ProcessId], own: &[Tid]) -> Vec<Look> {
        let last: HashMap<ProcessId, Usage> =
            self.ledger.last_looks().map(|look| (look.id, look.usage)).collect();
        let look = |id: &ProcessId| {
            // An ended process that is not yet waited for shows its time, but no longer its I/O.
            let last_io = || last.get(id).map(|usage| io_usage(|index| usage.0[FIRST_IO + index]));
            let agent = if id.pid == self.own_pid { self.agent_usage(own) } else { Usage::default() };
            let io = self.io(*id);
            let stat = self.stat(format!("/proc/{}/stat", id.pid)).filter(|stat| stat.id == *id)?;
            let reaped = self.time(stat.reaped_user_ticks, stat.reaped_system_ticks);
            Some(Look {
                id: *id,
                parent: stat.parent,
                usage: self.own_time(&stat) + reaped + io.or_else(last_io).unwrap_or_default() - agent,
                of_agents: self.other_agents.usage_in(id.pid),
                has_io: io.is_some(),
                faults: stat.faults + stat.reaped_faults,
                reaped_faults: stat.reaped_faults,
                resident_bytes: stat.resident_pages * page_bytes() as u64,
            })
        };
        ids.iter().filter_map(look).collect()
    }

    /// To be followed at once by reading the process's I/O, which then holds exactly this much of ours.
    fn agent_usage(&self, others: &[Tid]) -> Usage {
        let pid = self.own_pid;
        let mut total = Usage::default();
        let mut last_read = 0;
        for tid in others.iter().copied().chain([current_tid()]) {
            let stat = self.stat(format!("/proc/{pid}/task/{tid}/stat"));
            total = total + stat.map(|stat| self.own_time(&stat)).unwrap_or_default();
            let text = self.files.read(format!("/proc/{pid}/task/{tid}/io")).unwrap_or_default();
            total = total + Usage::of_io(&text).unwrap_or_default();
            last_read = text.len() as u64;
        }
        total + io_usage(|index| if index == 0 { last_read } else { 0 })
    }

    fn io(&self, id: ProcessId) -> Option<Usage> {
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

    fn stat(&self, path: String) -> Option<Stat> {
        Stat::parse(self.files.read(path)?.as_bytes())
    }

    fn own_time(&self, stat: &Stat) -> Usage {
        self.time(stat.user_ticks, stat.system_ticks)
    }

    fn time(&self, user_ticks: u64, system_ticks: u64) -> Usage {
        Usage::of_ticks(user_ticks, system_ticks, self.tick_ns)
    }
}

fn io_usage(figure: impl Fn(usize) -> u64) -> Usage {
    Usage(std::array::from_fn(|index| index.checked_sub(FIRST_IO).map_or(0, &figure)))
}
