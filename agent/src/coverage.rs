//! Decides whether some other agent of the session measures a process already.

use std::time::{Duration, Instant};

use perftap_common::control::{Board, Error, Member, Shm, Slot, exited};
use perftap_common::name::Segment;
use perftap_common::process::{self, Pid, ProcessId};
use perftap_common::settings::{Launch, Settings};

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
    let parent = Pid(std::os::unix::process::parent_id());
    let near = members(&|slot| slot.process.pid == me || slot.process.pid == parent);
    // A slot that waits for this very process, as after `exec`.
    if near.iter().any(|member| member.slot.process.pid == me && member.slot.process.is_running()) {
        return Coverage::Uncovered;
    }
    if near.iter().any(|member| member.slot.process.pid == parent && member.is_serving()) {
        return Coverage::Covered;
    }
    let Some(this) = ProcessId::current().filter(|_| launch.is_none_or(|launch| launch.is_in_reach())) else {
        return Coverage::Barred;
    };
    let above = above(this, launch);
    if members(&|slot| above.contains(&slot.process)).iter().any(Member::is_serving) {
        Coverage::Covered
    } else if above.iter().chain([&this]).any(|process| exited::is_marked(segment, *process)) {
        Coverage::Barred
    } else {
        Coverage::Uncovered
    }
}

/// The processes whose agents would list `process`: its ancestors, and the launched process if
/// that can still know it as an orphan.
fn above(process: ProcessId, launch: Option<Launch>) -> Vec<ProcessId> {
    let mut above: Vec<ProcessId> = process::ancestors(process.pid).collect();
    let adopts = |launch: &Launch| {
        launch.process != process
            && !above.contains(&launch.process)
            && std::fs::read(format!("/proc/{}/environ", process.pid))
                .is_ok_and(|environ| launch.marks(&environ))
    };
    above.extend(launch.filter(adopts).map(|launch| launch.process));
    above
}

/// Whether one of `members` is a working agent above `process`.
pub fn is_covered_by(members: &[Member], process: ProcessId, launch: Option<Launch>) -> bool {
    let above = above(process, launch);
    members.iter().any(|member| member.is_serving() && above.contains(&member.slot.process))
}

/// Sleeps for as long as this process is covered. Returns whether it is then to have an agent.
pub fn wait_to_inherit(settings: &Settings, process: ProcessId) -> bool {
    let began = Instant::now();
    loop {
        match MAILBOX.next() {
            Some(Request::PrepareForExec) => MAILBOX.done(Request::PrepareForExec),
            Some(_) => return false,
            None => {}
        }
        match of_this_process(&settings.segment, settings.launch) {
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
