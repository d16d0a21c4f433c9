//! Lists the processes and threads that an agent covers.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use nix::unistd::getsid;
use perftap_common::process::{self, Pid, ProcessId, Stat, Tid};
use perftap_common::settings::Launch;

use super::job_mark;
use crate::kernel::Kernel;

/// A millisecond apart; other programs can keep the looks from ever agreeing.
const SURVIVOR_LOOKS: usize = 200;

/// Each has a list of children to read, so it pays to ask first whether there are any.
const MANY_THREADS: usize = 8;

/// A process and its descendants.
#[derive(Clone, Debug)]
pub struct Tree {
    pub root: ProcessId,
    /// Subtrees that other agents of the session cover.
    pub foreign: Vec<ProcessId>,
    orphans: Option<Orphans>,
}

/// Descendants whose parent has ended. The kernel gives them to one of the root's ancestors. They are
/// known there by the launch in their environment, or else by their [`job_mark`].
#[derive(Clone, Debug)]
struct Orphans {
    launch: Option<Launch>,
    adopters: Vec<Pid>,
    /// The session of the root's parent. Only a process outside it is searched for a job mark, because
    /// reading the mappings of all a launcher's ranks would take each of them seconds.
    outer_session: Option<Pid>,
    /// The children that the root had as it ended, if we saw that. They need no mark.
    last_children: Option<Vec<ProcessId>>,
}

#[derive(Debug, Default)]
pub struct Listing {
    /// Parents come before their children.
    pub processes: Vec<Process>,
    /// Roots of foreign subtrees that were met on the way.
    pub foreign: Vec<Stat>,
}

#[derive(Debug)]
pub struct Process {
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

pub fn read_stat(kernel: &dyn Kernel, pid: Pid) -> Option<Stat> {
    Stat::of_file(&kernel.open(&format!("/proc/{pid}/stat")).ok()?)
}

pub fn read_thread_stat(kernel: &dyn Kernel, pid: Pid, tid: Tid) -> Option<Stat> {
    Stat::of_file(&kernel.open(&format!("/proc/{pid}/task/{tid}/stat")).ok()?)
}

pub fn threads_of(kernel: &dyn Kernel, pid: Pid) -> Vec<Tid> {
    kernel.list(&format!("/proc/{pid}/task")).unwrap_or_default().into_iter().map(Tid).collect()
}

fn adopters_of(root: ProcessId) -> Vec<Pid> {
    let mut adopters: Vec<Pid> = process::ancestors(root.pid).map(|ancestor| ancestor.pid).collect();
    if !adopters.contains(&Pid(1)) {
        adopters.push(Pid(1));
    }
    adopters
}

/// Returns the leader of the POSIX session that `pid` is in.
pub fn session_of(pid: Pid) -> Option<Pid> {
    let leader = getsid(Some(nix::unistd::Pid::from_raw(pid.0.cast_signed()))).ok()?;
    Some(Pid(leader.as_raw().cast_unsigned()))
}

impl Tree {
    /// Orphans are left to the agent of the launched process, if that is not the root.
    pub fn new(root: ProcessId, launch: Option<Launch>) -> Self {
        let orphans = launch.is_none_or(|launch| launch.process == root).then(|| {
            let adopters = adopters_of(root);
            Orphans { launch, outer_session: session_of(adopters[0]), adopters, last_children: None }
        });
        Self { root, foreign: Vec::new(), orphans }
    }

    /// Returns the tree of a root that is about to end.
    #[cfg(feature = "preload")]
    pub fn left_by(kernel: &dyn Kernel, root: ProcessId, launch: Option<Launch>) -> Self {
        let mut tree = Self::new(root, launch);
        let children = tree.running_children(kernel);
        if let Some(orphans) = &mut tree.orphans {
            orphans.last_children = Some(children);
        }
        tree
    }

    pub fn adopts_orphans(&self) -> bool {
        self.orphans.is_some()
    }

    /// Whether the root had done all its work before this tree was made.
    pub fn has_outlived_root(&self) -> bool {
        self.orphans.as_ref().is_some_and(|orphans| orphans.last_children.is_some())
    }

    /// The root, whether or not it still exists, and the orphans.
    pub fn roots(&self, kernel: &dyn Kernel) -> Vec<ProcessId> {
        let orphans =
            self.adopted(kernel).into_iter().filter(|stat| self.is_marked(kernel, stat) == Some(true));
        [self.root].into_iter().chain(orphans.map(|stat| stat.id)).collect()
    }

    /// Returns the root, or once that has ended, some other process of the tree that still runs.
    pub fn survivor(&self, kernel: &dyn Kernel) -> Option<ProcessId> {
        if !self.has_outlived_root() && self.root.is_running() {
            return Some(self.root);
        }
        self.running_descendant(kernel, |_| true)
    }

