//! Passes the session to an outside agent when the job's first process ends before its descendants.
//!
//! The survivors, such as a daemon or the `app` of `app &`, have no thread of ours. The successor takes
//! over the slot of the process that ends, and with it the open or armed window and the schedule.

use std::ffi::CString;
use std::time::{Duration, Instant};

use nix::spawn::{PosixSpawnAttr, PosixSpawnFlags};
use nix::unistd::{self, getsid};
use perftap_common::control::{Member, Presence};
use perftap_common::process::{Pid, ProcessId, Stat};

use super::membership::Seat;
use crate::kernel::Linux;
use crate::proc::tree::Tree;
use crate::runtime::diagnostics::note;

/// This is less than a job waits for its agent to end.
const SUCCESSOR_TIMEOUT: Duration = Duration::from_millis(2500);

/// The command that starts an outside agent for the descendants of its parent.
#[derive(Clone, Debug)]
pub struct Successor {
    pub program: CString,
    pub arguments: Vec<CString>,
    pub environment: Vec<CString>,
}

impl Successor {
    /// Returns whether the slot is no longer ours to free.
    pub fn take_over(&self, seat: &mut Seat, tree: &Tree) -> bool {
        if !has_survivor(seat, tree) || seat.announce_absence().is_err() {
            return false;
        }
        seat.board.release_claim();
        let successor = match self.spawn() {
            Ok(pid) => pid,
            Err(errno) => {
                note!(Error, "cannot start an agent for the processes that are left: {errno}");
                return false;
            }
        };
        note!(Info, "handing over to pid {successor}");
        let began = Instant::now();
        loop {
            let is_coming =
                began.elapsed() < SUCCESSOR_TIMEOUT && Stat::read(successor).is_some_and(|s| !s.has_ended());
            // The successor frees the slot itself if the survivors have ended meanwhile.
            let Ok(Some(Member { slot, presence, .. })) = seat.member() else { return true };
            if slot.survivor.is_some() || !is_coming {
                return presence == Presence::Here;
            }
            std::thread::sleep(Duration::from_micros(500));
        }
    }

    /// The child inherits only `/dev/null`, since the calling thread has a descriptor table of its own.
    /// Its signals stay blocked.
    fn spawn(&self) -> nix::Result<Pid> {
        let mut attributes = PosixSpawnAttr::init()?;
        // A signal to the job's terminal or process group is not meant for its daemon's agent.
        attributes.set_flags(PosixSpawnFlags::from_bits_retain(libc::POSIX_SPAWN_SETSID.into()))?;
        let no_actions = nix::spawn::PosixSpawnFileActions::init()?;
        let Self { program, arguments, environment } = self;
        let child =
            nix::spawn::posix_spawn(program.as_c_str(), &no_actions, &attributes, arguments, environment)?;
        Ok(Pid(child.as_raw().cast_unsigned()))
    }
}

/// Returns whether some descendant will outlive this process with no other agent to measure it.
fn has_survivor(seat: &Seat, tree: &Tree) -> bool {
    // The end of a pid namespace's first process kills all the others.
    if !tree.adopts_orphans() || tree.root.pid == Pid(1) || tree.is_childless(&Linux) {
        return false;
    }
    let members = seat.board.members().unwrap_or_default();
    let has_agent = |process: ProcessId| members.iter().any(|m| m.is_live() && m.slot.process == process);
    // A launcher kills what a rank leaves in its session, and would kill the successor in mid-window.
    let is_detached =
        |process: ProcessId| getsid(Some(unistd::Pid::from_raw(process.pid.0.cast_signed()))) != getsid(None);
    let needs_agent = |process| !has_agent(process) && (seat.slot.rank.is_none() || is_detached(process));
    tree.running_descendant(&Linux, needs_agent).is_some()
}
