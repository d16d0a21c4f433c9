//! Hooks on `capset` and the `setuid` family.
//!
//! Linux keeps credentials for each thread, so glibc repeats each call of that family on every thread, and
//! aborts the process if the results differ. They can differ once a thread has changed its secure bits or
//! its capabilities, as `capsh` does. The agent is then restarted first, and so inherits the caller's.

use std::ffi::{c_char, c_int, c_void};

use libc::{gid_t, uid_t};

use super::next::call_next;
use crate::cdylib::preload::{credentials, lifecycle};
use crate::runtime::panics::catch_on_job_thread;

fn restart_agent_if_credentials_differ() {
    if credentials::differ_from_agents() {
        lifecycle::restart_agent();
    }
}

macro_rules! hook {
    ($name:ident => $next:ident($($argument:ident: $type:ty),*)) => {
        /// # Safety
        /// The arguments must be valid for libc's function of the same name.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
            catch_on_job_thread(restart_agent_if_credentials_differ);
            // SAFETY: the signature is libc's, and the caller vouches for the arguments.
            unsafe { call_next!($next($($argument: $type),*) -> c_int) }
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

/// `capset` changes only the calling thread, and the agent must not keep what the job has dropped.
///
/// # Safety
/// The pointers must be valid for capset(2).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn capset(header: *mut c_void, data: *const c_void) -> c_int {
    // SAFETY: the signature is libc's, and the caller vouches for the arguments.
    let outcome = unsafe { call_next!(CAPSET(header: *mut c_void, data: *const c_void) -> c_int) };
    if outcome == 0 {
        lifecycle::restart_agent();
    }
    outcome
}
