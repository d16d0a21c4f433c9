//! Lists the processes and threads that an agent covers: a root process and its descendants.
//!
//! An *orphan* is a descendant whose parent has exited. The kernel gives it to an *adopter*, which is
//! init or a subreaper among the root's ancestors. There it is recognised by `PERFTAP_LAUNCH` in its
//! environment, or else by its [`job_mark`].
//!
//! The tree of a cgroup instead has the cgroup's processes as its roots, and only those descendants that are
//! in the cgroup too.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use perftap_common::cgroup::Cgroup;
use perftap_common::process::{self, Pid, ProcessId, Stat, Tid};
use perftap_common::settings::Launch;
use perftap_common::sort;

use super::children::ChildLister;
use super::job_mark;
use super::tasks::{posix_session_of, read_stat, threads_of};
use crate::kernel::Kernel;

/// The search for a running descendant gives up after this many scans. Other programs that share an
/// adopter with the job can keep two scans from ever agreeing.
const MAX_DESCENDANT_SCANS: usize = 200;
const DESCENDANT_SCAN_INTERVAL: Duration = Duration::from_millis(1);

/// A fork that is older than this is not expected to become a daemon any more.
const MAX_DETACHING_AGE_NS: u64 = 1_000_000_000;

/// A process and its descendants. It holds no list of them: each question reads `/proc` again.
#[derive(Clone, Debug)]
pub struct ProcessTree {
    /// For a cgroup this is its oldest process, or the agent's own if it has none.
    pub root: ProcessId,
    /// The roots of the subtrees that other agents of the session cover.
    pub foreign: Vec<ProcessId>,
    /// This is `None` if another agent covers the job's orphans.
    orphans: Option<OrphanSearch>,
    cgroup: Option<CgroupRoots>,
}

#[derive(Clone, Debug)]
struct CgroupRoots {
    cgroup: Cgroup,
    agent: ProcessId,
    /// The cgroup's processes, oldest first. They are fixed, because a process that enters later has no
    /// events, and so must not count in what `/proc` tells either.
    members: Vec<ProcessId>,
}

/// Where a tree's orphans are looked for, and how they are recognised.
#[derive(Clone, Debug)]
struct OrphanSearch {
    launch: Option<Launch>,
    adopters: Vec<Pid>,
    /// The POSIX session of the root's parent. Only a process outside it is searched for a job mark,
    /// because reading the mappings of all a launcher's ranks would take each of them seconds.
    outer_session: Option<Pid>,
    /// The children that the root had when it exited, if we saw that. They need no mark.
    last_children: Option<Vec<ProcessId>>,
}

/// Whether a child of the root or of an adopter is one of the tree's processes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Belonging {
    Yes,
    No,
    /// The process shows no environment at the moment, because it is exiting or is inside `exec`. Or it may
    /// be about to get a job mark.
    Undecided,
}

/// The processes and threads that a tree had at one time.
#[derive(Debug, Default)]
pub struct Listing {
    /// Each parent comes before its children.
    pub processes: Vec<ListedProcess>,
    /// The roots of the foreign subtrees that were found, and not entered. A process outside the tree's
    /// cgroup is such a root too.
    pub foreign: Vec<Stat>,
}

#[derive(Debug)]
pub struct ListedProcess {
    pub stat: Stat,
    pub threads: Vec<Tid>,
}

impl Listing {
    pub fn threads(&self) -> impl Iterator<Item = (Pid, Tid)> {
        self.processes
            .iter()
            .flat_map(|process| process.threads.iter().map(|tid| (process.stat.id.pid, *tid)))
    }
}

impl ProcessTree {
    /// Returns the tree below `root`. It includes orphans, unless `launch` names another process, whose
    /// agent then covers them.
    pub fn new(root: ProcessId, launch: Option<Launch>) -> Self {
        let orphans = launch.is_none_or(|launch| launch.process == root).then(|| {
            let adopters = adopters_of(root);
            OrphanSearch {
                launch,
                outer_session: posix_session_of(adopters[0]),
                adopters,
                last_children: None,
            }
        });
        Self { root, foreign: Vec::new(), orphans, cgroup: None }
    }

