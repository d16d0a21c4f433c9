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
            members.sort_unstable_by_key(|id| (id.started, id.pid));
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
mod tests {
    use std::fs::File;
    use std::io::{self, BufRead, BufReader, Write};
    use std::process::{Child, Command, Stdio};
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::time::Instant;

    use nix::sys::signal::{Signal, kill};

    use super::*;
    use crate::kernel::Linux;

    /// Four generations of shells. Each outlives its child, and exits when their common input closes.
    struct Job {
        shell: Child,
        launch: Launch,
        root: ProcessId,
        child: ProcessId,
        grandchild: ProcessId,
        leaf: ProcessId,
    }

    impl Job {
        fn start() -> Self {
            let script = r#"echo $$; [ $1 = 3 ] && read PERFTAP_LAUNCH && export PERFTAP_LAUNCH; if [ $1 != 0 ]; then sh -c "$0" "$0" $(($1 - 1)); fi; read line"#;
            let mut shell = Command::new("sh")
                .args(["-c", script, script, "3"])
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::null())
                .spawn()
                .unwrap();
            let mut lines = BufReader::new(shell.stdout.take().unwrap()).lines().map_while(Result::ok);
            let mut next_process = || Stat::read(Pid(lines.next().unwrap().parse().unwrap())).unwrap().id;
            let root = next_process();
            let launch = Launch::of(root);
            writeln!(shell.stdin.as_ref().unwrap(), "{launch}").unwrap();
            Self {
                launch,
                root,
                child: next_process(),
                grandchild: next_process(),
                leaf: next_process(),
                shell,
            }
        }

        fn tree(&self) -> ProcessTree {
            ProcessTree::new(self.root, Some(self.launch))
        }
    }

    impl Drop for Job {
        fn drop(&mut self) {
            // `wait` closes the input first.
            let _ = self.shell.wait();
        }
    }

    fn kill_and_wait(process: ProcessId) {
        if process.is_running() {
            kill(nix::unistd::Pid::from_raw(process.pid.0.cast_signed()), Signal::SIGKILL).unwrap();
        }
        wait_until(|| !process.is_running());
    }

    #[track_caller]
    fn wait_until(condition: impl Fn() -> bool) {
        let deadline = Instant::now() + Duration::from_secs(30);
        while !condition() {
            assert!(Instant::now() < deadline, "the condition never held");
            std::thread::yield_now();
        }
    }

    fn listed(tree: &ProcessTree) -> Vec<ProcessId> {
        tree.list(&Linux, &tree.roots(&Linux)).processes.iter().map(|process| process.stat.id).collect()
    }

    /// Kills each victim just before the file with that ordinal number is opened.
    struct KillingKernel {
        victims: [(usize, ProcessId); 2],
        files_opened: AtomicUsize,
    }

    impl Kernel for KillingKernel {
        fn open(&self, path: &str) -> io::Result<File> {
            let step = self.files_opened.fetch_add(1, Ordering::Relaxed);
            for (kill_step, victim) in self.victims {
                if kill_step == step {
                    kill_and_wait(victim);
                }
            }
            File::open(path)
        }
    }

    #[test]
    fn a_descendant_is_found_whenever_the_processes_above_it_exit() {
        let mut generations_found = BTreeSet::new();
        let pairs = (0..24).flat_map(|first| [0, 5, 11].map(|gap| [first, first + gap]));
        let child_alone = (0..4).map(|step| [step, usize::MAX]);
        for [child_step, grandchild_step] in pairs.flat_map(|[a, b]| [[a, b], [b, a]]).chain(child_alone) {
            let job = Job::start();
            let victims = [(child_step, job.child), (grandchild_step, job.grandchild)];
            let kernel = KillingKernel { victims, files_opened: AtomicUsize::new(0) };
            let found = job.tree().find_running_descendant(&kernel, |_| true);

            let steps = format!("with kills at steps {child_step} and {grandchild_step}");
            let generation = [job.child, job.grandchild, job.leaf].iter().position(|id| Some(*id) == found);
            let generation = generation.unwrap_or_else(|| panic!("found {found:?} {steps}"));
            // The child comes first while it runs, and a process is an orphan only once its parent has
            // exited.
            assert!(generation == 0 || !job.child.is_running(), "{steps}");
            assert!(generation < 2 || !job.grandchild.is_running(), "{steps}");
            generations_found.insert(generation);
        }
        assert_eq!(
            generations_found,
            BTreeSet::from([0, 1, 2]),
            "the kills must reach the search for orphans"
        );
    }

    #[test]
    fn no_descendant_is_found_once_all_have_exited_or_if_none_is_wanted() {
        let job = Job::start();
        let tree = job.tree();
        assert_eq!(tree.find_running_descendant(&Linux, |process| process != job.child), None);
        for process in [job.leaf, job.grandchild, job.child] {
            kill_and_wait(process);
        }
        assert_eq!(tree.find_running_descendant(&Linux, |_| true), None);
        assert_eq!(tree.find_survivor(&Linux), Some(job.root));
        assert!(!tree.has_never_forked(&Linux));
    }

    #[test]
    fn a_listing_has_its_own_orphans_but_no_foreign_subtree() {
        let (job, other_job) = (Job::start(), Job::start());
        let mut tree = job.tree();
        assert_eq!(listed(&tree), [job.root, job.child, job.grandchild, job.leaf]);
        assert!(tree.has_descendants(&Linux));

        kill_and_wait(job.child);
        kill_and_wait(other_job.child);
        // One scan can miss an orphan while its adopter reaps another child, as it does for other tests.
        wait_until(|| tree.roots(&Linux) == [job.root, job.grandchild]);

        tree.foreign.push(job.leaf);
        wait_until(|| listed(&tree) == [job.root, job.grandchild]);
    }

    #[test]
    fn a_process_that_has_never_forked_has_no_descendants() {
        let job = Job::start();
        let tree = ProcessTree::new(job.leaf, Some(job.launch));
        assert!(tree.has_never_forked(&Linux) && !tree.has_descendants(&Linux) && !tree.includes_orphans());
    }
}
