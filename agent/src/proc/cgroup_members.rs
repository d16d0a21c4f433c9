//! Compares the processes of a cgroup with those that one measurement has events on.
//!
//! The children of a measured process inherit its events. A process that comes into the cgroup from outside
//! has none, and one that leaves takes them along.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use nix::errno::Errno;
use nix::sys::signal::kill;
use perftap_common::cgroup::Cgroup;
use perftap_common::clock;
use perftap_common::process::{self, Pid, ProcessId, Stat};
use perftap_common::recording::frame::{CgroupChange, CgroupChangeKind};
use perftap_common::settings::Launch;
use perftap_common::sort;

use super::coverage::processes_above;
use super::tasks::{may_observe, posix_session_of, read_stat};
use super::tree::ProcessTree;
use crate::kernel::Kernel;

/// The search for children that have left the cgroup takes a read for every thread. The next one waits for
/// this many times the CPU time that the last one took.
const SEARCH_PAUSE_FACTOR: u64 = 200;
const MIN_SEARCH_INTERVAL_NS: u64 = 100_000_000;

/// No more than this many of the processes that may not be observed are remembered.
const MAX_DENIED: usize = 64;

/// How a process stands to the measurement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// The process is in the cgroup, and has events.
    Measured,
    /// The process is in the cgroup without events. It was not there at `since_ns`.
    Entered { since_ns: u64 },
    /// The process has events, and has been outside the cgroup since `since_ns` at the earliest.
    Left { since_ns: u64 },
    /// The process is the child of a measured one, but is outside the cgroup and has no events.
    Outside,
    /// This user may not observe the process. That can change, as when a service drops its rights.
    Denied,
    /// The process is another agent's to measure.
    Foreign,
}

#[derive(Clone)]
pub struct KnownProcess {
    pub stat: Stat,
    pub standing: Standing,
}

/// The processes that cannot be measured, as far as the checks have met any.
#[derive(Default)]
pub struct Unmeasurable {
    pub denied: BTreeSet<Pid>,
    /// Whether some are outside the agent's pid namespace.
    pub has_invisible: bool,
    /// A cgroup whose processes this user may not list.
    pub unreadable: Option<PathBuf>,
}

pub struct CgroupMembers {
    kernel: &'static dyn Kernel,
    pub cgroup: Cgroup,
    /// The processes that the measurement began with.
    pub tree: ProcessTree,
    known: BTreeMap<Pid, KnownProcess>,
    /// The changes that the recording does not have yet.
    pub changes: Vec<CgroupChange>,
    pub unmeasurable: Unmeasurable,
    /// Whether the agent is in the cgroup itself.
    pub is_agent_inside: bool,
    /// When the latest check, and the latest search for children that have left, began.
    checked_ns: u64,
    searched_ns: u64,
    next_search_ns: u64,
}

impl CgroupMembers {
    /// Begins with no process known. `tree` is that of `cgroup`.
    pub fn new(kernel: &'static dyn Kernel, cgroup: Cgroup, tree: ProcessTree) -> Self {
        let now_ns = clock::monotonic_ns();
        Self {
            kernel,
            cgroup,
            tree,
            known: BTreeMap::new(),
            changes: Vec::new(),
            unmeasurable: Unmeasurable::default(),
            is_agent_inside: false,
            checked_ns: now_ns,
            searched_ns: now_ns,
            next_search_ns: now_ns + MIN_SEARCH_INTERVAL_NS,
        }
    }

    /// Returns the members for a measurement of the processes that the cgroup had at the latest check.
    pub fn renewed(&self) -> Self {
        let mut known = self.known.clone();
        let mut roots = Vec::new();
        for process in known.values_mut() {
            match process.standing {
                Standing::Measured | Standing::Entered { .. } => {
                    process.standing = Standing::Measured;
                    roots.push(process.stat.id);
                }
                Standing::Left { .. } => process.standing = Standing::Outside,
                Standing::Outside | Standing::Denied | Standing::Foreign => {}
            }
        }
        let mut renewed = Self {
            known,
            is_agent_inside: self.is_agent_inside,
            checked_ns: self.checked_ns,
            ..Self::new(self.kernel, self.cgroup.clone(), self.tree.with_members(roots))
        };
        renewed.note_children_outside(Standing::Outside);
        renewed
    }

