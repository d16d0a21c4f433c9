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

fn adopters_of(root: ProcessId) -> Vec<Pid> {
    let mut adopters: Vec<Pid> = process::ancestors(root.pid).map(|ancestor| ancestor.pid).collect();
    if !adopters.contains(&Pid(1)) {
        adopters.push(Pid(1));
    }
    adopters
}

/// `None` while a process shows no environment because it is ending, or is inside `exec`.
fn environment_passes(kernel: &dyn Kernel, pid: Pid, test: impl Fn(&[u8]) -> bool) -> Option<bool> {
    match kernel.read(&format!("/proc/{pid}/environ")) {
        Ok(environ) if !environ.is_empty() => Some(test(&environ)),
        _ => read_stat(kernel, pid).filter(|now| now.has_environment).map(|_| false),
    }
}

impl Tree {
    /// Orphans are looked for if `launch` is the root's own.
    pub fn new(root: ProcessId, launch: Option<Launch>) -> Self {
        let orphans = launch
            .filter(|launch| launch.process == root)
            .map(|launch| Orphans { launch, adopters: adopters_of(root) });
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

    /// Whether some descendant passes `is_it`, even one whose parent ends while we look. `is_kin` tells
    /// an orphan of the root from a stranger by its environment; one that shows none counts as kin.
    pub fn has_descendant(
        &self,
        kernel: &dyn Kernel,
        is_kin: impl Fn(&Stat, &[u8]) -> bool,
        is_it: impl Fn(&Process) -> bool,
    ) -> bool {
        let adopters = adopters_of(self.root);
        let may_be_kin = |stat: &Stat| {
            environment_passes(kernel, stat.id.pid, |environ| is_kin(stat, environ)) != Some(false)
        };
        // Orphans only ever move to an adopter, so the adopters are asked after every listing.
        let look = || {
            let (mut roots, mut met) = (vec![self.root], HashSet::new());
            while !roots.is_empty() {
                if self.list(kernel, &roots).processes.iter().any(|p| p.stat.id != self.root && is_it(p)) {
                    return true;
                }
                let adopted = self.adopted_by(kernel, &adopters).into_iter();
                roots =
                    adopted.filter(|stat| met.insert(stat.id) && may_be_kin(stat)).map(|s| s.id).collect();
            }
            false
        };
        // A list of children can skip one while another is reaped.
        look() || look()
    }

    fn adopted(&self, kernel: &dyn Kernel) -> Vec<Stat> {
        let Some(Orphans { adopters, .. }) = &self.orphans else { return Vec::new() };
        // Else each of a launcher's many ranks would look at all the others.
        if self.is_childless(kernel) {
            return Vec::new();
        }
        self.adopted_by(kernel, adopters)
    }

    /// The adopters' children that are young enough to descend from the root.
    fn adopted_by(&self, kernel: &dyn Kernel, adopters: &[Pid]) -> Vec<Stat> {
        let family = Family::new(kernel);
        // An orphan goes to its adopter's first thread.
        let children = adopters.iter().flat_map(|pid| family.children(*pid, &[pid.main_thread()]));
        let stats = children.filter(|pid| *pid != Pid::current()).filter_map(|pid| read_stat(kernel, pid));
        stats.filter(|stat| stat.id != self.root && stat.id.started >= self.root.started).collect()
    }

    fn is_marked(&self, kernel: &dyn Kernel, stat: &Stat) -> Option<bool> {
        let launch = self.orphans.as_ref()?.launch;
        environment_passes(kernel, stat.id.pid, |environ| launch.marks(environ))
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
    use std::io::{self, BufRead, BufReader};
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
        let script = r#"echo $$; if [ $1 != 0 ]; then sh -c "$0" "$0" $(($1 - 1)); fi; read line"#;
        let steps = (0..24).flat_map(|first| [0, 5, 11].map(|gap| [first, first + gap]));
        for [upper_at, lower_at] in steps.flat_map(|[a, b]| [[a, b], [b, a]]) {
            let mut job = Command::new("sh")
                .args(["-c", script, script, "3"])
                .env("KIN", std::process::id().to_string())
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::null())
                .spawn()
                .unwrap();
            let mut lines = BufReader::new(job.stdout.take().unwrap()).lines().map_while(Result::ok);
            let [root, upper, lower, last] =
                [(); 4].map(|()| Stat::read(Pid(lines.next().unwrap().parse().unwrap())).unwrap().id);
            let kernel = Deaths([(upper_at, upper), (lower_at, lower)], AtomicUsize::new(0));
            let mark = format!("KIN={}", std::process::id());
            let is_found = Tree::new(root, None).has_descendant(
                &kernel,
                |_, environ| process::variables(environ).any(|entry| entry == mark.as_bytes()),
                |process| process.stat.id == last,
            );
            job.wait().unwrap();
            assert!(is_found, "with deaths at steps {upper_at} and {lower_at}");
        }
    }
}