    /// Returns a tree of `cgroup` that has no process yet. `agent` is the calling process.
    pub fn of_cgroup(cgroup: Cgroup, agent: ProcessId) -> Self {
        let roots = CgroupRoots { cgroup, agent, members: Vec::new() };
        Self { root: agent, foreign: Vec::new(), orphans: None, cgroup: Some(roots) }
    }

    /// Returns a tree of the same cgroup, whose roots are `members`.
    pub(super) fn with_members(&self, mut members: Vec<ProcessId>) -> Self {
        let mut tree = self.clone();
        if let Some(roots) = &mut tree.cgroup {
            sort::by_key(&mut members, |id| (id.started, id.pid));
            tree.root = members.first().copied().unwrap_or(roots.agent);
            roots.members = members;
        }
        tree
    }

    pub fn cgroup(&self) -> Option<&Cgroup> {
        self.cgroup.as_ref().map(|roots| &roots.cgroup)
    }

    /// Returns the tree of a root that is about to exit. It remembers the root's present children.
    #[cfg(feature = "preload")]
    pub fn of_exiting_root(kernel: &dyn Kernel, root: ProcessId, launch: Option<Launch>) -> Self {
        let mut tree = Self::new(root, launch);
        let children = tree.running_children(kernel);
        if let Some(orphans) = &mut tree.orphans {
            orphans.last_children = Some(children);
        }
        tree
    }

    pub fn includes_orphans(&self) -> bool {
        self.orphans.is_some()
    }

    /// Whether the end of the root is of no account. It had done all its work before this tree was made, or
    /// is only one of a cgroup's processes.
    pub fn has_outlived_root(&self) -> bool {
        self.cgroup.is_some() || self.orphans.as_ref().is_some_and(|orphans| orphans.last_children.is_some())
    }

    /// Returns the root, whether or not it still exists, and then the orphans. An empty cgroup has no root.
    pub fn roots(&self, kernel: &dyn Kernel) -> Vec<ProcessId> {
        if let Some(roots) = &self.cgroup {
            return roots.members.clone();
        }
        let mut roots = vec![self.root];
        for candidate in self.orphan_candidates(kernel) {
            if self.classify_candidate(kernel, &candidate) == Belonging::Yes {
                roots.push(candidate.id);
            }
        }
        roots
    }

    /// Lists every process at or below `roots`, apart from the foreign subtrees.
    pub fn list(&self, kernel: &dyn Kernel, roots: &[ProcessId]) -> Listing {
        let lister = ChildLister::new(kernel);
        let mut listing = Listing::default();
        let mut seen = HashSet::new();
        let mut in_cgroup = BTreeSet::new();
        let read_if_same = |id: &ProcessId| read_stat(kernel, id.pid).filter(|stat| stat.id == *id);
        let mut pending: Vec<Stat> = roots.iter().rev().filter_map(read_if_same).collect();
        while let Some(stat) = pending.pop() {
            let pid = stat.id.pid;
            // An outside agent may have been started from within its target.
            let is_this_agent = pid == Pid::current() && stat.id != self.root;
            if !seen.insert(pid) || is_this_agent {
                continue;
            }
            if self.foreign.contains(&stat.id) || self.is_outside_cgroup(pid, &mut in_cgroup) {
                listing.foreign.push(stat);
                continue;
            }
            let threads = threads_of(kernel, pid);
            pending.extend(
                lister.children(pid, &threads).into_iter().filter_map(|child| read_stat(kernel, child)),
            );
            listing.processes.push(ListedProcess { stat, threads });
        }
        listing
    }

