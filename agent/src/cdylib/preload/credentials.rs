//! Finds out whether the calling thread has other secure bits or capabilities than the agent's threads.

use std::ffi::c_int;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use perftap_common::process::Tid;

use crate::kernel::current_tid;
use crate::runtime::mailbox::MAILBOX;

/// The agent's secure bits are kept here, because one thread cannot ask for another's.
static AGENT_SECURE_BITS: AtomicI32 = AtomicI32::new(0);

/// Notes that the calling thread has just started an agent, which has inherited its credentials.
pub fn note_inherited_by_agent() {
    AGENT_SECURE_BITS.store(secure_bits(), Relaxed);
}

/// Returns whether this process has an agent whose credentials differ from the calling thread's.
pub fn differ_from_agents() -> bool {
    MAILBOX.thread().is_some_and(|agent| {
        secure_bits() != AGENT_SECURE_BITS.load(Relaxed) || capabilities(agent) != capabilities(current_tid())
    })
}

fn secure_bits() -> c_int {
    // SAFETY: the request takes no pointer.
    unsafe { libc::prctl(libc::PR_GET_SECUREBITS) }
}

/// Returns the effective, permitted and inheritable sets, as capget(2) lays them out.
fn capabilities(thread: Tid) -> [u32; 6] {
    const VERSION_3: u32 = 0x2008_0522;
    let (mut header, mut sets) = ([VERSION_3, thread.0], [0; 6]);
    // SAFETY: this version of the call reads two words and writes six.
    unsafe { libc::syscall(libc::SYS_capget, header.as_mut_ptr(), sets.as_mut_ptr()) };
    sets
}
