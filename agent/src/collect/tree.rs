//! Lists the processes and threads that an agent covers.

use std::collections::{HashMap, HashSet};

use perftap_common::process::{self, Pid, ProcessId, Stat, Tid};
use perftap_common::settings::Launch;

use crate::kernel::Kernel;

/// A process and its descendants.
#[derive(Clone, Debug)]
pub struct Tree {
    pub root: ProcessId,
    /// Subtrees that other agents of the session cover.
    pub foreign: Vec<ProcessId>,
    orphans: Option<Orphans>,
}

/// Descendants whose parent has ended. The kernel gives them to one of the root's ancestors, and
/// they are known there by the launch mark in their environment.
#[derive(Clone, Debug)]
struct Orphans {
    launch: Launch,
    adopters: Vec<Pid>,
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
    Stat::parse(&kernel.read(&format!("/proc/{pid}/stat")).ok()?)
}

pub fn read_thread_stat(kernel: &dyn Kernel, pid: Pid, tid: Tid) -> Option<Stat> {
    Stat::parse(&kernel.read(&format!("/proc/{pid}/task/{tid}/stat")).ok()?)
}

impl Tree {
    /// Orphans are looked for if `launch` is the root's own.
    pub fn new(root: ProcessId, launch: Option<Launch>) -> Self {
        let orphans = launch.filter(|launch| launch.process == root).map(|launch| {
            let mut adopters: Vec<Pid> = process::ancestors(root.pid).map(|ancestor| ancestor.pid).collect();
            if !adopters.contains(&Pid(1)) {
                adopters.push(Pid(1));
            }
            Orphans { launch, adopters }
        });
        Self { root, foreign: Vec::new(), orphans }
    }

    /// The root, if it still exists, and the orphans.
    pub fn roots(&self, kernel: &dyn Kernel) -> Vec<ProcessId> {
        let mut roots = vec![self.root];
        if let Some(Orphans { launch, adopters }) = &self.orphans {
            let family = Family::new(kernel);
            let is_marked =
                |pid: Pid| kernel.read(&format!("/proc/{pid}/environ")).is_ok_and(|e| launch.marks(&e));
            // An orphan goes to its adopter's first thread.
            let adopted = adopters.iter().flat_map(|pid| family.children(*pid, &[pid.main_thread()]));
            roots.extend(
                adopted
                    .filter(|pid| *pid != Pid::current())
                    .filter_map(|pid| Some(read_stat(kernel, pid)?.id))
                    .filter(|id| *id != self.root && id.started >= self.root.started && is_marked(id.pid)),
            );
        }
        roots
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
            let threads: Vec<Tid> =
                kernel.list(&format!("/proc/{pid}/task")).unwrap_or_default().into_iter().map(Tid).collect();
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
        for tid in threads {
            let text = self.kernel.read_text(&format!("/proc/{pid}/task/{tid}/children")).unwrap_or_default();
            children.extend(text.split_whitespace().filter_map(|child| child.parse().ok().map(Pid)));
        }
        children
    }
}
