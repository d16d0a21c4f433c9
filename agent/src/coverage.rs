//! Decides whether some other agent of the session measures a process already.

use std::os::unix::process::parent_id;
use std::time::{Duration, Instant};

use perftap_common::control::{Activity, Board, Error, Member, Session, Shm, Slot, exited};
use perftap_common::name::Segment;
use perftap_common::process::{self, Pid, ProcessId};
use perftap_common::rank::Rank;
use perftap_common::settings::{Launch, Settings, Variables};

use crate::mailbox::{MAILBOX, Request};

/// An heir looks less and less often. A daemon's parent leaves within moments and waits only
/// briefly for it, while a server's workers may wait in vain for days.
const FIRST_LOOK: Duration = Duration::from_millis(1);
const RAREST_LOOK: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    /// By an agent above it.
    Covered,
    /// It should have an agent of its own.
    Uncovered,
    /// It should have none: the session has exited, or is out of its reach.
    Barred,
}

/// Every short command of a preloaded script comes here, so the usual answer costs few calls.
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
    let covers =
        |member: &Member| member.is_serving() && (rank.is_none() || rank == number(member.slot.rank));
    if near.iter().any(|member| member.slot.process.pid == parent && covers(member)) {
        return Coverage::Covered;
    }
    let Some(this) = ProcessId::current().filter(|_| launch.is_none_or(|launch| launch.is_in_reach())) else {
        return Coverage::Barred;
    };
    let above = above(this, launch);
    if members(&|slot| above.contains(&slot.process)).iter().any(covers) {
        Coverage::Covered
    } else if above.iter().chain([&this]).any(|process| exited::is_marked(segment, *process)) {
        Coverage::Barred
    } else {
        Coverage::Uncovered
    }
}

/// The same for a process that `elder` has forked just after detaching. While that stays, the session is
/// left to it even if it has yet to join: a server's worker may be about to drop its privileges.
pub fn below(elder: Option<Pid>, segment: &Segment, launch: Option<Launch>) -> Coverage {
    let stays = |elder: Pid| {
        let is_leaving = |slot: &Slot| slot.process.pid == elder && slot.activity == Activity::Leaving;
        let leaving = Shm::open(segment).and_then(|medium| Board::new(medium).members_where(is_leaving));
        Pid(parent_id()) == elder && leaving.unwrap_or_default().is_empty()
    };
    match of_this_process(segment, launch) {
        Coverage::Uncovered if elder.is_some_and(stays) => Coverage::Covered,
        coverage => coverage,
    }
}

/// The processes whose agents would list `process`: its ancestors, and the launched process if
/// that can still know it as an orphan.
pub fn above(process: ProcessId, launch: Option<Launch>) -> Vec<ProcessId> {
    let mut above: Vec<ProcessId> = process::ancestors(process.pid).collect();
    let adopts = |launch: &Launch| {
        launch.process != process
            && !above.contains(&launch.process)
            && launch.marks(&process::environ(process.pid))
    };
    above.extend(launch.filter(adopts).map(|launch| launch.process));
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

/// Sleeps for as long as this process is covered. Returns whether it is then to have an agent.
pub fn wait_to_inherit(settings: &Settings, process: ProcessId, elder: Option<Pid>) -> bool {
    let began = Instant::now();
    loop {
        match MAILBOX.next() {
            Some(Request::PrepareForExec) => {
                MAILBOX.await_exec();
                continue;
            }
            Some(Request::Resume) => MAILBOX.done(Request::Resume),
            Some(_) => return false,
            None => {}
        }
        match below(elder, &settings.segment, settings.launch) {
            Coverage::Covered => {}
            Coverage::Uncovered => return true,
            Coverage::Barred => {
                // So that `exit` still holds here when the process that obeyed it has ended.
                let _ = exited::mark(&settings.segment, process);
                return false;
            }
        }
        MAILBOX.sleep((began.elapsed() / 4).clamp(FIRST_LOOK, RAREST_LOOK));
    }
}
