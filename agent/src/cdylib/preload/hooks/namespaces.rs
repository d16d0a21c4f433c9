//! Hooks on `unshare` and `setns`. For several kinds of namespace these fail in a process that has a second
//! thread, so the agent ends for the call, and then starts again inside the new namespaces.

use std::ffi::c_int;
use std::time::Duration;

use nix::errno::Errno;

use super::next::call_next;
use crate::cdylib::preload::lifecycle;
use crate::runtime::mailbox::MAILBOX;

/// The kernel still counts a thread for a moment after it has ended, so a call is retried.
const MAX_RETRIES: usize = 20;
const RETRY_DELAY: Duration = Duration::from_micros(500);

#[unsafe(no_mangle)]
pub extern "C" fn unshare(flags: c_int) -> c_int {
    // SAFETY: the signature is libc's.
    let call = || unsafe { call_next!(UNSHARE(flags: c_int) -> c_int) };
    // The agent shares none of these with the job, so it is not in their way.
    let harmless = libc::CLONE_FILES | libc::CLONE_FS | libc::CLONE_SYSVSEM;
    if flags & !harmless == 0 { call() } else { call_without_agent(call) }
}

#[unsafe(no_mangle)]
pub extern "C" fn setns(namespace: c_int, kind: c_int) -> c_int {
    // SAFETY: the signature is libc's.
    let call = || unsafe { call_next!(SETNS(namespace: c_int, kind: c_int) -> c_int) };
    // Threads change their network namespace often, and need not be alone to do so.
    if kind == libc::CLONE_NEWNET { call() } else { call_without_agent(call) }
}

/// Runs a call that fails with EINVAL, and changes nothing, while the process has a second thread.
fn call_without_agent(call: impl Fn() -> c_int) -> c_int {
    if !MAILBOX.has_agent() {
        return call();
    }
    lifecycle::with_agent_stopped(|| {
        for _ in 0..MAX_RETRIES {
            let outcome = call();
            if outcome == 0 || Errno::last() != Errno::EINVAL {
                return outcome;
            }
            std::thread::sleep(RETRY_DELAY);
        }
        call()
    })
}