    /// `in_cgroup` holds the pids from earlier calls. They are read again for a process that may be newer.
    fn is_outside_cgroup(&self, pid: Pid, in_cgroup: &mut BTreeSet<Pid>) -> bool {
        let Some(cgroup) = self.cgroup() else { return false };
        if !in_cgroup.contains(&pid) {
            in_cgroup.extend(cgroup.processes().pids);
        }
        !in_cgroup.contains(&pid)
    }

    /// Returns the root while that runs, and after that any other process of the tree that still runs.
    pub fn find_survivor(&self, kernel: &dyn Kernel) -> Option<ProcessId> {
        if !self.has_outlived_root() && self.root.is_running() {
            return Some(self.root);
        }
        self.find_running_descendant(kernel, |_| true)
    }

    /// Returns a child or an orphan that is running and passes `is_wanted`.
    ///
    /// One scan can miss a process. Children reach their adopter only as their parent exits, and a
    /// `children` file can skip one while another is reaped. So the answer is `None` only after two
    /// scans agree.
    pub fn find_running_descendant(
        &self,
        kernel: &dyn Kernel,
        is_wanted: impl Fn(ProcessId) -> bool,
    ) -> Option<ProcessId> {
        let mut previous_scan = None;
        for _ in 0..MAX_DESCENDANT_SCANS {
            let scan = self.scan_children_and_orphans(kernel);
            for &(process, belonging) in &scan {
                if belonging == Belonging::Yes && is_wanted(process) {
                    return Some(process);
                }
            }
            let is_decided = scan.iter().all(|(_, belonging)| *belonging != Belonging::Undecided);
            if is_decided && previous_scan.as_ref() == Some(&scan) {
                break;
            }
            // The usual case takes two decided scans, and the second follows the first at once.
            if !is_decided || previous_scan.is_some() {
                std::thread::sleep(DESCENDANT_SCAN_INTERVAL);
            }
            previous_scan = Some(scan);
        }
        None
    }

    /// Whether the root has any child or orphan now.
    pub fn has_descendants(&self, kernel: &dyn Kernel) -> bool {
        !self.has_never_forked(kernel)
            && (!self.children_of_root(kernel).is_empty() || self.roots(kernel).len() > 1)
    }

    /// Whether the root is running and is known never to have had a child, so that it has no orphan either.
    pub fn has_never_forked(&self, kernel: &dyn Kernel) -> bool {
        // Every child has page faults, which are added to its parent's totals when it is reaped.
        let has_reaped_none = || {
            read_stat(kernel, self.root.pid).is_some_and(|stat| {
                stat.id == self.root && !stat.has_ended() && stat.reaped_faults == 0 && !stat.ignores_children
            })
        };
        // The cheap check comes first. It is repeated for a child that was reaped in the meantime.
        has_reaped_none() && self.children_of_root(kernel).is_empty() && has_reaped_none()
    }

    /// Returns the root's running children and the candidates for orphans, each with whether it is a
    /// running process of the tree.
    fn scan_children_and_orphans(&self, kernel: &dyn Kernel) -> Vec<(ProcessId, Belonging)> {
        let mut scan: Vec<_> =
            self.running_children(kernel).into_iter().map(|id| (id, Belonging::Yes)).collect();
        for candidate in self.orphan_candidates(kernel) {
            let belonging = if candidate.has_ended() {
                Belonging::No
            } else {
                self.classify_candidate(kernel, &candidate)
            };
            scan.push((candidate.id, belonging));
        }
        scan
    }

    /// Returns all the root's children, including zombies.
    fn children_of_root(&self, kernel: &dyn Kernel) -> Vec<Pid> {
        ChildLister::new(kernel).children(self.root.pid, &threads_of(kernel, self.root.pid))
    }

    fn running_children(&self, kernel: &dyn Kernel) -> Vec<ProcessId> {
        if !self.root.is_running() {
            return Vec::new();
        }
        let children = read_stats_of_others(kernel, self.children_of_root(kernel));
        children.filter(|stat| !stat.has_ended()).map(|stat| stat.id).collect()
    }

