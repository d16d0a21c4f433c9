//! The hook on `mlockall`, which keeps the agent's memory from making that call fail.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;

use super::next::call_next;
use crate::cdylib::preload::lifecycle;
use crate::runtime::mailbox::MAILBOX;
use crate::runtime::memory;

/// The kernel counts the whole address space against the limit on locked memory, including the rings of an
/// open window. So a call that fails for lack of memory is repeated with the agent stopped.
#[unsafe(no_mangle)]
pub extern "C" fn mlockall(flags: c_int) -> c_int {
    let call = || {
        // SAFETY: the signature is libc's.
        let outcome = unsafe { call_next!(MLOCKALL(flags: c_int) -> c_int) };
        if outcome == 0 {
            memory::ARE_NEW_MAPPINGS_LOCKED.store(flags & libc::MCL_FUTURE != 0, Relaxed);
        }
        outcome
    };
    let errno = Errno::last_raw();
    let outcome = call();
    if outcome == 0 || Errno::last() != Errno::ENOMEM || !MAILBOX.has_agent() {
        return outcome;
    }
    Errno::set_raw(errno);
    lifecycle::with_agent_stopped(call)
}
