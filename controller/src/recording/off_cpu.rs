//! Prepares the off-CPU time of one window file for merging. It does no I/O.

use std::collections::BTreeMap;

use perftap_common::metric::OFF_CPU;
use perftap_common::process::Tid;
use perftap_common::recording::frame::{Location, Mark, Scope, StackNode, Wait};
use perftap_common::recording::window_file::{WaitsUntil, WindowFile};

use super::rates;

/// A thread counts as working if it was on a CPU for at least one part in this many of the window.
const WORKING_PARTS: u64 = 100;

/// How much a thread's waits say about its job, the most first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ThreadRole {
    /// The main thread of a rank, or of the job's first process.
    Main,
    #[default]
    Working,
    /// The main thread of another process, which has hardly run.
    Quiet,
    /// Any other thread that has hardly run.
    Helper,
}

/// Returns the role of each entry in the file's table of threads.
pub fn find_roles(file: &WindowFile) -> Vec<ThreadRole> {
    let threads = &file.profile.threads;
    let mut cpu_ns = thread_values(file, "task-clock");
    if let Some(period_ns) = rates::cpu_ns_per_sample(file) {
        // A thread's counter also has the time of the threads that it has created.
        cpu_ns.clear();
        for sample in &file.profile.samples {
            let sum = cpu_ns.entry(threads[sample.thread as usize].tid).or_default();
            *sum = sum.saturating_add(period_ns);
        }
    }
    let mut first_pids = BTreeMap::from([(file.begin.rank, file.begin.process.pid)]);
    let mut roles = Vec::new();
    for thread in threads {
        let is_main = thread.tid == thread.pid.main_thread();
        let is_first = *first_pids.entry(file.rank_of(thread.pid)).or_insert(thread.pid) == thread.pid;
        roles.push(match cpu_ns.get(&thread.tid) {
            _ if is_main && is_first => ThreadRole::Main,
            Some(cpu_ns) if *cpu_ns >= file.elapsed_ns.unwrap_or(0) / WORKING_PARTS => ThreadRole::Working,
            _ if is_main => ThreadRole::Quiet,
            _ => ThreadRole::Helper,
        });
    }
    roles
}

/// Adds waits for the time that has no stack: the rest of each thread's blocked time, and its waits for a CPU.
pub fn add_time_without_stacks(file: &mut WindowFile) {
    let [mut blocked_ns, ready_ns] = OFF_CPU.map(|name| thread_values(file, name));
    if blocked_ns.is_empty() {
        return;
    }
    let mut excess_ns = 0_u64;
    for wait in file.waits.iter_mut().flat_map(|checkpoint| &mut checkpoint.waits) {
        match blocked_ns.get_mut(&file.profile.threads[wait.thread as usize].tid) {
            // A wait for a CPU after a wake-up can come to light only after its time has been given to a stack.
            Some(rest_ns) if file.version > 1 => {
                wait.blocked_ns = wait.blocked_ns.min(*rest_ns);
                *rest_ns -= wait.blocked_ns;
            }
            // The stacks of the first format include those waits, and are shown as its release showed them.
            Some(rest_ns) => *rest_ns = rest_ns.saturating_sub(wait.blocked_ns),
            // A thread that has no row of its own counts in that of some other.
            None => excess_ns = excess_ns.saturating_add(wait.blocked_ns),
        }
    }
    for rest_ns in blocked_ns.values_mut() {
        let taken_ns = excess_ns.min(*rest_ns);
        (*rest_ns, excess_ns) = (*rest_ns - taken_ns, excess_ns - taken_ns);
    }

    let profile = &mut file.profile;
    let entries: BTreeMap<Tid, u32> = profile.threads.iter().map(|thread| thread.tid).zip(0..).collect();
    let mut waits = Vec::new();
    for (mark, times_ns) in [(Mark::BlockedWithoutStack, blocked_ns), (Mark::WaitingForCpu, ready_ns)] {
        let node = profile.nodes.len() as u32;
        profile.nodes.push(StackNode { caller_distance: 0, location: profile.locations.len() as u32 });
        profile.locations.push(Location::Mark(mark));
        for (tid, blocked_ns) in times_ns.into_iter().filter(|(_, time_ns)| *time_ns > 0) {
            waits.extend(entries.get(&tid).map(|&thread| Wait {
                thread,
                node,
                whole: true,
                times: 0,
                blocked_ns,
            }));
        }
    }
    file.waits.push(WaitsUntil { elapsed_ns: 0..file.elapsed_ns.unwrap_or(0), waits });
}

/// Returns each thread's value of a counter. There are none unless it was measured.
fn thread_values(file: &WindowFile, name: &str) -> BTreeMap<Tid, u64> {
    let index = file.begin.counters.iter().position(|counter| counter.name == name && counter.source.is_ok());
    let mut values = BTreeMap::new();
    for (&(scope, counter), reading) in &file.readings {
        if let Scope::Thread(_, tid) = scope
            && Some(counter as usize) == index
        {
            values.insert(tid, reading.value);
        }
    }
    values
}
