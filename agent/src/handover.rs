//! Keeps a session and its open window alive while the job's process gives way to a daemon.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::parent_id;
use std::time::{Duration, Instant};

use nix::unistd::{self, getsid};
use perftap_common::clock;
use perftap_common::control::{Activity, Member};
use perftap_common::process::{self, Pid, Stat};
use perftap_common::settings::{Launch, Variables};

use crate::collect::tree::{Process, Tree, read_thread_stat};
use crate::guest::THREAD_NAME;
use crate::kernel::Linux;
use crate::seat::Seat;

/// A child may sleep this long between its birth and its `setsid`.
const INFANCY: Duration = Duration::from_millis(100);

/// A child that has used this much CPU time without detaching is at work, and no daemon.
const INFANT_TICKS: u64 = 2;

/// Less than a job waits for its agent to end.
const PATIENCE: Duration = Duration::from_secs(2);

/// Stays on the board while a descendant may be about to join it. Returns whether the session goes on.
pub fn wait_for_heir(seat: &mut Seat, launch: Option<Launch>) -> bool {
    let mut tree = Tree::new(seat.slot.process, None);
    if tree.is_childless(&Linux) {
        return false;
    }
    // An heir joins only once we no longer cover it.
    seat.slot.activity = Activity::Leaving;
    if seat.answer().is_err() {
        return false;
    }
    let began = Instant::now();
    while began.elapsed() < PATIENCE {
        let look = Instant::now();
        let members = seat.board.members().unwrap_or_default();
        if members.iter().any(Member::is_serving) {
            return true;
        }
        // Others that are leaving wait for their own heirs, and must not wait for each other.
        let others = members.iter().filter(|member| member.is_live() && member.slot.process != tree.root);
        tree.foreign = others.map(|member| member.slot.process).collect();
        if !tree.has_descendant(&Linux, |stat, environ| is_kin(launch, stat, environ), may_inherit) {
            return !tree.foreign.is_empty();
        }
        // Listing a large tree must not take the CPU that the heir waits for.
        std::thread::sleep((4 * look.elapsed()).clamp(Duration::from_millis(1), Duration::from_millis(20)));
    }
    false
}

/// Whether an adopted process is an orphan of our job.
fn is_kin(launch: Option<Launch>, stat: &Stat, environ: &[u8]) -> bool {
    // Nobody covers an orphan that has no launch mark, so one that is not new has joined by now.
    let is_new = || stat.id.age_ns() < clock::nanos(PATIENCE);
    // It may have the same variables as we do. What init has, it may as well have adopted.
    let is_sibling = || stat.parent == Pid(parent_id()) && stat.parent != Pid(1) && !is_detached(stat.id.pid);
    let has_our_variables = || {
        let theirs = perftap_variables(environ);
        !theirs.is_empty() && theirs == perftap_variables(&process::environ(Pid::current()))
    };
    launch.map_or_else(|| is_new() && !is_sibling() && has_our_variables(), |launch| launch.marks(environ))
}

fn perftap_variables(environ: &[u8]) -> BTreeSet<&[u8]> {
    let name = |entry: &[u8]| entry.iter().take_while(|byte| **byte != b'=').count();
    process::variables(environ)
        .filter(|entry| Variables::includes(OsStr::from_bytes(&entry[..name(entry)])))
        .collect()
}

/// Whether it has called `setsid`, or is the second fork after ours.
fn is_detached(pid: Pid) -> bool {
    let leader = getsid(Some(unistd::Pid::from_raw(pid.0.cast_signed())));
    leader != getsid(None) || leader == Ok(unistd::getpid())
}

/// Age alone does not tell: a child can wait long for its first turn on a CPU, or for its tracer.
fn may_inherit(process: &Process) -> bool {
    let stat = &process.stat;
    let threads = || process.threads.iter().filter_map(|tid| read_thread_stat(&Linux, stat.id.pid, *tid));
    let is_starved = || {
        stat.user_ticks + stat.system_ticks < INFANT_TICKS
            && threads().any(|thread| matches!(thread.state, 'R' | 'D' | 't'))
    };
    let is_heir = || is_detached(stat.id.pid) && threads().any(|thread| thread.name == THREAD_NAME);
    !stat.has_ended() && (stat.id.age_ns() < clock::nanos(INFANCY) || is_starved() || is_heir())
}