    /// Returns the processes that have entered or left since the measurement was armed.
    pub fn moved(&self) -> impl Iterator<Item = &KnownProcess> {
        self.known
            .values()
            .filter(|process| matches!(process.standing, Standing::Entered { .. } | Standing::Left { .. }))
    }

    /// Returns the processes that the measurement began with.
    pub fn roots(&self) -> Vec<ProcessId> {
        self.tree.roots(self.kernel)
    }

    pub fn is_any_measured(&self) -> bool {
        self.known.values().any(|process| process.standing == Standing::Measured)
    }

    /// Reads the cgroup's processes, and decides the standing of each that has come or gone.
    pub fn check(&mut self) {
        let since_ns = std::mem::replace(&mut self.checked_ns, clock::monotonic_ns());
        let mut listed = self.cgroup.processes();
        let is_unlisted = |(pid, process): (&Pid, &KnownProcess)| {
            !listed.pids.contains(pid)
                && !matches!(process.standing, Standing::Left { .. } | Standing::Outside)
        };
        if self.known.iter().any(is_unlisted) {
            // One listing can miss a process that only moves within the cgroup.
            listed.pids.extend(self.cgroup.processes().pids);
            self.note_departures(&listed.pids, since_ns);
        }
        self.is_agent_inside = listed.pids.remove(&Pid::current());
        self.note_arrivals(&listed.pids, since_ns);
        self.unmeasurable.has_invisible |= listed.has_invisible;
        self.unmeasurable.unreadable = listed.unreadable.or(self.unmeasurable.unreadable.take());

        if self.checked_ns >= self.next_search_ns {
            let since_ns = std::mem::replace(&mut self.searched_ns, self.checked_ns);
            let cpu_before_ns = clock::thread_cpu_ns();
            self.note_children_outside(Standing::Left { since_ns });
            let pause_ns = (clock::thread_cpu_ns() - cpu_before_ns) * SEARCH_PAUSE_FACTOR;
            self.next_search_ns = self.checked_ns + pause_ns.max(MIN_SEARCH_INTERVAL_NS);
        }
    }

    fn note_departures(&mut self, pids: &BTreeSet<Pid>, since_ns: u64) {
        let mut ended = Vec::new();
        for (pid, KnownProcess { stat, standing }) in &self.known.clone() {
            if pids.contains(pid) {
                continue;
            }
            let is_running = self.read_again(stat).is_some_and(|stat| !stat.is_exiting());
            match standing {
                Standing::Left { .. } | Standing::Outside => continue,
                Standing::Measured if is_running => self.set_standing(stat, Standing::Left { since_ns }),
                Standing::Measured => {
                    // A parent that is measured gets the totals of its child when it reaps that.
                    if !self.is_measured(stat.parent) {
                        self.note_change(stat, CgroupChangeKind::Ended);
                    }
                    ended.push(*pid);
                }
                Standing::Entered { .. } => {
                    self.note_change(stat, CgroupChangeKind::Missed);
                    ended.push(*pid);
                }
                Standing::Denied | Standing::Foreign => ended.push(*pid),
            }
        }
        for pid in ended {
            self.known.remove(&pid);
        }
    }

    fn note_arrivals(&mut self, pids: &BTreeSet<Pid>, since_ns: u64) {
        let mut arrivals = Vec::new();
        for &pid in pids {
            match self.known.get(&pid).map(|process| process.standing) {
                Some(Standing::Measured | Standing::Entered { .. } | Standing::Foreign) => {}
                Some(Standing::Denied) if !may_observe(self.kernel, pid) => self.note_denied(pid),
                _ => match read_stat(self.kernel, pid) {
                    Some(stat) if stat.has_ended() => {}
                    Some(stat) => arrivals.push(stat),
                    None if is_hidden(pid) => self.note_denied(pid),
                    None => {}
                },
            }
        }
        // A parent's standing must be decided before its child's.
        sort::by_key(&mut arrivals, |stat| (stat.id.started, stat.id.pid));
        for stat in arrivals {
            let pid = stat.id.pid;
            let standing = if !may_observe(self.kernel, pid) {
                self.note_denied(pid);
                Standing::Denied
            } else if !self.known.contains_key(&pid) && self.has_inherited_events(&stat) {
                Standing::Measured
            } else if self.is_foreign(stat.id) {
                Standing::Foreign
            } else {
                Standing::Entered { since_ns }
            };
            self.set_standing(&stat, standing);
        }
    }

