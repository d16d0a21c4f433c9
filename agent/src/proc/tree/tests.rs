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
        Self { launch, root, child: next_process(), grandchild: next_process(), leaf: next_process(), shell }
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
    assert_eq!(generations_found, BTreeSet::from([0, 1, 2]), "the kills must reach the search for orphans");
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