    /// Returns those children of the adopters that are young enough to descend from the root.
    fn orphan_candidates(&self, kernel: &dyn Kernel) -> Vec<Stat> {
        let Some(OrphanSearch { adopters, .. }) = &self.orphans else { return Vec::new() };
        // Without this shortcut, each of a launcher's many ranks would examine all the others.
        if self.has_never_forked(kernel) {
            return Vec::new();
        }
        let lister = ChildLister::new(kernel);
        // The kernel gives an orphan to its adopter's main thread.
        let children = adopters.iter().flat_map(|pid| lister.children(*pid, &[pid.main_thread()]));
        read_stats_of_others(kernel, children)
            .filter(|stat| stat.id != self.root && stat.id.started >= self.root.started)
            .collect()
    }

    /// Decides whether a child of an adopter is an orphan of this tree.
    fn classify_candidate(&self, kernel: &dyn Kernel, candidate: &Stat) -> Belonging {
        let Some(orphans) = &self.orphans else { return Belonging::No };
        if orphans.last_children.as_ref().is_some_and(|children| children.contains(&candidate.id)) {
            return Belonging::Yes;
        }
        let pid = candidate.id.pid;
        if let Some(launch) = orphans.launch {
            let environ = kernel.read(&format!("/proc/{pid}/environ")).unwrap_or_default();
            if let Some(carried) = Launch::carried_by(&environ) {
                return if carried == launch { Belonging::Yes } else { Belonging::No };
            }
            if environ.is_empty() && read_stat(kernel, pid).is_none_or(|stat| !stat.has_environment) {
                return Belonging::Undecided;
            }
        }
        // This is read before the mark. Otherwise the process could get its mark and go to sleep in between.
        let may_get_mark = orphans.launch.is_none() && may_be_detaching(kernel, pid);
        if posix_session_of(pid) != orphans.outer_session && job_mark::read(kernel, pid) == Some(self.root) {
            Belonging::Yes
        } else if may_get_mark {
            Belonging::Undecided
        } else {
            Belonging::No
        }
    }
}

/// Whether a process may be a preloaded daemon between its `fork` and its `setsid`.
///
/// A daemon's parent exits at once, and the job's first process may follow before the daemon has had a CPU.
/// Without `PERFTAP_LAUNCH`, nothing shows whose it is until `setsid` has marked it.
fn may_be_detaching(kernel: &dyn Kernel, pid: Pid) -> bool {
    const LIBRARY: &[u8] = b"libperftap";
    let is_new_and_awake = |stat: Stat| {
        stat.is_fork_without_exec()
            && !matches!(stat.state, 'S' | 'T')
            && stat.id.age_ns() < MAX_DETACHING_AGE_NS
    };
    let is_preloaded = |environ: Vec<u8>| environ.windows(LIBRARY.len()).any(|bytes| bytes == LIBRARY);
    read_stat(kernel, pid).is_some_and(is_new_and_awake)
        && kernel.read(&format!("/proc/{pid}/environ")).is_ok_and(is_preloaded)
}

/// Reads the `stat` of each process except this one. An outside agent may be a child of its target.
fn read_stats_of_others(
    kernel: &dyn Kernel,
    pids: impl IntoIterator<Item = Pid>,
) -> impl Iterator<Item = Stat> {
    pids.into_iter().filter(|pid| *pid != Pid::current()).filter_map(move |pid| read_stat(kernel, pid))
}

/// Returns the processes that may adopt the root's orphans, beginning with the root's parent.
fn adopters_of(root: ProcessId) -> Vec<Pid> {
    let mut adopters: Vec<Pid> = process::ancestors(root.pid).map(|ancestor| ancestor.pid).collect();
    if !adopters.contains(&Pid(1)) {
        adopters.push(Pid(1));
    }
    adopters
}

#[cfg(test)]
mod tests;
