//! Decides whether some other agent of the session measures a process already.

use std::os::unix::process::parent_id;

use perftap_common::control::{Board, Error, Member, Session, Shm, Slot, exited};
use perftap_common::name::Segment;
use perftap_common::process::{self, Pid, ProcessId};
use perftap_common::rank::{self, Rank};
use perftap_common::settings::{Launch, Variables};

use super::job_mark;
use crate::kernel::Linux;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    /// The agent of `root` covers it. It is an orphan if that process is not among its ancestors.
    Covered { root: ProcessId, is_orphan: bool },
    /// It should have an agent of its own.
    Uncovered,
    /// It should have none: the session has exited, or is out of its reach.
    Barred,
}

/// Every short command of a preloaded script comes here, so the usual answer costs few calls.
#[cfg_attr(not(feature = "preload"), expect(dead_code, reason = "only a preloaded library asks"))]
pub fn of_this_process(segment: &Segment, launch: Option<Launch>) -> Coverage {
    let me = Pid::current();
    let board = match Shm::open(segment) {
        Ok(medium) => Some(Board::new(medium)),
        Err(Error::Gone) => None,
        Err(_) => return Coverage::Barred,
    };
    let members = |filter: &dyn Fn(&Slot) -> bool| {
        board.as_ref().and_then(|board| board.members_where(filter).ok()).unwrap_or_default()
    };
    let parent = Pid(parent_id());
    let near = members(&|slot| slot.process.pid == me || slot.process.pid == parent);
    // A slot that waits for this very process, as after `exec`.
    if near.iter().any(|member| member.slot.process.pid == me && member.slot.process.is_running()) {
        return Coverage::Uncovered;
    }
    // A new rank gets an agent of its own, whoever is above it.
    let number = |rank: Option<Rank>| rank.map(|rank| rank.number);
    let rank = number(Rank::of_process(me));
    let is_new_below = |member: &Member| {
        // The member's environment may be unreadable or overwritten.
        rank.is_some()
            && rank::is_other_rank(me, member.slot.process.pid).unwrap_or(rank != number(member.slot.rank))
    };
    let covers = |member: &Member| member.is_serving() && !is_new_below(member);
    if let Some(member) = near.iter().find(|member| member.slot.process.pid == parent && covers(member)) {
        return Coverage::Covered { root: member.slot.process, is_orphan: false };
    }
    let Some(this) = ProcessId::current().filter(|_| launch.is_none_or(|launch| launch.is_in_reach())) else {
        return Coverage::Barred;
    };
    let mut line: Vec<ProcessId> = [this].into_iter().chain(process::ancestors(me)).collect();
    let ancestors = line.len();
    line.extend(launched_above(this, launch));
    let distance = |slot: &Slot| {
        line.iter().position(|process| *process == slot.process || Some(*process) == slot.survivor)
    };
    let covering = members(&|slot| distance(slot).is_some()).into_iter().filter(covers);
    if let Some(Member { slot, .. }) = covering.min_by_key(|member| distance(&member.slot)) {
        Coverage::Covered { root: slot.process, is_orphan: !line[..ancestors].contains(&slot.process) }
    } else if line.iter().any(|process| exited::is_marked(segment, *process)) {
        Coverage::Barred
    } else {
        Coverage::Uncovered
    }
}

/// Returns the launched process, if the environment of `process` shows that it descends from that.
fn launched_above(process: ProcessId, launch: Option<Launch>) -> Option<ProcessId> {
    let launch = launch.filter(|launch| launch.process != process)?;
    launch.marks(&process::environ(process.pid)).then_some(launch.process)
}

/// The processes whose agents would list `process`: its ancestors, and the job's first process if
/// that can still know it as an orphan.
pub fn above(process: ProcessId, launch: Option<Launch>) -> Vec<ProcessId> {
    let mut above: Vec<ProcessId> = process::ancestors(process.pid).collect();
    if launch.is_none_or(|launch| launch.process != process && !above.contains(&launch.process)) {
        let root = launched_above(process, launch).or_else(|| job_mark::read(&Linux, process.pid));
        above.extend(root.filter(|root| *root != process));
    }
    above
}

/// The agents of this user's sessions that cover this process: the nearest first, and of two for one
/// process the one inside it.
pub fn nearest_agents() -> Vec<(Session, Member)> {
    let sessions = Session::all_live();
    let Some(me) = ProcessId::current().filter(|_| !sessions.is_empty()) else { return Vec::new() };
    let line = [vec![me], above(me, Variables::of_this_process().launch())].concat();
    let nearness = |member: &Member| {
        let distance = line.iter().position(|process| *process == member.slot.process)?;
        member.is_serving().then_some((distance, member.slot.is_sitting_out, member.slot.outside))
    };
    let nearest = |session: Session| {
        let members = session.members.iter().filter_map(|member| Some((nearness(member)?, member.clone())));
        let (nearness, member) = members.min_by_key(|((distance, sits_out, _), _)| (*sits_out, *distance))?;
        Some((nearness, session, member))
    };
    let mut found: Vec<_> = sessions.into_iter().filter_map(nearest).collect();
    found.sort_by_key(|(nearness, ..)| *nearness);
    found.into_iter().map(|(_, session, member)| (session, member)).collect()
}