    /// Returns a child or an orphan that runs and passes `is_it`. A process's children reach their adopter
    /// only as it ends, and a list of children can skip one while another is reaped. So "none" takes two
    /// looks that agree.
    pub fn running_descendant(
        &self,
        kernel: &dyn Kernel,
        is_it: impl Fn(ProcessId) -> bool,
    ) -> Option<ProcessId> {
        let mut last_look = None;
        for _ in 0..SURVIVOR_LOOKS {
            let mut marks: Vec<_> =
                self.running_children(kernel).into_iter().map(|id| (id, Some(true))).collect();
            for stat in self.adopted(kernel) {
                marks.push((
                    stat.id,
                    if stat.has_ended() { Some(false) } else { self.is_marked(kernel, &stat) },
                ));
            }
            if let Some((process, _)) = marks.iter().find(|(id, mark)| *mark == Some(true) && is_it(*id)) {
                return Some(*process);
            }
            let is_settled = marks.iter().all(|(_, mark)| mark.is_some());
            if is_settled && last_look.as_ref() == Some(&marks) {
                break;
            }
            if !is_settled || last_look.is_some() {
                std::thread::sleep(Duration::from_millis(1));
            }
            last_look = Some(marks);
        }
        None
    }

    /// An outside agent may be a child of its target, and is left out.
    fn running_children(&self, kernel: &dyn Kernel) -> Vec<ProcessId> {
        if !self.root.is_running() {
            return Vec::new();
        }
        let children = Family::new(kernel).children(self.root.pid, &threads_of(kernel, self.root.pid));
        let stats = children
            .into_iter()
            .filter(|pid| *pid != Pid::current())
            .filter_map(|pid| read_stat(kernel, pid));
        stats.filter(|stat| !stat.has_ended()).map(|stat| stat.id).collect()
    }

    /// The adopters' children that are young enough to descend from the root.
    fn adopted(&self, kernel: &dyn Kernel) -> Vec<Stat> {
        let Some(Orphans { adopters, .. }) = &self.orphans else { return Vec::new() };
        // Else each of a launcher's many ranks would look at all the others.
        if self.is_childless(kernel) {
            return Vec::new();
        }
        let family = Family::new(kernel);
        // An orphan goes to its adopter's first thread.
        let children = adopters.iter().flat_map(|pid| family.children(*pid, &[pid.main_thread()]));
        let stats = children.filter(|pid| *pid != Pid::current()).filter_map(|pid| read_stat(kernel, pid));
        stats.filter(|stat| stat.id != self.root && stat.id.started >= self.root.started).collect()
    }

    /// `None` while the process shows no environment because it is ending, or is inside `exec`.
    fn is_marked(&self, kernel: &dyn Kernel, stat: &Stat) -> Option<bool> {
        let (orphans, pid) = (self.orphans.as_ref()?, stat.id.pid);
        if orphans.last_children.iter().flatten().any(|child| *child == stat.id) {
            return Some(true);
        }
        if let Some(launch) = orphans.launch {
            let environ = kernel.read(&format!("/proc/{pid}/environ")).unwrap_or_default();
            if let Some(carried) = Launch::carried_by(&environ) {
                return Some(carried == launch);
            }
            if environ.is_empty() && !read_stat(kernel, pid)?.has_environment {
                return None;
            }
        }
        Some(session_of(pid) != orphans.outer_session && job_mark::read(kernel, pid) == Some(self.root))
    }

    /// Whether the root has any child or orphan.
    pub fn has_more_than_root(&self, kernel: &dyn Kernel) -> bool {
        !self.is_childless(kernel) && (self.has_children(kernel) || self.roots(kernel).len() > 1)
    }

    /// Whether it runs, and shows no sign of ever having had a child.
    pub fn is_childless(&self, kernel: &dyn Kernel) -> bool {
        let is_untouched = |stat: Stat| {
            stat.id == self.root && !stat.has_ended() && stat.reaped_faults == 0 && !stat.ignores_children
        };
        // The cheap look comes first, and again last for a child that was waited for meanwhile.
        let looks_untouched = || read_stat(kernel, self.root.pid).is_some_and(is_untouched);
        looks_untouched() && !self.has_children(kernel) && looks_untouched()
    }

    fn has_children(&self, kernel: &dyn Kernel) -> bool {
        !Family::new(kernel).children(self.root.pid, &threads_of(kernel, self.root.pid)).is_empty()
    }

