//! Passes the session to an outside agent when the job's first process ends before its descendants.
//!
//! The *survivors*, such as a daemon or the `app` of `app &`, have no agent thread. The *successor* is an
//! outside agent that takes over the slot of the ending process, and with it the open or armed window
//! and the schedule.

use std::ffi::CString;
use std::time::{Duration, Instant};

use nix::spawn::{PosixSpawnAttr, PosixSpawnFileActions, PosixSpawnFlags, posix_spawn};
use perftap_common::control::{Member, Presence};
use perftap_common::process::{Pid, ProcessId, Stat};

use super::membership::Membership;
use crate::kernel::Linux;
use crate::proc::tasks::posix_session_of;
use crate::proc::tree::ProcessTree;
use crate::runtime::diagnostics::note;

/// The wait for the successor must be shorter than the time for which a job waits for its agent to end.
const SUCCESSOR_TIMEOUT: Duration = Duration::from_millis(2500);
const SUCCESSOR_POLL_INTERVAL: Duration = Duration::from_micros(500);

/// The command that starts an outside agent for the descendants of its parent.
#[derive(Clone, Debug)]
pub struct Successor {
    pub program: CString,
    pub arguments: Vec<CString>,
    pub environment: Vec<CString>,
}

impl Successor {
    /// Starts the successor if there are survivors, and waits until it has joined. Returns true if the
    /// caller must no longer free the slot.
    pub(super) fn take_over(&self, membership: &mut Membership, tree: &ProcessTree) -> bool {
        if !has_survivor(membership, tree) || membership.announce_absence().is_err() {
            return false;
        }
        membership.board.release_claim();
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
            let may_still_join = began.elapsed() < SUCCESSOR_TIMEOUT
                && Stat::read(successor).is_some_and(|stat| !stat.has_ended());
            // The successor frees the slot itself if the survivors have ended meanwhile.
            let Ok(Some(Member { slot, presence, .. })) = membership.read_own_slot() else { return true };
            if slot.survivor.is_some() || !may_still_join {
                return presence == Presence::Here;
            }
            std::thread::sleep(SUCCESSOR_POLL_INTERVAL);
        }
    }

    /// The child inherits only `/dev/null`, because the calling thread has a descriptor table of its own.
    /// Its signals stay blocked. `posix_spawn` runs none of this program's code in the child, and no
    /// `atfork` handler, which is why this function is safe where a `fork` would not be.
    fn spawn(&self) -> nix::Result<Pid> {
        let mut attributes = PosixSpawnAttr::init()?;
        // A signal to the job's terminal or process group is not meant for the agent of its daemon.
        attributes.set_flags(PosixSpawnFlags::from_bits_retain(libc::POSIX_SPAWN_SETSID.into()))?;
        let no_actions = PosixSpawnFileActions::init()?;
        let Self { program, arguments, environment } = self;
        let child = posix_spawn(program.as_c_str(), &no_actions, &attributes, arguments, environment)?;
        Ok(Pid(child.as_raw().cast_unsigned()))
    }
}

/// Returns whether some descendant will outlive this process with no other agent to measure it. Every
/// child and orphan is tested, so the order in which `/proc` lists them does not matter.
fn has_survivor(membership: &Membership, tree: &ProcessTree) -> bool {
    // When the first process of a pid namespace ends, the kernel kills all the others.
    if !tree.includes_orphans() || tree.root.pid == Pid(1) || tree.has_never_forked(&Linux) {
        return false;
    }
    let members = membership.board.members().unwrap_or_default();
    let has_agent =
        |process: ProcessId| members.iter().any(|member| member.is_live() && member.slot.process == process);
    // A launcher kills whatever a rank leaves in its POSIX session, and would kill the successor in the
    // middle of a window.
    let is_spared = |process: ProcessId| {
        membership.slot.rank.is_none() || posix_session_of(process.pid) != posix_session_of(Pid::current())
    };
    tree.find_running_descendant(&Linux, |process| !has_agent(process) && is_spared(process)).is_some()
}
