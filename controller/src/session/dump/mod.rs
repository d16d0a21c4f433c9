//! Dumps the processes of a job on this node. It reads them itself, so it needs no agent, and none that answers.
//!
//! Only where the kernel refuses does it ask a process's agent, which Yama allows to read its own job.

mod sockets;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use perftap_agent::dump::{Dumper, ask_agent, list_tree};
use perftap_common::cgroup::Cgroup;
use perftap_common::control::{Member, Presence, Session, Slot};
use perftap_common::process::{self, Pid, ProcessId, Stat};
use perftap_common::recording::dump as recorded;
use rayon::prelude::*;

use super::job_processes::JobProcesses;
use crate::analysis::Dump;
use crate::load;
use crate::support::failure::Failure;

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// Running threads get this long for their samples. On a crowded machine they may wait long for a CPU.
const SAMPLING_TIMEOUT: Duration = Duration::from_secs(2);

/// Processes are read in groups, each on a thread. A mutex's holder is found only within its waiter's group.
const MIN_GROUP_PROCESSES: usize = 32;
const MAX_GROUPS: usize = 16;

/// Dumps a process and its descendants. The id of any of its threads does too.
pub fn of_process(pid: Pid, timeout: Duration) -> Result<Dump> {
    let process = process::thread_group(pid).unwrap_or(pid);
    match Stat::read(process).filter(|stat| !stat.has_ended()) {
        Some(stat) => Ok(take(list_tree(stat.id, false), timeout)),
        None => Err(Failure::NoSession(format!(
            "there is no process {pid}, or it has ended; `ps -u $USER` lists yours"
        ))
        .into()),
    }
}

pub fn of_session(session: &Session, timeout: Duration) -> Dump {
    let mut processes = Vec::new();
    for member in session.members.iter().filter(|member| member.presence != Presence::Dead) {
        match Cgroup::of_agent(&member.slot) {
            Some(cgroup) => processes.extend(cgroup.processes().pids.into_iter().filter_map(Stat::read)),
            None => {
                processes.extend(list_tree(member.slot.process, true));
                if let Some(survivor) = member.slot.survivor {
                    processes.extend(list_tree(survivor, false));
                }
            }
        }
    }
    let mut dump = take(processes, timeout);
    dump.warnings.extend(session.describe_killed_ranks());
    dump
}

/// Dumps whatever a Slurm job runs on this node.
pub fn of_slurm_job(job_id: &str, timeout: Duration) -> Dump {
    let roots = JobProcesses::find(job_id).roots().into_iter().filter_map(Stat::read);
    take(roots.flat_map(|root| list_tree(root.id, false)).collect(), timeout)
}

fn take(mut processes: Vec<Stat>, timeout: Duration) -> Dump {
    processes.sort_by_key(|stat| (stat.id.started, stat.id.pid));
    processes.dedup_by_key(|stat| stat.id);
    let dumper = Dumper::new(SAMPLING_TIMEOUT.min(timeout / 8));
    let groups = thread::available_parallelism().map_or(1, NonZeroUsize::get).min(MAX_GROUPS);
    let group_size = processes.len().div_ceil(groups).max(MIN_GROUP_PROCESSES);
    let (mut parts, stuck) = read_groups(dumper, processes.chunks(group_size).collect(), timeout / 4);
    // The kernel can keep a reader waiting for ever, as for a process that is stuck in a page fault on a dead file
    // server. That must not hide the others of its group.
    let (more_parts, stuck) = read_groups(dumper, stuck.chunks(1).collect(), timeout / 4);
    parts.extend(more_parts);
    ask_agents_for_refused(&mut parts);
    sockets::describe_all(&mut parts);
    let mut dump = load::load_dump(parts);
    for Stat { name, id, .. } in stuck {
        dump.warnings.push(format!(
            "{name} (pid {} on {}) could not be read in time, as when it is stuck in the kernel; see /proc/{0}/wchan, or raise --timeout",
            id.pid,
            process::host()
        ));
    }
    dump
}

/// Returns the dumps of the groups that were read within `timeout`, in order, and the processes of the others.
fn read_groups(dumper: Dumper, groups: Vec<&[Stat]>, timeout: Duration) -> (Vec<recorded::Dump>, Vec<Stat>) {
    let (sender, receiver) = mpsc::channel();
    for (index, group) in groups.iter().enumerate() {
        let (sender, group) = (sender.clone(), group.to_vec());
        // A group that gets no thread is not read in time either.
        let _ = thread::Builder::new().spawn(move || sender.send((index, dumper.take(&group))).is_ok());
    }
    drop(sender);
    let began = Instant::now();
    let mut parts = BTreeMap::new();
    while parts.len() < groups.len()
        && let Ok((index, part)) = receiver.recv_timeout(timeout.saturating_sub(began.elapsed()))
    {
        parts.insert(index, part);
    }
    let mut stuck = Vec::new();
    for (index, group) in groups.into_iter().enumerate() {
        if !parts.contains_key(&index) {
            stuck.extend_from_slice(group);
        }
    }
    (parts.into_values().collect(), stuck)
}

/// Replaces each process that could not be read with its agent's dump of it, if it has an agent that can.
fn ask_agents_for_refused(parts: &mut Vec<recorded::Dump>) {
    let processes = parts.iter().flat_map(|part| &part.processes);
    let refused =
        Vec::from_iter(processes.filter(|process| process.refusal.is_some()).map(|process| process.pid));
    if refused.is_empty() {
        return;
    }
    let sessions = Session::all_live();
    let mut requests = Vec::new();
    for pid in refused {
        let mut lineage = Stat::read(pid).map(|stat| stat.id).into_iter().chain(process::ancestors(pid));
        if let Some(slot) = lineage.find_map(|process| prepare_agent_of(process, &sessions)) {
            requests.push((slot, pid));
        }
    }
    let mut answers: Vec<recorded::Dump> =
        requests.par_iter().filter_map(|(slot, pid)| ask_agent(slot, *pid)).collect();
    answers.retain(|answer| matches!(&answer.processes[..], [process] if process.refusal.is_none()));
    for part in parts.iter_mut() {
        part.processes.retain(|process| !answers.iter().any(|answer| answer.processes[0].pid == process.pid));
    }
    parts.retain(|part| !part.processes.is_empty());
    parts.extend(answers);
}

/// Asks the agent of `process` to start its region server, which also answers dumps, and returns its slot.
fn prepare_agent_of(process: ProcessId, sessions: &[Session]) -> Option<Slot> {
    let is_its_agent = |member: &&Member| member.presence == Presence::Here && member.slot.process == process;
    for session in sessions {
        let Some(Member { slot, .. }) = session.members.iter().find(is_its_agent) else { continue };
        // A stopped agent would not answer.
        let can_answer = Stat::read(process.pid).is_some_and(|stat| slot.outside || !stat.is_stopped());
        if can_answer && session.board.request_region_servers().is_ok() {
            return Some(slot.clone());
        }
    }
    None
}