    /// Everything at or below `roots`.
    pub fn list(&self, kernel: &dyn Kernel, roots: &[ProcessId]) -> Listing {
        let family = Family::new(kernel);
        let mut listing = Listing::default();
        let mut seen = HashSet::new();
        let mut queue: Vec<Stat> = roots
            .iter()
            .rev()
            .filter_map(|id| read_stat(kernel, id.pid).filter(|stat| stat.id == *id))
            .collect();
        while let Some(stat) = queue.pop() {
            let pid = stat.id.pid;
            // An agent in a process of its own may have been started from within its target.
            let is_this_agent = pid == Pid::current() && stat.id != self.root;
            if !seen.insert(pid) || is_this_agent {
                continue;
            }
            if self.foreign.contains(&stat.id) {
                listing.foreign.push(stat);
                continue;
            }
            let threads = threads_of(kernel, pid);
            queue.extend(
                family.children(pid, &threads).into_iter().filter_map(|child| read_stat(kernel, child)),
            );
            listing.processes.push(Process { stat, threads });
        }
        listing
    }
}

/// Answers who a process's children are.
struct Family<'a> {
    kernel: &'a dyn Kernel,
    /// Every process by its parent, where the kernel was built without `children` files.
    by_parent: Option<HashMap<Pid, Vec<Pid>>>,
}

impl<'a> Family<'a> {
    fn new(kernel: &'a dyn Kernel) -> Self {
        let by_parent = kernel.open("/proc/thread-self/children").is_err().then(|| {
            let mut by_parent: HashMap<Pid, Vec<Pid>> = HashMap::new();
            let everyone = kernel.list("/proc").unwrap_or_default();
            for stat in everyone.into_iter().filter_map(|pid| read_stat(kernel, Pid(pid))) {
                by_parent.entry(stat.parent).or_default().push(stat.id.pid);
            }
            by_parent
        });
        Self { kernel, by_parent }
    }

    fn children(&self, pid: Pid, threads: &[Tid]) -> Vec<Pid> {
        if let Some(by_parent) = &self.by_parent {
            return by_parent.get(&pid).cloned().unwrap_or_default();
        }
        let mut children = Vec::new();
        if threads.len() > MANY_THREADS && pid == Pid::current() && self.kernel.is_childless() {
            return children;
        }
        for tid in threads {
            let text = self.kernel.read_text(&format!("/proc/{pid}/task/{tid}/children")).unwrap_or_default();
            children.extend(text.split_whitespace().filter_map(|child| child.parse().ok().map(Pid)));
        }
        children
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::{self, BufRead, BufReader, Write};
    use std::process::{Command, Stdio};
    use std::sync::atomic::{AtomicUsize, Ordering};

    use nix::sys::signal::{Signal, kill};

    use super::*;

    fn end(process: ProcessId) {
        if process.is_running() {
            kill(nix::unistd::Pid::from_raw(process.pid.0.cast_signed()), Signal::SIGKILL).unwrap();
        }
        while process.is_running() {
            std::thread::yield_now();
        }
    }

    /// Ends each process just before the file of that number is opened.
    struct Deaths([(usize, ProcessId); 2], AtomicUsize);

    impl Kernel for Deaths {
        fn open(&self, path: &str) -> io::Result<File> {
            let step = self.1.fetch_add(1, Ordering::Relaxed);
            self.0.iter().filter(|(at, _)| *at == step).for_each(|(_, process)| end(*process));
            File::open(path)
        }
    }

    #[test]
    fn a_descendant_is_found_whenever_the_processes_above_it_end() {
        // Four generations, each of which outlives its child and ends with the pipe.
        let script = r#"echo $$; [ $1 = 3 ] && read PERFTAP_LAUNCH && export PERFTAP_LAUNCH; if [ $1 != 0 ]; then sh -c "$0" "$0" $(($1 - 1)); fi; read line"#;
        let steps = (0..24).flat_map(|first| [0, 5, 11].map(|gap| [first, first + gap]));
        for [upper_at, lower_at] in steps.flat_map(|[a, b]| [[a, b], [b, a]]) {
            let mut job = Command::new("sh")
                .args(["-c", script, script, "3"])
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::null())
                .spawn()
                .unwrap();
            let mut lines = BufReader::new(job.stdout.take().unwrap()).lines().map_while(Result::ok);
            let mut next_process = || Stat::read(Pid(lines.next().unwrap().parse().unwrap())).unwrap().id;
            let root = next_process();
            let launch = Launch::of(root);
            writeln!(job.stdin.as_ref().unwrap(), "{launch}").unwrap();
            let [upper, lower, last] = [(); 3].map(|()| next_process());
            let kernel = Deaths([(upper_at, upper), (lower_at, lower)], AtomicUsize::new(0));
            let survivor = Tree::new(root, Some(launch)).running_descendant(&kernel, |_| true);
            let is_found = survivor.is_some_and(|survivor| [upper, lower, last].contains(&survivor));
            job.wait().unwrap();
            assert!(is_found, "with deaths at steps {upper_at} and {lower_at}");
        }
    }
}
