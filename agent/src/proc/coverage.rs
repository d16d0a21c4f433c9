//! Decides whether some agent of a session already *covers* a process, which means that it measures it.
//!
//! An agent covers its own process, that one's descendants and the job's orphans, except for a
//! descendant that is a new rank. The agents are found in their slots on the session's board.

use std::os::unix::process::parent_id;

use perftap_common::control::{Board, Error, Member, Session, Shm, Slot, exited};
use perftap_common::name::Segment;
use perftap_common::process::{self, Pid, ProcessId};
use perftap_common::rank::{self, Rank};
use perftap_common::settings::{Launch, Variables};
use perftap_common::sort;

use super::job_mark;
use crate::kernel::Linux;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    /// The agent of `root` covers the process. The process is an orphan if `root` is not among its ancestors.
    Covered { root: ProcessId, is_orphan: bool },
    /// The process should have an agent of its own.
    Uncovered,
    /// The process should have no agent, because the session has exited or cannot be reached from it.
    Excluded,
}

/// Decides whether this process needs an agent.
///
/// Every short command of a preloaded script runs this, so the usual answer takes few system calls.
#[cfg_attr(not(feature = "preload"), expect(dead_code, reason = "only a preloaded library asks"))]
pub fn of_this_process(segment: &Segment, launch: Option<Launch>) -> Coverage {
    let board = match Shm::open(segment) {
        Ok(medium) => Some(Board::new(medium)),
        Err(Error::Gone) => None,
        Err(_) => return Coverage::Excluded,
    };
    let members_where = |filter: &dyn Fn(&Slot) -> bool| {
        board.as_ref().and_then(|board| board.members_where(filter).ok()).unwrap_or_default()
    };
    let (pid, parent) = (Pid::current(), Pid(parent_id()));
    let own_or_parents = members_where(&|slot| slot.process.pid == pid || slot.process.pid == parent);
    // A slot may be waiting for this very process, as it is after `exec`.
    if own_or_parents.iter().any(|member| member.slot.process.pid == pid && member.slot.process.is_running())
    {
        return Coverage::Uncovered;
    }

    // A new rank gets an agent of its own, whichever agent is above it.
    let own_rank = Rank::of_process(pid).map(|rank| rank.number);
    let is_new_rank_below = |slot: &Slot| {
        // If the other process's environment is unreadable or overwritten, its slot has its rank.
        let differs_from_slot = own_rank != slot.rank.map(|rank| rank.number);
        own_rank.is_some() && rank::is_other_rank(pid, slot.process.pid).unwrap_or(differs_from_slot)
    };
    let covers = |member: &Member| member.is_serving() && !is_new_rank_below(&member.slot);
    if let Some(member) =
        own_or_parents.iter().find(|member| member.slot.process.pid == parent && covers(member))
    {
        return Coverage::Covered { root: member.slot.process, is_orphan: false };
    }

    let Some(this) =
        ProcessId::current().filter(|_| launch.is_none_or(|launch| launch.shares_pid_namespace()))
    else {
        return Coverage::Excluded;
    };
    // The lineage is this process, its ancestors, and last the launched process, which is no ancestor
    // of an orphan.
    let mut lineage: Vec<ProcessId> = std::iter::once(this).chain(process::ancestors(pid)).collect();
    let direct_length = lineage.len();
    lineage.extend(launched_process_above(this, launch));
    let distance = |slot: &Slot| {
        lineage.iter().position(|process| *process == slot.process || Some(*process) == slot.survivor)
    };
    let covering = members_where(&|slot| distance(slot).is_some()).into_iter().filter(covers);
    if let Some(Member { slot, .. }) = covering.min_by_key(|member| distance(&member.slot)) {
        Coverage::Covered { root: slot.process, is_orphan: !lineage[..direct_length].contains(&slot.process) }
    } else if lineage.iter().any(|process| exited::is_marked(segment, *process)) {
        Coverage::Excluded
    } else {
        Coverage::Uncovered
    }
}

/// Returns the launched process, if the environment of `process` shows that it descends from that.
fn launched_process_above(process: ProcessId, launch: Option<Launch>) -> Option<ProcessId> {
    let launch = launch.filter(|launch| launch.process != process)?;
    launch.is_carried_by(&process::environ(process.pid)).then_some(launch.process)
}

/// Returns the processes whose agents would list `process`. They are its ancestors, and then the job's
/// first process if that can still recognise it as an orphan.
pub fn processes_above(process: ProcessId, launch: Option<Launch>) -> Vec<ProcessId> {
    let mut processes: Vec<ProcessId> = process::ancestors(process.pid).collect();
    let may_be_orphan =
        launch.is_none_or(|launch| launch.process != process && !processes.contains(&launch.process));
    if may_be_orphan
        && let Some(root) =
            launched_process_above(process, launch).or_else(|| job_mark::read(&Linux, process.pid))
        && root != process
    {
        processes.push(root);
    }
    processes
}

/// Returns whether one of `others`, which have agents of their own, is `process` or lies between it and `root`.
pub fn has_nearer_agent(process: ProcessId, root: ProcessId, others: &[ProcessId]) -> bool {
    let lineage = [process].into_iter().chain(process::ancestors(process.pid));
    lineage.take_while(|process| *process != root).any(|process| others.contains(&process))
}

/// How near an agent is to this process. The derived order puts the nearest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Nearness {
    /// The number of generations between this process and the agent's.
    distance: usize,
    is_sitting_out: bool,
    is_outside: bool,
}

/// Returns the agent that covers this process in each of this user's sessions, the nearest first.
/// Of two agents for the same process, the one inside it comes first.
pub fn nearest_agents() -> Vec<(Session, Member)> {
    let sessions = Session::all_live();
    let Some(this) = ProcessId::current().filter(|_| !sessions.is_empty()) else { return Vec::new() };
    let lineage = [vec![this], processes_above(this, Variables::of_this_process().launch())].concat();
    let with_nearness = |member: &Member| {
        let slot = &member.slot;
        let distance = lineage.iter().position(|process| *process == slot.process)?;
        let nearness = Nearness { distance, is_sitting_out: slot.is_covered, is_outside: slot.outside };
        member.is_serving().then(|| (nearness, member.clone()))
    };
    let mut found = Vec::new();
    for session in sessions {
        // Within a session, an agent that takes part in windows beats a nearer one that does not.
        let candidates = session.members.iter().filter_map(with_nearness);
        let best = candidates.min_by_key(|(nearness, _)| (nearness.is_sitting_out, nearness.distance));
        if let Some((nearness, member)) = best {
            found.push((nearness, session, member));
        }
    }
    sort::by_key(&mut found, |(nearness, ..)| *nearness);
    found.into_iter().map(|(_, session, member)| (session, member)).collect()
}
