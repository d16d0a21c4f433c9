//! The `setuid` family.
//!
//! Linux keeps credentials for each thread, so glibc repeats each of these calls on every thread, and
//! aborts the process if the results differ. They can differ once a thread has changed its secure bits
//! or capabilities, as `capsh` does. The agent then starts anew first, and so inherits the caller's.

use std::ffi::{c_char, c_int};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use libc::{gid_t, uid_t};
use perftap_common::process::Tid;

use super::next::call_next;
use super::{quietly, without_agent};
use crate::kernel::current_tid;
use crate::runtime::mailbox::MAILBOX;

/// Those of the agent's thread. One thread cannot ask for another's.
static AGENT_SECURE_BITS: AtomicI32 = AtomicI32::new(0);

/// This is for the thread that has just started an agent.
pub fn note_inherited() {
    AGENT_SECURE_BITS.store(secure_bits(), Relaxed);
}

fn secure_bits() -> c_int {
    // SAFETY: the request takes no memory.
    unsafe { libc::prctl(libc::PR_GET_SECUREBITS) }
}

/// Returns the effective, permitted and inheritable sets, as capget(2) lays them out.
fn capabilities(thread: Tid) -> [u32; 6] {
    const VERSION_3: u32 = 0x2008_0522;
    let (mut header, mut sets) = ([VERSION_3, thread.0], [0; 6]);
    // SAFETY: this version of the call takes two words and fills six.
    unsafe { libc::syscall(libc::SYS_capget, header.as_mut_ptr(), sets.as_mut_ptr()) };
    sets
}

fn align_agent() {
    let differs = |agent: Tid| {
        secure_bits() != AGENT_SECURE_BITS.load(Relaxed) || capabilities(agent) != capabilities(current_tid())
    };
    if MAILBOX.thread().is_some_and(differs) {
        without_agent(|| ());
    }
}

macro_rules! hook {
    ($name:ident => $next:ident($($argument:ident: $type:ty),*)) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> c_int {
            quietly(align_agent);
            call_next!($next($($argument: $type),*) -> c_int)
        }
    };
}

hook!(setuid => SETUID(user: uid_t));
hook!(seteuid => SETEUID(effective: uid_t));
hook!(setreuid => SETREUID(real: uid_t, effective: uid_t));
hook!(setresuid => SETRESUID(real: uid_t, effective: uid_t, saved: uid_t));
hook!(setgid => SETGID(group: gid_t));
hook!(setegid => SETEGID(effective: gid_t));
hook!(setregid => SETREGID(real: gid_t, effective: gid_t));
hook!(setresgid => SETRESGID(real: gid_t, effective: gid_t, saved: gid_t));
hook!(setgroups => SETGROUPS(count: usize, groups: *const gid_t));
hook!(initgroups => INITGROUPS(user: *const c_char, group: gid_t));