    /// Gives `standing` to the unknown children of measured processes that are outside the cgroup.
    fn note_children_outside(&mut self, standing: Standing) {
        let kernel = self.kernel;
        self.known.retain(|pid, process| {
            process.standing != Standing::Outside
                || read_stat(kernel, *pid).is_some_and(|stat| stat.id == process.stat.id)
        });
        let measured = self.known.values().filter(|process| process.standing == Standing::Measured);
        let measured: Vec<ProcessId> = measured.map(|process| process.stat.id).collect();
        let mut candidates = self.tree.list(kernel, &measured).foreign;
        candidates.retain(|stat| !self.known.contains_key(&stat.id.pid));
        if candidates.is_empty() {
            return;
        }
        // A process is missing from its cgroup for a moment of its `fork`, and from its `exit` on.
        let pids = self.cgroup.processes().pids;
        for stat in candidates {
            if !pids.contains(&stat.id.pid) && self.read_again(&stat).is_some_and(|stat| !stat.is_exiting()) {
                self.set_standing(&stat, standing);
            }
        }
    }

    /// Whether a new process was forked by a measured one. A container's init also adopts the orphans of
    /// commands that were run in the container from outside, but those are in another POSIX session. One
    /// that leads a session of its own may be either, and taking it for a newcomer is harmless.
    fn has_inherited_events(&self, stat: &Stat) -> bool {
        self.is_measured(stat.parent)
            && posix_session_of(stat.id.pid).is_none_or(|session| {
                let leads_session = session == stat.id.pid;
                Some(session) == posix_session_of(stat.parent)
                    || (leads_session && !self.is_init(stat.parent))
            })
    }

    /// Whether a process is the first of its pid namespace.
    fn is_init(&self, pid: Pid) -> bool {
        let status = self.kernel.read_text(&format!("/proc/{pid}/status")).unwrap_or_default();
        process::id_in_own_namespace(&status) == Some(1)
    }

    fn is_foreign(&self, process: ProcessId) -> bool {
        let foreign = &self.tree.foreign;
        if foreign.is_empty() {
            return false;
        }
        let launch = Launch::carried_by(&process::environ(process.pid));
        foreign.contains(&process) || processes_above(process, launch).iter().any(|id| foreign.contains(id))
    }

    fn is_measured(&self, pid: Pid) -> bool {
        self.known.get(&pid).is_some_and(|process| process.standing == Standing::Measured)
    }

    pub fn read_again(&self, stat: &Stat) -> Option<Stat> {
        read_stat(self.kernel, stat.id.pid).filter(|current| current.id == stat.id)
    }

    fn set_standing(&mut self, stat: &Stat, standing: Standing) {
        self.known.insert(stat.id.pid, KnownProcess { stat: stat.clone(), standing });
    }

    pub fn note_change(&mut self, stat: &Stat, kind: CgroupChangeKind) {
        self.changes.push(CgroupChange { pid: stat.id.pid, name: stat.name.clone(), kind });
    }

    fn note_denied(&mut self, pid: Pid) {
        if self.unmeasurable.denied.len() < MAX_DENIED {
            self.unmeasurable.denied.insert(pid);
        }
    }
}

/// Whether a process exists although `/proc` does not show it, as with the mount option `hidepid`.
fn is_hidden(pid: Pid) -> bool {
    kill(nix::unistd::Pid::from_raw(pid.0.cast_signed()), None) == Err(Errno::EPERM)
}
