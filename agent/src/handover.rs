//! Keeps a session and its open window alive while the job's process gives way to a daemon.

use std::time::{Duration, Instant};

use nix::unistd::{self, getsid};
use perftap_common::clock;

use crate::collect::tree::{Process, Tree, read_thread_stat};
use crate::guest::THREAD_NAME;
use crate::kernel::Linux;

/// A child may sleep this long between its birth and its `setsid`.
const INFANCY: Duration = Duration::from_millis(100);

/// A child that has used this much CPU time without detaching is at work, and no daemon.
const INFANT_TICKS: u64 = 2;

/// Less than a job waits for its agent to end.
const PATIENCE: Duration = Duration::from_secs(2);

/// Whether a descendant may be about to join the session.
pub fn expects_heir(tree: &Tree) -> bool {
    let listing = tree.list(&Linux, &tree.roots(&Linux));
    listing.processes.iter().any(|process| process.stat.id != tree.root && may_inherit(process))
}

pub fn wait_for_heir(tree: &Tree, has_heir: impl Fn() -> bool) {
    let began = Instant::now();
    while !has_heir() && began.elapsed() < PATIENCE {
        let look = Instant::now();
        // One look can miss a child on its way from a parent that ends to its adopter.
        if !expects_heir(tree) && !expects_heir(tree) {
            return;
        }
        // Listing a large tree must not take the CPU that the heir waits for.
        std::thread::sleep((4 * look.elapsed()).clamp(Duration::from_millis(1), Duration::from_millis(20)));
    }
}

/// Age alone does not tell: on a busy machine a child can wait long for its first turn on a CPU.
fn may_inherit(process: &Process) -> bool {
    let stat = &process.stat;
    let threads = || process.threads.iter().filter_map(|tid| read_thread_stat(&Linux, stat.id.pid, *tid));
    // It has called `setsid`, or is the second fork after ours.
    let is_detached = || {
        let leader = getsid(Some(unistd::Pid::from_raw(stat.id.pid.0.cast_signed())));
        leader != getsid(None) || leader == Ok(unistd::getpid())
    };
    let is_starved = || {
        stat.user_ticks + stat.system_ticks < INFANT_TICKS && threads().any(|t| matches!(t.state, 'R' | 'D'))
    };
    let is_heir = || is_detached() && threads().any(|thread| thread.name == THREAD_NAME);
    !stat.has_ended() && (stat.id.age_ns() < clock::nanos(INFANCY) || is_starved() || is_heir())
}
