//! Lists the processes and threads that an agent covers.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use perftap_common::process::{self, Pid, ProcessId, Stat, Tid};
use perftap_common::settings::Launch;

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
    Stat::of_file(&kernel.open(&format!("/proc/{pid}/stat")).ok()?)
}

pub fn read_thread_stat(kernel: &dyn Kernel, pid: Pid, tid: Tid) -> Option<Stat> {
    Stat::of_file(&kernel.open(&format!("/proc/{pid}/task/{tid}/stat")).ok()?)
}

pub fn threads_of(kernel: &dyn Kernel, pid: Pid) -> Vec<Tid> {
    kernel.list(&format!("/proc/{pid}/task")).unwrap_or_default().into_iter().map(Tid).collect()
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

    /// The root, whether or not it still exists, and the orphans.
    pub fn roots(&self, kernel: &dyn Kernel) -> Vec<ProcessId> {
        let orphans =
            self.adopted(kernel).into_iter().filter(|stat| self.is_marked(kernel, stat) == Some(true));
        [self.root].into_iter().chain(orphans.map(|stat| stat.id)).collect()
    }

    /// One of the roots that still runs. An orphan's own orphans reach their adopter only as it
    /// ends, so "none" takes two looks that agree.
    pub fn survivor(&self, kernel: &dyn Kernel) -> Option<ProcessId> {
        if self.root.is_running() {
            return Some(self.root);
        }
        let mut last_look = None;
        for _ in 0..SURVIVOR_LOOKS {
            let mut running = self.adopted(kernel);
            running.retain(|stat| !stat.has_ended());
            let marks: Vec<_> = running.iter().map(|stat| (stat.id, self.is_marked(kernel, stat))).collect();
            if let Some((orphan, _)) = marks.iter().find(|(_, mark)| *mark == Some(true)) {
                return Some(*orphan);
            }
            if marks.iter().all(|(_, mark)| mark.is_some()) && last_look.as_ref() == Some(&marks) {
                break;
            }
            last_look = Some(marks);
            std::thread::sleep(Duration::from_millis(1));
        }
        None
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

    /// `None` while a process shows no environment because it is ending, or is inside `exec`.
    fn is_marked(&self, kernel: &dyn Kernel, stat: &Stat) -> Option<bool> {
        let launch = self.orphans.as_ref()?.launch;
        match kernel.read(&format!("/proc/{}/environ", stat.id.pid)) {
            Ok(environ) if !environ.is_empty() => Some(launch.marks(&environ)),
            _ => read_stat(kernel, stat.id.pid).filter(|now| now.has_environment).map(|_| false),
        }
    }

    /// Whether the root has any child or orphan.
    pub fn has_more_than_root(&self, kernel: &dyn Kernel) -> bool {
        !self.is_childless(kernel) && (self.has_children(kernel) || self.roots(kernel).len() > 1)
    }

    /// Whether it runs, and shows no sign of ever having had a child.
    fn is_childless(&self, kernel: &dyn Kernel) -> bool {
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
